"""`gapsum verify`: check every file of a shard folder against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, warn
from pretrain.sharding.journal import Journal
from pretrain.shards.manifest import read_manifest, sha256_of, tars_of
from pretrain.shards.tar import INDEX_ENTRY, index_file, tar_file

_THREADS = 8
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class VerifySettings(Settings):
    """The settings of `gapsum verify`."""

    shards: str = setting("a folder that `gapsum shard` made", positional=True)


@dataclass(frozen=True)
class Verification:
    tars: int
    examples: int
    # What is wrong, by the file's name in the folder. Empty if all is well.
    problems: dict[str, str]
    # Whether the next `gapsum shard` will know of the problems; not if the folder cannot be written.
    noted: bool


def verify(settings: VerifySettings) -> Verification:
    """Check sizes and checksums, and note damaged files in the folder so that `gapsum shard` rebuilds them."""
    folder = settings.shards
    manifest = read_manifest(folder)
    tars = list(tars_of(manifest))
    expected: dict[str, tuple[int | None, str]] = {name: (None, digest) for name, digest in manifest["files"].items()}
    for tar in tars:
        expected[tar_file(tar.name)] = (tar.tar_bytes, tar.tar_sha256)
        expected[index_file(tar.name)] = (tar.examples * INDEX_ENTRY.itemsize, tar.index_sha256)

    problems = {}
    threads = ThreadPoolExecutor(_THREADS)
    try:
        with Progress("Verifying", sum(size or 0 for size, _ in expected.values()) / 1e6, "MB") as progress:
            found = threads.map(lambda name: _problem(storage.join(folder, name), *expected[name]), expected)
            for name, problem in zip(expected, found, strict=True):
                progress.advance((expected[name][0] or 0) / 1e6)
                if problem:
                    problems[name] = problem
    finally:
        threads.shutdown(cancel_futures=True)

    if strangers := [name for name in storage.list_names(folder) if name.endswith(".tar") and name not in expected]:
        warn(f"{len(strangers):,} tars, such as {strangers[0]}, are not in the manifest. gapsum does not read them.")
    try:
        Journal(folder).set_damaged_files(problems)
        noted = True
    except (GapsumError, OSError):
        noted = False
    return Verification(len(tars), sum(tar.examples for tar in tars), problems, noted)


def _problem(path: str, size: int | None, digest: str) -> str | None:
    if not storage.exists(path):
        return "is missing"
    if size is not None and (found := storage.size(path)) != size:
        return f"has {found:,} bytes, not {size:,}"
    return None if sha256_of(path) == digest else "does not have the checksum in the manifest"


def _run(settings: VerifySettings) -> None:
    result = verify(settings)
    if not result.problems:
        print(f"{redacted(settings.shards)} is intact: {result.examples:,} examples in {result.tars:,} tars.")
        return
    lines = [f"{name} {problem}" for name, problem in result.problems.items()]
    if result.noted and len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN:,} more"]
    raise GapsumError(
        f"{settings.shards} is damaged:\n  "
        + "\n  ".join(lines)
        + f"\n{'Run' if result.noted else 'Delete these files and run'} its `gapsum shard` command again, "
        "which rebuilds only these."
    )


COMMAND = Command(settings=VerifySettings, run=_run, check=lambda settings: read_manifest(settings.shards))
