import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prose import write_corpus
from shards import make_shards

from pretrain import ShardFolder
from pretrain._balance import balanced_share, expected_lengths, mean_lengths
from pretrain._masking import Masker, Objective
from pretrain._stream import Stream
from tokenizer import Tokenizer


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(1, 16)), min_size=1, max_size=30), st.integers(1, 70))
def test_each_place_has_one_rank_and_no_rank_is_off_by_more_than_an_example(stretches, ranks):
    lengths, counts = zip(*stretches, strict=True)
    each = [length for length, count in stretches for _ in range(count)]
    shares = [balanced_share(lengths, counts, rank, ranks) for rank in range(ranks)]
    assert [place for share in shares for place in share] == list(range(len(each)))
    assert all(abs(sum(each[place] for place in share) - sum(each) / ranks) <= max(each) for share in shares)


@pytest.mark.parametrize("limit", [64, 128, 320, 512, 768, 1280, 2048])
def test_the_mean_under_any_limit_is_near_the_true_one(limit):
    lengths = np.random.default_rng(0).lognormal(5.6, 1.0, 5000).astype(int)
    [expected] = expected_lengths(np.array([mean_lengths(lengths.tolist())]), limit)
    assert expected == pytest.approx(np.minimum(lengths, limit).mean(), rel=0.1)


@pytest.fixture(scope="module")
def short_and_long(tmp_path_factory, small_tokenizer):
    folder = tmp_path_factory.mktemp("balance")
    corpus = write_corpus(folder / "prose.jsonl", 300, seed=1)
    for window in (48, 0):
        make_shards(corpus, small_tokenizer, folder / str(window), window=window, tar_text_mb=0.05)
    masker = Masker(Objective(strategy="lead", ratios=(0.3,)), Tokenizer.load(str(small_tokenizer)).word_starts())
    return Stream([ShardFolder(folder / "48"), ShardFolder(folder / "0")], (1, 1), masker, 256, seed=0)


def test_ranks_get_equal_tokens_from_unlike_corpora(short_and_long):
    def excess(parts):
        tokens = [sum(len(masked.pair.source) + len(masked.pair.target) for masked in part) for part in parts]
        return max(tokens) / np.mean(tokens) - 1

    for step in (1, 2, 3):
        assert excess(short_and_long.training(step, range(first, first + 64)) for first in range(0, 256, 64)) > 0.3
        assert excess(short_and_long.of_rank(step, rank, 4) for rank in range(4)) < 0.06


@pytest.mark.parametrize("ranks", [2, 7, 300])
def test_any_number_of_ranks_trains_on_the_same_examples_and_masks(short_and_long, ranks):
    def batch(ranks):
        pairs = [masked.pair for rank in range(ranks) for masked in short_and_long.of_rank(5, rank, ranks)]
        return [(pair.source.tolist(), pair.target.tolist()) for pair in pairs]

    assert batch(ranks) == batch(1)


def test_a_folder_without_mean_lengths_is_read_and_rebuilt(tmp_path, small_tokenizer):
    corpus, out = write_corpus(tmp_path / "prose.jsonl", 100), tmp_path / "shards"
    expected = make_shards(corpus, small_tokenizer, out, window=48)._expected_lengths([0], 768)
    manifest = json.loads((out / "manifest.json").read_text())
    for columns in manifest["tars"].values():
        del columns["mean_lengths"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    (out / "job/tars.json").write_text(
        json.dumps([row[:-1] for row in json.loads((out / "job/tars.json").read_text())])
    )
    assert make_shards(corpus, small_tokenizer, out, window=48)._expected_lengths([0], 768) == expected
    (out / "manifest.json").unlink()
    assert make_shards(corpus, small_tokenizer, out, window=48)._expected_lengths([0], 768) == expected
