"""Restores in a summary, from its document, what a vocabulary loses.

A vocabulary cannot write every character. It may also lose case and accents, and WordPiece loses the spaces around
punctuation. Where the summary copies a word, the document shows how that word is written.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import regex

from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import UNSPACED_SCRIPTS
from tokenizer.added_tokens import pattern_of

# What a summary shows for a character that the vocabulary lacks and that could not be restored.
UNKNOWN_MARK = "⁇"

# Only so much of a document is searched for spellings.
_MAX_DOCUMENT_CHARACTERS = 50_000

# A letter or digit of a script that puts spaces between its words.
_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
# How many words on each side of a damaged word are compared with the document.
_NEIGHBOURS = 4

# A unit is what BERT's pre-tokenizer splits off: a word, a punctuation mark or a Han character.
_UNIT = regex.compile(r"[[\p{L}\p{M}\p{N}]--\p{Han}]+|\S", regex.VERSION1)
# This matches a character of a script without spaces, or one of the punctuation marks of Chinese and Japanese.
_UNSPACED = regex.compile(rf"[{UNSPACED_SCRIPTS}\u3000-\u303f\u30fb\uff00-\uffef]")
# This matches a full stop or a comma that stands alone, and the word before it.
_DETACHED_STOP = regex.compile(r"(?<!\S)(?P<word>\S+) (?P<stop>[.,])(?=[\"'”’)]*(?:\s|<n>|$))")
_WORD_BEFORE_STOP = regex.compile(r"(?<!\S)(\S+) ([.,])(?!\w)")
_WORD_PIECE_MARK = regex.compile(r"(?<!\S)##(?=\w)")
_NO_SPACE_BEFORE = set(".,;:!?%)]}”")
_NO_SPACE_AFTER = set("([{$£€“@")
_NO_SPACE_AROUND = set("-/’_")
_CONTRACTIONS = {"s", "t", "re", "ve", "ll", "d", "m"}
_ELIDED = {"o", "O", "l", "L"}  # These come before an apostrophe, as in O'Brien.
# A capital at the start of a sentence says little, so a spelling within a sentence gets far more votes.
_VOTES_AT_SENTENCE_START = 1
_VOTES_WITHIN_SENTENCE = 1000


def replace_surrogates(text: str) -> str:
    """Return the text with "?" for each lone surrogate, which tokenizers and UTF-8 refuse."""
    return text.encode(errors="replace").decode()


def _searched_part(document: str) -> str:
    return replace_surrogates(document[:_MAX_DOCUMENT_CHARACTERS])


# Characters that the vocabulary lacks


def restore_unknown_characters(summary: str, document: str, round_trip: Callable[[str], str]) -> str:
    """Return the summary with the document's spelling of each copied word that the vocabulary has damaged.

    `round_trip` encodes a word and decodes it again. It may give "⁇ód⁇" for "Łódź", and "103" for "10³".
    """
    document = _searched_part(document)
    lost_characters = "".join(character for character in set(document) if _is_lost(character, round_trip))
    if not lost_characters:
        return summary
    word_character = f"[{_LETTER}{UNKNOWN_MARK}{regex.escape(lost_characters, special_only=False)}]"
    word_pattern = regex.compile(rf"{word_character}+|\w", regex.VERSION1)

    # Work out how the model saw each word of the document.
    words = word_pattern.findall(document)
    damaged = {
        index: round_trip(word).lower() for index, word in enumerate(words) if not set(word).isdisjoint(lost_characters)
    }
    words_as_read = [damaged.get(index, word.lower()) for index, word in enumerate(words)]
    intact_words = {word for index, word in enumerate(words_as_read) if index not in damaged}

    # Find the damaged words that the summary has copied.
    lowercase_summary = summary.lower()
    indices_by_copy = defaultdict(list)
    for index, damaged_word in damaged.items():
        without_marks = damaged_word.replace(UNKNOWN_MARK, "").strip()  # A model may skip the unknown token.
        for copy in {damaged_word, without_marks} - intact_words:
            if copy and copy in lowercase_summary:
                indices_by_copy[copy].append(index)
    if not indices_by_copy:
        return summary

    def restore(match: regex.Match[str]) -> str:
        """Return the spelling whose neighbours in the document best match those in the summary, if one stands out."""
        copy = match[0].lower()
        before = word_pattern.findall(summary[: match.start()].lower())
        after = word_pattern.findall(summary[match.end() :].lower())
        shared_by_spelling: dict[str, int] = {}
        for index in indices_by_copy[copy]:
            before_in_document = words_as_read[max(index - _NEIGHBOURS, 0) : index]
            after_in_document = words_as_read[index + 1 : index + 1 + _NEIGHBOURS]
            shared = _count_common_start(before[::-1], before_in_document[::-1])
            shared += _count_common_start(after, after_in_document)
            shared_by_spelling[words[index]] = max(shared, shared_by_spelling.get(words[index], 0))

        # "⁇ód⁇" is surely a copy, but "⁇" and "12" are copies only beside a neighbour from the document.
        is_surely_a_copy = UNKNOWN_MARK in copy and bool(copy.strip(f"{UNKNOWN_MARK} "))
        neighbours_needed = 0 if is_surely_a_copy else 1
        winning_count = max([neighbours_needed, *shared_by_spelling.values()])
        winners = [spelling for spelling, shared in shared_by_spelling.items() if shared == winning_count]
        is_unambiguous = len({spelling.lower() for spelling in winners}) == 1
        return winners[0] if is_unambiguous else match[0]

    any_copy = rf"(?V1i)(?<!{word_character})\L<copies>(?!{word_character})"
    return regex.sub(any_copy, restore, summary, copies=list(indices_by_copy))


def _is_lost(character: str, round_trip: Callable[[str], str]) -> bool:
    """Return whether the vocabulary lacks a character, or turns it into another numeral."""
    decoded = round_trip(character)
    return UNKNOWN_MARK in decoded or (character.isnumeric() and decoded != character)


def _count_common_start(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many words two sequences have in common at their start. A bare unknown mark does not count."""
    count = 0
    for word, other_word in zip(first, second, strict=False):
        if word != other_word:
            break
        if word != UNKNOWN_MARK:
            count += 1
    return count


