"""Trains small models on the null GPU with real values, and compares each with the same run on a CPU in fp32.

Every fast path is on: bf16, fused attention, compiling, static shapes, CUDA graphs and ZeRO-1. Each run is stopped,
saved and resumed once. It exits with 1 if a run went wrong, or if a fault that was planted went unnoticed.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import runtime
from shards import make_shards, small_tokenizer
from tiny import losses, weights

import gapsum.cli

LIMITS = {"loss_gap": 0.02, "gradient_gap": 0.05, "weight_gap": 0.5}
STOP_AFTER, SEQUENCE_TOKENS = 3, 48
FAST_PATHS = "with fused-attention, compiling, cuda-graphs"
FAULTS = ("stale_graph_input", "filler_counts", "wrong_boundary")
MODELS = {
    # The masks of a GPU and a CPU differ. At this rate dropout's kernels all run, and drop nothing.
    "pegasus": ["--preset=tiny", "--dropout=1e-9"],
    "modern": ["--preset=modern-tiny", "--decoder-layers=1"],
}
_SMALL = ["--layers=2", "--hidden=64", "--feed-forward=128", "--heads=2", "--log-every=1", "--validation-examples=8"]
_SMALL += [f"--input-tokens={SEQUENCE_TOKENS}", f"--target-tokens={SEQUENCE_TOKENS // 2}", "--batch-size=12"]
_ON_GPU = ["--compile", "--precision=bf16", "--zero-stage=1", "--micro-batch-tokens=256"]


def random_first_weights():
    """The modern family's own first weights saturate one attention, whose gradient is then mostly rounding noise."""
    return mock.patch("gapsum.model.modern.network.initialize_for_copying")


def on_cpu(arguments):
    hidden_gpus = mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="")
    with hidden_gpus, random_first_weights(), contextlib.redirect_stderr(io.StringIO()) as said:
        assert gapsum.cli.main(arguments) == 0, said.getvalue()


