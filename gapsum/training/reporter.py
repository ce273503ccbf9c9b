"""Tells the user how training goes: the progress line, `metrics.jsonl` and TensorBoard."""

import collections
import contextlib
import textwrap
from collections.abc import Mapping

from gapsum.runtime.progress import Progress, say
from gapsum.training.metrics import Metrics
from gapsum.training.run import RunFolder
from gapsum.training.task import Validation


class Reporter:
    """Lives on the first rank alone."""

    def __init__(
        self, run: RunFolder, title: str, step: int, steps: int, peak_flops: float, stack: contextlib.ExitStack
    ) -> None:
        """`peak_flops` is the sum over all ranks."""
        self._metrics = stack.enter_context(Metrics(run, step))
        self._progress = stack.enter_context(Progress(title, steps, "steps", done=step))
        self._peak_flops, self._logged_step, self._note = peak_flops, step, ""
        self._counts: collections.Counter[str] = collections.Counter()
        self._seconds = self._waited = self._flops = 0.0

    def count(self, step: int, loss: float, counts: Mapping[str, int], flops: float, seconds: float) -> None:
        self._counts.update(counts)
        self._flops += flops
        self._seconds += seconds
        self._progress.update(step, f"loss {loss:.3f}{self._note}")

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Speeds and counts cover the steps since the last line."""
        seconds = self._seconds
        speed, share = self._counts["tokens"] / seconds, self._flops / seconds / self._peak_flops
        speeds = {
            "data_wait_share": round(min(self._waited / seconds, 1), 4),
            "tokens_per_second": round(speed, 1),
            "seconds_per_step": round(seconds / (step - self._logged_step), 4),
            "share_of_peak": round(share, 4),
        }
        self._metrics.add(step, {**values, **speeds, **self._counts})
        self._note = f", {speed:,.0f} tokens/s, {share:.0%} of peak, {values['memory_gb']:.1f} GB"
        self._counts.clear()
        self._seconds = self._waited = self._flops = 0.0
        self._logged_step = step

    def validated(self, step: int, validation: Validation) -> None:
        if validation.scores:
            self._metrics.add(step, validation.scores, validation.samples)
            say(f"Step {step:,}: " + ", ".join(f"{n.replace('_', ' ')} {v:.3f}" for n, v in validation.scores.items()))
        for sample in validation.samples[:1]:
            for name, text in sample.items():
                say(f"  {name + ':':<11}{textwrap.shorten(text, 200, placeholder=' ...')}")

    def flush(self) -> None:
        self._metrics.flush()
