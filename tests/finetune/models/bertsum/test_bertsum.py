import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
from encoders import save_encoder
from prose import _SYLLABLES, documents, write_jsonl
from ranks import run_on_ranks
from rouge_score.rouge_scorer import RougeScorer
from tiny import assert_same_weights, flags, losses, metrics, weights
from transformers import AutoModel

from finetune import EvaluateSettings, FinetuneSettings, Summarizer, SummarizeSettings, evaluate, finetune, summarize
from finetune.data.dataset import load_dataset
from finetune.training.command import FinetuneJob
from finetune.training.plan import resolve
from finetune.training.tasks import oracle_labels
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.runtime.seeds import derive_seed
from gapsum.training.run import RunFolder

QUICK = {"preset": "tiny", "batch_size": 4, "steps": 4, "log_every": 1, "input_tokens": 96, "learning_rate": 1e-3}
WRITING = {"target_tokens": 8, "beams": 2}


def rows(count, seed):
    """The summary is the document's only question."""
    rng, made = random.Random(seed), []
    for number in range(count):
        sentences = [" ".join(rng.sample(_SYLLABLES[5:40], 4)).capitalize() + "." for _ in range(4)]
        wanted = rng.randrange(4)
        sentences[wanted] = sentences[wanted][:-1] + "?"
        made.append({"id": f"{seed}-{number}", "document": "\n".join(sentences), "summary": sentences[wanted]})
    return made


def labelled(folder, **splits):
    folder.mkdir(exist_ok=True)
    for split, records in splits.items():
        write_jsonl(folder / f"{split}.jsonl", records)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    no_oracle = {"id": "x", "document": "Ba be. Bi bo.", "summary": "Zuzu"}
    folder = tmp_path_factory.mktemp("labelled")
    return labelled(folder, train=[*rows(200, 0), no_oracle], validation=rows(5, 1), test=rows(20, 2))


@pytest.fixture(scope="module")
def extractor(data, encoders, tmp_path_factory):
    run = tmp_path_factory.mktemp("ext") / "run"
    settings = {"steps": 120, "batch_size": 16, "learning_rate": 5e-3, "validate_every": 10, "sentences": 1}
    given = QUICK | settings | {"dropout": 0, "patience": 0, "log_every": 10}
    finetune(FinetuneSettings(dataset=data, out=run, system="bertsum-ext", init=encoders / "wide", **given))
    return run


@pytest.fixture
def tune(data, encoders, tmp_path):
    def run(system, name="run", start="bert", **settings):
        given = {"dataset": data, "out": tmp_path / name, "init": encoders / start, "system": system}
        finetune(FinetuneSettings(**given | QUICK | (WRITING if system.endswith("abs") else {}) | settings))
        return tmp_path / name

    return run


