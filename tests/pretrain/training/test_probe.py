"""`pretrain --probe`, against transformers and rouge-score, and wherever its scores are shown."""

import base64
import csv
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from prose import documents, write_jsonl
from ranks import run_on_ranks
from rouge_score.rouge_scorer import RougeScorer
from seq2seq_folders import random_seq2seq
from shards import make_shards
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY, assert_same_weights, flags, losses, metrics
from tokenizers import SentencePieceUnigramTokenizer

from cluster.jobs.stage import Stage, check_stages
from finetune import BaselineSettings, baseline
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.model import searcher
from gapsum.text.sentences import split_sentences
from pretrain import PretrainSettings, pretrain
from pretrain.training.labelled_rows import read_probe_rows
from pretrain.training.plan import resolve

KEYS = ("probe_rouge1", "probe_rouge2", "probe_rougeL", "probe_lead_rouge1", "probe_bits_per_byte")
SMALL = TINY | {"input_tokens": 48, "target_tokens": 40, "validation_examples": 4}
TEXTS = [" ".join(text.split()) for text in documents(60, 7) if len(split_sentences(text)) > 3][:6]
# The first reference, which alone has a loss, is the first words of two sentences.
ROWS = [
    {"document": text, "summary": [" ".join(f"{' '.join(s.split()[:2]).strip('.,')}." for s in sentences[1:3]), text]}
    for text, sentences in zip(TEXTS, map(split_sentences, TEXTS), strict=True)
]


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("labels") / "labels.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_shards, labels):
    """A modern model that has learnt to write some words. Its summaries are generated in batches of 4 and 2."""
    out = tmp_path_factory.mktemp("probed") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(searcher._MAX_ROWS, "cpu", 4)
        given = SMALL | {"preset": "modern-tiny", "hidden": 32, "layers": 3, "steps": 30, "validate_every": 15}
        pretrain(PretrainSettings(shards=small_shards, out=out, probe=labels, learning_rate=0.02, gap_marks=1, **given))
    return out


@pytest.fixture(scope="module")
def t5(tmp_path_factory, small_tokenizer):
    """A folder with a T5 that has a prefix, and its shards."""
    folder, unigram = tmp_path_factory.mktemp("t5"), SentencePieceUnigramTokenizer()
    first = ["<pad>", "</s>", "<unk>"]
    unigram.train_from_iterator(documents(60, 7), 300, special_tokens=first, unk_token="<unk>", show_progress=False)
    tokenizer = transformers.T5Tokenizer(vocab=list(map(tuple, json.loads(unigram.to_str())["model"]["vocab"])))
    tokenizer.save_pretrained(folder / "model")
    model = random_seq2seq("t5", rows=len(tokenizer))
    model.config.task_specific_params = {"summarization": {"prefix": "Ba. "}}
    model.save_pretrained(folder / "model")
    make_shards(write_jsonl(folder / "corpus.jsonl", ROWS), folder / "model", folder / "shards", window=40)
    return folder


def last_scores(run):
    return {key: losses(run, key)[-1] for key in KEYS}


