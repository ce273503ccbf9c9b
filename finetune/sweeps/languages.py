"""Decides one language for each data set of a sweep, so that all its cells are scored by the same rules."""

from collections.abc import Mapping, Sequence

from finetune.data.dataset import Dataset
from finetune.reports.sweeps.sweep_folder import SweepFolder, safe_file_name
from finetune.sweeps.cells import PlannedCell, canonical_dataset
from finetune.training.language import choose_dataset_language, language_of_run
from gapsum.runtime.errors import MissingInputError
from gapsum.training.run import RunFolder, fold_folder


def decide_languages(cells: Sequence[PlannedCell], folder: SweepFolder, datasets: Mapping[str, Dataset]) -> None:
    """Add to `folder.languages` the data sets that lack one. The cells read it from `sweep.json` when they begin."""
    for name, dataset in datasets.items():
        source = canonical_dataset(name)
        undecided = [cell for cell in cells if cell.values["dataset"] == source and not cell.values.get("language")]
        if not undecided:
            continue
        label = undecided[0].cell.dataset
        if safe_file_name(label) in folder.languages:
            continue
        models = dict.fromkeys(cell.values["init"] or cell.values.get("tokenizer") for cell in undecided)
        try:
            language = _language_of_begun_cell(folder, label)
            language = language or choose_dataset_language(name, dataset, [model for model in models if model])
        except MissingInputError:  # An earlier stage has yet to make a model, so the cells decide by the same rule.
            continue
        folder.languages[safe_file_name(label)] = language


def _language_of_begun_cell(folder: SweepFolder, dataset: str) -> str | None:
    """Return the language of the first cell on this data set that has decided one without `--language`."""
    for cell in folder.cells.values():
        if cell.dataset != dataset or "language" in cell.grid or cell.shared.get("language"):
            continue
        path = folder.folder_of(cell)
        if language := language_of_run(RunFolder(path)) or language_of_run(RunFolder(fold_folder(path, 1))):
            return language
    return None
