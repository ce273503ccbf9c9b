"""Restores in a summary, from its document, what a vocabulary loses.

A vocabulary cannot write every character. It may also lose case and accents, and WordPiece loses the spaces around
punctuation. Where the summary copies a word, the document shows how that word is written.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import regex

from gapsum.text.stop_words import STOP_WORDS

# What a summary shows for a character that the vocabulary lacks and that could not be restored.
UNKNOWN_MARK = "⁇"

_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
# How many words on each side of a damaged word are compared with the document.
_NEIGHBOURS = 4

_UNIT = regex.compile(r"[[\p{L}\p{M}\p{N}]--\p{Han}]+|\S", regex.VERSION1)
_HAN = regex.compile(r"[\p{Han}\u3000-\u303f\uff00-\uffef]")
_PIECE_MARK = regex.compile(r"(?<!\S)##(?=\w)")
_CHARACTERS_READ = 50_000
_CLOSING, _OPENING, _JOINING = set(".,;:!?%)]}”"), set("([{$£€“@"), set("-/’_")
_CONTRACTIONS = {"s", "t", "re", "ve", "ll", "d", "m"}
_ELIDED = {"o", "O", "l", "L"}  # As in O'Brien.


def readable_part(document: str) -> str:
    """Return the document's beginning without lone surrogates, which tokenizers refuse."""
    return document[:_CHARACTERS_READ].encode(errors="replace").decode()


# Characters that the vocabulary lacks


def with_lost_characters(text: str, document: str, echo: Callable[[str], str]) -> str:
    """Return the summary `text` with the document's spelling of each copied word that the vocabulary has damaged.

    `echo` gives a word as it comes back from the vocabulary: "⁇ód⁇" for "Łódź", and "103" for "10³".
    """
    lost = "".join(character for character in set(document) if _is_lost(character, echo))
    if not lost:
        return text
    word_character = f"[{_LETTER}{UNKNOWN_MARK}{regex.escape(lost, special_only=False)}]"
    word_pattern = regex.compile(rf"{word_character}+|\w", regex.VERSION1)
    words, lowered_text = word_pattern.findall(document), text.lower()
    damaged = {place: echo(word).lower() for place, word in enumerate(words) if not set(word).isdisjoint(lost)}
    as_read = [damaged.get(place, word.lower()) for place, word in enumerate(words)]
    intact = {word for place, word in enumerate(as_read) if place not in damaged}
    places_by_copy = defaultdict(list)
    for place, form in damaged.items():
        for copy in {form, form.replace(UNKNOWN_MARK, "").strip()} - intact:  # A model may skip the unknown token.
            if copy and copy in lowered_text:
                places_by_copy[copy].append(place)
    if not places_by_copy:
        return text

    def restore(match: regex.Match[str]) -> str:
        """Return the spelling whose neighbours in the document best match those in the summary, if one stands out."""
        copy = match[0].lower()
        before, after = (word_pattern.findall(side.lower()) for side in (text[: match.start()], text[match.end() :]))
        support: dict[str, int] = {}
        for place in places_by_copy[copy]:
            shared = _count_shared(before[::-1], as_read[max(place - _NEIGHBOURS, 0) : place][::-1])
            shared += _count_shared(after, as_read[place + 1 : place + 1 + _NEIGHBOURS])
            support[words[place]] = max(shared, support.get(words[place], 0))
        # "⁇ód⁇" speaks for itself, but "⁇" and "12" are copies only beside a neighbour from the document.
        needed = 0 if UNKNOWN_MARK in copy and copy.strip(f"{UNKNOWN_MARK} ") else 1
        best = [spelling for spelling, shared in support.items() if shared == max(needed, *support.values())]
        return best[0] if len({spelling.lower() for spelling in best}) == 1 else match[0]

    any_copy = rf"(?V1i)(?<!{word_character})\L<copies>(?!{word_character})"
    return regex.sub(any_copy, restore, text, copies=list(places_by_copy))


def _is_lost(character: str, echo: Callable[[str], str]) -> bool:
    """Return whether the vocabulary lacks a character, or turns it into another numeral."""
    echoed = echo(character)
    return UNKNOWN_MARK in echoed or (character.isnumeric() and echoed != character)


def _count_shared(ours: Sequence[str], theirs: Sequence[str]) -> int:
    """Return with how many legible words the two sequences begin alike."""
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    return sum(word != UNKNOWN_MARK for word, _ in alike)


# Case, accents and spaces


def _is_function_word(unit: str) -> bool:
    """Return whether a word is a stop word. Single letters do not count, since they are more often initials."""
    return unit in STOP_WORDS and (len(unit) > 1 or unit == "a")


