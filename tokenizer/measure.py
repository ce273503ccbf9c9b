"""Measures how well a tokenizer encodes texts, for `tokenizer compare`, `tokenizer train` and `tokenizer adapt`."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from gapsum.runtime.batching import batches_of_at_least
from gapsum.text.words import UNSPACED_SCRIPTS
from tokenizer.ids import UNKNOWN
from tokenizer.stock import AnyTokenizer, StockTokenizer

DEFAULT_WINDOW = 512

_BATCH_CHARACTERS = 500_000
_UNSPACED_SCRIPT = regex.compile(f"[{UNSPACED_SCRIPTS}]")
# Tokenizers drop or rewrite white space, control characters and invisible marks on purpose.
_INVISIBLE = regex.compile(r"[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]+")


@dataclass(frozen=True)
class Measurement:
    """A measurement counts what one tokenizer makes of some texts. No count of tokens includes special tokens."""

    documents: int
    text_bytes: int
    characters: int
    words: int
    # How often each id occurs.
    token_counts: Counter[int]
    unknown_tokens: int
    # These two count visible characters after NFKC, and in lower case if the tokenizer folds case. A character is lost
    # if decoding does not give it back, whether it became an unknown token or was dropped.
    visible_characters: int
    lost_characters: Counter[str]
    # The documents that decode to the very same string.
    exact_round_trips: int
    # The documents that do so once both strings are in NFC, stripped, and have one space for each run of white space.
    loose_round_trips: int
    # The documents that fit the window together with the special tokens around an input.
    fitting_documents: int
    # The distinct ids that occur, without the unknown token.
    pieces_in_use: int

    @property
    def tokens(self) -> int:
        """Return the number of tokens in all texts."""
        return self.token_counts.total()

    @property
    def bytes_per_token(self) -> float:
        """Return the UTF-8 bytes for each token. Lost text counts too, so read this beside `lost_rate`."""
        return self.text_bytes / max(self.tokens, 1)

    @property
    def characters_per_token(self) -> float:
        """Return the characters for each token."""
        return self.characters / max(self.tokens, 1)

    @property
    def tokens_per_word(self) -> float:
        """Return the tokens for each word, as `count_words` counts them."""
        return self.tokens / max(self.words, 1)

    @property
    def unknown_rate(self) -> float:
        """Return the share of tokens that are unknown. One such token may stand for any number of characters."""
        return self.unknown_tokens / max(self.tokens, 1)

    @property
    def lost_rate(self) -> float:
        """Return the share of visible characters that are lost."""
        return self.lost_characters.total() / max(self.visible_characters, 1)


def measure(tokenizer: AnyTokenizer, texts: Sequence[str], window: int = DEFAULT_WINDOW) -> Measurement:
    """Encode and decode each text, and return the counts. A transformers tokenizer gets the texts as they are."""
    unknown = tokenizer.unknown if isinstance(tokenizer, StockTokenizer) else UNKNOWN
    special_tokens = len(tokenizer.source) if isinstance(tokenizer, StockTokenizer) else 1
    upper_case_ids, lower_case_ids = _encode(tokenizer, ["A", "a"])
    folds_case = upper_case_ids == lower_case_ids

    token_counts: Counter[int] = Counter()
    lost_characters: Counter[str] = Counter()
    visible_characters = exact_round_trips = loose_round_trips = fitting_documents = 0
    for text, ids in _with_ids(tokenizer, texts):
        token_counts.update(ids)
        fitting_documents += len(ids) + special_tokens <= window
        # The unknown token is left out, since its name would be taken for characters of the text.
        decoded = _decode(tokenizer, [id for id in ids if id != unknown])
        exact_round_trips += decoded == text
        loose_round_trips += _with_plain_spacing(decoded) == _with_plain_spacing(text)
        visible, visible_decoded = _visible(text, folds_case), _visible(decoded, folds_case)
        visible_characters += len(visible)
        if visible_decoded != visible:
            lost_characters.update(Counter(visible) - Counter(visible_decoded))

    return Measurement(
        documents=len(texts),
        text_bytes=sum(len(text.encode()) for text in texts),
        characters=sum(map(len, texts)),
        words=sum(map(count_words, texts)),
        token_counts=token_counts,
        unknown_tokens=0 if unknown is None else token_counts[unknown],
        visible_characters=visible_characters,
        lost_characters=lost_characters,
        exact_round_trips=exact_round_trips,
        loose_round_trips=loose_round_trips,
        fitting_documents=fitting_documents,
        pieces_in_use=len(token_counts.keys() - {unknown}),
    )


def count_words(text: str) -> int:
    """Count what white space separates. In scripts without spaces, such as Japanese, ICU's dictionaries find words."""
    runs = text.split()
    if text.isascii() or not _UNSPACED_SCRIPT.search(text):
        return len(runs)
    from icu4py.breakers import WordBreaker

    unspaced = [run for run in runs if _UNSPACED_SCRIPT.search(run)]
    segments = WordBreaker(" ".join(unspaced), "und")
    return len(runs) - len(unspaced) + sum(any(map(str.isalnum, segment)) for segment in segments)


def _with_ids(tokenizer: AnyTokenizer, texts: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield each text with its ids. Batches bound the memory, since transformers keeps much with each token."""
    for batch in batches_of_at_least(texts, len, _BATCH_CHARACTERS):
        yield from zip(batch, _encode(tokenizer, batch), strict=True)


def _encode(tokenizer: AnyTokenizer, texts: list[str]) -> list[list[int]]:
    if isinstance(tokenizer, StockTokenizer):
        return tokenizer.auto(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    return tokenizer.encode_batch(texts)


def _decode(tokenizer: AnyTokenizer, ids: list[int]) -> str:
    if isinstance(tokenizer, StockTokenizer):
        return str(tokenizer.auto.decode(ids, clean_up_tokenization_spaces=False))
    return tokenizer.decode(ids)


def _with_plain_spacing(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _visible(text: str, folds_case: bool) -> str:
    """Return the text's visible characters, in a form that a tokenizer's usual normalization does not change."""
    normalized = unicodedata.normalize("NFKC", text)
    return _INVISIBLE.sub("", normalized.casefold() if folds_case else normalized)
