"""Chooses the language that `gapsum corpus` keeps, and tells the user which others it has removed."""

from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.records import CorpusFile
from gapsum.text.language import ENGLISH, announce_language, code_of_label
from tokenizer.language import language_of_corpus

_LANGUAGES_SHOWN = 5


def default_language_to_keep(files: Sequence[CorpusFile]) -> str:
    """Return English, or "any" if some input is known to be filtered to another language.

    Filtering that again would lose the languages and scripts that py3langid lacks or confuses.
    """
    stored = language_of_corpus(files)
    known_languages = {stored.code} if stored else {file.language for file in files if file.language}
    if other_languages := sorted(known_languages - {ENGLISH}):
        announce_language("any", f"since input is already filtered to {', '.join(other_languages)}")
        return "any"
    return ENGLISH


def describe_other_languages(counts: Mapping[str, Any], language: str) -> str:
    """Return the languages of the pages that were not in `language` and the remedy, or "" if none was counted.

    `counts` are those of a corpus's manifest.
    """
    pages_by_label: dict[str, int] = counts["removed"].get("language", {}).get("languages", {})
    if not pages_by_label:
        return ""
    commonest = next(iter(pages_by_label))
    remedy = "--language any keeps all."
    if code_of_label(commonest) == commonest:
        remedy = f"--language {commonest} keeps that language instead, and {remedy}"
    return f"Only pages in {language} are kept, and those removed are in {list_languages(pages_by_label)}. {remedy}"


def list_languages(pages_by_label: Mapping[str, int]) -> str:
    """Return the first languages with their numbers of pages, such as "de (120), fr (3)"."""
    shown = [f"{label} ({pages:,})" for label, pages in pages_by_label.items()][:_LANGUAGES_SHOWN]
    others = len(pages_by_label) - len(shown)
    return ", ".join(shown) + (f" and {others:,} more" if others else "")


def is_mostly_in_other_languages(counts: Mapping[str, Any]) -> bool:
    """Return whether more pages were removed for their language than were kept."""
    return counts["removed"].get("language", {}).get("count", 0) > counts["documents"]
