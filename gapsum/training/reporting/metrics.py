"""Reads and writes a run's `metrics.jsonl`, and sends the same numbers to TensorBoard and to a tracker."""

import contextlib
import io
import json
import os
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from gapsum.io import storage
from gapsum.io.mirror import Mirror
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.runtime.progress import warn
from gapsum.training.reporting.trackers import RunOutcome, Tracker
from gapsum.training.run import RunFolder, read_metrics


class MetricsWriter:
    """Writes each line of metrics to `metrics.jsonl`, to TensorBoard and to the run's `--tracker`."""

    def __init__(self, run: RunFolder, start_step: int) -> None:
        """Drop what was logged after `start_step`, because those steps will be taken again."""
        kept_lines = [line for line in read_metrics(run.metrics) if line["step"] <= start_step]
        storage.write_bytes(run.metrics, b"".join(_encode_line(line) for line in kept_lines))
        self._open_files = contextlib.ExitStack()
        self._metrics_file = self._open_files.enter_context(Mirror(run.metrics))

        events_name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        events_file = self._open_files.enter_context(Mirror(storage.join(run.path, "tensorboard", events_name)))
        self._tensorboard = _TensorBoardWriter(events_file, start_step)

        tracker_name = run.settings.get("tracker")
        self._tracker = Tracker(tracker_name, run) if tracker_name else None

    def add(self, step: int, values: Mapping[str, float], samples: Sequence[Mapping[str, str]] = ()) -> None:
        """Write one line. The samples are the user's text, so the tracker does not get them."""
        line: dict[str, Any] = {"step": step, **values}
        if samples:
            line["samples"] = samples
        self._metrics_file.append(_encode_line(line))
        if self._tracker:
            self._tracker.add(step, values)
        self._tensorboard.add(step, values, samples)

    def flush(self) -> None:
        """Bring `metrics.jsonl` up to date in the run's folder, which may be in an object store."""
        self._metrics_file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._tracker:
            self._tracker.end(_outcome_of(error))
        self._open_files.close()


def _encode_line(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _outcome_of(error: BaseException | None) -> RunOutcome:
    """Return how a tracker should mark a run that ended with this error, or with none."""
    if error is None:
        return "FINISHED"
    was_stopped = isinstance(error, GapsumError) and error.exit_code == StoppedError.exit_code
    return "KILLED" if was_stopped else "FAILED"


class _TensorBoardWriter:
    """Appends TensorBoard's events to a file. If that fails, it warns once and writes no more.

    TensorBoard's own writer would upload its whole file at each flush, and would fail in a background thread.
    """

    def __init__(self, file: Mirror, start_step: int) -> None:
        self._file: Mirror | None = file
        # At the start of a session, TensorBoard drops what it has from that step on.
        session_start = {"step": start_step + 1, "session_log": {"status": "START"}}
        self._append([{"file_version": "brain.Event:2"}, session_start])

    def add(self, step: int, values: Mapping[str, float], samples: Sequence[Mapping[str, str]]) -> None:
        """Write the values as scalars, and the samples as texts."""
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        texts = [_text_summary(f"sample/{number}", sample) for number, sample in enumerate(samples)]
        self._append([{"step": step, "summary": {"value": [*scalars, *texts]}}])

    def _append(self, events: Iterable[Mapping[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file is None:
            return
        records = io.BytesIO()
        for fields in events:
            RecordWriter(records).write(Event(wall_time=time.time(), **fields).SerializeToString())
        try:
            self._file.append(records.getvalue())
        except (GapsumError, OSError) as error:
            self._file = None
            warn(f"Training goes on without TensorBoard's events. {error}")


def _text_summary(tag: str, sample: Mapping[str, str]) -> dict[str, Any]:
    """Return a sample as the fields of a TensorBoard text summary."""
    # TensorBoard shows indented lines as they are, and all others as Markdown.
    sections = [f"{name}\n\n    " + text.replace("\n", "\n    ") for name, text in sample.items()]
    markdown = "\n\n".join(sections)
    return {
        "tag": f"{tag}/text_summary",
        "tensor": {"dtype": "DT_STRING", "string_val": [markdown.encode()], "tensor_shape": {"dim": [{"size": 1}]}},
        "metadata": {"plugin_data": {"plugin_name": "text"}},
    }
