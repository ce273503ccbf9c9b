"""Reads the folder that the recipe `ladder` writes. This module needs no torch.

Its subfolder `cool-downs/` has a finished run for each width, learning rate and number of steps.
"""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.commands.settings import flag_of
from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.family import load_architecture
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.ladder.laws import LossLaw, ProbeScores, RateLaw, Rung
from gapsum.training.run import RunFolder

_COOL_DOWNS = "cool-downs"
# Each term of the loss has a coefficient and an exponent, and they share a floor, so fewer would not decide them.
_MIN_WIDTHS = _MIN_LENGTHS = 3
_MIN_RATES = 2
# A ladder predicts only for runs that agree with it in these settings.
MATCHED_SETTINGS = (
    *("optimizer", "dropout", "weight_decay", "input_tokens", "target_tokens"),
    *("strategy", "ratio", "kept_share", "score_noise", "phrase_words", "word_mask_ratio"),
)
# The losses of a ladder's own runs compare only if they also agree in these, and in their shards.
_SHARED_SETTINGS = (*MATCHED_SETTINGS, "preset", "batch_size", "weights", "validation_examples")


@dataclass(frozen=True)
class Ladder:
    """The results of a ladder, and the laws that are fitted to them."""

    path: str
    # These are sorted by size, and then by length.
    rungs: Sequence[Rung]
    # The settings that all runs share, by name, such as `optimizer` and `batch_size`.
    settings: Mapping[str, Any]
    # The largest model. All have its family and its vocabulary.
    architecture: Architecture
    tokenizer_fingerprint: str
    # The finished runs, and the names of those that are left out because they are not.
    runs: Sequence[RunFolder]
    unfinished: Sequence[str]

    @functools.cached_property
    def loss(self) -> LossLaw:
        """The law to call as `loss(parameters, tokens)`, for the loss on removed gaps after a cool-down."""
        return LossLaw.fit(self.rungs)

    @functools.cached_property
    def learning_rate(self) -> RateLaw:
        """The law to call as `learning_rate(parameters, tokens)`, for the best rate at the ladder's batch size."""
        return RateLaw.fit(self.rungs)

    @property
    def max_parameters(self) -> int:
        """The largest size that was measured, without the embedding matrix."""
        return max(rung.parameters for rung in self.rungs)

    @property
    def max_tokens(self) -> float:
        """The longest training that was measured."""
        return max(rung.tokens for rung in self.rungs)

    @property
    def warnings(self) -> list[str]:
        """The sentences that say where the laws are not to be trusted."""
        warnings = []
        if self.unfinished:
            warnings.append(f"The ladder has {len(self.unfinished)} unfinished cool-down(s), which are left out.")
        for side, edge in (("lower", min), ("higher", max)):
            count = sum(rung.best_tried_rate == edge(rung.losses) for rung in self.rungs)
            if count:
                warnings.append(
                    f"In {count} of the ladder's {len(self.rungs)} rungs, a {side} learning rate than any that was "
                    "tried may be best. Add one to learning_rates, and run the recipe again."
                )
        if not self.loss.size_coefficient:
            warnings.append("The ladder's larger models are no better than its smaller ones. Give it more steps.")
        if not self.loss.token_coefficient:
            warnings.append("The ladder's longer runs are no better than its shorter ones. Give it more text.")
        return warnings

    def without_largest(self) -> "Ladder | None":
        """Return the ladder of all but the largest width, which can then test its laws, or None if too few remain."""
        rungs = [rung for rung in self.rungs if rung.parameters < self.max_parameters]
        if not _can_fit(rungs):
            return None
        runs = [run for run in self.runs if _architecture(run).non_embedding_parameters < self.max_parameters]
        return _ladder_of(self.path, runs, self.unfinished)


def is_ladder(folder: str) -> bool:
    """Return whether the recipe `ladder` has begun a cool-down in this folder."""
    return storage.exists(storage.join(folder, _COOL_DOWNS))


def read_ladder(folder: str) -> Ladder:
    """Return the ladder in `folder`. Raise if it has too few finished runs, or runs that do not compare."""
    path = storage.absolute(folder)
    if not is_ladder(path):
        raise MissingInputError(
            f"{folder} has no folder {_COOL_DOWNS}. Give the --out of `gapsum run ladder`, once that has run.", folder
        )
    cool_downs = storage.join(path, _COOL_DOWNS)
    by_name = {name: RunFolder(storage.join(cool_downs, name)) for name in storage.list_names(cool_downs)}
    pretrained = {name: run for name, run in by_name.items() if run.command == "pretrain"}
    finished = [run for run in pretrained.values() if run.is_finished]
    unfinished = [name for name, run in pretrained.items() if not run.is_finished]
    return _ladder_of(path, finished, unfinished)


