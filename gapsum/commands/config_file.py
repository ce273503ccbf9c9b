"""Finds out what the file of `--config` is. It may be a run's `config.json`, or a file that holds no settings at all.

`gapsum/training/repeat.py` decides which of a run's settings a new run takes.
"""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

_CONFIG_FILE = "config.json"
_WHAT_CONFIG_TAKES = "--config takes a TOML file of settings, or a run's config.json."
# What the records are that look most like a file of settings.
_RECORD_DESCRIPTIONS = {
    formats.SWEEP.name: "the list of a sweep's cells, each of which is a run with a config.json of its own",
    formats.CHECKPOINT.name: "the manifest of a checkpoint",
    formats.DECODING.name: "a model's decoding settings, which are read with that model",
    formats.TOKENIZER.name: "the record of `gapsum tokenizer train`",
    formats.ADAPTATION.name: "the record of `gapsum tokenizer adapt`",
    formats.CORPUS.name: "a record of `gapsum corpus`",
    formats.SHARDS.name: "the manifest of a folder of shards",
    formats.SHARD_JOB.name: "the record of `gapsum shard`",
    formats.EXPORT.name: "the record of `gapsum export`",
    formats.SUMMARIES_JOB.name: "a record of `gapsum summarize`",
    formats.SUBMISSION.name: "the list of a job's stages, which `gapsum status` reads",
}
# The files of other libraries that gapsum writes beside a model, by a key that only they have.
_MODEL_FILE_DESCRIPTIONS = {
    "model_type": "a model's architecture, for transformers",
    "peft_type": "the description of a LoRA adapter, for peft",
    "tokenizer_class": "a tokenizer's settings, for transformers",
    "num_beams": "a model's generation settings, for transformers",
}


@dataclass(frozen=True)
class RunConfig:
    """A run's `config.json`, which may be a copy under another name."""

    path: str
    # The file's contents, in today's format.
    contents: Mapping[str, Any]

    @property
    def folder(self) -> str | None:
        """Return the run's folder, or None if the file has been renamed."""
        folder, name = posixpath.split(storage.absolute(self.path))
        return folder if name == _CONFIG_FILE else None


@dataclass(frozen=True)
class FromRun:
    """Says how a command takes its settings from a run's `config.json`."""

    # The command whose runs it accepts.
    command: str
    # Takes the run and the values of the flags, by name. Returns values for the other settings.
    values: Callable[[RunConfig, Mapping[str, Any]], dict[str, Any]]


def config_path(path: str) -> str:
    """Return the file that `--config` means. A folder stands for the `config.json` in it."""
    inner = storage.join(path, _CONFIG_FILE)
    if storage.is_remote(path):  # A store has no true folders, and a web server may answer for any path.
        is_run = not storage.is_http(path) and not path.endswith((".json", ".toml")) and storage.exists(inner)
        return inner if is_run else path
    if not os.path.isdir(storage.absolute(path)):
        return path
    if not storage.exists(inner):
        raise GapsumError(f"{path} is a folder, and no run. Of a sweep or a recipe, name one cell or stage.")
    return inner


def read_run_config(path: str, data: bytes) -> RunConfig | None:
    """Return the run whose `config.json` has these bytes, or None if they are not JSON. Raise for other JSON."""
    contents = _parse_json(data)
    if contents is None:
        if path.endswith(".json"):
            storage.read_json(path)  # This says where the file is damaged.
        return None
    if not isinstance(contents, dict) or contents.get("format") != formats.RUN.name:
        raise GapsumError(f"{path} is {_describe_json(contents)}. {_remedy(path)}")
    try:
        formats.RUN.check(path, contents)
        contents["command"], contents["settings"] = str(contents["command"]), dict(contents["settings"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GapsumError(f"{path} is damaged: it is not a run's whole config.json ({error!r}).") from error
    return RunConfig(path, contents)


def values_from_run(run: RunConfig, from_run: FromRun | None, flags: Mapping[str, Any], program: str) -> dict[str, Any]:
    """Return the values that a command takes from a run. Raise if it takes none, or would write into that run."""
    command = run.contents["command"]
    if from_run is None or from_run.command != command:
        raise GapsumError(
            f"{run.path} has the settings of `gapsum {command}`, which do not apply to `{program}`. "
            f"To repeat that run, give the file to `gapsum {command}`. "
            "To use its model, give the run's folder as MODEL or --init."
        )
    if run.folder and "out" in flags and storage.is_within(_real_path(flags["out"]), _real_path(run.folder)):
        raise GapsumError(
            f"--config {run.path} starts a new run, which needs an --out outside {run.folder}. "
            f"To continue the run itself, leave out --config: `gapsum {command} --out {run.folder}`."
        )
    return from_run.values(run, flags)


def refuse_json(path: str, data: bytes) -> None:
    """Raise an error that says what the file is, if it is JSON where TOML is needed."""
    if (contents := _parse_json(data)) is not None:
        raise GapsumError(f"{path} is not TOML. It is {_describe_json(contents)}.")


def refuse_other_toml(path: str, tables: Mapping[str, Any]) -> None:
    """Raise if the TOML file of `--config` is a recipe or a site's profile."""
    if isinstance(tables.get("stage"), list):
        raise GapsumError(f"{path} is a recipe. Run it with `gapsum run {path}`. {_WHAT_CONFIG_TAKES}")
    if any(isinstance(tables.get(scheduler), dict) for scheduler in ("slurm", "ray")):
        raise GapsumError(f"{path} is a site's profile. Give it as --profile. {_WHAT_CONFIG_TAKES}")


def _parse_json(data: bytes) -> dict[str, Any] | list[Any] | None:
    """Return the object or the list in a JSON file, or the first row of JSON Lines as a list. Else return None."""
    first_line, _, _ = data.partition(b"\n")
    for text in (data, b"[%b]" % first_line if first_line.startswith(b"{") else b""):
        try:
            contents = json.loads(text)
        except (ValueError, RecursionError):
            continue
        return contents if isinstance(contents, dict | list) else None
    return None


def _describe_json(contents: dict[str, Any] | list[Any]) -> str:
    """Return what a JSON file is, as the end of a sentence."""
    if isinstance(contents, list):
        return "a list of rows in JSON"
    name = str(contents.get("format"))
    if name == formats.RUN.name:
        return f"a run's config.json, with which `gapsum {contents.get('command')} --config` repeats that run"
    if name.startswith("gapsum-"):
        return _RECORD_DESCRIPTIONS.get(name, f"one of gapsum's own records, in the format '{name}'")
    return next((text for key, text in _MODEL_FILE_DESCRIPTIONS.items() if key in contents), "a JSON file")


def _remedy(path: str) -> str:
    """Return what to give in place of a file without settings. For a file inside a run, name the run's config.json."""
    folder = storage.absolute(path)
    for _ in range(3):  # RUN/checkpoints/step-N and RUN/eval/test are the deepest.
        folder = posixpath.dirname(folder)
        config = storage.join(folder, _CONFIG_FILE)
        if not storage.is_remote(config) and formats.RUN.peek(config):
            return f"The settings of its run are in {config}."
    return _WHAT_CONFIG_TAKES


def _real_path(path: str) -> str:
    """Return an absolute path without links."""
    return storage.absolute(path) if storage.is_remote(path) else os.path.realpath(storage.absolute(path))
