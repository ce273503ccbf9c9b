"""The trial at the start, and running out of memory, on two real ranks. The judge is a plain run on one."""

import json
import re
import subprocess
import sys

import pytest
from forked import Job, fork_server
from tiny import TINY, flags, losses

from gapsum.cli import main
from gapsum.model.memory import HardwareLayout
from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture

RUN = TINY | {"batch_size": 24, "steps": 6, "save_every": 2, "dropout": 0, "learning_rate": 0.01}
RUN |= {"input_tokens": 64, "target_tokens": 32, "validation_examples": 0, "micro_batch_tokens": 2048}


@pytest.fixture(scope="module", autouse=True)
def forks():
    with fork_server():
        yield


@pytest.fixture(scope="module")
def plain(small_shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain") / "run"
    assert main(["pretrain", str(small_shards), f"--out={run}", *flags(**RUN)]) == 0
    return pytest.approx(losses(run), abs=1e-4)


@pytest.fixture
def train(small_shards, tmp_path):
    def run(*hook, expect=0, **settings):
        command = ["pretrain", small_shards, "--out", tmp_path / "run", *flags(**RUN | {"processes": 2} | settings)]
        return Job(command, ("mishaps", *hook)).wait(expect).said

    return run


@pytest.mark.parametrize("stage", [0, 1])
def test_a_path_that_is_wrong_on_one_rank_is_dropped_on_all(train, tmp_path, plain, stage):
    said = train("miscompile", 1, compile=True, zero_stage=stage)
    assert said.count("compiling is not used, so training is slower: on rank 1, ") == 1
    assert "micro-batches of 2,048 tokens\n" in said
    assert losses(tmp_path / "run") == plain


def test_a_micro_batch_that_fits_on_one_rank_only_is_halved_on_all_before_step_1(train, tmp_path, plain):
    said = train("run_out_of_memory", 1, 0, 600, compile=True, zero_stage=0)
    source, target = re.search(r"Starting: .* micro-batches of (\d+) \+ (\d+) tokens, with compiling", said).groups()
    assert 300 < int(source) + int(target) <= 600
    assert "does not fit" in said and "ran out" not in said
    assert losses(tmp_path / "run") == plain
    assert "does not fit" not in train("run_out_of_memory", 1, 0, 600, compile=True, zero_stage=0, steps=7)


@pytest.mark.parametrize("ranks", [1, 2])
def test_running_out_of_memory_later_resumes_with_a_smaller_micro_batch(train, tmp_path, plain, ranks):
    said = train(
        "run_out_of_memory", ranks - 1, 6, 1100 // ranks - 20, processes=ranks, micro_batch_tokens=2000 // ranks
    )
    assert "ran out of memory" in said and "memory_limit.json to lift that" in said
    assert re.search(rf"Resuming at step [24]: .* micro-batches of {1000 // ranks:,} tokens", said)
    assert losses(tmp_path / "run") == plain
    assert json.loads((tmp_path / "run" / "config.json").read_text())["starts"] == 2


def test_where_smaller_micro_batches_do_not_help_the_run_ends_and_keeps_no_limit(train, tmp_path):
    said = train("run_out_of_memory", 0, 3, 0, processes=1, zero_stage=2, micro_batch_tokens=8192, expect=1)
    assert said.count("The run resumes") == 2 and "smaller micro-batches do not help" in said
    assert "micro-batches of 8,192 tokens" in train("miscompile", None, processes=1, micro_batch_tokens=8192)


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "stage"), [(80, 8, 1), (80, 256, 1), (16, 8, 1), (11, 8, 2), (80, 1, 0)]
)
def test_the_default_stage_is_the_lowest_that_fits(gigabytes, ranks, stage):
    footprint = PegasusArchitecture.symmetric(96_103, *SIZES["large"]).footprint()
    layout = HardwareLayout("cuda", gigabytes << 30, ranks, min(ranks - 1, 1), True, False, False, "adafactor")
    assert footprint.lowest_fitting_stage(layout) == stage


def test_the_peak_of_memory_is_the_process_own():
    code = "import torch, gapsum.training.tuning.hardware as it; print(it.peak_memory_bytes(torch.device('cpu')))"
    ballast = b"x" * 10**9
    assert 10**8 < int(subprocess.check_output([sys.executable, "-c", code])) < len(ballast)
