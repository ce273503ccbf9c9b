"""The method `extend` adds a corpus's missing characters, and then joins the pieces that most often stand together.

Every old piece keeps its id. A new piece is a run of old ones, so the mean of their rows is a close start for it.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence

import regex
import tokenizers

from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from tokenizer.adapting.pieces import BYTE_PIECE, Merge, Vocabulary
from tokenizer.ids import WORD_START
from tokenizer.vocabulary import rounded_score

# Without --vocab-size, a piece is added if it saves at least this share of the corpus's tokens, and so many of them.
_MIN_SAVING, _MIN_OCCURRENCES = 1e-4, 10
# A new piece joins at most so many others.
_MAX_PARTS = 8
# As in SentencePiece, digits and punctuation stay apart. U+FFFD is what a part of a character's bytes decodes to.
_PART_OF_A_WORD = regex.compile(r" ?[\p{L}\p{M}\p{Join_Control}\ufffd]*")
# To learn merges, each id is written as one character, from this code point on.
_FIRST_SYMBOL = 0x10000
_BATCH_CHARACTERS = 1_000_000


def extend(
    old: Vocabulary, texts: Sequence[str], tokens: int, characters: Mapping[str, int], max_size: int | None
) -> Vocabulary:
    """Return the vocabulary with new pieces at its end. The texts have so many `tokens` in the old one."""
    vocabulary = with_missing_characters(old, characters)
    if max_size and max_size < len(vocabulary):
        raise GapsumError(
            f"--vocab-size {max_size} is too small to extend to: it counts all ids, and the model's {len(old):,} with "
            f"the missing characters are {len(vocabulary):,}. Raise it, or leave it out."
        )
    if max_size == len(vocabulary):
        return vocabulary
    if max_size:
        merges = _learn_merges(vocabulary, texts, max_size - len(vocabulary), min_occurrences=2)
    else:
        # A run of unknown characters was a single token.
        tokens_to_join = tokens + sum(characters.get(piece, 0) for piece in vocabulary.pieces[len(old) :])
        min_occurrences = max(round(tokens_to_join * _MIN_SAVING), _MIN_OCCURRENCES)
        merges = _learn_merges(vocabulary, texts, round(1 / _MIN_SAVING), min_occurrences)
    return vocabulary.adding(_scores_of_new_pieces(vocabulary, merges), merges)


def with_missing_characters(old: Vocabulary, characters: Mapping[str, int]) -> Vocabulary:
    """Return the vocabulary with a piece for each character that it lacks. A byte-level one lacks none."""
    missing = {} if old.is_byte_level else old.characters_without_a_piece(characters)
    total = sum(characters.values())
    by_frequency = sorted(missing, key=lambda character: (-missing[character], character))
    return old.adding({each: rounded_score(math.log(missing[each] / total)) for each in by_frequency})


def _learn_merges(vocabulary: Vocabulary, texts: Sequence[str], count: int, min_occurrences: int) -> list[Merge]:
    """Return up to `count` merges, by running BPE's training on the vocabulary's tokens in place of characters."""
    symbols = [chr(_FIRST_SYMBOL + id) for id in range(len(vocabulary))]
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(symbols) + count,
        initial_alphabet=symbols,
        min_frequency=min_occurrences,
        max_token_length=_MAX_PARTS,
        show_progress=False,
    )
    learner.train_from_iterator(_texts_in_symbols(vocabulary, texts, symbols), trainer)

    def piece_of(run: str) -> str:
        return "".join(vocabulary.pieces[ord(symbol) - _FIRST_SYMBOL] for symbol in run)

    merges = json.loads(learner.to_str())["model"]["merges"]
    return list(dict.fromkeys((piece_of(left), piece_of(right)) for left, right in merges))


def _texts_in_symbols(vocabulary: Vocabulary, texts: Sequence[str], symbols: Sequence[str]) -> Iterator[str]:
    """Yield each text with one symbol for each token, and with spaces wherever two tokens must not be joined."""
    from_bytes = tokenizers.decoders.ByteLevel()
    written = []
    for piece, symbol in zip(vocabulary.pieces, symbols, strict=True):
        text = from_bytes.decode([piece]) if vocabulary.is_byte_level else piece.replace(WORD_START, " ")
        if piece in vocabulary.reserved or BYTE_PIECE.fullmatch(piece) or not _PART_OF_A_WORD.fullmatch(text):
            written.append(" ")
        else:
            written.append(f" {symbol}" if text.startswith(" ") else symbol)

    for batch in batches_of_at_least(texts, len, _BATCH_CHARACTERS):
        for encoding in vocabulary.encoder.encode_batch(batch):
            # The pre-tokenizer divides a text into words, which no piece can cross.
            words = encoding.word_ids
            tokens = zip(encoding.ids, words, [None, *words], strict=False)
            yield "".join(written[id] if word == previous else f" {written[id]}" for id, word, previous in tokens)


def _scores_of_new_pieces(vocabulary: Vocabulary, merges: Sequence[Merge]) -> dict[str, float]:
    """Return the pieces that the merges make, with scores by which Unigram prefers each to its two parts.

    The bonus is small, so that a word's new division joins the pieces of its old one. Earlier merges get more of it.
    """
    known = dict(zip(vocabulary.pieces, vocabulary.scores, strict=True))
    new: dict[str, float] = {}
    for rank, (left, right) in enumerate(merges):
        if left + right not in known:
            bonus = 2 - rank / len(merges)
            known[left + right] = new[left + right] = rounded_score(known[left] + known[right] + bonus)
    return new
