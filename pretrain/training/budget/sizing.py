"""Finds the batch and the steps that a budget buys for a model of one size, and predicts the loss of that run."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from gapsum.model.architecture import Architecture
from gapsum.training.costs import REPEAT_DECAY, SizedRun, StepPrice, TrainingCost, discounted
from gapsum.training.settings import STEPS_THAT_COMPILE
from pretrain.training.budget.published import (
    MAX_USEFUL_EPOCHS,
    max_useful_parameters,
    published_batch_tokens,
    published_loss,
)

# The widths that are tried.
WIDTHS = (*range(32, 256, 32), *range(256, 1024, 64), *range(1024, 2048, 128), *range(2048, 8193, 256))

OVER_BUDGET = "over the budget"
OUT_OF_MEMORY = "does not fit in memory"
TOO_LARGE = "too large for the text"

_MIN_BATCH_SIZE = 16
# A budget that buys fewer steps than this is too small for the model.
_MIN_STEPS = 10
# With given steps, the batch may grow to so many times the published one in order to use the budget.
_MAX_BATCH_EXCESS = 4
_MAX_BATCH_SIZE = 1 << 20


@dataclass(frozen=True)
class Sizer:
    """Fits runs to a budget. All have the same data and objective, and differ in their size, batch and steps."""

    # This has the settings, the mean lengths and the corpora. Its own size, batch and steps do not count.
    template: TrainingCost
    price: Callable[[TrainingCost], StepPrice]
    device_hours: float
    ranks: int
    given_batch_size: int | None = None
    given_steps: int | None = None
    max_epochs: float = MAX_USEFUL_EPOCHS

    @property
    def example_tokens(self) -> float:
        """The mean source and target tokens of an example."""
        return self.template.source_tokens + self.template.target_tokens

    @property
    def max_examples(self) -> float:
        """The examples after which the most repeated corpus has had `max_epochs`."""
        return self.max_epochs / self._epochs(1)

    def fit(self, shape: Architecture) -> SizedRun:
        """Return the longest useful run of this model, with its problem if it has one."""
        batch_size = self.given_batch_size or self._batch_size(shape)
        steps = self.given_steps or self._steps(shape, batch_size)
        price = self.step_price(shape, batch_size, steps)
        problem = None
        if not price.fits_in_memory:
            problem = OUT_OF_MEMORY
        elif (self.given_steps or max(steps, _MIN_STEPS)) * price.device_hours > self.device_hours:
            problem = OVER_BUDGET
        return SizedRun(
            width=shape.hidden,
            parameters=shape.parameters,
            non_embedding_parameters=shape.non_embedding_parameters,
            batch_size=batch_size,
            steps=steps,
            tokens=steps * batch_size * self.example_tokens,
            epochs=self._epochs(steps * batch_size),
            device_hours=steps * price.device_hours,
            problem=problem,
        )

    def step_price(self, shape: Architecture, batch_size: int, steps: int) -> StepPrice:
        """Return the price of one step in a run of so many, whose number decides whether it is compiled."""
        cost = self.template
        if cost.settings.compile is None and steps < STEPS_THAT_COMPILE:
            cost = dataclasses.replace(cost, can_compile=False)
        return self.price(dataclasses.replace(cost, shape=shape, examples_by_step=batch_size))

    def published_loss(self, run: SizedRun) -> float:
        """Return the run's loss by the published law, whose tokens are those that a model predicts: the targets'."""
        examples, target_tokens = run.steps * run.batch_size, self.template.target_tokens
        effective_tokens = self._effective_examples(examples) * target_tokens
        distinct_tokens = self._distinct_examples(examples) * target_tokens
        return published_loss(run.non_embedding_parameters, effective_tokens, distinct_tokens)

    def effective_tokens(self, run: SizedRun) -> float:
        """Return the run's source and target tokens, with the repeated ones at their worth."""
        return self._effective_examples(run.steps * run.batch_size) * self.example_tokens

    def text_supports(self, run: SizedRun) -> bool:
        """Return whether the text is enough for the run's size. With given steps, only what the run reads counts."""
        examples = run.steps * run.batch_size if self.given_steps else self.max_examples
        distinct_tokens = self._distinct_examples(examples) * self.template.target_tokens
        return run.non_embedding_parameters <= max_useful_parameters(distinct_tokens)

    def _epochs(self, examples: float) -> float:
        return max(corpus.epochs(examples) for corpus in self.template.corpora)

    def _distinct_examples(self, examples: float) -> float:
        return sum(corpus.examples * min(corpus.epochs(examples), 1) for corpus in self.template.corpora)

    def _effective_examples(self, examples: float) -> float:
        corpora = self.template.corpora
        return sum(corpus.examples * discounted(corpus.epochs(examples), REPEAT_DECAY) for corpus in corpora)

    def _published_batch_size(self, examples: float) -> float:
        return published_batch_tokens(examples * self.example_tokens) / self.example_tokens

    def _batch_size(self, shape: Architecture) -> int:
        """Return the batch that is nearest to the published one in doublings, and leaves enough steps to compile.

        The published law comes from larger runs. Alone, it would leave a small run a few hundred steps.
        """
        batch_size = max(_MIN_BATCH_SIZE, self.ranks)
        if self.given_steps:
            return self._batch_size_for_steps(shape, self.given_steps, smallest=batch_size)
        while True:
            doubled = 2 * batch_size
            steps = self._steps(shape, doubled)
            if steps < STEPS_THAT_COMPILE or doubled > math.sqrt(2) * self._published_batch_size(steps * doubled):
                return batch_size
            batch_size = doubled

    def _batch_size_for_steps(self, shape: Architecture, steps: int, smallest: int) -> int:
        """Return the largest batch with which so many steps are useful and within the budget, or else `smallest`."""

        def is_too_large(batch_size: int) -> bool:
            examples = steps * batch_size
            if examples > self.max_examples or batch_size > _MAX_BATCH_EXCESS * self._published_batch_size(examples):
                return True
            return steps * self.step_price(shape, batch_size, steps).device_hours > self.device_hours

        sizes = range(smallest, _MAX_BATCH_SIZE)
        acceptable_count = bisect.bisect_left(sizes, True, key=is_too_large)
        return sizes[max(acceptable_count - 1, 0)]

    def _steps(self, shape: Architecture, batch_size: int) -> int:
        """Return the most steps that the budget and the text allow, and at least one."""
        useful_steps = self.max_examples / batch_size
        long_run_price = self.step_price(shape, batch_size, STEPS_THAT_COMPILE)
        steps = min(self.device_hours / long_run_price.device_hours, useful_steps)
        if steps < STEPS_THAT_COMPILE:
            short_run_price = self.step_price(shape, batch_size, STEPS_THAT_COMPILE - 1)
            steps = min(self.device_hours / short_run_price.device_hours, steps)
        return round_down(max(steps, 1), digits=3)


def round_down(value: float, digits: int) -> int:
    """Return the largest whole number up to `value` that has at most so many significant digits."""
    whole = int(value)
    unit: int = 10 ** max(len(str(whole)) - digits, 0)
    return whole - whole % unit
