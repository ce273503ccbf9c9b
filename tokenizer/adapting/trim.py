"""The method `trim` keeps the pieces that a corpus uses, and the alphabet (Ushio and others, 2023)."""

import itertools
import string
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import regex

from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from tokenizer.adapting.pieces import BYTE_PIECE, Vocabulary
from tokenizer.added_tokens import pattern_of
from tokenizer.ids import WORD_START

# Under --vocab-size, characters that the corpus lacks take at most this share, before its own pieces get theirs.
_SPARE_ALPHABET_SHARE = 0.25
# A word has other pieces with a space before it than without. Shards put one space before each sentence and in place of
# any other white space, and a summary may begin without one. So the words in these places occur in both ways.
_RESPACED_WORD = regex.compile(r"(?<=^|[^\S ]|\s |\p{Sentence_Terminal} |[。！？])\S{1,30}")
_MAX_UNSEEN_SHARE = 0.02
_BATCH_CHARACTERS = 1_000_000


def trim(
    old: Vocabulary,
    texts: Sequence[str],
    token_counts: Counter[int],
    characters: Mapping[str, int],
    prefixes: Sequence[str],
    max_size: int | None,
) -> Vocabulary:
    """Return the vocabulary without the pieces that the texts do not use. They split as they did before.

    `token_counts` says how often the texts use each id. The model's `prefixes` keep their pieces in any case. If more
    than `max_size` pieces remain, the rarest go too, and their words then split into shorter pieces.
    """
    with_parts = _parts_finder(old)
    alphabet = [piece for piece in old.pieces if len(piece) == 1]
    required = {*old.reserved, WORD_START, *filter(BYTE_PIECE.fullmatch, old.pieces)}
    if old.is_byte_level:
        required.update(alphabet)
    for character in [*characters, *string.printable]:
        required.update(old.spell(character))
    for piece in _pieces_in(old, _with_and_without_space(prefixes)):
        required.update(with_parts(piece))
    kept = required & old.ids.keys()

    limit = max_size or len(old)
    if len(kept) > limit:
        raise GapsumError(
            f"--vocab-size {max_size} is too small to trim to: the special tokens and the corpus's characters alone "
            f"take {len(kept):,} ids. Raise it, or leave it out."
        )
    spare_alphabet = [piece for piece in alphabet if piece not in kept]
    alphabet_room = int(limit * _SPARE_ALPHABET_SHARE)
    respaced_words = sorted({word for text in texts for word in _RESPACED_WORD.findall(text)})
    # The counts read a special token's name as text. Where it is read as that token, the text around it splits anew.
    any_reserved = pattern_of(piece for piece in old.reserved if piece.strip())
    texts_with_reserved = list(filter(any_reserved.search, texts))
    candidates = itertools.chain(
        spare_alphabet[:alphabet_room],
        (old.pieces[id] for id, _ in token_counts.most_common()),
        _pieces_in(old, _with_and_without_space(respaced_words)),
        _pieces_in(old, texts_with_reserved),
        spare_alphabet[alphabet_room:],
    )
    for piece in candidates:
        new_pieces = with_parts(piece) - kept
        if len(kept) + len(new_pieces) <= limit:
            kept |= new_pieces
    _warn_of_small_sample(token_counts)
    return old.keeping(kept)


def _warn_of_small_sample(token_counts: Counter[int]) -> None:
    """Warn if further text of the corpus's kind would often need a piece that the sample lacks."""
    # By Good and Turing's estimate, that happens as often as a token of the sample is its piece's only one.
    unseen_share = sum(count == 1 for count in token_counts.values()) / token_counts.total()
    if unseen_share > _MAX_UNSEEN_SHARE:
        warn(
            f"The sample is small to trim by: about {unseen_share:.0%} of the tokens in other text of its kind will "
            "split into shorter pieces. Give more text, or raise --sample-mb."
        )


def _with_and_without_space(texts: Sequence[str]) -> list[str]:
    return [*texts, *(f" {text}" for text in texts)]


def _pieces_in(vocabulary: Vocabulary, texts: list[str]) -> Iterable[str]:
    """Return the distinct pieces of the texts, in the order of their first appearance."""
    batches = batches_of_at_least(texts, len, _BATCH_CHARACTERS)
    encodings = itertools.chain.from_iterable(map(vocabulary.encoder.encode_batch, batches))
    return dict.fromkeys(vocabulary.pieces[id] for encoding in encodings for id in encoding.ids)


def _parts_finder(vocabulary: Vocabulary) -> Callable[[str], set[str]]:
    """Return a function that gives a piece, and in BPE also all pieces from which the merges build it."""
    if vocabulary.merges is None:
        return lambda piece: {piece}
    ranks = {merge: rank for rank, merge in enumerate(vocabulary.merges)}

    def with_parts(piece: str) -> set[str]:
        # Where a text has this piece, no merge crossed its ends. So it was built there just as it is built alone.
        symbols = list(piece)
        parts = {piece, *symbols}
        while ranked := [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(symbols)) if pair in ranks]:
            _, at = min(ranked)
            symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
            parts.add(symbols[at])
        return {part for part in parts if part in vocabulary.ids}

    return with_parts
