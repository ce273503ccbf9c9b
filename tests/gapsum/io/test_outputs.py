"""No command deletes or overwrites what gapsum did not write."""

import os
import threading

import pytest
from prose import documents, write_corpus, write_jsonl
from sweeps import ROW, add_cell

from gapsum.cli import main
from gapsum.commands.settings import setting_specs
from gapsum.commands.table import COMMANDS, load

WITH_OUTPUT = [name for name in COMMANDS if any(spec.name == "out" for spec in setting_specs(load(name).settings))]
# What users may keep, under names that the commands write or clear away.
OWN = ["results.partial", "chapter.partial/1.txt", "report.html", "labelled/train.jsonl", "model/a.txt", "results.csv"]


@pytest.fixture
def pairs(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", ({"document": it, "summary": it[:20]} for it in documents(30)))


@pytest.fixture
def inputs(tmp_path, pairs, small_tokenizer, small_shards, pegasus):
    corpus, run = write_corpus(tmp_path / "corpus.jsonl", 400), add_cell(tmp_path / "sweep", 1.0)
    rows = write_jsonl(tmp_path / "rows.jsonl", [ROW])
    (tmp_path / "r.toml").write_text(f'[[stage]]\nname = "a"\ncommand = "report {run} --out {{out}}/report.html"')
    return {
        "corpus": [corpus],
        "tokenizer adapt": [pegasus, corpus],
        "tokenizer train": [corpus, "--vocab-size=1000"],
        "shard": [corpus, "--tokenizer", small_tokenizer],
        "examples": [pairs],
        "docstrings": [],
        "pretrain": [small_shards],
        "finetune": [pairs],
        "calibrate": [pairs, "--init", pegasus],
        "sweep": [pairs, "--init=scratch", "--examples=2"],
        "report": [run],
        "human export": [f"a={rows}", f"b={rows}"],
        "summarize": [pegasus, pairs],
        "export": [pegasus],
        "doctor": [],
        "run": [tmp_path / "r.toml"],
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", WITH_OUTPUT)
@pytest.mark.parametrize("out", ["mine", "mine/report.html"])
def test_users_files_are_left_alone(name, out, inputs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gapsum.docstrings._LIBRARIES", "fsspec")
    for path in (tmp_path / "mine" / own for own in OWN):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Mine.")
    before = contents(tmp_path / "mine")
    assert main([*name.split(), *map(str, inputs[name]), f"--out={tmp_path / out}"]) == 2
    assert "mine" in capsys.readouterr().err
    assert before.items() <= contents(tmp_path / "mine").items()


def test_a_recipe_works_among_users_files(tmp_path, pairs):
    (tmp_path / "r.toml").write_text(f'[[stage]]\nname = "a"\ncommand = "examples {pairs} --out {{out}}/test.jsonl"')
    (tmp_path / "chapter.partial").mkdir()
    for name in OWN[:2]:
        (tmp_path / name).write_text("Mine.")
    before = contents(tmp_path)
    assert main(["run", f"{tmp_path}/r.toml", f"--out={tmp_path}"]) == 0
    assert before.items() < contents(tmp_path).items()


def test_an_output_is_replaced_until_the_user_edits_it_and_never_as_an_input(tmp_path, pairs, capsys):
    def examples(source, *more):
        return main(["examples", str(source), f"--out={out}", *more])

    out = tmp_path / "out.jsonl"
    assert examples(pairs) == examples(pairs, "--splits=train") == 0
    assert len(out.read_text().splitlines()) == 24
    assert examples(out) == 2
    assert "is an input" in capsys.readouterr().err
    out.write_text(edited := out.read_text().replace("a", "o"))
    assert examples(pairs) == 2
    assert out.read_text() == edited


def test_a_link_and_a_pipe_are_written_through(tmp_path, pairs):
    link, pipe, read = tmp_path / "link", tmp_path / "pipe", []
    link.symlink_to(tmp_path / "target")
    os.mkfifo(pipe)
    (reader := threading.Thread(target=lambda: read.append(pipe.read_bytes()), daemon=True)).start()
    assert [main(["examples", str(pairs), f"--out={out}"]) for out in (link, pipe)] == [0, 0]
    reader.join()
    assert link.is_symlink()
    assert pipe.is_fifo()
    assert read == [(tmp_path / "target").read_bytes()] != [b""]


@pytest.mark.parametrize("depth", [400, 3000])
def test_deeply_nested_toml_is_refused(tmp_path, capsys, depth):
    stage = '[[stage]]\nname = "a"\ncommand = "select {a}"'
    (tmp_path / "r.toml").write_text(f"[variables]\na = {'[' * depth}1{']' * depth}\n{stage}")
    assert main(["run", f"{tmp_path}/r.toml", f"--out={tmp_path}/o"]) == 2
    assert "nested too deeply" in capsys.readouterr().err
