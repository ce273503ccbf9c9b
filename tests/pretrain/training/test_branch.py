import collections
import itertools
import json
import re
import shlex
import shutil

import pytest
import torch
from prose import write_corpus
from shards import make_shards
from tiny import TINY, assert_same_weights, flags, losses, metrics, weights

from cluster.jobs.stage import Stage
from cluster.planning.command import PlanSettings, plan
from gapsum.cli import main
from gapsum.commands.command import parse_settings, settings_to_arguments
from gapsum.io import storage
from gapsum.training.reporting.progress import run_progress
from pretrain import PretrainSettings, ShardFolder, pretrain
from pretrain.shards.stream import ExampleStream
from pretrain.training.plan import resolve

# Every flag with a plain default differs from it here, so that a branch which does not inherit one is noticed.
ORIGIN = TINY | {"preset": "modern-tiny", "seed": 3, "input_tokens": 48, "target_tokens": 24, "dropout": 0.1}
ORIGIN |= {"steps": 12, "warmup_steps": 2, "cool_down_steps": 3, "learning_rate": 0.004, "weights": "3,1"}
ORIGIN |= {"save_every": 2, "keep_checkpoints": 9, "validation_examples": 4, "micro_batch_tokens": 4096}


def train(out, *shards, **settings):
    return main(["pretrain", *map(str, shards), "--out", str(out), *flags(**settings)])


def at(run, step):
    return run / "checkpoints" / f"step-{step}"


def config(run):
    return json.loads((run / "config.json").read_text())


def rates(run):
    return dict(metrics(run, "learning_rate"))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, small_tokenizer):
    """Three folders of a few dozen examples, so that short runs pass through several epochs."""
    folder = tmp_path_factory.mktemp("corpora")
    for seed, (name, documents) in enumerate({"news": 9, "mail": 6, "books": 7}.items()):
        make_shards(write_corpus(folder / f"{name}.jsonl", documents, seed=seed), small_tokenizer, folder / name)
    return folder / "news", folder / "mail", folder / "books"


@pytest.fixture(scope="module")
def origin(tmp_path_factory, corpora):
    run = tmp_path_factory.mktemp("origin") / "run"
    assert train(run, *corpora[:2], **ORIGIN) == 0
    return run


def test_a_branch_without_flags_is_the_origins_continuation_and_outlives_it(origin, tmp_path):
    copy, branch = shutil.copytree(origin, tmp_path / "copy"), tmp_path / "branch"
    pretrain(PretrainSettings(branch_from=at(copy, 4), out=branch))
    for key in ("loss", "learning_rate", "epoch", "tokens", "validation_loss"):
        assert metrics(branch, key) == metrics(origin, key)
    assert_same_weights(branch, origin)
    differences = {
        name for name, value in config(origin)["settings"].items() if config(branch)["settings"][name] != value
    }
    assert differences == {"out", "branch_from", "micro_batch_tokens"}

    shutil.rmtree(copy)
    shutil.rmtree(branch / "model")
    for step in (8, 10, 12):
        shutil.rmtree(at(branch, step))
    pretrain(PretrainSettings(branch_from=at(copy, 4), out=branch))
    assert metrics(branch) == metrics(origin)
    assert train(branch) == 0


@pytest.fixture
def batches(monkeypatch):
    """Records the examples that each step reads, as (fingerprint, number), by the step's latest run."""
    by_step = {}
    real = ExampleStream.rank_batch

    def rank_batch(stream, step, rank, ranks):
        read = []
        members = ShardFolder._members

        def recording(folder, split, start, count):
            if split == "train":
                read.extend((folder.fingerprint, number) for number in range(start, start + count))
            return members(folder, split, start, count)

        for folder in stream._folders:
            folder._members = recording.__get__(folder)
        by_step[step] = read
        return real(stream, step, rank, ranks)

    monkeypatch.setattr(ExampleStream, "rank_batch", rank_batch)
    return by_step


