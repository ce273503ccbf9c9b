"""`gapsum submit slurm` on a real Slurm of three nodes. Each result is compared with that of a local run."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from prose import documents, write_corpus, write_jsonl
from shards import contents, make_shards
from slurm_cluster import slurm_cluster, wait_until, why_not
from sweeps import EASY_GRID, write_easy_data
from tiny import TINY, assert_same_weights, flags, metrics

from gapsum.cli import main

pytestmark = [pytest.mark.slurm, pytest.mark.cluster]

ODD = """a b's "c" $HOME 5%j #;*"""


@pytest.fixture(scope="module")
def running_slurm():
    if reason := why_not():
        pytest.skip(reason)
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(running_slurm):
    yield running_slurm
    running_slurm.clear()


@pytest.fixture
def home(tmp_path):
    """A working folder with an awkward name, and a user's scripts that are named like our packages."""
    (folder := tmp_path / ODD).mkdir()
    for name in ("tokenizer", "pretrain", "finetune", "cluster"):
        (folder / f"{name}.py").write_text("raise SystemExit('this is the script of a user')\n")
    (folder / "in.jsonl").write_text('{"document": "One. Two.", "summary": "One."}\n')
    return folder


class Submitted:
    def __init__(self, slurm, home, *arguments, **options):
        self.slurm = slurm
        result = slurm.gapsum("submit", "slurm", *arguments, cwd=home, **options)
        self.folder, self.messages = Path(result.stdout.rstrip("\n")), result.stderr
        stages = json.loads((self.folder / ".jobs/submission.json").read_text())["stages"]
        self.handles = [stage["handle"] for stage in stages if stage["handle"]]
        self.job = self.handles[0]["job"]

    def log(self, stage=0):
        path = Path(self.handles[stage]["script"]).with_name(self.handles[stage]["job"] + ".log")
        return path.read_text() if path.exists() else ""

    def until(self, holds):
        def checked():
            alive, value = self.slurm.queued(), holds()
            assert value or alive, self.log()
            return value

        return wait_until(checked, explain=self.log)

    def until_logged(self, text, times=1):
        self.until(lambda: self.log().count(text) >= times)

    def status(self):
        return json.loads(self.slurm.gapsum("status", self.folder, "--json").stdout)

    def end(self):
        ours = {handle["job"] for handle in self.handles}
        wait_until(lambda: not ours & self.slurm.queued().keys(), explain=self.log)
        return [stage["state"] for stage in self.status()]

    def warn(self):
        self.slurm.run("scancel", "--batch", "--signal=USR1", self.job)

    def tasks(self):
        found = []
        for process in self.slurm.job_processes():
            with contextlib.suppress(psutil.Error):  # Short-lived ones come and go while a job starts.
                # By place, since srun has the same words further on.
                if process.cmdline()[1:4] == ["-P", "-m", "cluster.slurm.task"]:
                    found.append(process)
        return found


def test_two_node_zero_training_goes_through_every_interruption_to_the_local_weights(slurm, home, small_shards):
    options = flags(**TINY, zero_stage=2, micro_batch_tokens=200, save_every=10, warmup_steps=5, validate_every=50)
    command = ["pretrain", small_shards, *options]
    asked = ["--nodes=2", "--cpus=1", "--memory=2G", "--time=30", "--", *command, "--out=run"]

    def further(run):
        known = run.status()[0]["step"]
        run.until(lambda: run.status()[0]["step"] > known + 12)

    run = Submitted(slurm, home, *asked, "--steps=100000")
    run.until(lambda: len(run.tasks()) == 2)
    run.warn()  # While Python is importing.
    run.until_logged("Starting:")
    assert run.log().count("queued to continue") == 1
    run.warn()
    run.until_logged("Resuming at step")
    assert "Stopped and saved at step" in run.log()
    further(run)
    ranks = run.tasks()
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks} == {"one", "two"}
    assert {rank.environ()["OMP_NUM_THREADS"] for rank in ranks} == {"1"}
    ranks[1].kill()
    run.until_logged("Resuming at step", 2)
    assert "Restart 1 of 3" in run.log()
    slurm.run("scancel", run.job)
    assert run.end() == ["cancelled"]
    assert run.log().count("Stopped and saved at step") == 2

    steps = metrics(run.folder)[-1][0] + 5
    run = Submitted(slurm, home, "--wait", *asked, f"--steps={steps}")
    slurm.gapsum(*command, "--out=local", "--processes=2", f"--steps={steps}", cwd=home, env={"OMP_NUM_THREADS": "1"})
    (status,) = run.status()
    assert (status["state"], status["step"], status["restarts"]) == ("finished", steps, 3)
    assert f"Finished at step {steps:,}" in slurm.gapsum("logs", run.folder).stdout
    assert metrics(run.folder) == metrics(home / "local")
    assert {size for _, size in metrics(run.folder, "world_size")} == {2}
    assert_same_weights(run.folder, home / "local")


