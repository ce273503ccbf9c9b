"""Defines `Command`, and turns a command line into its settings and back."""

import argparse
import functools
import shlex
import textwrap
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, Generic, Literal, NoReturn, TypeVar

from gapsum.commands import config_file
from gapsum.commands.config_file import FromRun
from gapsum.commands.help import MAIN, TOPICS, by_topic, closing_tables, metavar_of
from gapsum.commands.settings import (
    CommandLineArguments,
    Settings,
    SettingSpec,
    closest_name,
    find_setting,
    flag_of,
    setting_specs,
)
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once

S = TypeVar("S", bound=Settings)
# What a command can use of a cluster:
#   plain   the CPUs of one machine
#   model   one machine, and a GPU too
#   ranks   training ranks, on any number of machines
#   ray     Ray workers, on any number of machines
#   stages  whatever its stages can use
Kind = Literal["plain", "model", "ranks", "ray", "stages"]


@dataclass(frozen=True, kw_only=True)
class TrainingProgress:
    """The figures that `gapsum status` shows for a training run. Those that it has not logged yet are None."""

    step: int
    steps: int
    restarts: int
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_per_step: float | None = None
    mfu: float | None = None
    # The latest scores of `pretrain --probe`, by their keys in the metrics.
    probe_scores: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class JobProgress:
    """Says how far a command has come in its folder, so that schedulers and `gapsum status` need not know its files."""

    has_begun: bool = False
    # None until the work is finished. Work that can be extended has another number each time that it finishes.
    finish_mark: int | None = None
    # Changes whenever work is saved that a restart would keep. It is only ever compared with an earlier value.
    saved_work: object = None
    # A restart with the same settings would diverge again.
    has_diverged: bool = False
    training: TrainingProgress | None = None


@dataclass(frozen=True)
class Command(Generic[S]):
    """Describes a command to the command line and to schedulers. Its module must import neither torch nor Ray."""

    settings: type[S]
    run: Callable[[S], object]
    # Checks the inputs cheaply and changes nothing, so that a job can be refused before it is queued.
    check: Callable[[S], object] | None = None
    # Downloads what the command would take from the hub, so that a job needs no internet.
    fetch: Callable[[S], object] | None = None
    # Returns the models that the job has yet to begin from. `submit` gives it a copy of each checkpoint among them,
    # which its run may remove while the job is queued.
    starting_models: Callable[[S], Sequence[str]] | None = None
    # For a training command: writes the model template of the run in --out, for these weights and into this folder.
    write_template: Callable[[S, Sequence[str], str], None] | None = None
    kind: Kind | Callable[[S], Kind] = "plain"
    # Whether each of the command's Ray workers takes a GPU, if the job has any.
    workers_take_gpus: bool = False
    # True if --out is a folder that the command owns while it works; or a function that returns that folder, or None.
    owns_folder: bool | Callable[[S], str | None] = False
    # Returns whether running the command would do nothing. It must be as cheap as `check`.
    finished: Callable[[S], bool] | None = None
    # Reads the progress from the folder that the command owns. That folder may be missing, or be another command's.
    progress: Callable[[str], JobProgress] | None = None
    # Returns the stages that a scheduler runs in the command's place. It may write its plan to its folder only if the
    # second argument is true.
    stages: Callable[[S, bool], Sequence[Any]] | None = None
    # Is called once a scheduler has accepted those stages.
    submitted: Callable[[S], object] | None = None
    # Returns the settings that the folder at --out has stored, for a command line that names no input.
    stored: Callable[[str], Mapping[str, Any]] | None = None
    # Lets --config be a run's config.json.
    from_run: FromRun | None = None
    # Returns estimates of the command's work; see `gapsum.training.costs`.
    costs: Callable[[S, Any], Sequence[Any]] | None = None
    # Takes the values that a command line gives, by name, and a `Budget`. Returns a `Recommendation` for the others.
    recommend: Callable[[Mapping[str, Any], Any], Any] | None = None

    def kind_for(self, settings: S) -> Kind:
        """Return what the command can use of a cluster with these settings."""
        return self.kind(settings) if callable(self.kind) else self.kind

    def folder_for(self, settings: Any) -> str | None:
        """Return the folder that the command owns with these settings, if it has one."""
        if callable(self.owns_folder):
            return self.owns_folder(settings)
        return storage.absolute(settings.out) if self.owns_folder else None


class _Parser(argparse.ArgumentParser):
    """Raises `GapsumError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise GapsumError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Wraps the help without breaking a flag at its hyphens."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


def parse_settings(
    settings: type[S],
    arguments: Sequence[str],
    program: str,
    summary: str = "",
    stored: Callable[[str], Mapping[str, Any]] | None = None,
    from_run: FromRun | None = None,
) -> S:
    """Return the settings that a command line gives.

    Flags override the `--config` file. If neither names an input, both override the settings that --out has stored.
    """
    values = parse_given_values(settings, arguments, program, summary, from_run)
    names_an_input = any(spec.rules.positional and spec.name in values for spec in setting_specs(settings))
    if stored and "out" in values and not names_an_input:
        values = {**stored(values["out"]), **values}
    return settings._from_values(values)


def parse_given_values(
    settings: type[Settings], arguments: Sequence[str], program: str, summary: str = "", from_run: FromRun | None = None
) -> dict[str, Any]:
    """Return the values that the flags and the `--config` file give, by name, without any default."""
    parser = _build_parser(settings, program, summary, from_run)
    parse = parser.parse_known_args if "--" in arguments else parser.parse_known_intermixed_args
    parsed, unknown = parse(arguments)
    if unknown:
        _refuse_misspelled_flag(settings, unknown, program)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")

    values = {name: value for name, value in vars(parsed).items() if value not in (None, [])}
    values.pop("local_rank", None)
    values |= {name: CommandLineArguments(value) for name, value in values.items() if isinstance(value, list)}
    if path := values.pop("config", None):
        values = _read_config(config_file.config_path(path), settings, values, program, from_run) | values
    return values


def _read_config(
    path: str, settings: type[Settings], flags: Mapping[str, Any], program: str, from_run: FromRun | None
) -> dict[str, Any]:
    """Return the values in the file of `--config`, which is TOML or a run's `config.json`."""
    data = storage.read_bytes(path)
    run = config_file.read_run_config(path, data)
    if run is None:
        tables = _parse_toml(path, data)
        config_file.refuse_other_toml(path, tables)
        return parse_settings_table(tables, settings, path)
    values = config_file.values_from_run(run, from_run, flags, program)
    taken = {name: value for name, value in values.items() if name not in flags}
    say_once(f"From {path}: {shlex.join(values_to_arguments(settings, taken))}")
    return taken


