"""The values that a run gets where the user gives none, and that a given one is never replaced."""

import json
import shutil

import pytest
from labelled import rows
from tiny import losses
from transformers import AutoTokenizer

from finetune import CalibrateSettings, FinetuneSettings, Summarizer, SweepSettings, finetune
from finetune.reports.sweeps.sweep_folder import SweepFolder
from finetune.sweeps.cells import plan_cells
from finetune.training import presets
from finetune.training.plan import resolve
from gapsum import GapsumError
from gapsum.commands.settings import FROM_PRESET
from gapsum.io import formats
from gapsum.training.run import record_optimizer

CONFIGS = {
    "t5-small": {"model_type": "t5", "d_model": 512},
    "bart-base": {"model_type": "bart", "d_model": 768},
    "modern-large": {"model_type": "t5gemma", "encoder": {"hidden_size": 1024}},
    "modern-tiny": {"model_type": "t5gemma", "encoder": {"hidden_size": 128}},
}


def read(run, name="config.json"):
    return json.loads((run / name).read_text())


def resolved(settings, **options):
    return resolve(settings, **options).settings


def estimated(settings):
    return resolved(settings, train_examples=100, is_estimate=True)


def start_like(name, folder):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder


@pytest.mark.parametrize(
    ("start", "given", "rate"),
    [
        ("t5-small", {}, 5e-4),
        ("t5-small", {"preset": "tiny"}, 3e-3),
        ("bart-base", {"preset": "tiny"}, 1e-3),
        ("bart-base", {"preset": "tiny", "optimizer": "adamw"}, 3e-5),
        ("bart-base", {"preset": "tiny", "learning_rate": 0.02}, 0.02),
        ("bart-base", {"lora": 4}, 1e-3),
        ("bart-base", {"lora": 4, "optimizer": "adafactor"}, 0.03),
        ("modern-large", {"preset": "modern-tiny", "optimizer": "muon"}, 1e-4),
        ("modern-tiny", {"preset": "modern-tiny", "optimizer": "muon"}, 1e-3),
    ],
)
def test_the_default_rate_suits_the_start(data, tmp_path, start, given, rate):
    settings = FinetuneSettings(dataset=data, init=start_like(start, tmp_path), out=tmp_path / "run", **given)
    assert resolved(settings).learning_rate == rate


def test_calibration_has_the_measured_settings(data, tmp_path):
    def settings(start):
        return resolved(CalibrateSettings(dataset=data, init=start_like(start, tmp_path), out=tmp_path / "run"))

    measured = {"optimizer": "adafactor", "learning_rate": 0.002, "schedule": "linear", "dropout": 0}
    measured |= {"candidates": 16, "rank_alpha": 0, "rank_weight": 4}
    assert {name: getattr(settings("t5-small"), name) for name in measured} == measured
    assert settings("bart-base").learning_rate < 0.001


def test_a_given_rate_does_not_change_the_optimizer(data, tmp_path):
    record_optimizer(str(start_like("t5-small", tmp_path)), "adamw")

    def chosen(**given):
        settings = resolved(FinetuneSettings(dataset=data, init=tmp_path, out=tmp_path / "run", **given))
        return settings.optimizer, settings.learning_rate

    assert chosen() == ("adamw", 1e-4)
    assert chosen(learning_rate=5e-4) == ("adamw", 5e-4)
    assert chosen(learning_rate=0.01, optimizer="adafactor") == ("adafactor", 0.01)
    with pytest.raises(GapsumError, match="Name the --optimizer"):
        chosen(learning_rate=0.01)


@pytest.mark.parametrize(("given", "preset"), [({}, "few-shot"), ({"preset": "base"}, "base")])
def test_folds_keep_a_given_preset(tmp_path, given, preset):
    given = given | {"init": "org/model", "folds": 5, "out": tmp_path}
    assert estimated(FinetuneSettings(dataset="rows.csv", **given)).preset == preset
    cells = plan_cells(SweepSettings(datasets="rows.csv", **given), SweepFolder(str(tmp_path)), {})
    assert {estimated(cell.settings).preset for cell in cells} == {preset}


def test_a_sweep_refuses_a_seed_beside_its_seeds(tmp_path):
    with pytest.raises(GapsumError, match="Give one of them"):
        SweepSettings(datasets="rows.csv", init="org/model", out=tmp_path, seed=4, seeds=(5, 6))