def test_two_node_sharding_has_a_ray_of_its_own_and_leaves_nothing(slurm, home, small_tokenizer, tmp_path):
    corpus = write_corpus(home / "corpus.jsonl", 3000)
    make_shards(corpus, small_tokenizer, home / "local", tar_text_mb=0.01)
    command = ["shard", "corpus.jsonl", "--tokenizer", small_tokenizer, "--out=shards", "--tar-text-mb=0.01"]
    asked = ["--nodes=2", "--cpus=1", "--", *command]
    folders, tokens = [], set()

    def look_at_ray(run):
        run.until_logged("Ray has 2 nodes and 2 CPUs.")
        raylets = [process for process in slurm.job_processes() if process.name() == "raylet"]
        assert {raylet.environ()["SLURMD_NODENAME"] for raylet in raylets} == {"one", "two"}
        assert {raylet.environ()["RAY_AUTH_MODE"] for raylet in raylets} == {"token"}
        (token,) = {raylet.environ()["RAY_AUTH_TOKEN"] for raylet in raylets}
        for process in slurm.job_processes():
            with contextlib.suppress(psutil.Error):
                assert token not in " ".join(process.cmdline())
        folders.extend(Path(raylet.cwd()) for raylet in raylets)
        tokens.add(token)

    def nodes_with_actors():
        with contextlib.suppress(psutil.Error):
            actors = [p for p in slurm.job_processes() if " ".join(p.cmdline()).startswith("ray::Host")]
            return {actor.parent().environ()["SLURMD_NODENAME"] for actor in actors}

    run = Submitted(slurm, home, *asked)
    look_at_ray(run)
    run.until(lambda: nodes_with_actors() == {"one", "two"} and any(run.folder.glob("*.tar")))
    slurm.run("scancel", run.job)
    assert run.end() == ["cancelled"]
    assert "same command continues" in run.log() and "Traceback" not in run.log()
    assert not slurm.job_processes() and not any(folder.exists() for folder in folders)

    # Every address that the tasks and their children try is written down.
    (tools := tmp_path / "tools").mkdir()
    if shutil.which("strace"):
        trace = f"strace -f --seccomp-bpf -e trace=connect,sendto,sendmsg,sendmmsg -o {tools}/trace-$SLURM_PROCID"
        # As in a container, the tasks have none of Slurm's tools.
        (tools / "traced").write_text(f'exec {trace} env PATH={tools} "$@"\n')
        asked.insert(0, f"--wrapper=sh {tools}/traced")
    run = Submitted(slurm, home, *asked)
    look_at_ray(run)
    assert run.end() == ["finished"], run.log()
    assert not slurm.job_processes() and not any(folder.exists() for folder in folders)
    written = contents(run.folder)
    assert len(tokens) == 2 and not any(token.encode() in data for data in written.values() for token in tokens)
    assert {name: data for name, data in written.items() if not name.startswith(".jobs/")} == contents(home / "local")
    if shutil.which("strace"):
        traces = "".join((tools / f"trace-{task}").read_text() for task in (0, 1))
        contacts = re.findall(r'sin6?_port=htons\((\d+)\)[^}]*?"([^"]+)"', traces)
        assert contacts and {host for _, host in contacts} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert "53" not in {port for port, _ in contacts}


