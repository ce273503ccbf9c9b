"""Defines `gapsum verify`, which checks every file of a shard folder against its manifest."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, warn
from pretrain.sharding.journal import Journal
from pretrain.shards.manifest import list_tars, read_manifest, sha256_of
from pretrain.shards.tar import INDEX_ENTRY, index_file, tar_file

_THREADS = 8
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class VerifySettings(Settings):
    """Holds the settings of `gapsum verify`."""

    shards: str = setting("a folder that `gapsum shard` made", positional=True)


@dataclass(frozen=True)
class Verification:
    """Holds the result of checking a shard folder."""

    tars: int
    examples: int
    # This says what is wrong, by the file's name in the folder. It is empty if all is well.
    problems: dict[str, str]
    # The next `gapsum shard` knows of the problems if this is true. It is false if the folder cannot be written.
    noted: bool


def verify(settings: VerifySettings) -> Verification:
    """Check sizes and checksums, and note damaged files in the folder so that `gapsum shard` rebuilds them."""
    folder = settings.shards
    manifest = read_manifest(folder)
    tars = list(list_tars(manifest))
    files = [_ExpectedFile(name, None, sha256) for name, sha256 in manifest["files"].items()]
    for tar in tars:
        files.append(_ExpectedFile(tar_file(tar.name), tar.tar_bytes, tar.tar_sha256))
        files.append(_ExpectedFile(index_file(tar.name), tar.examples * INDEX_ENTRY.itemsize, tar.index_sha256))
    problems = _find_problems(folder, files)

    listed_names = {file.name for file in files}
    unlisted = [name for name in storage.list_names(folder) if name.endswith(".tar") and name not in listed_names]
    if unlisted:
        warn(f"{len(unlisted):,} tars, such as {unlisted[0]}, are not in the manifest. gapsum does not read them.")
    try:
        Journal(folder).set_damaged_files(problems)
        noted = True
    except (GapsumError, OSError):
        noted = False
    return Verification(len(tars), sum(tar.examples for tar in tars), problems, noted)


class _ExpectedFile(NamedTuple):
    """Says what the manifest expects of a file. It has no sizes of the small files beside the tars."""

    name: str
    size: int | None
    sha256: str

    @property
    def megabytes(self) -> float:
        """Return the file's weight in the progress bar."""
        return 0.0 if self.size is None else self.size / 1e6


def _find_problems(folder: str, files: list[_ExpectedFile]) -> dict[str, str]:
    """Check the files in parallel, and return what is wrong by the file's name."""
    problems = {}
    threads = ThreadPoolExecutor(_THREADS)
    try:
        with Progress("Verifying", sum(file.megabytes for file in files), "MB") as progress:
            results = threads.map(functools.partial(_check_file, folder), files)
            for file, problem in zip(files, results, strict=True):
                progress.advance(file.megabytes)
                if problem:
                    problems[file.name] = problem
    finally:
        threads.shutdown(cancel_futures=True)
    return problems


def _check_file(folder: str, expected: _ExpectedFile) -> str | None:
    """Return what is wrong with a file, or None if it is intact."""
    path = storage.join(folder, expected.name)
    if not storage.exists(path):
        return "is missing"
    if expected.size is not None:
        size = storage.size(path)
        if size != expected.size:
            return f"has {size:,} bytes, not {expected.size:,}"
    if sha256_of(path) != expected.sha256:
        return "does not have the checksum in the manifest"
    return None


def _run(settings: VerifySettings) -> None:
    """Verify the shards, and raise with a list of the damaged files if there are any."""
    result = verify(settings)
    if not result.problems:
        print(f"{redact(settings.shards)} is intact: {result.examples:,} examples in {result.tars:,} tars.")
        return
    lines = [f"{name} {problem}" for name, problem in result.problems.items()]
    if result.noted and len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN:,} more"]
    remedy = "Run" if result.noted else "Delete these files and run"
    raise GapsumError(
        f"{settings.shards} is damaged:\n  "
        + "\n  ".join(lines)
        + f"\n{remedy} its `gapsum shard` command again, which rebuilds only these."
    )


COMMAND = Command(settings=VerifySettings, run=_run, check=lambda settings: read_manifest(settings.shards))
