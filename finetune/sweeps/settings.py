"""The flags of `gapsum sweep`: those of `gapsum finetune`, and the lists whose combinations are its cells.

A sweep decides no default itself. Each cell is a `gapsum finetune` command line, which resolves its own plan.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.placement import Placement
from finetune.data.in_memory import rows_to_cached_datasets
from finetune.models.bertsum.presets import has_pretrained_encoder
from finetune.reports.sweeps.results import PREDICTIONS_HELP
from finetune.training.presets import FEW_SHOT
from finetune.training.settings import FinetuneOptions
from gapsum.commands.command import parse_flag_value
from gapsum.commands.settings import find_setting, flag_of, setting, setting_specs
from gapsum.model.resolve import ModelKind, resolve_model
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.defaults import USUAL_TRAINING

# In --init, this word stands for a model with random weights.
SCRATCH = "scratch"


@dataclass(frozen=True)
class ModelSpecific:
    """Settings that reach only the cells of some models, so that one command can compare models of several kinds."""

    settings: tuple[str, ...]
    # Says whether the cells of a model get them. It takes the model's name, or None for a model from scratch.
    applies_to: Callable[[str | None], bool]
    # These complete "FLAG is for ..." and "Add ... to --init", if no model of the sweep gets them.
    models: str
    example: str


def is_decoder_only(init: str | None) -> bool | None:
    """Return whether a starting model is decoder-only, or None if an earlier stage has yet to make it."""
    try:
        return init is not None and resolve_model(init).kind is ModelKind.DECODER_ONLY
    except MissingInputError:
        return None


MODEL_SPECIFIC = (
    ModelSpecific(("tokenizer", "decoder_layers"), lambda init: init is None, "a model from scratch", SCRATCH),
    ModelSpecific(("prompt",), lambda init: is_decoder_only(init) is not False, "a decoder-only model", "one"),
    ModelSpecific(("prefix", "chunk_tokens"), lambda init: not is_decoder_only(init), "an encoder-decoder", "one"),
)
_SAME_DOCUMENTS = "All cells are tested on the same documents."
# The settings that --grid refuses, each with the reason or the remedy.
_NOT_IN_A_GRID = {
    "seed": "Use --seeds.",
    "examples": "Use --examples.",
    "init": "Use --init.",
    "system": "Systems' losses do not compare. Make a sweep for each, and give them all to `gapsum report`.",
    "limited_recall": "All cells are scored in the same way.",
    "cut": "All cells are tested in the same way.",
    "out": "Each cell gets a folder in --out.",
    **dict.fromkeys(("folds", "test_size", "validation_size"), _SAME_DOCUMENTS),
    **dict.fromkeys(("test_examples", "split_rules", "encoding"), _SAME_DOCUMENTS),
}


def _sizes_as_text(sizes: Any) -> list[str]:
    """Return `--examples` as texts, since Python and TOML may give numbers."""
    if not isinstance(sizes, list | tuple):
        sizes = [sizes]
    return [str(size) for size in sizes]


def _grid_as_text(grid: Any) -> Any:
    """Return `--grid` as texts, since Python and TOML may give a table of each setting's values."""
    if not isinstance(grid, Mapping):
        return grid
    axes = []
    for name, given in grid.items():
        if isinstance(given, str):  # It lists its values as on the command line.
            axes.append(f"{name}={given}")
            continue
        values = list(given) if isinstance(given, Iterable) else [given]
        for value in values:
            if value is None or "," in str(value):
                raise GapsumError(f"--grid {name}: a value can neither be None nor have a comma, as {value!r} does.")
        axes.append(f"{name}={','.join(map(str, values))}")
    return axes


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Placement, FinetuneOptions):
    """The settings of `gapsum sweep`."""

    out: str = setting("the sweep's folder; the same command continues the sweep", metavar="DIR", may_change=True)
    seed: int | None = setting("a single seed, in place of --seeds", None, minimum=0)  # type: ignore[assignment]
    keep_weights: Literal["best", "all", "model", "none"] = setting(  # type: ignore[assignment]
        "best keeps only each data set's best model, in DATASET/best; with all or model, each cell also keeps "
        "its checkpoints and its model, or the model alone; none keeps no model",
        "best",
        may_change=True,
        topic="Checkpoints and metrics",
    )
    datasets: tuple[str, ...] = setting(
        "the data sets: known names, NAME=PATH, files or folders",
        positional=True,
        metavar="DATASET",
        convert=rows_to_cached_datasets,
    )
    init: tuple[str, ...] = setting(
        f"the models to start from: runs, checkpoints, models' folders, hub names, or {SCRATCH} for random weights",
        metavar="MODEL,...",
        topic="Main options",
    )
    examples: tuple[str, ...] = setting(
        "the numbers of training examples to try; all takes the whole training split",
        ("0", "10", "100", "1000", "10000"),
        metavar="N,N,...",
        convert=_sizes_as_text,
    )
    seeds: tuple[int, ...] = setting(
        "the seeds to try; each draws its own training examples", (0, 1, 2), minimum=0, metavar="N,N,..."
    )
    grid: tuple[str, ...] = setting(
        "values to try for another flag, of which validation chooses the best; may be repeated",
        (),
        repeated=True,
        metavar="NAME=V1,V2",
        convert=_grid_as_text,
    )
    prune: bool = setting("with --grid, give further seeds only to the points that validation has not ruled out", True)
    at_once: int | None = setting("with --on, run at most N cells at one time (default: 16)", None, minimum=1)
    predictions: tuple[str, ...] = setting(PREDICTIONS_HELP, (), repeated=True, metavar="NAME=FILE")
    gather: bool = setting("run no cell, and write the tables and the report from the cells that are finished", False)
    prune_after: int | None = setting(
        "run no cell, and prune those that the first N seeds rule out; with --on, a job does this between the seeds",
        None,
        minimum=1,
    )
    dry_run: bool = setting("print the cells that would run, or with --on what would be submitted", False)

    def _check_together(self) -> None:
        """Check the sweep's own flags. Those of `gapsum finetune` are checked in each cell, with its grid's values."""
        if self.seed is not None:
            if self.seeds not in (find_setting(SweepSettings, "seeds").default, (self.seed,)):
                raise GapsumError("--seed is one seed in place of --seeds. Give one of them.")
            object.__setattr__(self, "seeds", (self.seed,))
        for name in ("examples", "seeds"):
            if not getattr(self, name):
                raise GapsumError(f"{flag_of(name)} needs at least one value.")
        for size in self.examples:
            if size != "all" and not size.isdecimal():
                raise GapsumError(f"--examples takes whole numbers and `all`, not '{size}'.")

        varied, given = self._grid_points()[0], self._options_for_cells()
        for name in varied:
            if name in given and name != "keep_weights":  # Its default differs from that of `gapsum finetune`.
                raise GapsumError(f"{flag_of(name)} is given, and is also in --grid. Leave one out.")
        if self.at_once and self.on == "local":
            raise GapsumError(
                "Cells run one after another on one machine. Give --at-once with --on, or to `gapsum submit` itself."
            )
        if SCRATCH in self.init and has_pretrained_encoder(self.system):
            raise GapsumError(f"{self.system} starts from an encoder. From {SCRATCH}, it is transformer-ext or -abs.")
        if "cool_down_from" in given | varied:
            raise GapsumError("--cool-down-from continues one run, so it is for `gapsum finetune`.")
        if self.test_examples == 0:
            raise GapsumError("--test-examples must be at least 1, since a sweep compares test scores.")

    @property
    def _validates(self) -> bool:
        """Return whether the flags leave the cells any validation examples, or have them cross-validated."""
        return bool(self.folds) or 0 not in (self.validation_size, self.validation_examples)

    @property
    def _runs_cells(self) -> bool:
        """Return False for the jobs that a scheduler runs between the cells and after them."""
        return not (self.gather or self.prune_after)

    def _options_for_cells(self) -> dict[str, Any]:
        """Return the flags to pass on to the cells: those whose values differ from `gapsum finetune`'s defaults.

        `sweep.json` records these, so a flag that is given its usual value must count as left out. With few-shot there
        are no usual values, since that preset has a schedule of its own.
        """
        may_be_few_shot = self.preset == FEW_SHOT or self.folds or any(FEW_SHOT in axis for axis in self.grid)
        usual = {} if may_be_few_shot else USUAL_TRAINING | {"preset": "base"}
        options = {}
        for spec in setting_specs(FinetuneOptions):
            value = getattr(self, spec.name)
            if spec.name not in ("out", "seed") and value not in (spec.default, usual.get(spec.name, spec.default)):
                options[spec.name] = value
        return options

    def _sizes(self) -> list[int | None]:
        """Return the numbers in `--examples`, with None for `all`."""
        return [None if size == "all" else int(size) for size in self.examples]

    def _grid_points(self) -> list[dict[str, Any]]:
        """Return every combination of the values in `--grid`. Without a grid, there is one that sets nothing."""
        axes: dict[str, list[Any]] = {}
        for text in self.grid:
            try:
                name, values = _parse_axis(text)
            except GapsumError as error:
                raise GapsumError(f"--grid {text}: {error}") from error
            axes.setdefault(name, []).extend(values)
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def setting_of_axis(text: str) -> str:
    """Return the name of the setting that one `--grid NAME=V1,V2` varies."""
    return text.partition("=")[0].strip(" -").replace("-", "_")


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    """Return the setting's name and the checked values of one `--grid NAME=V1,V2`."""
    name, listed = setting_of_axis(text), text.partition("=")[2]
    if not listed:
        raise GapsumError("It needs the form NAME=V1,V2, such as learning-rate=1e-4,5e-4.")
    if name in _NOT_IN_A_GRID:
        raise GapsumError(f"This setting cannot be in a grid. {_NOT_IN_A_GRID[name]}")
    spec, words = find_setting(FinetuneOptions, name), listed.split(",")
    if spec.kind is bool:
        values = [{"true": True, "false": False}.get(word.strip().lower(), word) for word in words]
    else:
        values = [parse_flag_value(spec, word) for word in words]
    return name, [spec.validate(value) for value in values]
