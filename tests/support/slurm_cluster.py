"""A real Slurm of three nodes on this machine, in a network namespace that has nothing but loopback."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from commands import GAPSUM

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
ReturnToService=2
MaxArraySize=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=4 RealMemory=8000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=4 RealMemory=8000
# Its GPUs are made up. Slurm hands them out all the same.
NodeName=gpus NodeHostname={host} NodeAddr=127.0.0.1 Port=6823 CPUs=6 RealMemory=40000 Gres=gpu:2
PartitionName=stingy Nodes=gpus
PartitionName=capped Nodes=gpus MaxMemPerNode=10000
PartitionName=generous Nodes=gpus DefMemPerGPU=19000 DefCpuPerGPU=3
PartitionName=rationed Nodes=gpus MaxMemPerCPU=2500
PartitionName=main Nodes=one,two Default=YES PriorityTier=1 MaxTime=60
PartitionName=graceful Nodes=one,two PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=one,two PriorityTier=2 PreemptMode=OFF
"""
# Slurm's look-ups need an IPv4 address besides 127.0.0.1.
_ISOLATE = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount --bind "$0/hosts" /etc/hosts
mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
echo ready
exec cat
"""


def why_not():
    """The reason that it cannot be started here, if there is one."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"{', '.join(missing)} not installed (Debian: slurmctld slurmd slurm-client munge iproute2)"
    if os.getuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "a private Slurm needs root, and the right to make namespaces"
    return None


def wait_until(holds, seconds=180, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return value


class SlurmCluster:
    def __init__(self, folder, keeper):
        self.folder = folder
        self._enter = ["nsenter", f"--target={keeper}", "--net", "--mount"]
        self._daemons = {}
        self._env = {"PATH": _PATH, "SLURM_CONF": f"{folder}/slurm.conf", "HF_HUB_OFFLINE": "1"}
        self._env |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "XDG_CONFIG_HOME": str(folder)}

    def run(self, *command, cwd=None, env=None, expect=0):
        result = subprocess.run(
            [*self._enter, f"--wd={cwd or self.folder}", *map(str, command)],
            env=os.environ | self._env | (env or {}),
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert expect in (None, result.returncode) and "Traceback" not in result.stderr, result.stderr
        return result

    def gapsum(self, *arguments, **options):
        return self.run(*GAPSUM, *arguments, **options)

    def queued(self):
        """The states of the jobs that have not ended, by id."""
        return dict(line.split() for line in self.run("squeue", "-h", "--array", "-o", "%i %T").stdout.splitlines())

    def field(self, job, name):
        return self.run("squeue", "-h", "--states=all", "-j", job, "-O", f"{name}:200").stdout.strip()

    def job_processes(self):
        """Everything in the namespace that a job has started."""
        namespace, found = os.readlink(f"/proc/{self._daemons['munged'].pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == namespace and "SLURM_JOB_ID" in process.environ():
                    found.append(process)
        return found

    def clear(self):
        self.run("scancel", "--quiet", "--user=root")
        wait_until(lambda: not self.queued())

    def start(self, name, *command):
        with open(self.folder / f"{name}.out", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._enter, *command], env=os.environ | self._env, stdout=log, stderr=log
            )

    def stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        try:
            daemon.wait(10)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()

    def start_all(self):
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self.start("munged", "munged", "--foreground", *(f"--{k}={self.folder}/{v}" for k, v in files.items()))
        wait_until((self.folder / "munge.socket").exists, 30, (self.folder / "munged.out").read_text)
        self.start("slurmctld", "slurmctld", "-D")
        for node in ("one", "two", "gpus"):
            self.start(node, "slurmd", "-D", "-N", node)
        wait_until(
            lambda: self.run("sinfo", "-h", "-o", "%t %D", expect=None).stdout.strip() == "idle 3",
            60,
            lambda: "".join(path.read_text() for path in self.folder.glob("*.out")),
        )

    def stop_all(self):
        try:
            if "slurmctld" in self._daemons:
                for process in self.job_processes():
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                self.clear()
        finally:
            for name in reversed(list(self._daemons)):
                self.stop(name)


@contextlib.contextmanager
def slurm_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder, host = Path(name), socket.gethostname()
        folder.chmod(0o755)  # munged insists.
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, host=host.partition(".")[0]))
        (folder / "gres.conf").write_text(
            "".join(f"NodeName=gpus Name=gpu File=/dev/{device}\n" for device in ("zero", "full"))
        )
        (folder / "hosts").write_text(f"127.0.0.1 localhost {host}\n::ffff:127.0.0.1 localhost\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        # It holds the namespaces until its input is closed.
        with subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _ISOLATE, folder],
            env=os.environ | {"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as keeper:
            assert keeper.stdout.readline() == b"ready\n"
            cluster = SlurmCluster(folder, keeper.pid)
            try:
                cluster.start_all()
                yield cluster
            finally:
                cluster.stop_all()