def _build_parser(settings: type[Settings], program: str, summary: str, from_run: FromRun | None) -> _Parser:
    """Return a parser that has an argument for each setting, grouped by topic."""
    parser = _Parser(program, description=summary, formatter_class=_Formatter, allow_abbrev=False, add_help=False)
    parser.usage = _usage_line(settings)
    parser.epilog = closing_tables(settings)
    groups = {topic: parser.add_argument_group(topic) for topic in TOPICS}
    for topic, entries in by_topic(settings).items():
        for spec, help_text in entries:
            _add_argument(groups[topic], spec, help_text)
    config_help = "read settings from this TOML file"
    if from_run:
        config_help += f", or from the config.json of a run of `gapsum {from_run.command}`"
    groups[MAIN].add_argument("--config", metavar="FILE", help=f"{config_help}; flags override them")
    groups[MAIN].add_argument("-h", "--help", action="help", help="show this help")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes this.
    return parser


def _usage_line(settings: type[Settings]) -> str:
    """Return a usage line that names only the positional arguments and the required flags."""
    positionals, required_flags = [], []
    for spec in setting_specs(settings):
        if spec.rules.positional:
            positionals.append(f"{spec.label}..." if spec.many else spec.label)
        elif spec.default is MISSING:
            required_flags.append(f"{spec.label} {spec.rules.metavar or ''}")
    return " ".join(["%(prog)s", *positionals, *required_flags, "[options]"])


def _add_argument(group: argparse._ArgumentGroup, spec: SettingSpec, help_text: str) -> None:
    help_text = help_text.replace("%", "%%")
    if spec.rules.positional:
        group.add_argument(spec.name, metavar=spec.label, nargs="*" if spec.many else "?", help=help_text)
    elif spec.kind is bool:
        group.add_argument(spec.label, action=argparse.BooleanOptionalAction, help=help_text)
    else:
        action = "append" if spec.rules.repeated else "store"
        convert = functools.partial(parse_flag_value, spec)
        group.add_argument(spec.label, metavar=metavar_of(spec), type=convert, action=action, help=help_text)


def _refuse_misspelled_flag(settings: type[Settings], unknown_words: Sequence[str], program: str) -> None:
    """Raise if one of the words is close to a real flag, and name that flag."""
    specs = setting_specs(settings)
    names = [spec.name for spec in specs if not spec.rules.positional]
    negations = [f"no_{spec.name}" for spec in specs if spec.kind is bool]
    for word in unknown_words:
        if not word.startswith("-"):
            continue
        flag = word.partition("=")[0]
        if meant := closest_name(flag.lstrip("-").replace("-", "_"), [*names, *negations, "config"]):
            raise GapsumError(f"`{program}` has no flag {flag}. Did you mean {flag_of(meant)}?")


def settings_to_arguments(settings: Settings) -> list[str]:
    """Return a command line, without the command's name, that `parse_settings` turns back into `settings`."""
    return values_to_arguments(type(settings), vars(settings))


def values_to_arguments(settings: type[Settings], values: Mapping[str, Any]) -> list[str]:
    """Return a command line that gives these values, and leaves all others to their defaults and presets."""
    flags, positionals = [], []
    for spec in setting_specs(settings):
        value = values.get(spec.name, spec.default)
        if value is None and spec.takes_word_none:
            value = "none"
        if value is None or value == spec.default:
            continue
        items = [str(item) for item in value] if spec.many else [str(value)]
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


def parse_flag_value(spec: SettingSpec, text: str) -> Any:
    """Convert a flag's text to its setting's type. The value is checked later, when the settings are made."""

    def convert(item: str) -> Any:
        try:
            return spec.kind(item)
        except ValueError:
            return item  # `Settings` refuses it, in the same words as a value from a file.

    if spec.many and not spec.rules.repeated:
        return tuple(convert(item.strip()) for item in text.split(",") if item.strip())
    return convert(text)


def read_toml(path: str) -> dict[str, Any]:
    """Return the tables of a TOML file, which is UTF-8 unless a byte-order mark says UTF-16."""
    data = storage.read_bytes(path)
    config_file.refuse_json(path, data)
    return _parse_toml(path, data)


def _parse_toml(path: str, data: bytes) -> dict[str, Any]:
    import webencodings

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


def parse_settings_table(table: Mapping[str, Any], settings: type[Settings], place: str) -> dict[str, Any]:
    """Check and return the values of a TOML table, whose keys are the names of settings or of their flags.

    An error begins with `place`, which says where the table is.
    """
    try:
        by_name = {key.replace("-", "_"): value for key, value in table.items()}
        return {name: find_setting(settings, name).validate(value) for name, value in by_name.items()}
    except GapsumError as error:
        raise GapsumError(f"{place}: {error}") from error
