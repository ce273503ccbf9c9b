"""`shard` refuses, before it creates anything, the tokenizers that `pretrain` would refuse."""

import json
import shutil

import pytest
import transformers
from encoders import save_encoder
from prose import documents
from shards import make_shards
from tokenizers import Tokenizer, models, pre_tokenizers

from gapsum.model.language import store_language
from gapsum.runtime.errors import GapsumError, MissingInputError
from pretrain.sharding.command import COMMAND
from pretrain.sharding.settings import ShardSettings

PIECES = ["</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz", "<mask>"]
SPECIAL = {"eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
BART = {"model_type": "bart", "is_encoder_decoder": True, "vocab_size": len(PIECES)}
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}


def save(folder, config, without=(), files=()):
    letters = Tokenizer(models.BPE({name: id for id, name in enumerate(PIECES)}, []))
    letters.pre_tokenizer = pre_tokenizers.Metaspace()
    special = {role: name for role, name in SPECIAL.items() if role not in without}
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(folder)
    for name in files:
        (folder / name).write_text("{}")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_refused(tokenizer, out, message):
    with pytest.raises(GapsumError, match=message):
        make_shards(documents(3), tokenizer, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (GPT2, {}, "no single token for any of …"),
        ({"model_type": "xlm-roberta"}, {}, "not an encoder-decoder or decoder-only. `pretrain` could not"),
        (BART, {"files": ["gapsum_export.json"]}, "is an export"),
        (BART, {"without": ["eos_token"]}, "no end token"),
        (BART, {"without": ["unk_token", "mask_token"]}, "no token that could mark a gap"),
        (BART | {"vocab_size": 20}, {}, "20 embedding rows, but its tokenizer has 30 ids"),
        (None, {"without": ["mask_token"]}, "without a mask token, and no model"),
    ],
)
def test_a_tokenizer_that_cannot_pretrain_is_refused(tmp_path, config, options, message):
    assert_refused(save(tmp_path / "model", config, **options), tmp_path / "out", message)


def test_bert_and_a_pegasus_with_too_few_rows_are_refused(pegasus, tmp_path):
    assert_refused(save_encoder(tmp_path / "bert"), tmp_path / "out", "marks no starts of words")
    config = shutil.copytree(pegasus, tmp_path / "pegasus") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 1000}))
    assert_refused(config.parent, tmp_path / "out", "1,000 embedding rows")


@pytest.mark.parametrize("config", [BART, BART | {"vocab_size": len(PIECES) - 1}, None])
def test_a_mask_without_a_row_and_a_tokenizer_without_its_model_are_taken(tmp_path, config):
    assert make_shards(documents(3), save(tmp_path / "model", config), tmp_path / "out").count("train")


def test_a_tokenizer_that_a_recipe_has_yet_to_make_is_only_missing(tmp_path):
    with pytest.raises(MissingInputError) as caught:
        COMMAND.check(ShardSettings(corpus=documents(3), tokenizer=tmp_path / "later", out=tmp_path / "out"))
    assert caught.value.path == str(tmp_path / "later")


def test_an_added_special_token_without_a_row_is_refused(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(tmp_path / "model", None))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<TOPIC>"]})
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(BART))
    assert_refused(tmp_path / "model", tmp_path / "out", "30 embedding rows, but its tokenizer has 31 ids")


def test_a_language_without_a_token_gets_only_the_warning_of_pretrain(tmp_path, capsys):
    pieces = ["<s>", "<pad>", *PIECES[:-1]]
    tokenizer = transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    tokenizer.save_pretrained(tmp_path / "model")
    transformers.MBartConfig(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    store_language(str(tmp_path / "model"), "sw")
    assert make_shards(documents(3), tmp_path / "model", tmp_path / "out").language == "sw"
    assert "no token for the language sw" in capsys.readouterr().err
