"""Compares the speed of gap selection with a rouge-score loop, and that of making examples with SentencePiece.

python -m benchmarks.selection CORPUS... [--tokenizer DIR]
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from rouge_score.rouge_scorer import RougeScorer

from gapsum.records import Document, find_files, read_documents
from gapsum.text.sentences import split_sentences
from pretrain.gaps.command import select_gaps
from pretrain.gaps.example import SCORED_STRATEGIES, gap_count
from pretrain.sharding.examples.maker import ExampleMaker
from tokenizer.tokenizer import Tokenizer

T = TypeVar("T")

RATIO = 0.3
TEXTS_AT_ONCE = 200


def rouge_score_loop(scorer: RougeScorer, sentences: Sequence[str]) -> list[int]:
    """Return the gaps that Ind-Orig chooses, with one call of rouge-score for each sentence."""
    scores = []
    for number, sentence in enumerate(sentences):
        rest = " ".join([*sentences[:number], *sentences[number + 1 :]])
        scores.append((round(scorer.score(rest, sentence)["rouge1"].fmeasure, 12), number))
    best = sorted(scores, reverse=True)[: gap_count(len(sentences), RATIO)]
    return sorted(number for _, number in best)


def cpu_seconds(work: Callable[[T], object], items: Sequence[T]) -> float:
    """Return the CPU seconds that `work` takes for all items."""
    started = time.process_time()
    for item in items:
        work(item)
    return time.process_time() - started


def compare_selection(texts: Sequence[str]) -> None:
    """Print the speed of each strategy, beside that of the rouge-score loop."""
    documents = [split_sentences(text) for text in texts]
    scorer = RougeScorer(["rouge1"])
    expected: list[list[int]] = []
    peer_seconds = cpu_seconds(lambda sentences: expected.append(rouge_score_loop(scorer, sentences)), documents)
    selected = [select_gaps(sentences, ratio=RATIO) for sentences in documents]  # This also compiles the kernels.
    same = sum(ours == theirs for ours, theirs in zip(selected, expected, strict=True))
    print(f"{len(documents):,} documents of {sum(map(len, documents)) / len(documents):.0f} sentences on average.")
    print(f"Ind-Orig chooses the same gaps in {same:,}; rouge-score knows only ASCII words.\n")
    print("| Selection from split sentences | Documents/s | Against the loop |\n|---|---|---|")
    print(f"| rouge-score loop, ind-orig | {len(documents) / peer_seconds:,.1f} | 1 |")
    for strategy in SCORED_STRATEGIES:
        seconds = cpu_seconds(partial(select_gaps, strategy=strategy, ratio=RATIO), documents)
        print(f"| gapsum, {strategy} | {len(documents) / seconds:,.0f} | {peer_seconds / seconds:,.0f} |")


def compare_encoding(texts: Sequence[str], tokenizer: Tokenizer) -> None:
    """Print the speed of turning text into scored examples, beside that of encoding it alone."""

    def maker() -> ExampleMaker:
        strategies = ["ind-orig", "seq-uniq"]
        return ExampleMaker(tokenizer, window=512, language="en", strategies=strategies, drop_stop_words=False)

    maker().make(texts[:1])  # This compiles the kernels. The timed maker is a new one, with an empty cache.
    batches = [list(texts[start : start + TEXTS_AT_ONCE]) for start in range(0, len(texts), TEXTS_AT_ONCE)]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    peer_seconds = cpu_seconds(tokenizer.processor.encode, batches)
    seconds = cpu_seconds(maker().make, batches)
    print(f"\n| {megabytes:,.0f} MB of text, {tokenizer.size:,} ids | MB/s | Against SentencePiece |\n|---|---|---|")
    print(f"| SentencePiece, encoding only | {megabytes / peer_seconds:.1f} | 1 |")
    speeds = f"{megabytes / seconds:.1f} | {peer_seconds / seconds:.2f}"
    print(f"| gapsum: splitting, encoding, windows, two scores | {speeds} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--tokenizer", help="also time the making of scored windows, on the whole corpus")
    parser.add_argument("--documents", type=int, default=300, help="how many to select from, spread over the corpus")
    arguments = parser.parse_args()
    items = (item for file in find_files(arguments.corpus) for item in read_documents(file.path))
    texts = [item.text for item in items if isinstance(item, Document)]
    stride = max(1, len(texts) // arguments.documents)
    compare_selection(texts[::stride][: arguments.documents])
    if arguments.tokenizer:
        compare_encoding(texts, Tokenizer.load(arguments.tokenizer))


if __name__ == "__main__":
    main()
