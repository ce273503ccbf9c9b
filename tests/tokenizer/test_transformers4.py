"""What transformers 4.57 needs in the tokenizer_config.json of a saved model."""

import json
import string

import pytest
import transformers
from encoders import save_encoder
from stock_types import gemma_tokenizer

from tokenizer.stock import StockTokenizer


def pieces(*first):
    return [(piece, -1.0) for piece in [*first, "▁", ".", *string.ascii_letters]]


def saved_again(start, folder):
    """Return the config that gapsum saves, after checking that transformers 5 reads the same tokenizer from it."""
    StockTokenizer(str(start)).save(str(folder))
    before, after = (transformers.AutoTokenizer.from_pretrained(path) for path in (start, folder))
    assert type(after) is type(before)
    assert after("Ba do.", text_target="Ki.") == before("Ba do.", text_target="Ki.")
    assert after.get_vocab() == before.get_vocab() and set(after.all_special_ids) == set(before.all_special_ids)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in config
    return config


def test_t5_lists_its_sentinels_and_asks_for_no_conversion(tmp_path):
    tokenizer = transformers.T5Tokenizer(vocab=pieces("<pad>", "</s>", "<unk>"), extra_ids=2, add_prefix_space=True)
    tokenizer.save_pretrained(tmp_path / "start")
    config = saved_again(tmp_path / "start", tmp_path / "saved")
    assert config["additional_special_tokens"] == ["<extra_id_0>", "<extra_id_1>"]
    assert "add_prefix_space" not in config


def test_mbart_lists_its_languages(tmp_path):
    transformers.MBartTokenizer(vocab=pieces("<s>", "<pad>", "</s>", "<unk>")).save_pretrained(tmp_path / "start")
    assert "de_DE" in saved_again(tmp_path / "start", tmp_path / "saved")["additional_special_tokens"]


@pytest.mark.parametrize("adds_start", [False, True])
def test_gemma_says_which_tokens_it_adds(adds_start, tmp_path):
    gemma_tokenizer(adds_start).save_pretrained(tmp_path / "start")
    config = saved_again(tmp_path / "start", tmp_path / "saved")
    assert (config["add_bos_token"], config["add_eos_token"]) == (adds_start, False)


def test_a_generic_tokenizer_names_a_class_of_both_versions_and_its_inputs(tmp_path):
    config = saved_again(save_encoder(tmp_path / "start", "distilbert"), tmp_path / "saved")
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["model_input_names"] == ["input_ids", "attention_mask"]