def on_null_gpus(plan, ranks, scratch, logits_at_once):
    """Run the commands of `computing_rank.py`, and return what the first rank says of each."""

    def run_rank(rank):
        env = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "DS_ACCELERATOR": "cuda"}
        env |= {"NULL_CUDA_HOST_MEMORY": 1, "TRITON_INTERPRET": 1, "LOGITS_PER_CHUNK": logits_at_once}
        env |= {"TORCH_DISABLE_NATIVE_JIT": 1}  # torch 2.14 has operators in Triton that the interpreter cannot run.
        env |= {"TORCHINDUCTOR_CACHE_DIR": runtime.HOME / "inductor-interpreted"}
        arguments = runtime.HERE / "computing_rank.py", f"file://{scratch}/meeting", json.dumps(plan)
        return runtime.python(*arguments, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    with ThreadPoolExecutor(ranks) as threads:
        printed = list(threads.map(run_rank, range(ranks)))
    return json.loads(printed[0].splitlines()[-1])


def loss_gap(run, reference):
    """Return the largest difference over the steps that `run` has taken, and its validation."""
    curves = ((losses(run, key), losses(reference, key)) for key in ("loss", "validation_loss"))
    gaps = [abs(found - expected) for curve in curves for found, expected in zip(*curve, strict=False)]
    return float(np.max(gaps))  # Unlike Python's, it does not pass over a loss that is not a number.


def gradient_gap(run, reference):
    """Return the largest relative difference of the gradients' norms. No optimizer here would show a wrong scale."""
    norms = zip(losses(run, "gradient_norm"), losses(reference, "gradient_norm"), strict=True)
    return max(abs(found / expected - 1) for found, expected in norms)


def weight_gap(run, reference, start):
    """Return the worst tensor's distance from the reference's, as a share of the distance that it was trained."""
    found, expected, first = weights(run), weights(reference), weights(start)
    trained = [name for name, tensor in expected.items() if not tensor.equal(first[name])]
    return max(float((found[name] - expected[name]).norm() / (expected[name] - first[name]).norm()) for name in trained)


def complaint(outcome, run, reference):
    """Say what is wrong with a command's run, or return None."""
    said = outcome["said"]
    if warnings := [line for line in said.splitlines() if "is not used" in line or "the fused one failed" in line]:
        return warnings[-1]
    if outcome["code"] not in (0, 75) or FAST_PATHS not in said:
        return said
    if not (outcome.get("triton_launches") and outcome.get("graph_replays")):
        return "No compiled kernel ran, or no graph was replayed."
    if reference and not (gap := loss_gap(run, reference)) < LIMITS["loss_gap"]:
        return f"The loss differs from the CPU's by {gap:.3f}."
    return None


def rehearse(scratch, shards=None, ranks=2, steps=6, faults=FAULTS):
    """Return the figures, with a list of `problems` that should be empty."""
    scratch = Path(scratch)
    if not shards:
        with contextlib.redirect_stdout(sys.stderr):
            tokenizer, shards = small_tokenizer(scratch), scratch / "shards"
        make_shards(scratch / "prose.jsonl", tokenizer, shards)

    def command(model, out, *flags):
        return ["pretrain", str(shards), f"--out={scratch / out}", f"--steps={steps}", *_SMALL, *MODELS[model], *flags]

    plan = {}
    for model in MODELS:
        on_cpu(command(model, f"{model}-cpu"))
        on_cpu(command(model, f"{model}-start", "--steps=0"))
        plan[f"{model}, stopped"] = {"arguments": command(model, model, *_ON_GPU), "stop_after": STOP_AFTER}
        plan[f"{model}, resumed"] = {"arguments": command(model, model, *_ON_GPU)}
    # With real dropout there is no reference, but the trial compares every fast path under equal masks.
    plan["dropout"] = {"arguments": command("pegasus", "dropout", *_ON_GPU, "--dropout=0.1", "--steps=1")}
    for fault in faults:
        plan[fault] = {"arguments": command("pegasus", fault, *_ON_GPU), "stop_after": 2, "fault": fault}
    logits_at_once = 64 * json.loads((scratch / "pegasus-cpu/model/config.json").read_text())["vocab_size"]
    outcomes = dict(zip(plan, on_null_gpus(list(plan.values()), ranks, scratch, logits_at_once), strict=True))

    problems = {"dropout": complaint(outcomes["dropout"], scratch / "dropout", None)}
    by_model = {}
    for model in MODELS:
        run, reference = scratch / model, scratch / f"{model}-cpu"
        for start in (f"{model}, stopped", f"{model}, resumed"):
            problems[start] = complaint(outcomes[start], run, reference)
        if f"Resuming at step {STOP_AFTER}" not in outcomes[f"{model}, resumed"]["said"] or len(losses(run)) != steps:
            raise SystemExit(f"The run of {model} did not resume and finish: {problems}")
        gaps = {
            "loss_gap": loss_gap(run, reference),
            "gradient_gap": gradient_gap(run, reference),
            "weight_gap": weight_gap(run, reference, scratch / f"{model}-start"),
        }
        by_model[model] = {name: round(gap, 4) for name, gap in gaps.items()} | {"losses": losses(run)}
        problems |= {f"{model}, {name}": f"It is {gap:.3f}." for name, gap in gaps.items() if not gap < LIMITS[name]}
    caught = {fault: complaint(outcomes[fault], scratch / fault, scratch / "pegasus-cpu") for fault in faults}
    problems |= {fault: "It was not caught." for fault, how in caught.items() if not how}
    sound = [outcome for name, outcome in outcomes.items() if name not in faults]
    return {
        "ranks": ranks,
        "steps": steps,
        "models": by_model,
        "planted_faults": caught,
        "problems": [f"{name}: {problem}" for name, problem in problems.items() if problem],
        **{name: max(figures[name] for figures in by_model.values()) for name in reversed(LIMITS)},
        "triton_launches": sum(outcome.get("triton_launches", 0) for outcome in sound),
        "graph_replays": sum(outcome.get("graph_replays", 0) for outcome in sound),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=range(1, 9), help="each is a process")
    parser.add_argument("--steps", type=int, default=6, choices=range(STOP_AFTER + 1, 101), metavar="STEPS")
    parser.add_argument("--shards", help="in place of made-up prose in 1,000 pieces")
    parser.add_argument("--no-faults", action="store_true", help="plant none, which is quicker")
    parser.add_argument("--out", help="keeps the runs in this new folder")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(given.out or scratch).absolute()).mkdir(parents=True, exist_ok=not given.out)
        figures = rehearse(folder, given.shards, given.ranks, given.steps, faults=() if given.no_faults else FAULTS)
    print(json.dumps(figures, indent=None if given.json else 2))
    sys.exit(bool(figures["problems"]))


if __name__ == "__main__":
    main()
