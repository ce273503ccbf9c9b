"""Recipes: TOML files of stages, with variables and grids."""

import fnmatch
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage
from gapsum.commands.command import checked_table, read_toml
from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

_SHIPPED = Path(__file__).parent / "shipped"
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([A-Za-z_][\w.-]*)\}")
_EACH = re.compile(r"(?<!\{)\{\*([A-Za-z_][\w-]*)([\w.-]*)\}")
_RECIPE_KEYS = {"format_version": int, "description": str, "variables": dict, "scales": dict, "stage": list}
_STAGE_KEYS = {"name": str, "command": str, "after": list, "grid": dict, "resources": dict}

Variables = Mapping[str, Any]


def shipped_recipes() -> dict[str, str]:
    """Their paths, by name."""
    return {path.stem: str(path) for path in sorted(_SHIPPED.glob("*.toml"))}


def earlier_editions(recipe: str) -> list[str]:
    """Return the paths of a shipped recipe as it was released before. No two editions have the same stage names."""
    return sorted(str(path) for path in _SHIPPED.glob("earlier/*.toml") if path.name.partition(".")[0] == recipe)


def recipe_path(recipe: str) -> str:
    if recipe.endswith(".toml") or "/" in recipe:
        return storage.absolute(recipe)
    if recipe not in (shipped := shipped_recipes()):
        raise GapsumError(f"There is no recipe '{recipe}'. Give a .toml file, or one of: {', '.join(shipped)}.")
    return shipped[recipe]


def recipe_stages(recipe: str, out: str, assignments: Sequence[str], scale: str | None = None) -> list[Stage]:
    """`assignments` are NAME=VALUE, as given to --set."""
    path = recipe_path(recipe)
    contents = read_toml(path)
    try:
        _check_keys(contents, _RECIPE_KEYS, "The recipe")
        if contents.get("format_version", 1) != formats.RECIPE.version:
            raise GapsumError(f"Its format_version is {contents['format_version']}. Upgrade gapsum.")
        if not contents.get("stage"):
            raise GapsumError("It has no [[stage]].")
        variables = _variables(_scaled(contents, scale), out, assignments)
        stages: dict[str, Stage] = {}
        for number, table in enumerate(contents["stage"], 1):
            _check_keys(table, _STAGE_KEYS, f"Stage {number}", required=("name", "command"))
            for point in _grid_points(table.get("grid", {}), variables):
                stage = _stage(table, variables | point, stages)
                # Points of a grid may share a stage, which then runs once.
                if stages.setdefault(stage.name, stage) != stage:
                    raise GapsumError(
                        f"Two different stages are named {stage.name}. Put the grid's variables in the name."
                    )
        return list(stages.values())
    except GapsumError as error:
        raise GapsumError(f"{recipe}: {error}") from error


def _check_keys(table: Any, kinds: Mapping[str, type], subject: str, required: Sequence[str] = ()) -> None:
    if not isinstance(table, dict):
        raise GapsumError(f"{subject} must be a table.")
    for key, value in table.items():
        if key not in kinds:
            raise GapsumError(f"{subject} has the unknown key '{key}'. Its keys are: {', '.join(kinds)}.")
        if not isinstance(value, kinds[key]):
            wanted = {str: "text", list: "a list", dict: "a table", int: "a whole number"}[kinds[key]]
            raise GapsumError(f"{subject}: '{key}' must be {wanted}.")
    if missing := [key for key in required if key not in table]:
        raise GapsumError(f"{subject} has no '{missing[0]}'.")


def _scaled(contents: Mapping[str, Any], scale: str | None) -> Variables:
    """The declared variables, with a scale's values in their place."""
    declared, scales = contents.get("variables", {}), contents.get("scales", {})
    for name, values in scales.items():
        _check_keys(values, dict.fromkeys(declared, object), f"The scale {name}")
    if scale is not None and scale not in scales:
        raise GapsumError(f"It has no scale '{scale}'" + (f", only: {', '.join(scales)}." if scales else "."))
    return declared | scales.get(scale, {})


