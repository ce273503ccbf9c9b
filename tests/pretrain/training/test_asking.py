"""The default number of gap marks, which is 1 only in the case in which a mark is known to gain."""

import json

import pytest
from prose import write_jsonl

from gapsum.commands.settings import identity_values, setting_values
from gapsum.training.run import RunFolder
from pretrain import PretrainSettings
from pretrain.training.plan import resolve

COPIED = "The old bridge over the river was closed to all traffic on Monday."
DOCUMENT = f"{COPIED} Engineers had found cracks in two of its pillars. Repairs will take a year."
NEW = "A town has lost its main crossing until next spring because it is unsafe."


@pytest.fixture
def marks(tmp_path):
    def resolved(summary=NEW, hidden=512, **given):
        (init := tmp_path / "init").mkdir(exist_ok=True)
        (init / "config.json").write_text(json.dumps({"model_type": "t5", "d_model": hidden}))
        labels = write_jsonl(tmp_path / "labels.jsonl", [{"document": DOCUMENT, "summary": summary}])
        values = {"shards": ("none",), "out": tmp_path / "run", "init": init, "gaps_like": labels} | given
        return resolve(PretrainSettings(**values)).settings.gap_marks

    return resolved


def test_a_model_that_is_adapted_to_single_new_sentences_gets_a_mark(marks):
    assert marks() == marks(init=None, preset="base") == 1
    assert (marks(gap_marks=0), marks(gap_marks=3), marks(init=None, gap_marks=2)) == (0, 3, 2)


@pytest.mark.parametrize(
    "change",
    [
        {"summary": COPIED},
        {"summary": f"{NEW} Drivers face a long detour."},
        {"summary": "Crossing shut for months"},
        {"hidden": 256},
        {"init": None},
        {"gaps_like": None},
        {"kept_share": 1.0},
    ],
    ids=str,
)
def test_any_other_model_gets_none(marks, change):
    assert marks(**change) == 0


def test_a_run_that_began_without_the_setting_keeps_no_mark(marks, tmp_path):
    stored = vars(resolve(PretrainSettings(shards=("none",), out="none"), is_estimate=True).settings)
    identity = {name: value for name, value in stored.items() if name != "gap_marks"}
    run = RunFolder(str(tmp_path / "run"))
    run.save(command="pretrain", identity=identity, settings={}, starts=1, derived={"warmup_steps": 0})
    assert marks() == 0


def test_a_branch_takes_its_marks_and_its_kind_of_gap_from_its_own_gaps_like(tmp_path):
    def resolved(name, summary=None, origin=None, **given):
        """Resolve a run's settings, and store them as those of a run that has begun."""
        values = {"shards": ("none",), "out": tmp_path / name, "preset": "base"} | given
        if summary:
            values["gaps_like"] = write_jsonl(tmp_path / "labels.jsonl", [{"document": DOCUMENT, "summary": summary}])
        if origin:
            values["branch_from"] = tmp_path / origin / "checkpoints/step-1"
        settings = resolve(PretrainSettings(**values)).settings
        stored = {"identity": identity_values(settings), "settings": setting_values(settings)}
        run = RunFolder(str(tmp_path / name))
        run.save(command="pretrain", **stored, starts=1, derived={"warmup_steps": 0})
        return settings.strategy == "key-phrase", settings.gap_marks

    assert resolved("plain") == (False, 0)
    assert resolved("news", NEW, "plain") == resolved("unchanged", origin="news") == (False, 1)
    assert resolved("mail", "Crossing shut for months", "news") == (True, 0)
    assert resolved("news-again", NEW, "mail") == (False, 1)
    assert resolved("given", NEW, "plain", gap_marks=2) == (False, 2)
    assert resolved("given", NEW, "plain") == (False, 2)  # A branch that has begun keeps what it has stored.
