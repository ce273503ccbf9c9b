import json
import math
import shlex

import pytest
from commands import gapsum
from prose import write_corpus

from cluster import PlanSettings, plan
from cluster.planning.text import plan_text
from cluster.recipes.recipe import recipe_stages
from gapsum.cli import main
from gapsum.commands.table import parse
from gapsum.model.family import architecture_of_size
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import worth_of_epochs
from gapsum.training.ladder.folder import Ladder
from gapsum.training.ladder.laws import Rung
from pretrain.shards.folder import ShardFolder
from pretrain.training.budget.published import published_loss


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recommend(hours, *words, **settings):
    command = ("pretrain", *map(str, words), "--out=my run")
    return plan(PlanSettings(command=command, hours=hours, **settings))["recommendation"]


def for_c4(hours, *flags, **settings):
    return recommend(hours, "c4", *flags, **{"vocab_size": 32_000, "gpus": 8} | settings)


def settings_of(line):
    return parse(shlex.split(line)[1:])[1]


def plan_lines(lines, **settings):
    """Plan printed commands as a user's recipe, without --hours."""
    stages = "".join(f"[[stage]]\nname = 's{n}'\ncommand = {json.dumps(it)}\n" for n, it in enumerate(lines))
    with open("recipe.toml", "w") as file:
        file.write(stages)
    return plan(PlanSettings(command=("run", "recipe.toml", "--out=unused"), **settings))


def test_the_laws_give_their_authors_figures():
    # The two losses are the examples in the README of huggingface/datablations.
    for parameters, tokens, loss in [(6.34e9, 242e9, 2.2256440889984477), (8.67e9, 178e9, 2.2269634075087867)]:
        assert published_loss(parameters, tokens * worth_of_epochs(tokens / 25e9), 25e9) == pytest.approx(loss)
    assert [round(worth_of_epochs(it), 2) for it in (0, 0.5, 4, 16, 40)] == [1, 1, 0.93, 0.66, 0.38]


def test_the_printed_commands_fill_any_budget_with_the_best_of_its_sizes():
    sizes = []
    for hours, nodes, gpus in [(0.05, 1, 1), (1, 1, 1), (50, 1, 8), (2000, 8, 8), (30_000, 32, 8)]:
        row = for_c4(hours, nodes=nodes, gpus=gpus)
        result = plan_lines(row["commands"], nodes=nodes, gpus=gpus)
        assert 0.98 <= result["device_hours"] / (hours - row["reserve_hours"]) <= 1
        assert result["device_hours"] == pytest.approx(row["device_hours"])
        assert 0.05 <= row["reserve_hours"] / hours <= 0.2001
        assert (row["limit"], row["law"], row["parameters"]) == (
            "budget",
            "published",
            result["stages"][-1]["parameters"],
        )
        assert row["sizes"][0]["width"] < row["width"] < row["sizes"][-1]["width"]
        assert row["predicted_loss"] == min(it["predicted_loss"] for it in row["sizes"] if not it["problem"])
        sizes.append((row["width"], settings_of(row["command"]).preset))
    widths, presets = zip(*sizes, strict=True)
    assert list(widths) == sorted(set(widths))
    assert (presets[0], presets[-1]) == ("modern-small", "modern-large")


