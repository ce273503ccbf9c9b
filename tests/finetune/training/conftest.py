import pytest
import torch
from labelled import QUICK, rows
from padded import random_pegasus
from prose import write_jsonl
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BartConfig, T5Config

from finetune import FinetuneSettings, finetune


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for seed, (split, count) in enumerate({"train": 12, "validation": 5, "test": 3}.items()):
        write_jsonl(folder / f"{split}.jsonl", rows(count, seed))
    return folder


@pytest.fixture(scope="module")
def starts(tmp_path_factory, small_tokenizer):
    folder = tmp_path_factory.mktemp("starts")
    ids = {"vocab_size": 1103, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    bart = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 20))
    }
    torch.manual_seed(0)
    models = {
        "pegasus": random_pegasus(rows=1103),
        "t5": AutoModelForSeq2SeqLM.from_config(
            T5Config(d_model=16, d_kv=8, d_ff=20, num_layers=1, num_heads=2, **ids)
        ),
        "bart": AutoModelForSeq2SeqLM.from_config(BartConfig(d_model=16, max_position_embeddings=128, **bart, **ids)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(small_tokenizer).save_pretrained(folder / name)
    return folder


@pytest.fixture
def tune(data, starts, tmp_path):
    def run(name="run", start="pegasus", **settings):
        given = {"dataset": data, "out": tmp_path / name, "init": start and starts / start}
        finetune(FinetuneSettings(**given | QUICK | settings))
        return tmp_path / name

    return run
