"""Trains a model with transformers alone. `benchmarks.training` runs this to compare gapsum with it."""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from gapsum.model.architecture import Architecture
from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch
from gapsum.model.batches.pair import TokenizedPair

# Seq2SeqTrainer needs accelerate. Without it the same steps run in a bare loop, which can only be faster.
HAS_TRAINER = importlib.util.find_spec("accelerate") is not None


def train(
    name_or_shape: Architecture | str,
    micro_batches: Sequence[Sequence[TokenizedPair]],
    accumulation_steps: int,
    compiled: bool,
    on_step_end: Callable[[], None],
) -> None:
    """Train a model with random weights on the micro-batches in order, and call `on_step_end` after each step."""
    on_gpu = torch.cuda.is_available()
    if isinstance(name_or_shape, str):
        config = transformers.AutoConfig.from_pretrained(name_or_shape, use_cache=False)
    else:
        config = transformers.PegasusConfig.from_dict(name_or_shape.to_config(0.1) | {"use_cache": False})
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    if compiled:
        for layer in (*model.model.encoder.layers, *model.model.decoder.layers):
            layer.compile(dynamic=True)  # Compiling the whole model would take longer than the benchmark.
    inputs = [_padded_inputs(pairs) for pairs in micro_batches]
    if HAS_TRAINER:
        _train_with_trainer(model, inputs, accumulation_steps, on_gpu, on_step_end)
    else:
        _train_in_bare_loop(model, inputs, accumulation_steps, on_gpu, on_step_end)


def _padded_inputs(pairs: Sequence[TokenizedPair]) -> dict[str, torch.Tensor]:
    """Return a micro-batch as the padded tensors that transformers takes."""
    packed = PackedBatch.of(pairs)
    return {
        "input_ids": packed.source.padded(packed.source.tokens),
        "attention_mask": packed.source.attention_mask().long(),
        "labels": packed.target.padded(packed.labels, IGNORE_INDEX),
    }


def _train_in_bare_loop(
    model: Any,
    inputs: list[dict[str, torch.Tensor]],
    accumulation_steps: int,
    bf16: bool,
    on_step_end: Callable[[], None],
) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = transformers.Adafactor(parameters, lr=1e-3, relative_step=False)
    for number, batch in enumerate(inputs, 1):
        with torch.autocast("cuda", torch.bfloat16) if bf16 else contextlib.nullcontext():
            loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
        loss.backward()
        if number % accumulation_steps == 0:
            optimizer.step()
            optimizer.zero_grad()
            on_step_end()


def _train_with_trainer(
    model: Any,
    inputs: list[dict[str, torch.Tensor]],
    accumulation_steps: int,
    bf16: bool,
    on_step_end: Callable[[], None],
) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step_end()

    class InOrder(transformers.Seq2SeqTrainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=None, pin_memory=bf16)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.Seq2SeqTrainingArguments(
            output_dir=folder,
            max_steps=len(inputs) // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
            bf16=bf16,
            optim="adafactor",
            max_grad_norm=0,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        InOrder(model=model, args=arguments, train_dataset=inputs, callbacks=[Clock()]).train()
