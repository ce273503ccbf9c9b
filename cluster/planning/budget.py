"""Implements `gapsum plan --hours`. The command chooses its own settings, at the prices that this module gives it."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from cluster.jobs.stage import Stage, check_stages
from cluster.planning.training import Machines, TrainingEstimator
from gapsum.commands.command import parse_given_values
from gapsum.commands.settings import find_setting
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import format_duration
from gapsum.training.costs import Budget, Recommendation

# The reserve is for what `plan` does not count. It is a share of the budget, or more if the ranks' start needs that.
_RESERVE_SHARE, _MAX_RESERVE_SHARE = 0.05, 0.2
_START_HOURS = 2 / 60
# A run that takes longer than this on one device gets the advice to use more.
_LONG_RUN_HOURS = 7 * 24


def ask_for_recommendation(
    words: Sequence[str], hours: float, machines: Machines, *, ladder: str | None, vocab_size: int | None
) -> tuple[Recommendation, float]:
    """Return what a command line's command recommends for so many device-hours, and the hours kept in reserve."""
    job = Stage.of(words)
    command = job.command
    if command.recommend is None:
        raise GapsumError(
            f"--hours plans pretraining, and not `{job.name}`. "
            "Write `gapsum plan --hours H -- pretrain SHARDS`, or leave out --hours."
        )
    given = parse_given_values(command.settings, job.arguments[1:], f"gapsum {job.name}", from_run=command.from_run)
    given = {name: find_setting(command.settings, name).validate(value) for name, value in given.items()}

    ranks = machines.nodes * machines.ranks_per_node(given.get("processes"))
    reserve_hours = min(max(_RESERVE_SHARE * hours, ranks * _START_HOURS), _MAX_RESERVE_SHARE * hours)
    budget = Budget(
        device_hours=hours - reserve_hours,
        ranks=ranks,
        on_cpu=machines.hardware.on_cpu,
        price=lambda cost: machines.estimator(cost).step_price(machines.nodes),
        price_on_one_device=lambda cost: TrainingEstimator(cost, machines.hardware, machines.mfu, 1).step_price(1),
        ladder=ladder,
        vocab_size=vocab_size,
    )
    return command.recommend(given, budget), reserve_hours


def recommended_stages(recommendation: Recommendation) -> list[Stage]:
    """Return the recommended commands as stages. Raise if the training would be refused, where that can be known."""
    stages = [Stage.of(words) for words in recommendation.commands]
    if len(stages) == 1:
        check_stages(stages)
    return stages


def recommendation_row(
    recommendation: Recommendation, training_row: Mapping[str, Any], hours: float, reserve_hours: float, nodes: int
) -> dict[str, Any]:
    """Return the `recommendation` of `gapsum plan --json`. `training_row` is the estimate of the recommended run."""
    commands = [_shell_line(words) for words in recommendation.commands]
    ladder_command = recommendation.ladder_command
    return {
        "budget_hours": hours,
        "reserve_hours": reserve_hours,
        **dataclasses.asdict(recommendation.run),
        "learning_rate": recommendation.learning_rate,
        "limit": recommendation.limit,
        "law": recommendation.law,
        "extrapolation": recommendation.extrapolation,
        "sizes": [dataclasses.asdict(run) for run in recommendation.sizes],
        "notes": [*recommendation.notes, *_notes_on_ranks(training_row, nodes)],
        "command": commands[-1],
        "commands": commands,
        "ladder_command": _shell_line(ladder_command) if ladder_command else None,
        "ladder_device_hours": recommendation.ladder_device_hours,
    }


def _shell_line(words: Sequence[str]) -> str:
    return shlex.join(["gapsum", *map(redact, words)])


def _notes_on_ranks(row: Mapping[str, Any], nodes: int) -> list[str]:
    """Return the sentences on the number of ranks, if that does not suit the run or needs a scheduler."""
    notes = []
    ranks, pays_up_to = row["ranks"], row["pays_up_to"] or row["ranks"]
    if ranks > pays_up_to:
        notes.append(f"More than {pays_up_to:,} rank(s) do not pay for this run. On fewer, the hours would buy more.")
    elif ranks == 1 and row["hours"] > _LONG_RUN_HOURS:
        notes.append(
            f"On one device the run takes {format_duration(row['hours'] * 3600)}. "
            "Plan with the --nodes and --gpus that you will use."
        )
    if nodes > 1:
        notes.append(
            f"To train on {nodes:,} nodes, give the command to `gapsum submit`, with these --nodes and --gpus."
        )
    return notes
