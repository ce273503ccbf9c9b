"""Settings: frozen dataclasses that check themselves, whether made from flags, a TOML file or Python."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal, Self

from gapsum.runtime.errors import GapsumError


class _FromPreset:
    def __repr__(self) -> str:
        return "FROM_PRESET"


FROM_PRESET: Any = _FromPreset()


@dataclass(frozen=True)
class SettingRules:
    """What a setting declares beside its type and default."""

    help: str
    metavar: str | None = None
    positional: bool = False
    # A list is given by repeating the flag, since its items may hold commas.
    repeated: bool = False
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    # The value may differ when a job is continued, because it does not decide the result.
    may_change: bool = False
    # The heading in the help, from `help.TOPICS`, of this setting and of those after it in its class.
    topic: str | None = None
    # Gives a value of the declared type for what else Python may pass, such as a path for rows in memory.
    convert: Callable[[Any], Any] | None = None


def setting(help: str, default: Any = MISSING, **rules: Any) -> Any:
    """Declare a field of a `Settings` class. `rules` are the fields of `SettingRules`."""
    return dataclasses.field(default=default, metadata={"rules": SettingRules(help, **rules)})


def flag_of(name: str) -> str:
    """`--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Spec:
    """One setting, with its annotation taken apart."""

    name: str
    default: Any
    rules: SettingRules
    kind: type
    choices: tuple[Any, ...]
    optional: bool
    many: bool

    @property
    def label(self) -> str:
        """Its name on the command line."""
        return (self.rules.metavar or self.name.upper()) if self.rules.positional else flag_of(self.name)

    def checked(self, value: Any) -> Any:
        """The value in its declared type. One of another type, or out of range, is refused."""
        if value is None and self.optional:
            return None
        if self.rules.convert:
            value = self.rules.convert(value)
        if not self.many:
            return self._checked_item(value)
        items = value if isinstance(value, list | tuple) else [value]
        if not items and self.default is MISSING:
            raise GapsumError(f"{self.label} needs at least one value.")
        return tuple(self._checked_item(item) for item in items)

    def _checked_item(self, value: Any) -> Any:
        if self.kind is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, self.kind) or (isinstance(value, bool) and self.kind is not bool):
            wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[self.kind]
            raise GapsumError(f"{self.label} must be {wanted}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise GapsumError(f"{self.label} must be one of {', '.join(map(str, self.choices))}, not {value!r}.")
        if isinstance(value, int | float):
            self._check_range(value)
        return value

    def _check_range(self, value: float) -> None:
        rules = self.rules
        for wanted, bound, holds in (
            ("at least", rules.minimum, rules.minimum is None or value >= rules.minimum),
            ("at most", rules.maximum, rules.maximum is None or value <= rules.maximum),
            ("above", rules.above, rules.above is None or value > rules.above),
            ("below", rules.below, rules.below is None or value < rules.below),
            ("a finite", "number", math.isfinite(value)),
        ):
            if not holds:
                raise GapsumError(f"{self.label} must be {wanted} {bound}, not {value}.")


def specs_of(settings: type) -> tuple[Spec, ...]:
    """All settings of a class, inherited ones first."""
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
        specs.append(Spec(field.name, field.default, field.metadata["rules"], kind, choices, optional, many))
    return tuple(specs)


def closest_name(name: str, names: Collection[str]) -> str | None:
    """The name that was probably meant: by its initials, as in `lr`, by its beginning, or by its spelling."""
    by_initials = [it for it in names if len(name) > 1 and name == "".join(word[0] for word in it.split("_"))]
    by_beginning = [it for it in names if len(name) > 2 and it.startswith(name)]
    return next(iter(by_initials or by_beginning or difflib.get_close_matches(name, names, n=1, cutoff=0.65)), None)


def spec_named(settings: type, name: str) -> Spec:
    """One setting. An unknown name is refused, with the closest known one."""
    specs = {spec.name: spec for spec in specs_of(settings)}
    if name not in specs:
        close = closest_name(name, specs)
        remedy = f"Did you mean '{close}'?" if close else f"The settings are: {', '.join(specs)}."
        raise GapsumError(f"There is no setting '{name}'. {remedy}")
    return specs[name]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields may be int, float, bool, str, a Literal, `tuple[X, ...]` of those, or any of them `| None`."""

    def __post_init__(self) -> None:
        specs = specs_of(type(self))
        for spec in specs:
            if (value := getattr(self, spec.name)) is not FROM_PRESET:
                object.__setattr__(self, spec.name, spec.checked(value))
        if unset := [spec for spec in specs if getattr(self, spec.name) is FROM_PRESET]:
            preset = self._preset_values()
            for spec in unset:
                object.__setattr__(self, spec.name, spec.checked(preset[spec.name]))
        self._check_together()

    def _preset_values(self) -> Mapping[str, Any]:
        """Values for the fields that were left at `FROM_PRESET`."""
        return {}

    @classmethod
    def _defaults_by_case(cls) -> Mapping[str, Mapping[str, Any]]:
        """For the help: the defaults that depend on a preset or another case. The case "" is the usual one."""
        return {}

    def _check_together(self) -> None:
        """Refuse combinations of values that are each valid alone."""

    @classmethod
    def _from_values(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            spec_named(cls, name)
        if missing := [spec.label for spec in specs_of(cls) if spec.default is MISSING and spec.name not in values]:
            raise GapsumError(f"{' and '.join(missing)} must be given. See --help.")
        return cls(**values)


def values_of(settings: Settings) -> dict[str, Any]:
    """All values, as JSON would give them back."""
    return {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(settings).items()}


def deciding_values(settings: Settings) -> dict[str, Any]:
    """The values that decide a job's result, and so must stay the same when it is continued."""
    values = values_of(settings)
    return {spec.name: values[spec.name] for spec in specs_of(type(settings)) if not spec.rules.may_change}
