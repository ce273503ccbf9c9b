"""Folders, patterns and archives."""

import json
import re
import uuid
import zipfile

import pytest
from prose import documents

from gapsum.io import storage
from gapsum.records import CorpusFile, find_files, read_documents
from gapsum.runtime.errors import GapsumError

TEXTS = documents(200)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
TREE = ["b.jsonl", "a.txt", "sub/c.CSV.gz", "sub/data000.gz", ".hidden.jsonl", ".git/d.json", "README.md", "e.png"]


def texts(files):
    return [item.text for file in files for item in read_documents(file.path)]


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    for name in TREE:
        storage.write_bytes(f"{root}/{name}", JSONL)
    return root


def names(folder, *arguments, max_files=None):
    return [file.path.removeprefix(folder + "/") for file in find_files([folder + it for it in arguments], max_files)]


def test_a_folder_gives_its_corpus_files_in_order_and_says_what_it_left(folder, capsys):
    assert names(folder, "/") == ["a.txt", "b.jsonl", "sub/c.CSV.gz", "sub/data000.gz"]
    assert re.search(r"2 of the files are left out.*\(README.md, e.png\)", capsys.readouterr().err)
    files = find_files([folder], 1)
    assert (files, texts(files)) == ([CorpusFile(f"{folder}/a.txt", len(JSONL))], TEXTS)


def test_patterns_and_limits(folder):
    assert names(folder, "/*.png", "/**/*.jsonl") == ["e.png", "b.jsonl"]
    assert names(folder, "/s*") == ["sub/c.CSV.gz", "sub/data000.gz"]
    assert names(folder, "/sub", "", max_files=1) == ["sub/c.CSV.gz", "a.txt"]
    assert names(folder, "/b.jsonl", "/b.*", "/.hidden.jsonl") == ["b.jsonl", ".hidden.jsonl"]


def test_nothing_to_read_is_an_error(folder):
    storage.write_bytes(f"{folder}/stories/one.story", b"Text.")
    for argument, message in [("/no", "does not exist"), ("/*.no", "No file matches"), ("/stories", r"/\*\.story")]:
        with pytest.raises(GapsumError, match=message):
            names(folder, argument)
    with pytest.raises(GapsumError, match="--max-files"):
        names(folder, "", max_files=0)


def test_brackets_in_names_and_circles_of_links(tmp_path, monkeypatch):
    (folder := tmp_path / "set [1]").mkdir()
    (folder / "a[1].jsonl").write_bytes(JSONL)
    (folder / "again").symlink_to(folder)
    monkeypatch.chdir(folder)
    for argument in (str(folder), "a[1].jsonl", "*.jsonl", "."):
        assert [file.path for file in find_files([argument])] == [str(folder / "a[1].jsonl")]


def test_files_inside_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner/a.jsonl", JSONL)
    assert texts(find_files([f"zip://**/*.jsonl::{tmp_path}/a.zip"])) == TEXTS
