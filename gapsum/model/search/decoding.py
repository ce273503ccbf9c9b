"""Declares the options that decide how a model turns a document into a summary. Needs no torch.

To add an option, add a field to `Decoding`. It is then saved in decoding.json and with each run, and shown with its
origin. For a flag, add a setting of the same name to `finetune.models.settings.DecodingSettings`.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

# A model's folder has its options in this file.
DECODING_FILE = "decoding.json"
# If that file has this key set to true, the options that it leaves out come from the model's transformers files.
PARTIAL_KEY = "partial"
# A language model is asked with this prompt, unless it has stored another. The document follows a prompt, or replaces
# the placeholder in it.
DEFAULT_PROMPT = "Summarize this text in a few sentences. Write only the summary."
DOCUMENT_PLACEHOLDER = "{document}"


def _option(
    default: Any,
    *,
    used_by: Literal["generators", "extractors", "both"] = "generators",
    shown: bool = True,
    transformers_key: str | None = None,
) -> Any:
    """Declare a field of `Decoding`.

    `used_by` says whether it affects models that generate text, those that extract sentences, or both. `shown`
    puts it into the line that tells the user the settings in force. `transformers_key` is the key with the same
    meaning in generation_config.json, from which it is then read and to which it is written.
    """
    metadata = {"used_by": used_by, "shown": shown, "transformers_key": transformers_key}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """All decoding options of one model. The defaults are those of a new PEGASUS model.

    The fields' names are the keys in users' files, so they cannot be renamed. An output's length counts the generated
    tokens: the end token, but not the start token.
    """

    # The model's window: how many tokens of a document it reads, with the prefix or the prompt.
    input_tokens: int = _option(512, used_by="both")
    # The encoder reads the window in overlapping chunks of this size. With 0 it reads the window at once.
    chunk_tokens: int = _option(0, used_by="both")
    # The most sentences that an extractor takes.
    sentences: int = _option(3, used_by="extractors")
    # Whether an extractor scores all of a long document, window by window.
    windows: bool = _option(False, used_by="extractors")

    # The most tokens in an output, as transformers' `max_new_tokens`.
    target_tokens: int = _option(256)
    # The fewest tokens that come before an end token, as transformers' `min_new_tokens`.
    min_tokens: int = _option(0)
    # Whether documents under twice `min_tokens` are exempt from that minimum, which would force invented endings on
    # them. This is on for a minimum that the user did not set.
    min_spares_short: bool = _option(False, shown=False)

    beams: int = _option(1, transformers_key="num_beams")
    # The exponent and the formula of the length penalty; see `length_divisor`.
    alpha: float = _option(0.8)
    length_penalty: Literal["paper", "transformers"] = _option("paper")
    # When a beam search stops, as in transformers. True: once `beams` outputs have ended. False: once no open output
    # is better than those, at its present length. "never": once no open output can become better.
    early_stopping: bool | Literal["never"] = _option("never", shown=False)

    # The text that is put before each document.
    prefix: str = _option("")
    # The instruction for a decoder-only model, which goes into its chat template. Every other model has None.
    prompt: str | None = _option(None)
    # How many gap marks stand between the prefix and the document, as if its first sentences had been removed.
    gap_marks: int = _option(0)
    repetition_penalty: float = _option(1.0, transformers_key="repetition_penalty")
    # Sequences of tokens that are never generated.
    banned: tuple[tuple[int, ...], ...] = _option((), transformers_key="bad_words_ids")
    # Single tokens that are never generated.
    suppressed: tuple[int, ...] = _option((), transformers_key="suppress_tokens")
    # Tokens that are never the first one that the model chooses.
    suppressed_first: tuple[int, ...] = _option((), transformers_key="begin_suppress_tokens")
    # No n-gram of this size occurs twice in an output. 0 allows all.
    blocked_ngram: int = _option(0, used_by="both", transformers_key="no_repeat_ngram_size")
    # The language of the text, for finding the ends of sentences.
    language: str = _option("en", used_by="both")

    start_token: int = _option(0, shown=False)
    end_tokens: tuple[int, ...] = _option((1,), shown=False)
    pad_token: int | None = _option(0, shown=False)
    # The token with which every output begins.
    forced_first: int | None = _option(None, shown=False, transformers_key="forced_bos_token_id")
    # The last token of an output that reaches `target_tokens`. It does not lower the output's score.
    forced_last: int | None = _option(None, shown=False)

    # The last two fields are not options, but notes for the user.
    # The settings in the model's files that gapsum does not follow.
    ignored: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # For each option that is not at gapsum's default, where its value came from.
    origins: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(field.default, tuple):  # JSON gives lists.
                items = (tuple(item) if isinstance(item, list) else item for item in getattr(self, field.name))
                object.__setattr__(self, field.name, tuple(items))
        object.__setattr__(self, "repetition_penalty", float(self.repetition_penalty))  # transformers refuses an int.
        if self.length_penalty == "paper":  # PEGASUS's own search never stops early.
            object.__setattr__(self, "early_stopping", "never")

    def option_values(self) -> dict[str, Any]:
        """Return the value of each option, by its name."""
        return {option.name: getattr(self, option.name) for option in OPTIONS}

    def with_values(self, values: Mapping[str, Any], *, origin: str) -> Self:
        """Return a copy with these values, which notes that they came from `origin`."""
        origins = {**self.origins, **dict.fromkeys(values, origin)}
        return dataclasses.replace(self, **values, origins=origins)

    @property
    def block_trigrams(self) -> bool:
        """Return whether repeated trigrams are blocked, which is what `--block-trigrams` asks for."""
        return self.blocked_ngram == 3

    @property
    def encoder_positions(self) -> int:
        """Return the most tokens that the encoder reads at once."""
        return min(self.chunk_tokens, self.input_tokens) if self.chunk_tokens else self.input_tokens

    def length_divisor(self, length: int) -> float:
        """Return what a log probability is divided by: ((5 + length) / 6)^alpha, or transformers' length^alpha."""
        base = (5 + length) / 6 if self.length_penalty == "paper" else length
        return math.pow(base, self.alpha)

    def is_at_limit(self, tokens: Sequence[int]) -> bool:
        """Return whether an output, given without its end token, was ended by `target_tokens`."""
        forced_tokens = 0 if self.forced_last is None else 1
        return len(tokens) >= self.target_tokens - forced_tokens


# The fields of `Decoding` that are options. Each one's `metadata` has the arguments of `_option`.
OPTIONS = tuple(field for field in dataclasses.fields(Decoding) if field.metadata)


def option_applies(name: str, *, extracts: bool) -> bool:
    """Return whether the option of this name affects a model that extracts sentences, or one that generates."""
    (option,) = (option for option in OPTIONS if option.name == name)
    model_kind = "extractors" if extracts else "generators"
    return option.metadata["used_by"] in ("both", model_kind)


@dataclass(frozen=True)
class CandidateSearch:
    """Says how to generate several candidates for one document. Flags ask for them, so no model stores this."""

    count: int
    # With a temperature the candidates are samples. Without one, each is the best of a group of diverse beams.
    temperature: float | None = None
    group_beams: int = 1
    # What a token's log probability loses for each beam of an earlier group that has just chosen it.
    diversity: float = 1.0
    seed: int = 0

    @property
    def rows(self) -> int:
        """Return the number of beams that one document has in a batch."""
        return self.count * self.group_beams
