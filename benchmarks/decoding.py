"""Compares `Summarizer` and the exports with a batched `generate` loop: speed, ROUGE and identical texts.

    python -m benchmarks.decoding MODEL FILE --documents 16 --exports

All of them decode with the same settings.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence

import torch
import transformers

from finetune.data.dataset import InputSettings
from finetune.data.documents import read_labelled
from finetune.evaluation.command import score_rows
from finetune.evaluation.rows import build_output_row
from finetune.models.decoding import read_decoding, resolve_decoding
from finetune.models.generation_config import generation_config
from finetune.models.settings import DecodingSettings
from finetune.models.summary import one_sentence_per_line
from finetune.summarizing.summarizer import Summarizer
from gapsum.cli import main as gapsum
from gapsum.io.scratch import temporary_folder
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.weights import load_pretrained


def generate_loop(folder: str, decoding: Decoding, batch_size: int) -> Callable[[Sequence[str]], list[str]]:
    """Return a function that summarizes documents in batches with transformers' `generate`."""
    model = load_pretrained(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def run(documents: Sequence[str]) -> list[str]:
        texts = []
        for start in range(0, len(documents), batch_size):
            batch = [decoding.prefix + document for document in documents[start : start + batch_size]]
            inputs = tokenizer(
                batch, truncation=True, max_length=decoding.input_tokens, padding=True, return_tensors="pt"
            )
            outputs = model.generate(**inputs.to(model.device), **generation_config(decoding))
            texts += tokenizer.batch_decode(outputs, skip_special_tokens=True)
        return [one_sentence_per_line(text, decoding.language) for text in texts]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument(
        "--documents", type=int, default=64, help="how many documents to take from the start of the file"
    )
    parser.add_argument("--batch-size", type=int, default=8, help="the batch size of the generate loop")
    parser.add_argument("--beams", type=int, help="default: the model's own")
    parser.add_argument("--target-tokens", type=int, help="default: the model's own")
    parser.add_argument("--exports", action="store_true", help="also measure CTranslate2 exports, in fp32 and int8")
    arguments = parser.parse_args()
    examples = list(itertools.islice(read_labelled(arguments.file, InputSettings()), arguments.documents))
    documents = [example.document for example in examples]
    model = resolve_model(arguments.model)
    folder = model.folder_with_weights
    settings = DecodingSettings(
        beams=arguments.beams, target_tokens=arguments.target_tokens, length_penalty="transformers"
    )
    decoding = resolve_decoding(read_decoding(model), settings)
    systems: dict[str, Callable[[Sequence[str]], list[str]]] = {
        f"`generate`, batches of {arguments.batch_size}": generate_loop(folder, decoding, arguments.batch_size),
        "gapsum": Summarizer(folder, cut=True, **dataclasses.asdict(settings)),
    }
    if arguments.exports:
        for name, flags in {"fp32": [], "int8": ["--quantize=int8"]}.items():
            out = temporary_folder()
            if gapsum(["export", folder, f"--out={out}", *flags]) != 0:
                raise SystemExit(1)
            systems[f"Export in {name}"] = Summarizer(out, cut=True, **dataclasses.asdict(settings))
    print(f"{arguments.model}: {len(documents)} documents, {decoding.beams} beams, {torch.get_num_threads()} threads\n")
    print("| System | Seconds | CPU seconds | Documents/s | Speed-up | Identical texts | ROUGE-1 | ROUGE-2 |")
    print("|---" * 8 + "|")
    results = []
    for name, system in systems.items():
        system([documents[0][:200]])  # Page the weights in before the clock starts.
        start, cpu_start = time.perf_counter(), time.process_time()
        texts = system(documents)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        results.append((seconds, texts))
        generate_seconds, generate_texts = results[0]
        same = sum(ours == theirs for ours, theirs in zip(texts, generate_texts, strict=True))
        scores = score_rows(map(build_output_row, examples, texts))
        print(
            f"| {name} | {seconds:.1f} | {cpu_seconds:.1f} | {len(texts) / seconds:.2f} "
            f"| {generate_seconds / seconds:.2f} | {same} of {len(texts)} "
            f"| {scores['rouge1']:.2f} | {scores['rouge2']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