def test_a_sweep_is_a_capped_array_with_the_local_results(slurm, home, small_shards):
    data = write_easy_data(home / "mail")
    assert main(["pretrain", str(small_shards), *flags(out=home / "pre", steps=2, target_tokens=16, **TINY)]) == 0
    options = flags(batch_size=4, input_tokens=32, target_tokens=6, processes=1, examples="0,4", seeds="0,1")
    command = ["sweep", str(data), f"--init={home / 'pre'}", *options, *EASY_GRID]
    assert main([*command, f"--out={home / 'local'}"]) == 0

    run = Submitted(slurm, home, "--at-once=2", "--", *command, "--out=sweep")
    array = run.job.partition("_")[0]
    assert [handle["job"] for handle in run.handles[:3]] == [f"{array}_0", f"{array}_1", f"{array}_2"]
    running = set()
    wait_until(lambda: running.add([*(jobs := slurm.queued()).values()].count("RUNNING")) or not jobs)
    assert max(running) == 2
    # The first seed, the job that prunes, the second seed, and the job that gathers.
    assert run.end() == [*["finished"] * 4, "pruned", "finished", "finished"], run.log(3) + run.log(6)
    assert run.log(4) == ""  # The pruned cell never started.
    (winner,) = (path.relative_to(run.folder) for path in run.folder.rglob("*.safetensors"))
    assert winner.parent.name == "best"
    assert "is the best so far" in run.log(2)
    assert (run.folder / winner).read_bytes() == (home / "local" / winner).read_bytes()
    tables = [(folder / "results.md").read_text().splitlines() for folder in (run.folder, home / "local")]
    on_slurm, local = ([line.rsplit("|", 3)[0] for line in table if "Documents/s" not in line] for table in tables)
    assert on_slurm == local  # The last two columns, which are times, are cut off.
    predictions = [path.relative_to(run.folder) for path in run.folder.rglob("predictions.jsonl")]
    assert len(predictions) == 4 and (run.folder / "report.html").exists()
    assert all((run.folder / path).read_bytes() == (home / "local" / path).read_bytes() for path in predictions)


def test_an_arrays_last_task_requeues_only_itself(slurm, home):
    """It has the array's own id. The wrapper stands in for the work, and fails at that task's first start."""
    write_jsonl(home / "mail.jsonl", ({"document": text, "summary": text[:20]} for text in documents(20, 0, 4)))
    command = ["sweep", "mail.jsonl", "--init=scratch", "--examples=4", "--seeds=0,1", "--out=sweep"]
    wrapper = "sh -c 'echo working; [ $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT != 1. ]'"
    run = Submitted(slurm, home, f"--wrapper={wrapper}", "--", *command)
    assert run.end() == ["finished"] * 3
    array, _, _ = run.job.partition("_")
    shown = slurm.run("scontrol", "show", "job", f"{array}_1").stdout
    assert re.findall(r"\b(?:JobId|JobName)=(\S+)", shown) == [array, "sweep-cells"]
    assert [run.log(cell).count("working") for cell in (0, 1)] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "cpus", "memory", "is_warned"),
    [
        ("--partition=stingy --gpus=2", "4", "32G", False),
        ("--partition=capped --gpus=1", "4", "10000M", False),
        ("--partition=capped --gpus=2", "4", "10000M", True),
        ("--partition=capped --gpus=1 --sbatch=mem-per-cpu=4G", "2", "8G", False),
        ("--partition=rationed --gpus=1", "4", "10000M", False),
        ("--partition=generous --gpus=2", "6", "38000M", False),
        (
            "--partition=stingy --gpus=2 --memory=9G --sbatch=mem-per-cpu=100 --sbatch=gpus-per-node=2",
            "4",
            "400M",
            False,
        ),
        ("--partition=stingy --gpus=2 --cpus=6 --sbatch=cpus-per-gpu=2 --sbatch=mem-per-gpu=1G", "4", "2G", False),
    ],
)
def test_a_gpu_job_gets_the_cpus_and_memory_that_its_site_can_give(slurm, home, flags, cpus, memory, is_warned):
    wrapper = "--wrapper=sh -c 'echo GPUs $CUDA_VISIBLE_DEVICES; scontrol show job $SLURM_JOB_ID'"
    run = Submitted(slurm, home, *flags.split(), wrapper, "--", "doctor")
    assert "will not start" not in run.messages
    assert run.end() == ["finished"], run.log()
    assert f"TRES=cpu={cpus},mem={memory}," in run.log()
    assert ("it gets less" in run.messages) == is_warned
    assert run.log().count("GPUs 0,1") == (2 if "--gpus=2" in flags else 0)


