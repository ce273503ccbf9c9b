"""Chooses the method of `gapsum tokenizer adapt`, by how well the old vocabulary reads the corpus.

A trained row is worth more than a shorter sequence, so the choice changes as few rows as lets the model write the
language. The experiment behind this is in docs/reference/scores.md.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from tokenizer.adapting.pieces import Vocabulary

Method = Literal["trim", "extend", "replace"]

# A vocabulary that has no piece for this share of the characters was made for another script.
_OTHER_SCRIPT_SHARE = 0.1
# Fewer characters than this may not yield the smallest vocabulary that can be trained.
_MIN_CHARACTERS_TO_REPLACE = 200_000
# A letter belongs to the corpus's language if it is at least this share of the characters. Rarer ones are in names.
_USED_LETTER_SHARE = 1e-5
_LETTERS_SHOWN = 8
# A larger vocabulary serves many languages, and is most of its model. It is trimmed even if it lacks letters.
_MULTILINGUAL_SIZE = 100_000


class Choice(NamedTuple):
    """A method, with the most ids that it may give."""

    method: Method
    max_size: int | None
    # Why it was taken, in whole sentences.
    reason: str
    # Whether `trim` also adds the characters that the vocabulary lacks.
    adds_characters: bool = False


def choose_method(old: Vocabulary, characters: Mapping[str, int], max_size: int | None) -> Choice:
    """Return the method that suits a corpus with these counts of characters. `max_size` is that of --vocab-size."""
    total = sum(count for character, count in characters.items() if not character.isspace())
    missing = old.characters_without_a_piece(characters)
    size_with_missing = len(old) + len(missing)
    has_room_to_extend = max_size is None or max_size >= size_with_missing

    if missing.total() >= _OTHER_SCRIPT_SHARE * total:
        reason = f"The vocabulary has no piece for {missing.total() / total:.0%} of the corpus's characters."
        if total < _MIN_CHARACTERS_TO_REPLACE and has_room_to_extend:
            return Choice("extend", max_size, f"{reason} The corpus is too small to train a new one.")
        return Choice("replace", max_size, reason)
    if max_size and has_room_to_extend:
        return Choice("extend", max_size, f"--vocab-size leaves room beside the model's {len(old):,} ids.")

    min_count = _USED_LETTER_SHARE * total
    lost_letters = [
        character for character, count in missing.most_common() if character.isalpha() and count >= min_count
    ]
    if not lost_letters or old.spells_all_text:
        reason = "The vocabulary can write the corpus's letters, so no row has to be trained anew."
        return Choice("trim", max_size, reason)
    shown = " ".join(lost_letters[:_LETTERS_SHOWN])
    reason = f"The vocabulary reads the corpus, but lacks letters that it uses ({shown})."
    if max_size or len(old) > _MULTILINGUAL_SIZE:
        return Choice("trim", max_size, f"{reason} They are added to the pieces that stay.", adds_characters=True)
    return Choice("extend", size_with_missing, f"{reason} Only characters are added; --method extend adds words too.")
