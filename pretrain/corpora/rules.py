"""What is kept of one page, judged by itself."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from gapsum.records import read_lines
from gapsum.runtime.errors import GapsumError
from gapsum.text.rules import TEXT_RULES
from gapsum.text.sentences import split_sentences
from gapsum.text.words import words
from pretrain.corpora.pages import Page, crawl_library
from pretrain.corpora.settings import CorpusSettings

_LANGUAGE_SAMPLE = 3000
_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_LINE_ENDS = (".", "!", "?", '"', "”", "。", "！", "？", "।", "؟")
_NOTICES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_LEAST_LINE_WORDS, _LEAST_SENTENCES, _LONGEST_WORD = 5, 3, 1000


@dataclass(frozen=True)
class PageFilter:
    language: str
    min_words: int
    c4_rules: bool
    domains: tuple[str, ...] | None
    bad_words: tuple[str, ...]
    text_rules: int = TEXT_RULES

    @classmethod
    def of(cls, settings: CorpusSettings, text_rules: int = TEXT_RULES) -> "PageFilter":
        domains = tuple(sorted({_host(line).removeprefix("www.") for line in _entries(settings.domains)}))
        phrases = tuple(sorted({" ".join(words(line, text_rules)) for line in _entries(settings.bad_words)} - {""}))
        return cls(settings.language, settings.min_words, settings.c4_rules, domains or None, phrases, text_rules)


def _entries(path: str | None) -> list[str]:
    if path is None:
        return []
    if not (entries := [line for line in map(str.strip, read_lines(path)) if line and not line.startswith("#")]):
        raise GapsumError(f"{path} has no entries. Write one on each line.")
    return entries


def _host(url: str) -> str:
    try:
        return (urlsplit(url if "//" in url else f"//{url}").hostname or "").strip("*.")
    except ValueError:
        return ""


@dataclass(frozen=True)
class Verdict:
    text: str
    words: Sequence[str] = ()
    removed_by: str | None = None


class Judge:
    def __init__(self, rules: PageFilter) -> None:
        self._rules, self._domains = rules, frozenset(rules.domains or ())
        self._phrases = frozenset(tuple(phrase.split()) for phrase in rules.bad_words)
        self._phrase_starts, self._phrase_sizes = {it[0] for it in self._phrases}, {len(it) for it in self._phrases}
        self._classify = None if rules.language == "any" else crawl_library("py3langid").classify

    def __call__(self, page: Page) -> Verdict:
        """The cheapest rules come first, and a page counts for the first that removes it."""
        rules = self._rules
        if page.unusable:
            return Verdict("", removed_by=page.unusable)
        if rules.domains and not self._is_allowed(page.url):
            return Verdict(page.content if isinstance(page.content, str) else "", removed_by="domain")
        text = whole = (page.content if isinstance(page.content, str) else _main_text(page.html())).strip()
        if not text:
            return Verdict("", removed_by="no text")
        if self._classify and self._classify(text[:_LANGUAGE_SAMPLE])[0] != rules.language:
            return Verdict(text, removed_by="language")
        if rules.c4_rules:
            text, rule = c4_cleaned(text, "en" if rules.language == "any" else rules.language, rules.text_rules)
            if rule:
                return Verdict(whole, removed_by=rule)
        if len(found := words(text, rules.text_rules)) < rules.min_words:
            return Verdict(text, removed_by="too short")
        return Verdict(text, found, "bad words" if self._has_bad_words(found) else None)

    def _is_allowed(self, url: str) -> bool:
        labels = _host(url).split(".")
        return any(".".join(labels[start:]) in self._domains for start in range(len(labels)))

    def _has_bad_words(self, found: Sequence[str]) -> bool:
        starts = (place for place, word in enumerate(found) if word in self._phrase_starts) if self._phrases else ()
        return any(tuple(found[at : at + size]) in self._phrases for at in starts for size in self._phrase_sizes)


def _main_text(page: str) -> str:
    extract = crawl_library("trafilatura").extract
    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    try:
        return extract(page, include_comments=False, include_tables=False, fast=True) or ""
    except Exception:  # One odd page must not end a job of days. It is counted as having no text.
        return ""


def c4_cleaned(text: str, language: str, text_rules: int = TEXT_RULES) -> tuple[str, str | None]:
    """The lines that C4 keeps (Raffel et al., 2020), and the rule that removes the whole page, if one does."""
    kept = []
    for line in _CITATION.sub("", text).split("\n"):
        line = line.strip()
        if not line.endswith(_LINE_ENDS) or line.endswith("...") or len(words(line, text_rules)) < _LEAST_LINE_WORDS:
            continue
        lowered = line.lower()
        if "lorem ipsum" in lowered:
            return "", "C4: lorem ipsum"
        if "javascript" in lowered or max(map(len, line.split())) > _LONGEST_WORD:
            continue
        if "{" in line:
            return "", "C4: curly bracket"
        if not any(notice in lowered for notice in _NOTICES):
            kept.append(line)
    text = "\n".join(kept)
    return text, "C4: too few sentences" if len(
        split_sentences(text, language, text_rules)
    ) < _LEAST_SENTENCES else None
