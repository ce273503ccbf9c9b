"""Measures how many edited copies `gapsum corpus` removes, by planting them among real articles.

python -m benchmarks.duplicates CORPUS...
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable

from gapsum.records import Document, find_files, read_documents, read_records
from gapsum.text.sentences import split_sentences
from gapsum.text.words import words
from pretrain import CorpusSettings, corpus

_COPIES_OF_EACH_KIND = 200
_MIN_WORDS = 100


def edits(rng: random.Random) -> dict[str, Callable[[str], str]]:
    """Return a function for each kind of copy, by the title of its row."""

    def replacing(share: float) -> Callable[[str], str]:
        def replace_words(text: str) -> str:
            return " ".join(f"w{rng.randrange(9999)}" if rng.random() < share else word for word in text.split())

        return replace_words

    def syndicated(text: str) -> str:
        sentences = split_sentences(text)
        del sentences[rng.randrange(len(sentences))]
        return "\n".join(["By a staff writer, updated on Monday.", *sentences, "Sign up for our morning letter."])

    return {
        "Exact copies": lambda text: text,
        "A sentence dropped, a byline and a footer added": syndicated,
        "The last tenth cut off": lambda text: text[: len(text) * 9 // 10],
        **{f"{share:.0%} of the words replaced": replacing(share) for share in (0.01, 0.03, 0.05, 0.1)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    items = (item for file in find_files(parser.parse_args().corpus) for item in read_documents(file.path))
    texts = [item.text for item in items if isinstance(item, Document) and len(words(item.text)) >= _MIN_WORDS]
    rng = random.Random(0)
    groups = {"The articles themselves": texts}
    for kind, edit in edits(rng).items():
        groups[kind] = [edit(text) for text in rng.sample(texts, _COPIES_OF_EACH_KIND)]
    with tempfile.TemporaryDirectory() as folder:
        paths = tuple(f"{folder}/{number}.jsonl" for number in range(len(groups)))
        for path, (kind, members) in zip(paths, groups.items(), strict=True):
            with open(path, "w") as file:  # A document's URL says to which group it belongs.
                file.writelines(json.dumps({"text": text, "url": kind}) + "\n" for text in members)
        start = time.perf_counter()
        manifest = corpus(CorpusSettings(inputs=paths, out=f"{folder}/out", language="any", min_words=1))
        seconds = time.perf_counter() - start
        kept = Counter(row.fields["url"] for name in manifest["files"] for row in read_records(f"{folder}/out/{name}"))
    print("| Documents | Count | Removed |\n|---|---|---|")
    for kind, members in groups.items():
        print(f"| {kind} | {len(members):,} | {1 - kept[kind] / len(members):.2%} |")
    megabytes = sum(len(text.encode()) for group in groups.values() for text in group) / 1e6
    print(f"\n{megabytes:.0f} MB in {seconds:.0f} s")


if __name__ == "__main__":
    main()