class _Usage:
    """How a document writes each word, and whether it puts a space between two."""

    def __init__(self, document: str, fold: Callable[[str], str]) -> None:
        document = readable_part(document)
        found = list(_UNIT.finditer(document))
        folded = {unit: fold(unit).strip() for unit in {match[0] for match in found}}
        self.forms: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.joined: Counter[tuple[str, str]] = Counter()
        self.form_after: dict[tuple[str, str], str] = {}
        for before, match in zip([None, *found], found, strict=False):
            # A capital at the start of a sentence says little.
            opens = before is None or before[0] in '.!?"“' or "\n" in document[before.end() : match.start()]
            self.forms[folded[match[0]]][match[0]] += 1 if opens else 1000
            if opens and match[0].istitle() and _is_function_word(folded[match[0]]):
                self.forms[folded[match[0]]][folded[match[0]]] += 2
            if before:
                self.joined[folded[before[0]], folded[match[0]]] += 1 if before.end() == match.start() else -1
            if before and not opens:
                self.form_after.setdefault((folded[before[0]], folded[match[0]]), match[0])
        self.lost_capitals = any(unit[0].isupper() and not key[:1].isupper() for unit, key in folded.items())

    def written(self, units: list[str], place: int) -> str:
        """A function word has capitals only beside a neighbour from the document: "the US", but "told us"."""
        unit, pairs = units[place], itertools.pairwise(units[max(place - 1, 0) : place + 2])
        if place and (form := self.form_after.get((units[place - 1], unit))):
            return form
        is_common = _is_function_word(unit) and not any(pair in self.joined for pair in pairs)
        if not self.forms[unit] or is_common:
            return unit
        return self.forms[unit].most_common(1)[0][0]

    def opened(self, line: str) -> str:
        """With a capital at its start, if the document has such."""
        if self.lost_capitals:
            return regex.sub(r"^\W*\p{Ll}(?!\w*\p{Lu})", lambda start: start[0].upper(), line)
        return line


def with_capitals(text: str, document: str, fold: Callable[[str], str]) -> str:
    """`text` has its spaces, and `fold` is the vocabulary's normalization."""
    usage = _Usage(document, fold)

    def restored(line: str) -> str:
        units = _UNIT.findall(line)
        written = (usage.written(units, place) for place in range(len(units)))
        return usage.opened(_UNIT.sub(lambda _: next(written), line))

    return "\n".join(map(restored, text.split("\n")))


def plain_text(text: str, document: str, fold: Callable[[str], str]) -> str:
    """`text` is in word pieces, with one sentence a line."""
    usage = _Usage(document, fold)
    return "\n".join(_line(_UNIT.findall(_PIECE_MARK.sub("", line)), usage) for line in text.split("\n"))


def _line(units: list[str], usage: _Usage) -> str:
    parts = [usage.written(units, 0)] if units else []
    for place, pair in enumerate(itertools.pairwise(units), 1):
        evidence = 0 if '"' in pair else usage.joined[pair]
        joins = evidence > 0 if evidence else _usually_joins(units, place)
        is_ending = pair[0] in "'’" and pair[1] in _CONTRACTIONS
        parts.append(("" if joins else " ") + (pair[1] if is_ending else usage.written(units, place)))
    return usage.opened("".join(parts))


def _usually_joins(units: list[str], place: int) -> bool:
    """Whether units[place] follows without a space, by the habits of English."""
    earlier, before, unit, later = (units[at] if 0 <= at < len(units) else "" for at in range(place - 2, place + 2))
    if '"' in (before, unit):
        is_open = units[:place].count('"') % 2 == 1
        return is_open or unit in _CLOSING
    if (unit == "'" and before in _ELIDED) or (before == "'" and earlier in _ELIDED):
        return True
    if (unit == "-" and before in _CLOSING) or (before == "-" and earlier in _CLOSING):  # A dash, not a hyphen.
        return False
    if unit == "'":
        return later in _CONTRACTIONS or units[:place].count("'") % 2 == 1 or before.endswith("s")
    if before == "'":
        return unit in _CONTRACTIONS or unit in _CLOSING or not _usually_joins(units, place - 1)
    if before in ".,:" and earlier[-1:].isdigit() and unit[0].isdigit():
        return before != "," or bool(regex.match(r"\d{3}(?!\d)", unit))
    if before == "." and later == "." and len(earlier) == len(unit) == 1:  # As in U.S.
        return True
    is_han = bool(_HAN.match(before) and _HAN.match(unit))
    return is_han or unit in _CLOSING or before in _OPENING or before in _JOINING or unit in _JOINING