# Case, accents and spaces


def attach_stops(summary: str, document: str) -> str:
    """Remove the space before a lone full stop or comma, which models learn from tokenized summaries.

    The space stays where the document has it too. transformers' own clean-up would also take it from "to .NET", from
    "said 'so'" and from the French "Quoi ?".
    """
    in_document = set(_WORD_BEFORE_STOP.findall(_searched_part(document)))

    def attach(match: regex.Match[str]) -> str:
        return match[0] if match.groups() in in_document else match["word"] + match["stop"]

    return _DETACHED_STOP.sub(attach, summary)


def restore_case(summary: str, document: str, normalize: Callable[[str], str]) -> str:
    """Return the summary with the document's capitals and accents. `normalize` is the tokenizer's normalizer."""
    spellings = _DocumentSpellings(document, normalize)

    def restore_line(line: str) -> str:
        units = _UNIT.findall(line)
        restored_units = (spellings.spelling_of(units, index) for index in range(len(units)))
        return spellings.capitalize(_UNIT.sub(lambda _: next(restored_units), line))

    return "\n".join(restore_line(line) for line in summary.split("\n"))


def detokenize_word_pieces(
    summary: str, document: str, normalize: Callable[[str], str], tags: Sequence[str] = ()
) -> str:
    """Turn a summary from WordPiece into ordinary text, with the document's capitals, accents and spacing.

    The summary has one sentence a line. `normalize` is the tokenizer's normalizer. `tags` stay as they are.
    """
    spellings = _DocumentSpellings(document, normalize)
    any_tag = pattern_of(tags)
    lines = []
    for line in summary.split("\n"):
        parts = any_tag.split(_WORD_PIECE_MARK.sub("", line))  # Every second part is a tag.
        parts[::2] = [_join_units(_UNIT.findall(text), spellings) for text in parts[::2]]
        parts[0] = spellings.capitalize(parts[0])
        lines.append(" ".join(filter(None, parts)))
    return "\n".join(lines)


