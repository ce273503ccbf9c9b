"""Recognizes initials and abbreviations that sentencex does not know, mostly by their shape.

ICU's lists (`@ss=standard`) are of no use here. They cover seven languages, all of which sentencex has lists for, and
they also match the end of a word, so that no German sentence could end in "Vater."
"""

import functools

import regex

from gapsum.text.stops.context import END, NO_END, Dot
from gapsum.text.stops.ordinals import month_names

# These stand before a name or an example, and have no telling shape. One in lower case also counts with a capital.
_EVERYWHERE = "prof проф"
_SERBO_CROATIAN = "ul ул sv св dr др mr мр doc доц npr нпр tzv тзв tj тј br бр gosp gđa dipl ing инж г"
_DANISH_AND_NORWEGIAN = "f.eks bl.a ca dvs pga ifm jf hr fr dr"
_LEADING_LISTS = {
    "ar": "ود وأ وم",  # These are one-letter titles after "and".
    "az": "dos akad küç",
    "be": "вул пр імя ім акад",
    "bs": _SERBO_CROATIAN,
    "ca": "Sra av",
    "cs": "doc ing MUDr JUDr RNDr PhDr sv ul okr tzv tj resp",
    "da": _DANISH_AND_NORWEGIAN,
    "de": "ü geb gest gegr ehem sog",
    "el": "κ κα κκ καθ δρ αγ οδ λεωφ αρ βλ π.χ",
    "es": "Dña",
    "et": "hr pr dr nt",
    "fi": "tri",
    "fr": "Mme Mmes Mlle Me Ste bd",
    "he": "פרופ רח גב וגב ופרופ",
    "hi": "श्रीमती सुश्री डॉ आर",
    "hr": _SERBO_CROATIAN,
    "hu": "dr ifj id özv kb pl ún ill",
    "id": "Ir Dra Ny Kec Kab Kel Prov Jend Kol Ust KH PT CV Jln",
    "ka": "პროფ დოქტ",
    "kk": "акад",
    "lt": "doc dr šv pvz gerb",
    "lv": "doc dr piem sv",
    "mk": "ул св бул",
    "ml": "അഡ്വ",
    "mr": "श्रीमती आर उदा",
    "ms": "En Ir Hj Kg",
    "nb": _DANISH_AND_NORWEGIAN,
    "nl": "mevr dhr mw ir ing bijv o.a",
    "nn": _DANISH_AND_NORWEGIAN,
    "no": _DANISH_AND_NORWEGIAN,
    "pl": "m.in ks św im gen inż hab płk al os pl",
    "pt": "Profa Av Sra Dra Exmo Exma Eng Pe",
    "ro": "dl dna Dra str bd nr jud ing conf",
    "ru": "им акад доц ген пос оз рис",
    "si": "එස් එම් එන් එල් ආර්",
    "sk": "doc ing MUDr JUDr RNDr PhDr sv ul tzv",
    "sl": "g ga dr mag sv ul npr t.i",
    "sq": "Znj rr",
    "sr": _SERBO_CROATIAN,
    "sv": "t.ex bl.a s.k dvs ca kl",
    "sw": "Bi Mhe",
    "ta": "திரு திருமதி டாக்டர் ஆர்",
    "tl": "Atty",
    "tr": "Doç Yrd Av Cad Sok Mah Apt Op Uzm Öğr Gör Arş Alb Org Müh örn bkz",
    "uk": "ім акад доц просп рис",
    "vi": "TS GS PGS BS KS LS TP TT TX NXB",
}
# These end a list or a date, and so may end a sentence too.
_TRAILING = frozenset("etc usw Chr Jh no т.д т.п itd itp atd osv enz".split())  # noqa: SIM905

_ARABIC_ERAS = ("م", "ه", "هـ", "ق.م")  # After a year, these often end a sentence.

