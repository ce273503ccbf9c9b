"""`gapsum tokenizer compare` measures several tokenizers on one sample of a corpus, and prices their vocabularies."""

import dataclasses
from dataclasses import dataclass

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io.models.model_source import fetch_model
from gapsum.model.family import ModelSize, architecture_of_size
from gapsum.model.resolve import resolve_model
from gapsum.records import (
    CorpusFile,
    corpus_setting,
    encoding_setting,
    find_files,
    max_files_setting,
    text_field_setting,
)
from gapsum.runtime.errors import MissingInputError
from gapsum.runtime.output import format_table, print_json
from gapsum.runtime.progress import Progress
from gapsum.training.costs import C4_LENGTHS
from tokenizer.files import OtherLayoutError
from tokenizer.measure import DEFAULT_WINDOW, Measurement, measure
from tokenizer.sample import sample_documents
from tokenizer.stock import AnyTokenizer, StockTokenizer
from tokenizer.tokenizer import Tokenizer
from tokenizer.vocabulary import format_size

# Above this share of lost characters, a tokenizer's other figures flatter it.
_HIGH_LOST_RATE = 0.01
_LOST_CHARACTERS_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class CompareSettings(Settings):
    """These are the settings of `gapsum tokenizer compare`."""

    corpus: tuple[str, ...] = corpus_setting()
    tokenizers: tuple[str, ...] = setting(
        "tokenizer folders, runs, transformers folders or hub names; no weights are downloaded", metavar="A,B,..."
    )
    window: int = setting("count the documents that fit into this many tokens", DEFAULT_WINDOW, minimum=1)
    preset: ModelSize = setting("the size of the model for which each vocabulary's cost is given", "base")
    sample_mb: float = setting("measure on whole documents of at most this many MB in all", 5.0, above=0, maximum=2000)
    seed: int = setting("the seed of the sample", 0, minimum=0)
    text_field: str | None = text_field_setting()
    encoding: str = encoding_setting()
    max_files: int | None = max_files_setting()
    json: bool = setting("print the figures as JSON", False)


@dataclass(frozen=True, kw_only=True)
class ComparedTokenizer:
    """These are one tokenizer's figures. Each rate and share is between 0 and 1."""

    name: str
    size: int
    tokens: int
    bytes_per_token: float
    tokens_per_word: float
    # The first is a share of the tokens, and the second of the visible characters.
    unknown_rate: float
    lost_rate: float
    # The characters that were lost most often.
    most_lost: list[str]
    # These three are shares of the documents. `Measurement` says what each kind of round trip allows.
    exact_round_trip_rate: float
    loose_round_trip_rate: float
    fit_rate: float
    pieces_in_use: int
    # The rest is for a model of the report's preset, with one embedding matrix for its inputs and outputs.
    embedding_parameters: int
    embedding_parameter_share: float
    training_flops_per_byte: float
    # The share of those FLOPs that the logits take.
    vocabulary_flops_share: float


@dataclass(frozen=True, kw_only=True)
class ComparisonReport:
    """The report describes the sample, and has each tokenizer's figures in the order in which they were named."""

    documents: int
    text_bytes: int
    words: int
    is_whole_corpus: bool
    window: int
    preset: str
    tokenizers: list[ComparedTokenizer]


def compare_tokenizers(settings: CompareSettings) -> ComparisonReport:
    """Measure each tokenizer on the same seeded sample of whole documents."""
    files, tokenizers = _open_inputs(settings)
    max_bytes = round(settings.sample_mb * 1_000_000)
    sample = sample_documents(files, max_bytes, settings.seed, settings.text_field, settings.encoding)
    texts = sample.texts()
    compared = []
    with Progress("Measuring", len(tokenizers), "tokenizers") as progress:
        for name, tokenizer in tokenizers.items():
            measurement = measure(tokenizer, texts, settings.window)
            compared.append(_figures(name, tokenizer.size, measurement, settings.preset))
            progress.advance()
    return ComparisonReport(
        documents=measurement.documents,
        text_bytes=measurement.text_bytes,
        words=measurement.words,
        is_whole_corpus=sample.is_whole_corpus,
        window=settings.window,
        preset=settings.preset,
        tokenizers=compared,
    )


def _open_inputs(settings: CompareSettings) -> tuple[list[CorpusFile], dict[str, AnyTokenizer]]:
    """Return the corpus's files and the tokenizers by name, so that a wrong name shows before any text is read."""
    files = find_files(settings.corpus, settings.max_files)
    return files, {name: _load_any_tokenizer(name) for name in settings.tokenizers}


