"""A vocabulary cannot write every character. Where a summary copies a word that has such, the document spells it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import regex

UNKNOWN_MARK = "⁇"

_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
_NEIGHBOURS = 4


def with_lost_characters(text: str, document: str, echo: Callable[[str], str]) -> str:
    """`echo` gives a word as it comes back from the vocabulary: "⁇ód⁇" for "Łódź", and "103" for "10³"."""
    lost = "".join(it for it in set(document) if UNKNOWN_MARK in echo(it) or (it.isnumeric() and echo(it) != it))
    if not lost:
        return text
    part = f"[{_LETTER}{UNKNOWN_MARK}{regex.escape(lost, special_only=False)}]"
    word = regex.compile(rf"{part}+|\w", regex.VERSION1)
    words, lowered = word.findall(document), text.lower()
    damaged = {place: echo(it).lower() for place, it in enumerate(words) if not set(it).isdisjoint(lost)}
    read = [damaged.get(place, it.lower()) for place, it in enumerate(words)]
    intact = {it for place, it in enumerate(read) if place not in damaged}
    places = defaultdict(list)
    for place, form in damaged.items():
        for copy in {form, form.replace(UNKNOWN_MARK, "").strip()} - intact:  # A model may skip the unknown token.
            if copy and copy in lowered:
                places[copy].append(place)
    if not places:
        return text

    def restored(match: regex.Match[str]) -> str:
        copy = match[0].lower()
        before, after = (word.findall(side.lower()) for side in (text[: match.start()], text[match.end() :]))
        support: dict[str, int] = {}
        for place in places[copy]:
            shared = _shared(before[::-1], read[max(place - _NEIGHBOURS, 0) : place][::-1])
            shared += _shared(after, read[place + 1 : place + 1 + _NEIGHBOURS])
            support[words[place]] = max(shared, support.get(words[place], 0))
        # "⁇ód⁇" speaks for itself, but "⁇" and "12" are copies only beside a neighbour from the document.
        needed = 0 if UNKNOWN_MARK in copy and copy.strip(f"{UNKNOWN_MARK} ") else 1
        best = [spelling for spelling, shared in support.items() if shared == max(needed, *support.values())]
        return best[0] if len({spelling.lower() for spelling in best}) == 1 else match[0]

    return regex.sub(rf"(?V1i)(?<!{part})\L<copies>(?!{part})", restored, text, copies=list(places))


def _shared(ours: Sequence[str], theirs: Sequence[str]) -> int:
    """How many legible words the two begin with alike."""
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    return sum(it != UNKNOWN_MARK for it, _ in alike)
