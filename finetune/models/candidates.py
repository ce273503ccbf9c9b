"""The flags that ask for several summaries of each document. Needs no torch."""

from dataclasses import dataclass

from gapsum.commands.settings import Settings, flag_of, setting
from gapsum.model.search.variety import Variety
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class CandidateSettings(Settings):
    candidates: int | None = setting(
        "write so many summaries of each document, by diverse beam search",
        None,
        minimum=1,
        maximum=256,
        topic="Candidates",
    )
    group_beams: int | None = setting(
        "the beams that search for each candidate (default: 1)", None, minimum=1, maximum=64
    )
    diversity: float | None = setting(
        "what a token's log probability loses for each earlier beam that took it (default: 1)", None, minimum=0
    )
    temperature: float | None = setting("draw the candidates as samples instead, at this temperature", None, above=0)

    def _check_together(self) -> None:
        super()._check_together()
        for name in ("group_beams", "diversity", "temperature"):
            if getattr(self, name) is not None and self.candidates is None:
                raise GapsumError(f"{flag_of(name)} decides how candidates are found. Give --candidates N.")
            if getattr(self, name) is not None and name != "temperature" and self.temperature is not None:
                raise GapsumError(f"{flag_of(name)} is for beams, and --temperature for samples. Give one of them.")

    def _variety(self, seed: int) -> Variety | None:
        if self.candidates is None:
            return None
        diversity = 1.0 if self.diversity is None else self.diversity
        return Variety(self.candidates, self.temperature, self.group_beams or 1, diversity, seed)
