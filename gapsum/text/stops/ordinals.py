"""Tells an ordinal that is written with a dot, as in "im 19. Jahrhundert", from a number that ends a sentence."""

import datetime
import functools
import re

from gapsum.text.stops.context import END, NO_END, Dot

_ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
NUMBER = re.compile(rf"(?:\d+\.?[-–/])?(?P<digits>\d{{1,4}})|{_ROMAN}")  # A range, as in "19./20.", counts too.
_DAY_OR_MONTH = re.compile(r"\d\d?\.")
_YEAR = re.compile(r"(?:1\d|20)\d\d")

# These languages write ordinals with a dot, although their dates have none.
_WITHOUT_DOT_IN_DATES = ("eu", "pl", "tr")
# After these articles and prepositions, a number is no sentence's last word.
_BEFORE_ORDINAL = {
    language: re.compile(pattern, re.IGNORECASE)
    for languages, pattern in {
        "de": r"d(?:er|ie|as|e[mns])|[ai]m|[ai]ns|vom|zu[mr]|beim|(?:[msd]?ein|ihr|unser|eue?r|jed|dies)(?:e[mnrs]?)?",
        "lb": r"de[mnr]?|déi|[au]m|vum|zum",
        "da nb nn no": r"den|det|sin|sit|sitt|hans|hendes|hennes|deres",
        "cs sk": r"v[eo]?|během|počas|při|pri",
        "pl": r"we?|podczas|przy",
        "bs hr sl sr": r"v|tijekom|tokom|током",
        "hu": r"az?",
    }.items()
    for language in languages.split()
}
# A German word that ends in one of these is usually counted with ordinals.
_COUNTED_NOUNS = """
jahrhundert jahrtausend jahr geburtstag jahrestag spieltag woche monat stunde minute platz rang runde etappe liga
klasse stock etage auflage band kapitel teil satz akt staffel folge sinfonie symphonie weltkrieg armee division
dynastie generation bezirk grad semester advent buch jubiläum vorsitzende vorsitzender fest festival
"""
# These words have a capital after an ordinal, since they are German nouns or parts of a name.
_AFTER_ORDINAL = {
    language: re.compile(pattern)
    for languages, pattern in {
        "de lb": rf"(?i:\w*(?:{'|'.join(_COUNTED_NOUNS.split())})(?:e?[ns])?\b)|Jh|Jänner|Feber|(?:F[FS]?|S)[CV]\b",
        "da nb nn no": r"Verdenskrig|Division|Divisjon|Mosebo|Bataljon|Juledag",
        "lv": r"Pasaules",
        "pl": r"Festiwal|Li[gd]|Dywizj|Pułk|Brygad|Armi[aię]|Międzynarodow|Ogólnopolsk|Mistrzostw|Konkurs",
        "cs sk": r"Mezinárodní|Medzinárodn",
        "bs hr sl sr": r"Međunarodn|Mednarodn|Међународн|\w+[sčšсчш][kк][iи]\b",
    }.items()
    for language in languages.split()
}
# A Turkish sentence ends in its verb. It ends in a number only if that is the value of a word such as these.
_TURKISH_QUANTITY = re.compile(
    r"(?i:no\b|numara|forma|sayı|yaş|skor|sonuç|toplam|puan|sayfa|fiyat|sadece|yalnızca)|.*:"
)


def _format_date(pattern: str, language: str, month: int = 1) -> str:
    """Return a day of this month as CLDR writes it."""
    from icu4py.messageformat import MessageFormat  # English never needs ICU.

    return MessageFormat(f"{{day, date, {pattern}}}", language).format({"day": datetime.date(2000, month, 15)})


@functools.cache
def month_names(language: str) -> frozenset[str]:
    """Return the months' names in lower case, both in full and abbreviated. An abbreviation keeps its dot."""
    return frozenset(
        _format_date(pattern, language, month).lower() for pattern in ("MMMM", "MMM") for month in range(1, 13)
    )


@functools.cache
def writes_ordinals(language: str) -> bool:
    """Return whether the language writes ordinals with a dot, which CLDR's dates show.

    CLDR's rules for ordinals cannot tell, since they give a dot to every language for which they have no data.
    """
    dates = [_format_date(style, language) for style in ("long", "medium")]
    return language in _WITHOUT_DOT_IN_DATES or any(re.search(r"\d\. ", date) for date in dates)


def judge_number(dot: Dot, language: str) -> str:
    """Return what sentencex should see in place of the dot after a `NUMBER`."""
    if dot.precedes_opener(language):
        return END
    if dot.next[0].isdigit():
        is_date = _DAY_OR_MONTH.match(dot.next) or _DAY_OR_MONTH.fullmatch(dot.previous)  # As in "1. 5. 2004".
        return NO_END if is_date else "."
    return NO_END if not dot.next[0].isupper() or _is_ordinal_before_capital(dot, language) else "."


def _is_ordinal_before_capital(dot: Dot, language: str) -> bool:
    """Return whether the words around the number show that it belongs to the next word, which has a capital."""
    is_roman = not dot.word[-1].isdigit()
    if _YEAR.fullmatch(dot.word):
        return False
    if dot.next.rstrip(",;:").lower() in month_names(language):
        return True
    if language == "tr":
        return not _TURKISH_QUANTITY.match(dot.previous)
    if language == "hu" and is_roman:  # A ruler's number stands before the name.
        return True
    if language in _AFTER_ORDINAL and _AFTER_ORDINAL[language].match(dot.next):
        return True
    if language not in _BEFORE_ORDINAL:
        return False
    if dot.previous in ("und", "oder", "bis", "bzw.") and _DAY_OR_MONTH.fullmatch(dot.second_previous):
        return True
    if dot.previous.lower() == "als":  # "Als 2. Sieger" has an ordinal, and "mehr als 20." has none.
        return not dot.second_previous.endswith(("mehr", "weniger", "älter", "jünger"))
    follows_adjective = language == "de" and dot.previous.islower() and dot.previous.endswith(("e", "en"))
    candidates = (dot.previous, dot.second_previous) if follows_adjective else (dot.previous,)
    return any(map(_BEFORE_ORDINAL[language].fullmatch, candidates))
