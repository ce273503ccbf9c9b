import json

import pytest
import transformers
from encoders import save_encoder
from prose import documents, write_jsonl
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from gapsum.cli import main
from gapsum.records import find_files
from gapsum.runtime.errors import GapsumError
from tokenizer import CompareSettings, Tokenizer, compare_tokenizers
from tokenizer.measure import count_words, measure
from tokenizer.sample import sample_documents
from tokenizer.stock import StockTokenizer

TEXTS = [*documents(30), "Two  spaces", "Bade 猫猫猫 kuli"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A BERT, and two tokenizers without a model: bytes as in GPT-2, and ByT5's, which has no backend."""
    folder = tmp_path_factory.mktemp("stock")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({name: id for id, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder / "bytes")
    transformers.ByT5Tokenizer().save_pretrained(folder / "byt5")
    return [str(save_encoder(folder / "bert")), str(folder / "bytes"), str(folder / "byt5")]


def test_figures_agree_with_transformers(stock, small_tokenizer):
    names = [str(small_tokenizer), *stock]
    report = compare_tokenizers(CompareSettings(corpus=TEXTS, tokenizers=names, window=100))
    assert (report.documents, report.is_whole_corpus) == (len(TEXTS), True)
    assert [figures.name for figures in report.tokenizers] == names
    for figures in report.tokenizers:
        auto = transformers.AutoTokenizer.from_pretrained(figures.name)
        encoded = auto(TEXTS, add_special_tokens=False)["input_ids"]
        ids = [id for row in encoded for id in row]
        assert figures.size == len(auto)
        assert figures.bytes_per_token == len("".join(TEXTS).encode()) / len(ids)
        assert figures.tokens_per_word == len(ids) / report.words
        assert figures.unknown_rate == ids.count(auto.unk_token_id) / len(ids)
        assert figures.pieces_in_use == len(set(ids) - {auto.unk_token_id})
        assert figures.fit_rate == sum(len(row) <= 100 for row in auto(TEXTS)["input_ids"]) / len(TEXTS)
    ours, bert, *byte_level = report.tokenizers
    assert (ours.exact_round_trip_rate, ours.loose_round_trip_rate, ours.most_lost) == (30 / 32, 31 / 32, ["猫"])
    assert ours.lost_rate == 3 / len("".join("".join(TEXTS).split()))
    assert bert.exact_round_trip_rate == 0 and bert.lost_rate < 0.01  # Capitals are not lost characters.
    assert all((figures.exact_round_trip_rate, figures.lost_rate) == (1, 0) for figures in byte_level)


def test_the_window_includes_the_special_tokens(stock, small_tokenizer):
    for tokenizer, special_tokens in [(Tokenizer.load(small_tokenizer), 1), (StockTokenizer(stock[0]), 2)]:
        needed = measure(tokenizer, ["ba ba"]).tokens + special_tokens
        assert [measure(tokenizer, ["ba ba"], window).fitting_documents for window in (needed - 1, needed)] == [0, 1]


def test_the_cost_is_that_of_the_embedding_matrix(stock):
    small, large = compare_tokenizers(CompareSettings(corpus=TEXTS, tokenizers=stock[1:], preset="small")).tokenizers
    assert (small.embedding_parameters, large.embedding_parameters) == (256 * 512, 384 * 512)
    # Both take a token for each byte. A row more costs 6 FLOPs for each of its 512 weights and each target token.
    extra_flops = 6 * 512 * (384 - 256) * 126 / (214 + 126)
    assert large.training_flops_per_byte - small.training_flops_per_byte == pytest.approx(extra_flops)


def test_swallowed_text_does_not_pass_for_efficiency(small_tokenizer, tmp_path, capsys):
    corpus = write_jsonl(tmp_path / "ja.jsonl", [{"text": "猫が好きです" * 50}])
    command = ["tokenizer", "compare", str(corpus), f"--tokenizers={small_tokenizer}"]
    assert main(command) == 0
    table = capsys.readouterr().out
    assert "*450.00" in table and "loses 100.0% of the characters" in table
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokenizers"][0]["lost_rate"] == 1


@pytest.mark.parametrize(
    ("text", "count"), [("l'homme peut-être ici.", 3), ("我们喜欢北京。", 3), ("well-known 東京と大阪。", 4), (" ", 0)]
)
def test_words_are_found_without_spaces(text, count):
    assert count_words(text) == count


def test_the_sample_has_whole_documents_by_the_seed(tmp_path):
    texts = documents(200, most_sentences=60)
    files = find_files([str(write_jsonl(tmp_path / "a.jsonl", ({"text": text} for text in [*texts, " "])))])
    first, again, other = (sample_documents(files, 30_000, seed).texts() for seed in (0, 0, 1))
    assert first == again != other and set(first) < set(texts)
    assert 25_000 < len("".join(first)) <= 30_000
    with pytest.raises(GapsumError, match="Raise --sample-mb"):
        sample_documents(files, 5, 0)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(GapsumError, match=str(folder)):
            compare_tokenizers(CompareSettings(corpus=TEXTS, tokenizers=folder))
