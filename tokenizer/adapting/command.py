"""Defines `gapsum tokenizer adapt`: its settings, its checks, and the folder that it owns."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import Settings, identity_values, setting
from gapsum.io import formats, storage
from gapsum.io.folder import own_folder, require_unused_folder
from gapsum.io.models.model_card import save_card
from gapsum.io.models.model_source import ADAPTATION_FILE, fetch_model
from gapsum.model.language import store_language
from gapsum.model.resolve import ModelKind, resolve_model
from gapsum.records import CorpusFile, corpus_setting, encoding_setting, max_files_setting, text_field_setting
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.text.language import choose_language, language_setting
from gapsum.training.costs import Cost, PlannedOutputs
from tokenizer.adapting.choice import Method
from tokenizer.adapting.replace import USUAL_SIZE
from tokenizer.adapting.report import AdaptReport, format_report, model_card
from tokenizer.corpus import describe_corpus, find_corpus_files, require_same_corpus_and_settings
from tokenizer.files import damaged_error
from tokenizer.language import language_of_corpus
from tokenizer.sample import sample_documents

_CONFIG_FILE = "config.json"
# The keys under which the record has the two parts of the old model's fingerprint.
_FINGERPRINT_KEYS = ("init_weights", "init_settings")


@dataclass(frozen=True, kw_only=True)
class AdaptSettings(Settings):
    """These are the settings of `gapsum tokenizer adapt`."""

    model: str = setting(
        "a PEGASUS, modern model, T5, mT5, BART, mBART or T5Gemma: a run, a checkpoint, a folder or a hub name",
        positional=True,
        metavar="MODEL",
        may_change=True,
    )
    corpus: tuple[str, ...] = corpus_setting()
    out: str = setting("the folder to write the new model to", metavar="DIR", may_change=True)
    method: Method | None = setting(
        "trim drops the pieces that the corpus does not use, extend adds characters and pieces, and replace trains a "
        "new vocabulary (default: chosen by how well the model reads the corpus)",
        None,
    )
    vocab_size: int | None = setting(
        "the most ids in the new vocabulary, with the old ones that stay and the special tokens (default: as many as "
        "the corpus makes use of)",
        None,
        minimum=1,
    )
    language: str | None = language_setting(
        "the language to store for later stages (default: the corpus's, or else detected)"
    )
    sample_mb: int = setting("read a sample of at most this many MB of text", 50, minimum=1, maximum=2000)
    seed: int = setting("the seed of the sample, and of rows that are drawn at random", 0, minimum=0)
    text_field: str | None = text_field_setting()
    encoding: str = encoding_setting()
    max_files: int | None = max_files_setting()


def adapt_tokenizer(settings: AdaptSettings) -> AdaptReport:
    """Write the model with a vocabulary that suits the corpus into `settings.out`, unless it is there already."""
    files = _corpus_files(settings)
    if report := _check(settings, files):
        say(f"{settings.out} is already adapted.")
        return report
    with own_folder(settings.out):
        return _check(settings, files) or _adapt(settings, files)  # Another job may have finished in the meantime.


def _corpus_files(settings: AdaptSettings) -> list[CorpusFile]:
    return find_corpus_files(settings.corpus, settings.max_files, settings.out)


def _identity(settings: AdaptSettings, files: Sequence[CorpusFile]) -> dict[str, Any]:
    """Return all that decides the new model. It is stored, and compared when the command is run again."""
    model = resolve_model(settings.model).canonical_name
    return redact_values({"model": model, "corpus": describe_corpus(files), **identity_values(settings)})


def _check(settings: AdaptSettings, files: Sequence[CorpusFile]) -> AdaptReport | None:
    """Return the report of a finished folder, or None if the work may go ahead. Raise in any other case."""
    names = storage.list_names(settings.out)
    if ADAPTATION_FILE in names:
        record = formats.ADAPTATION.read(storage.join(settings.out, ADAPTATION_FILE))
        try:
            stored = dict(record["settings"])
            report = formats.ADAPTATION_REPORT.load(AdaptReport, record["report"])
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_error(settings.out, ADAPTATION_FILE) from error
        given = _identity(settings, files) | {"language": settings.language or stored["language"]}
        require_same_corpus_and_settings(settings.out, stored, given, files)
        if _CONFIG_FILE in names:
            _require_same_model(settings, stored)
            return report
    else:
        require_unused_folder(settings.out, "a model that this command adapted")
    model = resolve_model(settings.model)
    model.require_newest()
    remedy = "Name a PEGASUS, a modern model, a T5, a BART or one of their kind."
    model.require_trainable(remedy)
    if model.kind is ModelKind.DECODER_ONLY:
        raise GapsumError(f"{model.name} is a decoder-only model, whose vocabulary gapsum cannot change. {remedy}")
    return None


def _require_same_model(settings: AdaptSettings, stored: Mapping[str, Any]) -> None:
    """Raise if the model has changed since it was adapted. One that is on the hub, or was removed, is not compared."""
    if stored.get("init_weights") and storage.exists(settings.model):
        remedy = f"{settings.model} has changed since it was adapted. Remove {settings.out}, or choose another --out."
        resolve_model(settings.model).fixed().require_unchanged(settings.out, stored, _FINGERPRINT_KEYS, remedy)


def _adapt(settings: AdaptSettings, files: Sequence[CorpusFile]) -> AdaptReport:
    from tokenizer.adapting.adapt import write_adapted_model  # It imports torch.

    model = resolve_model(settings.model).fixed()
    max_bytes = settings.sample_mb * 1_000_000
    texts = sample_documents(files, max_bytes, settings.seed, settings.text_field, settings.encoding).texts()
    # The model's own language is the one that it is about to leave.
    language = choose_language(settings.language, language_of_corpus(files), texts)
    with tempfile.TemporaryDirectory(prefix="gapsum-adapt-") as staged:
        report = write_adapted_model(
            model, texts, staged, method=settings.method, max_size=settings.vocab_size, seed=settings.seed
        )
        store_language(staged, language)
        fingerprint = dict(zip(_FINGERPRINT_KEYS, model.fingerprint(), strict=True))
        identity = _identity(settings, files) | {"language": language} | fingerprint
        _publish(staged, settings.out, identity, report, model_card(report, model.canonical_name, language))
    return report


def _publish(staged: str, out: str, identity: Mapping[str, Any], report: AdaptReport, card: str) -> None:
    """Copy the model into `out`. The record goes first, to claim the folder, and the config last, to finish it."""
    record = formats.ADAPTATION.header | {"settings": identity, "report": formats.ADAPTATION_REPORT.dump(report)}
    storage.write_json(storage.join(out, ADAPTATION_FILE), record)
    save_card(out, card)
    for name in sorted(os.listdir(staged), key=lambda name: name == _CONFIG_FILE):
        storage.copy_file(os.path.join(staged, name), storage.join(out, name))


def _is_finished(settings: AdaptSettings) -> bool:
    return _progress(settings.out).finish_mark is not None and _check(settings, _corpus_files(settings)) is not None


def _progress(folder: str) -> JobProgress:
    """Return the progress in the new model's folder. Nothing before its last file can be resumed."""
    names = storage.list_names(folder)
    has_begun = ADAPTATION_FILE in names
    return JobProgress(has_begun=has_begun, finish_mark=0 if has_begun and _CONFIG_FILE in names else None)


def _costs(settings: AdaptSettings, planned: PlannedOutputs) -> list[Cost]:
    """Tell the later stages of a plan the new model's sizes. Making it costs too little to count."""
    out = storage.absolute(settings.out)
    if _progress(out).finish_mark is not None:
        shape = resolve_model(out).estimated_architecture()
    else:
        shape = planned.shape_of(settings.model) or resolve_model(settings.model).estimated_architecture()
        # Only the corpus tells how many pieces it uses. One language needs about as many as a new vocabulary gets.
        usual_rows = shape.vocab_size if settings.method == "extend" else min(shape.vocab_size, USUAL_SIZE)
        shape = dataclasses.replace(shape, vocab_size=settings.vocab_size or usual_rows)
    planned.shapes[out], planned.embedding_rows[out] = shape, shape.vocab_size
    return []


COMMAND = Command(
    AdaptSettings,
    lambda settings: print(format_report(adapt_tokenizer(settings))),
    check=lambda settings: _check(settings, _corpus_files(settings)),
    fetch=lambda settings: fetch_model(settings.model, weights=True),
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
    costs=_costs,
)
