import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prose import write_corpus
from shards import make_shards

from pretrain import ShardFolder
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.shards.balance import TEAM_EXAMPLES, balanced_share, expected_lengths, mean_lengths, team_ranks
from pretrain.shards.stream import ExampleStream
from tokenizer import Tokenizer, TokenizerSettings, train_tokenizer


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(1, 16)), min_size=1, max_size=30), st.integers(1, 70))
def test_each_place_has_one_rank_and_no_rank_is_off_by_more_than_an_example(stretches, ranks):
    lengths, counts = zip(*stretches, strict=True)
    each = [length for length, count in stretches for _ in range(count)]
    shares = [balanced_share(lengths, counts, range(rank, rank + 1), ranks) for rank in range(ranks)]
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
    masker = Masker(
        MaskingObjective(strategy="lead", ratios=(0.3,)), Tokenizer.load(str(small_tokenizer)).word_starts()
    )
    return ExampleStream([ShardFolder(folder / "48"), ShardFolder(folder / "0")], (1, 1), masker, 256, seed=0)


def test_ranks_get_equal_tokens_from_unlike_corpora(short_and_long):
    def excess(parts):
        tokens = [sum(len(masked.pair.source) + len(masked.pair.target) for masked in part) for part in parts]
        return max(tokens) / np.mean(tokens) - 1

    for step in (1, 2, 3):
        assert excess(short_and_long.training(step, range(first, first + 64)) for first in range(0, 256, 64)) > 0.3
        assert excess(short_and_long.rank_batch(step, rank, 4) for rank in range(4)) < 0.06


@pytest.mark.parametrize("ranks", [2, 7, 40])
def test_any_number_of_ranks_trains_on_the_same_examples_and_masks(short_and_long, ranks):
    def batch(ranks):
        pairs = [masked.pair for rank in range(ranks) for masked in short_and_long.rank_batch(5, rank, ranks)]
        return sorted((pair.source.tolist(), pair.target.tolist()) for pair in pairs)

    assert batch(ranks) == batch(1)


@given(st.integers(1, 1100), st.integers(1, 20_000))
def test_each_rank_is_in_one_team_and_teams_are_about_as_large_as_is_needed(ranks, batch_size):
    teams = list(dict.fromkeys(team_ranks(rank, ranks, batch_size) for rank in range(ranks)))
    assert [rank for team in teams for rank in team] == list(range(ranks))
    assert all((len(team) - 1) * batch_size / ranks < 2 * TEAM_EXAMPLES for team in teams)
    assert len(teams) == 1 or batch_size / len(teams) >= TEAM_EXAMPLES


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize(
    "objective",
    [
        {"strategy": "ind-orig", "ratios": (0.15, 0.6), "kept_share": 0.3, "score_noise": 0.1},
        {"strategy": "random", "ratios": (0.45,), "word_mask_ratio": 0.2, "input_tokens": 40, "target_tokens": 20},
        {"strategy": "none", "ratios": (0.3,), "word_mask_ratio": 0.15, "input_tokens": 60},
    ],
)
def test_the_sizes_by_which_examples_are_dealt_are_the_masked_ones(small_shards, small_tokenizer, objective, windowed):
    masker = Masker(MaskingObjective(**objective), Tokenizer.load(str(small_tokenizer)).word_starts())
    examples = ShardFolder(small_shards).read("train", 0, 100)
    gaps = masker.choose_gaps(examples, [windowed] * 100, map(np.random.default_rng, range(100)))
    pairs = [masker(example, windowed, np.random.default_rng(seed)).pair for seed, example in enumerate(examples)]
    assert masker.sizes(gaps).tolist() == [[len(pair.source), len(pair.target)] for pair in pairs]


@pytest.mark.realdata
def test_on_c4_the_busiest_rank_has_at_most_5_percent_more_than_the_mean(tmp_path, real_data):
    pages = real_data / "unlabelled" / "c4_en_train.jsonl.gz"
    train_tokenizer(TokenizerSettings(corpus=pages, out=tmp_path / "tokenizer", vocab_size=16_000))
    folder = make_shards(pages, tmp_path / "tokenizer", tmp_path / "shards", window=0, strategies=("ind-orig",))
    objective = MaskingObjective(strategy="ind-orig", ratios=(0.45,), kept_share=0.2)
    stream = ExampleStream(
        [folder], (), Masker(objective, Tokenizer.load(folder.tokenizer_folder).word_starts()), 8192, 0
    )
    for step, ranks in enumerate((8, 64, 256, 256, 256), 1):
        hands = [
            [len(it.pair.source) + len(it.pair.target) for it in hand] for hand in stream.all_rank_batches(step, ranks)
        ]
        assert sum(map(len, hands)) == 8192
        assert max(map(sum, hands)) <= 1.05 * sum(map(sum, hands)) / ranks
        own = stream.rank_batch(step, ranks - 3, ranks)
        assert [len(it.pair.source) + len(it.pair.target) for it in own] == hands[-3]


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