def _ladder_of(path: str, runs: Sequence[RunFolder], unfinished: Sequence[str]) -> Ladder:
    """Return the ladder that these finished runs make."""
    for run in runs:
        _require_comparable(run, runs[0])
    by_rung = group_by(runs, lambda run: (_architecture(run).non_embedding_parameters, run.finished_steps))
    rungs = [_rung_of(by_rung[key]) for key in sorted(by_rung)]
    rungs = [rung for rung in rungs if len(rung.losses) >= _MIN_RATES]
    if not _can_fit(rungs):
        raise GapsumError(
            f"{path} has too few finished cool-downs to fit. It needs {_MIN_WIDTHS} widths and {_MIN_LENGTHS} numbers "
            f"of steps, each at {_MIN_RATES} or more learning rates. Run the recipe to its end, or with more of those."
        )
    largest = max(runs, key=lambda run: _architecture(run).parameters)
    return Ladder(
        path=path,
        rungs=rungs,
        settings={name: largest.settings[name] for name in _SHARED_SETTINGS},
        architecture=_architecture(largest),
        tokenizer_fingerprint=largest.identity["tokenizer_fingerprint"],
        runs=runs,
        unfinished=unfinished,
    )


def _can_fit(rungs: Sequence[Rung]) -> bool:
    widths, lengths = {rung.parameters for rung in rungs}, {rung.steps for rung in rungs}
    return len(widths) >= _MIN_WIDTHS and len(lengths) >= _MIN_LENGTHS


def _require_comparable(run: RunFolder, first: RunFolder) -> None:
    """Raise if two runs were trained or validated on different examples, so that their losses do not compare."""
    differing = [flag_of(name) for name in _SHARED_SETTINGS if run.settings[name] != first.settings[name]]
    if run.identity["shard_fingerprints"] != first.identity["shard_fingerprints"]:
        differing.append("shards")
    if _architecture(run).copy_init != _architecture(first).copy_init:
        differing.append("--copy-init")
    if differing:
        raise GapsumError(
            f"{first.path} and {run.path} differ in {', '.join(differing)}, so one law cannot fit both. "
            "Move one of them out of the ladder."
        )


def _architecture(run: RunFolder) -> Architecture:
    return load_architecture(run.derived_values["architecture"])


def _rung_of(runs: Sequence[RunFolder]) -> Rung:
    """Return the rung of finished runs that have one size and one number of steps."""
    architecture, steps = _architecture(runs[0]), runs[0].finished_steps
    assert steps is not None
    return Rung(
        width=architecture.hidden,
        parameters=architecture.non_embedding_parameters,
        steps=steps,
        tokens=statistics.mean(_trained_tokens(run) for run in runs),
        losses={run.settings["learning_rate"]: _loss_on_removed_gaps(run) for run in runs},
        probe=_probe_scores(min(runs, key=_loss_on_removed_gaps)),
    )


def _trained_tokens(run: RunFolder) -> int:
    """Return the tokens of all steps. A cool-down's metrics begin with those of the run that it branched from."""
    return sum(line.get("tokens", 0) for line in run.logged_metrics)


def _final_scores(run: RunFolder) -> dict[str, Any]:
    """Return what a finished run logged at its last step, its validation included."""
    scores: dict[str, Any] = {}
    for line in run.logged_metrics:
        if line["step"] == run.finished_steps:
            scores |= line
    return scores


def _probe_scores(run: RunFolder) -> ProbeScores | None:
    scores = _final_scores(run)
    return ProbeScores(scores["probe_rouge1"], scores["probe_bits_per_byte"]) if "probe_rouge1" in scores else None


def _loss_on_removed_gaps(run: RunFolder) -> float:
    """Return the last validation's loss on the gaps that could not be copied."""
    scores = _final_scores(run)
    if "validation_loss_removed_gaps" not in scores:
        raise GapsumError(
            f"{run.path} has no validation loss on removed gaps. A ladder needs shards with validation examples, "
            "and a --kept-share below 1."
        )
    return float(scores["validation_loss_removed_gaps"])
