"""`gapsum tokenizer train`: a SentencePiece vocabulary from a corpus."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, deciding_values, setting
from gapsum.io import formats, storage
from gapsum.io.folder import owned, require_same, require_unused
from gapsum.records import CorpusFile, find_files
from gapsum.runtime.credentials import has_credentials, redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import table_text
from gapsum.runtime.progress import say, warn
from gapsum.training.costs import Cost, Planned
from tokenizer.files import MODEL_FILE, damaged
from tokenizer.ids import OFFSET, UNKNOWN
from tokenizer.normalization import KEEPS_MEANING, Rule
from tokenizer.sample import sample_corpus
from tokenizer.tokenizer import Tokenizer
from tokenizer.vocabulary import LARGEST_VOCABULARY, SMALLEST_VOCABULARY, learn_vocabulary, text_size

RECORD_FILE = "training.json"
REJECTED_FILE = "rejected.jsonl"

_HELD_OUT_SHARE = 0.01
_LEAST_BYTES_TO_HOLD_OUT = 1_000_000
_HIGH_UNKNOWN_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(Settings):
    """The settings of `gapsum tokenizer train`."""

    # The files that `corpus` and `max_files` find are compared, not the way in which they are named.
    corpus: tuple[str, ...] = setting(
        "files, folders, globs, URLs, - for standard input, c4 or c4-realnewslike",
        positional=True,
        metavar="CORPUS",
        may_change=True,
    )
    out: str = setting("the folder to write", metavar="DIR", may_change=True)
    vocab_size: int = setting(
        "pieces; a model has 103 more embedding rows", 96_000, minimum=SMALLEST_VOCABULARY, maximum=LARGEST_VOCABULARY
    )
    fit_vocab_size: bool = setting("where the corpus does not allow --vocab-size, take a size that it does", False)
    kind: Literal["unigram", "bpe"] = setting("the SentencePiece algorithm", "unigram")
    normalization: Rule | None = setting(
        "nmt_nfkc is SentencePiece's rule, which turns 10³ into 103; nmt_nfkc_cf also drops capitals "
        "(default: nmt_nfc, which keeps both; for a trained folder, its own)",
        None,
        metavar="RULE",
    )
    # SentencePiece indexes the sample's characters with 32-bit integers.
    sample_mb: int = setting(
        "most text to train on, in MB; Unigram takes about 20 times that in memory", 200, minimum=1, maximum=2000
    )
    seed: int = setting("seed of the sample", 0, minimum=0)
    text_field: str | None = setting("the column that holds the text (default: text, or a usual other name)", None)
    max_files: int | None = setting("read only the first N files of each CORPUS", None, minimum=1, may_change=True)


@dataclass(frozen=True)
class TokenizerReport:
    """What was trained, and how well it encodes. Words are separated by white space."""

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
    report = _finished(settings, files)
    if report is not None:
        say(f"{settings.out} is already trained.")
        return report
    with owned(settings.out):
        return _finished(settings, files) or _train(settings, files)


def _corpus_files(settings: TokenizerSettings) -> list[CorpusFile]:
    # The output may lie inside the corpus's folder, and its JSON files are not text to learn from.
    inside_out = storage.join(storage.absolute(settings.out), "")
    found = find_files(settings.corpus, settings.max_files)
    if files := [file for file in found if not file.path.startswith(inside_out)]:
        return files
    raise GapsumError(f"The corpus lies inside {settings.out}. Choose another --out.")


def _identity(settings: TokenizerSettings, files: Sequence[CorpusFile], usual_rule: str) -> dict[str, Any]:
    listing = json.dumps([(redacted(file.path).rpartition("/")[2], file.size) for file in files])
    digest = hashlib.sha256(listing.encode()).hexdigest()[:12]
    corpus = f"{len(files):,} file(s) of {sum(file.size for file in files):,} bytes (listing {digest})"
    return {"corpus": corpus} | deciding_values(settings) | {"normalization": settings.normalization or usual_rule}


def _finished(settings: TokenizerSettings, files: Sequence[CorpusFile]) -> TokenizerReport | None:
    """The report of a finished folder, or None if training may go ahead. Any other folder is refused."""
    names = storage.list_names(settings.out)
    if RECORD_FILE not in names:
        require_unused(settings.out, "a tokenizer that this command trained")
        return None
    record = formats.TOKENIZER.read(storage.join(settings.out, RECORD_FILE))
    try:
        stored = dict(record["settings"])
        report = formats.TOKENIZER_REPORT.load(TokenizerReport, record["report"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(settings.out, RECORD_FILE) from error
    given = _identity(settings, files, stored["normalization"])
    if any(has_credentials(file.path) for file in files):  # The stored digest may be that of another signature.
        stored["corpus"], given["corpus"] = (side["corpus"].partition(" (listing")[0] for side in (stored, given))
    require_same(settings.out, stored, given)
    if MODEL_FILE not in names:
        return None
    if Tokenizer.load(settings.out).fingerprint != report.fingerprint:
        raise GapsumError(f"{settings.out} no longer holds the vocabulary that was trained. Choose another --out.")
    return report


def _train(settings: TokenizerSettings, files: Sequence[CorpusFile]) -> TokenizerReport:
    sample = sample_corpus(files, settings.sample_mb * 1_000_000, settings.seed, settings.text_field)
    if sample.rejected:
        first = sample.rejected[0]
        warn(f"Skipped {sample.rejected_count:,} bad record(s), such as {first.file} line {first.line}: {first.reason}")
    can_spare = not sample.is_whole_corpus or _bytes(sample.passages) >= _LEAST_BYTES_TO_HOLD_OUT
    held_out = int(len(sample.passages) * _HELD_OUT_SHARE) if can_spare else 0
    training, measured = sample.passages[held_out:], sample.passages[:held_out] or sample.passages

    say(f"Training {settings.vocab_size:,} {settings.kind} pieces on {text_size(_bytes(training))} of text")
    tokenizer = Tokenizer(
        learn_vocabulary(
            training,
            settings.vocab_size,
            settings.kind,
            settings.normalization or KEEPS_MEANING,
            is_whole_corpus=sample.is_whole_corpus,
            fit=settings.fit_vocab_size,
        )
    )
    report = TokenizerReport(
        size=tokenizer.size,
        fingerprint=tokenizer.fingerprint,
        files=len(files),
        rejected_records=sample.rejected_count,
        trained_bytes=_bytes(training),
        measured_bytes=_bytes(measured),
        measured_on_held_out=held_out > 0,
        **_measure(tokenizer, [passage.decode() for passage in measured]),
    )
    # The record claims the folder, and spiece.model, which is written last, marks it as finished.
    record = {**formats.TOKENIZER.header, "settings": _identity(settings, files, KEEPS_MEANING)}
    record["report"] = formats.TOKENIZER_REPORT.dump(report)
    storage.write_json(storage.join(settings.out, RECORD_FILE), record)
    if sample.rejected:
        # Not by orjson, which refuses a file name that is not UTF-8.
        lines = "".join(json.dumps(formats.REJECTED.dump(entry)) + "\n" for entry in sample.rejected)
        storage.write_bytes(storage.join(settings.out, REJECTED_FILE), lines.encode())
    tokenizer.save(settings.out)
    return report


def _bytes(passages: Sequence[bytes]) -> int:
    return sum(map(len, passages))


def _measure(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, float]:
    encoded = tokenizer.encode_batch(texts)
    tokens = max(sum(map(len, encoded)), 1)
    return {
        "tokens_per_word": tokens / max(sum(len(text.split()) for text in texts), 1),
        "characters_per_token": sum(map(len, texts)) / tokens,
        "unknown_rate": sum(ids.count(UNKNOWN) for ids in encoded) / tokens,
    }


def _run(settings: TokenizerSettings) -> None:
    report = train_tokenizer(settings)
    measured_on = "held-out text" if report.measured_on_held_out else "training text (too little to hold any out)"
    rows = {
        "Tokenizer": settings.out,
        "Vocabulary": f"{report.size - OFFSET:,} {settings.kind} pieces, {report.size:,} ids",
        "Trained on": f"{text_size(report.trained_bytes)} from {report.files:,} file(s)",
        "Measured on": f"{text_size(report.measured_bytes)} of {measured_on}",
        "Tokens per word": f"{report.tokens_per_word:.3f}",
        "Characters per token": f"{report.characters_per_token:.2f}",
        "Unknown rate": f"{report.unknown_rate:.4%} of tokens",
    }
    if report.rejected_records:
        rows["Skipped records"] = f"{report.rejected_records:,}, see {storage.join(settings.out, REJECTED_FILE)}"
    print(table_text(rows.items()))
    if report.unknown_rate > _HIGH_UNKNOWN_RATE:
        warn("Many tokens are unknown, and a model can neither read nor write those. Train on more text.")


def _check(settings: TokenizerSettings) -> None:
    _finished(settings, _corpus_files(settings))


def _is_finished(settings: TokenizerSettings) -> bool:
    return storage.exists(settings.out) and _finished(settings, _corpus_files(settings)) is not None


def _costs(settings: TokenizerSettings, planned: Planned) -> list[Cost]:
    planned.embedding_rows[storage.absolute(settings.out)] = settings.vocab_size + OFFSET
    return []


COMMAND = Command(TokenizerSettings, _run, check=_check, owns_folder=True, finished=_is_finished, costs=_costs)
