"""Chooses among the sizes of a model by their predicted losses, and finds the learning rate for the choice."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gapsum.model.architecture import Architecture
from gapsum.training.costs import SizedRun
from gapsum.training.ladder.folder import Ladder
from pretrain.training.budget.sizing import TOO_LARGE, Sizer
from pretrain.training.presets import learning_rate_at

# A fit of a few small runs can be far off. It may move the size from the published law's by this factor,
_MAX_SIZE_FACTOR = 8
# and the learning rate by this factor from where the presets' trend leads from its largest run.
_MAX_RATE_FACTOR = 4
_FAR_FROM_PUBLISHED = "too far from the published law"
# The neighbours of a size have about so many times its parameters.
_NEIGHBOUR_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)


@dataclass(frozen=True)
class Comparison:
    """Holds a run of each size with its predicted loss, the law that predicted it, and sentences on that law."""

    runs: Sequence[SizedRun]
    law: Literal["published", "ladder"]
    notes: Sequence[str] = ()

    @property
    def best(self) -> SizedRun | None:
        """The run with the lowest loss among those without a problem."""
        return lowest_loss([run for run in self.runs if not run.problem])

    def neighbours(self, chosen: SizedRun) -> list[SizedRun]:
        """Return the chosen run, the best, and those of about a quarter to four times the chosen size, by size."""

        def nearest(parameters: float) -> SizedRun:
            return min(self.runs, key=lambda run: abs(math.log(run.non_embedding_parameters / parameters)))

        runs = {nearest(factor * chosen.non_embedding_parameters) for factor in _NEIGHBOUR_FACTORS}
        return sorted(runs | {chosen, self.best or chosen}, key=lambda run: run.parameters)


def lowest_loss(runs: Sequence[SizedRun]) -> SizedRun | None:
    """Return the run with the lowest predicted loss, or None if there are no runs."""
    return min(runs, key=lambda run: run.predicted_loss or math.inf, default=None)


def compare_sizes(sizer: Sizer, shapes: Sequence[Architecture], ladder: Ladder | None) -> Comparison:
    """Fit a run to each of the shapes, which are sorted by size, and predict its loss."""
    # The smallest size suits any text, and so does a size that the ladder has trained.
    always_allowed = max(shapes[0].non_embedding_parameters, ladder.max_parameters if ladder else 0)
    runs = []
    for shape in shapes:
        run = sizer.fit(shape)
        is_too_large = run.non_embedding_parameters > always_allowed and not sizer.text_supports(run)
        problem = TOO_LARGE if is_too_large and not run.problem else run.problem
        runs.append(dataclasses.replace(run, predicted_loss=sizer.published_loss(run), problem=problem))
    published = Comparison(runs, "published")
    return _by_ladder(published, sizer, ladder) if ladder else published


def _by_ladder(published: Comparison, sizer: Sizer, ladder: Ladder) -> Comparison:
    """Return the same runs with the ladder's losses, unless its fit cannot weigh size against tokens."""
    if not (ladder.loss.size_coefficient and ladder.loss.token_coefficient):
        note = "The ladder's fit cannot weigh size against tokens, so the published law chooses the size."
        return dataclasses.replace(published, notes=[note])

    runs = []
    for run in published.runs:
        loss = ladder.loss(run.non_embedding_parameters, sizer.effective_tokens(run))
        runs.append(dataclasses.replace(run, predicted_loss=loss))
    unbounded = Comparison(runs, "ladder")
    ladder_best, published_best = unbounded.best, published.best
    if ladder_best is None or published_best is None:
        return unbounded

    def is_far(run: SizedRun) -> bool:
        factor = run.non_embedding_parameters / published_best.non_embedding_parameters
        return not run.problem and not 1 / _MAX_SIZE_FACTOR <= factor <= _MAX_SIZE_FACTOR

    if not is_far(ladder_best):
        return unbounded
    note = (
        f"The ladder's fit is doubtful: it favours width {ladder_best.width:,}, and the published law "
        f"{published_best.width:,}. Only sizes within {_MAX_SIZE_FACTOR} times of the published law's are considered. "
        "A ladder with more widths and steps gives a firmer fit."
    )
    bounded = [dataclasses.replace(run, problem=_FAR_FROM_PUBLISHED) if is_far(run) else run for run in runs]
    return Comparison(bounded, "ladder", [note])


def ladder_learning_rate(ladder: Ladder, run: SizedRun) -> tuple[float, list[str]]:
    """Return the learning rate that the ladder predicts for a run, and the sentences that explain it."""
    ladder_batch_size, optimizer = ladder.settings["batch_size"], ladder.settings["optimizer"]
    fitted = ladder.learning_rate(run.non_embedding_parameters, run.tokens)
    batch_factor = math.sqrt(run.batch_size / ladder_batch_size)
    predicted = fitted * batch_factor
    notes = [
        f"The ladder predicts a best learning rate of {fitted:.2g} at its batch of {ladder_batch_size:,}. "
        f"That is multiplied by {batch_factor:.2f}, the square root of the ratio of the batches."
    ]

    largest = ladder.rungs[-1]
    by_trend = largest.best_rate * learning_rate_at(run.width, optimizer) / learning_rate_at(largest.width, optimizer)
    rate = min(max(predicted, by_trend / _MAX_RATE_FACTOR), by_trend * _MAX_RATE_FACTOR)
    if rate != predicted:
        notes.append(
            f"The result, {predicted:.2g}, is doubtful: from the ladder's largest run, the presets' trend leads to "
            f"{by_trend:.2g}. The learning rate is kept within {_MAX_RATE_FACTOR} times of that."
        )
    return float(f"{rate:.2g}"), notes
