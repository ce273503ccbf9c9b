"""A sweep's winner: with real training first, and then with cells whose scores and weights the test has made up."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
from sweeps import EASY_GRID, add_cell, add_validation, write_easy_data
from tiny import flags

from cluster.jobs.status import StatusSettings, status
from finetune import Summarizer
from finetune.evaluation.command import score_rows
from finetune.reports.sweeps.choice import kept_winner
from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.sweep_folder import SweepFolder
from finetune.sweeps.winners import notes_on_winners, settle_winners
from finetune.training.tasks.base import FinetuneTask
from finetune.training.winner import replacing
from finetune.training.winner.contest import end_cell
from gapsum.cli import main
from gapsum.io import folder as folders
from gapsum.io import storage
from gapsum.io.models.model_source import local_folder
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError, JobFailedError

QUICK = flags(batch_size=4, input_tokens=32, target_tokens=6, processes=1)


def weights_in(out):
    return sorted(str(path.relative_to(out)) for path in out.rglob("*.safetensors"))


def record(out):
    return json.loads((out / "mail/best/winner.json").read_text())


def test_a_grid_is_pruned_and_its_winner_can_be_used_and_made_again(pegasus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data, out = write_easy_data(tmp_path / "mail"), tmp_path / "it's a sweep"
    init = shutil.copytree(pegasus, tmp_path / "best")
    line = ["sweep", str(data), *flags(init=init, out=out, examples=4, seeds="0,1"), *QUICK, *EASY_GRID]
    line.append("--cap-validation")
    assert main([*line, "--dry-run"]) == 0
    assert "# 2 of the cells run only if" in capsys.readouterr().out

    held, introduce = [], FinetuneTask.introduce
    monkeypatch.setattr(FinetuneTask, "introduce", lambda task: held.append(weights_in(out)) or introduce(task))
    assert main(line) == 0
    best = ["mail/best/model.safetensors"]
    assert held == [[], best, best] and weights_in(out) == best
    states = ["finished", "finished", "pruned", "finished"]
    assert [stage.state for stage in status(StatusSettings(run=str(out)))] == states
    assert [result.status for result in SweepScores(SweepFolder(str(out))).cells] == states
    command = record(out)["command"]
    assert command in capsys.readouterr().err
    assert main(["export", str(out / "mail/best"), "--format=transformers", f"--out={tmp_path}/published"]) == 0
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "published").iterdir())
    assert command.replace(f"{tmp_path}/", "") in (tmp_path / "published/README.md").read_text()

    # The cap leaves four documents to each cell, and the winner is chosen on all six.
    scores = {path.parents[2]: json.loads(path.read_text()) for path in out.glob("*/best-2/*/eval/comparison/*.json")}
    assert [score["count"] for score in scores.values()] == [6] * 3
    winner = max(sorted(scores), key=lambda run: sum(scores[run][kind] for kind in ("rouge1", "rouge2", "rougeL")))
    assert out / record(out)["cell"] == winner and "rate-0.03" in winner.name
    assert json.loads((winner / "eval/validation/scores.json").read_text())["count"] == 4

    rows = [json.loads(row) for row in (winner / "eval/test/predictions.jsonl").read_text().splitlines()]
    summaries = Summarizer(out / "mail/best", cut=True)([row["document"] for row in rows])
    assert summaries == [row["prediction"] for row in rows]
    loser = next(run for run in scores if run != winner)
    for model, message in [(winner, "has won its sweep"), (loser, "--keep-weights model"), (out, "is a sweep")]:
        with pytest.raises(GapsumError, match=message) as error:
            Summarizer(model)
        assert "best" in str(error.value).removeprefix(f"The run {model}")
    assert main([*line, f"--init={out}/mail/best"]) == 2
    assert "Give a copy of it" in capsys.readouterr().err

    assert main(shlex.split(command)[1:]) == 0
    assert Path("runs/mail-best-2/model/model.safetensors").read_bytes() == (out / best[0]).read_bytes()
    capsys.readouterr()
    for more, cells in [([], 0), (["--no-prune"], 1)]:
        for on in ("local", "slurm"):
            assert main([*line, *more, "--dry-run", f"--on={on}"]) == 0
            assert capsys.readouterr().out.count("gapsum finetune") == cells
    assert main([*line, "--no-prune"]) == 0
    assert {result.status for result in SweepScores(SweepFolder(str(out))).cells} == {"finished"}


def test_a_later_command_with_other_validation_and_lora_competes_on_the_same_documents(pegasus, tmp_path):
    data, out = write_easy_data(tmp_path / "mail"), tmp_path / "sweep"
    line = ["sweep", str(data), *flags(init=pegasus, out=out, seeds=0, lora=2, learning_rate=0.1), *QUICK]
    line += EASY_GRID[:-1]
    assert main([*line, "--examples=0", "--validation-examples=3"]) == 0
    assert record(out)["cell"].endswith("examples-0")
    assert main([*line, "--examples=0,4", "--validation-examples=5"]) == 0
    assert record(out)["cell"].endswith("examples-4_seed-0") and "documents:3" in record(out)["basis"]
    assert weights_in(out) == ["mail/best/adapter/adapter_model.safetensors", "mail/best/model.safetensors"]
    text = "One two. Three four."
    assert Summarizer(out / "mail/best")(text) == Summarizer(out / "mail/best/adapter")(text)


def test_folds_compete_by_their_cross_validated_scores_and_keep_no_weights(pegasus, tmp_path, capsys):
    data, out = write_easy_data(tmp_path / "mail"), tmp_path / "sweep"
    line = ["sweep", str(data), *flags(init=pegasus, out=out, examples=4, seeds=0, lora=2), *QUICK, *EASY_GRID[:-1]]
    assert main([*line, "--folds=2", "--grid=learning-rate=1e-09,0.1"]) == 0
    assert weights_in(out) == ["mail/best/adapter/adapter_model.safetensors", "mail/best/model.safetensors"]
    scores = {path.parents[2]: json.loads(path.read_text()) for path in out.glob("*/*/*/eval/test/scores.json")}
    means = {run: sum(score[kind] for kind in ("rouge1", "rouge2", "rougeL")) / 3 for run, score in scores.items()}
    assert min(means.values()) < max(means.values()) == means[out / record(out)["cell"]]
    assert record(out)["score"] == pytest.approx(max(means.values()))
    printed = capsys.readouterr()
    assert "slightly optimistic" in printed.out and "slightly optimistic" in (out / "mail/best/README.md").read_text()
    assert "grid point" not in printed.err

    assert main([*shlex.split(record(out)["command"])[1:], f"--out={tmp_path}/again"]) == 0
    assert (tmp_path / "again/model/model.safetensors").read_bytes() == (out / weights_in(out)[1]).read_bytes()

    other = shutil.copytree(pegasus, tmp_path / "other")
    assert main([*line, f"--init={other}", "--dry-run"]) == 0
    assert "cannot compete and will keep no weights" in capsys.readouterr().err


def test_without_validation_no_weights_are_kept_and_the_sweep_says_so_first(pegasus, tmp_path, capsys):
    data, out = write_easy_data(tmp_path / "mail"), tmp_path / "sweep"
    given = flags(init=pegasus, out=out, examples="0,4", seeds=0, lora=2, steps=1, validation_examples=0)
    assert main(["sweep", str(data), *given, *QUICK]) == 0
    assert weights_in(out) == [] and not (out / "mail/best").exists()
    before, _, after = capsys.readouterr().err.partition("[1/2]")
    assert "To keep the best, give --validation-examples above 0" in before and "did not compete" not in after


def test_a_failed_cell_continues_from_its_checkpoints(pegasus, tmp_path, monkeypatch):
    data, out = write_easy_data(tmp_path / "mail"), tmp_path / "sweep"
    line = ["sweep", str(data), *flags(init=pegasus, out=out, examples=4, seeds=0, steps=2), *QUICK]
    with monkeypatch.context() as patch:
        patch.setattr(FinetuneTask, "test", lambda *_: 1 / 0)
        assert main(line) == 1
    with monkeypatch.context() as patch:
        patch.setattr("gapsum.training.loop.Loop.train_step", lambda *_: pytest.fail("The step was taken before."))
        assert main(line) == 0
    assert weights_in(out) == ["mail/best/model.safetensors"]
    assert main([*line, f"--out={tmp_path}/whole"]) == 0
    best = "mail/best/model.safetensors"
    assert (out / best).read_bytes() == (tmp_path / "whole" / best).read_bytes()


# Cells without training


def finished_cell(out, score, seed, *, keep="best", documents=2, **more):
    """A cell that has just exported its model, all of whose files hold its seed. Its test score is the opposite."""
    run = add_cell(out, 100 - score, seed=seed, **more)
    add_validation(run, [score] * documents, keep_weights=keep, dataset="https://me:hush@host/mail.csv", seed=seed)
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"exported": keep != "none"}))
    if keep != "none":
        (run / "model").mkdir()
        for name in ("config.json", "model.safetensors", "tokenizer.json", f"only-{seed}.json"):
            (run / "model" / name).write_text(str(seed))
    return run


def seed_of(model):
    """The seed of a whole model, as gapsum reads it."""
    folder = Path(local_folder(str(model), weights=True))
    files = {path.name: path.read_text() for path in folder.iterdir() if path.name not in ("winner.json", "README.md")}
    (seed,) = set(files.values())
    assert files.keys() == {"config.json", "model.safetensors", "tokenizer.json", f"only-{seed}.json"}
    return int(seed)


def notes(out):
    return " ".join(notes_on_winners(SweepScores(SweepFolder(str(out)))))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_the_order_of_finishing_does_not_matter_even_in_a_tie(tmp_path, order):
    for seed in order:
        end_cell(str(finished_cell(tmp_path, [10, 30, 30][seed], seed)))
        assert weights_in(tmp_path) == ["mail/best/model.safetensors"]
    assert seed_of(tmp_path / "mail/best") == 1 and notes(tmp_path) == ""
    assert kept_winner(SweepFolder(str(tmp_path)), "mail")[1].seed == 1
    assert "hush" not in record(tmp_path)["command"] + (tmp_path / "mail/best/README.md").read_text()


def test_cells_may_end_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_TURN_POLL_SECONDS", 0.001)
    runs = [finished_cell(tmp_path, seed * 5 % 8, seed) for seed in range(8)]
    threads = [threading.Thread(target=end_cell, args=(str(run),)) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seed_of(tmp_path / "mail/best") == 3 and weights_in(tmp_path) == ["mail/best/model.safetensors"]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(count):
    """No change to a disk or a store succeeds after so many, so nothing can tidy up either."""
    changes = itertools.count()

    def until_killed(change):
        def changing(*arguments, **keywords):
            if next(changes) >= count:
                raise Killed
            return change(*arguments, **keywords)

        return changing

    store = type(fsspec.filesystem("memory"))
    targets = [(os, name) for name in ("rename", "replace", "link", "remove", "unlink", "rmdir")]
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in [*targets, (replacing, "_exchange"), (store, "put_file"), (store, "rm_file")]:
            patch.setattr(owner, name, until_killed(getattr(owner, name)))
        yield changes


@pytest.mark.parametrize("place", ["disk", "disk without exchange", "store"])
def test_a_kill_at_any_step_leaves_a_whole_winner_and_the_sweep_tidies_up(tmp_path, monkeypatch, place):
    monkeypatch.setattr(folders, "_CLAIM_SECONDS", 0)
    if place == "disk without exchange":
        monkeypatch.setattr(replacing, "_exchange", lambda *_: False)
    start = tmp_path / "start"
    end_cell(str(finished_cell(start, 10, 0)))
    cell = finished_cell(start, 20, 1).relative_to(start)
    files = {path.relative_to(start): path.read_bytes() for path in start.rglob("*") if path.is_file()}

    seen = []
    for count in itertools.count():
        out = f"{'memory:/' if place == 'store' else ''}{tmp_path}/{count}"
        store, inner = storage.filesystem(out)
        for name, data in files.items():
            store.makedirs(f"{inner}/{name.parent}", exist_ok=True)
            store.pipe_file(f"{inner}/{name}", data)
        has_ended = False
        with killed_after(count):
            end_cell(f"{out}/{cell}")
            has_ended = True
        seen.append(seed_of(f"{out}/mail/best") if storage.exists(f"{out}/mail/best") else None)

        storage.remove(f"{out}/mail/.best.lock/.owner.json")  # Its owner, this process, would count as alive.
        settle_winners(SweepFolder(out), "best")
        assert seed_of(f"{out}/mail/best") == 1
        left = [path.removeprefix(inner) for path in store.find(inner) if "model.safetensors" in path]
        assert left == ["/mail/best/model.safetensors"]
        if has_ended:
            break
    expected = [0, None, 1] if place == "disk without exchange" else [0, 1]
    assert [seed for seed, _ in itertools.groupby(seen)] == expected and seen.count(None) <= 1


def test_a_reader_keeps_the_winner_that_it_began_with_or_is_told(tmp_path, monkeypatch):
    end_cell(str(finished_cell(tmp_path, 10, 0)))
    model = resolve_model(tmp_path / "mail/best").fixed()
    end_cell(str(finished_cell(tmp_path, 20, 1)))
    assert seed_of(model.folder_with_weights) == 0

    run, copy_file = finished_cell(tmp_path, 30, 2), storage.copy_file

    def copy_and_replace(*paths):
        monkeypatch.undo()
        copy_file(*paths)
        end_cell(str(run))

    monkeypatch.setattr(storage, "copy_file", copy_and_replace)
    with pytest.raises(JobFailedError, match="while it was being read"):
        resolve_model(tmp_path / "mail/best").fixed()


def test_what_cannot_be_compared_keeps_no_weights_and_the_user_hears_of_it(tmp_path):
    for seed, score, documents in [(0, 10, 2), (1, 50, 3), (2, 50, 2)]:
        run = finished_cell(tmp_path, score, seed, documents=documents)
        if seed == 2:
            shutil.rmtree(run / "eval/validation")
        end_cell(str(run))
    add_cell(tmp_path, 40, seed=3)  # It has only a loss.
    finished_cell(tmp_path, 20, 4, keep="none")
    finished_cell(tmp_path, 50, 5, keep="model", documents=3)
    settle_winners(SweepFolder(str(tmp_path)), "best")
    assert [seed_of(tmp_path / path.rpartition("/")[0]) for path in weights_in(tmp_path)] == [0, 5]
    said = notes(tmp_path)
    assert "3 finished cell(s), such as mail/m/examples-10_seed-1" in said and "They kept no weights" in said
    assert "1 finished cell(s), such as mail/m/examples-10_seed-5" in said and "Each keeps its own" in said
    assert "seed-4 is the best cell on validation, at 20.00, but its weights are gone" in said


def test_the_language_keeps_scores_apart_and_the_script_of_a_prediction_does_not(tmp_path):
    for seed, (prediction, language) in enumerate([("One.", "en"), ("Привет, мир.", "en"), ("One.", "de")]):
        path = finished_cell(tmp_path, 10 + seed, seed) / "eval/validation/scores.json"
        signature = score_rows([{"prediction": prediction, "reference": "One."}], language=language)["signature"]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"signature": signature}))
        end_cell(str(path.parents[2]))
    assert [seed_of(tmp_path / path.rpartition("/")[0]) for path in weights_in(tmp_path)] == [1]


def test_cells_that_were_asked_to_keep_their_models_compete_and_keep_them(tmp_path):
    runs = [finished_cell(tmp_path, score, seed, keep="model") for seed, score in enumerate([10, 30, 20])]
    settle_winners(SweepFolder(str(tmp_path)), "none")
    assert not (tmp_path / "mail/best").exists()
    settle_winners(SweepFolder(str(tmp_path)), "best")
    assert seed_of(tmp_path / "mail/best") == 1 and [seed_of(run) for run in runs] == [0, 1, 2]

    shutil.rmtree(runs[1])
    settle_winners(SweepFolder(str(tmp_path)), "best")
    assert seed_of(tmp_path / "mail/best") == 1 and "from an earlier run of" in notes(tmp_path)
    finished_cell(tmp_path, 5, 1, keep="model")
    settle_winners(SweepFolder(str(tmp_path)), "best")
    assert seed_of(tmp_path / "mail/best") == 2 and notes(tmp_path) == ""


def test_a_winner_from_another_grid_point_than_the_tables_is_pointed_out(tmp_path):
    for beams, seed, score in [(1, 0, 30), (1, 1, 2), (4, 0, 20), (4, 1, 20)]:
        end_cell(str(finished_cell(tmp_path, score, seed, grid={"beams": beams})))
    assert SweepScores(SweepFolder(str(tmp_path))).rows[0].cell.grid == {"beams": 4}
    assert "beams-1_seed-0, is the best single cell" in notes(tmp_path)


def test_a_cell_that_may_go_on_keeps_its_checkpoints_and_one_that_diverged_does_not(tmp_path):
    for seed, diverged in enumerate([False, True]):
        run = add_validation(add_cell(tmp_path, None, seed=seed), [0], keep_weights="best")
        config = json.loads((run / "config.json").read_text())
        (run / "config.json").write_text(json.dumps(config | {"diverged": diverged}))
        (run / "checkpoints").mkdir()
        end_cell(str(run))
        assert (run / "checkpoints").exists() != diverged


def test_a_folder_named_best_that_is_no_winner_is_left_alone(tmp_path):
    run = finished_cell(tmp_path / "labelled", 10, 0, model="best")
    end_cell(str(run))
    assert run.exists() and seed_of(tmp_path / "labelled/mail/best+") == 0

    run = finished_cell(tmp_path / "own", 10, 0)
    storage.write_bytes(f"{tmp_path}/own/mail/best/notes.txt", b"")
    with pytest.raises(GapsumError, match="holds other files"):
        end_cell(str(run))
    assert seed_of(run) == 0
