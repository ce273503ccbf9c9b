"""What scripts and programs may rely on, as lists of short statements. A later release may only add to them."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re

from gapsum.cli import main

MODULES = ("cluster", "finetune", "gapsum", "gapsum.cli", "pretrain", "tokenizer")


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands():
    return re.findall(r"^  (\w+(?: \w+)?)  ", _help(), re.MULTILINE)


def command_line(command):
    text = _help(*command.split())
    usage = text.partition("\n")[0].partition(f"gapsum {command}")[2]
    offers, needs = [], re.findall(r"(?<!\[)--[\w-]+", usage)
    # A script does not see a positional's name, only its place and whether it takes several values.
    for place, word in enumerate(re.split(r"\[?--|\[options", usage)[0].split(), 1):
        offers += [f"positional {place}"] + [f"positional {place} repeats"] * ("..." in word)
    for line in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        for flag, *value in map(str.split, line.split(", ")):
            offers.append(f"{flag} VALUE" if value else flag)
            if value and "|" in value[0]:
                offers += [f"{flag}={choice}" for choice in value[0].split("|")]
    return {"offers": offers, "needs": needs}


def public_names():
    return [f"{module}:{name}" for module in MODULES for name in importlib.import_module(module).__all__]


def attributes(thing):
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return sorted(name for name in {*dir(thing), *fields} if not name.startswith("_"))


def _parameters(function, prefix=""):
    offers, needs = [], []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.append(f"{prefix}({parameter.kind.description})")
            continue
        offers.append(f"{prefix}({parameter.name})")
        if parameter.kind is not parameter.KEYWORD_ONLY:
            offers.append(f"{prefix}({parameter.name}) at {place}")
        if parameter.default is parameter.empty:
            needs.append(f"{prefix}({parameter.name})")
    return offers, needs


def python_object(name):
    module, attribute = name.split(":")
    thing = getattr(importlib.import_module(module), attribute)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        offers = [f".{name}" for name in attributes(thing) if not hasattr(Exception, name)]
        bases = [base.__name__ for base in thing.__mro__ if base.__name__ in ("GapsumError", "Exception")]
        return {"offers": offers + [f"is a {base}" for base in bases], "needs": []}
    offers, needs = _parameters(thing)
    if inspect.isclass(thing):
        for method, function in inspect.getmembers(thing, lambda it: inspect.isfunction(it) or inspect.ismethod(it)):
            if method == "__call__" or not method.startswith("_"):
                more, needed = _parameters(function, f".{method}")
                offers, needs = [*offers, f".{method}", *more], needs + needed
    else:
        result = inspect.signature(thing).return_annotation
        for kind in filter(dataclasses.is_dataclass, getattr(result, "__args__", [result])):
            offers += [f"result.{name}" for name in attributes(kind)]
    return {"offers": offers, "needs": needs}
