"""Declares the flags of `gapsum summarize`."""

from dataclasses import dataclass

from cluster.ray_data.settings import RayWorkerSettings
from finetune.data.in_memory import rows_to_temporary_file
from finetune.summarizing.summarizer import SummarizerSettings
from gapsum.commands.settings import flag_of, setting
from gapsum.records import STDIN
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class SummarizeSettings(RayWorkerSettings, SummarizerSettings):
    """The settings of `gapsum summarize`."""

    file: str = setting(
        "a file or folder of documents, or a known data set, whose test split is read; - is standard input",
        positional=True,
        may_change=True,
        convert=rows_to_temporary_file,
    )
    more_files: tuple[str, ...] = setting("further inputs, read in turn", (), positional=True, may_change=True)
    out: str | None = setting(
        "write the rows to this file, which the same command continues after any stop (default: standard output)",
        None,
        metavar="FILE.jsonl",
        may_change=True,
    )
    id_field: str | None = setting("the column that has the rows' ids", None, metavar="NAME", topic="Columns")
    keep: tuple[str, ...] = setting("columns to copy from the input into the output rows", (), metavar="NAME,...")
    workers: int | None = setting(
        "with --out: the number of copies of the model, or of concurrent requests to a server "
        "(default: one copy for each GPU, or 8 requests)",
        None,
        minimum=1,
        may_change=True,
        topic="Resources",
    )

    @property
    def _inputs(self) -> tuple[str, ...]:
        """Return all inputs, in the order in which they are read."""
        return self.file, *self.more_files

    def _check_together(self) -> None:
        super()._check_together()
        if self._inputs.count(STDIN) > 1:
            raise GapsumError("Standard input can be read only once. Give - once.")
        if self.out is not None and not self.out.lower().endswith(".jsonl"):
            raise GapsumError(f"--out is a file of JSON Lines, so it must end in .jsonl, which '{self.out}' does not.")
        for name in ("workers", "ray_address", "stall_minutes"):
            if self.out is None and getattr(self, name) is not None:
                raise GapsumError(f"{flag_of(name)} is for a job that writes a file. Give --out FILE.jsonl.")
        names_one_gpu = self.device is not None and ":" in self.device
        has_several_workers = bool(self.ray_address) or (self.workers is not None and self.workers > 1)
        if names_one_gpu and has_several_workers:
            raise GapsumError(f"--device {self.device} is one GPU. For several workers, set CUDA_VISIBLE_DEVICES.")
