"""Writes the commands that turn text into shards, for a budget that is planned before sharding."""

from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.commands.table import parse
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import PlannedOutputs
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES
from pretrain.shards.manifest import MANIFEST_FILE, TOKENIZER_FOLDER


def prepare_shards(given: Mapping[str, Any], vocab_size: int | None) -> tuple[Sequence[str], list[list[str]]]:
    """Return the run's shard folders, and the command lines that make them if the given inputs are text.

    Text is sharded beside --out, with a new vocabulary of `vocab_size` pieces or with that of --init.
    """
    inputs, init = given["shards"], given.get("init")
    texts = [path for path in inputs if not _is_shard_folder(path)]
    if vocab_size and init:
        raise GapsumError("--init brings its own vocabulary. Leave out --vocab-size.")
    if not texts and vocab_size:
        raise GapsumError(f"{inputs[0]} holds shards, which have their vocabulary. Leave out --vocab-size.")
    if not texts:
        return inputs, []
    if len(texts) < len(inputs):
        raise GapsumError(f"{texts[0]} is not a finished shard folder, and other inputs are. Shard it as they were.")
    if not vocab_size and not init:
        raise GapsumError(
            f"{texts[0]} is not a finished shard folder. Check the path, or to plan from text, give --vocab-size "
            "before the --, such as 32000."
        )
    if given.get("strategy") == CUSTOM:
        raise GapsumError("--strategy custom needs the scores of `gapsum shard --scorer`. Shard first, and then plan.")

    out = given["out"].rstrip("/")
    reading_flags = [f"--encoding={given['encoding']}"] if "encoding" in given else []
    tokenizer = init or f"{out}-tokenizer"
    commands = []
    if not init:
        size_flags = [f"--vocab-size={vocab_size}", "--fit-vocab-size"]
        commands.append(["tokenizer", "train", *texts, f"--out={tokenizer}", *size_flags, *reading_flags])

    sharding_flags = [f"--tokenizer={tokenizer}", *reading_flags]
    if "input_tokens" in given:
        sharding_flags.append(f"--window={given['input_tokens']}")
    if given.get("strategy") in SCORED_STRATEGIES:
        sharding_flags.append(f"--strategies={given['strategy']}")
    if "weights" in given:  # Each weight needs a folder of its own.
        texts_by_folder = {f"{out}-shards-{number}": [text] for number, text in enumerate(texts, 1)}
    else:
        texts_by_folder = {f"{out}-shards": texts}
    commands += [["shard", *paths, f"--out={folder}", *sharding_flags] for folder, paths in texts_by_folder.items()]
    return list(texts_by_folder), commands


def planned_outputs(commands: Sequence[Sequence[str]]) -> PlannedOutputs:
    """Return what these command lines are estimated to write."""
    planned = PlannedOutputs()
    for words in commands:
        command, settings = parse(words)
        assert command.costs
        command.costs(settings, planned)
    return planned


def _is_shard_folder(path: str) -> bool:
    """Return whether a path holds finished shards. A corpus has a manifest too, but no tokenizer."""
    return all(storage.exists(storage.join(path, name)) for name in (MANIFEST_FILE, TOKENIZER_FOLDER))
