"""Copies of a user's data are closed to other users, under the usual umask."""

import os

import pytest
from labelled import rows
from prose import write_jsonl

from finetune.data.dataset import InputSettings, load_dataset
from finetune.data.in_memory import rows_to_cached_dataset
from gapsum.io import storage
from gapsum.io.mirror import Mirror
from gapsum.io.scratch import temporary_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(before)


def open_to_others(cache):
    return [path for path in cache.rglob("*") if path.stat().st_mode & 0o077]


def test_the_cache_is_private_and_one_that_was_open_is_closed(cache, tmp_path):
    write_jsonl(data := tmp_path / "data.jsonl", rows(20, 0))
    data.chmod(0o600)
    load_dataset(str(data), InputSettings())
    rows_to_cached_dataset(rows(3, 1))
    assert list(cache.glob("datasets/*/rows.arrow")) and list(cache.glob("rows/*/*/rows.jsonl"))
    assert open_to_others(cache) == []

    for path in cache.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (cache / "notes.txt").write_text("The user keeps this here.")
    assert len(load_dataset(str(data), InputSettings()).splits["train"]) == 16
    assert open_to_others(cache) == [cache / "notes.txt"]


def test_scratch_files_are_private():
    with Mirror("memory://run/log") as mirror, storage.scratch_file("a test") as (_, path):
        assert [os.stat(name).st_mode & 0o077 for name in (mirror.local_path, path, temporary_folder())] == [0, 0, 0]


def test_a_result_follows_the_umask_unless_it_replaces_a_private_file(tmp_path):
    storage.write_bytes(str(path := tmp_path / "result"), b"first")
    assert path.stat().st_mode & 0o777 == 0o644
    path.chmod(0o600)
    storage.write_bytes(str(path), b"second")
    assert path.stat().st_mode & 0o777 == 0o600