def _variables(declared: Variables, out: str, assignments: Sequence[str]) -> dict[str, Any]:
    """A variable may use `out` and those above it. An empty one must be set."""
    given = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or (name := name.replace("-", "_")) not in declared:
            raise GapsumError(f"--set {assignment} needs the form NAME=VALUE, with one of: {', '.join(declared)}.")
        given[name] = [item for item in text.split(",") if item] if isinstance(declared[name], list) else text
    if "out" in declared:
        raise GapsumError("The variable 'out' is always --out. Choose another name.")
    variables: dict[str, Any] = {"out": out}
    for name, value in declared.items():
        variables[name] = given[name] if name in given else _filled(value, variables)
        is_emptied_list = variables[name] == [] and value != []
        if variables[name] in ("", []) and not is_emptied_list:
            raise GapsumError(f"It needs --set {name}=VALUE.")
    return variables


def _grid_points(grid: Mapping[str, Any], variables: Variables) -> Iterator[dict[str, Any]]:
    axes = [_filled(values, variables) for values in grid.values()]
    for values in itertools.product(*map(_as_list, axes)):
        yield dict(zip(grid, values, strict=True))


def _stage(table: Mapping[str, Any], variables: Variables, earlier: Mapping[str, Stage]) -> Stage:
    name = _text(_filled(table["name"], variables))
    try:
        # Divided before it is filled in, so that a value with spaces or quotes stays one argument.
        words = [_text(word) for word in _filled(shlex.split(table["command"]), variables)]
    except ValueError as error:
        raise GapsumError(f"The command of {name} cannot be read: {error}.") from error
    after: list[str] = []
    for pattern in map(_text, _filled(table.get("after", []), variables)):
        if not (matches := [pattern] if pattern in earlier else fnmatch.filter(earlier, pattern)):
            raise GapsumError(f"{name} waits for {pattern}, which is not an earlier stage.")
        after += matches
    asked = {key: _number_if_one(key, value) for key, value in _filled(table.get("resources", {}), variables).items()}
    resources = Resources(**checked_table(asked, Resources, f"The resources of {name}"))
    arguments = Stage.of(words).arguments
    if arguments[:1] == ("submit",) or any(word.partition("=")[0] == "--on" for word in arguments):
        raise GapsumError(f"{name} submits a job itself. Leave that to `gapsum run --on`.")
    return Stage(name, arguments, tuple(dict.fromkeys(after)), resources)


def _number_if_one(key: str, value: Any) -> Any:
    """--set gives text."""
    return int(value) if key in ("nodes", "gpus", "cpus") and isinstance(value, str) and value.isdecimal() else value


def _filled(value: Any, variables: Variables) -> Any:
    """A placeholder that stands alone keeps its type, and in a list a list is spliced in.

    Text with {*name} becomes a list: the text once for each item of that variable.
    """
    if isinstance(value, dict):
        return {key: _filled(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [part for item in value for part in _as_list(_filled(item, variables))]
    if not isinstance(value, str):
        return value
    if each := _EACH.search(value):
        items, single = _look_up(each[1], variables), value.replace(f"{{*{each[1]}", f"{{{each[1]}")
        return [part for item in _as_list(items) for part in _as_list(_filled(single, {**variables, each[1]: item}))]
    if (alone := _PLACEHOLDER.fullmatch(value)) and alone[1]:
        return _look_up(alone[1], variables)
    return _PLACEHOLDER.sub(lambda match: _text(_look_up(match[1], variables)) if match[1] else match[0][0], value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _look_up(name: str, variables: Variables) -> Any:
    value: Any = variables
    for key in name.split("."):
        if key == "label" and isinstance(value, str):  # For a name or a folder: xsum=some/files gives xsum.
            value = re.sub(r"[^\w.-]+", "-", value.partition("=")[0].rstrip("/").rpartition("/")[2])
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            raise GapsumError(f"{{{name}}} is not defined. The variables are: {', '.join(variables)}.")
    return value


def _text(value: Any) -> str:
    if isinstance(value, dict):
        raise GapsumError(f"A table stands where text is needed. Name one of its keys: {', '.join(value)}.")
    return ",".join(map(_text, value)) if isinstance(value, list) else str(value)