def test_every_corpus_goes_on_from_its_place_through_four_phases(corpora, batches, tmp_path):
    news, mail, books = corpora
    moved_news = shutil.copytree(news, tmp_path / "moved")
    quick = TINY | {"input_tokens": 16, "target_tokens": 8, "validation_examples": 0, "save_every": 1}
    phases = [
        ([news, mail], quick | {"steps": 4}, 3),
        ([books, moved_news], {"batch_size": 7, "weights": "1,2.5", "steps": 7}, 6),  # mail is dropped,
        ([mail, books, news], {"batch_size": 11, "weights": "3,2,1", "steps": 11}, 10),  # and comes back.
        ([news, mail], {"batch_size": 23, "steps": 14}, 14),
    ]
    trained_on, start, branch_from = [], 0, {}
    for number, (shards, settings, end) in enumerate(phases):
        run = tmp_path / f"phase-{number}"
        assert train(run, *shards, **settings, **branch_from) == 0
        assert {len(batches[step]) for step in range(start + 1, end + 1)} == {settings["batch_size"]}
        trained_on += [example for step in range(start + 1, end + 1) for example in batches[step]]
        start, branch_from = end, {"branch_from": at(run, end)}

    given = {}
    for folder in map(ShardFolder, corpora):
        numbers, size = [number for name, number in trained_on if name == folder.fingerprint], folder.count("train")
        assert len(numbers) > size
        for first in range(0, len(numbers), size):
            epoch = numbers[first : first + size]
            assert len(set(epoch)) == len(epoch)
        given[folder.path] = len(numbers), size
    examples, sizes = zip(given[str(news)], given[str(mail)], strict=True)
    assert losses(run, "epoch")[-1] == pytest.approx(sum(examples) / sum(sizes), abs=1e-6)
    assert config(run)["settings"]["weights"] == [1, 3]

    card = (run / "model" / "README.md").read_text()
    assert re.findall(r"(?m)^\| (\d+ to \d+) \|", card) == ["1 to 3", "4 to 6", "7 to 10", "11 to 14"]
    assert "| `mail` 50%, `books` 33.3%, `news` 16.7% | ind-orig, 30% of the sentences, 50% of the gaps kept " in card
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert "<td>7 to 10</td><td>mail 50%, books 33.3%, news 16.7%</td>" in (tmp_path / "report.html").read_text()


def test_a_longer_schedule_equals_the_run_that_was_planned_so(origin, corpora, tmp_path):
    assert train(tmp_path / "branch", branch_from=at(origin, 8), steps=14) == 0
    assert train(tmp_path / "planned", *corpora[:2], **ORIGIN | {"steps": 14}) == 0
    assert metrics(tmp_path / "branch") == metrics(tmp_path / "planned")


@pytest.mark.parametrize(
    ("step", "settings", "shares_of_peak"),
    [
        (4, {"schedule": "linear", "steps": 8}, [1, 3 / 4, 2 / 4, 1 / 4]),
        (4, {"schedule": "constant", "learning_rate": 0.012, "warmup_steps": 4, "steps": 9}, [1.5, 2, 2.5, 3, 3]),
        (4, {"warmup_steps": 4, "schedule": "constant", "steps": 9}, [1 / 4, 2 / 4, 3 / 4, 1, 1]),
        (12, {"steps": 18}, [1 / 2, 1, 1, 1, 1 - (1 / 3) ** 0.5, 1 - (2 / 3) ** 0.5]),  # The origin has reached 0.
    ],
)
def test_a_new_schedule_starts_from_the_origins_rate(origin, tmp_path, step, settings, shares_of_peak):
    assert train(tmp_path, branch_from=at(origin, step), **settings) == 0
    assert losses(tmp_path, "learning_rate")[step:] == pytest.approx([0.004 * share for share in shares_of_peak])


def test_a_cool_down_on_other_data_and_a_branch_of_it(origin, corpora, tmp_path):
    cooled, again = tmp_path / "cooled", tmp_path / "again"
    assert train(cooled, corpora[2], cool_down_from=at(origin, 4), cool_down_steps=4, strategy="lead") == 0
    assert losses(cooled, "learning_rate")[4:] == pytest.approx([0.004 * (1 - (n / 4) ** 0.5) for n in range(4)])
    assert train(again, branch_from=at(cooled, 6)) == 0
    assert metrics(again) == metrics(cooled) and rates(again) == rates(cooled)


def test_a_new_objective_is_neither_a_spike_nor_a_blow_up(origin, tmp_path):
    from gapsum.io.models.checkpoint import Checkpoint, write_manifest

    # An origin whose loss was far lower than any that the branch can have.
    copy = shutil.copytree(origin, tmp_path / "copy")
    manifest = Checkpoint.at(str(copy / "checkpoints"), 4).manifest
    manifest["state"]["guard"] = {"history": [[0.1, 0.1], [0.2, 0.2]] * 64, "skipped": 1}
    manifest["state"]["watch"] |= {"lowest": 0.1, "mean": 0.1, "high_steps": 19}
    write_manifest(str(at(copy, 4)), manifest)
    assert train(tmp_path / "other", branch_from=at(copy, 4), steps=6, kept_share=0, word_mask_ratio=0.2) == 0
    assert losses(tmp_path / "other", "skipped_steps")[-1] == 1
    assert train(tmp_path / "same", branch_from=at(copy, 4), steps=6) == 0
    assert losses(tmp_path / "same", "skipped_steps")[-1] > 1


