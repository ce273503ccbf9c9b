"""Finds a recipe's TOML file, and turns it into stages."""

import fnmatch
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage
from cluster.recipes.placeholders import Variables, as_list, as_text, fill_in
from gapsum.commands.command import parse_settings_table, read_toml
from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

_SHIPPED_FOLDER = Path(__file__).parent / "shipped"
_RECIPE_KEYS = {
    "format_version": int,
    "description": str,
    "optional": list,
    "variables": dict,
    "scales": dict,
    "stage": list,
}
_STAGE_KEYS = {"name": str, "command": str, "after": list, "grid": dict, "resources": dict}
_TYPE_NAMES = {str: "text", list: "a list", dict: "a table", int: "a whole number"}


def shipped_recipes() -> dict[str, str]:
    """Return the paths of the recipes that come with gapsum, by name."""
    return {path.stem: str(path) for path in sorted(_SHIPPED_FOLDER.glob("*.toml"))}


def is_file_path(recipe: str) -> bool:
    """Return whether `recipe` is the path of a user's file, and not the name of a shipped recipe."""
    return recipe.endswith(".toml") or "/" in recipe


def recipe_path(recipe: str) -> str:
    """Return the absolute path of a user's file or of a shipped recipe."""
    if is_file_path(recipe):
        return storage.absolute(recipe)
    shipped = shipped_recipes()
    if recipe not in shipped:
        raise GapsumError(f"There is no recipe '{recipe}'. Give a .toml file, or one of: {', '.join(shipped)}.")
    return shipped[recipe]


def recipe_stages(recipe: str, out: str, assignments: Sequence[str], scale: str | None = None) -> list[Stage]:
    """Return a recipe's stages with all placeholders filled in. `assignments` are NAME=VALUE, as given to --set."""
    contents = read_toml(recipe_path(recipe))
    try:
        _check_keys(contents, _RECIPE_KEYS, "The recipe")
        if contents.get("format_version", 1) != formats.RECIPE.version:
            raise GapsumError(f"Its format_version is {contents['format_version']}. Upgrade gapsum.")
        if not contents.get("stage"):
            raise GapsumError("It has no [[stage]].")
        declared = _declared_variables(contents, scale)
        variables = _resolve_variables(declared, contents.get("optional", []), out, assignments)
        return _build_stages(contents["stage"], variables)
    except GapsumError as error:
        raise GapsumError(f"{recipe}: {error}") from error


def _check_keys(table: Any, key_types: Mapping[str, type], subject: str, required: Sequence[str] = ()) -> None:
    """Raise if the table has an unknown key or a value of the wrong type, or lacks a required key."""
    if not isinstance(table, dict):
        raise GapsumError(f"{subject} must be a table.")
    for key, value in table.items():
        if key not in key_types:
            raise GapsumError(f"{subject} has the unknown key '{key}'. Its keys are: {', '.join(key_types)}.")
        if not isinstance(value, key_types[key]):
            raise GapsumError(f"{subject}: '{key}' must be {_TYPE_NAMES[key_types[key]]}.")
    if missing := [key for key in required if key not in table]:
        raise GapsumError(f"{subject} has no '{missing[0]}'.")


def _declared_variables(contents: Mapping[str, Any], scale: str | None) -> Variables:
    """Return the recipe's [variables], with the values of the chosen scale in their place."""
    declared, scales = contents.get("variables", {}), contents.get("scales", {})
    for name, values in scales.items():
        _check_keys(values, dict.fromkeys(declared, object), f"The scale {name}")
    if scale is None:
        return declared
    if scale not in scales:
        others = f", only: {', '.join(scales)}" if scales else ""
        raise GapsumError(f"It has no scale '{scale}'{others}.")
    return declared | scales[scale]


