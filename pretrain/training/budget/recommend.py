"""Recommends the settings that a `pretrain` command leaves open, for a budget. This module needs no torch."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from gapsum.commands.command import values_to_arguments
from gapsum.commands.settings import flag_of
from gapsum.model.architecture import Architecture, head_size_at
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Budget, PlannedOutputs, Recommendation, SizedRun, worth_of_epochs
from gapsum.training.ladder.folder import Ladder, read_ladder
from gapsum.training.run import RunFolder
from gapsum.training.settings import STEPS_THAT_COMPILE
from pretrain.training.budget.choice import Comparison, compare_sizes, ladder_learning_rate, lowest_loss
from pretrain.training.budget.ladders import (
    design_ladder,
    ladder_command,
    notes_on_start,
    require_ladder_vocabulary,
    with_ladder_values,
)
from pretrain.training.budget.preparation import planned_outputs, prepare_shards
from pretrain.training.budget.published import FITTED_PARAMETERS, HARMLESS_EPOCHS, MAX_USEFUL_EPOCHS
from pretrain.training.budget.sizing import OUT_OF_MEMORY, OVER_BUDGET, TOO_LARGE, WIDTHS, Sizer, round_down
from pretrain.training.costs import estimate_run
from pretrain.training.plan import new_architecture, resolve
from pretrain.training.presets import nearest_size
from pretrain.training.settings import PretrainSettings

# Any of these fixes the model's size.
_SIZE_SETTINGS = ("preset", "width", "hidden", "init")
# A run that reaches this share of the budget, or of the useful epochs, is limited by it.
_NEARLY_ALL = 0.9
# The recommended command gets this --out if none is given.
_DEFAULT_OUT = "runs/pretrain"
# A corpus of so many examples is never repeated.
_ENDLESS_EXAMPLES = 10**15

_PUBLISHED_LOSS = (
    "The loss is that of Muennighoff and others (2023), published for decoders on C4. Its parameters are taken to be "
    "those outside the embedding matrix, and its tokens those of the targets."
)
_PUBLISHED_BATCH = (
    "The batch grows with the tokens as in nanochat, which is also for decoders, but leaves at least "
    f"{STEPS_THAT_COMPILE:,} steps where it can. Only flags give a run over {MAX_USEFUL_EPOCHS} epochs."
)
_DEFAULT_RATE = "The learning rate is the presets' for this size. It has not been tuned for this batch or this text."


@dataclass(frozen=True)
class _Search:
    """Holds the runs that a budget buys with one preset, and the one that is chosen."""

    preset: str
    sizer: Sizer
    shapes: Sequence[Architecture]
    comparison: Comparison
    run: SizedRun


def recommend(given: Mapping[str, Any], budget: Budget) -> Recommendation:
    """Return the run with the lowest predicted loss that the budget buys, and that keeps all the `given` values."""
    given = {"out": _DEFAULT_OUT, **given}
    _require_new_run(given, budget)
    shards, preparation = prepare_shards(given, budget.vocab_size)
    planned = planned_outputs(preparation)
    values = {**given, "shards": shards}
    is_size_given = any(name in given for name in _SIZE_SETTINGS)
    ladder = read_ladder(budget.ladder) if budget.ladder else None
    if ladder:
        require_ladder_vocabulary(ladder, shards, budget.vocab_size)
        values = with_ladder_values(values, ladder)

    search = _search_with_nearest_preset(values, planned, budget, ladder, is_size_given)
    run = search.run
    values |= {"preset": search.preset, "batch_size": run.batch_size, "steps": run.steps}
    if not is_size_given:
        values["width"] = run.width
    limit = _limit(run, search.sizer)
    notes = [*_notes_on_limit(limit, search, given), *_notes_on_size(search, given), *search.comparison.notes]
    assumptions = [_PUBLISHED_BATCH]
    if search.comparison.law == "published" and "init" not in given:
        assumptions.append(_PUBLISHED_LOSS)
        if not min(FITTED_PARAMETERS) <= run.non_embedding_parameters <= max(FITTED_PARAMETERS):
            notes.append("The published law was not fitted on models of this size, so it is a rough guide here.")

    extrapolation = None
    if ladder:
        extrapolation = {
            "parameters": run.non_embedding_parameters / ladder.max_parameters,
            "tokens": run.tokens / ladder.max_tokens,
        }
        notes += [_extrapolation_note(extrapolation, ladder), *ladder.warnings]
    if ladder and "learning_rate" not in given:
        values["learning_rate"], rate_notes = ladder_learning_rate(ladder, run)
        notes += rate_notes
    elif "learning_rate" not in given:
        assumptions.append(_DEFAULT_RATE)
    resolved = resolve(PretrainSettings._from_values(values)).settings
    values["learning_rate"] = resolved.learning_rate
    if ladder:
        notes += notes_on_start(ladder, resolved)

    design = None
    if not ladder and "init" not in given and len(search.shapes) > 1:
        design = design_ladder(search.sizer, search.shapes, run, budget)
        if design is None:
            notes.append("No ladder is suggested: the text, or a few percent of the budget, are too little for one.")
    return Recommendation(
        run=run,
        learning_rate=resolved.learning_rate,
        limit=limit,
        sizes=[] if "init" in given else search.comparison.neighbours(run),
        law=None if "init" in given else search.comparison.law,
        commands=[*preparation, ["pretrain", *values_to_arguments(PretrainSettings, values)]],
        notes=notes,
        assumptions=assumptions,
        ladder_command=ladder_command(design, values, resolved, budget.on_cpu) if design else None,
        ladder_device_hours=design.device_hours if design else None,
        extrapolation=extrapolation,
    )


def _require_new_run(given: Mapping[str, Any], budget: Budget) -> None:
    """Raise unless the command begins a run whose length is its own to choose."""
    for name in ("cool_down_from", "branch_from"):
        if name in given:
            raise GapsumError(f"--hours plans a new run, and {flag_of(name)} goes on from one. Leave out --hours.")
    if "shards" not in given:
        raise GapsumError("SHARDS must be given: `gapsum plan --hours H -- pretrain SHARDS`.")
    if RunFolder(given["out"]).has_begun:
        raise GapsumError(f"--hours plans a new run, and {given['out']} has begun. Give another --out.")
    if given.get("steps") == 0:
        raise GapsumError("--steps 0 trains nothing. Leave it out, and --hours decides the steps.")
    if budget.ladder and "init" in given:
        raise GapsumError("A ladder predicts runs from scratch, and --init is a trained model. Leave one out.")


# The search


def _search_with_nearest_preset(
    values: Mapping[str, Any], planned: PlannedOutputs, budget: Budget, ladder: Ladder | None, is_size_given: bool
) -> _Search:
    """Search with the given preset, or else with the one that is nearest to the size that the search then finds.

    Each search has one preset for all sizes, since losses compare only within one objective.
    """
    if "preset" in values:
        return _search(values, planned, budget, ladder, is_size_given)
    prefix = "modern-" if _takes_modern_preset(values) else ""
    preset = prefix + nearest_size(values.get("width") or values.get("hidden") or WIDTHS[-1])
    searches: dict[str, _Search] = {}
    while preset not in searches:
        search = searches[preset] = _search({**values, "preset": preset}, planned, budget, ladder, is_size_given)
        preset = prefix + nearest_size(search.run.width)
    return search


def _takes_modern_preset(values: Mapping[str, Any]) -> bool:
    """Return whether the run's model is a modern one. A new model is, unless --strategy none needs a PEGASUS."""
    if "init" in values:
        return isinstance(resolve_model(values["init"]).architecture, ModernArchitecture)
    return values.get("strategy") != "none"


