import json

import numpy as np
import pytest
from commands import gapsum
from prose import documents, write_jsonl
from tiny import flags, losses
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cluster import PlanSettings, plan
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork


def test_flops_equal_torchs_count_of_the_products():
    shape = PegasusArchitecture.symmetric(500, 2, 32, 80, 4)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        PegasusNetwork(shape, dropout=0.1)(
            PackedBatch.of([TokenizedPair(np.ones(40, int), np.ones(10, int))])
        ).backward()
    # The plain form also computes the half of causal attention that is masked.
    masked = 6 * 2 * 10 * 10 * 32
    assert shape.training_flops(40, 10) == counter.get_total_flops() - masked


def test_the_papers_recipe_is_planned_from_nothing(tmp_path):
    result = gapsum(
        "plan", "--json", "--", "run", "pegasus-large", "--out", tmp_path / "o", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    stages = {row["stage"]: row for row in json.loads(result.stdout)["stages"]}
    assert " torch\n" not in result.stderr
    assert (stages["shard"]["text_bytes"], stages["few-shot"]["runs"], len(stages)) == (750e9, 12 * 13, 15)
    pretraining = stages["pretrain"]
    assert (pretraining["parameters"], pretraining["ranks"]) == (568_699_904, 64)
    assert pretraining["tokens"] == 500_000 * 8192 * (214 + 126)
    assert pretraining["hours"] == pytest.approx(500_000 * pretraining["step"]["seconds"] / 3600)
    assert stages["finetune-xsum"]["parameters"] == 568_699_904
    assert not (tmp_path / "o").exists()


def test_a_model_that_is_too_large_is_said_not_to_fit():
    command = ("pretrain", "missing", "--out=o", "--preset=large", "--activation-checkpointing")
    (row,) = plan(PlanSettings(command=command, device_memory="8G", gpus=8))["stages"]
    assert [option["fits"] for option in row["memory"]] == [False, False, True, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": 256, "feed_forward": 1024, "layers": 4, "batch_size": 48},
        {"hidden": 768, "feed_forward": 3072, "layers": 2, "batch_size": 4, "processes": 2, "optimizer": "adamw"},
    ],
)
def test_the_memory_estimate_is_near_a_measured_run(small_shards, tmp_path, settings):
    command = ("pretrain", str(small_shards), f"--out={tmp_path}", *flags(**settings, steps=2, validation_examples=0))
    (row,) = plan(PlanSettings(command=command, device="cpu"))["stages"]
    gapsum(*command, env={"CUDA_VISIBLE_DEVICES": ""})
    estimate = row["memory"][row["zero_stage"]]["memory_bytes"]
    assert estimate / 1e9 == pytest.approx(losses(tmp_path, "memory_gb")[-1], rel=0.25)


@pytest.mark.parametrize("is_tied", [True, False])
def test_any_model_has_its_true_parameters_and_a_batch_is_at_most_the_training_set(tmp_path, is_tied):
    sizes = {"d_model": 512, "d_kv": 64, "num_heads": 6, "d_ff": 1024, "num_layers": 8, "vocab_size": 32128}
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": is_tied} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    data = write_jsonl(tmp_path / "d.jsonl", ({"document": it, "summary": it[:20]} for it in documents(100)))
    (row,) = plan(PlanSettings(command=("finetune", str(data), f"--init={tmp_path}", "--out=o")))["stages"]
    # Untied, these are flan-t5-small's sizes and its published count.
    assert (row["parameters"], row["examples_by_step"]) == (76_961_152 - is_tied * 32128 * 512, 80)
