"""Two real ranks meet kills, full disks, damage and rivals. The judge is a run that nothing disturbed."""

import json
import random
import re
import resource
import shutil
import signal
import statistics

import pytest
from commands import gapsum
from forked import Job, fork_server, wait_until
from mishaps import PHASES, limit_files, small_disk
from prose import write_corpus
from s3_server import s3_server
from shards import contents, make_shards
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY, assert_same_weights, flags, losses, metrics

from gapsum import GapsumError
from gapsum.cli import main
from pretrain import ShardFolder
from pretrain.shards.data_order import DataOrder
from pretrain.shards.member import encode_example

pytestmark = pytest.mark.cluster

RUN = TINY | {"processes": 2, "zero_stage": 2, "dropout": 0.1, "input_tokens": 64, "target_tokens": 12}
RUN |= {"steps": 12, "save_every": 3, "validate_every": 4, "validation_examples": 4, "keep_checkpoints": 2}
LONG = 72

# Kills come at random calls within these phases. Only the first rank commits and exports.
KILLS = [("step", "rank")] * 3 + [("validation", "rank")] * 3 + [("save", "rank")] * 3
KILLS += [(phase, "rank") for phase in ("flush", "flush", "commit", "commit")]
KILLS += [(phase, "launcher") for phase in ("step", "step", "validation", "save", "commit")]
LAST_KILLS = [("restore", "rank"), ("export", "rank")]


@pytest.fixture(scope="module", autouse=True)
def forks():
    with fork_server():
        yield


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", 2000)


@pytest.fixture(scope="module")
def shards(corpus, small_tokenizer):
    make_shards(corpus, small_tokenizer, corpus.parent / "shards", tar_text_mb=0.1)
    return corpus.parent / "shards"


def train(shards, out, *hook, **settings):
    return Job(["pretrain", shards, "--out", out, *flags(**RUN | settings)], hook and ("mishaps", *hook))


@pytest.fixture(scope="module")
def undisturbed(shards):
    train(shards, shards.parent / "undisturbed").wait(0)
    return shards.parent / "undisturbed"


def assert_same_run(run, other):
    assert_same_weights(run, other)
    for key in ("loss", "validation_loss"):
        assert metrics(run, key) == metrics(other, key)
    assert not [*run.rglob("*.partial"), *run.glob(".owner.json")]


def saved_steps(run):
    return sorted(int(path.parent.name.removeprefix("step-")) for path in run.glob("checkpoints/*/checkpoint.json"))


def usual_calls(shards, out, notes, **settings):
    """By (phase, rank), from a run that is resumed once."""
    notes.mkdir()
    for steps in (4, 7):
        train(shards, out, "count_calls", notes, **settings, steps=steps).wait(0)
    counts = {tuple(note.name.split("-")): map(int, note.read_text().split()) for note in notes.iterdir()}
    return {(phase, int(rank)): statistics.median(calls) for (phase, rank), calls in counts.items()}


def kill_once(shards, out, phase, victim, calls, rng, note, **settings):
    rank = 0 if phase in ("commit", "export") else rng.randrange(2)
    times = {"step": 6, "restore": 0.9, "export": 0.9}.get(phase, 2)
    moment = rng.randint(1, int(calls[phase, rank] * times))
    note.unlink(missing_ok=True)
    job = train(shards, out, "kill_at", rank, phase, moment, victim, note, **settings)
    job.wait(1 if victim == "rank" else -signal.SIGKILL)
    assert victim == "launcher" or f"Rank {rank} was ended by SIGKILL" in job.said
    assert "damaged" not in job.said
    assert re.split("[.:]", PHASES[phase])[-1] in json.loads(note.read_text())
    return job


def test_twenty_kills_change_nothing(shards, tmp_path):
    run, rng = tmp_path / "run", random.Random(4)
    calls = usual_calls(shards, tmp_path / "counted", tmp_path / "notes")
    train(shards, tmp_path / "whole", steps=LONG).wait(0)
    half_saved, resumed_at = 0, set()
    kills = [*rng.sample(KILLS, len(KILLS)), *LAST_KILLS]
    assert len(kills) == 20
    for phase, victim in kills:
        before = saved_steps(run)
        job = kill_once(shards, run, phase, victim, calls, rng, tmp_path / "note", steps=LONG)
        assert saved_steps(run)[-1:] >= before[-1:]
        half_saved += len(list(run.glob("checkpoints/*"))) > len(saved_steps(run))
        resumed_at.update(re.findall(r"Resuming at step (\d+)", job.said))
    assert half_saved >= 4
    assert len(resumed_at) >= 6
    train(shards, run, steps=LONG).wait(0)

    assert_same_run(run, tmp_path / "whole")
    assert [step for step, _ in metrics(run)] == list(range(1, LONG + 1))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [f"step-{LONG - 3}", f"step-{LONG}"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses(run))


