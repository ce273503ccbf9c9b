"""Defines `gapsum inspect`, which shows the statistics of a shard folder, and examples with their gaps."""

import random
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import format_table
from pretrain.gaps.example import Example, Strategy, gap_count, rank_order
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import SPLITS, Split, read_manifest
from tokenizer.ids import UNKNOWN
from tokenizer.stock import load_tokenizer

if TYPE_CHECKING:
    from rich.text import Text

_SAMPLE_BLOCKS, _BLOCK_EXAMPLES = 40, 50
_PERCENTILES = (5, 50, 95)
# A terminal would obey these characters, so they are not printed.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """Holds the settings of `gapsum inspect`."""

    shards: str = setting("a folder that `gapsum shard` made", positional=True)
    examples: int = setting("how many examples to show", 3, minimum=0)
    split: Split = setting("the split to sample", "train")
    strategy: Literal[Strategy, "custom"] | None = setting(
        "how to choose the gaps (default: the first strategy that the shards store)", None
    )
    ratio: float = setting("the share of sentences that become gaps", 0.3, above=0, maximum=1)
    seed: int = setting("random seed for the choice of examples", 0, minimum=0)


@dataclass(frozen=True)
class ShownExample:
    """Holds one example as text, with its number in the split."""

    number: int
    sentences: list[str]
    gaps: list[int]  # These are indexes of sentences. They count from 0, and ascend.


@dataclass(frozen=True)
class Inspection:
    """Holds what `gapsum inspect` shows."""

    # This is the manifest without its list of tars.
    manifest: dict[str, Any]
    strategy: str
    sampled: int
    # Each measure of an example has its mean and its 5th, 50th and 95th percentile in the sample.
    statistics: dict[str, tuple[float, ...]]
    unknown_rate: float
    examples: list[ShownExample]


def inspect(settings: InspectSettings) -> Inspection:
    """Return a shard folder's counts, the statistics of a sample, and a few examples with their gaps."""
    shards = ShardFolder(settings.shards)
    strategy = _resolve_strategy(settings, shards)
    count = shards.count(settings.split)
    if not count:
        raise GapsumError(
            f"{settings.shards} has no {settings.split} examples: its corpus is too small to set any aside."
        )
    rng = random.Random(settings.seed)

    def choose_gaps(example: Example) -> list[int]:
        """Return the indexes of the example's gap sentences, in ascending order."""
        sentence_count = len(example.sentence_lengths)
        wanted = gap_count(sentence_count, settings.ratio)
        if strategy == "random":
            return sorted(rng.sample(range(sentence_count), wanted))
        if strategy == "lead":
            return list(range(wanted))
        return sorted(rank_order(example.priorities[strategy])[:wanted].tolist())

    sample = _read_sample(shards, settings.split, rng)
    measures = {
        "tokens": [len(example.tokens) for example in sample],
        "sentences": [len(example.sentence_lengths) for example in sample],
        "tokens in gaps": [int(example.sentence_lengths[choose_gaps(example)].sum()) for example in sample],
    }
    tokenizer = load_tokenizer(shards.tokenizer_folder)
    unknown_token = getattr(tokenizer, "unknown", UNKNOWN)
    unknown_count = sum(int((example.tokens == unknown_token).sum()) for example in sample)

    shown = []
    for number in rng.sample(range(count), min(count, settings.examples)):
        (example,) = shards.read(settings.split, number, 1)
        shown.append(ShownExample(number, list(map(tokenizer.decode, example.sentences())), choose_gaps(example)))
    return Inspection(
        manifest={key: value for key, value in read_manifest(shards.path).items() if key != "tars"},
        strategy=strategy,
        sampled=len(sample),
        statistics={
            name: (float(np.mean(values)), *np.percentile(values, _PERCENTILES).tolist())
            for name, values in measures.items()
        },
        unknown_rate=unknown_count / sum(measures["tokens"]),
        examples=shown,
    )


