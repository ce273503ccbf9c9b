"""Everything on a real S3 server. The judge is the same work on a disk."""

import collections
import json
import os
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from forked import wait_until
from prose import documents, sentence, write_corpus, write_jsonl
from s3_server import s3_server
from shards import contents, make_shards
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY, assert_same_weights, flags, losses, metrics

from gapsum import GapsumError
from gapsum.cli import main
from gapsum.io import folder as io_folder
from gapsum.io import mirror, storage, tensor_file
from gapsum.io.models.checkpoint import Checkpoint
from gapsum.io.remote import retries
from gapsum.model.checkpoints.source import CheckpointSource
from gapsum.model.checkpoints.writing import write_model
from gapsum.runtime.errors import JobFailedError
from gapsum.training.loop import Loop
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.shards import folder as shard_folder
from pretrain.shards import stream as shards_stream
from pretrain.shards.folder import ShardFolder
from tokenizer.tokenizer import Tokenizer

QUICK = TINY | {"input_tokens": 64, "target_tokens": 12, "validation_examples": 2}


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "_RETRY_WAITS", (0, 0, 0, 0))
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    yield s3.new_bucket()
    assert not os.listdir(tmp_path / "working")


@pytest.fixture
def shards(s3, bucket, small_shards):
    return s3.upload(small_shards, f"{bucket}/shards")


def run(*arguments, **settings):
    assert main([*map(str, arguments), *flags(**settings)]) == 0


