"""The CUDA path on the null runtime. These assert counts, and where it computes values, but never times."""

import json
import re
import subprocess

import pytest
import runtime
from prose import documents, write_jsonl

from cluster.planning.micro_batch_time import micro_batch_work
from gapsum.model.family import architecture_of_size

pytestmark = pytest.mark.rehearsal

SMALL = ["--preset=tiny", "--batch-size=64", "--steps=5000"]


@pytest.fixture(scope="module")
def rehearse():
    import rehearse

    return rehearse


@pytest.fixture
def pretrain(rehearse, tmp_path):
    def run(ranks, steps, *flags, **env):
        command = ["pretrain", rehearse.c4_like_shards(), "--out", tmp_path / "run", *flags]
        return rehearse.rehearse(ranks, steps, *command, env=env, stderr=subprocess.PIPE)

    return run


def assert_steady(figures):
    assert figures["zero_stage"] == 1
    assert figures["syncs"] == 1
    for name in ("syncs_in_passes", "blocking_host_exchanges", "untried_graphs", "graph_breaks", "bad_launches"):
        assert figures[name] == 0, name
    assert figures["cudnn_launches"] == 0
    assert figures["timeout_minutes"] == 45


def assert_like_large(figures):
    assert_steady(figures)
    assert 2.27 < figures["gradient_gb"] <= 2.3
    assert figures["sent_gb"] <= 3.5
    # 11 buckets are gathered beside the forward pass, and all but perhaps the last reduced beside the backward pass.
    assert figures["exchanges_in_passes"] >= 21
    assert 0 < figures["optimizer_kernels"] <= 300
    assert figures["misaligned_collectives"] == 0


def assert_planned_as_counted(figures, compiled):
    tokens, (source, target) = sum(figures["micro_batch"]), figures["micro_batch"]
    planned = micro_batch_work(architecture_of_size("large", 96_103), source, target, tokens, compiled)
    assert planned.element_wise_bytes / tokens / 1e3 == pytest.approx(figures["element_wise_kb_by_token"], rel=0.05)
    if compiled:
        assert planned.kernels == pytest.approx(figures["graph_nodes"], rel=0.05)


def test_real_values_on_every_fast_path_follow_a_cpu_and_planted_faults_are_caught(tmp_path):
    import computing

    figures = computing.rehearse(tmp_path, ranks=1)
    assert figures["problems"] == []
    assert figures["loss_gap"] < 0.02 and figures["triton_launches"] > 1000 and figures["graph_replays"] > 2 * 6
    assert "cuda-graphs is not used" in figures["planted_faults"]["stale_graph_input"]
    assert "loss differs from the CPU's" in figures["planted_faults"]["filler_counts"]
    assert "fused-attention is not used" in figures["planted_faults"]["wrong_boundary"]


def test_large_on_256_ranks_with_the_defaults(pretrain, rehearse, tmp_path):
    figures = pretrain(256, 50, "--preset=large")
    assert_like_large(figures)
    assert "with fused-attention, compiling, cuda-graphs" in figures["said"]
    assert all("epochs" in line for line in figures["said"].splitlines() if "Warning" in line)
    assert (figures["passes"], figures["late_graphs"]) == (1, 0)
    assert figures["launches_in_passes"] <= 5
    assert figures["optimizer_kernels"] <= 124
    assert (figures["graph_signals"], figures["graph_waits"]) == (11, 10)
    assert figures["element_wise_kb_by_token"] <= 3100
    assert_planned_as_counted(figures, compiled=True)
    assert figures["largest_kernels"].get("cat", 0) < 10
    balance = rehearse.balance(rehearse.c4_like_shards(), 256, figures)
    assert balance["worst_imbalance"] <= 0.05 and balance["padding"] < 0.08
    assert (tmp_path / "run/checkpoints/step-52/checkpoint.json").exists()


def test_large_on_8_ranks_exchanges_once_for_all_its_passes(pretrain):
    figures = pretrain(8, 3, "--preset=large", "--no-compile")
    assert_like_large(figures)
    assert figures["passes"] > 5 and 60_000 < sum(figures["micro_batch"]) <= 65_536
    assert figures["peak_gb"] < 64  # The share of the GPU that micro-batches are sized for.
    assert_planned_as_counted(figures, compiled=False)


def test_a_modern_run_with_muon_guards_and_flash_3_resumes_and_survives_a_failed_capture(pretrain):
    figures = pretrain(4, 4, *SMALL, "--preset=modern-tiny", REHEARSED_FAULT="flash_attention_3_is_installed")
    assert_steady(figures)
    assert figures["optimizer_sent_gb"] > 0 and figures["optimizer_products"] > 0
    assert 0 < figures["optimizer_kernels"] <= 300
    assert "flash-attention-3, compiling, cuda-graphs" in figures["said"]
    assert "FlashAttention-3 was called" in figures["said"]
    figures = pretrain(4, 4, *SMALL, "--preset=modern-tiny", REHEARSED_FAULT="capture_fails")
    assert_steady(figures)
    assert figures["said"].count("cuda-graphs is not used") == 1
    assert re.search(r"Resuming at step 6: .* with fused-attention, compiling\n", figures["said"])


def test_the_micro_batch_follows_a_dropped_attention_kernel_and_is_halved_until_it_fits(pretrain):
    flags, memory = ["--preset=small", "--batch-size=512", "--no-compile"], {"NULL_CUDA_MEGABYTES": 12_000}
    said = pretrain(2, 3, *flags, REHEARSED_FAULT="memory_is_taken", **memory)["said"]
    tried, halved = (
        int(n.replace(",", "")) for n in re.search(r"of (\S+) tokens does not .* (\S+) are", said).groups()
    )
    assert halved == tried // 2 and "Stopped and saved at step 5" in said
    figures = pretrain(4, 3, *flags, REHEARSED_FAULT="flash_fails", **memory)
    assert "fused-attention is not used, so training is slower: on rank 0, no kernel image" in figures["said"]
    assert "does not fit" not in figures["said"] and sum(figures["micro_batch"]) < 0.6 * tried


