"""Runs on different rank counts round differently, and drift apart once that turns a ReLU on or off.

With a smooth activation nothing amplifies the rounding, so any drift that is left is a fault.
"""

import json

import pytest
import torch
from ranks import run_on_ranks
from tiny import assert_same_weights, flags, losses

from gapsum.cli import main


@pytest.mark.cluster
@pytest.mark.skipif(torch.cuda.is_available(), reason="this process would train on the GPU")
def test_with_gelu_two_ranks_follow_one_for_twenty_steps(small_shards, tmp_path):
    def command(name, **settings):
        shared = flags(preset="tiny", input_tokens=96, target_tokens=48, validation_examples=0, **settings)
        return ["pretrain", str(small_shards), f"--out={tmp_path / name}", *shared]

    assert main(command("start", steps=0)) == 0
    config = tmp_path / "start" / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"activation_function": "gelu"}))
    settings = {"init": config.parent, "steps": 20, "warmup_steps": 0, "dropout": 0, "log_every": 1, "zero_stage": 0}
    assert main(command("one", **settings)) == 0
    run_on_ranks(2, [command("two", **settings)])
    one = losses(tmp_path / "one")
    assert one[-1] < one[0] - 0.5
    assert losses(tmp_path / "two") == pytest.approx(one, abs=5e-6)
    assert_same_weights(tmp_path / "two", tmp_path / "one", tolerance=1e-5)
