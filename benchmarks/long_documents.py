"""Measures the ROUGE and the time of each way to read a document that is too long for a model's window.

    python -m benchmarks.long_documents MODEL FILE... --documents 100

Only documents that are too long are scored. Differences are from cutting, with paired 95% intervals. Times are CPU
seconds per document. "Ind-Orig" fills the window with the sentences that pretraining would rank highest.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence

from finetune import Summarizer
from finetune.data.dataset import InputSettings
from finetune.data.documents import read_labelled
from finetune.evaluation.rows import build_output_row, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.statistics import bootstrap_intervals
from finetune.models.decoding import read_decoding
from gapsum.model.resolve import resolve_model
from gapsum.text.sentences import split_sentences
from pretrain.gaps.scoring import score_sentences
from tokenizer.loading import load_model_tokenizer


def fill_by_ind_orig(document: str, fits: Callable[[str], bool]) -> str:
    """Return as many of the document's best sentences by Ind-Orig as fit, in their original order."""
    sentences = split_sentences(document)
    scores = score_sentences(sentences, "ind-orig")
    chosen: list[int] = []
    for number in sorted(range(len(sentences)), key=lambda number: -scores[number]):
        if fits(" ".join(sentences[taken] for taken in [*chosen, number])):
            chosen.append(number)
    return " ".join(sentences[number] for number in sorted(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--documents", type=int, default=100)
    parser.add_argument("--beams", type=int)
    arguments = parser.parse_args()
    model = resolve_model(arguments.model)
    tokenizer = load_model_tokenizer(model)
    decoding = read_decoding(model)
    summarizer = Summarizer(arguments.model, beams=arguments.beams)

    def fits(text: str) -> bool:
        return not tokenizer.encode_document(text, decoding).cut

    ways: dict[str, Callable[[Sequence[str]], list[str]]] = {
        "Cut": lambda documents: summarizer(documents, cut=True),
        "Chosen sentences": lambda documents: summarizer(documents),
        "Ind-Orig": lambda documents: summarizer([fill_by_ind_orig(text, fits) for text in documents], cut=True),
        "Two stages": lambda documents: summarizer(documents, two_stage=True),
    }
    print("| File | Documents | Way | ROUGE-1 | Difference | ROUGE-2 | Seconds |\n" + "|---" * 7 + "|")
    for file in arguments.files:
        overflowing = (example for example in read_labelled(file, InputSettings()) if not fits(example.document))
        examples = list(itertools.islice(overflowing, arguments.documents))
        rouge_of_cutting = None
        for name, summarize in ways.items():
            started = time.process_time()
            summaries = summarize([example.document for example in examples])
            seconds = (time.process_time() - started) / len(examples)
            rows = (parse_prediction_row(row, "") for row in map(build_output_row, examples, summaries))
            rouge = Scores(rows, ScoringRules(), analysed=False).by_row()
            if rouge_of_cutting is None:
                rouge_of_cutting = rouge
            low, high = bootstrap_intervals(rouge - rouge_of_cutting, 0)[0]
            print(
                f"| {file} | {len(examples)} | {name} | {rouge[:, 0].mean():.1f} | {low:+.1f} to {high:+.1f} "
                f"| {rouge[:, 1].mean():.1f} | {seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