_VOWELS = "aeiouyаеёиіїоуыэюяєъ"
# A word with a capital and no vowel, as "Mgr" and "ThS". Czech "Krk" and "Vlk" have a consonant for their vowel.
_WITHOUT_VOWEL = regex.compile(
    rf"(?=\p{{Lu}}\p{{Ll}})(?!.[rlрл][^s]$)(?i:[[a-zа-яđłńśšžč]--[{_VOWELS}]]){{2,4}}", regex.VERSION1
)
_DOTTED_LETTERS = regex.compile(r"(?:\p{L}\.)+\p{L}")  # As in "K.k".
_CASELESS = r"[\p{Arabic}\p{Hebrew}\p{Syriac}\p{Georgian}\p{Ethiopic}\u0900-\u0dff]"  # The range has India's scripts.
# One letter or syllable, or the name of a Latin letter such as "em" in an Indian script.
_CASELESS_INITIAL = regex.compile(
    rf"(?={_CASELESS})(?:(?:\p{{L}}\p{{ccc=9}})?\p{{L}}\p{{M}}*ـ?|[एএએஎఎಎഎ]\p{{L}}\p{{M}}?)"
)
_CASELESS_SHORT_WORD = regex.compile(rf"(?={_CASELESS})(?:\p{{L}}\p{{M}}*){{1,3}}")
# These words have an initial's shape, but often end a sentence.
_ONE_SYLLABLE_LIST = (
    "है हैं था थी थे थीं हो हों हूं हूँ की कीं दी दीं ली लीं दो लो दे ले दें लें न भी ही क्या क्यों एक छ छु छौ छौं "
    "છે છું છો ના હા ਹੈ ਸੀ ਹਾਂ না হ্যাঁ வா போ"
)
_ONE_SYLLABLE_WORDS = frozenset(_ONE_SYLLABLE_LIST.split())
SCRIPT_STOPS = "।۔።"  # Text that ends its sentences with these has dots only in abbreviations.


def listed_words(language: str) -> set[str]:
    """Return the abbreviations that are known from a list, and not by their shape."""
    return _leading_words(language) | _TRAILING


@functools.cache
def _leading_words(language: str) -> set[str]:
    return {*_EVERYWHERE.split(), *_LEADING_LISTS.get(language, "").split()}


@functools.lru_cache(maxsize=1 << 14)
def _is_abbreviation(word: str, language: str) -> bool:
    """Return whether a word, without its last dot, is an initial or an abbreviation that leads to another word."""
    last_part = word.rpartition(".")[2].removeprefix("-")  # As in "J.-P" and "PGS.TS".
    if not _leading_words(language).isdisjoint([word, word[:1].lower() + word[1:], last_part]):
        return True
    if (len(last_part) == 1 and last_part.isupper()) or _DOTTED_LETTERS.fullmatch(word):
        return True
    if _CASELESS_INITIAL.fullmatch(last_part):
        return last_part not in _ONE_SYLLABLE_WORDS
    return _WITHOUT_VOWEL.fullmatch(last_part) is not None


def judge_word(dot: Dot, language: str, has_script_stops: bool) -> str:
    """Return what sentencex should see in place of the dot after a word.

    `has_script_stops` says that the sentences near it end in one of `SCRIPT_STOPS`.
    """
    word = dot.word
    is_capital = len(word) == 1 and word.isupper()
    follows_number = dot.previous[-1:].isdigit()
    is_trailing = word in _TRAILING or dot.previous + word in _TRAILING
    if is_trailing and dot.next[0].isupper() and language != "de":  # In German, a capital may be a noun's.
        return END
    if dot.precedes_opener(language):
        is_letter = is_capital and not dot.previous.endswith(".")  # As in "Vitamin C."
        return END if follows_number or is_trailing or is_letter else "."
    if follows_number and (is_capital or word in _ARABIC_ERAS):  # As in "220 V."
        return "."
    if _is_abbreviation(word, language):
        return NO_END
    if has_script_stops and _CASELESS_SHORT_WORD.fullmatch(word) and word not in _ONE_SYLLABLE_WORDS:
        return NO_END
    return NO_END if dot.next[0].isdigit() and f"{word.lower()}." in month_names(language) else "."
