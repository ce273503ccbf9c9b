"""Writes what `--help` and the flag reference say about a command's settings."""

import inspect
import textwrap
from dataclasses import MISSING
from typing import Any

from gapsum.commands.settings import HelpTable, Settings, SettingSpec, setting_specs

# A class's flags stand under MAIN, until one of them names a topic.
ARGUMENTS, MAIN = "Arguments", "Main options"
# The headings, in the order of the help.
TOPICS = (
    ARGUMENTS,
    MAIN,
    "Objective",
    "Model size",
    "Optimizer",
    "Validation and test",
    "Decoding",
    "Candidates",
    "Support",
    "Filters",
    "Columns",
    "Resources",
    "Memory and speed",
    "Checkpoints and metrics",
    "BERTSUM",
)
_TABLE_WIDTH = 100


def by_topic(settings: type[Settings]) -> dict[str, list[tuple[SettingSpec, str]]]:
    """Return each topic's settings with their help texts. A command's own flags come before those that it inherits."""
    specs = {spec.name: spec for spec in setting_specs(settings)}
    topic_by_name = {name: ARGUMENTS for name, spec in specs.items() if spec.rules.positional}
    for base in settings.__mro__:
        topic = MAIN
        for name in inspect.get_annotations(base):
            if name in specs:
                topic = vars(base)["__dataclass_fields__"][name].metadata["rules"].topic or topic
                topic_by_name.setdefault(name, topic)

    usual_defaults = settings._usual_defaults()
    entries: dict[str, list[tuple[SettingSpec, str]]] = {topic: [] for topic in TOPICS}
    for name, topic in topic_by_name.items():
        spec = specs[name]
        default = format_value(usual_defaults[name]) if name in usual_defaults else _declared_default(spec)
        text = f"{spec.rules.help} (default: {default})" if default else spec.rules.help
        entries[topic].append((spec, text))
    return {topic: entries[topic] for topic in TOPICS if entries[topic]}


def metavar_of(spec: SettingSpec) -> str:
    """Return the word that stands for a flag's value."""
    if spec.rules.metavar:
        return spec.rules.metavar
    if spec.choices:
        return "|".join(map(str, spec.choices))
    return {int: "N", float: "X"}.get(spec.kind, "TEXT")


def format_value(value: Any) -> str:
    """Return a setting's value as the help shows it."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def closing_tables(settings: type[Settings]) -> str:
    """Return the tables with which a command's help ends, or "" if it has none."""
    return "\n\n".join(map(_format_table, settings._help_tables()))


def _declared_default(spec: SettingSpec) -> str:
    """Return a setting's own default, or "" if it is required, unset or a switch that is off."""
    if spec.default is MISSING or spec.default is None or spec.default is False:
        return ""
    return format_value(spec.default)


def _format_table(table: HelpTable) -> str:
    """Return a table as text with aligned columns. A long cell in the last column is wrapped."""
    lines = [f"{table.title}:"]
    if table.text:
        lines += [*_wrap(table.text, "  "), ""]
    rows = [[format_value(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last_cell in rows:
        start = "  " + "".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=False))
        lines += _wrap(last_cell, start) or [start.rstrip()]
    return "\n".join(lines)


def _wrap(text: str, start: str) -> list[str]:
    """Wrap the text into lines, of which the first begins with `start` and the others are indented as far."""
    return textwrap.wrap(
        text,
        _TABLE_WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
