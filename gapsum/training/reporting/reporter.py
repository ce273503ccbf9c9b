"""Turns the results of steps and validations into the progress line and the run's metrics."""

import collections
import contextlib
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say
from gapsum.training.look_ahead import StepResult
from gapsum.training.reporting.metrics import MetricsWriter
from gapsum.training.reporting.probe_scores import format_probe_score, probe_scores_in
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import ParameterGroup, Task, ValidationResult

_SHOWN_SAMPLE_CHARACTERS = 200


@dataclass
class _Totals:
    """Sums over the steps since the last line of metrics."""

    steps: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    flops: float = 0.0
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


class Reporter:
    """Reports on the training. Only the first rank has one.

    A write that fails does not raise, since the other ranks would then wait for this one forever. The error is kept in
    `failure`, nothing more is reported, and the loop raises the error on all ranks.
    """

    def __init__(
        self,
        metrics: MetricsWriter,
        progress: Progress,
        settings: TrainingSettings,
        task: Task,
        groups: Sequence[ParameterGroup],
        world_size: int,
        peak_flops: float,
    ) -> None:
        """`peak_flops` is the sum over all ranks' devices."""
        self._metrics = metrics
        self._progress = progress
        self._settings = settings
        self._task = task
        self._groups = groups
        self._world_size = world_size
        self._peak_flops = peak_flops
        self._totals = _Totals()
        self._speed_note = ""
        self._probe_note = ""
        self.failure: Exception | None = None

    def add_data_wait(self, seconds: float) -> None:
        """Count time that the loop spent waiting for the data loader."""
        self._totals.data_wait_seconds += seconds

    def report_step(self, result: StepResult, log: bool) -> None:
        """Show a step on the progress line, and with `log` also write a line of metrics."""
        if self.failure:
            return
        self._totals.steps += 1
        self._totals.seconds += result.seconds
        self._totals.flops += result.flops
        self._totals.counts.update(result.counts)
        with self._recording_failure():
            self._progress.update(result.step, f"loss {result.loss:.3f}{self._probe_note}{self._speed_note}")
            if log:
                self._log_step(result)

    def report_validation(self, step: int, validation: ValidationResult) -> None:
        """Write a validation's scores and samples to the metrics, and print the scores and the first sample."""
        if self.failure:
            return
        with self._recording_failure():
            if validation.scores:
                self._metrics.add(step, validation.scores, validation.samples)
                self._show_scores(step, validation.scores)
            if validation.samples:
                for name, text in validation.samples[0].items():
                    say(f"  {name + ':':<11}{textwrap.shorten(text, _SHOWN_SAMPLE_CHARACTERS, placeholder=' ...')}")

    def flush(self) -> None:
        """Store the metrics so far. This must precede a checkpoint, whose steps will never be logged again."""
        if self.failure:
            return
        with self._recording_failure():
            self._metrics.flush()

    def _show_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Print a validation's scores. The probe's get a line of their own, and its ROUGE-1 joins the progress line."""
        probe = {key: format_probe_score(key, score) for key, score in probe_scores_in(scores).items()}
        others = [f"{name.replace('_', ' ')} {score:.3f}" for name, score in scores.items() if name not in probe]
        if others:
            say(f"Step {step:,}: {', '.join(others)}")
        if probe:
            rouge = " / ".join(probe[f"probe_rouge{kind}"] for kind in "12L")
            bits = f", {probe['probe_bits_per_byte']} bits per byte" if "probe_bits_per_byte" in probe else ""
            say(f"Step {step:,}, probe: ROUGE-1 / 2 / L {rouge}, LEAD's ROUGE-1 {probe['probe_lead_rouge1']}{bits}")
            self._probe_note = f", probe ROUGE-1 {probe['probe_rouge1']}"

    def _log_step(self, result: StepResult) -> None:
        """Write a line of metrics. Its speeds and counts cover all steps since the line before."""
        totals = self._totals
        tokens_per_second = totals.counts["tokens"] / totals.seconds
        mfu = totals.flops / totals.seconds / self._peak_flops
        memory_gb = round(result.peak_memory_bytes / 1e9, 3)

        values = {"loss": result.loss, "gradient_norm": result.gradient_norm}
        values |= self._task.data_progress(result.step)
        values |= self._term_losses(result)
        if self._settings.skip_spikes:
            values["skipped_steps"] = result.skipped_steps
        values |= self._learning_rates(result.step)
        values |= {
            "world_size": self._world_size,
            "memory_gb": memory_gb,
            "data_wait_share": round(min(totals.data_wait_seconds / totals.seconds, 1), 4),
            "tokens_per_second": round(tokens_per_second, 1),
            "seconds_per_step": round(totals.seconds / totals.steps, 4),
            "share_of_peak": round(mfu, 4),
            **totals.counts,
        }
        self._metrics.add(result.step, values)

        self._speed_note = f", {tokens_per_second:,.0f} tokens/s, {mfu:.0%} MFU, {memory_gb:.1f} GB"
        self._totals = _Totals()

    def _term_losses(self, result: StepResult) -> dict[str, float]:
        """Return the mean of each term that the batch had, except for a term that is the whole loss."""
        terms = self._task.terms
        weighted_terms = [term for term in terms if term.weight]
        losses = {}
        for term, mean, divisor in zip(terms, result.term_means, result.term_divisors, strict=True):
            is_whole_loss = weighted_terms == [term]
            if divisor and not is_whole_loss:
                losses[f"loss_{term.name}"] = mean
        return losses

    def _learning_rates(self, step: int) -> dict[str, float]:
        """Return the learning rate of each parameter group, by the name under which it is logged."""
        first_group, *other_groups = self._groups
        learning_rates = {"learning_rate": first_group.schedule.learning_rate(step)}
        for index, group in enumerate(other_groups, 1):
            learning_rates[f"{group.name or index}_learning_rate"] = group.schedule.learning_rate(step)
        return learning_rates

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except (GapsumError, OSError) as error:
            self.failure = error
