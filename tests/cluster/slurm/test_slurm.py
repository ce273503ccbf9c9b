"""`gapsum submit slurm` with stand-ins for Slurm's tools. test_slurm_real.py has the real ones."""

import json
import os
import re
import subprocess
import sys

import pytest

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, resolve_resources
from cluster.slurm import job as slurm_job
from cluster.slurm.executor import SlurmExecutor
from cluster.slurm.record import SlurmRecord, record_exit_code
from cluster.slurm.settings import SlurmSettings
from gapsum.cli import main
from gapsum.runtime.errors import GapsumError, JobFailedError

TRAIN = ("pretrain", "shards", "--out=run")
PLAIN = ("baseline", "lead", "in.jsonl")


class Tools:
    """Each stand-in is a line of bash, and its calls are written down."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.set(sbatch='grep -c ^sbatch "$calls"', squeue="", scancel="", scontrol="")

    def set(self, **bodies):
        for name, body in bodies.items():
            (self.folder / name).write_text(
                f'#!/bin/bash\ncalls={self.folder}/calls\necho "{name} $*" >>"$calls"\n{body}\n'
            )
            (self.folder / name).chmod(0o755)

    def calls(self, start):
        path = self.folder / "calls"
        return [line for line in (path.read_text() if path.exists() else "").splitlines() if line.startswith(start)]


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "in.jsonl").write_text('{"document": "One. Two.", "summary": "One."}\n')
    return Tools(tmp_path / "bin")


def slurm(**settings):
    return SlurmExecutor(SlurmSettings(command=PLAIN, **settings))


def stage(name, arguments=PLAIN, after=(), family=None, despite_failures=False, **resources):
    return resolve_resources(
        Stage(name, arguments, after, Resources(**resources), despite_failures, family), Resources()
    )


def directives(script):
    return set(re.findall(r"^#SBATCH (.*)", script, re.MULTILINE))


def test_training_gets_a_task_for_each_gpu_and_the_sites_options():
    executor = slurm(partition="gpu", cpu_partition="cpu", account="lab", gpu_type="a100", sbatch=("qos=high", "-C ib"))
    script = executor.describe([stage("a", TRAIN, nodes=4, gpus=8, cpus=60, memory="1.5G", time="2-0")], "/w")
    assert directives(script) >= {
        *("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:a100:8", "--cpus-per-task=7", "--mem=1536M", "--time=2-0"),
        *("--partition=gpu", "--account=lab", "--qos=high", "-Cib", "--signal=B:USR1@300", "--requeue"),
    }
    assert re.search(r"srun --kill-on-bad-exit.* --cpus-per-task=7", script)
    assert "gapsum pretrain shards --out=run" in script and sys.executable in script
    other = directives(executor.describe([stage("a", time="4")], "/w"))
    assert {"--partition=cpu", "--signal=B:USR1@60"} <= other and not any("gres" in line for line in other)


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("-N2", "Use --nodes"), ("--output=x", "gapsum logs"), ("a\nb", "one option"), ("time 5", "Use --time")],
)
def test_an_option_that_would_break_the_job_is_refused(option, complaint):
    with pytest.raises(GapsumError, match=complaint):
        slurm(sbatch=(option,))


def asked_for(executor, *stages):
    """The CPUs, memory and GPUs in the script."""
    lines = directives(executor.describe(stages, "/w"))
    return " ".join(sorted(line[2:] for line in lines if re.match("--(cpus|mem|gres|gpus|ntasks)", line)))


@pytest.mark.parametrize(
    ("given", "gpus", "expected"),
    [
        ("mem-per-cpu=2G", 4, "cpus-per-task=2 gres=gpu:4 mem-per-cpu=2G ntasks-per-node=4"),
        ("mem=0 mem-per-gpu=9G cpus-per-gpu=3", 4, "cpus-per-gpu=3 gres=gpu:4 mem-per-gpu=9G ntasks-per-node=4"),
        ("mem-per-gpu=9G cpus-per-gpu=3", 0, "cpus-per-task=8 mem=1024M ntasks-per-node=1"),
        ("gpus-per-node=a100:4", 4, "cpus-per-task=2 gpus-per-node=a100:4 mem=1024M ntasks-per-node=4"),
        ("gpus-per-node=4", 0, "cpus-per-task=2 gpus-per-node=4 mem=1024M ntasks-per-node=4"),
        ("gpus-per-node=8 gres=gpu:2", 4, "cpus-per-task=4 gres=gpu:2 mem=1024M ntasks-per-node=2"),
        ("gres=disk:9 -G8", 4, "cpus-per-task=2 gpus=8 gres=disk:9 mem=1024M ntasks-per-node=4"),
        ("gres=disk:9 gres=gpumem:5", 4, "cpus-per-task=2 gres=gpu:4,disk:9,gpumem:5 mem=1024M ntasks-per-node=4"),
    ],
)
def test_a_users_option_replaces_those_that_conflict_with_it(given, gpus, expected):
    executor, train = slurm(sbatch=given.split()), stage("a", TRAIN, nodes=2, gpus=gpus, cpus=8, memory="1G")
    assert asked_for(executor, train) == expected
    assert ("--cpus-per-task" in executor.describe([train], "/w")) == ("cpus-per-task" in expected)


def test_too_few_gpus_from_a_users_option_are_refused():
    with pytest.raises(GapsumError, match="more than the 2 GPU"):
        asked_for(slurm(sbatch=("gpus-per-node=2",)), stage("a", (*TRAIN, "--processes=4"), gpus=4))


def test_cpus_and_memory_follow_the_ranks_and_the_model(monkeypatch):
    def gigabytes(*flags, **resources):
        text = asked_for(slurm(), stage("a", (*TRAIN, *flags), **resources))
        assert "cpus-per-task=4" in text
        return int(re.search(r"mem=(\d+)M", text)[1]) // 1024

    assert gigabytes("--preset=large", gpus=8) == 128  # Twice the doctor's 8.5 GB a rank.
    assert gigabytes("--preset=tiny", gpus=1) < gigabytes("--preset=large", gpus=1) == 16
    assert gigabytes("--preset=large", "--offload", gpus=1) > 32
    assert asked_for(slurm(), stage("a", TRAIN)) == "ntasks-per-node=1"
    assert asked_for(slurm(sbatch=("exclusive",)), stage("a", TRAIN, gpus=1)) == "gres=gpu:1 ntasks-per-node=1"
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "9G")
    assert "mem" not in asked_for(slurm(), stage("a", TRAIN, gpus=1))


def test_every_gpu_stage_of_a_recipe_asks_for_its_own_models_memory(tmp_path):
    tune = ("finetune", "in.jsonl", f"--init={tmp_path}/run", "--out=tuned")
    stages = [stage("a", (*TRAIN, "--preset=tiny"), gpus=1), stage("b", tune, ("a",), gpus=1)]
    first, second = re.findall(r"--mem=(\d+)M", slurm().describe(stages, "/w"))
    assert first == second == "8192"


@pytest.mark.parametrize(
    ("shown", "refused", "expected"),
    [
        ("DefMemPerCPU = 1000", "nothing", "--cpus-per-task=4 --mem=16384M"),
        ("DefMemPerCPU = 1000", "task=4|16384M", "--cpus-per-task=2 --mem=8192M"),
        ("DefMemPerCPU = 1000", "test-only", ""),
        ("DefMemPerCPU = 8000", "nothing", "--cpus-per-task=4"),
        ("DefMemPerNode = UNLIMITED", "nothing", "--cpus-per-task=4"),
        ("PartitionName=p Default=YES JobDefaults=DefCpuPerGPU=16,DefMemPerGPU=90000", "nothing", ""),
        ("PartitionName=p Default=YES OverSubscribe=EXCLUSIVE", "nothing", ""),
    ],
)
def test_what_is_derived_fits_the_site_and_is_not_below_its_default(tools, tmp_path, capsys, shown, refused, expected):
    tools.set(scontrol=f"echo {shown}", sbatch=f'! grep -qE "{refused}" <<<"$*" && echo 7')
    slurm().submit([stage("a", ("doctor",), gpus=1)], str(tmp_path / "w"))
    assert " ".join(re.findall(r"--(?:cpus-per-task|mem)=\S+", tools.calls("sbatch --parsable")[0])) == expected
    assert ("Give --cpus and --memory" in capsys.readouterr().err) == (refused == "test-only")


@pytest.mark.parametrize(("reason", "is_warned"), [("QOSMaxCpuPerJobLimit", True), ("QOSMaxCpuPerUserLimit", False)])
def test_a_job_beyond_a_limit_of_its_account_gets_a_warning(tools, tmp_path, capsys, reason, is_warned):
    tools.set(squeue=f"echo '1|PENDING|{reason}|{tmp_path}/w/slurm-1/1-a.sbatch'")
    slurm().submit([stage("a")], str(tmp_path / "w"))
    assert ("more than its account or QOS allows" in capsys.readouterr().err) == is_warned


def test_jobs_are_named_after_their_run():
    script = slurm().describe([stage("pretrain"), *(stage(n, family="few/cells") for n in "ab")], "/runs/my été/.jobs")
    assert re.findall("--job-name=(.*)", script) == ["my-été-pretrain", "my-été-few-cells"]


def run_in_container(tools, tmp_path, profile):
    """The script of a job with this profile, as Slurm would run it."""
    (tmp_path / "site.toml").write_text(f"[slurm]\n{profile}")
    tools.set(
        scontrol="echo JobState=RUNNING",
        # Like pyxis, it starts in the image's own folder.
        srun='while [[ $1 == -* ]]; do shift; done; cd /; SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 exec "$@"',
        apptainer='printf "%s\\n" "${@:1:4}"; shift 4; exec "$@"',
        inner=f'exec {sys.executable} "$@"',
    )
    assert main(["submit", "slurm", "--profile=site.toml", "--", *PLAIN]) == 0
    (script,) = tmp_path.glob("gapsum-jobs/*/.jobs/*/*.sbatch")
    return subprocess.run(["bash", script], env=os.environ | {"SLURM_JOB_ID": "1"}, capture_output=True, text=True)


def test_a_profile_puts_the_tasks_into_a_container(tools, tmp_path):
    profile = """
    wrapper = "apptainer exec --nv '$HOME/my image.sif' --"
    srun = ["container-image=host#a b", "--kill-on-bad-exit=0"]
    python = "inner"
    """
    job = run_in_container(tools, tmp_path, profile)
    assert job.returncode == 0, job.stderr
    assert job.stdout.startswith("exec\n--nv\n$HOME/my image.sif\n--\n") and '"prediction"' in job.stdout
    assert tools.calls("srun --kill-on-bad-exit=0 --export=ALL --container-image=host#a b apptainer exec")
    assert tools.calls("inner -P -m cluster.slurm.task")


@pytest.mark.parametrize(
    ("wrapper", "remedy"), [("env -u SLURM_PROCID", "--cleanenv"), ("env GAPSUM_WORKING_FOLDER=/unmounted", "--bind")]
)
def test_a_container_that_cuts_the_task_off_fails_once_and_says_why(tools, tmp_path, wrapper, remedy):
    job = run_in_container(tools, tmp_path, f"wrapper = '{wrapper}'")
    assert job.returncode == 2 and remedy in job.stderr and "Traceback" not in job.stderr
    assert not tools.calls("scontrol requeue")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [({"wrapper": "a 'b"}, "divided"), ({"wrapper": "--nv"}, "use --srun"), ({"srun": ("-n4",)}, "--srun cannot")],
)
def test_a_wrapper_or_srun_option_that_cannot_work_is_refused(given, complaint):
    with pytest.raises(GapsumError, match=complaint):
        slurm(**given)


def test_arguments_arrive_intact_and_the_exit_code_comes_back(tools, tmp_path, monkeypatch):
    odd = ["a b", "it's", '"x"', "$HOME", "`id`", "5%j", "back\\slash", "two\nlines", "*", "é;)"]
    tools.set(python='printf "%s\\0" "$@" >seen; exit 2')
    monkeypatch.setattr(sys, "executable", str(tools.folder / "python"))
    cells = [stage(str(n), ("shard", *odd[n:], "--tokenizer=t", "--out=o"), family="f") for n in range(2)]
    script = slurm().describe(cells, str(tmp_path / "it's $HOME"))
    env = os.environ | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    assert subprocess.run(["bash", "-c", script], cwd="/", env=env).returncode == 2
    seen = (tmp_path / "seen").read_text().split("\0")[:-1]
    assert seen[seen.index("--") + 1 :] == ["gapsum", *cells[1].arguments]
    assert f"--notes={tmp_path}/it's $HOME/slurm-1/7_1/0" in seen


def test_a_family_is_cut_to_the_largest_array_and_stays_within_its_cap(tools, tmp_path):
    tools.set(scontrol="echo 'MaxArraySize            = 100'")
    cells = [stage(f"c{n}", after=("first",), family="cells") for n in range(250)]
    gather = stage("gather", after=tuple(cell.name for cell in cells), despite_failures=True)
    stages = [stage("first"), *cells, gather, stage("last", after=("c3", "gather"))]
    handles = slurm(at_once=5).submit(stages, str(tmp_path / "w"))
    found = [re.findall(r"--(?:array|dependency)=(\S+)", call) for call in tools.calls("sbatch")]
    assert found == [
        [],
        ["0-99%5", "afterok:1"],
        ["0-99%5", "afterok:1,afterany:2"],
        ["0-49%5", "afterok:1,afterany:3"],
        ["afterany:2:3:4"],
        ["afterok:2_3:5"],
    ]
    assert all("--kill-on-invalid-dep=yes" in call for call in tools.calls("sbatch")[1:])
    assert (handles["c249"]["job"], handles["last"]["job"]) == ("4_49", "6")
    before = len(tools.calls("s"))
    SlurmExecutor.states(list(handles.values()))
    assert len(tools.calls("s")) == before + 1


def test_a_refusal_takes_back_what_was_queued(tools, tmp_path):
    tools.set(sbatch='[ $(grep -c ^sbatch "$calls") = 1 ] && echo 41 || { echo "sbatch: error: No." >&2; exit 1; }')
    with pytest.raises(GapsumError, match=r"^Slurm did not take b: No. Nothing is queued.$"):
        slurm().submit([stage("a"), stage("b")], str(tmp_path / "w"))
    assert tools.calls("scancel") == ["scancel --quiet 41"]


def test_without_sbatch_there_is_one_message_and_still_a_dry_run(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "/nowhere")
    assert main(["submit", "slurm", "--", *PLAIN]) == 2
    assert re.fullmatch(r"gapsum: sbatch is not on the PATH.*\n", capsys.readouterr().err)
    assert main(["submit", "slurm", "--dry-run", "--", *PLAIN]) == 0
    assert capsys.readouterr().out.startswith("#!/bin/bash\n")


def test_submitting_loads_neither_torch_nor_ray():
    code = (
        "import sys, cluster.slurm.executor, cluster.slurm.job; print(*{'torch', 'ray'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code]) == b""


def test_states_with_and_without_slurms_help(tools, tmp_path, capsys):
    script = str(tmp_path / "job.sbatch")
    # The job's record, Slurm's state, and what follows.
    cases = [
        ("finished", None, "finished"),
        ("failed", None, "failed"),
        ("running", None, "failed"),
        ("waiting", None, "cancelled"),
        (None, None, "cancelled"),
        ("running", "NODE_FAIL", "failed"),
        ("waiting", "COMPLETING", "running"),
        ("failed", "PENDING", "waiting"),
        (None, "A_NEW_STATE", "waiting"),
    ]
    handles = [{"job": str(n), "cluster": "", "user": 0, "script": script} for n in range(len(cases))]
    for number, (recorded, _, _) in enumerate(cases):
        if recorded:
            SlurmRecord(state=recorded).save(tmp_path / str(number))
    rows = [f"{n}|{state}|None|{script}" for n, (_, state, _) in enumerate(cases) if state]
    tools.set(squeue="\n".join(f"echo '{row}'" for row in [*rows, "1|RUNNING|None|/another/job/with/this/id"]))
    assert SlurmExecutor.states(handles) == [expected for _, _, expected in cases]
    SlurmExecutor.cancel(handles)
    assert tools.calls("scancel") == ["scancel --quiet 8 7 6"]

    tools.set(squeue="echo 'Unable to contact slurm controller' >&2; exit 1")
    assert SlurmExecutor.states(handles[:5]) == ["finished", "failed", "running", "waiting", "waiting"]
    assert "Unable to contact" in capsys.readouterr().err
    with pytest.raises(JobFailedError, match="could not cancel"):
        SlurmExecutor.cancel(handles)


@pytest.fixture
def start(tools, tmp_path, monkeypatch):
    """One start of a job whose two tasks end with these codes. Says whether it was requeued."""
    for name, value in {"JOB_ID": 9, "JOB_NUM_NODES": 2, "RESTART_COUNT": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(slurm_job, "_POLL_SECONDS", 0.002)

    def run(*codes, shown="JobState=RUNNING", work=""):
        notes = tmp_path / "9" / str(len(tools.calls("srun")))
        notes.mkdir(parents=True)
        for task, code in enumerate(codes):
            record_exit_code(notes, task, code)
        tools.set(scontrol=f"echo {shown}", srun=f'{work}\n[ "$MASTER_ADDR" = 127.0.0.1 ] && exit {143 * any(codes)}')
        before = tools.calls("scontrol requeue")
        slurm_job.JobSupervisor(notes, 1, Stage("", TRAIN)).run(["srun"])
        return tools.calls("scontrol requeue") != before

    return run


@pytest.mark.parametrize(
    ("codes", "shown", "requeued", "state"),
    [
        ((0, 0), "JobState=RUNNING", False, "finished"),
        ((75, 2), "JobState=RUNNING", False, "failed"),
        ((75, 75), "JobState=COMPLETING Reason=None", False, "cancelled"),
        ((75, 75), "JobState=COMPLETING Reason=TimeLimit", True, "waiting"),
        ((75,), "JobState=RUNNING PreemptTime=2030-01-01T00:00:00", True, "waiting"),
        ((75, 75), "JobState=COMPLETING Restarts=1", False, "waiting"),
        ((75, 75), "JobState=REQUEUE_HOLD", False, "waiting"),
    ],
)
def test_what_is_requeued(start, tmp_path, codes, shown, requeued, state):
    assert start(*codes, shown=shown) == requeued
    record = SlurmRecord.read(tmp_path / "9")
    assert (record.state, record.failures) == (state, 0)


@pytest.mark.parametrize("state", ["SIGNALING", "SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING", "A_NEW_STATE"])
def test_a_job_that_slurm_is_not_ending_is_not_taken_for_cancelled(start, tools, state):
    assert start(75, 75, shown=f"JobState={state}")
    assert not tools.calls("scancel")


def test_a_task_of_an_array_names_only_itself(start, tools, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "9")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    start(75, 75)
    start(75, 75, shown="JobState=COMPLETING")
    assert set(tools.calls("sc")) == {"scontrol show job 9_2", "scontrol requeue 9_2", "scancel --quiet 9_2"}


def test_cancel_gives_time_to_save_to_every_job_that_can_use_it(tools, tmp_path):
    script, states = str(tmp_path / "job.sbatch"), ["RUNNING", "SIGNALING", "RESIZING", "SUSPENDED", "STOPPED"]
    for number in range(len(states)):
        SlurmRecord(state="running").save(tmp_path / f"7_{number}")
    tools.set(squeue="\n".join(f"echo '7_{n}|{state}|None|{script}'" for n, state in enumerate(states)))
    SlurmExecutor.cancel([{"job": f"7_{n}", "cluster": "", "user": 0, "script": script} for n in range(len(states))])
    assert tools.calls("scancel") == ["scancel --quiet 7_4 7_3", "scancel --quiet --batch --signal=USR1 7_0 7_1 7_2"]


def test_failures_and_time_limits_are_counted_apart(start):
    def saving(step):
        return f"mkdir -p run/checkpoints/step-{step}; touch run/checkpoints/step-{step}/checkpoint.json"

    assert start(75)  # The other rank was killed.
    assert all(start(75, 75, work=saving(step)) for step in range(4))
    assert not start(1, 1)


def test_a_job_that_saves_nothing_within_its_limit_ends(start, capsys):
    assert [start(75, 75) for _ in range(3)] == [True, True, False]
    assert "more --time" in capsys.readouterr().err


def test_a_diverged_run_is_not_tried_again(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(
        json.dumps({"format": "gapsum-run", "format_version": 1, "diverged": True})
    )
    assert not start(1, 1)
