"""Fills in a recipe's placeholders: {name}, {table.key}, {name.label} and {*list}."""

import re
from collections.abc import Mapping
from typing import Any

from gapsum.runtime.errors import GapsumError

Variables = Mapping[str, Any]

# This also matches a doubled brace, which stands for a single one.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?P<name>[A-Za-z_][\w.-]*)\}")
_STARRED_PLACEHOLDER = re.compile(r"(?<!\{)\{\*(?P<name>[A-Za-z_][\w-]*)[\w.-]*\}")


def fill_in(value: Any, variables: Variables) -> Any:
    """Return a value from a recipe with all its placeholders replaced.

    A placeholder that stands alone keeps its variable's type, and a list inside a list is spliced in.
    """
    if isinstance(value, dict):
        return {key: fill_in(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [part for item in value for part in as_list(fill_in(item, variables))]
    if not isinstance(value, str):
        return value
    if starred := _STARRED_PLACEHOLDER.search(value):
        return _repeat_for_each(starred["name"], value, variables)
    alone = _PLACEHOLDER.fullmatch(value)
    if alone and alone["name"]:
        return _look_up(alone["name"], variables)

    def replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return as_text(_look_up(match["name"], variables))
        return "{" if match.group() == "{{" else "}"

    return _PLACEHOLDER.sub(replacement, value)


def _repeat_for_each(name: str, text: str, variables: Variables) -> list[Any]:
    """Return `text` once for each item of the variable `name`, with that item in the place of {*name}."""
    without_star = text.replace("{*" + name, "{" + name)
    copies = []
    for item in as_list(_look_up(name, variables)):
        copies += as_list(fill_in(without_star, {**variables, name: item}))
    return copies


def _look_up(dotted_name: str, variables: Variables) -> Any:
    value: Any = variables
    for key in dotted_name.split("."):
        if key == "label" and isinstance(value, str):
            value = _label(value)
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            raise GapsumError(f"{{{dotted_name}}} is not defined. The variables are: {', '.join(variables)}.")
    return value


def _label(value: str) -> str:
    """Return a value's short form for names and folders: `xsum=some/files` gives `xsum`, and `google/t5` gives `t5`."""
    name = value.partition("=")[0]
    last_part = name.rstrip("/").rpartition("/")[2]
    return re.sub(r"[^\w.-]+", "-", last_part)


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one item."""
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """Return a value as one word, with the items of a list joined by commas."""
    if isinstance(value, dict):
        raise GapsumError(f"A table stands where text is needed. Name one of its keys: {', '.join(value)}.")
    if isinstance(value, list):
        return ",".join(as_text(item) for item in value)
    return str(value)
