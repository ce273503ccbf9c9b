"""Defines the flags of `gapsum submit slurm`."""

import shlex
from dataclasses import dataclass

from cluster.jobs.executor import SubmitSettings
from cluster.slurm.options import Option, parse_option
from gapsum.commands.settings import setting
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class SlurmSettings(SubmitSettings):
    """Holds the settings of `gapsum submit slurm`."""

    partition: str | None = setting("the partition (default: the site's)", None, metavar="NAME")
    cpu_partition: str | None = setting("the partition for stages without GPUs", None, metavar="NAME")
    account: str | None = setting("the account to charge", None, metavar="NAME")
    gpu_type: str | None = setting("the kind of GPU, as the site names it", None, metavar="NAME")
    setup: tuple[str, ...] = setting(
        "a line of bash to run first, such as 'module load cuda'; may be repeated", (), repeated=True, metavar="LINE"
    )
    sbatch: tuple[str, ...] = setting(
        "one more sbatch option, such as qos=high or exclusive; may be repeated", (), repeated=True, metavar="OPTION"
    )
    srun: tuple[str, ...] = setting(
        "one more srun option, such as container-image=gapsum.sqsh; may be repeated",
        (),
        repeated=True,
        metavar="OPTION",
    )
    wrapper: str | None = setting(
        "a command that starts each task, such as 'apptainer exec --nv gapsum.sif'", None, metavar="WORDS"
    )
    python: str | None = setting(
        "the Python that runs the tasks, as in a container (default: the path of this one)", None, metavar="PATH"
    )

    def _check_together(self) -> None:
        super()._check_together()
        for name in (self.partition, self.cpu_partition, self.account, self.gpu_type):
            if name is not None and not (name and name.isprintable()):
                raise GapsumError(f"{name!r} cannot be the name of a partition, an account or a kind of GPU.")
        self._sbatch_options()  # Parsing them raises for an option that cannot work.
        self._srun_options()
        try:
            words = shlex.split(self.wrapper or "")
        except ValueError as error:
            raise GapsumError(f"--wrapper cannot be divided into words ({error}): {self.wrapper}") from error
        if words and words[0].startswith("-"):
            raise GapsumError(f"--wrapper must begin with a program, not {words[0]}. For srun's options, use --srun.")

    def _sbatch_options(self) -> list[Option]:
        return [parse_option(text, "--sbatch") for text in self.sbatch]

    def _srun_options(self) -> list[Option]:
        return [parse_option(text, "--srun") for text in self.srun]