def test_a_branch_inherits_the_probe_unless_it_is_switched_off(origin, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"body": "One thing happened. Then another did.", "gist": "Things happened."}) + "\n")
    probed = tmp_path / "probed"
    assert train(probed, branch_from=at(origin, 8), probe=rows, document_field="body", summary_field="gist") == 0
    assert train(tmp_path / "again", branch_from=at(probed, 10), probe_examples=4) == 0
    assert metrics(tmp_path / "again", "probe_bits_per_byte") == metrics(probed, "probe_bits_per_byte") != []

    resolved = resolve(PretrainSettings(branch_from=at(probed, 10), out=tmp_path / "off", probe_examples=0)).settings
    in_a_rank = resolve(parse_settings(PretrainSettings, settings_to_arguments(resolved), "gapsum pretrain")).settings
    assert in_a_rank == resolved and resolved.probe is None


def test_pegasus_gets_more_positions(corpora, tmp_path):
    short, long, fresh = tmp_path / "short", tmp_path / "long", tmp_path / "fresh"
    assert train(short, corpora[0], **TINY, input_tokens=16, target_tokens=8, steps=1) == 0
    assert train(long, branch_from=at(short, 1), input_tokens=512, steps=2) == 0  # The default counts as given.
    assert train(fresh, corpora[0], **TINY, steps=0) == 0
    assert config(long)["derived"]["architecture"] == config(fresh)["derived"]["architecture"]
    for name in ("model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight"):
        assert torch.equal(weights(long)[name], weights(fresh)[name])
    assert losses(long, "tokens")[1] > 5 * (16 + 8)


@pytest.mark.parametrize(
    ("shards", "settings", "message"),
    [
        ([], {"hidden": 40, "optimizer": "adamw"}, "--optimizer: muon there, adamw now\n  --hidden: 20 there, 40 now"),
        ([], {"seed": 0}, "--seed: 3 there, 0 now"),
        ([], {"preset": "tiny"}, "--preset: modern-tiny there, tiny now"),
        ([], {"lora": 2}, "--lora: not set there, 2 now"),
        ([], {"strategy": "none"}, "cannot change --strategy from ind-orig to none"),
        ([], {"steps": 4}, "Give --steps above 4"),
        ([], {"warmup_steps": 8}, "--warmup-steps does not fit"),
        ([], {"cool_down_steps": 9}, "--cool-down-steps does not fit"),
        ([], {"phrase_words": 2}, "--phrase-words does not apply"),
        ([], {"cool_down_from": "a/checkpoints/step-1"}, "Give only one"),
        ([0, 2], {}, "has none for"),
    ],
)
def test_what_a_branch_cannot_do_is_refused(origin, corpora, tmp_path, capsys, shards, settings, message):
    assert train(tmp_path / "branch", *(corpora[i] for i in shards), branch_from=at(origin, 4), **settings) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "branch").exists()


def test_a_branch_keeps_its_tokenizer(origin, corpora, tmp_path, capsys):
    corpus = write_corpus(tmp_path / "text.jsonl", 600, seed=5)
    assert main(["tokenizer", "train", str(corpus), f"--out={tmp_path / 'words'}", "--vocab-size=1000"]) == 0
    make_shards(corpora[0].with_suffix(".jsonl"), tmp_path / "words", tmp_path / "shards")
    assert train(tmp_path / "branch", tmp_path / "shards", branch_from=at(origin, 4)) == 2
    assert f"Shard again with `--tokenizer {corpora[0]}/tokenizer`" in capsys.readouterr().err


def test_resuming_with_other_data_names_the_folders_and_a_command_that_works(origin, corpora, tmp_path, capsys):
    run, (news, mail, books) = shutil.copytree(origin, tmp_path / "run"), corpora
    assert train(run, news, books, **ORIGIN | {"batch_size": 6}) == 2
    error = capsys.readouterr().err
    assert f"batch_size: 5 there, 6 now\n  {mail} is left out\n  {books} is new\n" in error
    assert not re.search("[0-9a-f]{16}", error)
    assert main(shlex.split(error.splitlines()[-1])[1:]) == 0
    settings = config(tmp_path / "run-from-12")["settings"]
    assert (settings["shards"], settings["weights"], settings["batch_size"]) == ([str(news), str(books)], [3, 1], 6)

    assert train(run, mail) == 2  # The sizes that are left out do not stand in the way of a branch.
    assert f"pretrain {mail} " in capsys.readouterr().err.splitlines()[-1]
    assert train(run, news, books, **ORIGIN | {"seed": 1}) == 2
    assert "--branch-from" not in capsys.readouterr().err