def _resolve_strategy(settings: InspectSettings, shards: ShardFolder) -> str:
    """Return the strategy that was asked for, or else the first that the shards allow."""
    choices = (*shards.strategies, "lead", "random")
    if settings.strategy is None:
        return choices[0]
    if settings.strategy not in choices:
        raise GapsumError(
            f"{settings.shards} has no scores for {settings.strategy}. Choose from {', '.join(choices)}, "
            f"or shard again with --strategies {settings.strategy}."
        )
    return settings.strategy


def _read_sample(shards: ShardFolder, split: Split, rng: random.Random) -> list[Example]:
    """Return the examples of some random blocks of neighbours, each of which takes one read."""
    count = shards.count(split)
    block_starts = range(0, count, _BLOCK_EXAMPLES)
    sample = []
    for start in rng.sample(block_starts, min(len(block_starts), _SAMPLE_BLOCKS)):
        sample += shards.read(split, start, min(_BLOCK_EXAMPLES, count - start))
    return sample


def _describe_manifest(manifest: dict[str, Any]) -> str:
    """Return three lines on the shards' input, tokenizer and settings."""
    stored, source, tokenizer = manifest["settings"], manifest["input"], manifest["tokenizer"]
    files = "file" if source["files"] == 1 else "files"
    window = stored["window"] if stored["window"] else "whole documents"
    score_names = list(stored["strategies"])
    if stored["scorer"]:
        score_names.append(stored["scorer"])
    scores = ", ".join(score_names) if score_names else "none"
    if stored["drop_stop_words"]:
        scores += " without stop words"
    return (
        f"Input: {source['files']:,} {files}, {source['bytes'] / 1e6:,.1f} MB as stored; "
        f"bad records skipped: {source['rejected_records']:,}\n"
        f"Tokenizer: {tokenizer['size']:,} ids, fingerprint {tokenizer['fingerprint'][:16]}\n"
        f"Window: {window}; language: {stored['language']}; scores: {scores}\n"
    )


def _counts_table(counts: dict[Split, dict[str, int]]) -> str:
    """Return a table of each split's counts and sizes."""
    rows = []
    for key in ("documents", "examples", "tokens", "tars"):
        rows.append([key, *(f"{counts[split][key]:,}" for split in SPLITS)])
    for label, key in (("MB of text", "text_bytes"), ("MB of tars", "tar_bytes")):
        rows.append([label, *(f"{counts[split][key] / 1e6:,.1f}" for split in SPLITS)])
    return format_table([("", *SPLITS), *rows], right_from=1)


def _run(settings: InspectSettings) -> None:
    """Print the shards' description, their counts, the statistics of a sample, and the examples."""
    from rich.console import Console

    result = inspect(settings)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"{settings.shards}\n{_describe_manifest(result.manifest)}")
    console.print(_counts_table(result.manifest["counts"]))
    console.print(
        f"\nIn {result.sampled:,} {settings.split} examples, gaps by {result.strategy} at ratio {settings.ratio:g} "
        f"({result.unknown_rate:.3%} unknown tokens):",
    )
    rows = [[name, *(f"{value:,.1f}" for value in values)] for name, values in result.statistics.items()]
    console.print(format_table([("", "mean", "5%", "median", "95%"), *rows], right_from=1))
    for example in result.examples:
        console.print(f"\nExample {example.number:,}, with its gaps in [[brackets]]:", style="bold")
        console.print(_highlight_gaps(example))


def _highlight_gaps(example: ShownExample) -> "Text":
    """Return the example's text with each gap sentence in colour and in double brackets."""
    from rich.text import Text

    text = Text()
    for number, sentence in enumerate(example.sentences):
        words = _CONTROL_CHARACTERS.sub("\ufffd", sentence.strip())
        if number in example.gaps:
            text.append(f"[[{words}]]", "bold yellow")
        else:
            text.append(words)
        text.append("\n" if sentence.endswith("\n") else " ")
    text.rstrip()
    return text


COMMAND = Command(settings=InspectSettings, run=_run, check=lambda settings: read_manifest(settings.shards))
