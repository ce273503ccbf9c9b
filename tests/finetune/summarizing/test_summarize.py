import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from prose import documents, write_jsonl
from seq2seq_folders import BEGIN, END, generated, random_seq2seq, save_with_letters
from small_models import TEXTS, bare

from finetune.models import generation
from finetune.models.decoding import read_decoding, resolve_decoding, save_decoding, within_positions
from finetune.models.long_documents import split_into_windows
from finetune.models.settings import DecodingSettings
from finetune.summarizing.summarizer import Summarizer
from gapsum.cli import main
from gapsum.model import searcher
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import split_sentences
from tokenizer import Tokenizer
from tokenizer.loading import load_model_tokenizer

BART_SETTINGS = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "max_length": 14, "min_length": 5}
BART_SETTINGS |= {"no_repeat_ngram_size": 3, "forced_bos_token_id": BEGIN, "forced_eos_token_id": END}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return save_with_letters(random_seq2seq("bart", eagerness=2.0), tmp_path_factory.mktemp("bart"), **BART_SETTINGS)


def by_transformers(folder, texts, limit, prefix="", **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    sources = tokenizer([prefix + text for text in texts], truncation=True, max_length=limit)["input_ids"]
    return [bare(tokenizer.decode(ids, skip_special_tokens=True)) for ids in generated(model, sources, **settings)]


def run(capfd, *arguments, expect=0):
    code = main(["summarize", *map(str, arguments)])
    out, err = capfd.readouterr()
    assert code == expect, err
    return [json.loads(line) for line in out.splitlines()], err


def edited(folder, target, name, **values):
    shutil.copytree(folder, target)
    (target / name).write_text(json.dumps(json.loads((target / name).read_text()) | values))
    return target


def test_foreign_model_writes_what_generate_does_in_any_batches(bart, monkeypatch):
    expected = by_transformers(bart, TEXTS, 64)
    assert len(set(expected)) > 5
    summarizer = Summarizer(bart, cut=True)
    assert list(map(bare, summarizer(TEXTS))) == expected
    assert bare(summarizer(TEXTS[3])) == expected[3]
    with ThreadPoolExecutor(3) as pool:
        assert list(map(bare, pool.map(summarizer, TEXTS[:3]))) == expected[:3]
    monkeypatch.setitem(generation._READ_AHEAD, "cpu", 5)
    monkeypatch.setitem(searcher._MAX_ROWS, "cpu", 6)
    assert list(map(bare, summarizer(TEXTS))) == expected


def test_pretrained_export_writes_what_generate_does(pegasus):
    assert list(map(bare, Summarizer(pegasus)(TEXTS))) == by_transformers(pegasus, TEXTS, 512)


def test_saved_settings_serve_gapsum_and_generate(pegasus, tmp_path):
    settings = {"beams": 3, "alpha": 1.5, "length_penalty": "transformers", "block_trigrams": True}
    settings |= {"min_tokens": 4, "target_tokens": 9, "input_tokens": 12, "prefix": "ba: "}
    decoding = resolve_decoding(read_decoding(resolve_model(pegasus)), DecodingSettings(**settings))
    saved = shutil.copytree(pegasus, tmp_path / "saved")
    save_decoding(decoding, str(saved))
    assert read_decoding(resolve_model(saved)) == decoding
    summaries = Summarizer(saved)(TEXTS)
    assert summaries == Summarizer(pegasus, **settings)(TEXTS) != Summarizer(pegasus)(TEXTS)
    assert list(map(bare, Summarizer(saved, cut=True)(TEXTS))) == by_transformers(saved, TEXTS, 12, "ba: ")


def test_settings_of_a_model_like_t5(tmp_path):
    task = {"early_stopping": True, "length_penalty": 2.0, "max_length": 200, "min_length": 30, "num_beams": 4}
    config = {"model_type": "t5", "n_positions": 512, "eos_token_id": 1, "decoder_start_token_id": 0}
    config["task_specific_params"] = {"summarization": task | {"no_repeat_ngram_size": 3, "prefix": "summarize: "}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"num_beams": 2}')
    own = read_decoding(resolve_model(tmp_path))
    assert (own.input_tokens, own.target_tokens, own.min_tokens, own.beams, own.alpha) == (512, 199, 29, 2, 2.0)
    assert (own.prefix, own.block_trigrams, own.length_penalty) == ("summarize: ", True, "transformers")
    flags = DecodingSettings(input_tokens=4096)
    within_positions(resolve_decoding(own, flags), flags, resolve_model(tmp_path))
    short = resolve_decoding(
        own, DecodingSettings(target_tokens=20, block_trigrams=False, length_penalty="paper", prefix="")
    )
    assert (short.min_tokens, short.blocked_ngram, short.early_stopping, short.prefix) == (0, 0, "never", "")


def test_each_record_gets_its_row_in_order(pegasus, tmp_path, capfd):
    texts = [TEXTS[0], "", "Bado kila. " * 100_000, " \n", TEXTS[1]]
    records = [{"id": f"r{number}", "document": text, "summary": "Ba."} for number, text in enumerate(texts)]
    rows, err = run(capfd, pegasus, write_jsonl(tmp_path / "in.jsonl", records), "--input-tokens=40")
    assert [(row["id"], row["reference"]) for row in rows] == [(f"r{number}", "Ba.") for number in range(5)]
    assert [bool(row["prediction"]) for row in rows] == [True, False, True, False, True]
    assert rows[4]["document"] == TEXTS[1]
    assert "1 of 5 documents have over 40 tokens" in err


def test_standard_input(pegasus, capfd, monkeypatch):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:2])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines.encode()))))
    rows, _ = run(capfd, pegasus, "-")
    assert [row["prediction"] for row in rows] == Summarizer(pegasus)(TEXTS[:2])
    assert "reference" not in rows[0]


