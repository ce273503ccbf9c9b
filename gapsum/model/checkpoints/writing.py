"""Writes a transformers folder from a run's template and the weights of one checkpoint, or the mean of several."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.io import formats, storage
from gapsum.io.migrations import matches_old_hash
from gapsum.io.models.checkpoint import Checkpoint
from gapsum.io.models.model_card import CARD_FILE, save_card
from gapsum.io.models.model_source import model_fingerprint
from gapsum.io.tensor_file import StoredTensor, copy_tensors, encode_header, read_flat, stored_tensors
from gapsum.model.checkpoints.source import list_steps
from gapsum.model.checkpoints.template import PLACEHOLDER_STEP, WEIGHTS_FILE, ModelTemplate, read_template
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError, require_extra

_CONFIG_FILE = "config.json"

Weights = Mapping[str, StoredTensor]


def write_model(run: str, checkpoints: Sequence[Checkpoint], folder: str) -> None:
    """Write the model of a run's checkpoint, or the mean of the models of several, into a local or remote folder."""
    template = read_template(run)
    config = formats.RUN.read(storage.join(run, _CONFIG_FILE))
    for checkpoint in checkpoints:
        if checkpoint.manifest["tokenizer_fingerprint"] != template.tokenizer_fingerprint:
            raise GapsumError(f"{checkpoint.folder} was trained with another tokenizer than that of its run.")

    storage.remove(storage.join(folder, _CONFIG_FILE))  # It marks the folder as complete, so it is written last.
    _copy_files(template, [name for name in template.files if name not in (_CONFIG_FILE, CARD_FILE)], folder)
    save_card(folder, _card(run, config, template, [checkpoint.step for checkpoint in checkpoints]))

    path = storage.join(folder, WEIGHTS_FILE)
    if config["identity"].get("lora"):
        _write_merged(config["identity"], template, [checkpoint.weights() for checkpoint in checkpoints], path)
    elif len(checkpoints) == 1:
        copy_tensors(_saved_weights(template, checkpoints[0]), path)
    else:
        _write_mean([_saved_weights(template, checkpoint) for checkpoint in checkpoints], path)
    _copy_files(template, [_CONFIG_FILE], folder)


def write_without_weights(run: str, folder: str) -> None:
    """Write the configs and the tokenizer, which are the same for all of a run's checkpoints."""
    template = read_template(run)
    _copy_files(template, [name for name in template.files if name != CARD_FILE], folder)


def _copy_files(template: ModelTemplate, names: Sequence[str], folder: str) -> None:
    for name in names:
        storage.copy_file(storage.join(template.folder, name), storage.join(folder, name))


def _card(run: str, config: Mapping[str, Any], template: ModelTemplate, steps: Sequence[int]) -> str:
    """Return the model's card. The checkpoint that became the run's result has that model's card, with its scores."""
    result_step = config["best"]["step"] if config.get("best") else config.get("finished_steps")
    is_result = config.get("finished_steps") is not None and config.get("exported") and list(steps) == [result_step]
    result_card = storage.join(run, "model", CARD_FILE)
    if is_result and storage.exists(result_card):
        return storage.read_bytes(result_card).decode(errors="replace")

    card = storage.read_bytes(storage.join(template.folder, CARD_FILE)).decode()
    card = card.replace(f"{PLACEHOLDER_STEP:,}", f"{steps[-1]:,}")
    if len(steps) > 1:
        card += f"\n## Averaging\n\nIts weights are the mean of the checkpoints of the steps {list_steps(steps)}.\n"
    return card


def _saved_weights(template: ModelTemplate, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Return a checkpoint's weights under the names, and in the order, that they have in the model's file."""
    weights = checkpoint.weights()
    if missing := set(template.weight_names.values()) - weights.keys():
        raise GapsumError(f"{checkpoint.folder} belongs to another model than its run's: it has no {min(missing)}.")
    return {saved_name: weights[name] for saved_name, name in template.weight_names.items()}


def _write_mean(models: Sequence[Weights], path: str) -> None:
    """Write the mean of the models. It is summed in fp64, and only one tensor is in memory at a time."""
    shapes = {name: tensor.shape for name, tensor in models[0].items()}
    with storage.writing(path) as file:
        file.write(encode_header(shapes))
        for name, shape in shapes.items():
            total = np.zeros(shape, np.float64)
            for values in _read_each(models, name):
                total += values
            total /= len(models)
            file.write(total.astype(np.float32).tobytes())


def _read_each(models: Sequence[Weights], name: str) -> Iterator[NDArray[np.float32]]:
    """Yield each model's tensor of this name."""
    tensors = [model[name] for model in models]
    for tensor, values in zip(tensors, read_flat(tensors), strict=True):
        yield values.reshape(tensor.shape)


# LoRA


def _write_merged(identity: Mapping[str, Any], template: ModelTemplate, adapters: Sequence[Weights], path: str) -> None:
    """Write the weights that the run began from, with the mean of the adapters' updates added to them."""
    require_extra("peft", "lora", "A checkpoint of --lora")
    base = identity["init"]
    _require_same_base(base, identity["init_weights"])
    config = storage.read_json(storage.join(template.folder, _CONFIG_FILE))
    family = family_of(config)
    spec = family.spec(family.read_architecture(config, base), base, lora=identity["lora"])
    with tempfile.TemporaryDirectory(prefix="gapsum-merged-") as scratch:
        merged = os.path.join(scratch, "merged")
        spec.save(merged, _stack_adapters(adapters, os.path.join(scratch, "stacked")))
        storage.copy_file(os.path.join(merged, WEIGHTS_FILE), path)


def _require_same_base(base: str, trained_on: str | None) -> None:
    """Raise unless the model that the adapters were trained on is there, with the same weights."""
    cause = f"A checkpoint of --lora holds only adapters for {base}"
    try:
        weights = model_fingerprint(base).weights
    except GapsumError as error:
        raise GapsumError(f"{cause}, which is needed too: {error}") from None
    if trained_on and trained_on != weights and not matches_old_hash(base, trained_on):
        raise GapsumError(f"{cause}, which has changed since the run began. Restore it.")


def _stack_adapters(adapters: Sequence[Weights], path: str) -> dict[str, StoredTensor]:
    """Return one adapter whose update B A is the mean of the adapters' updates, and store it in `path`.

    The product of the factors' means would be another model. But [B1 ... Bn] / n times the A's stacked is that mean.
    """
    stacked = {}
    for name in adapters[0]:
        factors = list(_read_each(adapters, name))
        stacked[name] = np.vstack(factors) if ".lora_A." in name else np.hstack(factors) / np.float32(len(factors))
    with storage.writing(path) as file:
        file.write(encode_header({name: factor.shape for name, factor in stacked.items()}))
        for factor in stacked.values():
            file.write(factor.tobytes())
    return stored_tensors(path)
