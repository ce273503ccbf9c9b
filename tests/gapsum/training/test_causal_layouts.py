"""Decoder-only models learn the same on two ranks, in every ZeRO stage, as they do on one."""

import pytest
from causal_types import save_causal_model
from prose import documents, write_jsonl
from ranks import run_on_ranks
from seq2seq_folders import save_with_letters
from stopping import stopping_after
from tiny import assert_same_weights, losses

from gapsum.cli import main

pytestmark = pytest.mark.cluster

# With five examples in a step and one in a micro-batch, one rank also runs a filler.
SMALL = ["--steps=4", "--batch-size=5", "--log-every=1", "--input-tokens=48", "--target-tokens=8", "--prompt=Sum up"]
SMALL += ["--test-examples=2", "--validation-examples=2", "--learning-rate=0.003"]
CASES = {
    "llama": ("llama", ["--optimizer=adafactor"]),
    "lora": ("llama", ["--optimizer=adamw", "--lora=2"]),
    "gpt2": ("gpt2", ["--optimizer=muon"]),
    # Adafactor would amplify the rounding noise in the router's row of an expert that no token has chosen.
    "mixtral": ("mixtral", ["--optimizer=adamw"]),
}
LAYOUTS = [
    ("llama", "--zero-stage=0"),
    ("llama", "--zero-stage=1"),
    ("llama", "--zero-stage=1 --precision=bf16"),
    ("llama", "--zero-stage=2 --micro-batch-tokens=64"),
    ("llama", "--zero-stage=3 --micro-batch-tokens=64"),
    ("llama", "--zero-stage=3 --activation-checkpointing --precision=bf16"),
    ("lora", "--zero-stage=3 --activation-checkpointing"),
    ("gpt2", "--zero-stage=3 --activation-checkpointing"),
    ("mixtral", "--zero-stage=2 --micro-batch-tokens=64"),
    ("mixtral", "--zero-stage=3 --micro-batch-tokens=64"),
]


def test_every_stage_resumes_and_follows_one_rank(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"document": text, "summary": text[:20]} for text in documents(40)])
    for model_type in {model_type for model_type, _ in CASES.values()}:
        save_with_letters(save_causal_model(model_type, tmp_path / model_type), tmp_path / model_type)

    def command(case, out, *flags):
        model_type, own_flags = CASES[case]
        return ["finetune", str(rows), f"--init={tmp_path / model_type}", f"--out={out}", *SMALL, *own_flags, *flags]

    for case in CASES:
        assert main(command(case, tmp_path / f"{case}-alone")) == 0
    with stopping_after(2):  # The ranks continue this run from its checkpoint.
        assert main(command("llama", tmp_path / "run-4")) == 75
    runs = {tmp_path / f"run-{number}": layout for number, layout in enumerate(LAYOUTS)}
    run_on_ranks(2, [command(case, run, *flags.split()) for run, (case, flags) in runs.items()])

    for run, (case, flags) in runs.items():
        alone, is_rounded = tmp_path / f"{case}-alone", "bf16" in flags
        assert losses(run) == pytest.approx(losses(alone), abs=0.05 if is_rounded else 1e-3), (case, flags)
        norms = losses(run, "gradient_norm"), losses(alone, "gradient_norm")
        assert norms[0] == pytest.approx(norms[1], rel=0.05 if is_rounded else 1e-3), (case, flags)
        if not is_rounded:
            assert_same_weights(run, alone, tolerance=1e-3)
