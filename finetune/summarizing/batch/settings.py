"""The settings of `gapsum summarize`."""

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
        "documents, or a known data set for its test split; - is standard input",
        positional=True,
        may_change=True,
        convert=rows_to_temporary_file,
    )
    more_files: tuple[str, ...] = setting("further inputs, read in turn", (), positional=True, may_change=True)
    out: str | None = setting(
        "write the rows to this file, and continue it after any stop (default: standard output)",
        None,
        metavar="FILE.jsonl",
        may_change=True,
    )
    id_field: str | None = setting("the column of the rows' ids", None, metavar="NAME", topic="Columns")
    keep: tuple[str, ...] = setting("columns to carry along into the rows", (), metavar="NAME,...")
    workers: int | None = setting(
        "with --out: copies of the model, or requests at once (default: one for each GPU; 8 requests)",
        None,
        minimum=1,
        may_change=True,
        topic="Resources",
    )

    @property
    def _inputs(self) -> tuple[str, ...]:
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
        if ":" in (self.device or "") and (self.ray_address or (self.workers or 1) > 1):
            raise GapsumError(f"--device {self.device} is one GPU. For several workers, set CUDA_VISIBLE_DEVICES.")
