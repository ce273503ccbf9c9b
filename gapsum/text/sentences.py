"""Splits text into sentences, in any script."""

import itertools
import re
from collections.abc import Callable

import sentencex

from gapsum.runtime.errors import GapsumError
from gapsum.text.marks import non_ascii_characters, normalize_marks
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

# Without such a character, only ".", "?" and "!" end an English sentence.
_UNUSUAL_CHARACTER = re.compile(r"[^\w\s‘’“”–—£€]")
_SPACED_LINE = re.compile(r"[^\n]+\s*")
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
    non_ascii = non_ascii_characters(text)
    simplified = normalize_marks(text, language, non_ascii)
    has_plain_stops = language == "en" and not _UNUSUAL_CHARACTER.search(non_ascii)
    return attach_numbers(_cut_like(text, simplified, language, has_plain_stops), text)


def _cut_like(text: str, simplified: str, language: str, has_plain_stops: bool) -> list[str]:
    """Cut `text` where the lines and sentences of `simplified` end. Both texts are equally long."""
    stripped = simplified.lstrip()
    try:
        sentences = _split_lines(stripped, language, has_plain_stops, sentencex.segment)
    except BaseException as error:
        _raise_unless_panic(error)
        sentences = []
    if sum(map(len, sentences)) != len(stripped):  # Checking every line would take a twentieth of the time.
        sentences = _split_lines(stripped, language, has_plain_stops, _segment_safely)
    if simplified == text:
        return sentences
    ends = itertools.accumulate(map(len, sentences), initial=len(text) - len(text.lstrip()))
    return [text[first:last] for first, last in itertools.pairwise(ends)]


def _split_lines(
    text: str, language: str, has_plain_stops: bool, segment: Callable[[str, str], list[str]]
) -> list[str]:
    """Split each line into sentences with `segment`, and give each sentence the white space after it.

    `has_plain_stops` says that only ".", "?" and "!" can end a sentence in this text.
    """
    sentences: list[str] = []
    is_english = language == "en"
    for spaced_line in _SPACED_LINE.findall(text):
        line = spaced_line.rstrip()
        if has_plain_stops or (is_english and line.isascii()):
            inner = line.rstrip('"”')[:-1]
            if "." not in inner and "?" not in inner and "!" not in inner:
                sentences.append(spaced_line)  # Many lines are one sentence, and this is far faster than sentencex.
                continue
        parts = segment(language, line) if len(line) <= _CHUNK_LENGTH else _split_long_line(line, language)
        if len(parts) > 1:
            previous_character = " "
            for part in parts:  # Nearly every cut is just after the spaces between two words, and needs no repair.
                if previous_character != " " or not part or part[0].isspace():
                    parts = _repair_cuts(line, parts) if "".join(parts) == line else [line]
                    break
                previous_character = part[-1]
        sentences += parts or [line]
        sentences[-1] += spaced_line[len(line) :]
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
