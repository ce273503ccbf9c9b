"""Matches a command with a ladder that has run, and designs a ladder for a command that has none."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gapsum.commands.command import values_to_arguments
from gapsum.commands.help import format_value
from gapsum.commands.settings import find_setting, flag_of
from gapsum.model.architecture import Architecture
from gapsum.model.family import architecture_class_of
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Budget, SizedRun
from gapsum.training.ladder.folder import MATCHED_SETTINGS, Ladder
from pretrain.shards.folder import ShardFolder
from pretrain.training.budget.published import HARMLESS_EPOCHS
from pretrain.training.budget.sizing import Sizer, round_down
from pretrain.training.plan import new_architecture, resolve
from pretrain.training.presets import learning_rate_at
from pretrain.training.settings import PretrainSettings
from tokenizer.ids import OFFSET

# A new ladder takes over these settings of the run, where they are given.
_COPIED_SETTINGS = (
    *MATCHED_SETTINGS,
    *("preset", "weights", "copy_init", "clip_norm", "precision"),
    *("gaps_like", "encoding", "document_field", "summary_field"),
)

_BUDGET_SHARE = 0.03
# Each is a multiple of the default learning rate at the middle width.
_RATE_FACTORS = (1 / 3, 1, 3)
# The recipe cools each run down from these shares of its steps, each time for a quarter as many steps again.
_BRANCH_SHARES = (1 / 4, 1 / 2, 1)
_STEPS_WITH_COOL_DOWNS = 1 + sum(_BRANCH_SHARES) / 4
# The largest model must get at least so many steps, and so many source and target tokens for each parameter.
_MIN_STEPS = 400
_MIN_TOKENS_PER_PARAMETER = 20
_MAX_VALIDATION_EXAMPLES = 4096


# A ladder that has run


def with_ladder_values(given: Mapping[str, Any], ladder: Ladder) -> dict[str, Any]:
    """Return the given values, with the ladder's preset, optimizer and objective where they leave those open.

    Raise if the run would differ from the ladder's in its family, optimizer or objective.
    """
    values = {"preset": ladder.settings["preset"], **given}
    family, ladder_family = architecture_class_of(values["preset"]).family, ladder.architecture.family
    if family != ladder_family:
        raise GapsumError(
            f"{ladder.path} measured {ladder_family} models, and --preset {values['preset']} is a {family} model. "
            "Leave out --preset, or run a ladder with it."
        )
    if "preset" not in given and "gaps_like" not in given:
        values |= {name: _ladder_value(ladder, name) for name in _differences(values, ladder) if name not in given}
    if differences := _differences(values, ladder):
        listed = "; ".join(
            f"{flag_of(name)} is {format_value(_ladder_value(ladder, name))} there and {format_value(value)} here"
            for name, value in differences.items()
        )
        raise GapsumError(
            f"{ladder.path} cannot predict this run: {listed}. Give the ladder's values, or run a ladder with these."
        )
    return values


def _differences(values: Mapping[str, Any], ladder: Ladder) -> dict[str, Any]:
    """Return the settings in which a run with these values would differ from the ladder, with the run's values."""
    resolved = vars(resolve(PretrainSettings._from_values(values), is_estimate=True).settings)
    return {name: resolved[name] for name in MATCHED_SETTINGS if resolved[name] != _ladder_value(ladder, name)}


def _ladder_value(ladder: Ladder, name: str) -> Any:
    """Return one of the ladder's stored settings in its declared type, which is a tuple where JSON has a list."""
    return find_setting(PretrainSettings, name).validate(ladder.settings[name])


def notes_on_start(ladder: Ladder, run: PretrainSettings) -> list[str]:
    """Return a note if the run and the ladder's models differ in whether they are initialized to copy."""
    if new_architecture(run, vocab_size=1).copy_init == ladder.architecture.copy_init:
        return []
    flag = "--copy-init" if ladder.architecture.copy_init else "--no-copy-init"
    return [f"The ladder's models started with {flag}, and this run does not, so its loss will be off the prediction."]


def require_ladder_vocabulary(ladder: Ladder, shards: Sequence[str], vocab_size: int | None) -> None:
    """Raise unless the shards have the ladder's tokenizer. Of a planned vocabulary, only the size can be compared."""
    if vocab_size is None:
        if ShardFolder(shards[0]).tokenizer_fingerprint != ladder.tokenizer_fingerprint:
            raise GapsumError(
                f"{ladder.path} was trained with another vocabulary than that of {shards[0]}, so its losses do not "
                "carry over. Run a ladder on these shards, or leave out --ladder."
            )
    elif vocab_size + OFFSET != ladder.architecture.vocab_size:
        raise GapsumError(
            f"{ladder.path} was trained with a vocabulary of {ladder.architecture.vocab_size - OFFSET:,} pieces, so "
            f"its losses do not carry over to {vocab_size:,}. Give that --vocab-size, or leave out --ladder."
        )


