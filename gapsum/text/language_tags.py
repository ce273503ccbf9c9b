"""Reads the names that data sets give to languages, such as `deu_Latn`, to compare them with codes such as `de`."""

from typing import NamedTuple

# ISO 639-1 names a macrolanguage, such as Chinese, where corpora name its standard variety, such as Mandarin. ICU's
# bindings turn `deu` into `de`, but do not offer this step.
_STANDARD_VARIETIES = {
    "als": "sq",
    "arb": "ar",
    "ayr": "ay",
    "azj": "az",
    "cmn": "zh",
    "ekk": "et",
    "fil": "tl",
    "gaz": "om",
    "gug": "gn",
    "khk": "mn",
    "kmr": "ku",
    "lvs": "lv",
    "nb": "no",
    "npi": "ne",
    "ory": "or",
    "pbt": "ps",
    "pes": "fa",
    "plt": "mg",
    "swh": "sw",
    "uzn": "uz",
    "ydd": "yi",
    "zsm": "ms",
}


class LanguageTag(NamedTuple):
    """A tag has a language's shortest code, and what follows the code, such as a script. Both are in lower case."""

    language: str
    rest: str


def parse_language_tag(text: str) -> LanguageTag:
    """Return the same language for `de`, `deu` and `deu_Latn`. A name that is no code is returned as it is."""
    from icu4py.locale import Locale

    code, _, rest = text.lower().replace("-", "_").partition("_")
    if len(code) == 3 and code.isascii() and code.isalpha():
        code = Locale(code).language or code
    return LanguageTag(_STANDARD_VARIETIES.get(code, code), rest)
