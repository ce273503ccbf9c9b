"""A run's `metrics.jsonl` and TensorBoard events."""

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
from gapsum.training.run import RunFolder, read_metrics
from gapsum.training.trackers import Tracker


class Metrics:
    def __init__(self, run: RunFolder, step: int) -> None:
        """Forget what was logged after `step`, since those steps will be taken again."""
        kept = b"".join(_encoded(line) for line in read_metrics(run.metrics) if line["step"] <= step)
        storage.write_bytes(run.metrics, kept)
        self._files = contextlib.ExitStack()
        self._lines = self._files.enter_context(Mirror(run.metrics))
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        self._events: Mirror | None = self._files.enter_context(Mirror(storage.join(run.path, "tensorboard", name)))
        # At the start of a session, TensorBoard drops what it has from that step on.
        self._add_events([{"file_version": "brain.Event:2"}, {"step": step + 1, "session_log": {"status": "START"}}])
        self._tracker = Tracker(name, run) if (name := run.config["settings"].get("tracker")) else None

    def add(self, step: int, values: Mapping[str, float], samples: Sequence[Mapping[str, str]] = ()) -> None:
        self._lines.append(_encoded({"step": step, **values} | ({"samples": samples} if samples else {})))
        if self._tracker:
            self._tracker.add(step, values)
        shown: list[dict[str, Any]] = [{"tag": name, "simple_value": value} for name, value in values.items()]
        for number, sample in enumerate(samples):
            # Indented lines are shown as they are, and not as Markdown.
            text = "\n\n".join(f"{name}\n\n    " + part.replace("\n", "\n    ") for name, part in sample.items())
            tensor = {"dtype": "DT_STRING", "string_val": [text.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
            metadata = {"plugin_data": {"plugin_name": "text"}}
            shown.append({"tag": f"sample/{number}/text_summary", "tensor": tensor, "metadata": metadata})
        self._add_events([{"step": step, "summary": {"value": shown}}])

    def _add_events(self, events: Iterable[Mapping[str, Any]]) -> None:
        """TensorBoard's own writer would send its whole file to a store at each flush, and fails in a thread."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._events is None:
            return
        records = io.BytesIO()
        for fields in events:
            RecordWriter(records).write(Event(wall_time=time.time(), **fields).SerializeToString())
        try:
            self._events.append(records.getvalue())
        except (GapsumError, OSError) as error:
            self._events = None
            warn(f"Training goes on without TensorBoard's events. {error}")

    def flush(self) -> None:
        """Before a checkpoint, whose steps will never be logged again."""
        self._lines.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._tracker:
            has_stopped = getattr(error, "exit_code", None) == StoppedError.exit_code
            self._tracker.end("FINISHED" if error is None else "KILLED" if has_stopped else "FAILED")
        self._files.close()


def _encoded(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"