def test_a_copy_that_was_cut_short_leaves_nothing_behind(origin, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gapsum.training.rank.record_start", killed)
        assert train(tmp_path, branch_from=at(origin, 10), batch_size=9) == 130
        patch.setattr(storage, "copy_file", killed)
        assert train(tmp_path, branch_from=at(origin, 6)) == 130
    assert train(tmp_path, branch_from=at(origin, 8)) == 0
    assert metrics(tmp_path) == metrics(origin)


def test_the_origin_may_remove_the_checkpoint_while_it_is_copied(origin, tmp_path, monkeypatch):
    copy, copy_file = shutil.copytree(origin, tmp_path / "copy"), storage.copy_file

    def copy_after_rotation(source, target):
        shutil.rmtree(at(copy, 10), ignore_errors=True)
        copy_file(source, target)

    monkeypatch.setattr(storage, "copy_file", copy_after_rotation)
    assert train(tmp_path / "branch", branch_from=at(copy, 10)) == 0
    assert metrics(tmp_path / "branch") == metrics(origin)


def test_a_queued_branch_keeps_its_checkpoint(origin, tmp_path):
    copy, branch = shutil.copytree(origin, tmp_path / "copy"), tmp_path / "branch"
    stage = Stage.of(["pretrain", f"--branch-from={at(copy, 10)}", f"--out={branch}"])
    stage.command.submitted(stage.settings)
    shutil.rmtree(copy)
    assert main(stage.arguments) == 0
    assert metrics(branch) == metrics(origin)
    assert stage.is_finished() and not (branch / ".jobs" / "origin").exists()

    lines = (branch / "metrics.jsonl").read_text().splitlines()
    (branch / "metrics.jsonl").write_text("\n".join(itertools.takewhile(lambda line: '"step": 11' not in line, lines)))
    assert run_progress(str(branch)).training.seconds_per_step is None  # The origin's speed says nothing.


def test_a_recipe_checks_and_prices_a_cool_down_of_a_run_that_does_not_exist_yet(corpora, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"""
[[stage]]
name = "first"
command = "pretrain {corpora[0]} --preset modern-tiny --width 64 --batch-size 3 --steps 40 --out {{out}}/a"
[[stage]]
name = "cooled"
after = ["first"]
command = "pretrain {corpora[0]} --cool-down-from {{out}}/a/checkpoints/step-30 --cool-down-steps 5 --out {{out}}/b"
""")
    command = ("run", str(recipe), f"--out={tmp_path / 'out'}")
    assert main([*command, "--dry-run"]) == 0
    stable, cooled = plan(PlanSettings(command=command))["stages"]
    assert (cooled["steps"], cooled["parameters"]) == (5, stable["parameters"])
    assert cooled["device_hours"] == pytest.approx(stable["device_hours"] / 8)


def test_a_branch_of_an_existing_run_is_priced_by_its_own_steps(origin):
    (row,) = plan(PlanSettings(command=("pretrain", f"--branch-from={at(origin, 8)}", "--out=unused")))["stages"]
    assert (row["steps"], row["examples_by_step"]) == (4, 5)


def test_a_cool_down_in_the_form_of_the_last_release_continues(origin, tmp_path):
    run, command = tmp_path / "run", {"cool_down_from": at(origin, 4), "cool_down_steps": 4}
    assert train(run, **command) == 0
    expected = metrics(run), rates(run)
    stored = config(run)
    stored["derived"]["branch"] = {"step": 4, "steps": 12, "cool_down_steps": 3}
    del stored["derived"]["shard_examples"], stored["identity"]["branch_from"], stored["settings"]["branch_from"]
    (run / "config.json").write_text(json.dumps(stored | {"format_version": 1, "finished_steps": None}))
    shutil.rmtree(at(run, 8))
    assert train(run, **command) == 0
    assert (metrics(run), rates(run)) == expected


@pytest.mark.cluster
def test_a_branch_on_two_ranks_equals_that_on_one(origin, corpora, tmp_path):
    settings = {"branch_from": at(origin, 4), "steps": 8, "dropout": 0, "batch_size": 7, "input_tokens": 512}
    assert train(tmp_path / "one", *corpora[1::-1], **settings) == 0
    assert train(tmp_path / "two", *corpora[1::-1], **settings, processes=2) == 0
    assert collections.Counter(losses(tmp_path / "two", "world_size")) == {1: 4, 2: 4}
    assert losses(tmp_path / "two", "tokens") == losses(tmp_path / "one", "tokens")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    assert rates(tmp_path / "two") == rates(tmp_path / "one")