class _DocumentSpellings:
    """Knows how a document spells each unit, and whether it puts a space between two. The keys are normalized."""

    def __init__(self, document: str, normalize: Callable[[str], str]) -> None:
        document = _searched_part(document)
        matches = list(_UNIT.finditer(document))
        key_of = {unit: normalize(unit).strip() for unit in {match[0] for match in matches}}
        self._has_lost_capitals = any(unit[0].isupper() and not key[:1].isupper() for unit, key in key_of.items())
        self._votes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # For two neighbours within a sentence: how the second was spelt when they first occurred.
        self._spelling_in_pair: dict[tuple[str, str], str] = {}
        # For two neighbours: how much more often they are written without a space than with one.
        self.no_space_votes: Counter[tuple[str, str]] = Counter()

        previous = None
        for match in matches:
            unit = match[0]
            key = key_of[unit]
            starts_sentence = True
            if previous is not None:
                pair = (key_of[previous[0]], key)
                gap = document[previous.end() : match.start()]
                self.no_space_votes[pair] += -1 if gap else 1
                starts_sentence = previous[0] in '.!?"“' or "\n" in gap
                if not starts_sentence:
                    self._spelling_in_pair.setdefault(pair, unit)
            self._votes[key][unit] += _VOTES_AT_SENTENCE_START if starts_sentence else _VOTES_WITHIN_SENTENCE
            if starts_sentence and unit.istitle() and _is_function_word(key):
                self._votes[key][key] += 2 * _VOTES_AT_SENTENCE_START  # "The" is evidence for "the".
            previous = match

    def spelling_of(self, units: list[str], index: int) -> str:
        """Return the document's spelling of `units[index]`.

        A function word gets capitals only beside a neighbour from the document: "the US", but "told us".
        """
        unit = units[index]
        if index > 0 and (units[index - 1], unit) in self._spelling_in_pair:
            return self._spelling_in_pair[units[index - 1], unit]
        pairs_with_neighbours = itertools.pairwise(units[max(index - 1, 0) : index + 2])
        if _is_function_word(unit) and not any(pair in self.no_space_votes for pair in pairs_with_neighbours):
            return unit
        if not self._votes[unit]:
            return unit
        ((commonest_spelling, _),) = self._votes[unit].most_common(1)
        return commonest_spelling

    def capitalize(self, line: str) -> str:
        """Return the line with a capital at its start, if the document has capitals that the vocabulary loses."""
        if not self._has_lost_capitals:
            return line
        # A first word with a capital further on, such as "iPhone", stays as it is.
        return regex.sub(r"^\W*\p{Ll}(?!\w*\p{Lu})", lambda start: start[0].upper(), line)


def _is_function_word(unit: str) -> bool:
    """Return whether a word is a stop word. Single letters do not count, since they are more often initials."""
    return unit in STOP_WORDS and (len(unit) > 1 or unit == "a")


def _join_units(units: list[str], spellings: _DocumentSpellings) -> str:
    """Join the units of a line, with spaces where the document has them, or else where English has them."""
    if not units:
        return ""
    parts = [spellings.spelling_of(units, 0)]
    for index, (previous, unit) in enumerate(itertools.pairwise(units), 1):
        # A straight quotation mark may open or close, so the document's spacing around one says nothing.
        votes = 0 if '"' in (previous, unit) else spellings.no_space_votes[previous, unit]
        is_attached = votes > 0 if votes else _is_attached_in_english(units, index)
        if not is_attached:
            parts.append(" ")
        is_contraction = previous in "'’" and unit in _CONTRACTIONS
        parts.append(unit if is_contraction else spellings.spelling_of(units, index))
    return "".join(parts)


def _is_attached_without_spaces(before: str, after: str) -> bool:
    """Return whether two characters meet in a script without spaces, where numbers get none either."""
    is_unspaced = [bool(_UNSPACED.match(character)) for character in (before, after)]
    return all(is_unspaced) or (any(is_unspaced) and (before.isdigit() or after.isdigit()))


def _is_attached_in_english(units: list[str], index: int) -> bool:
    """Return whether `units[index]` follows the unit before it without a space, by the habits of English."""
    second_previous = units[index - 2] if index >= 2 else ""
    previous = units[index - 1] if index >= 1 else ""
    unit = units[index]
    following = units[index + 1] if index + 1 < len(units) else ""

    if '"' in (previous, unit):
        is_inside_quotes = units[:index].count('"') % 2 == 1
        return is_inside_quotes or unit in _NO_SPACE_BEFORE
    if (unit == "'" and previous in _ELIDED) or (previous == "'" and second_previous in _ELIDED):
        return True
    if (unit == "-" and previous in _NO_SPACE_BEFORE) or (previous == "-" and second_previous in _NO_SPACE_BEFORE):
        return False  # After punctuation this is a dash, and not a hyphen.
    if unit == "'":
        is_inside_quotes = units[:index].count("'") % 2 == 1
        return following in _CONTRACTIONS or is_inside_quotes or previous.endswith("s")
    if previous == "'":
        return unit in _CONTRACTIONS or unit in _NO_SPACE_BEFORE or not _is_attached_in_english(units, index - 1)
    if previous in ".,:" and second_previous[-1:].isdigit() and unit[0].isdigit():  # As in 3.5, 10:30 and 1,000.
        return previous != "," or bool(regex.match(r"\d{3}(?!\d)", unit))
    if previous == "." and following == "." and len(second_previous) == len(unit) == 1:  # As in U.S.
        return True
    if _is_attached_without_spaces(previous[-1], unit[0]):
        return True
    return (
        unit in _NO_SPACE_BEFORE
        or previous in _NO_SPACE_AFTER
        or previous in _NO_SPACE_AROUND
        or unit in _NO_SPACE_AROUND
    )
