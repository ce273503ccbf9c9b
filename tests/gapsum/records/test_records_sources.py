"""Folders, patterns, remote stores and named corpora."""

import gzip
import http.server
import io
import json
import re
import threading
import urllib.parse
import uuid
import zipfile

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from prose import documents

from gapsum.io import storage
from gapsum.records import CorpusFile, compression, find_files, read_documents, remote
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


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        body = server.files.get(urllib.parse.unquote(self.path.partition("?")[0]))
        status = 200 if body is not None else server.missing
        body = body or b""
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.requests += 1
            self.wfile.write(body[: len(body) // 2] if server.requests in server.drops else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(storage, "_RETRY_WAITS", (0, 0, 0))
    for module in (compression, remote):
        monkeypatch.setattr(module, "REQUEST_BYTES", 4096)
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 4096)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.drops, server.requests, server.missing = {}, True, (), 0, 404
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet"])
def test_a_download_survives_dropped_connections(server, ranges, name):
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), parquet)
    body = {"a.jsonl": JSONL, "a.json.gz": gzip.compress(JSONL), "a.parquet": parquet.getvalue()}[name]
    server.files, server.ranges, server.drops = {f"/{name}": body}, ranges, (2, 3)
    files = find_files([f"{server.url}/{name}?download=true"])
    assert ([file.size for file in files], texts(files)) == ([len(body)], TEXTS)
    assert server.requests > 3


def test_a_server_that_keeps_failing_is_not_a_short_file(server):
    server.files, server.drops = {"/a.jsonl": JSONL}, range(3, 100)
    with pytest.raises(GapsumError, match=r"a\.jsonl failed 4 times"):
        list(read_documents(f"{server.url}/a.jsonl"))


@pytest.mark.parametrize(("status", "message"), [(404, "does not exist"), (403, "may not be read"), (503, "failed 4")])
def test_http_failures_are_told_apart(server, status, message):
    server.missing = status
    with pytest.raises(GapsumError, match=message):
        find_files([f"{server.url}/a.jsonl"])


@pytest.fixture
def hub(server, monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    assert storage.filesystem("hf://")[0].endpoint == server.url
    yield server
    HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("name", "part", "count"), [("c4", "en", "01024"), ("c4-realnewslike", "realnewslike", "00512")]
)
def test_named_corpora_stream_from_the_hub(hub, name, part, count):
    body = gzip.compress(JSONL)
    paths = [f"{part}/c4-train.{index:05}-of-{count}.json.gz" for index in range(int(count))]
    listed = [f"{part}/c4-validation.00000-of-00001.json.gz", *paths]
    api = "/api/datasets/allenai/c4"
    hub.files = {
        api: b'{"id": "allenai/c4"}',
        f"{api}/tree/main/{part}": json.dumps(
            [{"type": "file", "path": path, "size": len(body), "oid": "0"} for path in listed]
        ).encode(),
        **{f"/datasets/allenai/c4/resolve/main/{path}": body for path in paths[:2]},
    }
    assert find_files([name]) == [CorpusFile(f"hf://datasets/allenai/c4/{path}", len(body)) for path in paths]
    assert texts(find_files([name], max_files=2)) == TEXTS * 2


def test_a_hub_that_refuses_gets_a_message(hub):
    hub.missing = 403
    with pytest.raises(GapsumError, match=r"c4 could not be read from allenai/c4.*HF_ENDPOINT"):
        find_files(["c4"])
