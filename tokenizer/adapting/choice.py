"""Chooses the method of `gapsum tokenizer adapt`, by how well the old vocabulary reads the corpus.

The experiment behind these rules is in docs/reference/scores.md.
"""

from collections.abc import Mapping
from typing import Literal

from tokenizer.adapting.pieces import Vocabulary

Method = Literal["trim", "extend", "replace"]

# A vocabulary that has no piece for this share of the characters was made for another script.
_OTHER_SCRIPT_SHARE = 0.1
# A letter belongs to the corpus's language if it is at least this share of the characters. Rarer ones are in names.
_USED_LETTER_SHARE = 1e-5
_LETTERS_SHOWN = 8


def choose_method(old: Vocabulary, characters: Mapping[str, int], max_size: int | None) -> tuple[Method, str]:
    """Return the method that suits a corpus with these counts of characters, and the reason as a sentence."""
    total = sum(count for character, count in characters.items() if not character.isspace())
    missing = old.characters_without_a_piece(characters)
    if missing.total() >= _OTHER_SCRIPT_SHARE * total:
        return "replace", f"The vocabulary has no piece for {missing.total() / total:.0%} of the corpus's characters."

    used_letters = [
        each for each, count in missing.most_common() if each.isalpha() and count >= _USED_LETTER_SHARE * total
    ]
    if max_size and max_size > len(old):
        return "extend", f"--vocab-size is above the model's {len(old):,} ids."
    if not used_letters or old.spells_all_text:
        return (
            "trim",
            "The vocabulary can write the corpus's letters, so every row that is kept stays as it was trained.",
        )
    shown = " ".join(used_letters[:_LETTERS_SHOWN])
    if max_size:
        return (
            "replace",
            f"The vocabulary lacks letters of the corpus ({shown}), and --vocab-size leaves no room to add them.",
        )
    return "extend", f"The vocabulary reads most of the corpus, but lacks letters that it uses ({shown})."