def _load_any_tokenizer(name: str) -> AnyTokenizer:
    """Load a tokenizer of any kind. Unlike `load_tokenizer`, this takes those that cannot pretrain, such as BERT's."""
    folder = resolve_model(name).folder
    try:
        return Tokenizer.load(name)
    except (OtherLayoutError, MissingInputError):
        return StockTokenizer(folder)


def _figures(name: str, size: int, measurement: Measurement, preset: str) -> ComparedTokenizer:
    """Return a tokenizer's rates, and the cost of pretraining with it on examples of the usual numbers of tokens."""
    model = architecture_of_size(preset, size)
    embedding_parameters = model.parameters - model.non_embedding_parameters
    example_flops = model.training_flops(*C4_LENGTHS)
    flops_without_logits = dataclasses.replace(model, vocab_size=0).training_flops(*C4_LENGTHS)
    example_bytes = sum(C4_LENGTHS) * measurement.bytes_per_token
    return ComparedTokenizer(
        name=name,
        size=size,
        tokens=measurement.tokens,
        bytes_per_token=measurement.bytes_per_token,
        tokens_per_word=measurement.tokens_per_word,
        unknown_rate=measurement.unknown_rate,
        lost_rate=measurement.lost_rate,
        most_lost=[character for character, _ in measurement.lost_characters.most_common(_LOST_CHARACTERS_LISTED)],
        exact_round_trip_rate=measurement.exact_round_trips / measurement.documents,
        loose_round_trip_rate=measurement.loose_round_trips / measurement.documents,
        fit_rate=measurement.fitting_documents / measurement.documents,
        pieces_in_use=measurement.pieces_in_use,
        embedding_parameters=embedding_parameters,
        embedding_parameter_share=embedding_parameters / model.parameters,
        training_flops_per_byte=example_flops / example_bytes,
        vocabulary_flops_share=1 - flops_without_logits / example_flops,
    )


def _format_report(report: ComparisonReport) -> str:
    """Return the table, with the sample above it and the notes that are needed to read it below."""
    extent = "The whole corpus" if report.is_whole_corpus else "A sample"
    sample = f"{extent}: {report.documents:,} documents, {format_size(report.text_bytes)}, {report.words:,} words."
    columns = [_column(tokenizer, report.window) for tokenizer in report.tokenizers]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    source_tokens, target_tokens = C4_LENGTHS
    notes = [
        "An exact round trip gives back the very same string. A loose one may change white space and compose accents.",
        f"Costs are for pretraining --preset {report.preset} on examples of {source_tokens} + {target_tokens} tokens.",
    ]
    for tokenizer in report.tokenizers:
        if tokenizer.lost_rate > _HIGH_LOST_RATE:
            notes.append(
                f"* {tokenizer.name} loses {tokenizer.lost_rate:.1%} of the characters, such as "
                f"{' '.join(tokenizer.most_lost[:5])}. Lost text takes few tokens, so these figures flatter it."
            )
    return "\n\n".join([sample, format_table(rows, right_from=1), "\n".join(notes)])


def _column(tokenizer: ComparedTokenizer, window: int) -> dict[str, str]:
    """Return a tokenizer's cells by the labels of their rows."""
    flattered = "*" if tokenizer.lost_rate > _HIGH_LOST_RATE else ""
    return {
        "": tokenizer.name,
        "Bytes per token": f"{flattered}{tokenizer.bytes_per_token:.2f}",
        "Tokens per word": f"{flattered}{tokenizer.tokens_per_word:.2f}",
        f"Documents that fit {window:,} tokens": f"{flattered}{tokenizer.fit_rate:.1%}",
        "Unknown tokens": f"{tokenizer.unknown_rate:.2%}",
        "Characters lost": f"{tokenizer.lost_rate:.2%}",
        "Exact round trips": f"{tokenizer.exact_round_trip_rate:.1%}",
        "Loose round trips": f"{tokenizer.loose_round_trip_rate:.1%}",
        "Vocabulary": f"{tokenizer.size:,}",
        "Pieces in use": f"{tokenizer.pieces_in_use:,}",
        "Embedding parameters": f"{tokenizer.embedding_parameters / 1e6:,.1f}M",
        "  of all parameters": f"{tokenizer.embedding_parameter_share:.0%}",
        "Training MFLOPs per byte": f"{flattered}{tokenizer.training_flops_per_byte / 1e6:,.1f}",
        "  spent on the logits": f"{tokenizer.vocabulary_flops_share:.0%}",
    }


def _run(settings: CompareSettings) -> None:
    report = compare_tokenizers(settings)
    if settings.json:
        print_json(dataclasses.asdict(report))
    else:
        print(_format_report(report))


def _fetch(settings: CompareSettings) -> None:
    for name in settings.tokenizers:
        fetch_model(name, weights=False)


COMMAND = Command(CompareSettings, _run, check=_open_inputs, fetch=_fetch)
