"""`gapsum inspect`: the statistics of a shard folder, and examples with their gaps."""

import random
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import table_text
from pretrain.gaps.counting import gap_count, rank_order
from pretrain.gaps.example import Example, Strategy
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import SPLITS, Split, read_manifest
from tokenizer.ids import UNKNOWN
from tokenizer.stock import load_tokenizer

if TYPE_CHECKING:
    from rich.text import Text

_SAMPLE_BLOCKS, _BLOCK_EXAMPLES = 40, 50
_PERCENTILES = (5, 50, 95)
# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    """The settings of `gapsum inspect`."""

    shards: str = setting("a folder that `gapsum shard` made", positional=True)
    examples: int = setting("how many examples to show", 3, minimum=0)
    split: Split = setting("the part to sample", "train")
    strategy: Literal[Strategy, "custom"] | None = setting(
        "how to choose the gaps (default: the first that is stored)", None
    )
    ratio: float = setting("the share of sentences that become gaps", 0.3, above=0, maximum=1)
    seed: int = setting("for the choice of examples", 0, minimum=0)


@dataclass(frozen=True)
class ShownExample:
    number: int
    sentences: list[str]
    gaps: list[int]  # Ascending, from 0.


@dataclass(frozen=True)
class Inspection:
    # The manifest without its list of tars.
    manifest: dict[str, Any]
    strategy: str
    sampled: int
    # For each measure of an example, its mean and its 5th, 50th and 95th percentile in the sample.
    statistics: dict[str, tuple[float, ...]]
    unknown_rate: float
    examples: list[ShownExample]


def inspect(settings: InspectSettings) -> Inspection:
    """A shard folder's counts, the statistics of a sample, and a few examples with their gaps."""
    shards, split, rng = ShardFolder(settings.shards), settings.split, random.Random(settings.seed)
    strategy = settings.strategy or (*shards.strategies, "lead")[0]
    if strategy not in (*shards.strategies, "lead", "random"):
        raise GapsumError(
            f"{settings.shards} has no scores for {strategy}. Choose from "
            f"{', '.join((*shards.strategies, 'lead', 'random'))}, or shard again with --strategies {strategy}."
        )
    count = shards.count(split)
    if not count:
        raise GapsumError(f"{settings.shards} has no {split} examples: its corpus is too small to set any aside.")

    def gaps_of(example: Example) -> list[int]:
        sentences = len(example.sentence_lengths)
        order = rank_order(example.priorities[strategy]) if strategy in example.priorities else range(sentences)
        wanted = gap_count(sentences, settings.ratio)
        return sorted(map(int, rng.sample(range(sentences), wanted) if strategy == "random" else order[:wanted]))

    blocks = range(0, count, _BLOCK_EXAMPLES)
    starts = rng.sample(blocks, min(len(blocks), _SAMPLE_BLOCKS))
    sample = [e for start in starts for e in shards.read(split, start, min(_BLOCK_EXAMPLES, count - start))]
    measures = {
        "tokens": [len(example.tokens) for example in sample],
        "sentences": [len(example.sentence_lengths) for example in sample],
        "tokens in gaps": [int(example.sentence_lengths[gaps_of(example)].sum()) for example in sample],
    }
    tokenizer, shown = load_tokenizer(shards.tokenizer_folder), []
    for number in rng.sample(range(count), min(count, settings.examples)):
        (example,) = shards.read(split, number, 1)
        shown.append(ShownExample(number, list(map(tokenizer.decode, example.sentences())), gaps_of(example)))
    return Inspection(
        manifest={key: value for key, value in read_manifest(shards.path).items() if key != "tars"},
        strategy=strategy,
        sampled=len(sample),
        statistics={
            name: (float(np.mean(values)), *np.percentile(values, _PERCENTILES).tolist())
            for name, values in measures.items()
        },
        unknown_rate=sum(int((example.tokens == getattr(tokenizer, "unknown", UNKNOWN)).sum()) for example in sample)
        / sum(measures["tokens"]),
        examples=shown,
    )


def _run(settings: InspectSettings) -> None:
    from rich.console import Console

    result = inspect(settings)
    stored, source = result.manifest["settings"], result.manifest["input"]
    scores = ", ".join(filter(None, [*stored["strategies"], stored.get("scorer")]))
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"{settings.shards}\n"
        f"Input: {source['files']:,} file{'s' * (source['files'] != 1)}, {source['bytes'] / 1e6:,.1f} MB as stored; "
        f"bad records skipped: {source['rejected_records']:,}\n"
        f"Tokenizer: {result.manifest['tokenizer']['size']:,} ids, "
        f"fingerprint {result.manifest['tokenizer']['fingerprint'][:16]}\n"
        f"Window: {stored['window'] or 'whole documents'}; language: {stored['language']}; "
        f"scores: {scores or 'none'}{' without stop words' * stored['drop_stop_words']}\n",
    )
    counts = result.manifest["counts"]
    rows = [[key, *(f"{counts[it][key]:,}" for it in SPLITS)] for key in ("documents", "examples", "tokens", "tars")]
    for label, key in (("MB of text", "text_bytes"), ("MB of tars", "tar_bytes")):
        rows.append([label, *(f"{counts[split][key] / 1e6:,.1f}" for split in SPLITS)])
    console.print(table_text([("", *SPLITS), *rows], right_from=1))
    console.print(
        f"\nIn {result.sampled:,} {settings.split} examples, gaps by {result.strategy} at ratio {settings.ratio:g} "
        f"({result.unknown_rate:.3%} unknown tokens):",
    )
    rows = [[name, *(f"{value:,.1f}" for value in values)] for name, values in result.statistics.items()]
    console.print(table_text([("", "mean", "5%", "median", "95%"), *rows], right_from=1))
    for example in result.examples:
        console.print(f"\nExample {example.number:,}, with its gaps in [[brackets]]:", style="bold")
        console.print(_marked(example))


def _marked(example: ShownExample) -> "Text":
    from rich.text import Text

    text = Text()
    for number, sentence in enumerate(example.sentences):
        words = _CONTROL_CHARACTERS.sub("\ufffd", sentence.strip())
        text.append(*((f"[[{words}]]", "bold yellow") if number in example.gaps else (words,)))
        text.append("\n" if sentence.endswith("\n") else " ")
    text.rstrip()
    return text


COMMAND = Command(settings=InspectSettings, run=_run, check=lambda settings: read_manifest(settings.shards))
