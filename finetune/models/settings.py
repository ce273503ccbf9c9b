"""Declares the flags that change a model's decoding, and those that ask for several candidates. Needs no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.settings import Settings, flag_of, setting
from gapsum.model.prompt import prompt_setting
from gapsum.model.search.decoding import OPTIONS, CandidateSearch, option_applies
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import language_setting

# The window of a model that reads in chunks, unless --input-tokens is given.
CHUNKED_INPUT_TOKENS = 16_384
_MIN_CHUNK_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    """The flags of `DecodingSettings` that apply to a model which writes its summaries."""

    input_tokens: int | None = setting(
        "the model's window: how many tokens of a document it reads, with any prefix or prompt",
        None,
        minimum=4,
        topic="Decoding",
    )
    chunk_tokens: int | None = setting(
        "encode the input in overlapping chunks of this size, and raise the default of --input-tokens to "
        f"{CHUNKED_INPUT_TOKENS}; 0 turns chunks off",
        None,
        minimum=0,
    )
    target_tokens: int | None = setting("the most tokens in a summary, its end token included", None, minimum=1)
    min_tokens: int | None = setting("the fewest tokens before a summary may end", None, minimum=0)
    beams: int | None = setting(
        "the number of beams in beam search; 1 is greedy decoding", None, minimum=1, maximum=256
    )
    alpha: float | None = setting(
        "the length penalty's exponent; a higher one favours longer summaries", None, minimum=-10, maximum=10
    )
    length_penalty: Literal["paper", "transformers"] | None = setting(
        "what a beam's score is divided by: ((5 + length) / 6)^alpha for paper, length^alpha for transformers", None
    )
    block_trigrams: bool | None = setting(
        "block repeated trigrams, in generated text and among extracted sentences", None
    )
    repetition_penalty: float | None = setting(
        "make tokens that a summary already has less likely, as in transformers; 1 does not", None, above=0
    )
    prefix: str | None = setting("text to put before each document, such as T5's 'summarize: '", None, topic="Decoding")
    prompt: str | None = prompt_setting()
    gap_marks: int | None = setting(
        "put this many of pretraining's gap marks before each document, which asks for a sentence that it lacks",
        None,
        minimum=0,
    )
    language: str | None = language_setting("the language of the text, for sentence ends, ROUGE and mBART's token")

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        return {field.name: "the model's own" for field in dataclasses.fields(DecodingSettings)}

    def _check_together(self) -> None:
        super()._check_together()
        if self.chunk_tokens and self.chunk_tokens < _MIN_CHUNK_TOKENS:
            raise GapsumError(f"--chunk-tokens must be 0 or at least {_MIN_CHUNK_TOKENS}, not {self.chunk_tokens}.")

    def _refuse_unused_decoding_flags(self, extracts: bool, model: str) -> None:
        """Raise for a flag that would do nothing, given whether `model` extracts sentences or writes its summaries."""
        unused = [option.name for option in OPTIONS if not option_applies(option.name, extracts=extracts)]
        if extracts:
            unused += ["two_stage", "candidates"]  # Subclasses have these.
        for name in unused:
            value = getattr(self, name, None)
            if value is not None and value is not False:
                what_it_does = "extracts sentences" if extracts else "writes its summaries"
                raise GapsumError(f"{flag_of(name)} does not apply to {model}, which {what_it_does}.")


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(GenerationSettings):
    """Each flag sets the field of `Decoding` that has its name. A flag that is None leaves that field as it is."""

    sentences: int | None = setting(
        "the most sentences that an extractive model takes", None, minimum=1, maximum=1000, topic="BERTSUM"
    )
    windows: bool | None = setting("let an extractive model score all of a long document, window by window", None)


@dataclass(frozen=True, kw_only=True)
class CandidateSettings(Settings):
    """The flags that ask for several summaries of each document."""

    candidates: int | None = setting(
        "generate this many candidate summaries of each document, by diverse beam search",
        None,
        minimum=1,
        maximum=256,
        topic="Candidates",
    )
    group_beams: int | None = setting(
        "the number of beams for each candidate (default: 1)", None, minimum=1, maximum=64
    )
    diversity: float | None = setting(
        "the diversity penalty: what a token's log probability loses for each beam of an earlier candidate that "
        "chose it (default: 1)",
        None,
        minimum=0,
    )
    temperature: float | None = setting(
        "sample the candidates at this temperature, instead of using beam search", None, above=0
    )

    def _check_together(self) -> None:
        super()._check_together()
        for name in ("group_beams", "diversity", "temperature"):
            if getattr(self, name) is not None and self.candidates is None:
                raise GapsumError(f"{flag_of(name)} decides how candidates are found. Give --candidates N.")
        for name in ("group_beams", "diversity"):
            if getattr(self, name) is not None and self.temperature is not None:
                raise GapsumError(f"{flag_of(name)} is for beams, and --temperature for samples. Give one of them.")

    def _candidate_search(self, seed: int) -> CandidateSearch | None:
        """Return how the candidates are found, or None if none are asked for."""
        if self.candidates is None:
            return None
        diversity = 1.0 if self.diversity is None else self.diversity
        group_beams = 1 if self.group_beams is None else self.group_beams
        return CandidateSearch(self.candidates, self.temperature, group_beams, diversity, seed)
