"""Writes and reads manifest.json, which lists what a finished shard folder holds. It is written last."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError, MissingInputError
from pretrain.shards.balance import are_mean_lengths

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = get_args(Split)

MANIFEST_FILE = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
JOB_FOLDER = "job"
_COUNTS = ("documents", "examples", "sentences", "tokens", "text_bytes", "tar_bytes")


class Tar(NamedTuple):
    """Describes one tar and its index. `name` has no extension."""

    name: str
    documents: int
    examples: int
    sentences: int
    tokens: int
    text_bytes: int
    tar_bytes: int
    tar_sha256: str
    index_sha256: str
    # This is the examples' mean length under each of `LENGTH_LIMITS`, by which the ranks are balanced.
    mean_lengths: list[int]


def write_manifest(folder: str, description: Mapping[str, Any], tars: Mapping[Split, Sequence[Tar]]) -> None:
    """Write the manifest. `description` has `settings`, `tokenizer`, `input` and `files`."""
    # The tars are stored by column, since 100,000 small objects would be slow to load and large in memory.
    columns = {split: {key: [getattr(tar, key) for tar in tars[split]] for key in Tar._fields} for split in SPLITS}
    counts = {
        split: {"tars": len(tars[split])} | {key: sum(columns[split][key]) for key in _COUNTS} for split in SPLITS
    }
    head = {**formats.SHARDS.header, **description, "counts": counts}
    manifest = head | {"fingerprint": _fingerprint(description["tokenizer"], columns), "tars": columns}
    # Each top-level key gets one line, so that the file's beginning can be read by eye.
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items()]
    storage.write_bytes(storage.join(folder, MANIFEST_FILE), ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_manifest(folder: str) -> dict[str, Any]:
    """Return the folder's manifest, and raise if there is none or it is damaged."""
    path = storage.join(folder, MANIFEST_FILE)
    if not storage.exists(path):
        if not storage.exists(folder):
            raise MissingInputError(f"{folder} does not exist.", folder)
        if JOB_FOLDER in storage.list_names(folder):
            raise MissingInputError(
                f"The shards in {folder} are unfinished. Run their `gapsum shard` command again.", folder
            )
        raise MissingInputError(
            f"{folder} is not a shard folder: it has no {MANIFEST_FILE}. `gapsum shard` makes one.", folder
        )
    remedy = "Delete it and run the `gapsum shard` command again."
    try:
        manifest = json.loads(storage.read_bytes(path))
    except ValueError as error:
        raise GapsumError(f"{path} is damaged: it is not valid JSON ({error}). {remedy}") from error
    try:
        formats.SHARDS.check(path, manifest)
        is_consistent = _is_consistent(manifest)
    except (LookupError, TypeError, AttributeError):
        is_consistent = False
    if not is_consistent:
        raise GapsumError(f"{path} is damaged: its contents do not fit its fingerprint and counts. {remedy}")
    return manifest


def list_tars(manifest: Mapping[str, Any]) -> Iterator[Tar]:
    """Yield the manifest's tars, the training tars first."""
    for split in SPLITS:
        columns = manifest["tars"][split]
        yield from map(Tar, *(columns[key] for key in Tar._fields))


def sha256_of(path: str) -> str:
    """Return the SHA-256 of a file, which is read in pieces."""
    digest, step = hashlib.sha256(), 16 << 20
    size = storage.size(path)
    for start in range(0, size, step):
        digest.update(storage.read_bytes(path, start, min(start + step, size)))
    return digest.hexdigest()


def _fingerprint(tokenizer: Mapping[str, Any], columns: Mapping[Split, Mapping[str, Sequence[Any]]]) -> str:
    """Return a hash of the tokenizer and of all tars, by which a run recognizes its shards."""
    digest = hashlib.sha256(tokenizer["fingerprint"].encode())
    for split in SPLITS:
        for key in ("name", "tar_sha256", "index_sha256"):
            digest.update(f"\n{split} {key} {' '.join(columns[split][key])}".encode())
    return digest.hexdigest()


def _is_consistent(manifest: Mapping[str, Any]) -> bool:
    """Return whether the manifest's parts fit each other. A missing key or a wrong type raises instead."""
    for split in SPLITS:
        columns, counts = manifest["tars"][split], manifest["counts"][split]
        if any(len(columns[key]) != counts["tars"] for key in Tar._fields):
            return False
        if any(sum(columns[key]) != counts[key] for key in _COUNTS):
            return False
        if not all(map(are_mean_lengths, columns["mean_lengths"])):
            return False
    return (
        {"input", "files"} <= manifest.keys()
        and {"window", "strategies"} <= manifest["settings"].keys()
        and manifest["fingerprint"] == _fingerprint(manifest["tokenizer"], manifest["tars"])
    )
