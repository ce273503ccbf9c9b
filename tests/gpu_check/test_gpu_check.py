"""The check's own workings, with parts that take no time."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from tiny import TINY, flags

TESTS = Path(__file__).parents[1]
SLEEPING_CHILD = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def test_a_part_that_overruns_is_ended_with_its_children(tmp_path):
    from parts import Part

    part = Part("Sleeping", tmp_path / "log", "-c", SLEEPING_CHILD)
    while not part.lines():
        time.sleep(0.05)
    child = psutil.Process(int(part.lines()[0]))
    assert "time ran out" in part.finish(deadline=0).problems[0]
    psutil.wait_procs([child], timeout=5)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_the_report_has_the_figures_of_the_parts_that_worked_and_the_cause_of_the_others(tmp_path):
    from parts import Part
    from report import report_text

    programs = {"tests": "raise SystemExit('no kernel image')", "benchmark": "print('| gapsum | 1,234 |')"}
    parts = {name: Part(name, tmp_path / f"{name}.log", "-c", code) for name, code in programs.items()}
    for part in parts.values():
        part.finish(time.monotonic() + 60)
    usual = {"loss": 9.0, "seconds_per_step": 0.5, "data_wait_share": 0.0, "memory_gb": 41.0}
    # After the first start's two steps, three warm up. The last runs under the profiler.
    speeds = [1, 1, 1, 1, 1, 390, 400, 410, 1]
    lines = [usual | {"step": n, "tokens_per_second": s, "share_of_peak": s / 1000} for n, s in enumerate(speeds, 1)]
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    kernels = [{"name": "matmul", "ms": 30, "calls": 4}, {"name": "norm", "ms": 10, "calls": 2}]
    (tmp_path / "kernels.json").write_text(json.dumps(kernels))
    text = report_text("An H100.", parts, tmp_path, stop_step=2, profiled_step=9)
    for expected in ("| MFU | 40.0% |", "| Peak memory | 41.0 GB |", "| 30.0 | 75.0% | 4 | `matmul` |", "| 1,234 |"):
        assert expected in text
    assert "## Failed: tests" in text and "no kernel image" in text and "Failed: benchmark" not in text


def test_training_and_the_gpu_tests_need_neither_ray_nor_the_libraries_of_mail_and_encodings(small_shards, tmp_path):
    absent = ["ray", "webencodings", "quotequail", "resiliparse"]
    pretrain = ["pretrain", str(small_shards), "--out", str(tmp_path / "run"), *flags(**TINY | {"steps": 1})]
    gpu_tests = [str(file) for file in TESTS.glob("**/test_*.py") if "pytest.mark." + "gpu" in file.read_text()]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import pytest
from gapsum.cli import main
sys.exit(main({pretrain}) or pytest.main(["--collect-only", "-q", "-m", "gpu", *{gpu_tests}]))
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], cwd=TESTS.parent, capture_output=True, text=True)
    assert gpu_tests and result.returncode == 0, result.stdout + result.stderr