def test_stream_reads_only_a_window_ahead(pegasus, monkeypatch):
    monkeypatch.setitem(generation._READ_AHEAD, "cpu", 4)
    texts = iter(TEXTS)
    next(Summarizer(pegasus).stream(texts))
    assert len(list(texts)) == len(TEXTS) - 4


def test_empty_documents_do_not_run_the_model(pegasus, monkeypatch):
    monkeypatch.setattr(searcher, "beam_search", None)
    summarizer = Summarizer(pegasus, prefix="ba: ", two_stage=True)
    assert (summarizer(["", " \n"]), summarizer([])) == (["", ""], [])


def test_no_control_id_reaches_the_text(pegasus, monkeypatch):
    tokenizer = Tokenizer.load(pegasus)
    ids = [0, *tokenizer.encode("Bado kila. Mosu"), 2, 3, *tokenizer.encode("rena.\n\nTiko"), 50, tokenizer.line_break]
    monkeypatch.setattr(searcher, "beam_search", lambda *_: [ids])
    assert Summarizer(pegasus)("Ba.") == "Bado kila.\nMosu rena.\nTiko"
    assert generation.one_sentence_per_line("It rained .<n>It stopped .", "en") == "It rained .\nIt stopped ."


def test_a_batch_that_does_not_fit_is_halved(pegasus, monkeypatch):
    summarizer, search = Summarizer(pegasus), searcher.beam_search
    expected = summarizer(TEXTS)

    def cramped(steps, count, settings):
        if count > 2:
            raise torch.OutOfMemoryError
        return search(steps, count, settings)

    monkeypatch.setattr(searcher, "beam_search", cramped)
    assert summarizer(TEXTS) == expected


@pytest.mark.parametrize("model", ["pegasus", "bart"])
def test_bf16_mostly_keeps_the_first_token(model, request):
    folder = request.getfixturevalue(model)
    settings = {"beams": 2, "target_tokens": 3, "min_tokens": 2}
    exact, rounded = (Summarizer(folder, precision=kind, **settings)(TEXTS) for kind in ("fp32", "bf16"))
    assert sum(a[:1] == b[:1] for a, b in zip(exact, rounded, strict=True)) >= 6


@pytest.mark.parametrize("text", [" ".join(documents(20)), "bado " * 300, "badoki" * 200 + ". Mosu rena."])
def test_windows_fit_and_lose_nothing(pegasus, text):
    codec = load_model_tokenizer(resolve_model(pegasus))
    windows = split_into_windows(text, codec, Decoding(input_tokens=60, prefix="ba: "))
    assert bare("".join(windows)) == bare(text)
    assert not any(codec.encode_source(window, 60, "ba: ").cut for window in windows)
    assert len(windows) < 2.2 * len(codec.encode_source(text, 10_000).ids) / 60
    if "\n" in text:
        assert [sentence for window in windows for sentence in split_sentences(window)] == split_sentences(text)


def test_two_stages_summarize_the_summaries_until_they_fit(pegasus, capfd):
    settings = {"input_tokens": 60, "target_tokens": 8}
    plain, codec = Summarizer(pegasus, **settings), load_model_tokenizer(resolve_model(pegasus))
    text = long = " ".join(documents(15))
    stages = 0
    while len(windows := split_into_windows(text, codec, Decoding(**settings))) > 1:
        text, stages = " ".join(plain(windows)).replace("\n", " "), stages + 1
    assert stages >= 2
    assert Summarizer(pegasus, two_stage=True, **settings)([TEXTS[0], long, ""]) == plain([TEXTS[0], text, ""])
    assert "cut" not in capfd.readouterr().err


