"""Splits text into sentences, in any script."""

import itertools
import re
from collections.abc import Callable

import sentencex

from gapsum.runtime.errors import GapsumError
from gapsum.text.marks import with_plain_marks
from gapsum.text.numbering import attach_numbers
from gapsum.text.wrapping import join_wrapped_lines

# ISO 639-1, and the three-letter codes of multilingual C4. sentencex itself would take any code as English.
_LANGUAGE_CODES = """
aa ab ae af ak am an ar as av ay az ba be bg bh bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en
eo es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie ig ii ik io is it iu ja jv
ka kg ki kj kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb nd ne
ng nl nn no nr nv ny oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st
su sv sw ta te tg th ti tk tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu ceb fil haw hmn
"""
_LANGUAGES = frozenset(_LANGUAGE_CODES.split())

# sentencex 1.0.32 can panic on white space of more than one byte, so it sees a plain character in its place.
_PLAIN_SPACES = dict.fromkeys("\r\u2028\u2029", "\n") | dict.fromkeys(
    [*"\x85\xa0\u1680\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B))], " "
)

_TRAILER = re.compile(r"""(?<=\S)["')\]}”’»」』）]+\s*|\s+""")
_NO_START = ("@", "—")  # Straight after a full stop these continue the sentence, as in ".@name".

# sentencex takes quadratic time on Chinese and on unclosed quotes, so it sees a long line one stretch at a time.
_STRETCH = 2048
# A sentence end this near the end of a stretch is judged again in the next, with the text that follows it.
_LOOKAHEAD = 512


def check_language(language: str) -> None:
    """Raise if `language` is not a code that the sentence splitter knows."""
    if language not in _LANGUAGES:
        base = re.split("[-_]", language.lower())[0]
        remedy = f"Use '{base}'." if base in _LANGUAGES else "Use an ISO 639-1 code, such as en, de or zh."
        raise GapsumError(f"--language '{language}' is not a known language code. {remedy}")


def split_sentences(text: str, language: str = "en") -> list[str]:
    """Return the sentences, without white space around them. No sentence holds a line break."""
    return [sentence.strip() for sentence in spaced_sentences(text, language)]


def spaced_sentences(text: str, language: str = "en") -> list[str]:
    """Return the sentences, each with the white space after it.

    Together they are `text.lstrip()`, except that wrapped lines are joined.
    """
    check_language(language)
    text = join_wrapped_lines(text)
    simplified = with_plain_marks(_with_plain_spaces(text))
    return attach_numbers(_cut_like(text, simplified, language), text)


def _with_plain_spaces(text: str) -> str:
    if text.isascii():
        return text.replace("\r", "\n")
    for odd, usual in _PLAIN_SPACES.items():
        if odd in text:
            text = text.replace(odd, usual)
    return text


def _cut_like(text: str, plain: str, language: str) -> list[str]:
    """Cut `text` where the lines and sentences of `plain` end, which is as long."""
    kept = plain.lstrip()
    try:
        sentences = _cut(kept, language, sentencex.segment)
    except BaseException as error:
        _require_panic(error)
        sentences = []
    if sum(map(len, sentences)) != len(kept):  # Checking every line would take a twentieth of the time.
        sentences = _cut(kept, language, _checked_segments)
    if plain == text:
        return sentences
    ends = itertools.accumulate(map(len, sentences), initial=len(text) - len(text.lstrip()))
    return [text[first:last] for first, last in itertools.pairwise(ends)]


def _cut(text: str, language: str, segment: Callable[[str, str], list[str]]) -> list[str]:
    sentences: list[str] = []
    space, is_english = "", language == "en"
    for whole in text.split("\n"):  # Several times quicker than a pattern.
        if (line := whole.lstrip()) is not whole:
            space += whole[: len(whole) - len(line)]
        if not line:
            space += "\n"
            continue
        if sentences:
            sentences[-1] += space
        space = "\n"
        if line.isascii() and is_english and "." not in (inner := line[:-1]) and "?" not in inner and "!" not in inner:
            sentences.append(line)  # As many lines are, and far sooner known.
            continue
        parts = segment(language, line) if len(line) <= _STRETCH else _split_long_line(line, language)
        if len(parts) > 1:
            before = " "
            for part in parts:  # Nearly every cut is just after the spaces between two words, and needs no mending.
                if before != " " or not part or part[0].isspace():
                    parts = _mended(line, parts) if "".join(parts) == line else [line]
                    break
                before = part[-1]
        sentences += parts
    if sentences:
        sentences[-1] += space[:-1]
    return sentences


def _checked_segments(language: str, text: str) -> list[str]:
    try:
        parts: list[str] = sentencex.segment(language, text)
    except BaseException as error:
        _require_panic(error)
        return [text]  # One odd line must not stop a job that has run for hours.
    return parts if "".join(parts) == text else [text]  # sentencex does not promise to keep every character.


def _require_panic(error: BaseException) -> None:
    if type(error).__name__ != "PanicException":  # Rust's panic has no class that can be imported.
        raise error


def _split_long_line(line: str, language: str) -> list[str]:
    ends, start = [0], 0
    while len(line) - start > _STRETCH:
        end, trusted = start, start + _STRETCH - _LOOKAHEAD
        for part in _checked_segments(language, line[start : start + _STRETCH]):
            if end + len(part) > trusted:
                break
            end += len(part)
            ends.append(end)
        # Go on from the last sentence end or, inside a very long sentence, from the start of a word.
        start = end if end - start >= _LOOKAHEAD else line.rfind(" ", trusted - _LOOKAHEAD, trusted) + 1 or trusted
    for part in _checked_segments(language, line[start:]):
        start += len(part)
        ends.append(start)
    return [line[first:last] for first, last in itertools.pairwise(ends)]


def _mended(line: str, parts: list[str]) -> list[str]:
    """Give each sentence the closing marks and white space that follow it. sentencex leaves some to the next."""
    sentences, start = [], 0
    for end in itertools.accumulate(map(len, parts)):
        if end > start and not (line.startswith(_NO_START, end) and line[end - 1] != " "):
            end = trailer.end() if (trailer := _TRAILER.match(line, end)) else end
            sentences.append(line[start:end])
            start = end
    return sentences
