"""Read the text around a number that changes its meaning: a sign, a currency and a comparator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import regex

# This lists the ways to write each currency. Some, such as "$", "dollar" and "¥", may mean several currencies.
_CURRENCY_NAMES = {
    "USD": "$, dollar, us$, us dollar, u.s. dollar, american dollar",
    "AUD": "$, dollar, a$, au$, australian dollar",
    "CAD": "$, dollar, c$, ca$, canadian dollar",
    "HKD": "$, dollar, hk$, hong kong dollar",
    "NZD": "$, dollar, nz$, new zealand dollar",
    "SGD": "$, dollar, s$, singapore dollar",
    "BRL": "r$, reais",
    "MXN": "$, peso",
    "EUR": "€, euro",
    "GBP": "£, pound, sterling",
    "JPY": "¥, ￥, yen",
    "CNY": "¥, ￥, yuan, rmb, renminbi",
    "INR": "₹, rs, rs., rupee",
    "RUB": "₽, rouble, ruble",
    "KRW": "₩",
    "CHF": "franc, swiss franc",
    "SEK": "kr, krona, kronor",
    "NOK": "kr, krone, kroner",
    "DKK": "kr, krone, kroner",
    "PLN": "zł, zloty",
    "ZAR": "rand",
    "BTC": "₿, bitcoin",
    "cent": "¢, cent",
    "pence": "penny",
}
_CURRENCY_SPELLINGS = {code: {code.lower(), *names.split(", ")} for code, names in _CURRENCY_NAMES.items()}
_ALL_CURRENCY_SPELLINGS = set[str]().union(*_CURRENCY_SPELLINGS.values())


class _ComparatorPatterns(NamedTuple):
    """Holds the regular expressions for a comparator that stands before a number, and for one after it."""

    before: str
    after: str = ""


# If two comparators match, the earlier one in this table counts.
_COMPARATORS = {
    "≥": _ComparatorPatterns(before=r"≥|⩾|≧|>="),
    "≤": _ComparatorPatterns(
        before=r"≤|⩽|≦|<=|at most|up to|(?:no|not) more than|maximum of",
        after=r" or (?:less|fewer)| (?:or|and) (?:younger|below|under)",
    ),
    "≠": _ComparatorPatterns(before=r"≠|!="),
    "at least": _ComparatorPatterns(
        before=r"at least|(?:no|not) (?:less|fewer) than|minimum of",
        after=r"\+(?! ?\d)| or more| (?:or|and) (?:older|above|over)",
    ),
    # The ">" of an HTML tag or an arrow is no comparator.
    ">": _ComparatorPatterns(before=r"(?<!</?[a-z][^<>\n]{0,200}|[-=>])[>＞]|&gt;"),
    "<": _ComparatorPatterns(before=r"[<＜]|&lt;|under|below|(?:less|fewer|lower|younger|smaller|shorter) than"),
    "more than": _ComparatorPatterns(before=r"above|in excess of|(?:more|greater|higher|older|larger|longer) than"),
    "over": _ComparatorPatterns(before=r"over"),
}
# This is the name of the regex group that matches each comparator.
_COMPARATOR_GROUPS = {comparator: f"comparator{index}" for index, comparator in enumerate(_COMPARATORS)}

_LOWER_BOUNDS = {">", "more than", "over", "≥", "at least"}
# For each comparator in a document, these are the comparators that a summary may use. "=" stands for none.
# Prose often drops a lower bound, and the "over" in "over 5 years" need not be a bound at all.
_IMPLIED_COMPARATORS = {
    "=": {"=", "≥", "at least", "≤", "over"},
    "≥": {"≥", "at least"},
    "at least": {"≥", "at least", "="},
    ">": _LOWER_BOUNDS,
    "more than": _LOWER_BOUNDS | {"="},
    "over": _LOWER_BOUNDS | {"="},
    "≤": {"≤"},
    "<": {"<", "≤"},
    "≠": {"≠"},
}


def _compile(pattern: str, *, ends_at_number: bool = False) -> regex.Pattern[str]:
    """Compile a pattern in which `\\L<currencies>` is any currency. With `ends_at_number`, it matches backwards."""
    flags = regex.IGNORECASE
    if ends_at_number:
        flags |= regex.REVERSE
    return regex.compile(pattern, flags, currencies=_ALL_CURRENCY_SPELLINGS, ignore_unused=True)


def _any_comparator(side: Literal["before", "after"]) -> str:
    """Return a pattern for any comparator on one side of a number, with a named group for each."""
    alternatives = []
    for comparator, patterns in _COMPARATORS.items():
        if pattern := getattr(patterns, side):
            alternatives.append(f"(?P<{_COMPARATOR_GROUPS[comparator]}>{pattern})")
    return "|".join(alternatives)


_WORD_EDGE = r"(?:(?<!\p{Latin})|(?!\p{Latin}))"
_CURRENCY = rf"{_WORD_EDGE}(?P<currency>\L<currencies>|\p{{Sc}})"
_HYPHEN = r"[-\u2010-\u2013\ufe63\uff0d]"
# The hyphens in "5-10", "COVID-19", "+/-3" and "--" are not minus signs.
_MINUS = rf"(?P<minus>(?<![\p{{Latin}}\p{{Cyrillic}}\p{{Greek}}\d%)/–-]|[\d%] ){_HYPHEN}|− ?|\b(?:minus|negative) )"
# Such a dash may or may not be a minus sign, as in tokenized text or a row of figures.
_DASH = r"(?P<dash>(?<!\w)[-–] ?)"
_SIGN = rf"(?:{_MINUS}|{_DASH}|\+)"
_COMPARATOR_BEFORE = rf"(?:{_WORD_EDGE}(?:{_any_comparator('before')})(?: the age of| age)?(?:\s*|(?<=under|over)-))"
_COMPARATOR_AFTER = rf"(?:(?: years)?(?:{_any_comparator('after')}){_WORD_EDGE}(?! than))"
# The sign may stand on either side of the currency: "-$5" or "$-5".
_CURRENCY_BEFORE = rf"(?:{_CURRENCY}\s?{_SIGN}?)"
_CURRENCY_AFTER = rf"(?:[\s-]?{_CURRENCY}s?{_WORD_EDGE}(?! ?\d))"
_BEFORE = _compile(rf"{_COMPARATOR_BEFORE}?{_SIGN}?{_CURRENCY_BEFORE}?", ends_at_number=True)
_AFTER = _compile(rf"{_CURRENCY_AFTER}?{_COMPARATOR_AFTER}?")
_NAMED_CURRENCY = _compile(rf"{_CURRENCY}s?{_WORD_EDGE}")
# "Fell 3%" and "a 3% fall" may both be written "-3%", but "fell to 3%" may not.
_FALLING = (
    r"\b(?:fell|fall(?:s|en|ing)?|drop(?:s|ped)?|(?:declin|decreas|reduc)\w+|contract(?:ed|ion)|shr[aui]nk|down"
    r"|los[st]|losses|deficit|lower|below zero)\b"
)
_FALLING_BEFORE = _compile(rf"{_FALLING}(?: (?:by|of))? ", ends_at_number=True)
_FALLING_AFTER = _compile(rf"(?: degrees| ?°[CF]?)? {_FALLING}")


@dataclass(frozen=True)
class Qualifiers:
    """Holds the sign, the currency and the comparator of one number."""

    # The span covers the number and its qualifiers.
    start: int
    end: int
    # This has both "+" and "-" if the text leaves the sign open.
    signs: frozenset[str]
    # This is the currency as written, in lower case, or "" if there is none.
    currency: str
    comparator: str

    @classmethod
    def around(cls, text: str, start: int, end: int) -> Self:
        """Read the qualifiers of the number at `text[start:end]`."""
        before = _BEFORE.match(text, 0, start)
        after = _AFTER.match(text, end)
        assert before and after  # Every part of both patterns is optional.

        if before["minus"]:
            signs = {"-"}
        elif before["dash"] or _describes_a_fall(text, before.start(), after.end()):
            signs = {"+", "-"}
        else:
            signs = {"+"}
        currency = before["currency"] or after["currency"] or ""
        return cls(before.start(), after.end(), frozenset(signs), currency.lower(), _matched_comparator(before, after))

    def follows_from(self, source: Self, document_currencies: Iterable[str]) -> bool:
        """Return whether a summary may use these qualifiers for a value that its document gives with `source`.

        A summary may leave the currency out. If the document leaves it out, as in a table, the summary may use any
        currency that the document names elsewhere.
        """
        if self.signs.isdisjoint(source.signs) or self.comparator not in _IMPLIED_COMPARATORS[source.comparator]:
            return False
        may_be_a_weight = self.currency == "pound" and not source.currency
        if not self.currency or may_be_a_weight:
            return True
        allowed_currencies = [source.currency] if source.currency else document_currencies
        return any(_currency_codes(self.currency) & _currency_codes(currency) for currency in allowed_currencies)


def currencies_in(text: str) -> set[str]:
    """Return each currency that a text names, as it is written there but in lower case."""
    return {match["currency"].lower() for match in _NAMED_CURRENCY.finditer(text)}


def _describes_a_fall(text: str, start: int, end: int) -> bool:
    """Return whether a word such as "fell" or "loss" stands next to the number at `text[start:end]`."""
    return bool(_FALLING_BEFORE.match(text, 0, start) or _FALLING_AFTER.match(text, end))


def _matched_comparator(before: regex.Match[str], after: regex.Match[str]) -> str:
    """Return the comparator that was matched on either side of a number, or "=" if there is none."""
    groups_before, groups_after = before.groupdict(), after.groupdict()
    for comparator, group in _COMPARATOR_GROUPS.items():
        if groups_before.get(group) or groups_after.get(group):
            return comparator
    return "="


def _currency_codes(currency: str) -> set[str]:
    """Return the codes of all currencies that a spelling may mean. A symbol that the table lacks is its own code."""
    codes = {code for code, spellings in _CURRENCY_SPELLINGS.items() if currency in spellings}
    return codes or {currency}
