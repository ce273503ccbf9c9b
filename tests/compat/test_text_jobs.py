"""The releases' corpus and shard jobs end as a fresh job does, and their finished shards can be repaired."""

from pathlib import Path

from shards import contents, in_this_process

from gapsum.cli import main
from gapsum.commands.table import parse
from pretrain.corpora.command import corpus_with_workers
from pretrain.sharding.command import shard_with_workers


def settings_of(expected, name, out):
    _, settings = parse([*expected["commands"][name].split(), f"--out={out}"])
    return settings


def test_a_half_finished_corpus_ends_as_a_fresh_one(expected):
    for out in ("half-corpus", "fresh"):
        corpus_with_workers(settings_of(expected, "corpus", out), in_this_process)
    assert contents(Path("half-corpus")) == contents(Path("fresh"))


def test_half_finished_shards_end_as_fresh_ones(expected):
    for out in ("half-shards", "fresh"):
        shard_with_workers(settings_of(expected, "shards", out), in_this_process)
    assert contents(Path("half-shards")) == contents(Path("fresh"))


def test_finished_shards_are_repaired(expected):
    Path("shards/train-00000-00001.tar").write_text("damaged")
    assert main(["verify", "shards"]) == 2
    shards = shard_with_workers(settings_of(expected, "shards", "shards"), in_this_process)
    assert shards.fingerprint == expected["shards"]["fingerprint"]
    assert main(["verify", "shards"]) == 0
