"""The flags of `gapsum submit slurm`."""

import re
from dataclasses import dataclass

from cluster.jobs.executor import SubmitSettings
from gapsum.commands.settings import setting
from gapsum.runtime.errors import GapsumError

# An option's name with its dashes, and its value if it has one.
Option = tuple[str, str | None]

_OPTION = re.compile(r"(?:(-[A-Za-z])[= ]?|(?:--)?([a-z][\w-]+)(?:[= ]|$))(.*)")
_LONG_NAMES = {"-N": "nodes", "-n": "ntasks", "-c": "cpus-per-task", "-t": "time", "-o": "output", "-e": "error"}
_LONG_NAMES |= {"-a": "array", "-d": "dependency", "-W": "wait", "-J": "job-name", "-p": "partition", "-A": "account"}
_REMEDIES = {
    "--nodes": "Use --nodes.",
    "--cpus-per-task": "Use --cpus.",
    "--time": "Use --time.",
    "--wait": "Use --wait.",
    "--test-only": "Use --dry-run.",
    "--wrap": "The command goes after --.",
    "--array": "Sweeps become arrays by themselves; see --at-once.",
    **dict.fromkeys(("--ntasks", "--ntasks-per-node"), "There is a task for each of --gpus, or of --processes."),
    **dict.fromkeys(("--output", "--error", "--open-mode"), "The log is kept for `gapsum logs`."),
}


@dataclass(frozen=True, kw_only=True)
class SlurmSettings(SubmitSettings):
    partition: str | None = setting("the partition (default: the site's)", None, metavar="NAME")
    cpu_partition: str | None = setting("another partition for stages without GPUs", None, metavar="NAME")
    account: str | None = setting("the account to charge", None, metavar="NAME")
    gpu_type: str | None = setting("the kind of GPU, as the site names it", None, metavar="NAME")
    setup: tuple[str, ...] = setting(
        "a line of bash to run first, such as 'module load cuda'; may be repeated", (), repeated=True, metavar="LINE"
    )
    sbatch: tuple[str, ...] = setting(
        "one more sbatch option, such as qos=high or exclusive; may be repeated", (), repeated=True, metavar="OPTION"
    )

    def _check_together(self) -> None:
        super()._check_together()
        for name in (self.partition, self.cpu_partition, self.account, self.gpu_type):
            if name is not None and not (name and name.isprintable()):
                raise GapsumError(f"{name!r} cannot be the name of a partition, an account or a kind of GPU.")
        self._extra_options()

    def _extra_options(self) -> list[Option]:
        return [_option(text) for text in self.sbatch]


def _option(text: str) -> Option:
    if not text.isprintable() or not (match := _OPTION.fullmatch(text.strip())):
        raise GapsumError(f"--sbatch takes one option, such as qos=high or exclusive, not {text!r}.")
    short, long, value = match[1], match[2] or _LONG_NAMES.get(match[1]), match[3].strip()
    name = f"--{long}" if long else short
    if name in _REMEDIES:
        raise GapsumError(f"--sbatch cannot set {name}. {_REMEDIES[name]}")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # As it would stand in an #SBATCH line.
        value = value[1:-1]
    return name, value or None
