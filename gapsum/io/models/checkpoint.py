"""The files of a run's checkpoints. Needs no torch.

A checkpoint is a folder `step-N` with safetensors files, called parts, and a manifest. The parts hold whole fp32
tensors by name, so any rank count and ZeRO stage can continue from them. The manifest has the parts' checksums and the
loop's state. It is written last: a checkpoint exists once its manifest does.
"""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.tensor_file import StoredTensor, checksum, stored_tensors
from gapsum.runtime.errors import GapsumError, JobFailedError

MANIFEST = "checkpoint.json"
# Tensors are stored as KIND/NAME. This is the kind of the model's own; the others are the optimizers' moments.
WEIGHTS = "weights"


def checkpoint_folder(checkpoints: str, step: int) -> str:
    """Return the folder of a step's checkpoint, within the run's `checkpoints` folder."""
    return storage.join(checkpoints, f"step-{step}")


def started_steps(checkpoints: str) -> list[int]:
    """Return the steps that have a checkpoint folder, finished or not, in rising order."""
    matches = (re.fullmatch(r"step-(\d+)", name) for name in storage.list_names(checkpoints))
    return sorted(int(match[1]) for match in matches if match)


def finished_steps(checkpoints: str) -> list[int]:
    """Return the steps whose checkpoint has its manifest, in rising order."""
    return [step for step in started_steps(checkpoints) if storage.exists(_manifest_path(checkpoints, step))]


def remove_checkpoint(checkpoints: str, step: int) -> None:
    """Remove a checkpoint. The manifest goes first, so that a half-removed checkpoint does not look damaged."""
    storage.remove(_manifest_path(checkpoints, step))
    storage.remove(checkpoint_folder(checkpoints, step))


def remove_unfinished_checkpoints(checkpoints: str) -> None:
    """Free the space that killed saves take up. Only the job that owns the run's folder may call this."""
    for step in set(started_steps(checkpoints)).difference(finished_steps(checkpoints)):
        storage.remove(checkpoint_folder(checkpoints, step))


def write_manifest(folder: str, manifest: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, with a checksum of its contents. This completes the checkpoint."""
    storage.write_json(storage.join(folder, MANIFEST), manifest | {"crc32": _manifest_checksum(manifest)})


@dataclass(frozen=True)
class Checkpoint:
    """A finished checkpoint with an undamaged manifest. Its parts may still be damaged; see `is_intact`."""

    folder: str
    manifest: dict[str, Any]
    # The paths of the parts that this process holds open; see `checkpoint_readers.py`.
    open_parts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, checkpoints: str, step: int) -> "Checkpoint | None":
        """Open a step's checkpoint. Return None if its manifest is missing or damaged."""
        manifest = _read_manifest(_manifest_path(checkpoints, step))
        if manifest is None or not _has_required_keys(manifest, step):
            return None
        return cls(checkpoint_folder(checkpoints, step), manifest)

    @property
    def step(self) -> int:
        """The number of steps that the run had taken."""
        return int(self.manifest["step"])

    @property
    def parts(self) -> list[str]:
        """The names of the safetensors files."""
        return list(self.manifest["parts"])

    def part_path(self, part: str) -> str:
        """Return the path from which a part is read."""
        return self.open_parts.get(part) or storage.join(self.folder, part)

    def is_intact(self, part: str) -> bool:
        """Return whether a part exists and matches its checksum. This reads the whole file."""
        path = self.part_path(part)
        return storage.exists(path) and checksum(path) == self.manifest["parts"][part]["crc32"]

    def tensors(self) -> dict[str, StoredTensor]:
        """Return where each tensor is stored, sorted by its KIND/NAME."""
        tensors: dict[str, StoredTensor] = {}
        for part in self.parts:
            tensors |= stored_tensors(self.part_path(part))
        return dict(sorted(tensors.items()))

    def weights(self) -> dict[str, StoredTensor]:
        """Return where the model's parameters and buffers are stored, by their names in the model."""
        prefix = f"{WEIGHTS}/"
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors().items() if name.startswith(prefix)}


def _manifest_path(checkpoints: str, step: int) -> str:
    return storage.join(checkpoint_folder(checkpoints, step), MANIFEST)


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    contents = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(contents).encode())


def _read_manifest(path: str) -> dict[str, Any] | None:
    """Return a manifest in today's format, or None if it is missing or damaged. Raise if a newer gapsum wrote it."""
    try:
        manifest = storage.read_json(path)
    except GapsumError as error:
        # A store that is down, or credentials that have expired, say nothing about the checkpoint.
        if isinstance(error, JobFailedError) or isinstance(error.__cause__, PermissionError):
            raise
        return None
    if not isinstance(manifest, dict):
        return None

    actual_checksum = _manifest_checksum(manifest)  # The migration below may add keys.
    try:
        formats.CHECKPOINT.check(path, manifest)
    except GapsumError:
        if manifest.get("crc32") == actual_checksum:  # The unknown format or version is real, and not damage.
            raise
        return None
    return manifest if manifest["crc32"] in (actual_checksum, None) else None


def _has_required_keys(manifest: dict[str, Any], step: int) -> bool:
    """Return whether this is a complete manifest of that step. One whose own checksum is unknown may be damaged."""
    try:
        has_part_checksums = all(isinstance(part["crc32"], int) for part in manifest["parts"].values())
        return has_part_checksums and manifest["step"] == step and manifest.keys() >= {"state", "tokenizer_fingerprint"}
    except (AttributeError, KeyError, TypeError):
        return False
