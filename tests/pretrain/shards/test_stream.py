"""The loader, against a plain one."""

import plain_loader
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prose import write_corpus
from shards import make_shards

from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import Permutation
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.shards.data_order import DataOrder
from pretrain.shards.stream import ExampleStream
from tokenizer import Tokenizer

OBJECTIVES = {
    "base": MaskingObjective(strategy="ind-orig", ratios=(0.3,)),
    "large": MaskingObjective(strategy="ind-orig", ratios=(0.45,), kept_share=0.2, input_tokens=90, target_tokens=24),
    "mixed": MaskingObjective(strategy="ind-orig", ratios=(0.15, 0.45), kept_share=0.1, score_noise=0.04),
    "sequential": MaskingObjective(strategy="seq-uniq", ratios=(1.0,), target_tokens=2),
    "lead": MaskingObjective(strategy="lead", ratios=(0.3,), kept_share=1.0),
    "random": MaskingObjective(
        strategy="random", ratios=(0.2, 0.6), kept_share=0.3, word_mask_ratio=0.2, input_tokens=70
    ),
    "words": MaskingObjective(strategy="none", ratios=(0.3,), kept_share=0.2, word_mask_ratio=0.15, input_tokens=60),
}
WEIGHTS, SEED = (2, 1.5), 7


@pytest.fixture(scope="module")
def folders(tmp_path_factory, small_tokenizer):
    """One has windows, and the other whole documents."""
    folder = tmp_path_factory.mktemp("stream")
    corpus = write_corpus(folder / "prose.jsonl", 300, seed=1)
    return [make_shards(corpus, small_tokenizer, folder / str(it), window=it, tar_text_mb=0.05) for it in (96, 0)]


@pytest.fixture(scope="module")
def word_starts(small_tokenizer):
    return Tokenizer.load(str(small_tokenizer)).word_starts()


def plain(hand):
    return [
        (*(side.tolist() for side in vars(it.pair).values()), it.gaps, it.gaps_left_out, it.cut_tokens) for it in hand
    ]


@given(st.integers(1, 5000), st.integers(0, 2**63 - 1))
def test_a_permutation_is_the_plain_one(size, key):
    indices = range(0, size, 1 + size // 40)
    assert Permutation(size, key)(indices).tolist() == [plain_loader.shuffled(index, size, key) for index in indices]


@settings(deadline=None, max_examples=50)
@given(
    st.lists(st.tuples(st.integers(1, 300) | st.just(1_500_000_000), st.floats(0.1, 5)), min_size=1, max_size=3),
    st.integers(1, 200),
    st.integers(1, 10**6),
)
def test_the_order_and_its_stretches_are_the_plain_ones(sources, batch_size, step):
    sizes, weights = zip(*sources, strict=True)
    stretches = DataOrder(sizes, weights, batch_size, SEED).stretches(step, range(batch_size))
    places = [(it.source, it.start + offset, it.start) for it in stretches for offset in range(it.count)]
    assert places == plain_loader.batch(sizes, weights, batch_size, SEED, step)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(("batch_size", "rank_counts"), [(5, (1, 8)), (800, (1, 2, 5, 26))])
def test_each_rank_gets_what_the_plain_loader_gives(folders, word_starts, name, batch_size, rank_counts):
    objective, step = OBJECTIVES[name], 3
    stream = ExampleStream(folders, WEIGHTS, masker := Masker(objective, word_starts), batch_size, SEED)
    examples, lengths, sizes = [], [], [folder.count("train") for folder in folders]
    for place, (source, number, first) in enumerate(plain_loader.batch(sizes, WEIGHTS, batch_size, SEED, step)):
        folder, seed = folders[source], plain_loader.seed_of(SEED, "mask", step, place)
        [example] = folder.read("train", number, 1)
        examples.append(plain_loader.masked(example, folder.window > 0, objective, word_starts, seed))
        lengths.append(int(folder._expected_lengths([first], masker.max_tokens)[0]))
    assert plain(stream.training(step, range(2, 5))) == examples[2:5]
    for ranks in rank_counts:
        expected = plain_loader.hands(examples, lengths, ranks)
        assert [plain(stream.rank_batch(step, rank, ranks)) for rank in range(ranks)] == expected
        assert list(map(plain, stream.all_rank_batches(step, ranks))) == expected


@pytest.mark.parametrize("name", OBJECTIVES)
def test_validation_is_the_plain_one(folders, word_starts, name):
    folder, objective = folders[0], OBJECTIVES[name]
    expected = [
        plain_loader.masked(example, True, objective, word_starts, plain_loader.seed_of("validation", place))
        for place, example in enumerate(folder.read("validation", 0, 2))
    ]
    stream = ExampleStream([folder], (), Masker(objective, word_starts), 8, SEED)
    assert plain(stream.validation(2, range(2))) == expected
    assert stream.validation(2, range(2, 2)) == []


def test_every_rank_of_a_team_reports_a_damaged_token(tmp_path, small_tokenizer, word_starts):
    folder = make_shards(write_corpus(tmp_path / "prose.jsonl", 20), small_tokenizer, tmp_path / "shards")
    [tar], [example] = (tmp_path / "shards").glob("train-*.tar"), folder.read("train", 0, 1)
    data = bytearray(tar.read_bytes())
    data[data.index(example.tokens.astype("<u2").tobytes())] ^= 1
    tar.write_bytes(data)
    stream = ExampleStream([folder], (), Masker(OBJECTIVES["base"], word_starts), folder.count("train"), SEED)
    for rank in range(3):
        with pytest.raises(GapsumError, match="is damaged: example 0 does not have the checksum"):
            stream.rank_batch(1, rank, 3)
