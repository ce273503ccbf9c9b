import gzip
import itertools
import json
import random

import german
import prose
import pytest

from gapsum import GapsumError
from gapsum.runtime.progress import reset_say_once
from gapsum.text.language import StoredLanguage, choose_language, detect_language, read_ahead

GERMAN = german.documents(10)
ENGLISH = [
    "The council met on Tuesday to decide what should become of the old harbour, which has stood empty for years. "
    "Several neighbours asked for a park, while the owners would rather see new houses there."
]
FRENCH = [
    "Le conseil municipal s'est réuni mardi pour décider de l'avenir du vieux port, qui reste vide depuis des années. "
    "Plusieurs voisins ont demandé un parc, mais les propriétaires préfèrent y construire des maisons."
]
JAPANESE = [
    "市議会は火曜日に開かれ、長年使われていない古い港の将来について話し合った。"
    "近くの住民は公園を求めたが、所有者は新しい住宅を建てたいと考えている。"
]


def repeating(vocabulary):
    rng = random.Random(0)
    return [" ".join(rng.choices(vocabulary, k=150)) for _ in range(20)]


@pytest.mark.parametrize(
    ("texts", "language"),
    [
        (GERMAN, "de"),
        (ENGLISH, "en"),
        (FRENCH, "fr"),
        (JAPANESE, "ja"),
        (GERMAN + FRENCH, "de"),
        (GERMAN[:5] + FRENCH * 9, None),
        ([], None),
        (["Guten Tag."], None),
        (prose.documents(100), None),
        (repeating(["alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta"]), None),
        (repeating([str(number) for number in range(1000)]), None),
        (repeating([f"w{number}" for number in range(100)]), None),
    ],
)
def test_only_a_plain_language_is_detected(texts, language):
    assert detect_language(texts) == language


@pytest.mark.realdata
@pytest.mark.parametrize("folder", ["languages/de/labelled", "languages/fr/labelled", "languages/ja/labelled", "aeslc"])
def test_real_documents_are_detected(real_data, folder):
    with gzip.open(real_data / folder / "test.jsonl.gz") as file:
        rows = [json.loads(line) for line in itertools.islice(file, 200)]
    language, column = ("en", "email_body") if folder == "aeslc" else (folder.split("/")[1], "document")
    assert detect_language(row[column] for row in rows) == language
    assert {detect_language([row[column]]) for row in rows} <= {language, None}


@pytest.mark.parametrize(
    ("given", "stored", "texts", "language", "message"),
    [
        ("fr", StoredLanguage("en", "M"), GERMAN, "fr", ""),
        (None, None, GERMAN, "de", "Language: de, detected in the text. --language overrides it.\n"),
        (None, None, ["Too little."], "en", ""),
        (None, None, ["Zu müde."], "en", "Language: en, since no one language"),
        (None, StoredLanguage("fr", "M"), ["Too little."], "fr", "Language: fr, from M."),
        (None, StoredLanguage("en", "M"), GERMAN, "de", "Language: de, detected in the text, although M has en."),
        (None, StoredLanguage("en", "M", is_binding=True), GERMAN, "en", "Warning: The language is en, from M, but"),
        (
            None,
            StoredLanguage("fr", "M"),
            GERMAN,
            "fr",
            "Warning: The language is fr, from M, but the text reads as de",
        ),
    ],
)
def test_the_flag_comes_first_then_the_stored_language_then_the_text(capsys, given, stored, texts, language, message):
    reset_say_once()
    assert choose_language(given, stored, texts) == language
    err = capsys.readouterr().err
    assert err.startswith(message) and err.count("\n") == bool(message)


def test_reading_ahead_keeps_an_error_in_its_place():
    def items():
        yield from (1, 2)
        raise GapsumError("The third is bad.")

    sample, everything = read_ahead(items())
    assert sample == [next(everything), next(everything)] == [1, 2]
    with pytest.raises(GapsumError, match="third"):
        next(everything)
    assert read_ahead(items(), may_wait=True)[0] == [1]


def test_a_language_that_the_classifier_lacks_is_contradicted_only_by_english(capsys):
    reset_say_once()
    romansh = StoredLanguage("rm", "M")
    assert choose_language(None, romansh, FRENCH) == "rm"
    assert "Warning" not in capsys.readouterr().err
    assert choose_language(None, romansh, ENGLISH) == "rm"
    assert "reads as en" in capsys.readouterr().err
