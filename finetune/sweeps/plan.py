"""From a sweep's settings to its cells, and from each cell to a `gapsum finetune` command line."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from cluster.jobs.stage import Stage
from finetune.data.catalog import find_known_dataset, short_name
from finetune.data.dataset import Dataset, SplitSettings
from finetune.data.split_rules import resolve_split_rules
from finetune.models.settings import DecodingSettings
from finetune.reports.sweep_folder import Cell, SweepFolder
from finetune.sweeps.settings import FROM_NOTHING, SCRATCH, SweepSettings
from finetune.training.settings import FinetuneOptions, FinetuneSettings
from gapsum.commands.command import arguments_for
from gapsum.commands.settings import specs_of
from gapsum.io.formats import SPLIT_RULES
from gapsum.io.model_source import canonical_path
from gapsum.training.run import RunFolder

_DECIDING = [spec.name for spec in specs_of(FinetuneOptions) if not spec.rules.may_change and spec.name != "seed"]
# What a model writes depends on these even if it is not trained.
_WITHOUT_TRAINING = {
    *(field.name for settings in (DecodingSettings, SplitSettings) for field in dataclasses.fields(settings)),
    *FROM_NOTHING,
    *("preset", "folds", "test_examples", "limited_recall", "system", "sentence_layers", "interval_segments"),
    *("support", "checker", "cut"),
}


@dataclasses.dataclass(frozen=True)
class PlannedCell:
    cell: Cell
    # The cell's own settings, and those that the user gave. The rest is left to `finetune`.
    values: Mapping[str, Any]

    @property
    def stage(self) -> Stage:
        return Stage(self.cell.name, ("finetune", *arguments_for(FinetuneSettings, self.values)), family="cells")


def plan(settings: SweepSettings, folder: SweepFolder, loaded: Mapping[str, Dataset]) -> list[PlannedCell]:
    """Sizes are held to the training sets that are `loaded`.

    All sizes get their first seed before any gets its second, so that a sweep cut short has whole curves.
    """
    options, points = settings._options(), settings._grid_points()
    if (split_rules := resolve_split_rules(settings)) != SPLIT_RULES:  # All cells are tested on the same documents.
        options["split_rules"] = split_rules
    cut_by_dataset = _cut_by_dataset(folder)
    planned: dict[str, PlannedCell] = {}
    for seed, dataset, model, size, point in itertools.product(
        settings.seeds, settings.datasets, settings.init, settings._sizes(), points
    ):
        source, init = _lasting_dataset(dataset), None if model == SCRATCH else canonical_path(model)
        values = options | point
        values |= {name: None for name in FROM_NOTHING if init and name in values}
        if values.get("tokenizer"):
            values["tokenizer"] = canonical_path(values["tokenizer"])
        grid = {name: values[name] for name in point if values[name] is not None}
        shared = {name: values.get(name) for name in _DECIDING if name not in point}
        if size == 0:
            grid, shared = ({k: v for k, v in part.items() if k in _WITHOUT_TRAINING} for part in (grid, shared))
            unused = {
                *_DECIDING,
                *point,
                "steps",
                "epochs",
                "validate_every",
                "validation_examples",
            } - _WITHOUT_TRAINING
            values = {name: value for name, value in values.items() if name not in unused}
        if "clean_references" in point or (size == 0 and options.get("clean_references")):
            values = _without_idle_support_flags(values)
        if dataset in loaded:
            size = size and min(size, len(loaded[dataset].splits["train"]))
            shared["dataset_fingerprint"] = loaded[dataset].fingerprint
        cell = Cell(
            dataset=folder.label(folder.datasets, source, short_name(dataset)),
            model=folder.label(folder.models, init or "", _model_name(init)),
            examples=size,
            seed=None if size == 0 else seed,
            grid=grid,
            shared=shared,
        )
        own = {"dataset": source, "init": init, "examples": size, "seed": cell.seed or 0, "out": folder.folder_of(cell)}
        if cut_by_dataset.get(cell.dataset) and not find_known_dataset(dataset):
            values.setdefault("cut", True)
        planned.setdefault(cell.name, PlannedCell(cell, values | own))
    return list(planned.values())


def _cut_by_dataset(folder: SweepFolder) -> dict[str, bool]:
    """Return the `--cut` of the first cell of each data set that has begun. Later cells are tested in the same way."""
    found: dict[str, bool] = {}
    for cell in folder.cells.values():
        if cell.dataset not in found and (run := RunFolder(folder.folder_of(cell))).has_begun:
            found[cell.dataset] = run.identity["cut"]
    return found


def _without_idle_support_flags(values: dict[str, Any]) -> dict[str, Any]:
    """They are given for the cells that clean their references, and the others would refuse them."""
    idle = () if values.get("clean_references") else ("min_support", *["checker"] * (not values.get("support")))
    return {name: value for name, value in values.items() if name not in idle}


def _lasting_dataset(dataset: str) -> str:
    if find_known_dataset(dataset) is None:
        return canonical_path(dataset)
    name, _, path = dataset.partition("=")
    return f"{name}={canonical_path(path)}" if path else name


def _model_name(init: str | None) -> str:
    return init.removesuffix("/model").rpartition("/")[2] if init else SCRATCH
