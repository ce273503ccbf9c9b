"""The settings of `gapsum sweep`: those of `gapsum finetune`, and the lists to cross."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.placement import Placement
from finetune.data.in_memory import rows_to_cached_datasets
from finetune.models.bertsum.presets import is_pretrained
from finetune.reports.results import PREDICTIONS_HELP
from finetune.training.presets import FEW_SHOT
from finetune.training.settings import FinetuneOptions
from gapsum.commands.command import read_value
from gapsum.commands.settings import FROM_PRESET, flag_of, setting, spec_named, specs_of
from gapsum.runtime.errors import GapsumError
from gapsum.training.settings import USUAL_TRAINING

SCRATCH = "scratch"
# Settings that only its cells get.
FROM_NOTHING = ("tokenizer", "decoder_layers")
_USUAL = USUAL_TRAINING | {"preset": "base"}
_NOT_IN_A_GRID = {
    "seed": "Use --seeds.",
    "examples": "Use --examples.",
    "init": "Use --init.",
    "system": "Systems' losses do not compare. Make a sweep for each, and give them all to `gapsum report`.",
    "limited_recall": "All cells are scored in the same way.",
    "cut": "All cells are tested in the same way.",
    "out": "Each cell gets a folder in --out.",
    **dict.fromkeys(("folds", "test_size", "validation_size"), "All cells are tested on the same documents."),
    **dict.fromkeys(("test_examples", "split_rules", "encoding"), "All cells are tested on the same documents."),
}


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Placement, FinetuneOptions):
    """The settings of `gapsum sweep`."""

    out: str = setting("the sweep's folder; the same command continues it", metavar="DIR", may_change=True)
    seed: int | None = setting("one seed, in place of --seeds", None, minimum=0)  # type: ignore[assignment]
    keep_weights: Literal["all", "model", "none"] = setting(
        "what each finished cell keeps: checkpoints and model, the model, or neither",
        "none",
        may_change=True,
        topic="Checkpoints and metrics",
    )
    datasets: tuple[str, ...] = setting(
        "known names, NAME=PATH, files or folders", positional=True, metavar="DATASET", convert=rows_to_cached_datasets
    )
    init: tuple[str, ...] = setting(
        f"starting models: runs, transformers folders, hub names, or {SCRATCH} for none",
        metavar="MODEL,...",
        topic="Main options",
    )
    examples: tuple[str, ...] = setting(
        "sizes of the training set: numbers, or all",
        ("0", "10", "100", "1000", "10000"),
        metavar="N,N,...",
        convert=lambda sizes: [str(size) for size in (sizes if isinstance(sizes, list | tuple) else [sizes])],
    )
    seeds: tuple[int, ...] = setting("each draws its own examples", (0, 1, 2), minimum=0, metavar="N,N,...")
    grid: tuple[str, ...] = setting(
        "values to try for another setting, chosen among by validation; may be repeated",
        (),
        repeated=True,
        metavar="NAME=V1,V2",
    )
    predictions: tuple[str, ...] = setting(PREDICTIONS_HELP, (), repeated=True, metavar="NAME=FILE")
    gather: bool = setting("run no cell, and write the tables and the report from those that are finished", False)
    dry_run: bool = setting("print the cells that would run, or with --on what would be submitted", False)

    def __post_init__(self) -> None:
        # What is left to the preset stays open: each cell has its own, by data set and size.
        for spec in specs_of(type(self)):
            if (value := getattr(self, spec.name)) is not FROM_PRESET:
                object.__setattr__(self, spec.name, spec.checked(value))
            elif spec.name in _USUAL and not self._is_few_shot():
                object.__setattr__(self, spec.name, _USUAL[spec.name])
        if self.seed is not None:
            if self.seeds not in (spec_named(SweepSettings, "seeds").default, (self.seed,)):
                raise GapsumError("--seed is one seed in place of --seeds. Give one of them.")
            object.__setattr__(self, "seeds", (self.seed,))
        for name in ("examples", "seeds"):
            if not getattr(self, name):
                raise GapsumError(f"{flag_of(name)} needs at least one value.")
        self._sizes()
        varied = self._grid_points()[0]
        given = self._options()
        if twice := [name for name in varied if name in given and name != "keep_weights"]:
            raise GapsumError(f"{flag_of(twice[0])} is given, and is also in --grid. Leave one out.")
        if SCRATCH not in self.init and (name := next(filter((given | varied).__contains__, FROM_NOTHING), "")):
            raise GapsumError(f"{flag_of(name)} is for a model from nothing. Add {SCRATCH} to --init, or leave it out.")
        if SCRATCH in self.init and is_pretrained(self.system):
            raise GapsumError(f"{self.system} starts from an encoder. From {SCRATCH}, it is transformer-ext or -abs.")
        if "cool_down_from" in given | varied:
            raise GapsumError("--cool-down-from continues one run, so it is for `gapsum finetune`.")
        if self.test_examples == 0:
            raise GapsumError("--test-examples must be at least 1, since a sweep compares test scores.")

    def _is_few_shot(self) -> bool:
        """That preset has a schedule of its own."""
        return self.preset == FEW_SHOT or self.folds is not None or any(FEW_SHOT in axis for axis in self.grid)

    def _options(self) -> dict[str, Any]:
        """The values that differ from the defaults of `gapsum finetune`."""
        specs = (spec for spec in specs_of(FinetuneOptions) if spec.name not in ("out", "seed"))
        usual = {} if self._is_few_shot() else _USUAL
        defaults = {spec.name: usual.get(spec.name, spec.default) for spec in specs}
        return {name: value for name, default in defaults.items() if (value := getattr(self, name)) != default}

    def _sizes(self) -> list[int | None]:
        if wrong := [text for text in self.examples if text != "all" and not text.isdecimal()]:
            raise GapsumError(f"--examples takes whole numbers and `all`, not '{wrong[0]}'.")
        return [None if text == "all" else int(text) for text in self.examples]

    def _grid_points(self) -> list[dict[str, Any]]:
        """Without a grid, one point that sets nothing."""
        axes: dict[str, list[Any]] = {}
        for text in self.grid:
            try:
                name, values = _axis(text)
            except GapsumError as error:
                raise GapsumError(f"--grid {text}: {error}") from error
            axes.setdefault(name, []).extend(values)
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _axis(text: str) -> tuple[str, list[Any]]:
    name, _, listed = text.partition("=")
    name = name.strip(" -").replace("-", "_")
    if not listed:
        raise GapsumError("It needs the form NAME=V1,V2, such as learning-rate=1e-4,5e-4.")
    if name in _NOT_IN_A_GRID:
        raise GapsumError(f"This setting cannot be in a grid. {_NOT_IN_A_GRID[name]}")
    spec = spec_named(FinetuneOptions, name)
    parts = listed.split(",")
    if spec.kind is bool:
        return name, [spec.checked({"true": True, "false": False}.get(part.strip().lower(), part)) for part in parts]
    return name, [spec.checked(read_value(spec, part)) for part in parts]
