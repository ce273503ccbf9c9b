import os
import signal
import sys
import types
import weakref
from dataclasses import dataclass

import pytest

from cluster.jobs.stage import Stage, check_stages
from cluster.local import executor
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.commands.table import COMMANDS
from gapsum.runtime.errors import AlreadyReportedError, GapsumError, StoppedError
from gapsum.runtime.signals import handling_stop_signals


@dataclass(frozen=True, kw_only=True)
class ActSettings(Settings):
    name: str = setting("", positional=True)


def refuse_bad(settings):
    if settings.name == "bad":
        raise GapsumError("It is bad.")


@pytest.fixture
def acts(monkeypatch):
    """`gapsum act NAME` calls the function of that name in this table."""
    table = {}
    command = Command(ActSettings, lambda settings: table[settings.name](), refuse_bad)
    monkeypatch.setitem(sys.modules, "acting", types.SimpleNamespace(COMMAND=command))
    monkeypatch.setitem(COMMANDS, "act", ("acting:COMMAND", ""))
    return table


@pytest.fixture
def run_stages(tmp_path):
    return lambda stages, *ended: executor.run_stages(str(tmp_path), stages, stages, *ended)


def stage(name, *after):
    return Stage(name, ("act", name), after)


def raising(error):
    def act():
        raise error

    return act


@pytest.mark.parametrize("error", [GapsumError("why"), RuntimeError("why"), MemoryError("why"), SystemExit("why")])
def test_a_failure_holds_back_only_what_waits_for_it(acts, run_stages, error):
    done, ended = [], []
    acts.update(a=raising(error), b=lambda: done.append("b"), d=lambda: done.append("d"))
    stages = [stage("a"), stage("b", "a"), stage("c", "b"), stage("d")]
    failures = run_stages(stages, lambda stage, cause: ended.append((stage.name, cause is None)))
    assert done == ["d"]
    assert "why" in failures["a"]
    assert "waits for b" in failures["c"]
    assert ended == [("a", False), ("b", False), ("c", False), ("d", True)]


def finish_despite_a_signal():
    with handling_stop_signals(lambda _: None):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "act",
    [
        raising(StoppedError("saved")),
        raising(AlreadyReportedError("ranks saved", 75)),
        lambda: signal.raise_signal(signal.SIGTERM),
        lambda: signal.raise_signal(signal.SIGINT),
        finish_despite_a_signal,
    ],
)
def test_a_stop_ends_the_whole_list(acts, run_stages, act):
    done, before = [], signal.getsignal(signal.SIGTERM)
    acts.update(a=act, b=lambda: done.append("b"))
    with pytest.raises(GapsumError) as stop:
        run_stages([stage("a"), stage("b")])
    assert (stop.value.exit_code, done, signal.getsignal(signal.SIGTERM)) == (75, [], before)


def test_a_failed_stage_leaves_neither_memory_nor_variables_behind(acts, run_stages):
    held, seen = [], []

    def first():
        model = type("Model", (), {})()
        model.cycle = model
        held.append(weakref.ref(model))
        os.environ["WORLD_SIZE"] = "1"
        raise GapsumError("out of memory")

    acts.update(a=first, b=lambda: seen.extend([held[0](), os.environ.get("WORLD_SIZE")]))
    run_stages([stage("a"), stage("b")])
    assert seen == [None, None]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([stage("a"), stage("bad")], "bad: It is bad"),
        ([stage("a"), stage("a")], "Two stages"),
        ([stage("a", "b"), stage("b")], "not an earlier stage"),
        ([stage("a"), Stage("b", ("act", "b", "--what"), ("a",))], "b: Unrecognized arguments: --what"),
    ],
)
def test_stages_are_checked_without_running(acts, stages, message):
    with pytest.raises(GapsumError, match=message):
        check_stages(stages)
