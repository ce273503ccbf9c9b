"""Describes the phases of a pretraining run in words, for its report and its model card."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from gapsum.io.models.model_card import name_for_card
from gapsum.training.branching.record import Phase, phases_of
from gapsum.training.run import RunFolder

PHASE_COLUMNS = ("Steps", "Data", "Objective", "Input + target tokens", "Batch", "Schedule")


def phase_rows(run: RunFolder, last_step: int, show_name: Callable[[str], str] = str) -> list[list[str]]:
    """Return a row of `PHASE_COLUMNS` for each phase up to a step. Only a branch of a pretraining run has any."""
    if run.command != "pretrain" or not run.branch_step:
        return []
    return [
        [
            f"{phase.start + 1:,} to {phase.end:,}",
            _describe_data(phase, show_name),
            _describe_objective(phase.settings),
            f"{phase.settings['input_tokens']:,} + {phase.settings['target_tokens']:,}",
            f"{phase.settings['batch_size']:,}",
            _describe_schedule(phase),
        ]
        for phase in phases_of(run, last_step)
    ]


def phases_for_card(run: RunFolder, last_step: int) -> str:
    """Return the phases up to a step as a Markdown table, or "" if there are none to show."""
    rows = phase_rows(run, last_step, name_for_card)
    if not rows:
        return ""
    lines = [PHASE_COLUMNS, ["---"] * len(PHASE_COLUMNS), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _describe_data(phase: Phase, show_name: Callable[[str], str]) -> str:
    """Return the names of the shard folders, each with its share of the examples if there are several."""
    paths = [path.partition("?")[0].rstrip("/") for path in phase.settings["shards"]]
    names = [show_name(posixpath.basename(path)) for path in paths]
    weights = phase.settings["weights"] or phase.shard_examples
    if len(names) == 1 or not weights:
        return ", ".join(names)
    shares = [100 * weight / sum(weights) for weight in weights]
    return ", ".join(f"{name} {share:.3g}%" for name, share in zip(names, shares, strict=True))


def _describe_objective(settings: Mapping[str, Any]) -> str:
    strategy = settings["strategy"]
    parts = []
    if strategy == "key-phrase":
        parts.append(f"key phrases of up to {settings['phrase_words']} words")
    elif strategy != "none":
        parts.append(f"{strategy}, {' to '.join(map(_percent, settings['ratio']))} of the sentences")
    if strategy != "none" and settings["kept_share"]:
        parts.append(f"{_percent(settings['kept_share'])} of the gaps kept")
    if settings["score_noise"]:
        parts.append(f"score noise {settings['score_noise']:g}")
    if settings["word_mask_ratio"]:
        parts.append(f"{_percent(settings['word_mask_ratio'])} of the words masked")
    return ", ".join(parts)


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _describe_schedule(phase: Phase) -> str:
    schedule = phase.schedule
    if schedule.shape == "cool-down":
        text = f"cool-down to 0 at step {schedule.end:,}"
    else:
        text = f"{schedule.shape}, peak {phase.settings['learning_rate']:g}"
        if schedule.shape in ("linear", "cosine", "wsd"):
            text += f", to 0 at step {schedule.end:,}"
    if schedule.ramp_steps and schedule.ramp_start == phase.start:
        text += f", after a ramp of {schedule.ramp_steps:,} steps from {schedule.ramp_from:.3g}"
    return text
