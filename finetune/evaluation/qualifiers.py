"""What stands around a number and changes its meaning: a sign, a currency and a comparator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import regex

# A code, and the ways to write that currency. "$", "dollars" and "¥" may mean several.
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
_SPELLINGS = {code: {code.lower(), *names.split(", ")} for code, names in _CURRENCY_NAMES.items()}
_ALL_SPELLINGS = set[str]().union(*_SPELLINGS.values())

# Each comparator, with its spellings before a number and after it. Of two that match, the earlier counts.
_COMPARATORS = {
    "≥": (r"≥|⩾|≧|>=", ""),
    "≤": (
        r"≤|⩽|≦|<=|at most|up to|(?:no|not) more than|maximum of",
        r" or (?:less|fewer)| (?:or|and) (?:younger|below|under)",
    ),
    "≠": (r"≠|!=", ""),
    "at least": (
        r"at least|(?:no|not) (?:less|fewer) than|minimum of",
        r"\+(?! ?\d)| or more| (?:or|and) (?:older|above|over)",
    ),
    # The ">" of a tag or an arrow is no comparator.
    ">": (r"(?<!</?[a-z][^<>\n]{0,200}|[-=>])[>＞]|&gt;", ""),
    "<": (r"[<＜]|&lt;|under|below|(?:less|fewer|lower|younger|smaller|shorter) than", ""),
    "more than": (r"above|in excess of|(?:more|greater|higher|older|larger|longer) than", ""),
    "over": (r"over", ""),
}
# What a summary may say of a number that its document gives with each comparator, where "=" stands for none.
# Prose often drops a lower bound, and the "over" of "over 5 years" need not be one.
_ABOVE = {">", "more than", "over", "≥", "at least"}
_IMPLIED = {
    "=": {"=", "≥", "at least", "≤", "over"},
    "≥": {"≥", "at least"},
    "at least": {"≥", "at least", "="},
    ">": _ABOVE,
    "more than": _ABOVE | {"="},
    "over": _ABOVE | {"="},
    "≤": {"≤"},
    "<": {"<", "≤"},
    "≠": {"≠"},
}


def _pattern(pattern: str, *, ends_at_number: bool = False) -> regex.Pattern[str]:
    """A pattern for the text before a number is matched backwards, from that number."""
    flags = regex.IGNORECASE | (regex.REVERSE if ends_at_number else 0)
    return regex.compile(pattern, flags, currencies=_ALL_SPELLINGS, ignore_unused=True)


def _any_comparator(side: int) -> str:
    """Group `c0` is the first comparator, and so on."""
    spellings = (both[side] for both in _COMPARATORS.values())
    return "|".join(f"(?P<c{number}>{spelling})" for number, spelling in enumerate(spellings) if spelling)


_WORD_EDGE = r"(?:(?<!\p{Latin})|(?!\p{Latin}))"
_CURRENCY = rf"{_WORD_EDGE}(?P<currency>\L<currencies>|\p{{Sc}})"
# The hyphens of "5-10", "COVID-19", "+/-3" and "--" are no minus.
_HYPHEN = r"[-\u2010-\u2013\ufe63\uff0d]"
_MINUS = rf"(?P<minus>(?<![\p{{Latin}}\p{{Cyrillic}}\p{{Greek}}\d%)/–-]|[\d%] ){_HYPHEN}|− ?|\b(?:minus|negative) )"
# A dash that may be a minus, as in tokenized text or a row of figures.
_DASH = r"(?P<dash>(?<!\w)[-–] ?)"
_SIGN = rf"(?:{_MINUS}|{_DASH}|\+)"
_BEFORE = _pattern(
    rf"(?:{_WORD_EDGE}(?:{_any_comparator(0)})(?: the age of| age)?(?:\s*|(?<=under|over)-))?"
    rf"{_SIGN}?(?:{_CURRENCY}\s?{_SIGN}?)?",
    ends_at_number=True,
)
_AFTER = _pattern(
    rf"(?:[\s-]?{_CURRENCY}s?{_WORD_EDGE}(?! ?\d))?(?:(?: years)?(?:{_any_comparator(1)}){_WORD_EDGE}(?! than))?"
)
_NAMED_CURRENCY = _pattern(rf"{_CURRENCY}s?{_WORD_EDGE}")
# "Fell 3%" and "a 3% fall" may both be written "-3%", but "fell to 3%" may not.
_FALLING = (
    r"\b(?:fell|fall(?:s|en|ing)?|drop(?:s|ped)?|(?:declin|decreas|reduc)\w+|contract(?:ed|ion)|shr[aui]nk|down"
    r"|los[st]|losses|deficit|lower|below zero)\b"
)
_FALLING_BEFORE = _pattern(rf"{_FALLING}(?: (?:by|of))? ", ends_at_number=True)
_FALLING_AFTER = _pattern(rf"(?: degrees| ?°[CF]?)? {_FALLING}")


@dataclass(frozen=True)
class Qualifiers:
    """The qualifiers of one number. `signs` has both where the text leaves the sign open."""

    start: int
    end: int
    signs: frozenset[str]
    currency: str
    comparator: str

    @classmethod
    def of(cls, text: str, start: int, end: int) -> Self:
        """Read the qualifiers of the number at `text[start:end]`. The result's span includes them."""
        before, after = _BEFORE.match(text, 0, start), _AFTER.match(text, end)
        assert before and after  # Every part of both patterns is optional.
        is_fall = _FALLING_BEFORE.match(text, 0, before.start()) or _FALLING_AFTER.match(text, after.end())
        signs = "-" if before["minus"] else "+-" if before["dash"] or is_fall else "+"
        groups = {name for match in (before, after) for name, found in match.groupdict().items() if found}
        comparator = next((name for number, name in enumerate(_COMPARATORS) if f"c{number}" in groups), "=")
        currency = (before["currency"] or after["currency"] or "").lower()
        return cls(before.start(), after.end(), frozenset(signs), currency, comparator)

    def follows_from(self, source: Self, other_currencies: Iterable[str]) -> bool:
        """Whether a summary may write this for the same value in its document, where that has `source`.

        A summary may leave the currency out. Where the document does, as in a table, it may be any that the document
        names elsewhere.
        """
        if self.signs.isdisjoint(source.signs) or self.comparator not in _IMPLIED[source.comparator]:
            return False
        may_be_a_weight = self.currency == "pound" and not source.currency
        if not self.currency or may_be_a_weight:
            return True
        stated = [source.currency] if source.currency else other_currencies
        return any(_codes(self.currency) & _codes(currency) for currency in stated)


def currencies_in(text: str) -> set[str]:
    """Return each currency that a text names, as it is written there."""
    return {match["currency"].lower() for match in _NAMED_CURRENCY.finditer(text)}


def _codes(currency: str) -> set[str]:
    """A symbol that the table lacks stands for itself."""
    return {code for code, spellings in _SPELLINGS.items() if currency in spellings} or {currency}
