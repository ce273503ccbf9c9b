"""Keeps the number of a list item or a heading with the text that it numbers."""

import re

_ROMAN = r"(?:[IVX]{1,5}|[ivx]{1,5})"
_NUMBER = rf"[(\[]?(?:[A-Z]?\.?\d{{1,3}}(?:\.\d{{1,3}})*[a-z]?|{_ROMAN})[)\]]?[.．]"
_BARE = re.compile(rf"[-#*•·>§_\s]*(?:{_NUMBER}|[A-Z]\.)[*_]*\s*")
_NAMED = re.compile(rf"[-#*•·>_\s]*[^\W\da-z]\w+\.? #?{_NUMBER}[*_]*[ \t]+")  # "Step 2. ", "Figure 3. "
_LONGEST = 24
_NUMBER_STOP = re.compile(r"[.．](?<![a-hj-uwyz]{2}.)(?![^\s*_])")  # Rules out most short sentences at once.
_FIRST_AFTER_COLON = re.compile(r":[ \t]+1\.\s")
_LAST_NUMBER = re.compile(r"(?<=\s)(\d{1,2})\.\s+$")


def with_numbers_attached(sentences: list[str], text: str) -> list[str]:
    """The sentences of `text` have their white space after them. A line break after a bare number becomes a space."""
    if ":" in text and _FIRST_AFTER_COLON.search(text):
        sentences = _with_items_apart(sentences)
    if not any(map(_NUMBER_STOP.search, [sentence for sentence in sentences if len(sentence) <= _LONGEST])):
        return sentences
    for at in [at for at, sentence in enumerate(sentences) if len(sentence) <= _LONGEST and _is_number(sentences, at)]:
        number, is_last = sentences[at], at + 1 == len(sentences)
        if ("\n" in number or is_last) and not _opens_line(sentences, at) and sentences[at - 1]:
            sentences[at - 1 : at + 1] = sentences[at - 1] + number, ""  # As in "How many? 12."
        elif not is_last and not _BARE.fullmatch(sentences[at + 1]):
            sentences[at : at + 2] = "", (number.rstrip() + " " if "\n" in number else number) + sentences[at + 1]
    return list(filter(None, sentences))


def _is_number(sentences: list[str], at: int) -> bool:
    return bool(_BARE.fullmatch(sentences[at]) or (_NAMED.fullmatch(sentences[at]) and _opens_line(sentences, at)))


def _opens_line(sentences: list[str], at: int) -> bool:
    return not at or "\n" in sentences[at - 1]


def _with_items_apart(sentences: list[str]) -> list[str]:
    """In "Steps: 1. Pack 2. Label", sentencex ends each sentence with the next one's number. That is moved on."""
    lasts = [_LAST_NUMBER.search(sentence, max(len(sentence) - _LONGEST, 0)) for sentence in sentences]
    seconds = [at for at, last in enumerate(lasts) if (last and last[1] == "2") or sentences[at].startswith("2.")]
    apart, number, expected = [], "", 0
    for at, (sentence, last) in enumerate(zip(sentences, lasts, strict=True)):
        before, number = number, ""
        if last and at + 1 < len(sentences):
            opens = last[1] == "1" and sentence[: last.start()].rstrip().endswith(":") and seconds and seconds[-1] > at
            if opens or (before and int(last[1]) == expected and not _BARE.fullmatch(sentences[at + 1])):
                sentence, expected = sentence[: last.start()], int(last[1]) + 1
                number = f"{last[1]}. " if "\n" in last[0] else last[0]
        apart.append(before + sentence)
    return apart
