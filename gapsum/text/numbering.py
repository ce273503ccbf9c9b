"""Keeps the number of a list item or a heading with the text that it numbers."""

import re

_ROMAN = r"(?:[IVX]{1,5}|[ivx]{1,5})"
_NUMBER = rf"[(\[]?(?:[A-Z]?\.?\d{{1,3}}(?:\.\d{{1,3}})*[a-z]?|{_ROMAN})[)\]]?[.．]"
_BARE_NUMBER = re.compile(rf"[-#*•·>§_\s]*(?:{_NUMBER}|[A-Z]\.)[*_]*\s*")
_NAMED_NUMBER = re.compile(rf"[-#*•·>_\s]*[^\W\da-z]\w+\.? #?{_NUMBER}[*_]*[ \t]+")  # "Step 2. ", "Figure 3. "
_MAX_NUMBER_LENGTH = 24
_NUMBER_STOP = re.compile(r"[.．](?<![a-hj-uwyz]{2}.)(?![^\s*_])")  # This rules out most short sentences quickly.
_FIRST_AFTER_COLON = re.compile(r":[ \t]+1\.\s")
_TRAILING_NUMBER = re.compile(r"(?<=\s)(\d{1,2})\.\s+$")


def attach_numbers(sentences: list[str], text: str) -> list[str]:
    """Join each sentence that is only a number, such as "2.", to the sentence that it belongs to.

    The sentences of `text` have their white space after them. A line break after a bare number becomes a space.
    """
    if ":" in text and _FIRST_AFTER_COLON.search(text):
        sentences = _move_numbers_to_their_items(sentences)
    short_sentences = [sentence for sentence in sentences if len(sentence) <= _MAX_NUMBER_LENGTH]
    if not any(map(_NUMBER_STOP.search, short_sentences)):
        return sentences
    number_indexes = [index for index in range(len(sentences)) if _is_number(sentences, index)]
    for index in number_indexes:
        number = sentences[index]
        is_last = index + 1 == len(sentences)
        ends_line = "\n" in number or is_last
        if ends_line and not _opens_line(sentences, index) and sentences[index - 1]:  # As in "How many? 12."
            sentences[index - 1] += number
            sentences[index] = ""
        elif not is_last and not _BARE_NUMBER.fullmatch(sentences[index + 1]):
            if "\n" in number:
                number = number.rstrip() + " "
            sentences[index + 1] = number + sentences[index + 1]
            sentences[index] = ""
    return [sentence for sentence in sentences if sentence]


def _is_number(sentences: list[str], index: int) -> bool:
    """Return whether this sentence is a bare number, or a label such as "Step 2." at the start of a line."""
    sentence = sentences[index]
    if len(sentence) > _MAX_NUMBER_LENGTH:
        return False
    if _BARE_NUMBER.fullmatch(sentence):
        return True
    return bool(_NAMED_NUMBER.fullmatch(sentence)) and _opens_line(sentences, index)


def _opens_line(sentences: list[str], index: int) -> bool:
    return index == 0 or "\n" in sentences[index - 1]


def _move_numbers_to_their_items(sentences: list[str]) -> list[str]:
    """Mend a list within a line. In "Steps: 1. Pack 2. Label", sentencex ends each item with the next one's number."""
    trailing_numbers = [
        _TRAILING_NUMBER.search(sentence, max(len(sentence) - _MAX_NUMBER_LENGTH, 0)) for sentence in sentences
    ]
    last_second_item = -1
    for index, trailing in enumerate(trailing_numbers):
        if (trailing and trailing[1] == "2") or sentences[index].startswith("2."):
            last_second_item = index

    mended = []
    moved_number, expected_number = "", 0
    for index, (sentence, trailing) in enumerate(zip(sentences, trailing_numbers, strict=True)):
        prefix, moved_number = moved_number, ""
        if trailing and index + 1 < len(sentences):
            before_number = sentence[: trailing.start()]
            opens_list = trailing[1] == "1" and before_number.rstrip().endswith(":") and last_second_item > index
            is_next_number = bool(prefix) and int(trailing[1]) == expected_number
            if opens_list or (is_next_number and not _BARE_NUMBER.fullmatch(sentences[index + 1])):
                sentence = before_number
                expected_number = int(trailing[1]) + 1
                moved_number = f"{trailing[1]}. " if "\n" in trailing[0] else trailing[0]
        mended.append(prefix + sentence)
    return mended
