"""Decides what is kept of a page, by the rules that need no other page."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from gapsum.records import read_lines
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import likeliest_label
from gapsum.text.ruby import without_ruby
from gapsum.text.words import words
from pretrain.corpora.c4 import apply_c4_rules
from pretrain.corpora.pages import Page, import_crawl_library
from pretrain.corpora.settings import CorpusSettings

_LANGUAGE_SAMPLE_CHARACTERS = 3000


@dataclass(frozen=True)
class PageRules:
    """Holds the filters' settings, with the lists already read, so that the workers need not see their files."""

    language: str
    min_words: int
    c4_rules: bool
    domains: tuple[str, ...] | None
    bad_words: tuple[str, ...]

    @classmethod
    def from_settings(cls, settings: CorpusSettings, language: str) -> "PageRules":
        """Read the lists of domains and bad words, and normalize their entries. `language` is the one to keep."""
        domains = {_host(line).removeprefix("www.") for line in _read_list(settings.domains, settings.encoding)}
        bad_lines = _read_list(settings.bad_words, settings.encoding)
        phrases = {" ".join(words(line, language)) for line in bad_lines} - {""}
        return cls(
            language=language,
            min_words=settings.min_words,
            c4_rules=settings.c4_rules,
            domains=tuple(sorted(domains)) if domains else None,
            bad_words=tuple(sorted(phrases)),
        )


def _read_list(path: str | None, encoding: str) -> list[str]:
    """Return the lines of a list that are neither blank nor comments."""
    if path is None:
        return []
    lines = map(str.strip, read_lines(path, encoding=encoding))
    entries = [line for line in lines if line and not line.startswith("#")]
    if not entries:
        raise GapsumError(f"{path} has no entries. Write one on each line.")
    return entries


def _host(url: str) -> str:
    """Return the host of a URL or of a bare domain, or "" if there is none."""
    try:
        host = urlsplit(url if "//" in url else f"//{url}").hostname
    except ValueError:
        return ""
    return host.strip("*.") if host else ""


@dataclass(frozen=True)
class Verdict:
    """Holds a page's cleaned text and its words, or the rule that removes the page."""

    text: str
    words: Sequence[str] = ()
    removed_by: str | None = None
    # The language that was found in a page which is removed for it.
    language: str | None = None


class PageFilter:
    """Applies the rules to one page at a time."""

    def __init__(self, rules: PageRules) -> None:
        self._rules = rules
        self._domains = frozenset(rules.domains or ())
        self._phrases = frozenset(tuple(phrase.split()) for phrase in rules.bad_words)
        self._phrase_starts = {phrase[0] for phrase in self._phrases}
        self._phrase_lengths = {len(phrase) for phrase in self._phrases}

    def __call__(self, page: Page) -> Verdict:
        """Judge a page. The cheapest rules come first, and a page counts for the first rule that removes it."""
        rules = self._rules
        if page.unusable:
            return Verdict("", removed_by=page.unusable)
        if rules.domains and not self._is_allowed(page.url):
            return Verdict(page.content if isinstance(page.content, str) else "", removed_by="domain")
        text = page.content if isinstance(page.content, str) else _main_text(page.html())
        text = text.strip()
        if not text:
            return Verdict("", removed_by="no text")
        if rules.language != "any":
            language = likeliest_label(text[:_LANGUAGE_SAMPLE_CHARACTERS])
            if language != rules.language:
                return Verdict(text, removed_by="language", language=language)
        if rules.c4_rules:
            kept_text, rule = apply_c4_rules(text, "en" if rules.language == "any" else rules.language)
            if rule:
                return Verdict(text, removed_by=rule)
            text = kept_text
        text_words = words(text, rules.language)
        if len(text_words) < rules.min_words:
            return Verdict(text, removed_by="too short")
        if self._has_bad_words(text_words):
            return Verdict(text, text_words, removed_by="bad words")
        return Verdict(text, text_words)

    def _is_allowed(self, url: str) -> bool:
        """Return whether the URL's host is one of the domains, or a subdomain of one."""
        labels = _host(url).split(".")
        return any(".".join(labels[start:]) in self._domains for start in range(len(labels)))

    def _has_bad_words(self, text_words: Sequence[str]) -> bool:
        """Return whether any of the bad words or phrases occurs in the text."""
        if not self._phrases:
            return False
        starts = (index for index, word in enumerate(text_words) if word in self._phrase_starts)
        candidates = (text_words[start : start + length] for start in starts for length in self._phrase_lengths)
        return any(tuple(candidate) in self._phrases for candidate in candidates)


def _main_text(html: str) -> str:
    """Return a page's text without its navigation, comments and tables."""
    extract = import_crawl_library("trafilatura").extract
    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    try:
        return extract(without_ruby(html), include_comments=False, include_tables=False, fast=True) or ""
    except Exception:  # One odd page must not end a job of days. It is counted as having no text.
        return ""