def recipe(home, *stages):
    tables = (
        f"[[stage]]\nname = '{name}'\ncommand = '{command}'\nafter = {after}\n" for name, command, after in stages
    )
    (home / "recipe.toml").write_text("".join(tables))
    return ["--", "run", "recipe.toml", "--out=out"]


def test_stages_wait_for_each_other_and_their_ends_outlast_slurms_memory(slurm, home):
    good, bad = "baseline lead in.jsonl", "baseline lead {out}/absent.jsonl"
    stages = recipe(
        home, ("a", good, []), ("b", bad, ["a"]), ("c", good, ["b"]), ("d", good, ["c"]), ("e", good, ["a"])
    )
    run = Submitted(slurm, home, *stages)
    expected = ["finished", "failed", "cancelled", "cancelled", "finished"]
    assert run.end() == expected
    assert '"prediction"' in run.log(0)
    assert "absent.jsonl" in run.log(1) and "start 2" not in run.log(1)
    (forgetful := home / "bin/squeue").parent.mkdir()
    forgetful.write_text("#!/bin/sh\n")
    forgetful.chmod(0o755)
    status = slurm.gapsum("status", run.folder, "--json", env={"PATH": f"{forgetful.parent}:{os.environ['PATH']}"})
    assert [stage["state"] for stage in json.loads(status.stdout)] == expected


def test_a_refused_stage_leaves_nothing_queued(slurm, home):
    stages = recipe(home, ("a", "baseline lead in.jsonl", []), ("b", "baseline lead in.jsonl", ["a"]))
    with open(home / "recipe.toml", "a") as file:
        file.write("resources = { memory = '900G' }\n")
    refusal = slurm.gapsum("submit", "slurm", "--sbatch=begin=now+1hour", *stages, cwd=home, expect=2).stderr
    assert re.fullmatch(r"gapsum: Slurm did not take b: .+ Nothing is queued.\n", refusal)
    assert not slurm.queued()


def test_a_job_that_its_partition_will_never_start_gets_a_warning(slurm, home):
    result = slurm.gapsum("submit", "slurm", "--time=61", "--", "baseline", "lead", "in.jsonl", cwd=home)
    assert "more than its partition allows" in result.stderr
    slurm.gapsum("cancel", result.stdout.rstrip("\n"))
    assert not slurm.queued()


def test_the_printed_script_runs_as_it_is(slurm, home):
    shutil.copy(home / "in.jsonl", home / (name := f"{ODD}\\.jsonl".replace("*", "")))
    asked = ["--dry-run", f"--sbatch=comment={name}", "--setup=echo set up", "--", "baseline", "lead", name]
    (home / "job.sh").write_text(slurm.gapsum("submit", "slurm", *asked, cwd=home).stdout)
    job = slurm.run("sbatch", "--parsable", "--output=job.log", home / "job.sh").stdout.strip()
    wait_until(lambda: not slurm.queued())
    assert (slurm.field(job, "State"), slurm.field(job, "Comment")) == ("COMPLETED", name)
    assert re.search('set up.*"prediction"', (slurm.folder / "job.log").read_text(), re.DOTALL)


@pytest.fixture
def endless(slurm, home):
    """Submits a command that is quick to start and saves nothing: it reads a pipe that nobody writes to."""
    os.mkfifo(home / "pipe")

    def submit(*asked):
        run = Submitted(slurm, home, "--setup=ln -sf pipe in.jsonl", *asked, "--", "baseline", "lead", "in.jsonl")
        run.until(run.tasks)
        return run

    return submit


