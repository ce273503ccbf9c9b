"""LoRA through peft, for any family: W + (alpha / rank) B A, where only A and B are trained."""

import dataclasses
import os
import posixpath
import tempfile
from collections.abc import Callable, Mapping, Sequence

import peft
import safetensors.torch
import torch

from gapsum.io import formats, storage
from gapsum.io.model_source import ADAPTER, ADAPTER_BASE, ADAPTER_CONFIG, lasting_name, model_fingerprint, model_folder
from gapsum.io.tensor_file import StoredTensor, copy_tensors, read_flat, stored_tensors
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.pair import Pair
from gapsum.model.batches.static_shape import Budget
from gapsum.model.memory import Footprint
from gapsum.model.spec import ModelSpec, Network
from gapsum.model.weights import hold_frozen_weights_as_buffers, stored_buffers
from gapsum.runtime.credentials import redacted_values
from gapsum.runtime.errors import GapsumError

# With this alpha the best rate hardly depends on the rank (Schulman and others, 2025).
_ALPHA = 32


class AdaptedSpec(ModelSpec):
    """Its checkpoints hold the adapters alone, so the model that it starts from must stay at hand."""

    def __init__(self, make_base: Callable[[], ModelSpec], source: str, rank: int) -> None:
        self._make_base, self._base, self._rank = make_base, make_base(), rank
        self._base_name = lasting_name(model_folder(source))
        self._base_weights = model_fingerprint(self._base_name).weights

    def _config(self, layers: Sequence[str]) -> peft.LoraConfig:
        """Layers go by their full names, since a short one such as `out_proj` may also be that of the logits' layer."""
        targets = sorted(set(layers))
        return peft.LoraConfig(r=self._rank, lora_alpha=_ALPHA, target_modules=targets, task_type="SEQ_2_SEQ_LM")

    def _adapted(self, network: Network) -> Network:
        peft.inject_adapter_in_model(self._config(network.adaptable_layers()), network)
        hold_frozen_weights_as_buffers(network, in_checkpoints=False)
        return network

    def network(self) -> Network:
        return self._adapted(self._base.network())

    def to_train(self, *, resuming: bool, recompute: bool) -> Network:
        return self._adapted(self._base.to_train(resuming=False, recompute=recompute))

    def transformers_name(self, name: str) -> str:
        return self._base.transformers_name(name)

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """A run's `adapter` folder gets the adapters alone, and any other the merged model."""
        (self._save_adapter if posixpath.basename(folder) == ADAPTER else self._save_merged)(folder, weights)

    def _save_adapter(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        named = {f"base_model.model.{self.transformers_name(name)}": it for name, it in weights.items()}
        named = {name.replace(".default.", "."): it for name, it in named.items()}
        copy_tensors(named, storage.join(folder, "adapter_model.safetensors"))
        base = formats.ADAPTER_BASE.header | {"weights": self._base_weights}
        storage.write_json(storage.join(folder, ADAPTER_BASE), base)
        config = self._config([self.transformers_name(name).partition(".lora_")[0] for name in weights]).to_dict()
        config |= {"target_modules": sorted(config["target_modules"]), "base_model_name_or_path": self._base_name}
        storage.write_json(storage.join(folder, ADAPTER_CONFIG), redacted_values(config) | {"inference_mode": True})

    def _save_merged(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """In fp32, into weights that are read anew: those in training may be rounded."""
        if model_fingerprint(self._base_name).weights != self._base_weights:
            raise GapsumError(
                f"{self._base_name} has changed during the training, so the adapters cannot be merged into it. "
                "Restore it, and run the command again."
            )
        base = self._make_base()
        network = base.network()
        hold_frozen_weights_as_buffers(network)
        merged = {name: it.data for name, it in network.named_parameters()} | stored_buffers(network)
        numbers = zip(weights.items(), read_flat(list(weights.values())), strict=True)
        factors = {name: torch.from_numpy(flat).view(stored.shape) for (name, stored), flat in numbers}
        for name, down in factors.items():
            layer, is_down, _ = name.partition(".lora_A.")
            if is_down:
                merged[f"{layer}.weight"].addmm_(factors[name.replace("_A.", "_B.")], down, alpha=_ALPHA / self._rank)
        with tempfile.TemporaryDirectory(prefix="gapsum-merged-") as staged:
            safetensors.torch.save_file(merged, path := os.path.join(staged, "model.safetensors"))
            base.save(folder, stored_tensors(path))

    def micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PackedBatch]:
        return self._base.micro_batches(pairs, budget)

    def training_flops(self, source: int, target: int) -> float:
        """Frozen weights need no gradient, which is a third of the work."""
        return self._base.training_flops(source, target) * 2 / 3

    def footprint(self, input_tokens: int) -> Footprint:
        whole = self._base.footprint(input_tokens)
        # A block's matrices are on average 1 by 2 hidden sizes, and an adapter is as long as both sides.
        adapters = (whole.parameters - whole.table) * self._rank * 3 // (2 * whole.hidden)
        return dataclasses.replace(whole, parameters=adapters, frozen=whole.parameters)
