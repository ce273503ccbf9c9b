"""Applies the C4 corpus's rules for lines and pages, in any script. ASCII text is judged exactly as in C4."""

import re

import regex

from gapsum.text.sentences import split_sentences
from gapsum.text.words import UNSPACED_SCRIPTS, count_dictionary_words, without_ignorable

_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_NOTICES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_MIN_LINE_WORDS, _MIN_SENTENCES, _MAX_WORD_LENGTH = 5, 3, 1000

_ELLIPSES = ("...", "。。。", "．．．", "۔۔۔")
# This pattern is matched backwards from the end of a line.
_SENTENCE_END = regex.compile(
    r"""(?:
        \p{Sentence_Terminal}
        | [།༎] | ፡፡                                     # Unicode does not count these Tibetan and Ethiopic stops.
        | [৷෴]                                          # Nor does it count Bengali's other danda, or Sinhala's stop.
        | \p{Greek}\W*[;\u037e]                         # This is the Greek question mark.
        | [\p{Armenian}\p{Ethiopic}]\W*:                # ASCII is often typed for these scripts' stops,
        | [\p{Devanagari}\p{Bengali}\p{Gurmukhi}\p{Oriya}]\s*\|    # and for the danda.
        | [\p{Thai}\p{Lao}]                             # These scripts need no stop.
        | ["”」』] | «.+» | ».+« | „.+“                  # A quotation needs none either, but a lone » is an arrow.
    )
    (?:\s*[[\p{Quotation_Mark}\p{Close_Punctuation}]--\p{ASCII}])*""",
    regex.VERBOSE | regex.REVERSE | regex.VERSION1,
)
_BETWEEN_WORDS = regex.compile(rf"[\s{UNSPACED_SCRIPTS}]+")


def apply_c4_rules(text: str, language: str) -> tuple[str, str | None]:
    """Return the lines that C4 keeps (Raffel et al., 2020), and the rule that removes the whole page, if one does."""
    kept = []
    for line in _CITATION.sub("", text).split("\n"):
        line = line.strip()
        if not _ends_sentence(line) or count_dictionary_words(line) < _MIN_LINE_WORDS:
            continue
        lowered = line.lower()
        if "lorem ipsum" in lowered:
            return "", "C4: lorem ipsum"
        if "javascript" in lowered or _has_overlong_word(line):
            continue
        if "{" in line:
            return "", "C4: curly bracket"
        if not any(notice in lowered for notice in _NOTICES):
            kept.append(line)
    text = "\n".join(kept)
    if len(split_sentences(text, language)) < _MIN_SENTENCES:
        return text, "C4: too few sentences"
    return text, None


def _ends_sentence(line: str) -> bool:
    """Return whether a line ends as a sentence or a quotation does."""
    line = without_ignorable(line).rstrip()
    return not line.endswith(_ELLIPSES) and _SENTENCE_END.match(line) is not None


def _has_overlong_word(line: str) -> bool:
    """Return whether a line has a very long run of characters, in a script that puts spaces between its words."""
    return len(line) > _MAX_WORD_LENGTH and max(map(len, _BETWEEN_WORDS.split(line))) > _MAX_WORD_LENGTH
