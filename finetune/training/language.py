"""Decides the language of a fine-tuning or calibration run, which its sentence splitting and its ROUGE follow."""

import re
from collections.abc import Sequence

from finetune.data.dataset import Dataset
from finetune.training.plan import RunPlan
from finetune.training.splits import sample_examples
from gapsum.io import formats, storage
from gapsum.labelled.catalog import find_known_dataset
from gapsum.model.language import language_of_model
from gapsum.model.resolve import Model
from gapsum.text.language import ENGLISH, StoredLanguage, choose_language
from gapsum.training.run import RunFolder, fold_folder
from tokenizer.language import has_token_for
from tokenizer.stock import StockTokenizer

_FOLD_SUFFIX = re.compile(r"/folds/\d+$")
_CELL_FOLDER = re.compile(r"(?P<sweep>.+)/(?P<dataset>[^/]+)/[^/]+/examples-[^/]+")


def choose_run_language(plan: RunPlan, dataset: Dataset) -> str:
    """Return the language of a run that begins. Folds and a sweep's cells share one, so that their scores compare."""
    settings = plan.settings
    if settings.language:
        return settings.language
    folder = storage.absolute(settings.out)
    if plan.folds:
        folder = _FOLD_SUFFIX.sub("", folder) if plan.fold else folder
        if language := language_of_run(RunFolder(fold_folder(folder, 1))):
            return language
    if language := _language_in_sweep(folder):
        return language
    model = settings.init or plan.model.tokenizer
    return choose_dataset_language(settings.dataset, dataset, [model] if model else [])


def choose_dataset_language(name: str, dataset: Dataset, models: Sequence[str]) -> str:
    """Return the language in which these models are trained on a data set without `--language`, and say why.

    That is the language of a known data set, or else the one that the models have stored, or else the detected one.
    Models that have stored different languages leave it to detection.
    """
    if known := find_known_dataset(name):
        stored: StoredLanguage | None = StoredLanguage(known.language, f"the data set {known.name}")
    else:
        of_models = [language for language in map(language_of_model, models) if language]
        stored = of_models[0] if len({language.code for language in of_models}) == 1 else None
    # ROUGE compares summaries, so they count first. Short ones may not tell.
    examples = sample_examples(dataset)
    summaries = (example.references[0] for example in examples)
    return choose_language(None, stored, summaries, (example.document for example in examples))


def language_of_run(run: RunFolder) -> str | None:
    """Return the language that a run has stored, or None if it has not got so far."""
    start = run.derived_values.get("start") if run.exists else None
    return start["decoding"]["language"] if start else None


def _language_in_sweep(run_folder: str) -> str | None:
    """Return the language that a sweep has stored for the data set of this run, if the run is one of its cells."""
    cell = _CELL_FOLDER.fullmatch(run_folder)
    if cell is None:
        return None
    path = storage.join(cell["sweep"], "sweep.json")
    return formats.SWEEP.read(path)["languages"].get(cell["dataset"]) if formats.SWEEP.peek(path) else None


def language_for_token(init: Model, language: str) -> str | None:
    """Return a language that was not given if it is to replace the language token of a stock model, and else None.

    English never does, since it is also taken where nothing is known. A model that translates keeps its tokens too.
    """
    if language == ENGLISH:
        return None
    tokenizer = StockTokenizer(init.folder)
    translates = getattr(tokenizer.auto, "src_lang", None) != getattr(tokenizer.auto, "tgt_lang", None)
    return language if not translates and has_token_for(tokenizer, language) else None
