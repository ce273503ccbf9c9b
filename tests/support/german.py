"""German documents in which English rules find too many sentences."""

import itertools
import random

from prose import write_jsonl

_SUBJECTS = ("Der Stadtrat", "Die Bürgermeisterin", "Ein kleiner Verein", "Unsere Nachbarin", "Die neue Schule")
_ACTIONS = ("hat beschlossen", "hat versprochen", "wird bald versuchen", "hat sich geweigert")
_AIMS = (
    "die alte Brücke über den Fluss zu erneuern",
    "mehr Wohnungen für junge Familien zu bauen",
    "den Hafen bzw. Bahnhof im Sommer zu öffnen",
    "die Straßen auch während der Nacht zu beleuchten",
    "einen größeren Garten für die Kinder anzulegen",
)
# This is one sentence by German rules, and more by English ones.
ONE_SENTENCE = "Am 3. Oktober wurde ggf. Wasser bzw. Brot verteilt."


def documents(count, seed=0):
    rng = random.Random(seed)

    def sentence():
        return f"{rng.choice(_SUBJECTS)} {rng.choice(_ACTIONS)}, {rng.choice(_AIMS)}."

    return [" ".join([ONE_SENTENCE, *(sentence() for _ in range(5))]) for _ in range(count)]


def write_corpus(path, count=60):
    """Each document ends with made-up street names, from which a vocabulary of 1,000 pieces can be learnt."""
    rng = random.Random(0)
    syllables = ["".join(letters) for letters in itertools.product("bdfghklmnrstw", ("a", "ei", "o", "au", "ü"), "nrl")]
    names = ["".join(rng.choices(syllables, k=2)).title() for _ in range(1500)]

    def streets():
        return " ".join(f"Dort liegt der Weg nach {', '.join(rng.choices(names, k=10))}." for _ in range(10))

    write_jsonl(
        path,
        [
            {"text": f"{text} {more} {streets()}"}
            for text, more in zip(documents(count), documents(count, 9), strict=True)
        ],
    )
    return path


def write_dataset(folder):
    folder.mkdir()
    for seed, split in enumerate(("train", "validation", "test")):
        texts = documents(8 if split == "train" else 3, seed + 1)
        rows = [{"document": text, "summary": text.removeprefix(ONE_SENTENCE).split(".")[0].strip()} for text in texts]
        write_jsonl(folder / f"{split}.jsonl", rows)
    return folder