def _resolve_variables(
    declared: Variables, optional: Sequence[Any], out: str, assignments: Sequence[str]
) -> dict[str, Any]:
    """Return each variable's value, from --set or else from the recipe, where it may use `out` and those above it.

    An `optional` variable that is empty becomes an empty list, so that a word with {*name} in it is left out.
    """
    if undeclared := [name for name in optional if not isinstance(name, str) or name not in declared]:
        raise GapsumError(f"'optional' names {undeclared[0]}, which is not among its [variables].")
    assigned = _parse_assignments(assignments, declared)
    if "out" in declared:
        raise GapsumError("The variable 'out' is always --out. Choose another name.")
    variables: dict[str, Any] = {"out": out}
    for name, default in declared.items():
        value = assigned[name] if name in assigned else fill_in(default, variables)
        if name in optional:
            value = [] if value == "" else value
        # Any other variable that is declared empty must be set. A list that is declared with items may be emptied.
        elif value == "" or value == default == []:
            raise GapsumError(f"It needs --set {name}=VALUE.")
        variables[name] = value
    return variables


def _parse_assignments(assignments: Sequence[str], declared: Variables) -> dict[str, Any]:
    """Return the values of --set by name. That of a variable which is declared as a list is split at its commas.

    A comma within an item has a backslash before it.
    """
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        name = name.replace("-", "_")
        if not equals or name not in declared:
            raise GapsumError(f"--set {assignment} needs the form NAME=VALUE, with one of: {', '.join(declared)}.")
        items = [item.replace("\\,", ",") for item in re.split(r"(?<!\\),", text) if item]
        values[name] = items if isinstance(declared[name], list) else text
    return values


def _build_stages(tables: Sequence[Any], variables: dict[str, Any]) -> list[Stage]:
    """Return a stage for each [[stage]] table and each point of its grid."""
    stages: dict[str, Stage] = {}
    for number, table in enumerate(tables, 1):
        _check_keys(table, _STAGE_KEYS, f"Stage {number}", required=("name", "command"))
        for point in _grid_points(table.get("grid", {}), variables):
            stage = _build_stage(table, variables | point, list(stages))
            # Several points of a grid may give the very same stage, which then runs once.
            if stage.name in stages and stages[stage.name] != stage:
                raise GapsumError(f"Two different stages are named {stage.name}. Put the grid's variables in the name.")
            stages[stage.name] = stage
    return list(stages.values())


def _grid_points(grid: Mapping[str, Any], variables: Variables) -> Iterator[dict[str, Any]]:
    """Yield every combination of the grid's values. An empty grid has one point."""
    axes = [as_list(fill_in(values, variables)) for values in grid.values()]
    for values in itertools.product(*axes):
        yield dict(zip(grid, values, strict=True))


def _build_stage(table: Mapping[str, Any], variables: Variables, earlier_names: Sequence[str]) -> Stage:
    name = as_text(fill_in(table["name"], variables))
    try:
        # The command is split before it is filled in, so that a value with spaces or quotes stays one argument.
        template_words = shlex.split(table["command"])
    except ValueError as error:
        raise GapsumError(f"The command of {name} cannot be read: {error}.") from error
    words = [as_text(word) for word in fill_in(template_words, variables)]

    after: list[str] = []
    for pattern in map(as_text, fill_in(table.get("after", []), variables)):
        matches = [pattern] if pattern in earlier_names else fnmatch.filter(earlier_names, pattern)
        if not matches:
            raise GapsumError(f"{name} waits for {pattern}, which is not an earlier stage.")
        after += matches
    resources = _stage_resources(fill_in(table.get("resources", {}), variables), name)

    arguments = Stage.of(words).arguments
    if arguments[:1] == ("submit",) or any(word.partition("=")[0] == "--on" for word in arguments):
        raise GapsumError(f"{name} submits a job itself. Leave that to `gapsum run --on`.")
    return Stage(name, arguments, tuple(dict.fromkeys(after)), resources)


def _stage_resources(table: Mapping[str, Any], stage_name: str) -> Resources:
    """Check and return a stage's `resources`. A count that comes from --set is text, and is converted here."""
    values = dict(table)
    for key in ("nodes", "gpus", "cpus"):
        if isinstance(values.get(key), str) and values[key].isdecimal():
            values[key] = int(values[key])
    return Resources(**parse_settings_table(values, Resources, f"The resources of {stage_name}"))
