"""The checkpoints that each release wrote are models, although their runs have no model template."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from finetune import Summarizer
from gapsum.model.resolve import resolve_model

from .pinned import files_in


def test_a_finished_runs_checkpoint_has_the_weights_of_its_model(expected):
    runs = [
        run for run in map(Path, ("pretrained", "modern", "tuned", "lora", "extractor", "calibrated")) if run.exists()
    ]
    for run in runs:
        config, before = json.loads((run / "config.json").read_text()), files_in(run)
        step = config["best"]["step"] if config.get("best") else config["finished_steps"]
        folder = resolve_model(run / f"checkpoints/step-{step}").folder_with_weights
        saved = load_file(run / "model/model.safetensors")
        # The releases saved a BERTSUM's encoder without its prefix.
        written = {
            name.removeprefix("bert."): tensor for name, tensor in load_file(f"{folder}/model.safetensors").items()
        }
        torch.testing.assert_close(written, saved, rtol=0, atol=1e-6)
        assert files_in(run) == before
    assert len(runs) >= 3


def test_an_unfinished_run_summarizes(expected, capfd):
    Summarizer("half-pretrained", target_tokens=4)("One sentence. And another one.")
    assert "newest checkpoint is used" in capfd.readouterr().err
