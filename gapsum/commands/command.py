"""Between a command line and its settings, in both directions."""

import argparse
import functools
import importlib
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Generic, Literal, NoReturn, TypeVar

from gapsum.commands.settings import FROM_PRESET, Settings, Spec, flag_of, spec_named, specs_of
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Command(Generic[S]):
    """What a command's module gives the command line. That module imports neither torch nor Ray."""

    settings: type[S]
    run: Callable[[S], object]
    # Looks at the inputs cheaply and changes nothing, so that a job can be refused before it is queued.
    check: Callable[[S], object] | None = None
    # What it can use of a cluster: one machine's CPUs, a GPU too, training ranks, Ray, or what its stages can.
    kind: Literal["plain", "model", "ranks", "ray", "stages"] = "plain"
    # Its --out is a folder that it owns while it works.
    owns_folder: bool = False
    # Whether running it would do nothing. As cheap as `check`.
    finished: Callable[[S], bool] | None = None
    # The stages that make it up, for a scheduler. It may write down its plan only if the second argument is true.
    stages: Callable[[S, bool], Sequence[Any]] | None = None
    # Estimates of its work; see `gapsum.training.costs`.
    costs: Callable[[S, Any], Sequence[Any]] | None = None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GapsumError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_settings(settings: type[S], arguments: Sequence[str], program: str, summary: str = "") -> S:
    parser = _Parser(prog=program, description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    specs = specs_of(settings)
    for spec in specs:
        _add_argument(parser, spec)
    positionals = [spec.label + ("..." if spec.many else "") for spec in specs if spec.rules.positional]
    required = [f"{s.label} {s.rules.metavar or ''}" for s in specs if s.default is MISSING and not s.rules.positional]
    parser.usage = " ".join(["%(prog)s", *positionals, *required, "[options]"])
    parser.add_argument("--config", metavar="FILE.toml", help="settings by name; flags override them")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # From the deepspeed launcher.
    parse = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
    flags = {name: value for name, value in vars(parse(arguments)).items() if value not in (None, [])}
    flags.pop("local_rank", None)
    config = flags.pop("config", None)
    stored = checked_table(read_toml(config), settings, config) if config else {}
    return settings._from_values(stored | flags)


def as_arguments(settings: Settings) -> list[str]:
    """A command line, without the command's name, that `parse_settings` turns back into `settings`."""
    return arguments_for(type(settings), vars(settings))


def arguments_for(settings: type[Settings], values: Mapping[str, Any]) -> list[str]:
    """A command line that gives these values, and leaves all others to their defaults and presets."""
    flags, positionals = [], []
    for spec in specs_of(settings):
        value = values.get(spec.name, spec.default)
        if value == spec.default:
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


def _add_argument(parser: argparse.ArgumentParser, spec: Spec) -> None:
    text = spec.rules.help
    if spec.default is FROM_PRESET:
        text += " (default: the preset's)"
    elif spec.default not in (MISSING, None, (), "") and spec.default is not False:
        text += f" (default: {','.join(map(str, spec.default)) if spec.many else spec.default})"
    text = text.replace("%", "%%")
    if spec.rules.positional:
        parser.add_argument(spec.name, metavar=spec.label, nargs="*" if spec.many else "?", help=text, default=None)
    elif spec.kind is bool:
        parser.add_argument(spec.label, action=argparse.BooleanOptionalAction, help=text)
    else:
        metavar = (
            spec.rules.metavar or "|".join(map(str, spec.choices)) or {int: "N", float: "X"}.get(spec.kind, "TEXT")
        )
        action = "append" if spec.rules.repeated else "store"
        parser.add_argument(
            spec.label, metavar=metavar, type=functools.partial(read_value, spec), action=action, help=text
        )


def read_value(spec: Spec, text: str) -> Any:
    def item(part: str) -> Any:
        try:
            return spec.kind(part)
        except ValueError:
            return part  # Settings refuses it, in the same words as for a file.

    if spec.many and not spec.rules.repeated:
        return tuple(item(part.strip()) for part in text.split(",") if part.strip())
    return item(text)


def read_toml(path: str) -> dict[str, Any]:
    data = storage.read_bytes(path)
    try:
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise GapsumError(f"{path} is not valid TOML: {error}") from error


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
