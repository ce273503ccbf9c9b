"""LoRA trains any family through peft. A weight W becomes W + (alpha / rank) B A, and only A and B are trained."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Mapping, Sequence

import peft
import safetensors.torch
import torch

from gapsum.io import formats, storage
from gapsum.io.models.model_source import (
    ADAPTER_BASE_FILE,
    ADAPTER_CONFIG_FILE,
    ADAPTER_FOLDER,
    canonical_path,
    model_fingerprint,
    saved_model_folder,
)
from gapsum.io.tensor_file import StoredTensor, copy_tensors, read_flat, stored_tensors
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.memory import MemoryFootprint
from gapsum.model.spec import ModelSpec, Network
from gapsum.model.weights import hold_frozen_weights_as_buffers, persistent_buffers
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError

# With this alpha the best learning rate hardly depends on the rank (Schulman and others, 2025).
_ALPHA = 32


class LoraSpec(ModelSpec):
    """This spec adds LoRA adapters to the network of a base spec.

    Checkpoints hold only the adapters, so the pretrained model must stay available, and unchanged, until the run ends.
    """

    def __init__(self, make_base_spec: Callable[[], ModelSpec], pretrained: str, rank: int) -> None:
        self._make_base_spec = make_base_spec
        self._base_spec = make_base_spec()
        self._rank = rank
        self._base_name = canonical_path(saved_model_folder(pretrained))
        self._base_fingerprint = model_fingerprint(self._base_name).weights

    def network(self) -> Network:
        """Return the pretrained network with new adapters."""
        return self._add_adapters(self._base_spec.network())

    def network_for_training(self, *, resuming: bool, recompute: bool) -> Network:
        """Return the network to train. The pretrained weights are loaded even when resuming: no checkpoint has them."""
        return self._add_adapters(self._base_spec.network_for_training(resuming=False, recompute=recompute))

    def _add_adapters(self, network: Network) -> Network:
        peft.inject_adapter_in_model(self._peft_config(network.adaptable_layers()), network)
        hold_frozen_weights_as_buffers(network, in_checkpoints=False)
        return network

    def _peft_config(self, layer_names: Sequence[str]) -> peft.LoraConfig:
        """Return peft's config. The names must be full ones, since the LM head may be called `out_proj` too."""
        targets = sorted(set(layer_names))
        return peft.LoraConfig(
            r=self._rank,
            lora_alpha=_ALPHA,
            target_modules=targets,
            task_type=self._base_spec.peft_task_type,
            fan_in_fan_out=self._base_spec.has_transposed_weights,
        )

    def transformers_name(self, name: str) -> str:
        """Return the name that transformers gives to one of the network's tensors."""
        return self._base_spec.transformers_name(name)

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write the adapters alone into a run's `adapter` folder, and the merged model into any other folder.

        Without any weights, as for a run's model template, only the merged model's config is of use.
        """
        if not weights:
            self._base_spec.save(folder, weights)
        elif posixpath.basename(folder) == ADAPTER_FOLDER:
            self._save_adapters(folder, weights)
        else:
            self._save_merged(folder, weights)

    def _save_adapters(self, folder: str, adapters: Mapping[str, StoredTensor]) -> None:
        """Write a folder that peft loads, with the fingerprint of the weights that the adapters were trained on."""
        tensors, layer_names = {}, []
        for name, tensor in adapters.items():
            transformers_name = self.transformers_name(name)
            peft_name = f"base_model.model.{transformers_name}".replace(".default.", ".")
            tensors[peft_name] = tensor
            layer_names.append(transformers_name.partition(".lora_")[0])
        copy_tensors(tensors, storage.join(folder, "adapter_model.safetensors"))

        base_record = formats.ADAPTER_BASE.header | {"weights": self._base_fingerprint}
        storage.write_json(storage.join(folder, ADAPTER_BASE_FILE), base_record)

        config = self._peft_config(layer_names).to_dict()
        config |= {"target_modules": sorted(config["target_modules"]), "base_model_name_or_path": self._base_name}
        storage.write_json(storage.join(folder, ADAPTER_CONFIG_FILE), redact_values(config) | {"inference_mode": True})

    def _save_merged(self, folder: str, adapters: Mapping[str, StoredTensor]) -> None:
        """Add the adapters to the pretrained weights in fp32, and write the result as a transformers model."""
        if model_fingerprint(self._base_name).weights != self._base_fingerprint:
            raise GapsumError(
                f"{self._base_name} has changed during the training, so the adapters cannot be merged into it. "
                "Restore it, and run the command again."
            )
        # The pretrained weights are read again, since the copy that is used in training may be rounded.
        base_spec = self._make_base_spec()
        network = base_spec.network()
        hold_frozen_weights_as_buffers(network)
        merged = {name: parameter.data for name, parameter in network.named_parameters()} | persistent_buffers(network)

        matrices = {}
        for (name, stored), values in zip(adapters.items(), read_flat(list(adapters.values())), strict=True):
            matrices[name] = torch.from_numpy(values).view(stored.shape)
        for name, lora_a in matrices.items():
            if ".lora_A." in name:
                layer_name = name.partition(".lora_A.")[0]
                lora_b = matrices[name.replace(".lora_A.", ".lora_B.")]
                weight = merged[f"{layer_name}.weight"]
                (weight.T if self._base_spec.has_transposed_weights else weight).addmm_(
                    lora_b, lora_a, alpha=_ALPHA / self._rank
                )

        with tempfile.TemporaryDirectory(prefix="gapsum-merged-") as temporary_folder:
            path = os.path.join(temporary_folder, "model.safetensors")
            safetensors.torch.save_file(merged, path)
            base_spec.save(folder, stored_tensors(path))

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Split the examples into the micro-batches that the base model takes."""
        return self._base_spec.micro_batches(pairs, budget)

    def training_flops(self, source_length: int, target_length: int) -> float:
        """Return the base model's FLOPs, less the third that would compute the gradients of its frozen weights."""
        return self._base_spec.training_flops(source_length, target_length) * 2 / 3

    def footprint(self, input_tokens: int) -> MemoryFootprint:
        """Return the base model's footprint, with its weights frozen and an estimate of the adapters' size."""
        return self._base_spec.footprint(input_tokens).with_lora(self._rank)
