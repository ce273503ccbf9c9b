"""Splits text into sentences, in any script."""

import itertools
import re

import sentencex

from gapsum.runtime.errors import GapsumError
from gapsum.text.marks import non_ascii_characters, normalize_marks
from gapsum.text.numbering import attach_numbers
from gapsum.text.stops.names import is_part_of_name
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
_NEVER_STARTS_SENTENCE = "@—"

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
    bounds = _sentence_bounds(simplified, language, has_plain_stops)
    return attach_numbers([text[start:end] for start, end in itertools.pairwise(bounds)], text)


def _sentence_bounds(text: str, language: str, has_plain_stops: bool) -> list[int]:
    """Return where each sentence starts, and then where the text ends.

    `has_plain_stops` says that only ".", "?" and "!" can end a sentence in this text.
    """
    bounds = []
    is_english = language == "en"
    next_line_start = len(text) - len(text.lstrip())
    for spaced_line in _SPACED_LINE.findall(text, next_line_start):
        line_start, next_line_start = next_line_start, next_line_start + len(spaced_line)
        bounds.append(line_start)
        line = spaced_line.rstrip()
        if has_plain_stops or (is_english and line.isascii()):
            inner = line.rstrip('"”')[:-1]
            if "." not in inner and "?" not in inner and "!" not in inner:
                continue  # Many lines are one sentence, and this test is far faster than sentencex.
        start, length = 0, len(line)
        for cut in _find_cuts(line, language) if length <= _CHUNK_LENGTH else _find_cuts_in_chunks(line, language):
            if not start < cut < length:
                continue
            if line[cut - 1] != " " or line[cut].isspace():  # Most cuts are just after the spaces between two words.
                if _continues_sentence(line, cut):
                    continue
                # sentencex leaves some closing marks and white space to the next sentence.
                if trailer := _CLOSERS_AND_SPACE.match(line, cut):
                    cut = trailer.end()
                    if cut == length:
                        break
            bounds.append(line_start + cut)
            start = cut
    return [*bounds, len(text)]


def _continues_sentence(line: str, cut: int) -> bool:
    """Return whether a sentence goes on at a cut that has no space before it, as in ".@name" and "ASP.NET"."""
    if line[cut] in _NEVER_STARTS_SENTENCE:
        return True
    return line[cut - 1] == "." and line[cut].isalpha() and is_part_of_name(line, cut - 1)


def _find_cuts(text: str, language: str) -> list[int]:
    """Return the positions at which sentencex cuts the text. There are none if it fails."""
    try:
        ends = list(itertools.accumulate(map(len, sentencex.segment(language, text))))
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's panic has no class that can be imported.
            raise
        return []  # One odd line must not stop a job that has run for hours.
    return ends if ends and ends.pop() == len(text) else []  # sentencex does not promise to keep every character.


def _find_cuts_in_chunks(line: str, language: str) -> list[int]:
    """Return the cuts of a long line, and show sentencex only one chunk of it at a time."""
    cuts, start = [], 0
    while len(line) - start > _CHUNK_LENGTH:
        chunk = line[start : start + _CHUNK_LENGTH]
        trusted_end = start + _CHUNK_LENGTH - _LOOKAHEAD
        cuts += [start + cut for cut in _find_cuts(chunk, language) if start + cut <= trusted_end]
        # Go on from the last sentence end or, inside a very long sentence, from the start of a word.
        if cuts and cuts[-1] - start >= _LOOKAHEAD:
            start = cuts[-1]
        else:
            last_space = line.rfind(" ", trusted_end - _LOOKAHEAD, trusted_end)
            start = last_space + 1 if last_space >= 0 else trusted_end
    return cuts + [start + cut for cut in _find_cuts(line[start:], language)]
