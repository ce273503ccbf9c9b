"""Writes docs/reference/flags.md from the commands' settings: `make docs`."""

from dataclasses import MISSING
from pathlib import Path

from gapsum.commands.help import by_topic, format_value, metavar_of
from gapsum.commands.table import COMMAND_GROUPS, load

PAGE = Path(__file__).parents[2] / "docs/reference/flags.md"

_INTRODUCTION = """# Flags

<!-- Written by `make docs` from the commands' settings. Change those, and not this page. -->

Settings come from the preset, then from `--config FILE.toml`, whose keys are the flags' names, then from the flags.
The training commands and `sweep` also take a run's `config.json` as `--config`.
A flag without a value is a switch: it is off unless a default says otherwise, and `--no-NAME` turns it off.
"""


def _row(spec, text):
    flag = spec.label if spec.rules.positional or spec.kind is bool else f"{spec.label} {metavar_of(spec)}"
    flag += "..." * (spec.rules.positional and spec.many)
    cells = f"`{flag}`", text + " (required)" * (spec.default is MISSING)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _tables(settings):
    """Return the lines of the tables with which a command's help ends."""
    lines = []
    for table in settings._help_tables():
        lines.append(f"**{table.title}.** {table.text}".rstrip() + "\n")
        for row in (table.headings, ["---"] * len(table.headings), *table.rows):
            lines.append("| " + " | ".join(format_value(cell).replace("*", r"\*") for cell in row) + " |")
        lines.append("")
    return tuple(lines)


def page():
    """Return the page. Flags or tables that an earlier command has in the same words are a link to that command."""
    lines, first_with = [_INTRODUCTION], {}
    for stage, commands in COMMAND_GROUPS.items():
        lines.append(f"## {stage}\n")
        for name, (_, summary) in commands.items():
            lines += [f"### `{name}`\n\n{summary}.\n\n| Flag | Meaning |\n|---|---|"]
            for topic, entries in by_topic(load(name).settings).items():
                rows = tuple(_row(spec, text) for spec, text in entries)
                if topic in ("Arguments", "Main options"):
                    lines += rows
                elif (first := first_with.setdefault(rows, name)) != name:
                    lines.append(f"| **{topic}** | As for [`{first}`](#{first.replace(' ', '-')}) |")
                else:
                    lines += [f"| **{topic}** | |", *rows]
            lines.append("")
            if tables := _tables(load(name).settings):
                first = first_with.setdefault(tables, name)
                lines += tables if first == name else [f"The presets are those of [`{first}`](#{first}).\n"]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