def test_preemption_requeues_and_cancel_does_not(slurm, endless):
    run = endless("--partition=graceful", "--max-restarts=0")
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    run.until_logged("start 2")
    assert "preempted" in run.log()
    run.until(run.tasks)
    slurm.run("scontrol", "requeue", run.job)
    run.until_logged("start 3")
    run.until(run.tasks)
    slurm.gapsum("cancel", run.folder)
    assert run.end() == ["cancelled"] and slurm.field(run.job, "State") == "CANCELLED"
    assert not slurm.job_processes()


def test_a_wrapped_task_is_stopped_without_a_signal_to_its_wrapper(slurm, endless):
    run = endless("""--wrapper=sh -c '"$@"; code=$?; echo the wrapper saw $code; exit $code' sh""")
    slurm.gapsum("cancel", run.folder)
    assert run.end() == ["cancelled"]
    assert "the wrapper saw 75" in run.log()


@pytest.mark.skipif(not shutil.which("apptainer"), reason="Apptainer is not installed")
def test_two_nodes_train_in_apptainer_and_save_when_asked(slurm, home, small_shards, tmp_path):
    """The image is an empty system, mounted by FUSE. It borrows this machine's programs, less Slurm's scontrol."""
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp"):
        (tmp_path / "image" / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / "image" / name).symlink_to(f"usr/{name}")
    env = {"APPTAINER_CONFIGDIR": str(tmp_path / "config"), "APPTAINER_CACHEDIR": str(tmp_path / "cache")}
    slurm.run("apptainer", "build", tmp_path / "image.sif", tmp_path / "image", env=env)
    mounts = f"/usr,{sys.base_prefix},{sys.prefix},{Path(__file__).parents[3]},/dev/null:{shutil.which('scontrol')}"
    wrapper = f"--wrapper=apptainer exec --userns --pwd / --bind {mounts} {tmp_path}/image.sif"
    command = ["pretrain", small_shards, *flags(**TINY, zero_stage=0, steps=100000), "--out=run"]
    run = Submitted(slurm, home, "--nodes=2", wrapper, "--", *command, env=env)
    run.until_logged("Starting:")
    assert ["APPTAINER_CONTAINER" in task.environ() for task in run.tasks()] == [True, True]
    slurm.gapsum("cancel", run.folder)
    assert run.end() == ["cancelled"]
    assert "Stopped and saved at step" in run.log() and "Traceback" not in run.log()
    assert list(run.folder.glob("checkpoints/step-*/checkpoint.json")) and not slurm.job_processes()


def test_restarts_after_failures_are_counted_apart_and_both_have_an_end(slurm, endless):
    run = endless("--max-restarts=1", "--setup=[ ${SLURM_RESTART_COUNT:-0} != 1 ] || kill -USR1 $$")
    run.until(run.tasks)[0].send_signal(signal.SIGKILL)
    run.until_logged("start 3")
    run.until(run.tasks)[0].send_signal(signal.SIGKILL)
    assert run.end() == ["failed"]
    assert re.search("Restart 1 of 1.*a signal.*queued to continue.*no restart left", run.log(), re.DOTALL)


def test_the_doctor_examines_two_nodes_and_its_answer_is_not_retried(slurm, home):
    before = set(os.listdir(home))
    run = Submitted(slurm, home, "--nodes=2", "--", "doctor", "--steps=1", "--out=doctor.json")
    states, report = run.end(), json.loads((home / "doctor.json").read_text())
    # Whether two ranks have a CPU each, and keep pace, depends on this machine and its load.
    assert {problem["check"] for problem in report["problems"]} <= {"cpus", "speed"}
    assert states == ["finished" if report["ready"] else "failed"]
    assert report["bus_bytes_per_second"] > 0 and [bool(rank["speed"]) for rank in report["ranks"]] == [True, True]
    assert set(os.listdir(home)) - before == {"gapsum-jobs", "doctor.json"}
    assert run.log().count("GB/s of bus bandwidth") == 1

    run = Submitted(slurm, home, "--nodes=2", "--", "doctor", "--steps=1", "--folder=/proc")
    assert run.end() == ["failed"]
    assert run.log().count("Not ready.") == 1 and "Problem of ranks 0-1" in run.log()