def _search(
    values: Mapping[str, Any], planned: PlannedOutputs, budget: Budget, ladder: Ladder | None, is_size_given: bool
) -> _Search:
    """Compare the sizes, and choose the best or the given one. Raise if that cannot be trained."""
    # The template is of a run that is long enough to compile. `Sizer` prices a shorter one without that.
    template_values = {**values, "steps": STEPS_THAT_COMPILE, "snapshots": ()}
    if "heads" in values and not is_size_given:  # They need not divide the preset's own width.
        template_values["width"] = values["heads"] * head_size_at(WIDTHS[-1])
    template = estimate_run(PretrainSettings._from_values(template_values), planned, warns=False)
    settings = cast(PretrainSettings, template.settings)
    sizer = Sizer(
        template, budget.price, budget.device_hours, budget.ranks, values.get("batch_size"), values.get("steps")
    )
    shapes = [template.shape] if settings.init or settings.hidden else _shapes_by_width(settings, template.shape)
    comparison = compare_sizes(sizer, shapes, ladder)

    if is_size_given:
        run = next(run for run in comparison.runs if run.width == template.shape.hidden)
    else:
        run = comparison.best or comparison.runs[0]
    _require_possible(run, sizer)
    if settings.init:  # The laws are for runs from scratch.
        run = dataclasses.replace(run, predicted_loss=None, problem=None)
    return _Search(settings.preset, sizer, shapes, comparison, run)


def _shapes_by_width(settings: PretrainSettings, own_shape: Architecture) -> list[Architecture]:
    """Return the settings' own architecture, and that at each width which their other sizes allow, by width."""
    shapes = [own_shape]
    for width in set(WIDTHS) - {own_shape.hidden}:
        with contextlib.suppress(GapsumError):  # The given --heads do not divide this width.
            shapes.append(new_architecture(dataclasses.replace(settings, width=width), own_shape.vocab_size))
    return sorted(shapes, key=lambda shape: shape.hidden)


