"""transformers' models in training, as the peer of `benchmarks.training`."""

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
    start: Architecture | str,
    micro_batches: Sequence[Sequence[TokenizedPair]],
    passes: int,
    compiled: bool,
    stepped: Callable[[], None],
) -> None:
    """Takes the micro-batches in order, `passes` in each step, and calls `stepped` after each step."""
    on_gpu = torch.cuda.is_available()
    if isinstance(start, str):
        config = transformers.AutoConfig.from_pretrained(start, use_cache=False)
    else:
        config = transformers.PegasusConfig.from_dict(start.to_config(0.1) | {"use_cache": False})
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    for layer in (*model.model.encoder.layers, *model.model.decoder.layers) if compiled else ():
        layer.compile(dynamic=True)  # Compiling the whole model would take longer than the benchmark.
    inputs = [
        {"input_ids": it.source.padded(it.source.tokens), "attention_mask": it.source.attention_mask().long()}
        | {"labels": it.target.padded(it.labels, IGNORE_INDEX)}
        for it in map(PackedBatch.of, micro_batches)
    ]
    if HAS_TRAINER:
        return _with_trainer(model, inputs, passes, on_gpu, stepped)
    optimizer = transformers.Adafactor([p for p in model.parameters() if p.requires_grad], lr=1e-3, relative_step=False)
    for number, given in enumerate(inputs, 1):
        with torch.autocast("cuda", torch.bfloat16) if on_gpu else contextlib.nullcontext():
            loss = model(**{name: tensor.to(model.device) for name, tensor in given.items()}).loss
        loss.backward()
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
            stepped()
    return None


def _with_trainer(
    model: Any, inputs: list[dict[str, torch.Tensor]], passes: int, bf16: bool, stepped: Callable[[], None]
) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stepped()

    class InOrder(transformers.Seq2SeqTrainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=None, pin_memory=bf16)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.Seq2SeqTrainingArguments(
            output_dir=folder,
            max_steps=len(inputs) // passes,
            gradient_accumulation_steps=passes,
            bf16=bf16,
            optim="adafactor",
            max_grad_norm=0,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        InOrder(model=model, args=arguments, train_dataset=inputs, callbacks=[Clock()]).train()
