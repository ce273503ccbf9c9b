"""What a checkpoint asks of `generate`, and its language tokens, in `summarize` and through `finetune`."""

import json
import string

import pytest
import sentencepiece
import torch
import transformers
from german import write_dataset
from prose import documents, write_jsonl
from seq2seq_folders import BEGIN, END, generated, random_seq2seq, save_with_letters
from tiny import losses

from finetune import FinetuneSettings, Summarizer, finetune
from finetune.models.decoding import read_decoding
from gapsum import GapsumError
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.language import store_language
from gapsum.model.resolve import resolve_model
from gapsum.model.stock.unpadded import wrap_transformers_model

TEXTS = [text.replace("\n", " ")[: 12 + 7 * number].strip() for number, text in enumerate(documents(6))]
QUICK = {"steps": 1, "batch_size": 100, "log_every": 1, "dropout": 0, "label_smoothing": 0, "target_tokens": 12}


def letters(text):
    return "".join(filter(str.isalpha, text))


def by_generate(folder, texts=TEXTS, tokenizer=None, **settings):
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    outputs = generated(model, tokenizer(texts).input_ids, eos_token_id=tokenizer.eos_token_id, **settings)
    languages = set(getattr(tokenizer, "lang_code_to_id", {}).values())  # M2M-100 would spell them out.
    outputs = [[it for it in ids if it not in languages] for ids in outputs]
    return [letters(tokenizer.decode(ids, skip_special_tokens=True)) for ids in outputs]


def by_gapsum(folder, texts=TEXTS, **settings):
    return list(map(letters, Summarizer(folder, **settings)(texts)))


def tuned(start, tmp_path, summaries=("Ba do", "Ki"), **settings):
    (data := tmp_path / "data").mkdir()
    for split in ("train", "validation", "test"):
        rows = [{"document": text, "summary": summary} for text, summary in zip(TEXTS, summaries, strict=False)]
        write_jsonl(data / f"{split}.jsonl", rows)
    finetune(FinetuneSettings(dataset=data, init=start, out=tmp_path / "run", **QUICK | settings))
    return tmp_path / "run"


@pytest.mark.parametrize("forced", [{}, {"forced_bos_token_id": BEGIN, "forced_eos_token_id": END}])
@pytest.mark.parametrize("beams", [1, 3])
def test_penalties_and_bans_are_those_of_generate(tmp_path, beams, forced):
    model, usual = random_seq2seq("bart", eagerness=-3.0), {"num_beams": beams, "max_length": 10, **forced}
    plain = by_generate(save_with_letters(model, tmp_path / "plain", **usual))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")
    ids = [row[bool(forced) :] for row in generated(model, tokenizer(TEXTS).input_ids)]
    for name, value in {
        "repetition_penalty": 2.5,
        "bad_words_ids": [ids[0][:2], ids[1][1:4], ids[2][:1], [END]],
        "suppress_tokens": ids[0][:3],
        "begin_suppress_tokens": [row[0] for row in ids],
    }.items():
        folder = save_with_letters(random_seq2seq("bart", eagerness=-3.0), tmp_path / name, **usual, **{name: value})
        assert by_gapsum(folder) == by_generate(folder) != plain, name
    assert by_gapsum(tmp_path / "plain", repetition_penalty=2.5) == by_generate(tmp_path / "repetition_penalty")