def test_kills_change_nothing_on_s3_under_stage_3(s3, shards, tmp_path):
    bucket, rng, settings = s3.new_bucket(), random.Random(5), {"zero_stage": 3}
    calls = usual_calls(shards, f"{bucket}/counted", tmp_path / "notes", **settings)
    settings |= {"steps": 30}
    stored = s3.upload(shards, f"{bucket}/shards")
    # From the store too, since local shards are dealt to the ranks in another way, and dropout draws by rank.
    train(stored, tmp_path / "whole", **settings).wait(0)
    for phase, victim in [("commit", "rank"), ("flush", "rank"), ("validation", "launcher"), ("save", "rank")]:
        kill_once(stored, f"{bucket}/run", phase, victim, calls, rng, tmp_path / "note", **settings)
    assert "Resuming at step" in train(stored, f"{bucket}/run", **settings).wait(0).said
    assert_same_run(s3.download(f"{bucket}/run", tmp_path / "run"), tmp_path / "whole")


@pytest.mark.parametrize("stage", [0, 3])
def test_each_rank_reads_about_its_share(s3, shards, tmp_path, stage):
    bucket, ranks, manifest = s3.new_bucket(), 3, json.loads((shards / "manifest.json").read_text())
    counts = manifest["counts"]["train"]
    stored, run = s3.upload(shards, f"{bucket}/shards"), f"{bucket}/run"
    settings = {"processes": ranks, "zero_stage": stage, "batch_size": 96, "save_every": 100, "validate_every": 100}
    steps = counts["examples"] // 96
    train(stored, run, "own_access_key", **settings, steps=steps).wait(0)
    for rank in range(ranks):
        fetched = sum(request.sent_bytes for request in s3.fetches(r"/train-.*\.(tar|idx)", f"rank{rank}"))
        assert 0.85 < fetched / (counts["tar_bytes"] / ranks) < 1.1

    parts = list(s3.download(f"{run}/checkpoints/step-{steps}", tmp_path).glob("part-*"))
    s3.requests.clear()
    train(stored, run, "own_access_key", **settings, steps=steps + 1).wait(0)
    for rank in range(ranks):
        requests = s3.fetches(f"/step-{steps}/part-", f"rank{rank}")
        # Once for the checksum, and once for the numbers. The first rank also reads the headers.
        assert len(requests) <= 2 + 2 * ranks * (rank == 0)
        assert sum(request.sent_bytes for request in requests) < 2.3 * max(part.stat().st_size for part in parts)


