"""Rehearses `gapsum pretrain --preset large` on the null CUDA runtime. Further flags go to that command."""

import argparse
import json
import shutil
import subprocess
import tempfile

import c4_like
import runtime
from filelock import FileLock

from benchmarks.loader import excesses_of_the_busiest, stream_of

_BALANCED_STEPS = 10


def c4_like_shards():
    with FileLock(runtime.HOME / "shards.lock"):  # Tests run side by side.
        if not (folder := runtime.HOME / "shards").joinpath("manifest.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            c4_like.make(folder)
    return folder


def rehearse(ranks, steps, *arguments, **options):
    """The figures of `rank.py`, and under `said` its standard error if that is captured."""
    result = runtime.python(runtime.HERE / "rank.py", ranks, steps, *arguments, stdout=-1, text=True, **options)
    if result.returncode:
        raise SystemExit(f"The rehearsal failed.\n{result.stderr or ''}")
    return json.loads(result.stdout.splitlines()[-1]) | ({"said": result.stderr} if result.stderr else {})


def balance(shards, ranks, figures):
    """From the real loader's shares for all ranks."""
    stream = stream_of(shards, "large")
    excesses, means = zip(*excesses_of_the_busiest(stream, ranks, _BALANCED_STEPS), strict=True)
    padded = figures["passes"] * sum(figures["micro_batch"]) * len(means) / sum(means) - 1
    static = {"padding": round(padded, 3)} if figures["launches_in_passes"] <= 5 * figures["passes"] else {}
    return {"imbalance": round(sum(excesses) / len(excesses), 3), "worst_imbalance": round(max(excesses), 3)} | static


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--steps", type=int, default=50, help="after which the run is stopped and saved")
    parser.add_argument("--shards", help="in place of made-up pages with C4's lengths")
    parser.add_argument("--out", help="keeps the run, and resumes it the next time")
    parser.add_argument("--against", metavar="COMMIT", help="rehearse that commit too, and give its figures")
    parser.add_argument("--json", action="store_true")
    given, flags = parser.parse_known_args()
    shards = given.shards or c4_like_shards()
    with tempfile.TemporaryDirectory() as scratch:
        command = [given.ranks, given.steps, "pretrain", shards, "--preset=large", *flags, "--out"]
        figures = rehearse(*command, given.out or f"{scratch}/run")
        figures |= balance(shards, given.ranks, figures)
        if given.against:
            archive = subprocess.check_output(["git", "archive", given.against], cwd=runtime.CHECKOUT)
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            figures["against"] = rehearse(*command, f"{scratch}/other", source=scratch)
    other = figures.get("against", {})
    kernels = [column.pop("largest_kernels", {}) for column in (figures, other)]
    if given.json:
        print(json.dumps(figures))
        return
    for name in filter("against".__ne__, figures):
        print(f"{name:<28}{figures[name]!s:>16}{other.get(name, '')!s:>16}")
    for title, sizes in zip(("Element-wise kB a token", given.against), kernels, strict=True):
        print(*[f"\n{title}"] * bool(sizes), *(f"{size:>6}  {name[:110]}" for name, size in sizes.items()), sep="\n")


if __name__ == "__main__":
    main()