def by_transformers(run, opening, pairs):
    """Returns the greedy summaries of the documents, and the bits of the references without their end token."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    before = tokenizer(opening, add_special_tokens=False).input_ids
    targets = [torch.tensor([tokenizer(reference).input_ids]) for _, reference in pairs]
    summaries, bits = [], 0.0
    for (document, _), target in zip(pairs, targets, strict=True):
        text = tokenizer(document, add_special_tokens=False).input_ids
        source = torch.tensor([[*(before + text)[: SMALL["input_tokens"] - 1], tokenizer.eos_token_id]])
        output = model.generate(source, num_beams=1, max_new_tokens=max(map(torch.numel, targets)))
        summaries.append(tokenizer.decode(output[0], skip_special_tokens=True))
        log_probabilities = model(source, labels=target).logits.log_softmax(-1).gather(2, target[..., None])
        bits -= log_probabilities[0, :-1].sum().item() / math.log(2)
    return summaries, bits


def assert_scores_of_transformers(run, opening, labels):
    pairs = [(row["document"], row["summary"][0]) for row in ROWS]
    summaries, bits = by_transformers(run, opening, pairs)
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    by_row = [scorer.score_multi(row["summary"], summary) for row, summary in zip(ROWS, summaries, strict=True)]
    expected = {f"probe_{kind}": 100 * sum(row[kind].fmeasure for row in by_row) / len(ROWS) for kind in by_row[0]}
    expected["probe_bits_per_byte"] = bits / sum(len(reference.encode()) for _, reference in pairs)
    expected["probe_lead_rouge1"] = baseline(BaselineSettings(system="lead", file=labels, sentences=2)).scores()[
        "rouge1"
    ]
    assert last_scores(run) == pytest.approx(expected, rel=1e-4)


def test_the_scores_are_those_of_transformers_and_rouge_score(run, labels):
    assert last_scores(run)["probe_rouge1"] > 0
    assert_scores_of_transformers(run, "<mask_1>", labels)


def test_t5_with_lora_is_asked_with_its_prefix_and_then_its_mark(t5, labels, tmp_path):
    given = {name: SMALL[name] for name in ("input_tokens", "target_tokens", "batch_size")}
    settings = {"shards": t5 / "shards", "init": t5 / "model", "lora": 2, "steps": 2, "kept_share": 0, **given}
    pretrain(PretrainSettings(out=tmp_path, probe=labels, gap_marks=1, **settings))
    assert_scores_of_transformers(tmp_path, "Ba.<extra_id_0>", labels)


def test_bits_per_byte_cover_the_text_that_fits_and_charge_for_unknown_characters(t5, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(t5 / "model")
    words = " ".join(TEXTS).split()
    beginnings = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    fitting = next(text for text in beginnings if len(tokenizer(text).input_ids) <= SMALL["target_tokens"])
    unknown = f"{words[0]} 東京都"
    rows = [{"document": TEXTS[0], "summary": " ".join(words)}, {"document": TEXTS[1], "summary": unknown}]
    given = {name: SMALL[name] for name in ("input_tokens", "target_tokens", "batch_size")}
    probe = write_jsonl(tmp_path / "rows.jsonl", rows)
    out = tmp_path / "run"
    pretrain(PretrainSettings(shards=t5 / "shards", init=t5 / "model", out=out, steps=1, probe=probe, **given))
    _, bits = by_transformers(out, "Ba.", [(TEXTS[0], fitting), (TEXTS[1], unknown)])
    expected = (bits + 8 * len("東京都".encode())) / len((fitting + unknown).encode())
    assert last_scores(out)["probe_bits_per_byte"] == pytest.approx(expected, rel=1e-4)


def test_a_probe_may_come_change_and_go_and_changes_no_loss(small_shards, labels, tmp_path, monkeypatch, capsys):
    given = SMALL | {"shards": small_shards, "dropout": 0.1, "validate_every": 1}
    pretrain(PretrainSettings(out=tmp_path / "plain", steps=6, **given))
    out = tmp_path / "probed"
    pretrain(PretrainSettings(out=out, steps=1, **given))
    pretrain(PretrainSettings(out=out, steps=1, probe=labels, **given))
    assert "--probe is scored while a run trains" in capsys.readouterr().err
    pretrain(PretrainSettings(out=out, steps=3, probe=labels, **given))

    write_jsonl(tmp_path / "other.jsonl", [{"mail": row["document"], "title": row["summary"][0]} for row in ROWS])
    monkeypatch.chdir(tmp_path)
    other = flags(probe="other.jsonl", probe_examples=2, document_field="mail", summary_field="title")
    assert main(["pretrain", "--out", str(out), "--steps=4", *other]) == 0
    monkeypatch.chdir(out)
    assert main(["pretrain", "--out", str(out), "--steps=5"]) == 0
    assert main(["pretrain", "--out", str(out), "--steps=5"]) == 0
    assert "--probe is scored" not in capsys.readouterr().err
    assert main(["pretrain", "--out", str(out), "--steps=6", "--probe-examples=0"]) == 0

    lead = dict(metrics(out, "probe_lead_rouge1"))
    assert list(lead) == [2, 3, 4, 5] and lead[2] == lead[3] != lead[4] == lead[5]
    for key in ("loss", "validation_loss"):
        assert metrics(out, key) == metrics(tmp_path / "plain", key)
    assert_same_weights(out, tmp_path / "plain")


@pytest.mark.cluster
def test_ranks_give_the_scores_of_one_process(small_shards, labels, tmp_path):
    given = SMALL | {"steps": 2, "dropout": 0, "probe": labels}
    cases = {
        "fewer rows than ranks": ({"probe_examples": 1}, 1e-3),
        "all": ({}, 1e-3),
        "bf16": ({"precision": "bf16"}, 0.02),
    }
    commands = [
        ["pretrain", small_shards, *flags(**given | more, out=tmp_path / name, zero_stage=3)]
        for name, (more, _) in cases.items()
    ]
    run_on_ranks(2, commands)
    for name, (more, tolerance) in cases.items():
        pretrain(PretrainSettings(shards=small_shards, out=tmp_path / "lone" / name, **given | more))
        assert last_scores(tmp_path / name) == pytest.approx(last_scores(tmp_path / "lone" / name), rel=tolerance)


# The rows


def resolved(**given):
    return resolve(PretrainSettings(**{"shards": ["s"], "out": "o"} | given)).settings


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({}, 16),
        ({"batch_size": 64}, 64),
        ({"steps": 10}, 8),
        ({"preset": "large"}, 256),
        ({"probe_examples": 999}, 999),
    ],
)
def test_the_number_of_rows_follows_the_size_of_the_run(given, rows):
    assert resolved(probe="p", **given).probe_examples == rows


def test_an_extended_run_keeps_its_rows(run, small_shards, labels):
    assert resolved(shards=small_shards, out=run, probe=labels, steps=100_000).probe_examples == 8


def test_a_folder_gives_its_validation_or_training_rows_and_never_its_test_rows(tmp_path):
    for split in ("test", "train", "validation"):
        write_jsonl(tmp_path / f"{split}.jsonl", [{"document": "Ba do.", "summary": split}])
    for split in ("validation", "train"):
        assert [row.references for row in read_probe_rows(resolved(probe=tmp_path))] == [(split,)]
        (tmp_path / f"{split}.jsonl").unlink()
    with pytest.raises(GapsumError, match="only a test split"):
        read_probe_rows(resolved(probe=tmp_path))


def test_the_columns_and_the_encoding_serve_both_flags(tmp_path):
    with open(table := tmp_path / "mail.csv", "w", encoding="cp1250", newline="") as file:
        csv.writer(file).writerows([["Mail", "Betreff", "summary"], ["ba " * 100, "Łódź do ki", "do " * 20]])
    columns = {"document_field": "Mail", "summary_field": "Betreff", "encoding": "windows-1250"}
    assert resolved(gaps_like=table, **columns).phrase_words == 3
    assert read_probe_rows(resolved(probe=table, gaps_like=table, **columns))[0].references == ("Łódź do ki",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--probe=empty.jsonl"], "line 1: the summary is empty"),
        (["--probe=empty.jsonl", "--summary-field=title"], "no column 'title'"),
        (["--probe=absent.jsonl"], "absent.jsonl"),
        (["--probe=xsum"], "gapsum examples xsum --splits validation"),
        (["--probe=empty.jsonl", "--strategy=none"], "trains no decoder"),
        (["--probe-examples=3"], "needs --probe"),
        (["--summary-field=title"], "is for the file of --probe or --gaps-like"),
    ],
)
def test_bad_input_is_refused_even_before_the_shards_exist(given, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "empty.jsonl", [{"document": "Ba.", "summary": ""}])
    with pytest.raises(GapsumError, match=message):
        check_recipe(tmp_path / "recipe", given)


def test_an_earlier_stage_may_have_yet_to_make_the_file(tmp_path):
    check_recipe(tmp_path, [f"--probe={tmp_path}/labels.jsonl"])


def check_recipe(folder, given):
    first = Stage("first", ("docstrings", f"--out={folder}/docstrings"))
    second = Stage("second", ("pretrain", f"{folder}/shards", f"--out={folder}/run", *given), after=("first",))
    check_stages([first, second], made_in=str(folder))


# Where the scores are shown


def test_status_and_tensorboard_show_the_latest_scores(run, tmp_path, capsys):
    scores, later = last_scores(run), shutil.copytree(run, tmp_path / "run")
    with open(later / "metrics.jsonl", "a") as file:  # The validation is now far from the end of the file.
        file.write((json.dumps({"step": 30, "loss": 1.0, "seconds_per_step": 1.0}) + "\n") * 10_000)
    assert main(["status", str(later), "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)
    assert {key: stage[key] for key in KEYS} == scores
    assert main(["status", str(later)]) == 0
    heading, row = capsys.readouterr().out.splitlines()
    assert heading.split()[-4:] == ["probe", "ROUGE-1", "LEAD", "bits/byte"]
    shown = [scores[key] for key in ("probe_rouge1", "probe_lead_rouge1", "probe_bits_per_byte")]
    assert list(map(float, row.split()[-3:])) == pytest.approx(shown, abs=0.005)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert {key: board.Scalars(key)[-1].value for key in KEYS} == pytest.approx(scores)


def test_the_report_plots_the_probe_and_the_loss_on_removed_gaps(run, tmp_path):
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    training, probe = (base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]+)"', page))
    assert "Validation loss on removed gaps" in training
    assert all(title in probe for title in ("ROUGE-1", "LEAD", "Bits per byte"))
    assert f"{last_scores(run)['probe_bits_per_byte']:.3f}" in page


@pytest.mark.parametrize(("kept_share", "parts"), [(0, ["removed"]), (0.8, ["removed", "kept"]), (1, ["kept"])])
def test_samples_are_of_removed_gaps_unless_the_run_removes_none(small_shards, tmp_path, kept_share, parts):
    given = TINY | {"steps": 1, "kept_share": kept_share, "validation_examples": 16, "target_tokens": 512}
    pretrain(PretrainSettings(shards=small_shards, out=tmp_path, **given))
    assert [part for part in ("removed", "kept") if losses(tmp_path, f"validation_loss_{part}_gaps")] == parts
    for sample in losses(tmp_path, "samples")[0]:
        sentences = split_sentences(sample["target"])
        assert {sentence in sample["input"] for sentence in sentences} == {kept_share == 1}
