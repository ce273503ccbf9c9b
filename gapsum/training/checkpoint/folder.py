"""Checkpoints on disk: whole fp32 tensors by name, so that any rank count and ZeRO stage can continue from them.

A checkpoint exists once its manifest does. Needs no torch.
"""

import json
import re
import zlib
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.tensor_file import StoredTensor, checksum, stored_tensors
from gapsum.runtime.errors import GapsumError, JobFailedError

MANIFEST = "checkpoint.json"
WEIGHTS = "weights"


def checkpoint_folder(checkpoints: str, step: int) -> str:
    return storage.join(checkpoints, f"step-{step}")


def begun_steps(checkpoints: str) -> list[int]:
    return sorted(
        int(match[1]) for name in storage.list_names(checkpoints) if (match := re.fullmatch(r"step-(\d+)", name))
    )


def finished_steps(checkpoints: str) -> list[int]:
    steps = begun_steps(checkpoints)
    return [step for step in steps if storage.exists(storage.join(checkpoint_folder(checkpoints, step), MANIFEST))]


def remove_checkpoint(checkpoints: str, step: int) -> None:
    folder = checkpoint_folder(checkpoints, step)
    storage.remove(storage.join(folder, MANIFEST))  # First, so that a half-removed one does not look damaged.
    storage.remove(folder)


def remove_unfinished(checkpoints: str) -> None:
    """Give back the room that killed saves hold. Only the run's owner may call this."""
    for step in set(begun_steps(checkpoints)).difference(finished_steps(checkpoints)):
        storage.remove(checkpoint_folder(checkpoints, step))


def write_manifest(folder: str, manifest: dict[str, Any]) -> None:
    storage.write_json(storage.join(folder, MANIFEST), manifest | {"crc32": _checksum_of(manifest)})


def _checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in manifest.items() if key != "crc32"}).encode())


def _is_whole(manifest: dict[str, Any], step: int) -> bool:
    """The first manifests had no checksum of their own."""
    try:
        return (
            manifest.keys() >= {"state", "tokenizer_fingerprint", *formats.CHECKPOINT.header}
            and manifest["step"] == step
            and all(isinstance(part["crc32"], int) for part in manifest["parts"].values())
        )
    except (AttributeError, KeyError, TypeError):
        return False


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    manifest: dict[str, Any]

    @classmethod
    def at(cls, checkpoints: str, step: int) -> "Checkpoint | None":
        """None if its manifest is damaged."""
        folder = checkpoint_folder(checkpoints, step)
        path = storage.join(folder, MANIFEST)
        try:
            manifest = storage.read_json(path)
        except GapsumError as error:
            # A store that is down, or credentials that have expired, say nothing about the checkpoint.
            if isinstance(error, JobFailedError) or isinstance(error.__cause__, PermissionError):
                raise
            return None
        if not isinstance(manifest, dict) or manifest.get("crc32", crc := _checksum_of(manifest)) != crc:
            return None
        if isinstance(version := manifest.get("format_version"), int) and version > formats.CHECKPOINT.version:
            formats.CHECKPOINT.check(path, manifest)
        return cls(folder, manifest) if _is_whole(manifest, step) else None

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def parts(self) -> list[str]:
        return list(self.manifest["parts"])

    def is_intact(self, part: str) -> bool:
        path = storage.join(self.folder, part)
        return storage.exists(path) and checksum(path) == self.manifest["parts"][part]["crc32"]

    def tensors(self) -> dict[str, StoredTensor]:
        """By KIND/NAME, where the kind is `weights` or one of the optimizer's moments."""
        files = (stored_tensors(storage.join(self.folder, part)) for part in self.parts)
        return dict(sorted(item for file in files for item in file.items()))

    def weights(self) -> dict[str, StoredTensor]:
        prefix = f"{WEIGHTS}/"
        return {name.removeprefix(prefix): t for name, t in self.tensors().items() if name.startswith(prefix)}
