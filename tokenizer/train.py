"""`gapsum tokenizer train` learns a SentencePiece vocabulary from a corpus."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import Settings, identity_values, setting
from gapsum.io import formats, storage
from gapsum.io.folder import own_folder, require_unused_folder
from gapsum.model.language import TOKENIZER_RECORD_FILE
from gapsum.records import CorpusFile, corpus_setting, encoding_setting, max_files_setting, text_field_setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import format_table
from gapsum.runtime.progress import say, warn
from gapsum.text.language import find_language, language_setting
from gapsum.training.costs import Cost, PlannedOutputs
from tokenizer.corpus import describe_corpus, find_corpus_files, require_same_corpus_and_settings
from tokenizer.files import MODEL_FILE, damaged_error
from tokenizer.ids import OFFSET
from tokenizer.language import language_of_corpus
from tokenizer.measure import measure
from tokenizer.normalization import NMT_NFC, Normalization
from tokenizer.sample import Sample, sample_corpus
from tokenizer.tokenizer import Tokenizer
from tokenizer.vocabulary import LARGEST_VOCABULARY, SMALLEST_VOCABULARY, format_size, learn_vocabulary

REJECTED_FILE = "rejected.jsonl"

_HELD_OUT_SHARE = 0.01
_MIN_BYTES_TO_HOLD_OUT = 1_000_000
_HIGH_UNKNOWN_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(Settings):
    """These are the settings of `gapsum tokenizer train`."""

    corpus: tuple[str, ...] = corpus_setting()
    out: str = setting("the folder to write", metavar="DIR", may_change=True)
    vocab_size: int = setting(
        "the number of pieces; a model's embedding matrix has 103 more rows",
        96_000,
        minimum=SMALLEST_VOCABULARY,
        maximum=LARGEST_VOCABULARY,
    )
    fit_vocab_size: bool = setting("if the corpus does not allow --vocab-size, take a size that it allows", False)
    kind: Literal["unigram", "bpe"] = setting("the SentencePiece algorithm", "unigram")
    normalization: Normalization | None = setting(
        "how text is normalized: nmt_nfkc is SentencePiece's rule, which turns 10³ into 103, and nmt_nfkc_cf also "
        "drops capitals (default: nmt_nfc, which keeps both, or the rule that --out was trained with)",
        None,
        metavar="RULE",
    )
    # SentencePiece indexes the sample's characters with 32-bit integers.
    sample_mb: int = setting(
        "train on a sample of at most this many MB of text; Unigram takes about 20 times that in memory",
        200,
        minimum=1,
        maximum=2000,
    )
    seed: int = setting("the seed of the sample", 0, minimum=0)
    language: str | None = language_setting(
        "the language to store for later stages (default: the corpus's, or else detected)"
    )
    text_field: str | None = text_field_setting()
    encoding: str = encoding_setting()
    max_files: int | None = max_files_setting()


@dataclass(frozen=True)
class TokenizerReport:
    """The report says what was trained, and how well it encodes. `tokenizer.measure` defines the figures."""

    size: int
    fingerprint: str
    files: int
    rejected_records: int
    trained_bytes: int
    measured_bytes: int
    measured_on_held_out: bool
    tokens_per_word: float
    characters_per_token: float
    unknown_rate: float


def train_tokenizer(settings: TokenizerSettings) -> TokenizerReport:
    """Train a tokenizer into `settings.out`, unless it is there already.

    Raises VocabularySizeError, which has a size that works, if the corpus does not allow `settings.vocab_size`.
    """
    files = _corpus_files(settings)
    report = _stored_report(settings, files)
    if report is not None:
        say(f"{settings.out} is already trained.")
        return report
    with own_folder(settings.out):
        report = _stored_report(settings, files)  # Another job may have trained it in the meantime.
        return report or _train(settings, files)


def _corpus_files(settings: TokenizerSettings) -> list[CorpusFile]:
    return find_corpus_files(settings.corpus, settings.max_files, settings.out)


def _identity(settings: TokenizerSettings, files: Sequence[CorpusFile], default_normalization: str) -> dict[str, Any]:
    """Return all that decides the vocabulary. It is stored, and compared when the command is run again."""
    normalization = settings.normalization or default_normalization
    return {"corpus": describe_corpus(files), **identity_values(settings), "normalization": normalization}


def _stored_report(settings: TokenizerSettings, files: Sequence[CorpusFile]) -> TokenizerReport | None:
    """Return the report of a finished folder, or None if training may go ahead. Any other folder is refused."""
    names = storage.list_names(settings.out)
    if TOKENIZER_RECORD_FILE not in names:
        require_unused_folder(settings.out, "a tokenizer that this command trained")
        return None
    record = formats.TOKENIZER.read(storage.join(settings.out, TOKENIZER_RECORD_FILE))
    try:
        stored = dict(record["settings"])
        report = formats.TOKENIZER_REPORT.load(TokenizerReport, record["report"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_error(settings.out, TOKENIZER_RECORD_FILE) from error
    given = _identity(settings, files, stored["normalization"])
    given["language"] = settings.language or stored["language"]
    require_same_corpus_and_settings(settings.out, stored, given, files)
    if MODEL_FILE not in names:
        return None
    if Tokenizer.load(settings.out).fingerprint != report.fingerprint:
        raise GapsumError(f"{settings.out} no longer holds the vocabulary that was trained. Choose another --out.")
    return report


def _train(settings: TokenizerSettings, files: Sequence[CorpusFile]) -> TokenizerReport:
    sample = sample_corpus(files, settings.sample_mb * 1_000_000, settings.seed, settings.text_field, settings.encoding)
    language = find_language(settings.language, language_of_corpus(files), sample.texts())
    held_out = _count_held_out(sample)
    training = sample.passages[held_out:]
    measured = sample.passages[:held_out] if held_out else training

    say(f"Training {settings.vocab_size:,} {settings.kind} pieces on {format_size(_total_bytes(training))} of text")
    tokenizer = Tokenizer(
        learn_vocabulary(
            training,
            settings.vocab_size,
            settings.kind,
            settings.normalization or NMT_NFC,
            is_whole_corpus=sample.is_whole_corpus,
            fit=settings.fit_vocab_size,
        )
    )
    measurement = measure(tokenizer, [passage.decode() for passage in measured])
    report = TokenizerReport(
        size=tokenizer.size,
        fingerprint=tokenizer.fingerprint,
        files=len(files),
        rejected_records=sample.rejected_count,
        trained_bytes=_total_bytes(training),
        measured_bytes=_total_bytes(measured),
        measured_on_held_out=held_out > 0,
        tokens_per_word=measurement.tokens_per_word,
        characters_per_token=measurement.characters_per_token,
        unknown_rate=measurement.unknown_rate,
    )
    # The record claims the folder, and spiece.model, which is written last, marks it as finished.
    record = {**formats.TOKENIZER.header, "settings": _identity(settings, files, NMT_NFC) | {"language": language}}
    record["report"] = formats.TOKENIZER_REPORT.dump(report)
    storage.write_json(storage.join(settings.out, TOKENIZER_RECORD_FILE), record)
    if sample.rejected:
        # orjson would refuse a file name that is not UTF-8.
        lines = "".join(json.dumps(formats.REJECTED.dump(entry)) + "\n" for entry in sample.rejected)
        storage.write_bytes(storage.join(settings.out, REJECTED_FILE), lines.encode())
    tokenizer.save(settings.out)
    return report


def _count_held_out(sample: Sample) -> int:
    """Return how many passages to keep out of training and measure on. A small corpus can spare none."""
    if sample.is_whole_corpus and _total_bytes(sample.passages) < _MIN_BYTES_TO_HOLD_OUT:
        return 0
    return int(len(sample.passages) * _HELD_OUT_SHARE)


def _total_bytes(passages: Sequence[bytes]) -> int:
    return sum(map(len, passages))


def _run(settings: TokenizerSettings) -> None:
    report = train_tokenizer(settings)
    measured_on = "held-out text" if report.measured_on_held_out else "training text (too little to hold any out)"
    rows = {
        "Tokenizer": settings.out,
        "Vocabulary": f"{report.size - OFFSET:,} {settings.kind} pieces, {report.size:,} ids",
        "Trained on": f"{format_size(report.trained_bytes)} from {report.files:,} file(s)",
        "Measured on": f"{format_size(report.measured_bytes)} of {measured_on}",
        "Tokens per word": f"{report.tokens_per_word:.3f}",
        "Characters per token": f"{report.characters_per_token:.2f}",
        "Unknown rate": f"{report.unknown_rate:.4%} of tokens",
    }
    if report.rejected_records:
        rows["Skipped records"] = f"{report.rejected_records:,}, see {storage.join(settings.out, REJECTED_FILE)}"
    print(format_table(rows.items()))
    if report.unknown_rate > _HIGH_UNKNOWN_RATE:
        warn("Many tokens are unknown, and a model can neither read nor write those. Train on more text.")


def _check(settings: TokenizerSettings) -> None:
    _stored_report(settings, _corpus_files(settings))


def _is_finished(settings: TokenizerSettings) -> bool:
    return storage.exists(settings.out) and _stored_report(settings, _corpus_files(settings)) is not None


def _costs(settings: TokenizerSettings, planned: PlannedOutputs) -> list[Cost]:
    """Tell the later stages of a plan the vocabulary's size. Training it costs too little to count."""
    planned.embedding_rows[storage.absolute(settings.out)] = settings.vocab_size + OFFSET
    return []


def _progress(folder: str) -> JobProgress:
    """Return the progress in a tokenizer's folder. The model is written last, and nothing before it can be resumed."""
    names = storage.list_names(folder)
    return JobProgress(has_begun=TOKENIZER_RECORD_FILE in names, finish_mark=0 if MODEL_FILE in names else None)


COMMAND = Command(
    TokenizerSettings, _run, check=_check, owns_folder=True, finished=_is_finished, progress=_progress, costs=_costs
)
