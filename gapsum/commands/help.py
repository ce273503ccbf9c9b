"""What `--help` and the flag reference say about a command's settings."""

import inspect
from dataclasses import MISSING
from typing import Any

from gapsum.commands.settings import Settings, Spec, specs_of

# A class's flags stand under MAIN, until one of them names a topic.
ARGUMENTS, MAIN = "Arguments", "Main options"
# In the order of the help.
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


def by_topic(settings: type[Settings]) -> dict[str, list[tuple[Spec, str]]]:
    """Each setting and its help text, default included. A command's own flags come before those that it inherits."""
    specs, cases = specs_of(settings), settings._defaults_by_case()
    topic_of = {spec.name: ARGUMENTS for spec in specs if spec.rules.positional}
    for base in settings.__mro__:
        topic = MAIN
        # A subclass takes a flag away by making it a ClassVar.
        for name in [name for name in inspect.get_annotations(base) if any(spec.name == name for spec in specs)]:
            topic = vars(base)["__dataclass_fields__"][name].metadata["rules"].topic or topic
            topic_of.setdefault(name, topic)
    topics: dict[str, list[tuple[Spec, str]]] = {topic: [] for topic in TOPICS}
    for spec in sorted(specs, key=lambda spec: list(topic_of).index(spec.name)):
        default = _default(spec, {case: values[spec.name] for case, values in cases.items() if spec.name in values})
        topics[topic_of[spec.name]].append((spec, spec.rules.help + (default and f" (default: {default})")))
    return {topic: found for topic, found in topics.items() if found}


def metavar_of(spec: Spec) -> str:
    """What stands for a flag's value."""
    return spec.rules.metavar or "|".join(map(str, spec.choices)) or {int: "N", float: "X"}.get(spec.kind, "TEXT")


def _default(spec: Spec, by_case: dict[str, Any]) -> str:
    if not by_case:
        return "" if spec.default in (MISSING, None) or spec.default is False else _as_typed(spec.default)
    cases: dict[str, list[str]] = {}
    for case, value in by_case.items():
        cases.setdefault(_as_typed(value), []).append(case)
    return "; ".join(
        value if "" in names or len(cases) == 1 else f"{value} for {', '.join(names)}" for value, names in cases.items()
    )


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_as_typed, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