def test_a_run_continues_with_its_stored_values_after_the_defaults_change(tune, monkeypatch):
    run = tune(steps=1, learning_rate=FROM_PRESET, validation_examples=0, test_examples=0)
    monkeypatch.setitem(presets.PRESETS["usual"].learning_rates, "adafactor", 1e-5)
    tune(steps=2, learning_rate=FROM_PRESET, validation_examples=0, test_examples=0)
    assert (read(run)["finished_steps"], read(run)["settings"]["learning_rate"]) == (2, 5e-4)
    with pytest.raises(GapsumError, match="learning_rate"):
        tune(steps=3, learning_rate=1e-5, validation_examples=0, test_examples=0)


def test_the_rest_of_the_plan_is_stored_and_outlasts_its_defaults(tune, monkeypatch):
    run = tune(steps=1, test_examples=0)
    monkeypatch.setattr(presets, "VALIDATION_EXAMPLES", 2)
    plan = resolve(FinetuneSettings(**read(run)["settings"] | {"steps": 1000}))
    assert (plan.warmup_steps, plan.validate_every, plan.validation_examples) == (0, 20, 1000)


@pytest.mark.parametrize(
    ("optimizer", "given", "rate"), [("adamw", None, 0.001), ("adafactor", None, 0.02), ("adamw", 0.5, 0.5)]
)
def test_a_run_of_an_earlier_release_gets_the_plan_that_it_worked_with(optimizer, given, rate):
    settings = {"system": "bertsum-abs", "optimizer": optimizer, "decoder_learning_rate": given}
    settings |= {"decoder_warmup_steps": None, "validation_examples": None}
    derived = {"warmup_steps": 30, "validate_every": 20}
    formats.RUN.check("config.json", formats.RUN.header | {"starts": 1, "settings": settings, "derived": derived})
    names = ("decoder_learning_rate", "decoder_warmup_steps", "validation_examples")
    assert [derived[name] for name in names] == [rate, 15, 1000]


def test_few_shot_trains_on_short_inputs_and_saves_the_whole_window(starts, tmp_path):
    labelled = [row | {"document": row["document"][:60]} for row in rows(20, 5)]
    given = {"init": starts / "t5", "out": tmp_path, "preset": "few-shot", "steps": 1, "target_tokens": 4}
    finetune(FinetuneSettings(dataset=labelled, **given))
    assert read(tmp_path)["derived"]["start"]["decoding"]["input_tokens"] < 64
    assert read(tmp_path, "model/decoding.json")["input_tokens"] == 512
    assert AutoTokenizer.from_pretrained(tmp_path / "model").model_max_length == 512
    assert "max_length=512" in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize("cut", [False, True])
def test_the_test_reads_long_documents_as_summarize_does(tune, cut):
    run = tune(steps=0, input_tokens=24, **{"cut": True} if cut else {})
    tested = [json.loads(line) for line in (run / "eval/test/predictions.jsonl").read_text().splitlines()]
    documents, predictions = [row["document"] for row in tested], [row["prediction"] for row in tested]
    summarizer = Summarizer(run)
    assert summarizer(documents, cut=cut) == predictions != summarizer(documents, cut=not cut)


def test_only_a_known_data_set_is_cut_by_default():
    assert estimated(FinetuneSettings(dataset="xsum", out="run")).cut
    assert not estimated(FinetuneSettings(dataset="xsum.csv", out="run")).cut


@pytest.mark.parametrize(("start", "zeros"), [("t5", {"dropout_rate": 0.0}), ("bart", {"dropout": 0.0})])
def test_dropout_applies_to_a_model_whose_config_has_none(tune, starts, tmp_path, start, zeros):
    folder = shutil.copytree(starts / start, tmp_path / "start")
    (folder / "config.json").write_text(json.dumps(read(folder) | zeros))
    quick = {"init": folder, "steps": 1, "validation_examples": 0, "test_examples": 0}
    without, with_dropout = (losses(tune(f"run-{rate}", dropout=rate, **quick)) for rate in (0, 0.5))
    assert without != pytest.approx(with_dropout, abs=1e-4)


@pytest.mark.parametrize(
    "given",
    [
        {"folds": 2, "select_by": "rouge"},
        {"folds": 2, "best_checkpoints": 2},
        {"system": "bertsum-ext", "label_smoothing": 0.2},
        {"system": "bertsum-ext", "windows": True, "cut": True},
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(data, tmp_path, given):
    with pytest.raises(GapsumError, match="does not apply to"):
        finetune(FinetuneSettings(dataset=data, init=tmp_path / "start", out=tmp_path / "run", **given))