def test_the_printed_command_runs_and_planning_needs_no_torch(small_shards):
    words = ["--hours=0.0005", "--device=cpu", "--", "pretrain", small_shards, "--out=it's a run", "--input-tokens=32"]
    result = gapsum("plan", "--json", *words, "--batch-size=2", "--steps=3", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert " torch\n" not in result.stderr
    row = json.loads(result.stdout)["recommendation"]
    assert main(shlex.split(row["command"])[1:]) == 0
    with open("it's a run/config.json") as file:
        assert json.load(file)["derived"]["architecture"]["hidden"] == row["width"]
    with pytest.raises(GapsumError, match="has begun"):
        plan(PlanSettings(command=("pretrain", str(small_shards), "--out=it's a run"), hours=1))


def test_a_plan_needs_no_out_and_creates_nothing(small_shards, tmp_path):
    row = plan(PlanSettings(command=("pretrain", str(small_shards)), hours=1))["recommendation"]
    assert settings_of(row["command"]).out == "runs/pretrain"
    assert not (tmp_path / "runs").exists()


def test_a_small_corpus_is_the_limit_and_the_rest_of_the_budget_is_not_spent(small_shards, capsys):
    result = plan(PlanSettings(command=("pretrain", str(small_shards), "--out=o"), hours=2000))
    row = result["recommendation"]
    epochs = row["steps"] * row["batch_size"] / ShardFolder(small_shards).count("train")
    assert (row["limit"], row["epochs"]) == ("corpus", pytest.approx(epochs))
    assert 15 < epochs <= 16
    assert row["device_hours"] < 1
    assert row["parameters"] < 1e6
    assert "The corpus, and not the budget, is the limit" in plan_text(result)
    assert plan_text(result).endswith(row["command"])
    assert "epochs" not in capsys.readouterr().err


def test_the_most_repeated_folder_limits_a_weighted_run(tmp_path):
    text = write_corpus(tmp_path / "own.jsonl", 300)
    row = recommend(100, "c4", text, "--weights=9,1", "--input-tokens=128", vocab_size=8000)
    large, small = plan_lines(row["commands"])["stages"][-1]["corpora"]
    assert small["epochs"] == pytest.approx(0.1 * row["steps"] * row["batch_size"] / small["examples"])
    assert large["epochs"] < 1 < 15 < small["epochs"] <= 16
    assert row["limit"] == "corpus"
    assert settings_of(row["commands"][1]).window == 128


@pytest.mark.parametrize(
    "given",
    [
        {"steps": 3000},
        {"batch_size": 300, "learning_rate": 0.0123},
        {"batch_size": 4096, "steps": 19_000},
        {"width": 640, "optimizer": "adamw"},
        {"preset": "base", "compile": True},
        {"hidden": 512},
        {"heads": 12, "decoder_layers": 2},
        {"strategy": "none"},
    ],
)
def test_given_flags_are_kept_and_the_rest_fills_the_budget(given, tmp_path):
    (tmp_path / "given.toml").write_text("".join(f"{name} = {json.dumps(it)}\n" for name, it in given.items()))
    row = for_c4(50, "--config=given.toml")
    printed = settings_of(row["command"])
    assert {name: getattr(printed, name) for name in given} == given
    assert 40 < plan_lines(row["commands"], gpus=8)["device_hours"] <= 47.5


def test_a_given_preset_keeps_its_size_and_a_better_one_is_named():
    row = for_c4(2000, "--preset=tiny")
    assert (row["width"], settings_of(row["command"]).width) == (128, None)
    best = min((it for it in row["sizes"] if not it["problem"]), key=lambda it: it["predicted_loss"])
    assert any(f"--width {best['width']}" in note for note in row["notes"])


def test_a_trained_model_keeps_its_size_and_a_rate_that_it_can_bear(small_shards, pegasus):
    row = recommend(1, small_shards, f"--init={pegasus}")
    assert (row["learning_rate"], row["predicted_loss"], row["sizes"], row["ladder_command"]) == (5e-3, None, [], None)
    assert settings_of(row["command"]).width is None


def test_only_a_size_that_fits_in_memory_is_recommended():
    row = for_c4(2000, gpus=1, device_memory="16G")
    training = plan_lines(row["commands"], device_memory="16G")["stages"][-1]
    assert training["memory"][training["zero_stage"]]["fits"]
    assert any("does not fit in memory" in note for note in row["notes"])


def test_more_ranks_pay_for_a_model_that_barely_fits_on_one():
    command = ("pretrain", "missing", "--out=o", "--preset=modern-large", "--width=2048")
    assert plan(PlanSettings(command=command, gpus=8))["stages"][0]["pays_up_to"] >= 64


@pytest.mark.parametrize(
    ("hours", "flags", "settings", "message"),
    [
        (1e-7, [], {}, "budget is too small"),
        (1, ["--preset=large", "--steps=100000"], {}, "budget is too small"),
        (1000, ["--width=4096"], {"gpus": 1}, "does not fit in the memory"),
        (1, [], {"vocab_size": None}, "give --vocab-size"),
        (1, ["--init=model"], {}, "Leave out --vocab-size"),
        (1, ["--cool-down-from=r/checkpoints/step-5"], {}, "plans a new run"),
        (1, ["--steps=many"], {}, "--steps must be a whole number"),
        (1, [], {"ladder": "missing"}, "gapsum run ladder"),
        (None, [], {}, "Give --hours too"),
    ],
)
def test_what_cannot_be_planned_is_refused(hours, flags, settings, message):
    with pytest.raises(GapsumError, match=message):
        for_c4(hours, *flags, **settings)


def test_a_budget_is_only_for_pretraining():
    with pytest.raises(GapsumError, match="--hours plans pretraining"):
        plan(PlanSettings(command=("run", "modern-large", "--out=o"), hours=1))


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_endless_epochs_are_caught_before_the_shards_exist(small_shards, capsys, is_cleaned):
    text = small_shards.parent / "corpus.jsonl"
    lines = [f"corpus {text} --out clean"] if is_cleaned else []
    source = "clean" if is_cleaned else text
    lines += [
        f"tokenizer train {source} --out vocabulary --vocab-size 1000",
        f"shard {source} --tokenizer vocabulary --out shards --window {ShardFolder(small_shards).window}",
        "pretrain shards --out run --preset modern-large",
    ]
    result = plan_lines(lines)
    (corpus,) = result["stages"][-1]["corpora"]
    true_epochs = 500_000 * 8192 / ShardFolder(small_shards).count("train")
    assert 1 / 3 < corpus["epochs"] / true_epochs < 3
    assert f"Warning: The run makes about {corpus['epochs']:,.0f} epochs" in capsys.readouterr().err
    assert "(too many epochs)" in plan_text(result)


def test_a_weighted_corpus_has_its_epochs_counted_beside_one_of_unknown_size(small_shards):
    result = plan_lines([f"pretrain later {small_shards} --weights 3,1 --steps 1000 --batch-size 64 --out run"])
    (corpus,) = result["stages"][-1]["corpora"]
    assert corpus["epochs"] == pytest.approx(16_000 / ShardFolder(small_shards).count("train"))


def test_the_suggested_ladder_costs_a_few_percent_and_has_the_runs_objective():
    row = for_c4(2000, "--ratio=0.2,0.4")
    recipe = settings_of(row["ladder_command"])
    stages = recipe_stages(recipe.recipe, recipe.out, recipe.set)
    runs = [it for it in stages if it.arguments[0] == "pretrain" and it.settings.width]
    assert len(runs) == 9
    assert all(it.settings.ratio == (0.2, 0.4) and it.settings.width < row["width"] for it in runs)
    lines = [*row["commands"][:-1], *(shlex.join(it.arguments) for it in stages)]
    assert plan_lines(lines)["device_hours"] == pytest.approx(row["ladder_device_hours"], rel=0.01)
    assert 0.02 < row["ladder_device_hours"] / 2000 < 0.04


def test_the_suggested_ladder_starts_as_the_run_does_and_asks_for_gpus_only_on_them():
    for device, hours, gpus in (("h100", 20, 1), ("cpu", 5000, 0)):
        row = for_c4(hours, "--width=512", "--preset=modern-small", "--probe=x.csv", "--summary-field=y", device=device)
        recipe = settings_of(row["ladder_command"])
        first = recipe_stages(recipe.recipe, recipe.out, recipe.set)[0]
        assert first.settings.width < 256 and first.settings.copy_init is False and first.resources.gpus == gpus


# With a ladder


def chinchilla(parameters, tokens):
    return 2 + 400 / parameters**0.34 + 2000 / tokens**0.35


@pytest.fixture
def ladder_with(monkeypatch):
    """Return a function that makes --ladder read results which follow given laws exactly."""

    def install(loss, best_rate=lambda parameters: 0.002, fingerprint="0" * 16):
        rungs = []
        for width in (256, 384, 512):
            shape = architecture_of_size("modern-small", 32_103, width=width)
            size = shape.non_embedding_parameters
            for steps in (4000, 8000, 16_000):
                tokens = steps * 256 * 340
                losses = {best_rate(size) * it: loss(size, tokens) + math.log(it) ** 2 for it in (1 / 3, 1, 3)}
                rungs.append(Rung(width, size, steps, tokens, losses))
        settings = {"preset": "modern-small", "optimizer": "muon", "batch_size": 256, "strategy": "ind-orig"}
        settings |= {"ratio": [0.25], "kept_share": 0.2, "score_noise": 0.0, "phrase_words": 4, "word_mask_ratio": 0.0}
        settings |= {"input_tokens": 512, "target_tokens": 256, "dropout": 0.0, "weight_decay": 0.1}
        ladder = Ladder("ladder", rungs, settings, shape, fingerprint, [], [])
        monkeypatch.setattr("pretrain.training.budget.recommend.read_ladder", lambda folder: ladder)
        return ladder

    return install


def test_a_ladder_takes_the_place_of_the_published_laws(ladder_with):
    ladder = ladder_with(chinchilla, best_rate=lambda parameters: 0.5 / parameters ** (1 / 3))
    row = for_c4(50, ladder="ladder")
    size, tokens = row["non_embedding_parameters"], row["tokens"]
    assert (row["law"], row["ladder_command"], settings_of(row["command"]).ratio) == ("ladder", None, (0.25,))
    assert row["predicted_loss"] == pytest.approx(chinchilla(size, tokens), rel=1e-4)
    assert row["predicted_loss"] == min(it["predicted_loss"] for it in row["sizes"])
    assert row["learning_rate"] == pytest.approx(0.5 / size ** (1 / 3) * (row["batch_size"] / 256) ** 0.5, rel=0.05)
    assert row["extrapolation"] == {"parameters": size / ladder.max_parameters, "tokens": tokens / ladder.max_tokens}
    assert not any("doubtful" in note for note in row["notes"])


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (lambda parameters, tokens: 2 + 1e-9 * parameters + 2000 / tokens**0.35, "published law chooses"),
        (lambda parameters, tokens: 2 + 1e4 / parameters + 10 / tokens**0.05, "fit is doubtful"),
    ],
)
def test_a_degenerate_ladder_gives_a_sane_run_and_is_named(ladder_with, loss, said):
    ladder_with(loss, best_rate=lambda parameters: 0.002 * (4e7 / parameters) ** 2)
    row, published = for_c4(2000, ladder="ladder"), for_c4(2000)
    assert 1 / 8 <= row["non_embedding_parameters"] / published["non_embedding_parameters"] <= 8
    assert 1e-4 < row["learning_rate"] < 1e-2
    assert any(said in note for note in row["notes"])
    assert any("learning rate is kept within" in note for note in row["notes"])


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--preset=base"], {}, "measured modern models"),
        (["--optimizer=adamw"], {}, "--optimizer is muon there and adamw here"),
        (["--kept-share=0"], {}, "--kept-share is 0.2 there"),
        (["--preset=modern-large"], {}, "--ratio is 0.25 there and 0.45 here"),
        ([], {"vocab_size": 8000}, "vocabulary of 32,000"),
    ],
)
def test_a_ladder_of_another_kind_of_run_is_refused(ladder_with, flags, settings, message):
    ladder_with(chinchilla)
    with pytest.raises(GapsumError, match=message):
        for_c4(50, *flags, ladder="ladder", **settings)


def test_a_ladder_must_have_the_vocabulary_of_the_shards(ladder_with, small_shards):
    ladder_with(chinchilla)
    with pytest.raises(GapsumError, match="another vocabulary"):
        recommend(1, small_shards, ladder="ladder")
    ladder_with(chinchilla, fingerprint=ShardFolder(small_shards).tokenizer_fingerprint)
    assert recommend(1, small_shards, ladder="ladder")["law"] == "ladder"
