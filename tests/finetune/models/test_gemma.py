"""A stock T5Gemma, whose tokenizer adds no end token, through the commands."""

import json

import pytest
import torch
import transformers
from prose import documents, write_corpus, write_jsonl
from shards import make_shards
from stock_types import gemma_tokenizer, random_model
from tiny import losses

from finetune import FinetuneSettings, Summarizer, finetune
from finetune.models.decoding import read_decoding
from finetune.models.generation import resolve_chunking
from gapsum.cli import main
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from pretrain import PretrainSettings, pretrain
from tokenizer.loading import load_model_tokenizer
from tokenizer.stock import load_tokenizer

END, START = 1, 2
TEXTS = [text.replace("\n", " ")[: 30 + 20 * number].strip() for number, text in enumerate(documents(3))]
SUMMARIES = ["Ba do", "Ki mo su la.", "Do"]


def save_gemma(folder, model_type="t5gemma", adds_start=True):
    random_model(model_type).save_pretrained(folder)
    gemma_tokenizer(adds_start).save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_summaries_are_those_of_generate(folder, is_marked=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    sources = [f"{tokenizer.mask_token} {text}" for text in TEXTS] if is_marked else TEXTS
    outputs = [model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=8)[0] for text in sources]
    expected = ["".join(filter(str.isalpha, tokenizer.decode(ids, skip_special_tokens=True))) for ids in outputs]
    assert len(set(expected)) > 1
    assert ["".join(filter(str.isalpha, text)) for text in Summarizer(folder, target_tokens=8)(TEXTS)] == expected


@pytest.mark.parametrize(("model_type", "adds_start"), [("t5gemma", False), ("t5gemma2", True)])
def test_targets_end_and_the_loss_and_the_summaries_are_those_of_transformers(model_type, adds_start, tmp_path):
    start = save_gemma(tmp_path / "start", model_type, adds_start)
    (data := tmp_path / "data").mkdir()
    for split in ("train", "validation", "test"):
        rows = [{"document": text, "summary": summary} for text, summary in zip(TEXTS, SUMMARIES, strict=True)]
        write_jsonl(data / f"{split}.jsonl", rows)
    quick = {"steps": 1, "batch_size": 3, "log_every": 1, "dropout": 0, "label_smoothing": 0, "target_tokens": 20}
    finetune(FinetuneSettings(dataset=data, init=start, out=tmp_path / "run", **quick))

    tokenizer = gemma_tokenizer(adds_start)
    targets = [torch.tensor([*ids, END]) for ids in tokenizer(SUMMARIES, add_special_tokens=False).input_ids]
    labels = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)
    inputs = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    expected = random_model(model_type)(**inputs, labels=labels).loss.item()
    assert losses(tmp_path / "run")[0] == pytest.approx(expected, abs=1e-4)
    assert_summaries_are_those_of_generate(tmp_path / "run" / "model")


def test_gap_sentences_keep_their_spaces_and_their_targets_end(tmp_path):
    start = save_gemma(tmp_path / "start")
    shards = make_shards(write_corpus(tmp_path / "corpus.jsonl", 10), start, tmp_path / "shards", window=50)
    tokenizer = load_tokenizer(shards.tokenizer_folder)
    assert tokenizer.decode(tokenizer.encode("Ba do.") + tokenizer.encode("Ki mo.")) == "Ba do. Ki mo."
    marks = tokenizer.marks("", tokenizer.size)
    assert (marks.source.around([9], 5), marks.target.around([9], 5)) == ([START, 9], [9, END])
    quick = {"steps": 1, "batch_size": 2, "input_tokens": 60, "target_tokens": 20, "validation_examples": 1}
    model = pretrain(
        PretrainSettings(shards=[tmp_path / "shards"], init=start, out=tmp_path / "run", gap_marks=1, **quick)
    )
    assert_summaries_are_those_of_generate(model, is_marked=True)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": [7, END]}, [END]),
        ({"eos_token_id": 7}, [7]),
        ({"decoder_start_token_id": 0}, [START, END]),
    ],
)
def test_a_target_is_framed_as_the_models_search_expects(generation, expected, tmp_path):
    edit(save_gemma(tmp_path) / "generation_config.json", **generation)
    codec = load_model_tokenizer(resolve_model(tmp_path))
    assert codec.encode_target("", 9).ids == expected
    assert codec.encode_target(TEXTS[2], 9).ids[8:] == expected[-1:]


def test_the_decoders_own_section_may_name_the_start_token(tmp_path):
    (save_gemma(tmp_path) / "generation_config.json").unlink()
    edit(tmp_path / "config.json", bos_token_id=None)
    assert read_decoding(resolve_model(tmp_path)).start_token == START


@pytest.mark.parametrize(("positions", "expected"), [(100, 100), (131_072, 16_384)])
def test_the_input_limit_of_t5gemma_2_is_that_of_its_text_encoder(positions, expected, tmp_path):
    config = {"encoder": {"text_config": {"max_position_embeddings": positions}}, "bos_token_id": 2, "eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_decoding(resolve_model(tmp_path)).input_tokens == expected


def test_the_start_token_opens_each_chunk(tmp_path):
    assert (
        resolve_chunking(load_model_tokenizer(resolve_model(save_gemma(tmp_path))), Decoding(chunk_tokens=16)).prefix
        == 1
    )


def test_an_export_is_refused(tmp_path, capsys):
    assert main(["export", str(save_gemma(tmp_path / "start")), "--out", str(tmp_path / "export")]) == 2
    assert "cannot be exported" in capsys.readouterr().err
