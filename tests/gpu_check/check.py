"""Checks gapsum on one GPU: the `gpu` tests, real steps with a save and a resume, and a benchmark beside transformers.

It needs neither Ray nor the internet, goes on after a part fails, and writes one report. It exits with 1 if any failed.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
from parts import CHECKOUT, Part
from report import report_text, training_lines

_STOP_STEP, _PROFILED_STEP, _STEPS = 10, 37, 40
_FAST_PATHS = ("fused-attention", "compiling", "cuda-graphs")
# The share of the whole time by which each part must have ended. What one leaves over goes to the next.
_ENDS = {"start": 0.42, "resume": 0.64, "benchmark": 1.0}
_LOSSES_AVERAGED = 3
_MAKE_SHARDS = "import sys, c4_like; c4_like.make(sys.argv[1])"


def machine():
    if not torch.cuda.is_available():
        return f"**No GPU was found**, so this ran on the CPU, with torch {torch.__version__}."
    return f"{torch.cuda.get_device_name()}, with torch {torch.__version__} and CUDA {torch.version.cuda}."


def run_parts(given, folder, parts):
    """Each part is added to `parts` as it starts."""
    began, steps = time.monotonic(), Path(__file__).with_name("steps.py")
    deadlines = {name: began + share * 60 * given.minutes for name, share in _ENDS.items()}
    on_gpu = torch.cuda.is_available()

    # The tests and the first start mostly compile, so they run side by side. All that is timed runs alone.
    # Other test files import libraries that a bare machine lacks.
    files = [file for file in CHECKOUT.glob("tests/**/test_*.py") if "pytest.mark.gpu" in file.read_text()]
    parts["tests"] = Part("The `gpu` tests", folder / "tests.log", "-m", "pytest", "-m", "gpu", "-q", *sorted(files))
    shards = Path(given.shards).absolute() if given.shards else folder / "shards"
    if not given.shards:
        parts["shards"] = Part("Making shards of made-up pages", folder / "shards.log", "-c", _MAKE_SHARDS, shards)
        parts["shards"].finish(deadlines["start"])

    pretrain = ["pretrain", shards, f"--out={folder / 'run'}", f"--preset={given.preset}", f"--steps={_STEPS}"]
    pretrain += ["--processes=1", "--zero-stage=1", "--log-every=1", "--validation-examples=64", "--keep-checkpoints=1"]
    pretrain += ["--compile", "--batch-size=256"] if on_gpu else ["--batch-size=8"]
    title = f"`{given.preset}` to step {_STOP_STEP}, and a save"
    start = parts["start"] = Part(title, folder / "start.log", steps, "stop", _STOP_STEP, *pretrain)
    start.finish(deadlines["start"], expected_code=75)
    parts["tests"].finish(deadlines["start"])
    announcement = next((line for line in start.lines() if line.startswith("Starting")), "")
    for path in _FAST_PATHS if on_gpu else ():
        start.require(path in announcement, f"The fast path {path} was not used.")
    if first := [line["loss"] for line in training_lines(folder / "run")]:
        start.require(statistics.mean(first[-_LOSSES_AVERAGED:]) < first[0], "The loss did not fall.")

    arguments = steps, "profile", _PROFILED_STEP, folder / "kernels.json", *pretrain
    resume = parts["resume"] = Part(f"Resuming to step {_STEPS}", folder / "resume.log", *arguments)
    resume.finish(deadlines["resume"])
    has_resumed = any(line.startswith(f"Resuming at step {_STOP_STEP}:") for line in resume.lines())
    resume.require(has_resumed, f"It did not resume at step {_STOP_STEP}.")
    if has_resumed and (later := [line["loss"] for line in training_lines(folder / "run")][_STOP_STEP:]):
        halfway_back = (first[0] + statistics.mean(first[-_LOSSES_AVERAGED:])) / 2
        resume.require(later[0] <= halfway_back, "The loss went back up, as if the weights had been lost.")
    kernels = json.loads(file.read_text()) if (file := folder / "kernels.json").exists() else []
    resume.require(any(kernel["ms"] for kernel in kernels), "The profiler recorded no kernel.")

    arguments = "-m", "benchmarks.training", "--only", "grouped|gapsum$", "--uncompiled-peer"
    arguments += (f"--steps={3 if on_gpu else 1}",)
    benchmark = parts["benchmark"] = Part("The benchmark beside transformers", folder / "benchmark.log", *arguments)
    benchmark.finish(deadlines["benchmark"])
    benchmark.require(not any("| failed: " in line for line in benchmark.lines()), "One of its sides failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=f"runs/gpu-check/{time.strftime('%Y%m%d-%H%M%S')}", help="a new folder")
    parser.add_argument("--shards", help="in place of made-up pages with C4's lengths, in 96,000 pieces")
    parser.add_argument("--preset", help="default: large, and without a GPU tiny")
    parser.add_argument("--minutes", type=float, default=8.5, help="after which the last part is ended")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    given.preset = given.preset or ("large" if torch.cuda.is_available() else "tiny")
    if (folder := Path(given.out).absolute()).exists() and any(folder.iterdir()):
        parser.error(f"{given.out} is not empty. Choose another.")
    folder.mkdir(parents=True, exist_ok=True)
    parts = {}
    try:
        run_parts(given, folder, parts)
    except KeyboardInterrupt:
        for part in parts.values():
            part.kill()
            part.require(part.seconds, "It was interrupted.")
    for weights in ("checkpoints", "model"):  # They are gigabytes, and of no use.
        shutil.rmtree(folder / "run" / weights, ignore_errors=True)
    (folder / "report.md").write_text(text := report_text(machine(), parts, folder, _STOP_STEP, _PROFILED_STEP))
    print(text)
    print(f"The report is in {Path(given.out, 'report.md')}", file=sys.stderr)
    sys.exit(any(part.problems for part in parts.values()))


if __name__ == "__main__":
    main()