def test_the_chain_gives_what_it_gives_on_a_disk(s3, bucket, tmp_path, capsys):
    disk, rng = tmp_path / "disk", random.Random(0)
    (disk / "labelled").mkdir(parents=True)
    write_corpus(disk / "corpus.jsonl", 600)
    for split, count in {"train": 8, "validation": 2, "test": 3}.items():
        rows = [{"document": text, "summary": sentence(rng)} for text in documents(count, count, 3)]
        write_jsonl(disk / "labelled" / f"{split}.jsonl", rows)
    s3.upload(disk, bucket)
    for root in (disk, bucket):
        run("tokenizer", "train", f"{root}/corpus.jsonl", out=f"{root}/tokenizer", vocab_size=1000)
        make_shards(f"{root}/corpus.jsonl", f"{root}/tokenizer", f"{root}/shards", tar_text_mb=0.1)
        for steps in (1, 10) if root == bucket else (10,):
            run("pretrain", f"{root}/shards", out=f"{root}/run", **QUICK, steps=steps, save_every=4, keep_checkpoints=2)
        run("pretrain", f"{root}/shards", out=f"{root}/adapted", init=f"{root}/run", steps=1, batch_size=2)
        tuning = {"steps": 2, "batch_size": 4, "target_tokens": 8}
        run("finetune", f"{root}/labelled", out=f"{root}/tuned", init=f"{root}/adapted", **tuning)
    run("verify", f"{bucket}/shards")
    run("report", f"{bucket}/tuned")
    capsys.readouterr()
    s3.interfere = lambda request: "403 Forbidden" if request.path.split("/")[2:3] == [".jobs"] else None
    run("status", f"{bucket}/run", json=True)
    (status,) = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["restarts"]) == ("finished", 10, 0)
    run("logs", f"{bucket}/run")
    assert "Resuming at step 1" in capsys.readouterr().out

    stored = s3.download(bucket, tmp_path / "stored")
    assert contents(stored / "shards", job=False) == contents(disk / "shards", job=False)
    for name in ("run", "adapted", "tuned"):
        assert_same_weights(stored / name, disk / name)
        assert metrics(stored / name) == metrics(disk / name)
    on_store, on_disk = (contents(folder / "tuned" / "eval") for folder in (stored, disk))
    for files in (on_store, on_disk):  # A measured speed is the one thing that differs.
        files["test/cost.json"] = json.loads(files["test/cost.json"]) | {"documents_per_second": None}
    assert on_store == on_disk
    assert "ROUGE" in (stored / "tuned" / "report.html").read_text()
    assert "Finished at step 1." in (stored / "run" / ".jobs" / "messages.log").read_text()
    assert sorted(path.name for path in (stored / "run" / "checkpoints").iterdir()) == ["step-10", "step-8"]
    board = EventAccumulator(str(stored / "run" / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses(disk / "run"))


def test_faults_that_pass_change_nothing(s3, bucket, shards, small_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_WAITS", (0,) * 6)
    seen, faults = collections.Counter(), collections.Counter()

    def interfere(request):
        seen[key := (request.method, request.path)] += 1
        if seen[key] % 7 == 1:
            cut_off = request.method == "GET" and request.path.endswith((".tar", ".safetensors"))
            faults[fault := "drop" if cut_off and seen[key] % 14 == 1 else "503 Service Unavailable"] += 1
            return fault
        return None

    s3.interfere = interfere
    for steps in (2, 4):
        run("pretrain", shards, out=f"{bucket}/run", **QUICK, steps=steps)
    s3.interfere = lambda request: None
    run("pretrain", small_shards, out=tmp_path / "whole", **QUICK, steps=4)
    assert faults["drop"] >= 3
    assert faults["503 Service Unavailable"] > 30
    assert_same_weights(s3.download(f"{bucket}/run", tmp_path / "run"), tmp_path / "whole")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")


def test_a_store_that_is_down_is_not_taken_for_empty_and_is_waited_for_once(s3, bucket, capsys):
    s3.interfere = lambda request: "500 Internal Server Error"
    with pytest.raises(JobFailedError, match=f"{bucket}/run failed 5 times"):
        storage.exists(f"{bucket}/run")
    assert capsys.readouterr().err.count("is tried again") == 1
    for action in (storage.list_names, io_folder.read_owner):
        with pytest.raises(JobFailedError, match="failed again"):
            action(f"{bucket}/run")
    s3.interfere = lambda request: None
    storage.write_bytes(f"{bucket}/file", b"back")
    answers = iter(["500 Internal Server Error"] * 2)
    s3.interfere = lambda request: next(answers, None)
    assert storage.read_bytes(f"{bucket}/file", 0, 4) == b"back"


def test_refused_credentials_and_a_missing_bucket_are_named(s3, bucket, small_shards, capsys):
    assert main(["pretrain", str(small_shards), "--out", f"{bucket}-not/run", *flags(**QUICK)]) == 2
    assert f"Cannot write {bucket}-not/run" in capsys.readouterr().err
    s3.interfere = lambda request: "403 Forbidden"
    assert main(["pretrain", f"{bucket}/shards", "--out", f"{bucket}/run"]) == 2
    assert "Check the store's credentials" in capsys.readouterr().err


@pytest.mark.parametrize("span", [(0, None), (2, None), (0, 0), (2, 2), (1, 3), (3, 99), (5, 9), (70, 99), (70, None)])
def test_ranges_are_read_as_on_a_disk(bucket, span):
    storage.write_bytes(f"{bucket}/file", b"bytes")
    assert storage.read_bytes(f"{bucket}/file", *span) == b"bytes"[slice(*span)]


def test_removing_a_folder_spares_those_with_longer_names(bucket):
    for name in ("step-1", "step-10"):
        storage.write_bytes(f"{bucket}/{name}/file", b"")
    storage.remove(f"{bucket}/step-1")
    assert storage.list_names(bucket) == ["step-10"]


def test_a_folder_that_was_made_in_the_console_is_empty(bucket, tmp_path):
    store, name = storage.filesystem(bucket)
    for key in ("corpus/", "tokenizer/"):
        store.call_s3("put_object", Bucket=name, Key=key, Body=b"")
    assert storage.list_names(f"{bucket}/tokenizer") == []
    storage.copy_file(str(write_corpus(tmp_path / "corpus", 600)), f"{bucket}/corpus/corpus.jsonl")
    run("tokenizer", "train", f"{bucket}/corpus/*", out=f"{bucket}/tokenizer/", vocab_size=1000)
    assert Tokenizer.load(f"{bucket}/tokenizer").size >= 1000
    assert storage.list_names(bucket) == ["corpus", "tokenizer"]


def test_a_shard_that_was_cut_off_is_called_damaged(shards):
    storage.write_bytes(f"{shards}/train-00000-00000.tar", bytes(1000))
    with pytest.raises(GapsumError, match=r"train-00000-00000\.tar is damaged.*cut off"):
        ShardFolder(shards).read("train", 100, 2)


def stream_of(shards, tokenizer, **options):
    masker = Masker(MaskingObjective(strategy="lead", ratios=(0.3,)), Tokenizer.load(str(tokenizer)).word_starts())
    return shards_stream.ExampleStream([ShardFolder(shards)], (), masker, 16, seed=0, **options)


def test_examples_are_fetched_ahead_but_not_without_bound(s3, shards, small_shards, small_tokenizer, monkeypatch):
    def sources(stream, steps):
        return [masked.pair.source.tolist() for step in steps for masked in stream.rank_batch(step, 0, 1)]

    monkeypatch.setattr(shards_stream, "_EXAMPLES_AHEAD", 5 * 16)
    stream, local = stream_of(shards, small_tokenizer, last_step=1000), stream_of(small_shards, small_tokenizer)
    assert sources(stream, (1, 2)) == sources(local, (1, 2))
    wait_until(lambda: sum(request.sent_bytes > 0 for request in s3.fetches(r"\.tar")) >= 7)
    for _, reads in stream._prefetched.values():
        for read in reads:
            read()
    assert len(s3.fetches(r"\.tar")) <= 8  # A block may wrap round the end.
    release = threading.Event()
    s3.interfere = lambda request: None if release.wait(60) else "403 Forbidden"
    try:
        assert sources(stream, range(3, 8)) == sources(local, range(3, 8))
    finally:
        release.set()
        stream._read_threads.shutdown()
    assert len(stream._prefetched) == 5


def test_the_cache_of_index_pages_is_used_and_bounded(s3, shards, monkeypatch):
    monkeypatch.setattr(shard_folder, "_CACHED_PAGES", 2)
    folder, counts = ShardFolder(shards), []
    for start in (0, 1, 200, 2, 300, 400, 3):
        folder.read("train", start, 1)
        counts.append(len(s3.fetches(r"\.idx")))
    assert counts == [1, 1, 2, 2, 3, 4, 5]


def test_training_goes_on_while_a_checkpoint_is_uploaded(s3, bucket, small_shards, monkeypatch):
    went_on, train_on, unfinished = threading.Event(), Loop.train_step, []

    def watched(loop, *given):
        if loop.step == 7:
            unfinished.append(not storage.exists(f"{bucket}/run/checkpoints/step-4/checkpoint.json"))
            went_on.set()
        return train_on(loop, *given)

    def interfere(request):
        is_held = request.method == "PUT" and "/step-4/part-" in request.path
        return "403 Forbidden" if is_held and not went_on.wait(60) else None

    s3.interfere = interfere
    monkeypatch.setattr(Loop, "train_step", watched)
    run("pretrain", small_shards, out=f"{bucket}/run", **QUICK, steps=8, save_every=4)
    assert unfinished == [True]
    assert storage.exists(f"{bucket}/run/checkpoints/step-4/checkpoint.json")


def test_a_checkpoint_is_read_in_few_requests_at_the_same_time(s3, bucket, small_shards, tmp_path, monkeypatch):
    settings, together = QUICK | {"layers": 3}, threading.Barrier(3, timeout=60)
    run("pretrain", small_shards, out=f"{bucket}/run", **settings, steps=1)
    size = storage.size(f"{bucket}/run/checkpoints/step-1/part-0.safetensors")
    tensors = tensor_file.stored_tensors(f"{bucket}/run/checkpoints/step-1/part-0.safetensors")
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 32768)
    waiting = iter(range(3))

    def interfere(request):
        if request.method == "GET" and "/part-" in request.path and next(waiting, None) is not None:
            together.wait()

    s3.requests, s3.interfere = [], interfere
    run("pretrain", small_shards, out=f"{bucket}/run", **settings, steps=2)
    assert not together.broken
    assert len(s3.fetches("/step-1/part-")) <= 3 * size / 32768 + 2 < len(tensors) / 4
    run("pretrain", small_shards, out=tmp_path / "whole", **settings, steps=2)
    assert_same_weights(s3.download(f"{bucket}/run", tmp_path / "run"), tmp_path / "whole")


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(s3, bucket):
    s3.interfere = lambda request: "403 Forbidden"
    with pytest.raises(GapsumError, match="may not be read"):
        Checkpoint.at(f"{bucket}/checkpoints", 1)


def test_a_growing_file_is_uploaded_unasked(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_UPLOAD_SECONDS", 0.02)
    storage.write_bytes(f"{bucket}/log", b"one ")
    with mirror.Mirror(f"{bucket}/log") as log:
        log.append(b"two")
        wait_until(lambda: storage.read_bytes(f"{bucket}/log") == b"one two")


@pytest.mark.parametrize("earlier", ["nobody", "dead here", "silent elsewhere"])
def test_of_jobs_that_find_a_folder_free_at_once_one_owns_it(s3, bucket, monkeypatch, earlier):
    """The rivals' claims arrive only when the first job is at work, so that no waiting could have settled the tie."""
    monkeypatch.setattr(io_folder, "_SILENCE_SECONDS", 0)
    if earlier != "nobody":
        changes = {"started": 0} if earlier == "dead here" else {"machine": "node7/1"}
        dead = io_folder.describe_this_process() | changes | {"token": "t", "heartbeat": 1}
        storage.write_json(f"{bucket}/run/{io_folder.OWNER_FILE}", dead)
    together, arrivals, outcomes = threading.Barrier(3, timeout=60), iter(range(3)), []

    def interfere(request):
        if request.method == "PUT" and (arrival := next(arrivals, None)) is not None:
            together.wait()
            wait_until(lambda: len(outcomes) >= arrival)

    def claim(_):
        try:
            with io_folder.own_folder(f"{bucket}/run"):
                outcomes.append("owner")
                wait_until(lambda: len(outcomes) == 3)
        except GapsumError as error:
            outcomes.append("refused" if "is in use by process" in str(error) else error)

    monkeypatch.setattr(io_folder, "time", types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    s3.interfere = interfere
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(claim, range(3)))
    assert outcomes == ["owner", "refused", "refused"]
    assert storage.list_names(f"{bucket}/run") == []


def test_a_late_heartbeat_does_not_take_a_folder_back(s3, bucket, monkeypatch):
    monkeypatch.setattr(io_folder, "_HEARTBEAT_SECONDS", 0.05)
    path, exits = f"{bucket}/run/{io_folder.OWNER_FILE}", []
    monkeypatch.setattr(os, "_exit", lambda code: exits.append(code) or 1 / 0)
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    held, taken_over = threading.Event(), threading.Event()

    def hold_first_write(request):
        if request.method == "PUT" and not held.is_set():
            held.set()
            taken_over.wait(60)

    with io_folder.own_folder(f"{bucket}/run"):
        s3.interfere = hold_first_write
        assert held.wait(60)
        storage.write_json(path, {"token": "successor"})
        taken_over.set()
        wait_until(lambda: exits or storage.read_json(path)["token"] != "successor")
    assert exits == [2] and storage.read_json(path) == {"token": "successor"}


@pytest.mark.parametrize("fault", ["501 Not Implemented", "409 Conflict", "lost reply"])
def test_a_folder_is_claimed_though_the_first_write_seems_to_fail(s3, bucket, monkeypatch, fault):
    store, _ = storage.filesystem(bucket)
    pipe_file, faults = store.pipe_file, iter([fault])

    def lose_first_reply(*arguments, **options):
        pipe_file(*arguments, **options)
        if next(faults, None):
            raise ConnectionResetError

    if fault == "lost reply":
        monkeypatch.setattr(store, "pipe_file", lose_first_reply)
    else:
        monkeypatch.setattr(retries, "_RETRY_WAITS", () if fault.startswith("501") else (0,))
        s3.interfere = lambda request: next(faults, None) if request.method == "PUT" else None
    with io_folder.own_folder(f"{bucket}/run"):
        assert io_folder.read_owner(f"{bucket}/run")["pid"] == os.getpid()
    assert next(faults, None) is None


def test_a_checkpoint_on_a_store_is_held_while_it_is_read_and_is_a_model(bucket, shards):
    out = f"{bucket}/run"
    run("pretrain", shards, out=out, steps=1, snapshots=1, **QUICK)
    with CheckpointSource(out, 1).opened() as (held,):
        run("pretrain", shards, out=out, steps=2, keep_checkpoints=1, **QUICK)
        write_model(out, [held], f"{bucket}/first")
    assert storage.list_names(held.folder) == ["checkpoint.json", "part-0.safetensors"]

    run("pretrain", shards, init=held.folder, out=f"{bucket}/next", steps=0, input_tokens=64, target_tokens=12)
    models = "first", "run/snapshots/step-1", "next/model"
    assert len({storage.read_bytes(f"{bucket}/{name}/model.safetensors") for name in models}) == 1