def test_a_full_disk_during_a_save_loses_nothing(shards, undisturbed, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        run = disk.path / "run"
        train(shards, run, steps=4).wait(0)
        before = contents(run / "checkpoints")
        # There is room for one rank's part and not for both.
        disk.fill(leaving=sum(part.stat().st_size for part in run.glob("checkpoints/step-4/part-*")) * 3 // 4)
        said = train(shards, run, "limit_files", disk.limit).wait(1).said
        assert said.count("gapsum: ") == 1
        assert re.search(r"no room to write \S+/step-6/part-\d.safetensors", said)
        assert contents(run / "checkpoints") == before
        disk.make_room()
        assert "Resuming at step 4" in train(shards, run).wait(0).said
        assert_same_run(run, undisturbed)


def test_a_full_disk_during_sharding_loses_nothing(corpus, small_tokenizer, shards, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        out = disk.path / "shards"
        if disk.is_mounted:
            disk.fill(leaving=sum(map(len, contents(shards).values())) // 2)
            command = ["shard", corpus, "--tokenizer", small_tokenizer, "--out", out, "--tar-text-mb=0.1"]
            said = gapsum(*command, expect=1).stderr
            assert said.count("gapsum: There is no room to write") == 1
            assert list(out.glob("*.tar"))
            disk.make_room()
            assert "tars are done" in gapsum(*command).stderr
        else:  # Ray itself cannot live under a limit on the size of files.
            before = resource.getrlimit(resource.RLIMIT_FSIZE)
            limit_files(0, (shards / "train-00000-00000.tar").stat().st_size - 1)
            try:
                with pytest.raises(GapsumError, match="no room to write"):
                    make_shards(corpus, small_tokenizer, out, tar_text_mb=0.1)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
            make_shards(corpus, small_tokenizer, out, tar_text_mb=0.1)
        assert contents(out, job=False) == contents(shards, job=False)


@pytest.mark.parametrize("file", ["part-1.safetensors", "checkpoint.json"])
def test_a_damaged_newest_checkpoint_is_passed_over(shards, undisturbed, tmp_path, file):
    train(shards, run := tmp_path / "run", steps=8).wait(0)
    path = run / "checkpoints" / "step-8" / file
    path.write_bytes(path.read_bytes()[:-100])
    said = train(shards, run).wait(0).said
    assert said.count("step-8 is damaged") == 1
    assert "Resuming at step 6" in said
    assert_same_run(run, undisturbed)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(shards, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "run")
    for part in run.glob("checkpoints/*/part-1.safetensors"):
        part.unlink()
    before = contents(run / "checkpoints"), contents(run / "model"), metrics(run)
    assert train(shards, run, steps=15).wait(2).said.count("gapsum: Every checkpoint") == 1
    assert (contents(run / "checkpoints"), contents(run / "model"), metrics(run)) == before


def test_a_damaged_shard_stops_all_ranks_and_can_be_rebuilt(corpus, small_tokenizer, shards, tmp_path):
    settings, run = {"batch_size": 200, "steps": 10, "save_every": 100}, tmp_path / "run"
    train(shards, tmp_path / "whole", **settings).wait(0)
    copy = shutil.copytree(shards, tmp_path / "shards")
    # An example that the third step reads, so that there are sound steps to keep.
    folder = ShardFolder(copy)
    size = folder.count("train")
    place = next(iter(DataOrder([size], [size], 200, 0).stretches(3, range(1)))).start
    member = encode_example(folder.read("train", place, 1)[0])
    tar = next(path for path in sorted(copy.glob("train-*.tar")) if member in path.read_bytes())
    data = bytearray(tar.read_bytes())
    data[data.index(member) + len(member) - 1] ^= 1
    tar.write_bytes(data)

    said = train(copy, run, **settings).wait(2).said
    assert said.count("gapsum: ") == said.count(f"gapsum: {tar} is damaged") == 1
    assert f"{tar} is damaged" in (run / ".jobs" / "messages.log").read_text()
    assert saved_steps(run) == [len(losses(run))]
    assert main(["verify", str(copy)]) == 2
    make_shards(corpus, small_tokenizer, copy, tar_text_mb=0.1)
    assert "Resuming at step" in train(copy, run, **settings).wait(0).said
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_of_two_jobs_on_one_folder_one_is_refused(request, shards, undisturbed, tmp_path, place):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    out = f"{s3.new_bucket()}/run" if s3 else tmp_path / "run"
    jobs = [train(shards, out, "wait_for_file", tmp_path / "go") for _ in range(2)]
    wait_until(lambda: any(job.code is not None for job in jobs))
    refused, running = sorted(jobs, key=lambda job: job.code is None)
    said = refused.wait(2).said
    assert said.count("gapsum: ") == said.count(f"gapsum: {out} is in use by process") == 1
    (tmp_path / "go").touch()
    running.wait(0)
    assert_same_run(s3.download(out, tmp_path / "run") if s3 else out, undisturbed)


def test_a_store_that_goes_down_ends_all_ranks_with_one_message(s3, shards, tmp_path):
    bucket = s3.new_bucket()
    stored, down = s3.upload(shards, f"{bucket}/shards"), []
    train(stored, undisturbed := tmp_path / "whole").wait(0)

    def interfere(request):
        if request.method == "PUT" and "/step-9/" in request.path:
            down.append(request)
        return "500 Internal Server Error" if down else None

    s3.interfere = interfere
    said = train(stored, f"{bucket}/run", "retry_at_once").wait(1).said
    assert said.count("gapsum: ") == len(re.findall(r"gapsum: s3://\S+ failed", said)) == 1
    s3.interfere = lambda request: None
    assert "Resuming at step 6" in train(stored, f"{bucket}/run").wait(0).said
    assert_same_run(s3.download(f"{bucket}/run", tmp_path / "run"), undisturbed)


def test_ray_shards_from_s3_to_s3(s3, corpus, small_tokenizer, shards, tmp_path):
    bucket = s3.new_bucket()
    shutil.copy(corpus, tmp_path)
    given = [s3.upload(tmp_path, f"{bucket}/corpus"), "--tokenizer", s3.upload(small_tokenizer, f"{bucket}/tokenizer")]
    gapsum("shard", *given, "--out", f"{bucket}/shards", "--tar-text-mb=0.1", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [corpus.name]
    assert contents(s3.download(f"{bucket}/shards", tmp_path / "shards"), job=False) == contents(shards, job=False)
