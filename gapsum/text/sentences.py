"""Splits text into sentences, in any script."""

import itertools
import re
from collections.abc import Callable

import sentencex

from gapsum.runtime.errors import GapsumError
from gapsum.text.marks import normalize_marks
from gapsum.text.numbering import attach_numbers
from gapsum.text.wrapping import join_wrapped_lines

# These are ISO 639-1, and the three-letter codes of multilingual C4. sentencex would take any code as English.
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

_CLOSERS_AND_SPACE = re.compile(r"""(?<=\S)["')\]}”’»」』）]+\s*|\s+""")
_NEVER_STARTS_SENTENCE = ("@", "—")  # Straight after a full stop these continue the sentence, as in ".@name".

# sentencex takes quadratic time on Chinese and on unclosed quotes, so it sees a long line one chunk at a time.
_CHUNK_LENGTH = 2048
# A sentence end this near the end of a chunk is judged again in the next, with the text that follows it.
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
    simplified = normalize_marks(_with_plain_spaces(text))
    return attach_numbers(_cut_like(text, simplified, language), text)


def _with_plain_spaces(text: str) -> str:
    """Return a text of the same length in which all white space is ASCII, and each line break is a line feed."""
    if text.isascii():
        return text.replace("\r", "\n")
    for unusual_space, plain_space in _PLAIN_SPACES.items():
        if unusual_space in text:
            text = text.replace(unusual_space, plain_space)
    return text


def _cut_like(text: str, simplified: str, language: str) -> list[str]:
    """Cut `text` where the lines and sentences of `simplified` end. Both texts are equally long."""
    stripped = simplified.lstrip()
    try:
        sentences = _split_lines(stripped, language, sentencex.segment)
    except BaseException as error:
        _raise_unless_panic(error)
        sentences = []
    if sum(map(len, sentences)) != len(stripped):  # Checking every line would take a twentieth of the time.
        sentences = _split_lines(stripped, language, _segment_safely)
    if simplified == text:
        return sentences
    ends = itertools.accumulate(map(len, sentences), initial=len(text) - len(text.lstrip()))
    return [text[first:last] for first, last in itertools.pairwise(ends)]


def _split_lines(text: str, language: str, segment: Callable[[str, str], list[str]]) -> list[str]:
    """Split each line into sentences with `segment`, and give each sentence the white space after it."""
    sentences: list[str] = []
    pending_space = ""  # This white space goes to the last sentence as soon as another line follows.
    is_english = language == "en"
    for raw_line in text.split("\n"):  # This is several times faster than a pattern.
        line = raw_line.lstrip()
        if line is not raw_line:
            pending_space += raw_line[: len(raw_line) - len(line)]
        if not line:
            pending_space += "\n"
            continue
        if sentences:
            sentences[-1] += pending_space
        pending_space = "\n"
        if is_english and line.isascii():
            inner = line[:-1]
            if "." not in inner and "?" not in inner and "!" not in inner:
                sentences.append(line)  # Many lines are one sentence, and this test is far faster than sentencex.
                continue
        parts = segment(language, line) if len(line) <= _CHUNK_LENGTH else _split_long_line(line, language)
        if len(parts) > 1:
            previous_character = " "
            for part in parts:  # Nearly every cut is just after the spaces between two words, and needs no repair.
                if previous_character != " " or not part or part[0].isspace():
                    parts = _repair_cuts(line, parts) if "".join(parts) == line else [line]
                    break
                previous_character = part[-1]
        sentences += parts
    if sentences:
        sentences[-1] += pending_space[:-1]
    return sentences


def _segment_safely(language: str, text: str) -> list[str]:
    """Return the sentences that sentencex finds, or the whole text if it panics or changes a character."""
    try:
        parts: list[str] = sentencex.segment(language, text)
    except BaseException as error:
        _raise_unless_panic(error)
        return [text]  # One odd line must not stop a job that has run for hours.
    return parts if "".join(parts) == text else [text]  # sentencex does not promise to keep every character.


def _raise_unless_panic(error: BaseException) -> None:
    """Raise the error again, unless it is a panic in the Rust code of sentencex."""
    if type(error).__name__ != "PanicException":  # Rust's panic has no class that can be imported.
        raise error


def _split_long_line(line: str, language: str) -> list[str]:
    """Split a long line into sentences, and show sentencex only one chunk of it at a time."""
    ends, start = [0], 0
    while len(line) - start > _CHUNK_LENGTH:
        end, trusted_end = start, start + _CHUNK_LENGTH - _LOOKAHEAD
        for part in _segment_safely(language, line[start : start + _CHUNK_LENGTH]):
            if end + len(part) > trusted_end:
                break
            end += len(part)
            ends.append(end)
        # Go on from the last sentence end or, inside a very long sentence, from the start of a word.
        if end - start >= _LOOKAHEAD:
            start = end
        else:
            last_space = line.rfind(" ", trusted_end - _LOOKAHEAD, trusted_end)
            start = last_space + 1 if last_space >= 0 else trusted_end
    for part in _segment_safely(language, line[start:]):
        start += len(part)
        ends.append(start)
    return [line[first:last] for first, last in itertools.pairwise(ends)]


def _repair_cuts(line: str, parts: list[str]) -> list[str]:
    """Give each sentence the closing marks and white space that follow it. sentencex leaves some to the next."""
    sentences, start = [], 0
    for end in itertools.accumulate(map(len, parts)):
        if end > start and not (line.startswith(_NEVER_STARTS_SENTENCE, end) and line[end - 1] != " "):
            trailer = _CLOSERS_AND_SPACE.match(line, end)
            if trailer:
                end = trailer.end()
            sentences.append(line[start:end])
            start = end
    return sentences
