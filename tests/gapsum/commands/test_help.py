import contextlib
import io
import re

import pytest

from finetune import CalibrateSettings, FinetuneSettings
from finetune.training.plan import resolve
from gapsum.cli import main
from gapsum.commands.help import by_topic
from gapsum.commands.settings import FROM_PRESET, setting_specs
from gapsum.commands.table import COMMAND_GROUPS, COMMANDS, load, parse
from pretrain import PretrainSettings
from pretrain.training.plan import resolve as resolve_pretraining

OPTIMIZERS = ("adafactor", "adamw", "muon")


def shown(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(arguments) == 0
    return text.getvalue()


def flags_by_heading(command):
    sections = re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", shown(command, "--help"), re.MULTILINE)
    return {heading: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for heading, text in sections}


def default_of(settings, name):
    (text,) = (text for entries in by_topic(settings).values() for spec, text in entries if spec.name == name)
    return text.partition("(default: ")[2].removesuffix(")")


def test_commands_are_listed_by_stage_and_a_group_by_itself():
    assert re.findall(r"^(\w.*):$", shown("--help"), re.MULTILINE) == list(COMMAND_GROUPS)
    for group, names in {
        "tokenizer": ["tokenizer train", "tokenizer adapt", "tokenizer compare"],
        "human": ["human export", "human score"],
    }.items():
        assert re.findall(r"^  (\w+(?: \w+)?)  ", shown(group, "--help"), re.MULTILINE) == names


def test_the_help_begins_with_where_to_start_and_those_command_lines_parse():
    opening = shown("--help").partition(next(iter(COMMAND_GROUPS)))[0]
    lines = [line.split() for line in re.findall(r"^ +gapsum (.*)", opening, re.MULTILINE)]
    assert [words[0] for words in lines] == ["run", "finetune", "tokenizer", "shard", "pretrain"]
    for words in lines:
        parse(words)


@pytest.mark.parametrize("command", ["finetune", "sweep"])
def test_flags_stand_under_their_topics_and_bertsums_apart(command):
    flags = flags_by_heading(command)
    assert set(flags["BERTSUM"]) == {
        *("--sentence-layers", "--interval-segments", "--decoder-learning-rate", "--decoder-warmup-steps"),
        *("--sentences", "--windows"),
    }
    assert {"--init", "--out", "--steps"} <= set(flags["Main options"])
    assert "--learning-rate" in flags["Optimizer"]
    assert "--beams" in flags["Decoding"]
    assert "--zero-stage" in flags["Memory and speed"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_setting_is_shown_once_and_a_presets_default_has_a_value(command):
    settings, text = load(command).settings, shown(*command.split(), "--help")
    assert "preset's" not in text
    assert "FROM_PRESET" not in text
    for spec in setting_specs(settings):
        assert len(re.findall(rf"^  {re.escape(spec.label)}[ ,\n]", text, re.MULTILINE)) == 1
        assert spec.default is not FROM_PRESET or default_of(settings, spec.name)


def printed_preset(command, case):
    """Return the batch, the steps and the learning rates by optimizer in a row of the help's table of presets."""
    table = shown(command, "--help").partition("\nPresets:\n")[2]
    row = re.search(rf"^  {re.escape(case)}  (.*)", table, re.MULTILINE)[1]
    batch_size, steps, *rates = row.split()[-5:]
    return int(batch_size), int(steps), dict(zip(OPTIMIZERS, map(float, rates), strict=True))


def assert_printed(command, case, plan):
    batch_size, steps, rates = printed_preset(command, case)
    assert (plan.settings.batch_size, plan.settings.steps) == (batch_size, steps)
    assert plan.settings.learning_rate == pytest.approx(rates[plan.settings.optimizer], rel=1e-3)


@pytest.mark.parametrize("preset", ["tiny", "small", "base", "large", "mixed"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_pretrainings_table_has_the_values_that_a_run_gets(preset, optimizer):
    settings = PretrainSettings(shards=("s",), out="o", preset=preset, optimizer=optimizer)
    assert_printed("pretrain", preset, resolve_pretraining(settings, is_estimate=True))


def test_pretrainings_other_values_are_printed_too():
    text = shown("pretrain", "--help")
    assert re.search(r"^  mixed +ratio=0.15,0.45, kept-share=0.1, score-noise=0.04$", text, re.MULTILINE)
    assert re.search(r"^  large +16 +1024 +4096 +16$", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("usual", {}),
        ("tiny, modern-tiny", {"preset": "tiny"}),
        ("few-shot", {"preset": "few-shot"}),
        ("extractive BERTSUM", {"system": "bertsum-ext"}),
        ("abstractive BERTSUM", {"system": "bertsum-abs"}),
        ("tiny transformer-*", {"system": "transformer-ext", "preset": "tiny"}),
    ],
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_finetunings_table_has_the_values_that_a_run_gets(case, flags, optimizer):
    settings = FinetuneSettings(dataset="pairs.csv", out="o", init="model", optimizer=optimizer, **flags)
    assert_printed("finetune", case, resolve(settings, train_examples=100, is_estimate=True))


def test_calibrations_table_has_the_values_that_a_run_gets():
    settings = CalibrateSettings(dataset="pairs.csv", out="o", init="model")
    assert_printed("calibrate", "usual", resolve(settings, is_estimate=True))


def test_a_flag_gives_its_usual_default_and_points_to_the_table():
    assert default_of(FinetuneSettings, "learning_rate") == "usually 0.0005; see Presets below"
    assert default_of(FinetuneSettings, "dropout") == "0.1"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["--lr", "0.1"], "--learning-rate"),
        (["--lr=0.1"], "--learning-rate"),
        (["--learning_rate", "0.1"], "--learning-rate"),
        (["--batch", "8"], "--batch-size"),
        (["--stpes", "8"], "--steps"),
        (["--no-compil"], "--no-compile"),
        (["--confg", "c.toml"], "--config"),
    ],
)
def test_an_unknown_flag_gets_the_one_that_was_meant(capsys, typed, meant):
    assert main(["finetune", "pairs.csv", "--out", "o", *typed]) == 2
    assert f"no flag {typed[0].partition('=')[0]}. Did you mean {meant}?" in capsys.readouterr().err


@pytest.mark.parametrize("extra", ["--colour", "more.csv"])
def test_an_unknown_argument_that_resembles_nothing_is_refused_without_a_guess(capsys, extra):
    assert main(["finetune", "pairs.csv", "--out", "o", extra]) == 2
    assert f"Unrecognized arguments: {extra}. See `gapsum finetune --help`." in capsys.readouterr().err


def test_results_reach_a_standard_output_that_takes_only_text(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "Der Bär schläft. Es regnet.", "summary": "Bär"}\n', "utf-8")
    for command in (["select"], ["baseline", "lead"], ["examples", "--splits=train"]):
        assert "Der Bär schläft." in shown(*command, str(rows))
    (lead := tmp_path / "lead.jsonl").write_text(shown("baseline", "lead", str(rows)), "utf-8")
    assert "ROUGE-1" in shown("evaluate", str(lead))
    assert "quickstart" in shown("recipes")