def test_a_flash_attention_3_that_fails_leaves_torchs_own_kernel(pretrain):
    said = pretrain(1, 3, *SMALL, "--no-compile", REHEARSED_FAULT="flash_attention_3_fails")["said"]
    assert "flash-attention-3 is not used" in said and "with fused-attention\n" in said


def test_a_refused_capture_frees_its_memory_and_t5s_attention_is_fused():
    printed = runtime.python(runtime.HERE / "probes.py", stdout=-1, text=True, check=True).stdout
    found = json.loads(printed)
    assert found["gb_held_after_a_refused_capture"] < found["gb_of_a_pass"] / 4
    assert found["t5_attention_kernels"] == ["EFFICIENT_ATTENTION"] * 3


def test_stage_3_makes_no_more_calls_on_more_ranks(pretrain):
    few, many = (pretrain(ranks, 3, *SMALL, "--zero-stage=3") for ranks in (4, 32))
    assert many["launches_in_passes"] <= few["launches_in_passes"]


def test_bertsum_never_waits_within_a_pass_and_summarizing_runs(rehearse, pretrain, tmp_path):
    from encoders import save_encoder

    rows = [{"document": text, "summary": text[:30]} for text in documents(40)]
    command = ["finetune", write_jsonl(tmp_path / "rows.jsonl", rows), "--system=bertsum-ext", "--preset=tiny"]
    command += ["--init", save_encoder(tmp_path / "bert"), "--out", tmp_path / "ext", "--steps=6", "--batch-size=4"]
    figures = rehearse.rehearse(1, 4, *command, "--test-examples=0")  # It is asked to stop, so it would not test.
    assert (figures["syncs"], figures["syncs_in_passes"]) == (1, 0)
    printed = runtime.python("-m", "gapsum", "summarize", tmp_path / "ext", tmp_path / "rows.jsonl", stdout=-1).stdout
    assert len([json.loads(line) for line in printed.splitlines()]) == 40


def test_t5_with_adapters_never_waits_within_a_pass(rehearse, tmp_path):
    from seq2seq_folders import random_seq2seq, save_with_letters

    rows = [{"document": text, "summary": text[:30]} for text in documents(40)]
    command = ["finetune", write_jsonl(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "run", "--lora=2"]
    command += ["--init", save_with_letters(random_seq2seq("t5"), tmp_path / "t5"), "--steps=6", "--batch-size=16"]
    figures = rehearse.rehearse(8, 4, *command, "--chunk-tokens=64", "--test-examples=0")
    assert (figures["syncs"], figures["syncs_in_passes"]) == (1, 0)


def test_a_decoder_only_model_uses_flash_attention_and_never_waits_within_a_pass(rehearse, tmp_path):
    from chat_models import chat_model

    rows = [{"document": text, "summary": text[:30]} for text in documents(40)]
    command = ["finetune", write_jsonl(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "run", "--steps=6"]
    command += ["--init", chat_model(tmp_path / "llama"), "--batch-size=32", "--test-examples=0"]
    figures = rehearse.rehearse(8, 4, *command, stderr=subprocess.PIPE)
    assert_steady(figures)
    assert "with fused-attention\n" in figures["said"]


def test_decoder_only_models_with_real_values_follow_a_cpu(tmp_path):
    import computing
    from causal_types import save_causal_model
    from seq2seq_folders import save_with_letters

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"document": text, "summary": text[:20]} for text in documents(40)])
    flags = ["--steps=3", "--batch-size=4", "--log-every=1", "--input-tokens=48", "--target-tokens=8"]
    flags += ["--prompt=Sum up", "--test-examples=2", "--validation-examples=2", "--beams=2"]
    # The first has sliding windows and gapsum's own forward pass. The second has transformers' forward pass.
    types, plan = ("gemma3_text", "gpt2"), []
    for name in types:
        model = save_with_letters(save_causal_model(name, tmp_path / name), tmp_path / name)
        command = ["finetune", str(rows), f"--init={model}", *flags]
        computing.on_cpu([*command, f"--out={model}-cpu"])
        plan.append({"arguments": [*command, f"--out={model}-gpu", "--precision=bf16", "--zero-stage=1"]})

    outcomes = computing.on_null_gpus(plan, 1, tmp_path, logits_at_once=1000)
    assert [outcome["code"] for outcome in outcomes] == [0, 0], outcomes
    assert "with fused-attention\n" in outcomes[0]["said"]
    for name in types:
        runs = tmp_path / f"{name}-gpu", tmp_path / f"{name}-cpu"
        assert computing.loss_gap(*runs) < computing.LIMITS["loss_gap"]
        assert computing.gradient_gap(*runs) < computing.LIMITS["gradient_gap"]


def test_calibration_never_waits_within_a_pass_and_checking_runs(rehearse, pegasus, tmp_path):
    from seq2seq_folders import random_seq2seq, save_with_letters

    rows = [{"document": text[:200], "summary": text[:30]} for text in documents(20)]
    command = ["calibrate", write_jsonl(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "run", "--init", pegasus]
    command += ["--checker", save_with_letters(random_seq2seq("t5"), tmp_path / "flan"), "--rank-by=both"]
    figures = rehearse.rehearse(1, 4, *command, "--steps=6", "--batch-size=4", "--candidates=3", "--test-examples=0")
    assert (figures["syncs"], figures["syncs_in_passes"]) == (1, 0)
