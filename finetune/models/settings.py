"""How a model's summaries are searched for: the flags, and the settings that are saved with a model. Needs no torch."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from finetune.models.inherited import given_in, inherited_decoding, positions_of
from gapsum.commands.settings import Settings, flag_of, setting
from gapsum.io import formats, storage
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.text.sentences import check_language

DECODING_FILE = "decoding.json"
CHUNKED_INPUT_TOKENS, _LEAST_CHUNK_TOKENS = 16_384, 8
# What a model reads of a document that overflows its window: chosen sentences, the beginning, or windows' summaries.
LongDocuments = Literal["select", "cut", "two-stage"]


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    """None is the model's own value."""

    input_tokens: int | None = setting(
        "the model's window: how many tokens of a document it reads", None, minimum=4, topic="Decoding"
    )
    chunk_tokens: int | None = setting(
        f"encode in overlapping chunks of this size, and by default read {CHUNKED_INPUT_TOKENS} tokens; 0 never does",
        None,
        minimum=0,
    )
    target_tokens: int | None = setting("the most tokens in a summary, its end token included", None, minimum=1)
    min_tokens: int | None = setting("the fewest tokens before a summary may end", None, minimum=0)
    beams: int | None = setting("the width of the beam search; 1 is greedy", None, minimum=1, maximum=256)
    alpha: float | None = setting(
        "the length penalty's exponent; a higher one favours longer summaries", None, minimum=-10, maximum=10
    )
    length_penalty: Literal["paper", "transformers"] | None = setting(
        "divide scores by ((5 + length) / 6)^alpha, or by length^alpha", None
    )
    block_trigrams: bool | None = setting("never write the same three tokens twice, nor extract them twice", None)
    sentences: int | None = setting(
        "the most sentences that an extractive model takes", None, minimum=1, maximum=1000, topic="BERTSUM"
    )
    windows: bool | None = setting("an extractive model scores all of a long document, window by window", None)
    prefix: str | None = setting("text to put before each document, such as T5's 'summarize: '", None, topic="Decoding")
    language: str | None = setting("the language of the text, for finding sentence ends", None, metavar="CODE")

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"": {field.name: "the model's own" for field in dataclasses.fields(DecodingSettings)}}

    def _check_together(self) -> None:
        super()._check_together()
        if self.language is not None:
            check_language(self.language)
        if 0 < (self.chunk_tokens or 0) < _LEAST_CHUNK_TOKENS:
            raise GapsumError(f"--chunk-tokens must be 0 or at least {_LEAST_CHUNK_TOKENS}, not {self.chunk_tokens}.")

    def _require_suited(self, extracts: bool, model: str) -> None:
        """Refuse a flag that would do nothing."""
        searching = ("target_tokens", "min_tokens", "beams", "alpha", "length_penalty", "prefix", "two_stage")
        for name in (*searching, "candidates") if extracts else ("sentences", "windows"):
            if (value := getattr(self, name, None)) is not None and value is not False:
                does = "extracts sentences" if extracts else "writes its summaries"
                raise GapsumError(f"{flag_of(name)} does not apply to {model}, which {does}.")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The defaults are those of a new PEGASUS model. The class `Search` explains the search's fields."""

    input_tokens: int = 512
    chunk_tokens: int = 0
    target_tokens: int = 256
    min_tokens: int = 0
    # A minimum that the user did not set would force invented endings on documents under twice its length.
    min_spares_short: bool = False
    beams: int = 1
    alpha: float = 0.8
    length_penalty: Literal["paper", "transformers"] = "paper"
    blocked_ngram: int = 0
    sentences: int = 3
    windows: bool = False
    prefix: str = ""
    language: str = "en"
    early_stopping: bool | Literal["never"] = "never"
    start_token: int = 0
    end_tokens: tuple[int, ...] = (1,)
    pad_token: int | None = 0
    forced_first: int | None = None
    forced_last: int | None = None
    repetition_penalty: float = 1.0
    # Runs of tokens that are never written, single ones, and those that do not open a summary.
    banned: tuple[tuple[int, ...], ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    # Settings in the model's files that gapsum does not follow, for a warning. They are not saved.
    ignored: tuple[str, ...] = field(default=(), compare=False)
    # By field, where its value came from, unless it is a default. Not saved either.
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for name in ("end_tokens", "ignored", "suppressed", "suppressed_first"):  # JSON gives lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "banned", tuple(map(tuple, self.banned)))
        if self.length_penalty == "paper":  # Its search has no shortcuts.
            object.__setattr__(self, "early_stopping", "never")

    @property
    def block_trigrams(self) -> bool:
        return self.blocked_ngram == 3

    @property
    def encoder_positions(self) -> int:
        return min(self.chunk_tokens or self.input_tokens, self.input_tokens)

    def is_at_limit(self, tokens: Sequence[int]) -> bool:
        """Tell whether an output, given without its end token, was ended by `target_tokens`."""
        return len(tokens) >= self.target_tokens - (self.forced_last is not None)

    def taking(self, origin: str, /, **values: Any) -> Self:
        return dataclasses.replace(self, **values, origins={**self.origins, **dict.fromkeys(values, origin)})

    def warn_of_ignored(self, model: object) -> None:
        if self.ignored:
            warn(f"gapsum does not follow these generation settings of {model}: {', '.join(self.ignored)}.")

    @classmethod
    def of_model(cls, folder: str) -> Self:
        """gapsum's saved settings in a local transformers folder, or else what its other files ask of `generate`."""
        path = os.path.join(folder, DECODING_FILE)
        try:
            decoding = cls._of_saved(path) if os.path.exists(path) else cls(**inherited_decoding(folder))
            DecodingSettings(**{f.name: getattr(decoding, f.name) for f in dataclasses.fields(DecodingSettings)})
            decoding._check_penalties(given_in(folder, "config.json").get("vocab_size", math.inf))
        except (GapsumError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise GapsumError(f"The decoding settings in {folder} cannot be used: {error}") from error
        return decoding

    def _check_penalties(self, rows: float) -> None:
        if not self.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        if not all(word and all(type(it) is int and 0 <= it < rows for it in word) for word in self.banned):
            raise ValueError("each banned word (bad_words_ids) must be a list of the model's token ids.")
        if not all(type(it) is int for it in self.suppressed + self.suppressed_first):
            raise ValueError("suppressed tokens must be token ids.")

    @classmethod
    def _of_saved(cls, path: str) -> Self:
        """Users may edit the file, so a key that is left out has its default, and a misspelt one is refused."""
        stored, names = formats.DECODING.read(path), formats.DECODING_VALUES.attributes
        values = {names.get(key, key): value for key, value in stored.items() if key not in formats.DECODING.header}
        return cls().taking(DECODING_FILE, **values)

    def overridden(self, settings: DecodingSettings) -> Self:
        names = [f.name for f in dataclasses.fields(DecodingSettings)]
        given = {name: value for name in names if (value := getattr(settings, name)) is not None}
        if "block_trigrams" in given:
            given["blocked_ngram"] = 3 if given.pop("block_trigrams") else 0
        if settings.chunk_tokens is not None and bool(settings.chunk_tokens) != bool(self.chunk_tokens):
            given.setdefault("input_tokens", CHUNKED_INPUT_TOKENS if settings.chunk_tokens else self.chunk_tokens)
        most = given.get("target_tokens", self.target_tokens)
        if settings.min_tokens is not None and settings.min_tokens >= most:
            raise GapsumError(f"--min-tokens ({settings.min_tokens}) must be below --target-tokens ({most}).")
        if settings.min_tokens is not None:
            given["min_spares_short"] = False
        if settings.target_tokens is not None and self.min_tokens >= most:
            given.setdefault("min_tokens", 0)  # Otherwise every summary would break off in mid-sentence.
        return self.taking("flags", **given)

    def require_positions(self, config: Mapping[str, Any], source: str) -> None:
        """Refuse limits that the model has no positions for."""
        if family_of(config).architecture:
            return
        encoded = "--input-tokens" if self.encoder_positions == self.input_tokens else "--chunk-tokens"
        asked = {encoded: self.encoder_positions, "--target-tokens": self.target_tokens}
        for (flag, tokens), most in zip(asked.items(), positions_of(config), strict=True):
            if most is not None and tokens > most:
                remedy = f"Give {most} or fewer" + ", or --chunk-tokens" * (flag == "--input-tokens")
                raise GapsumError(f"{flag} is {tokens}, but {source} has {most} positions. {remedy}.")

    def generation_config(self) -> dict[str, Any]:
        """The same for transformers, which counts the start token and knows only its own length penalty."""
        config = {
            "decoder_start_token_id": self.start_token,
            "eos_token_id": self.end_tokens[0] if len(self.end_tokens) == 1 else list(self.end_tokens),
            "pad_token_id": self.pad_token,
            "forced_bos_token_id": self.forced_first,
            "forced_eos_token_id": self.forced_last,
            "max_length": self.target_tokens + 1,
            "min_length": self.min_tokens + 1 if self.min_tokens else 0,
            "no_repeat_ngram_size": self.blocked_ngram,
            "repetition_penalty": None if self.repetition_penalty == 1 else float(self.repetition_penalty),
            "bad_words_ids": list(map(list, self.banned)) or None,
            "suppress_tokens": list(self.suppressed) or None,
            "begin_suppress_tokens": list(self.suppressed_first) or None,
            "num_beams": self.beams,
            **({"length_penalty": self.alpha, "early_stopping": self.early_stopping} if self.beams > 1 else {}),
        }
        return {key: value for key, value in config.items() if value is not None}

    def save(self, folder: str) -> None:
        values = {name: value for name, value in formats.DECODING_VALUES.dump(self).items() if name != "ignored"}
        storage.write_json(storage.join(str(folder), DECODING_FILE), formats.DECODING.header | values)
        storage.write_json(storage.join(str(folder), "generation_config.json"), self.generation_config())