# A new ladder


class LadderDesign(NamedTuple):
    """Holds the sizes and the training of a ladder, and what all its runs cost together."""

    widths: Sequence[int]
    batch_size: int
    steps: int
    device_hours: float


def design_ladder(sizer: Sizer, shapes: Sequence[Architecture], run: SizedRun, budget: Budget) -> LadderDesign | None:
    """Return the widest ladder that a few percent of the budget train well, or None if they train none.

    `shapes` are sorted by size. No model is wider than the run's, unless that is among the smallest three.
    """
    ladder_hours = _BUDGET_SHARE * budget.device_hours
    sizer = dataclasses.replace(
        sizer,
        price=budget.price_on_one_device,
        ranks=1,
        given_batch_size=None,
        given_steps=None,
        max_epochs=HARMLESS_EPOCHS,
    )
    for count in range(len(shapes), 2, -1):
        if count > 3 and shapes[count - 1].hidden > run.width:
            continue
        design = _design_with(_spread_sizes(shapes[:count]), sizer, ladder_hours, is_smallest=count == 3)
        if design:
            return design
    return None


def _spread_sizes(shapes: Sequence[Architecture]) -> list[Architecture]:
    """Return three of the shapes: those of about a half and three quarters of the last one's width, and the last."""
    largest = shapes[-1]
    middle = min(shapes[1:-1], key=lambda shape: abs(shape.hidden - 0.75 * largest.hidden))
    smallest = min(shapes[: shapes.index(middle)], key=lambda shape: abs(shape.hidden - 0.5 * largest.hidden))
    return [smallest, middle, largest]


def _design_with(shapes: Sequence[Architecture], sizer: Sizer, hours: float, is_smallest: bool) -> LadderDesign | None:
    """Return the ladder of these shapes that takes `hours`, or None if that would train the largest too little."""
    hours_per_rate = hours / len(_RATE_FACTORS) / _STEPS_WITH_COOL_DOWNS
    largest = shapes[-1]
    # The batch is the one for the largest model, which takes about half of the time.
    largest_run = dataclasses.replace(sizer, device_hours=hours_per_rate / 2).fit(largest)
    batch_size = largest_run.batch_size

    def step_hours(steps: int) -> float:
        return sum(sizer.step_price(shape, batch_size, steps).device_hours for shape in shapes)

    affordable_steps = min(hours_per_rate / step_hours(largest_run.steps), sizer.max_examples / batch_size)
    steps = round_down(affordable_steps, digits=2)
    tokens_per_parameter = steps * batch_size * sizer.example_tokens / largest.non_embedding_parameters
    is_undertrained = tokens_per_parameter < _MIN_TOKENS_PER_PARAMETER and not is_smallest
    if largest_run.problem or steps < _MIN_STEPS or is_undertrained:
        return None

    branch_steps = [math.floor(share * steps) for share in _BRANCH_SHARES]
    cool_down_hours = sum(step // 4 * step_hours(step + step // 4) for step in branch_steps)
    device_hours = len(_RATE_FACTORS) * (steps * step_hours(steps) + cool_down_hours)
    return LadderDesign([shape.hidden for shape in shapes], batch_size, steps, device_hours)


def ladder_command(design: LadderDesign, values: Mapping[str, Any], run: PretrainSettings, on_cpu: bool) -> list[str]:
    """Return the command line of this ladder for a run, of which `values` are given and `run` is resolved."""
    values = dict(values)
    shape = new_architecture(run, vocab_size=1)
    if shape.family == "modern":  # The ladder's small models must start as the run does, whatever suits their size.
        values["copy_init"] = shape.copy_init
    if "gaps_like" not in values:  # The columns are then those of the probe, which the ladder leaves out.
        values = {name: value for name, value in values.items() if name not in ("document_field", "summary_field")}
    flags = values_to_arguments(PretrainSettings, {name: values[name] for name in _COPIED_SETTINGS if name in values})
    middle_rate = learning_rate_at(design.widths[1], run.optimizer)
    variables: dict[str, Sequence[object]] = {
        "shards": values["shards"],
        "pretraining": flags,
        "widths": design.widths,
        "learning_rates": [f"{factor * middle_rate:.2g}" for factor in _RATE_FACTORS],
        "batch_size": [design.batch_size],
        "steps": [design.steps],
        "earlier_steps": [math.floor(share * design.steps) for share in _BRANCH_SHARES[:-1]],
        # On a small budget, the recipe's own validations would take longer than the training.
        "validation_examples": [min(design.steps * design.batch_size // 20, _MAX_VALIDATION_EXAMPLES)],
    }
    if on_cpu:
        variables["gpus"] = [0]
    words = ["run", "ladder", "--out", f"{values['out'].rstrip('/')}-ladder"]
    for name, items in variables.items():
        escaped_items = (str(item).replace(",", "\\,") for item in items)
        words += ["--set", f"{name}={','.join(escaped_items)}"]
    return words
