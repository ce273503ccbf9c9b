"""What a submission takes from the hub, so that its nodes need not."""

import json
import os
import shutil

import huggingface_hub
import pytest
from prose import write_jsonl

from gapsum.cli import main
from gapsum.io.models import model_source
from gapsum.labelled import source

ROWS = [{"document": f"Bill {number}. It passes.", "summary": "It passes."} for number in range(12)]


@pytest.fixture
def fetched(tmp_path, monkeypatch, small_tokenizer):
    """The files that were asked of a stand-in for the hub's client, by the time of the first sbatch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, body in {"sbatch": "[ -e queued ] || cp asked queued; echo 7", "squeue": "", "scontrol": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (asked := tmp_path / "asked").touch()
    model = shutil.copytree(small_tokenizer, tmp_path / "hub")
    sizes = {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 2000}
    config = {"model_type": "t5", "is_encoder_decoder": True, "decoder_start_token_id": 0, "eos_token_id": 1}
    (model / "config.json").write_text(json.dumps(config | sizes | {"pad_token_id": 0}))
    write_jsonl(tmp_path / "rows.jsonl", ROWS)

    def giving(path, names):
        with asked.open("a") as file:
            print(*names, file=file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["data/train.jsonl", "data/test.jsonl"])
    monkeypatch.setattr(source, "_download", lambda *names: giving(tmp_path / "rows.jsonl", names[-1:]))
    monkeypatch.setattr(model_source, "_download_from_hub", lambda name, weights: giving(model, ["weights"] * weights))
    return lambda: set((tmp_path / "queued").read_text().split())


@pytest.mark.parametrize(
    ("command", "has_model"),
    [
        ("finetune billsum --init lab/model --out run", True),
        ("sweep billsum --init lab/model --examples 4 --out run", True),
        ("summarize lab/model billsum", True),
        ("baseline lead billsum", False),
    ],
)
def test_the_hubs_files_are_here_before_anything_is_queued(fetched, monkeypatch, capsys, command, has_model):
    assert main(["submit", "slurm", "--", *command.split()]) == 0
    assert fetched() == {"data/train.jsonl", "data/test.jsonl", *["weights"] * has_model}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    monkeypatch.setattr(source, "_download", None)
    capsys.readouterr()
    assert main(["baseline", "lead", "billsum"]) == 0
    assert capsys.readouterr().out.count("prediction") == len(ROWS)


def test_a_stage_that_waits_for_its_model_has_its_data_fetched_too(fetched, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        """
        [[stage]]
        name = "first"
        command = "finetune rows.jsonl --out {out}/first"
        [[stage]]
        name = "second"
        command = "finetune billsum --init {out}/first --out {out}/second"
        after = ["first"]
        """
    )
    assert main(["run", "recipe.toml", "--out=out", "--on=slurm"]) == 0
    assert fetched() == {"data/train.jsonl", "data/test.jsonl"}


def test_a_dry_run_downloads_nothing_and_a_set_that_cannot_be_had_queues_nothing(fetched, tmp_path, capsys):
    assert main(["submit", "slurm", "--dry-run", "--", "finetune", "billsum", "--init=lab/model", "--out=run"]) == 0
    assert not (tmp_path / "asked").read_text().split()
    assert main(["submit", "slurm", "--", "baseline", "lead", "newsroom"]) == 2
    assert "downloaded by hand" in capsys.readouterr().err and not (tmp_path / "queued").exists()