def _require_possible(run: SizedRun, sizer: Sizer) -> None:
    if run.problem == OUT_OF_MEMORY:
        raise GapsumError(
            f"A model of width {run.width:,} ({run.parameters:,} parameters) does not fit in the memory of "
            f"{sizer.ranks:,} rank(s). Give a smaller size, more --gpus, or --activation-checkpointing."
        )
    if run.problem == OVER_BUDGET:
        if sizer.given_steps:
            problem = f"{run.steps:,} steps of {run.batch_size:,} examples take {run.device_hours:,.3g} device-hours"
        else:
            problem = f"hardly a step of {run.batch_size:,} examples can be trained"
        raise GapsumError(
            f"The budget is too small: at width {run.width:,}, {problem}. "
            "Give more --hours, or leave the size, --batch-size and --steps to the plan."
        )


# What the user is told


def _limit(run: SizedRun, sizer: Sizer) -> Literal["budget", "corpus", "flags"]:
    if run.device_hours >= _NEARLY_ALL * sizer.device_hours:
        return "budget"
    has_epochs_left = run.epochs < _NEARLY_ALL * MAX_USEFUL_EPOCHS
    return "flags" if sizer.given_steps and has_epochs_left else "corpus"


def _notes_on_limit(limit: str, search: _Search, given: Mapping[str, Any]) -> list[str]:
    """Return the sentences on what limits the run, and on the text that the whole budget would need."""
    run, sizer = search.run, search.sizer
    corpora = sizer.template.corpora
    most_repeated = max(corpora, key=lambda corpus: corpus.epochs(1))
    repeats = (
        f"The run makes {run.epochs:,.0f} epochs over {most_repeated.path}, "
        f"which are worth {worth_of_epochs(run.epochs):.0%} of as much new text."
    )
    if limit == "flags":
        return ["The given --steps, and not the budget, are the limit. Leave them out to use all the hours."]
    if limit == "budget":
        return [f"{repeats} More text would help."] if run.epochs > HARMLESS_EPOCHS else []

    notes = [f"The corpus, and not the budget, is the limit. {repeats} More would mostly be learnt by heart."]
    endless = [dataclasses.replace(corpus, examples=_ENDLESS_EXAMPLES) for corpus in corpora]
    unlimited_sizer = dataclasses.replace(sizer, template=dataclasses.replace(sizer.template, corpora=endless))
    if unlimited := compare_sizes(unlimited_sizer, search.shapes, None).best:
        unlimited_epochs = most_repeated.epochs(unlimited.steps * unlimited.batch_size)
        factor = round_down(math.ceil(unlimited_epochs / HARMLESS_EPOCHS), digits=2)
        if factor > 1:
            notes.append(f"To use the budget in {HARMLESS_EPOCHS} epochs, give about {factor:,} times as much text.")
    if len(corpora) > 1 and "weights" in given:
        notes.append(f"With less of the --weights for {most_repeated.path}, the run could be longer.")
    return notes


def _notes_on_size(search: _Search, given: Mapping[str, Any]) -> list[str]:
    """Return the sentences on a better size, which the given flags or the memory rule out."""
    if "init" in given:
        return ["--init fixes the size. The laws are for runs from scratch, so no loss is predicted."]
    run, best = search.run, search.comparison.best
    notes = []
    if best and best.width != run.width:
        flag = flag_of("width" if "width" in given else "preset")
        verdict = f"is {TOO_LARGE}" if run.problem == TOO_LARGE else "is not the best for this budget"
        notes.append(f"The size that {flag} gives is kept, but {verdict}. The plan would choose --width {best.width}.")
    suited_to_text = [other for other in search.comparison.runs if search.sizer.text_supports(other)]
    with_more_memory = lowest_loss([other for other in suited_to_text if other.problem in (None, OUT_OF_MEMORY)])
    if with_more_memory and with_more_memory.problem:
        notes.append(
            f"Width {with_more_memory.width:,} is predicted to be better, but {OUT_OF_MEMORY}. "
            "Plan with more --gpus, or with --activation-checkpointing."
        )
    return notes


def _extrapolation_note(factors: Mapping[str, float], ladder: Ladder) -> str:
    measured = (
        f"The run has {factors['parameters']:,.1f} times the parameters of the ladder's largest model "
        f"({ladder.max_parameters:,} without the embedding matrix), and {factors['tokens']:,.1f} times the tokens of "
        f"its longest run ({ladder.max_tokens:.3g})."
    )
    if max(factors.values()) <= 1:
        return f"{measured} The fit need not extrapolate."
    return f"{measured} The further the fit extrapolates, the less it is to be trusted."