def test_stages_end_where_summaries_do_not_shrink(pegasus, capfd):
    assert Summarizer(pegasus, two_stage=True, input_tokens=8, min_tokens=10)(TEXTS[1])
    assert "lower --target-tokens" in capfd.readouterr().err


def test_pegasus_gains_positions(pegasus, capfd):
    text = " ".join(documents(7))
    assert 512 < len(load_model_tokenizer(resolve_model(pegasus)).encode_source(text, 9999).ids) < 1200
    assert Summarizer(pegasus, input_tokens=1200)(text)
    err = capfd.readouterr().err
    assert "has 512 positions" in err and "cut" not in err


@pytest.mark.parametrize("model", ["pegasus", "bart"])
def test_codec_cuts_as_transformers_does_and_survives_saving(model, request, tmp_path):
    folder = request.getfixturevalue(model)
    codec, theirs = load_model_tokenizer(resolve_model(folder)), transformers.AutoTokenizer.from_pretrained(folder)
    for text in (TEXTS[0], " ".join(documents(40)), "Ba" + " " * 5000 + "do ki."):
        whole = theirs(text)["input_ids"]
        for limit in (8, len(whole) - 1, len(whole)):
            encoded = codec.encode_source(text, limit)
            assert encoded.ids == theirs(text, truncation=True, max_length=limit)["input_ids"]
            assert encoded.cut == (limit < len(whole))
            assert codec.encode_target(text, limit) == encoded
    assert codec.encode_source("a </s> b \ud800", 50).ids.count(END) == 1
    codec.save(tmp_path, 33)
    shutil.copy(folder / "config.json", tmp_path)
    assert load_model_tokenizer(resolve_model(tmp_path)).fingerprint == codec.fingerprint
    assert read_decoding(resolve_model(tmp_path)).input_tokens == 33


def test_settings_that_are_not_followed_are_named(bart, tmp_path, capfd):
    Summarizer(edited(bart, tmp_path / "m", "generation_config.json", do_sample=True, num_beam_groups=1))
    assert capfd.readouterr().err.endswith(": do_sample.\n")


def test_bad_input_gets_one_message(bart, pegasus, tmp_path, capfd):
    file = write_jsonl(tmp_path / "in.jsonl", [{"document": "Ba."}])
    bare_bart = shutil.copytree(bart, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    broken = shutil.copytree(pegasus, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"nothing")
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt" / "config.json").write_text('{"model_type": "gpt2"}')
    for arguments, message in [
        ((bart, file, "--input-tokens=65"), "has 64 positions"),
        ((bart, file, "--min-tokens=13"), "must be below --target-tokens (13)"),
        ((bart, file, "--language=english"), "not a known language"),
        ((bart, tmp_path / "none.jsonl"), "does not exist"),
        ((tmp_path / "none", file), "does not exist"),
        ((tmp_path / "gpt", file), "not an encoder-decoder"),
        ((bare_bart, file), "tokenizer"),
        ((broken, file), "cannot be loaded"),
        ((edited(pegasus, tmp_path / "odd", "generation_config.json", num_beams="4"), file), "cannot be used"),
    ]:
        rows, err = run(capfd, *arguments, expect=2)
        assert not rows and message in err
    with pytest.raises(GapsumError, match="Did you mean 'beams'"):
        Summarizer(bart, beam=2)
    with pytest.raises(GapsumError, match="must be text, not NoneType"):
        Summarizer(pegasus)(["Ba.", None])


def test_imports_are_light(pegasus):
    program = (
        "import sys, finetune as s; assert 'torch' not in sys.modules; "
        f"assert s.Summarizer({str(pegasus)!r})('Bado kila.'); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_saved_settings_may_leave_a_key_out_but_not_misspell_one(tmp_path):
    header = {"format": "gapsum-decoding", "format_version": 1}
    (tmp_path / "decoding.json").write_text(json.dumps(header | {"beams": 4}))
    assert read_decoding(resolve_model(str(tmp_path))) == Decoding(beams=4)
    save_decoding(Decoding(), str(tmp_path))
    with pytest.raises(GapsumError, match="num_beams"):
        read_decoding(resolve_model(str(edited(tmp_path, tmp_path / "misspelt", "decoding.json", num_beams=4))))
