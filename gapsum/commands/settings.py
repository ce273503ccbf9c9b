"""Defines settings: frozen dataclasses that check themselves, whether made from flags, a TOML file or Python."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Literal, Self

from gapsum.runtime.errors import GapsumError

_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class _FromPreset:
    def __repr__(self) -> str:
        return "FROM_PRESET"

    def __reduce__(self) -> str:
        """Have `pickle` and `copy` return this same object, since it is compared with `is`."""
        return "FROM_PRESET"


# As a setting's default, this says that the command's `resolve` decides the value.
FROM_PRESET: Any = _FromPreset()


class CommandLineArguments(list[str]):
    """A command line gave these values to a setting, so a `convert` must not take them for data."""


@dataclass(frozen=True)
class SettingRules:
    """What a setting declares beside its type and default."""

    help: str
    metavar: str | None = None
    positional: bool = False
    # A list is given by repeating the flag, since its items may hold commas.
    repeated: bool = False
    # `minimum` and `maximum` are allowed values themselves, and `above` and `below` are not.
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    # The value may differ when a job is continued, because it does not decide the result.
    may_change: bool = False
    # The heading in the help, from `help.TOPICS`, of this setting and of those after it in its class.
    topic: str | None = None
    # Turns other values that Python may pass into the declared type, such as rows in memory into a file's path.
    convert: Callable[[Any], Any] | None = None


def setting(help: str, default: Any = MISSING, **rules: Any) -> Any:
    """Declare a field of a `Settings` class. `rules` are the fields of `SettingRules`."""
    return dataclasses.field(default=default, metadata={"rules": SettingRules(help, **rules)})


def flag_of(name: str) -> str:
    """Return a setting's flag, such as `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class SettingSpec:
    """Describes one setting: its declaration, and its type annotation taken apart."""

    name: str
    default: Any
    rules: SettingRules
    # The type of the value, or of each item of a tuple.
    kind: type
    # The values of a `Literal`, or none.
    choices: tuple[Any, ...]
    # Whether the value may be None.
    optional: bool
    # Whether the value is a tuple.
    many: bool

    @property
    def label(self) -> str:
        """The setting's name on the command line: its flag, or the placeholder of a positional argument."""
        if self.rules.positional:
            return self.rules.metavar or self.name.upper()
        return flag_of(self.name)

    @property
    def takes_word_none(self) -> bool:
        """Whether None differs from leaving the setting out, so that a command line must spell it as `none`."""
        return self.optional and self.default is FROM_PRESET

    def validate(self, value: Any) -> Any:
        """Return the value converted to the declared type. Raise if it is of another type, or out of range."""
        if (value is None and self.optional) or (self.takes_word_none and value == "none"):
            return None
        if self.rules.convert:
            value = self.rules.convert(value)
        if not self.many:
            return self._validate_item(value)
        items = value if isinstance(value, list | tuple) else [value]
        if not items and self.default is MISSING:
            raise GapsumError(f"{self.label} needs at least one value.")
        return tuple(self._validate_item(item) for item in items)

    def _validate_item(self, value: Any) -> Any:
        """Convert and check a single value, or one item of a tuple."""
        if self.kind is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is float and type(value) is int:
            value = float(value)
        is_misplaced_bool = isinstance(value, bool) and self.kind is not bool  # To Python, a bool is also an int.
        if not isinstance(value, self.kind) or is_misplaced_bool:
            raise GapsumError(f"{self.label} must be {_TYPE_DESCRIPTIONS[self.kind]}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise GapsumError(f"{self.label} must be one of {', '.join(map(str, self.choices))}, not {value!r}.")
        if isinstance(value, int | float):
            self._check_range(value)
        return value

    def _check_range(self, value: float) -> None:
        """Raise if a number is outside the setting's bounds, or is not finite."""
        rules = self.rules
        # The comparisons are negated so that NaN fails them.
        if rules.minimum is not None and not value >= rules.minimum:
            requirement = f"at least {rules.minimum}"
        elif rules.maximum is not None and not value <= rules.maximum:
            requirement = f"at most {rules.maximum}"
        elif rules.above is not None and not value > rules.above:
            requirement = f"above {rules.above}"
        elif rules.below is not None and not value < rules.below:
            requirement = f"below {rules.below}"
        elif not math.isfinite(value):
            requirement = "a finite number"
        else:
            return
        raise GapsumError(f"{self.label} must be {requirement}, not {value}.")


def setting_specs(settings: type) -> tuple[SettingSpec, ...]:
    """Return the descriptions of all settings of a class, with the inherited ones first."""
    hints = typing.get_type_hints(settings)
    specs = []
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        if optional:
            (hint,) = (arm for arm in typing.get_args(hint) if arm is not type(None))
        many = typing.get_origin(hint) is tuple
        if many:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        kind = type(choices[0]) if choices else hint
        specs.append(SettingSpec(field.name, field.default, field.metadata["rules"], kind, choices, optional, many))
    return tuple(specs)


def closest_name(name: str, names: Collection[str]) -> str | None:
    """Return the name that was probably meant: by its initials, as in `lr`, by its beginning, or by its spelling."""
    if len(name) > 1:
        for candidate in names:
            initials = "".join(word[0] for word in candidate.split("_"))
            if name == initials:
                return candidate
    if len(name) > 2:
        for candidate in names:
            if candidate.startswith(name):
                return candidate
    similar = difflib.get_close_matches(name, names, n=1, cutoff=0.65)
    return similar[0] if similar else None


def find_setting(settings: type, name: str) -> SettingSpec:
    """Return the description of one setting. For an unknown name, raise an error that suggests the closest one."""
    specs = {spec.name: spec for spec in setting_specs(settings)}
    if name not in specs:
        close = closest_name(name, specs)
        remedy = f"Did you mean '{close}'?" if close else f"The settings are: {', '.join(specs)}."
        raise GapsumError(f"There is no setting '{name}'. {remedy}")
    return specs[name]


@dataclass(frozen=True)
class HelpTable:
    """A table at the end of a command's help, with a title and a paragraph above it."""

    title: str
    text: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base class of every command's settings. Each field is declared with `setting`, and checked on creation.

    A field may be an int, a float, a bool, a str, a Literal, a `tuple[X, ...]` of those, or any of them `| None`.
    """

    def __post_init__(self) -> None:
        for spec in setting_specs(type(self)):
            value = getattr(self, spec.name)
            if value is not FROM_PRESET:
                object.__setattr__(self, spec.name, spec.validate(value))
        self._check_together()

    @classmethod
    def _usual_defaults(cls) -> Mapping[str, Any]:
        """Return what the help gives as the default of each setting that the command decides later."""
        return {}

    @classmethod
    def _help_tables(cls) -> Sequence[HelpTable]:
        """Return the tables with which the help ends, such as that of the presets."""
        return ()

    def _check_together(self) -> None:
        """Raise if values that are each valid alone do not fit together."""

    @classmethod
    def _from_values(cls, values: Mapping[str, Any]) -> Self:
        """Return settings with these values. An unknown or missing name is a `GapsumError`, not a `TypeError`."""
        for name in values:
            find_setting(cls, name)  # This raises for an unknown name.
        missing = [spec.label for spec in setting_specs(cls) if spec.default is MISSING and spec.name not in values]
        if missing:
            raise GapsumError(f"{' and '.join(missing)} must be given. See --help.")
        return cls(**values)


def setting_values(settings: Settings) -> dict[str, Any]:
    """Return all values by name, with lists for tuples, as they would come back from JSON."""
    values = dataclasses.asdict(settings)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def identity_values(settings: Settings) -> dict[str, Any]:
    """Return the values that decide a job's result, and so must stay the same when the job is continued."""
    values = setting_values(settings)
    return {spec.name: values[spec.name] for spec in setting_specs(type(settings)) if not spec.rules.may_change}
