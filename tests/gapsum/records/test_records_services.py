"""The web, the Hugging Face hub and Common Crawl, through their real clients. Waits are noted, and not waited."""

import email.utils
import gzip
import io
import json
import socket
import threading
import time

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from prose import documents
from shards import contents, in_this_process
from web_server import HUB_LIMITS, c4_files, in_turn, web_server

from finetune.data.dataset import InputSettings
from finetune.data.documents import read_labelled
from gapsum.io import storage
from gapsum.io.models import model_source
from gapsum.io.remote import retries, services
from gapsum.records import CorpusFile, compression, find_files, read_documents, remote
from gapsum.runtime.errors import GapsumError, JobFailedError
from pretrain import CorpusSettings
from pretrain.corpora import command as corpus_command
from tokenizer import sample

TEXTS = documents(200)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
GZIP = gzip.compress(JSONL)


def texts(files):
    return [item.text for file in files for item in read_documents(file.path)]


def parquet(row_group_size=None, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=row_group_size)
    return file.getvalue()


def test_a_file_takes_one_request(server):
    server.files = {"/a.jsonl": JSONL}
    assert [item.text for item in read_documents(f"{server.url}/a.jsonl")] == TEXTS
    assert [(request.method, request.headers["Range"]) for request in server.requests] == [("GET", None)]


def test_parquet_takes_at_most_three_requests(server, monkeypatch):
    for module in (compression, remote):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1 << 17)
    server.files = {"/a.parquet": parquet(100, text=TEXTS * 20, number=range(4000))}
    assert len(server.files["/a.parquet"]) > 6 << 17
    assert [item.text for item in read_documents(f"{server.url}/a.parquet")] == TEXTS * 20
    # Fewer where the socket hands over so much at once that a step to the footer or back stays within it.
    assert len(server.requests) <= 3


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet"])
def test_a_download_survives_dropped_connections(server, has_ranges, name):
    body = {"a.jsonl": JSONL, "a.json.gz": GZIP, "a.parquet": parquet(text=TEXTS)}[name]
    server.files, server.has_ranges = {f"/{name}": body}, has_ranges
    files = find_files([f"{server.url}/{name}?download=true"])
    server.interfere = in_turn("drop", "drop")
    assert ([file.size for file in files], texts(files)) == ([len(body)], TEXTS)
    assert server.count(method="GET") >= 3


def test_a_server_that_keeps_failing_is_not_a_short_file(server):
    server.files, server.interfere = {"/a.jsonl": JSONL}, lambda request: "drop"
    with pytest.raises(JobFailedError, match=r"a\.jsonl failed 7 times"):
        list(read_documents(f"{server.url}/a.jsonl"))


@pytest.mark.parametrize(
    ("status", "message", "exit_code"),
    [(404, "does not exist", 2), (403, "may not be read", 2), (400, "Check the address", 2), (500, "failed 7", 1)],
)
@pytest.mark.parametrize("ask", [lambda url: find_files([url]), storage.read_bytes, lambda url: [*read_documents(url)]])
def test_http_failures_are_told_apart(server, ask, status, message, exit_code):
    server.interfere = lambda request: (status, {})
    with pytest.raises(GapsumError, match=message) as caught:
        ask(f"{server.url}/a.jsonl")
    assert caught.value.exit_code == exit_code


@pytest.mark.parametrize("form", [str, lambda seconds: email.utils.formatdate(time.time() + seconds, usegmt=True)])
def test_retry_after_is_honoured_within_reason(server, form, capsys):
    server.files, server.interfere = {"/a.jsonl": JSONL}, in_turn((429, {"Retry-After": form(200)}))
    assert len(list(read_documents(f"{server.url}/a.jsonl"))) == len(TEXTS)
    assert server.waits == [pytest.approx(200, abs=30)] and "is throttled" in capsys.readouterr().err
    server.interfere = in_turn((503, {"Retry-After": form(7200)}))
    with pytest.raises(JobFailedError, match=r"request to wait 2\.0 h"):
        list(read_documents(f"{server.url}/a.jsonl"))


def test_the_proxy_and_the_options_of_the_user_are_used(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"X-Key": "mine"}}})
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with web_server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        proxy.files = {"/a.jsonl": JSONL}
        assert texts(find_files([f"{server.url}/a.jsonl"])) == TEXTS
    assert [request.headers["X-Key"] for request in proxy.requests] == ["mine"] * 2 and not server.requests


@pytest.fixture
def hub(empty_hub):
    empty_hub.repositories = c4_files(lambda number: GZIP) | {
        "some/model": {"config.json": b"{}"},
        "datasets/Yale-LILY/aeslc": {"data/test-0.parquet": parquet(document=["Text."], summary=["Short."])},
    }
    return empty_hub


@pytest.mark.parametrize(("name", "folder", "count"), [("c4", "en", 1024), ("c4-realnewslike", "realnewslike", 512)])
def test_named_corpora_stream_from_the_hub(hub, name, folder, count):
    hub.repositories = c4_files(lambda number: GZIP, folder, count)
    paths = [f"hf://datasets/allenai/c4/{folder}/c4-train.{number:05}-of-{count:05}.json.gz" for number in range(count)]
    assert find_files([name]) == [CorpusFile(path, len(GZIP)) for path in paths]
    files = find_files([name], max_files=2)
    hub.requests, hub.interfere = [], in_turn(None, "drop")
    assert texts(files) == TEXTS * 2
    ranges = [request.headers["Range"] for request in hub.requests if request.bucket]
    assert ranges == [None, f"bytes={len(GZIP) // 2}-", None]