def tested(run, name):
    text = (run / "eval/test" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("jsonl") else json.loads(text)


tested.__test__ = False


def test_an_extractor_learns_which_sentence_to_take(extractor, capsys):
    made = tested(extractor, "predictions.jsonl")
    assert sum(row["prediction"] == row["reference"] for row in made) >= 18
    assert tested(extractor, "oracle.json")["rouge2"] == 100 > 60 > tested(extractor, "lead.json")["rouge2"]
    assert sum(tested(extractor, "scores.json")["positions"]) == 20
    assert main(["report", str(extractor)]) == 0
    assert "Position of extracted sentences" in (page := (extractor / "report.html").read_text()) and "Oracle" in page


def test_scores_are_the_mean_over_the_three_best_checkpoints(tune, tmp_path):
    varied = [{"document": text, "summary": text[-40:]} for text in documents(30, most_sentences=5)]
    own = labelled(tmp_path / "own", train=varied, validation=varied[:5], test=varied)
    same = {"dataset": own, "start": "wide", "learning_rate": 1e-3, "warmup_steps": 1, "sentences": 1}
    run = tune("bertsum-ext", steps=6, validate_every=1, patience=0, **same)
    scores = tested(run, "scores.json")
    ranked = [step for step, _ in sorted(metrics(run, "validation_loss"), key=lambda item: item[1])[:3]]
    assert [checkpoint["step"] for checkpoint in scores["checkpoints"]] == ranked
    judge, each = RougeScorer(["rouge1"], use_stemmer=True), []
    for step in ranked:
        given = same | {"validation_examples": 0}
        made = tested(tune("bertsum-ext", f"to-{step}", steps=step, **given), "predictions.jsonl")
        each.append(100 * np.mean([judge.score(it["reference"], it["prediction"])["rouge1"].fmeasure for it in made]))
    assert len(set(each)) > 1 and scores["rouge1"] == pytest.approx(np.mean(each))


def test_every_document_gets_a_row_and_windows_read_all_of_it(extractor, tmp_path, capsys):
    ending = rows(1, 5)[0]["document"]
    long = "Ba be bi bu. " * 13 * 160 + ending  # A window of 96 tokens holds 13 of these.
    file = write_jsonl(tmp_path / "d.jsonl", [{"document": text} for text in ("", "Only [SEP] Öne", long)])
    empty, one, cut = summarize(SummarizeSettings(model=extractor, file=file, sentences=2, cut=True))
    assert (empty["prediction"], empty["selected"], one["prediction"], one["selected"]) == (
        "",
        [],
        "Only [SEP] Öne",
        [0],
    )
    assert len(cut["selected"]) == 1 and cut["selected"][0] < 20 and "--windows" in capsys.readouterr().err
    write_jsonl(file, [{"document": long}, {"document": ending}])
    chosen, _ = summarize(SummarizeSettings(model=extractor, file=file, sentences=2))
    assert chosen["selected"][-1] >= 2080 and chosen["prediction"].splitlines()[-1] in ending
    assert 0 < chosen["share_read"] < 0.02 and "chosen from all parts" in capsys.readouterr().err
    whole, alone = summarize(SummarizeSettings(model=extractor, file=file, windows=True, sentences=5))
    assert whole["selected"][1:] == [2080, 2081, 2082, 2083] and whole["prediction"].endswith(alone["prediction"])
    assert whole["scores"][1:] == pytest.approx(alone["scores"], abs=1e-5)
    assert "cut" not in capsys.readouterr().err
    assert Summarizer(extractor, windows=True)("ba " * 95) == ("ba " * 95).strip()
    assert "Each has a sentence longer" in capsys.readouterr().err
    with pytest.raises(GapsumError, match="--beams does not apply"):
        Summarizer(extractor, beams=2)
    with pytest.raises(GapsumError, match="has 96 positions"):
        Summarizer(extractor, input_tokens=97)


def test_an_encoder_whose_positions_cannot_grow_is_refused(tune, tmp_path):
    start = save_encoder(tmp_path / "roformer", "roformer")
    with pytest.raises(GapsumError, match=r"'roformer' encoder .* cannot read 96 tokens .* lower --input-tokens"):
        tune("bertsum-ext", init=start)
    assert len(losses(tune("bertsum-ext", init=start, input_tokens=40, test_examples=0))) == 4


def test_on_own_files_an_extractor_and_lead_are_as_long_as_the_references(data, encoders, tmp_path, capsys):
    given = [str(data), "--init", str(encoders / "bert"), "--system=bertsum-ext", *flags(**QUICK)]
    assert main(["finetune", *given, f"--out={tmp_path}/run"]) == 0
    assert {len(row["selected"]) for row in tested(tmp_path / "run", "predictions.jsonl")} == {1}
    assert capsys.readouterr().out.splitlines()[-2].startswith("LEAD-1 ")


def test_an_untrained_system_refuses_to_drop_trained_weights(tune, extractor):
    with pytest.raises(GapsumError, match=r"would drop those of .* give --system bertsum-ext"):
        tune("transformer-ext", init=extractor)
    assert len(losses(tune("transformer-ext", init=None, tokenizer=extractor, test_examples=0))) == 4


@pytest.mark.parametrize(
    ("system", "start"),
    [("bertsum-ext", "distilbert"), ("bertsum-abs", "roberta"), ("bertsum-abs", "albert"), ("transformer-ext", "bert")],
)
def test_the_export_gives_the_tested_summaries_and_resuming_needs_no_start(tune, encoders, tmp_path, system, start):
    shutil.copytree(encoders / start, own := tmp_path / "start")
    same = {"init": own, "warmup_steps": 2, "validate_every": 2, "test_examples": 3}
    whole = tune(system, "whole", **same)
    tune(system, steps=2, **same)
    (own / "model.safetensors").unlink()
    assert_same_weights(run := tune(system, **same), whole)
    made = tested(run, "predictions.jsonl")
    assert Summarizer(run)([row["document"] for row in made]) == [row["prediction"] for row in made]
    encoder = AutoModel.from_pretrained(run / "model")
    # Without the prefix, transformers 4 loads nothing from a file that also has names beginning with `bertsum.`.
    stored = weights(run)[f"{encoder.base_model_prefix}.embeddings.word_embeddings.weight"]
    assert torch.equal(encoder.get_input_embeddings().weight, stored)


@pytest.mark.parametrize("system", ["bertsum-abs", "bertsum-ext-abs", "transformer-abs"])
def test_an_abstractor_learns_a_few_examples_by_heart(tune, extractor, tmp_path, system):
    few = [
        row | {"summary": f"{row['summary']}\nBa {word}!"}
        for row, word in zip(rows(3, 7), ("be", "bibo", "bu"), strict=True)
    ]
    given = {"init": extractor} if system == "bertsum-ext-abs" else {}
    rates = {"learning_rate": 2e-3, "decoder_learning_rate": 2e-3 if system == "transformer-abs" else 8e-3}
    given |= rates | {"steps": 90, "dropout": 0, "label_smoothing": 0, "target_tokens": 40, "beams": 5}
    given |= {"dataset": labelled(tmp_path / "few", train=few, validation=few, test=few), "best_checkpoints": 1}
    run = tune(system, start="wide", block_trigrams=False, log_every=30, **given)
    assert [row["prediction"] for row in tested(run, "predictions.jsonl")] == [row["summary"] for row in few]
    assert main(["report", str(run)]) == 0
    assert "Novel n-grams" in (page := (run / "report.html").read_text())
    assert ("from scratch, with the vocabulary of" in page) == (system == "transformer-abs")
    summaries = Summarizer(run, two_stage=True, target_tokens=10)(["", "Ba.", "Ba be bi bo. " * 200])
    assert len(summaries) == 3 and summaries[0] == "" and "##" not in "".join(summaries)


def test_the_second_stage_starts_from_the_extractors_encoder(tune, encoders):
    first = tune("bertsum-ext", "first", "distilbert", test_examples=0)
    second = weights(tune("bertsum-ext-abs", init=first, examples=0, test_examples=0))
    shared = {name: tensor for name, tensor in weights(first).items() if name in second}
    assert shared["bertsum.encoder.segments.weight"].any() and len(shared) > 20
    torch.testing.assert_close({name: second[name] for name in shared}, shared, rtol=0, atol=0)
    with pytest.raises(GapsumError, match="starts from a run of bertsum-ext"):
        tune("bertsum-ext-abs", "other")


def test_a_trained_start_of_the_same_kind_is_taken_whole(tune):
    first = tune("bertsum-ext", "first", sentence_layers=1, language="de", interval_segments=False, test_examples=0)
    second = tune("bertsum-ext", init=first, examples=0, seed=1, test_examples=0)
    assert_same_weights(second, first)
    for name in ("config.json", "decoding.json"):
        assert json.loads((second / "model" / name).read_text()) == json.loads((first / "model" / name).read_text())


def test_the_two_groups_equal_two_adams_with_the_papers_schedules(tune, tmp_path, data):
    rates, warmups = (2e-3, 0.1), (4, 2)
    settings = {"learning_rate": rates[0] / 2, "decoder_learning_rate": rates[1] / 2**0.5, "warmup_steps": 4}
    run = tune("bertsum-abs", steps=6, dropout=0, validation_examples=0, test_examples=0, **settings)
    folder = RunFolder(str(run))
    task = FinetuneJob(resolve(FinetuneSettings(**folder.settings))).make_task(folder)
    torch.manual_seed(derive_seed(0, "weights"))
    model = task.build_model(resuming=False).train()
    before, encoder = copy.deepcopy(model), set(model.encoder.parameters())
    adams = [torch.optim.Adam(group) for group in (list(encoder), list(set(model.parameters()) - encoder))]
    for step in range(1, 7):
        work = task.make_batch(task.splits.batch(step, range(4)), MicroBatchBudget(10**6))
        (loss := sum(map(model, work.micro_batches)) / work.divisors[0]).backward()
        assert loss.item() == pytest.approx(losses(run)[step - 1], abs=1e-4)
        for adam, rate, warmup in zip(adams, rates, warmups, strict=True):
            adam.param_groups[0]["lr"] = rate * min(step**-0.5, step * warmup**-1.5)
            adam.step()
            adam.zero_grad()
    for name, stored in (("embedding", "bertsum.embedding"), ("encoder.model.embeddings.word_embeddings.weight",) * 2):
        ours, theirs = weights(run)[stored.replace("encoder.model.", "bert.")], model.get_parameter(name)
        assert (ours - theirs).norm() < 0.01 * (theirs - before.get_parameter(name)).norm()


@pytest.mark.cluster
def test_ranks_and_zero_stages_give_the_lone_result(tune, data, encoders, tmp_path):
    layouts = [("bertsum-ext", "distilbert", 3), ("bertsum-ext", "bert", 2), ("bertsum-abs", "roberta", 3)]
    layouts += [("bertsum-abs", "bert", 1)]
    same = {"dropout": 0, "batch_size": 3, "validation_examples": 1, "test_examples": 3, "micro_batch_tokens": 64}
    commands = [
        ["finetune", data, "--system", system, "--init", encoders / start, "--out", tmp_path / f"{system}{stage}", *own]
        for system, start, stage in layouts
        for own in [flags(**QUICK | same | (WRITING if system.endswith("abs") else {}), zero_stage=stage)]
    ]
    run_on_ranks(2, commands)
    for system, start, stage in layouts:
        lone, ranks = tune(system, system + start, start, **same), tmp_path / f"{system}{stage}"
        for key in ("loss", "validation_loss"):
            assert losses(ranks, key) == pytest.approx(losses(lone, key), abs=1e-4)
        assert tested(ranks, "scores.json")["rouge1"] == pytest.approx(tested(lone, "scores.json")["rouge1"])


def test_labels_are_computed_once(tune, tmp_path, monkeypatch):
    calls, oracle = [], oracle_labels.oracle
    monkeypatch.setattr(oracle_labels, "oracle", lambda *given: calls.append(given) or oracle(*given))
    own = labelled(tmp_path / "own", train=rows(4, 11), validation=rows(2, 12), test=rows(2, 13))
    first, second = (tune("bertsum-ext", name, dataset=own) for name in ("first", "second"))
    assert len(calls) == 8 and losses(first) == losses(second)


def test_a_sweep_and_a_plan_take_a_system(data, encoders, tmp_path, capsys):
    given = [str(data), "--init", str(encoders / "bert"), "--system=bertsum-ext", *flags(**QUICK)]
    assert main(["sweep", *given, f"--out={tmp_path}/s", "--examples=0,4", "--seeds=0", "--test-examples=3"]) == 0
    assert len(list(tmp_path.glob("s/*/bert/*/eval/test/oracle.json"))) == 2
    assert main(["plan", "--", "finetune", *given, f"--out={tmp_path}/p"]) == 0


def write_article(folder, number, date, abstract):
    (path := folder / f"{number:07}.xml").write_text(
        '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE nitf SYSTEM "nitf-3-3.dtd">\n'
        f'<nitf><head><pubdata date.publication="{date}T000000"/></head><body><body.head>'
        f"{abstract and f'<abstract><p>{abstract}</p></abstract>'}</body.head><body.content>"
        '<block class="lead_paragraph"><p>Ba be.</p></block>'
        f'<block class="full_text"><p>Ba be.</p><p>Bi &amp; bo {number}.</p></block></body.content></body></nitf>'
    )
    return path


def test_nyt_is_split_by_date_and_scored_by_recall(tune, extractor, tmp_path):
    (folder := tmp_path / "2006").mkdir()
    for number in range(30):
        write_article(folder, number, 20060130 - number, "ba " * (47 if number == 1 else 48) + "be; bi; photos (M)")
    write_article(folder, 99, 20070101, "")
    name = f"nyt={folder}"
    dataset = load_dataset(name, FinetuneSettings(dataset=name, out="o"))
    assert [len(split) for split in dataset.splits.values()] == [25, 2, 2]
    assert [(it.id, it.document) for it in dataset.splits["test"]] == [
        (f"{n:07}", f"Ba be.\nBi & bo {n}.") for n in (2, 0)
    ]
    assert dataset.splits["test"][0].references == ("ba " * 48 + "be\nbi",)
    assert "under 50 words): 1" in " ".join(dataset.notes)
    run = tune("bertsum-ext", dataset=name)
    assert tested(run, "scores.json")["rouge1"] == evaluate(EvaluateSettings(file=run))["rouge1"] == pytest.approx(6)
    assert evaluate(EvaluateSettings(file=run, limited_recall=False))["rouge1"] == pytest.approx(100 * 2 * 3 / 55)
    assert main(["report", str(run), str(extractor), f"--out={tmp_path}/both.html"]) == 0
    overview = (tmp_path / "both.html").read_text().partition("Test scores")[0]
    assert overview.count("(limited recall)") == 3 and overview.count("Oracle") == 2 and "LEAD-3" in overview
    (damaged := write_article(folder, 5, 20060101, "x")).write_text("<nitf><head>")
    with pytest.raises(GapsumError, match=f"{damaged} is not whole XML"):
        load_dataset(name, FinetuneSettings(dataset=name, out="o"))