@pytest.mark.parametrize("bad", [{"repetition_penalty": -1}, {"bad_words_ids": [[60]]}, {"bad_words_ids": [5]}])
def test_impossible_bans_are_refused(tmp_path, bad):
    config = {"model_type": "bart", "vocab_size": 60, "eos_token_id": 1, "decoder_start_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(config | bad))
    with pytest.raises(GapsumError, match="cannot be used"):
        read_decoding(resolve_model(tmp_path))


def test_an_inherited_minimum_spares_short_documents(tmp_path, capsys):
    folder = save_with_letters(random_seq2seq("bart", eagerness=9.0), tmp_path, min_length=9, max_length=14)
    texts = ["Bado kila mosu r", "Ki", "Bado kila mosu", "Bado kila mosux", TEXTS[5]]
    is_long = [len(text) + 1 >= 16 for text in texts]  # A token for each character, and one for the first space.
    held, free = by_generate(folder, texts), by_generate(folder, texts, min_length=0)
    assert all(a != b for a, b in zip(held, free, strict=True))
    assert by_gapsum(folder, texts, input_tokens=64) == [(held if it else free)[at] for at, it in enumerate(is_long)]
    said = capsys.readouterr().err
    assert "from flags: input-tokens 64;" in said
    assert "from generation_config.json: target-tokens 13, min-tokens 8 (not for documents under 16 tokens)" in said
    assert by_gapsum(folder, texts, min_tokens=8) == held


def test_a_fine_tuned_folder_keeps_bans_and_the_users_minimum(tmp_path, capsys):
    asked = {"repetition_penalty": 2.0, "bad_words_ids": [[9, 10]], "suppress_tokens": [11]}
    asked |= {"begin_suppress_tokens": [12], "forced_bos_token_id": BEGIN}
    start = save_with_letters(random_seq2seq("bart", eagerness=9.0), tmp_path / "start", **asked)
    model = tuned(start, tmp_path, ("Ba Łódź", "Ki"), min_tokens=10) / "model"
    said = capsys.readouterr().err
    assert "1 of 2 train targets have characters that the vocabulary lacks" in said
    assert "from flags: target-tokens 12, min-tokens 10;" in said and "repetition-penalty 2.0" in said
    assert json.loads((model / "generation_config.json").read_text()).items() >= asked.items()
    assert by_gapsum(model) == by_generate(model)


def multilingual(kind, folder):
    pieces = [(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁", ".", *string.ascii_letters]]
    if kind == "m2m_100":
        folder.mkdir()
        lines, options = iter([*TEXTS, string.ascii_letters]), {"model_type": "char", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=folder / "m", **options)
        (folder / "v.json").write_text(json.dumps({piece: number for number, (piece, _) in enumerate(pieces)}))
        tokenizer = transformers.M2M100Tokenizer(str(folder / "v.json"), str(folder / "m.model"))
    else:
        tokenizer = (transformers.MBart50Tokenizer if kind == "mbart50" else transformers.MBartTokenizer)(vocab=pieces)
    model = random_seq2seq(kind.removesuffix("50"), max(tokenizer.lang_code_to_id.values()) + 2)
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.pad_token_id, config.eos_token_id = 0, 1, 2
        config.decoder_start_token_id = None if kind == "mbart" else 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "code", "opening"),
    [
        ("mbart", "de_DE", "decoder_start_token_id"),
        ("mbart50", "de_DE", "forced_bos_token_id"),
        ("m2m_100", "de", "forced_bos_token_id"),
    ],
)
def test_the_language_token_follows_the_flag(tmp_path, kind, code, opening):
    start = multilingual(kind, tmp_path / "start")
    german = transformers.AutoTokenizer.from_pretrained(start, src_lang=code, tgt_lang=code)
    token = german.lang_code_to_id[code]
    expected = by_generate(start, TEXTS, german, max_length=9, **{opening: token})
    assert by_gapsum(start, language="de", target_tokens=8) == expected
    assert by_gapsum(start, language="fr", target_tokens=8) != expected
    with pytest.raises(GapsumError, match=r"no token for --language kl.* de, "):
        Summarizer(start, language="kl")

    run = tuned(start, tmp_path, language="de")
    batch = german(TEXTS[:2], text_target=["Ba do", "Ki"], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == 1] = -100
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(start)
    assert losses(run)[0] == pytest.approx(model(**batch).loss.item(), abs=1e-4)
    saved = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert saved("Ba", text_target="Ki") == german("Ba", text_target="Ki")
    assert json.loads((run / "model" / "generation_config.json").read_text())[opening] == token
    assert by_gapsum(run) == by_generate(run / "model")
    assert torch.equal(wrap_transformers_model(model)(PackedBatch.filler()), torch.tensor(0.0))


def test_a_language_that_was_not_given_picks_its_token_if_there_is_one(tmp_path):
    start, data = multilingual("mbart50", tmp_path / "start"), write_dataset(tmp_path / "data")
    own_token = transformers.AutoTokenizer.from_pretrained(start).src_lang
    for language, token in (("de", "de_DE"), ("lb", own_token)):
        if language == "lb":
            store_language(str(start), language)
        run = tmp_path / language
        finetune(FinetuneSettings(dataset=data, init=start, out=run, test_examples=0, **QUICK))
        assert read_decoding(resolve_model(run)).language == language
        assert transformers.AutoTokenizer.from_pretrained(run / "model").tgt_lang == token