def test_a_folder_is_listed_once_however_many_of_its_files_are_named_and_sampled(hub, monkeypatch):
    monkeypatch.setattr(sample, "READ_WHOLE_BYTES", 0)
    files = find_files([f"hf://datasets/allenai/c4/en/c4-train.{n:05}-of-01024.json.gz" for n in range(40)])
    assert sample.sample_corpus(files, 100_000, seed=0).passages
    assert (hub.count(bucket="api"), hub.count(bucket="resolvers")) == (3, 40)  # The repository, and two pages.


ASKERS = {
    "corpus": lambda: texts(find_files(["c4"], 1)),
    "address": lambda: texts(find_files(["hf://datasets/allenai/c4/en/c4-train.00001-*"])),
    "model": lambda: model_source.read_config(model_source.local_folder("some/model", weights=False), "") == {},
    "data set": lambda: list(read_labelled("aeslc", InputSettings())),
}


@pytest.mark.parametrize("bucket", HUB_LIMITS)
@pytest.mark.parametrize("asker", ASKERS)
def test_a_used_up_limit_is_waited_out(hub, asker, bucket):
    hub.used[bucket] = HUB_LIMITS[bucket]
    assert ASKERS[asker]()
    assert 1 <= hub.count(status=429) <= 2


@pytest.mark.parametrize(("status", "exit_code"), [(429, 1), (500, 1), (401, 2), (403, 2), (404, 2)])
@pytest.mark.parametrize("asker", ASKERS)
def test_only_a_passing_fault_of_the_hub_is_tried_again(hub, asker, status, exit_code):
    hub.interfere = lambda request: (status, {"Retry-After": 300} if status == 429 else {})
    with pytest.raises(GapsumError) as caught:
        ASKERS[asker]()
    assert (caught.value.exit_code, bool(hub.waits)) == (exit_code, exit_code == 1)


@pytest.mark.parametrize("asker", ASKERS)
def test_offline_mode_is_not_waited_for(hub, asker, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(GapsumError, match="HF_HUB_OFFLINE") as caught:
        ASKERS[asker]()
    assert (caught.value.exit_code, hub.waits, hub.requests) == (2, [], [])


@pytest.mark.parametrize("has_answered", [False, True])
def test_a_name_server_is_waited_for_only_if_the_hub_was_reached_before(hub, has_answered, monkeypatch):
    def no_address(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr("gapsum.io.remote.hub._has_answered", threading.Event())
    assert not has_answered or find_files(["c4"])
    monkeypatch.setattr(socket, "getaddrinfo", no_address)
    with pytest.raises(GapsumError, match="runs/mistyped is not a folder here") as caught:
        model_source.local_folder("runs/mistyped", weights=False)
    assert (caught.value.exit_code, len(hub.waits)) == ((1, 6) if has_answered else (2, 0))


@pytest.mark.parametrize("asker", ["model", "web"])
def test_a_silent_server_times_out(hub, asker, monkeypatch):
    monkeypatch.setattr(services, "_SILENT_SECONDS", 0.05)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0)
    monkeypatch.setattr(retries, "_RETRY_WAITS", (1,))
    ended = threading.Event()
    hub.interfere = lambda request: ended.wait(120) and None
    with pytest.raises(JobFailedError, match=r"(?i)failed 2 times.*time"):
        ASKERS.get(asker, lambda: list(read_documents(f"{hub.url}/a.jsonl")))()
    ended.set()


@pytest.fixture
def crawl(server):
    """The address of a list of 12 files, of several sizes."""
    names = [f"crawl-data/CC-MAIN/{number:02}.warc.wet.gz" for number in range(12)]
    for number, name in enumerate(names):
        body = " ".join(TEXTS[number * 10 : number * 11 + 1]).encode()
        head = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n" % len(body)
        server.files[f"/{name}"] = gzip.compress(head + body + b"\r\n\r\n")
    server.files["/crawl-data/CC-MAIN/wet.paths.gz"] = gzip.compress("\n".join(names).encode())
    return f"{server.url}/crawl-data/CC-MAIN/wet.paths.gz"


def build(inputs, out, pipeline=in_this_process):
    return corpus_command.corpus_with_workers(
        CorpusSettings(inputs=inputs, out=out, language="any", min_words=1), pipeline
    )


def test_common_crawl_is_asked_politely_and_waited_for(server, crawl, tmp_path):
    class Workers(type(in_this_process)):
        def run(self, spec, sources):
            assert spec.max_readers == 10
            return super().run(spec, sources)

    server.interfere = in_turn(*[(403, {})] * 20, None, None, None, *[(503, {})] * 100)
    assert build(crawl, tmp_path, Workers())["documents"] == 12
    assert (server.count(method="HEAD"), server.count(status=200)) == (1, 15)  # With the list, and a first look.
    assert len(server.waits) == 120 and min(server.waits) >= 1


def test_a_403_of_common_crawl_that_lasts_is_a_passing_fault(server, crawl, tmp_path):
    server.interfere = lambda request: (403, {})
    with pytest.raises(JobFailedError, match="HTTP status 403"):
        build(crawl, tmp_path)
    assert 14 * 60 < sum(server.waits) <= 15 * 60


def test_a_job_that_was_begun_with_every_size_continues_from_a_list(server, crawl, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.ray_data.inputs._MIN_BATCH_BYTES", 3000)
    monkeypatch.setattr("cluster.ray_data.inputs._MIN_FILE_WEIGHT", 1)
    each = [server.url + path for path in server.files if "paths" not in path]
    build(each, tmp_path / "whole")
    server.interfere = lambda request: request.method == "GET" and "/11." in request.path and (500, {})
    with pytest.raises(JobFailedError):
        build(each, tmp_path / "half")
    server.requests, server.interfere = [], in_turn()
    build(crawl, tmp_path / "half")
    assert contents(tmp_path / "half") == contents(tmp_path / "whole")
    assert not any("/01." in request.path for request in server.requests)
