"""Between a command line and its settings, in both directions."""

import argparse
import functools
import importlib
import textwrap
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Generic, Literal, NoReturn, TypeVar

import webencodings

from gapsum.commands.help import MAIN, TOPICS, by_topic, metavar_of
from gapsum.commands.settings import Settings, Spec, closest_name, flag_of, spec_named, specs_of
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError

S = TypeVar("S", bound=Settings)
# What a command can use of a cluster: one machine's CPUs, a GPU too, training ranks, Ray, or what its stages can.
Kind = Literal["plain", "model", "ranks", "ray", "stages"]


@dataclass(frozen=True)
class Command(Generic[S]):
    """What a command's module gives the command line. That module imports neither torch nor Ray."""

    settings: type[S]
    run: Callable[[S], object]
    # Looks at the inputs cheaply and changes nothing, so that a job can be refused before it is queued.
    check: Callable[[S], object] | None = None
    # Downloads what it would take from the hub, so that a job needs no internet.
    fetch: Callable[[S], object] | None = None
    kind: Kind | Callable[[S], Kind] = "plain"
    # Its Ray workers each take a GPU, if it is given any.
    workers_take_gpus: bool = False
    # Its --out is a folder that it owns while it works; or a function that names the folder, if there is one.
    owns_folder: bool | Callable[[S], str | None] = False
    # Whether running it would do nothing. As cheap as `check`.
    finished: Callable[[S], bool] | None = None
    # The stages that make it up, for a scheduler. It may write down its plan only if the second argument is true.
    stages: Callable[[S, bool], Sequence[Any]] | None = None
    # The settings that the folder at --out holds, for a command line that names no input.
    stored: Callable[[str], Mapping[str, Any]] | None = None
    # Estimates of its work; see `gapsum.training.costs`.
    costs: Callable[[S, Any], Sequence[Any]] | None = None

    def kind_for(self, settings: S) -> Kind:
        return self.kind(settings) if callable(self.kind) else self.kind

    def folder_for(self, settings: Any) -> str | None:
        if callable(self.owns_folder):
            return self.owns_folder(settings)
        return storage.absolute(settings.out) if self.owns_folder else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GapsumError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # So that flags stay whole.


def parse_settings(
    settings: type[S],
    arguments: Sequence[str],
    program: str,
    summary: str = "",
    stored: Callable[[str], Mapping[str, Any]] | None = None,
) -> S:
    """The settings that a command line gives, over those of its `--config` file, over those that --out has stored."""
    parser = _Parser(program, description=summary, formatter_class=_Formatter, allow_abbrev=False, add_help=False)
    specs = specs_of(settings)
    groups = {topic: parser.add_argument_group(topic) for topic in TOPICS}
    for topic, entries in by_topic(settings).items():
        for spec, text in entries:
            _add_argument(groups[topic], spec, text)
    positionals = [spec.label + ("..." if spec.many else "") for spec in specs if spec.rules.positional]
    required = [f"{s.label} {s.rules.metavar or ''}" for s in specs if s.default is MISSING and not s.rules.positional]
    parser.usage = " ".join(["%(prog)s", *positionals, *required, "[options]"])
    groups[MAIN].add_argument("--config", metavar="FILE.toml", help="settings by name; flags override them")
    groups[MAIN].add_argument("-h", "--help", action="help", help="show this help")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # From the deepspeed launcher.
    parse = parser.parse_known_args if "--" in arguments else parser.parse_known_intermixed_args
    given, unknown = parse(arguments)
    for flag in (word.partition("=")[0] for word in unknown if word.startswith("-")):
        names = [spec.name for spec in specs if not spec.rules.positional]
        negations = [f"no_{spec.name}" for spec in specs if spec.kind is bool]
        if close := closest_name(flag.lstrip("-").replace("-", "_"), [*names, *negations, "config"]):
            raise GapsumError(f"`{program}` has no flag {flag}. Did you mean {flag_of(close)}?")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    flags = {name: value for name, value in vars(given).items() if value not in (None, [])}
    flags.pop("local_rank", None)
    config = flags.pop("config", None)
    values = (checked_table(read_toml(config), settings, config) if config else {}) | flags
    if stored and "out" in values and not any(spec.rules.positional and spec.name in values for spec in specs):
        values = {**stored(values["out"]), **values}
    return settings._from_values(values)


def as_arguments(settings: Settings) -> list[str]:
    """A command line, without the command's name, that `parse_settings` turns back into `settings`."""
    return arguments_for(type(settings), vars(settings))


def arguments_for(settings: type[Settings], values: Mapping[str, Any]) -> list[str]:
    """A command line that gives these values, and leaves all others to their defaults and presets."""
    flags, positionals = [], []
    for spec in specs_of(settings):
        value = values.get(spec.name, spec.default)
        if value is None or value == spec.default:
            continue
        items = [str(item) for item in (value if spec.many else [value])]
        if spec.rules.positional:
            positionals += items
        elif spec.kind is bool:
            flags.append(flag_of(spec.name if value else f"no_{spec.name}"))
        elif spec.rules.repeated:
            flags += [f"{spec.label}={item}" for item in items]
        else:
            flags.append(f"{spec.label}={','.join(items)}")
    if any(item.startswith("-") for item in positionals):
        return [*flags, "--", *positionals]
    return positionals + flags


def _add_argument(group: argparse._ArgumentGroup, spec: Spec, text: str) -> None:
    text = text.replace("%", "%%")
    if spec.rules.positional:
        group.add_argument(spec.name, metavar=spec.label, nargs="*" if spec.many else "?", help=text)
    elif spec.kind is bool:
        group.add_argument(spec.label, action=argparse.BooleanOptionalAction, help=text)
    else:
        action, read = "append" if spec.rules.repeated else "store", functools.partial(read_value, spec)
        group.add_argument(spec.label, metavar=metavar_of(spec), type=read, action=action, help=text)


def read_value(spec: Spec, text: str) -> Any:
    """A flag's text as its setting's type, not yet checked."""

    def item(part: str) -> Any:
        try:
            return spec.kind(part)
        except ValueError:
            return part  # Settings refuses it, in the same words as for a file.

    if spec.many and not spec.rules.repeated:
        return tuple(item(part.strip()) for part in text.split(",") if part.strip())
    return item(text)


def read_toml(path: str) -> dict[str, Any]:
    """Return the tables of a TOML file, which is UTF-8 unless a byte-order mark says UTF-16."""
    data = storage.read_bytes(path)
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
        tables = tomllib.loads(text)
        _require_shallow(tables)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise GapsumError(f"{path} is not valid TOML: line {line} is not UTF-8. Save the file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise GapsumError(f"{path} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise GapsumError(f"{path} cannot be read: its lists or tables are nested too deeply.") from error
    return tables


def _require_shallow(value: Any, levels: int = 32) -> None:
    """What the parser can just read would overflow the stack of whatever walks it later."""
    if not levels:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_shallow(item, levels - 1)


def checked_table(table: Mapping[str, Any], settings: type[Settings], place: str) -> dict[str, Any]:
    """The values of a TOML table, whose keys are the names of settings or of their flags."""
    try:
        named = {key.replace("-", "_"): value for key, value in table.items()}
        return {name: spec_named(settings, name).checked(value) for name, value in named.items()}
    except GapsumError as error:
        raise GapsumError(f"{place}: {error}") from error


def imported_later(module: str, name: str) -> Callable[..., Any]:
    """For a hook whose module imports the command's own."""
    return lambda *arguments: getattr(importlib.import_module(module), name)(*arguments)
