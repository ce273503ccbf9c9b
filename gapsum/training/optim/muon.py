"""Muon: momentum, orthogonalized matrix by matrix (Jordan and others, 2024), at Moonlight's scale."""

import torch
from torch import Tensor, nn

from gapsum.training.distributed.world import World
from gapsum.training.optim.dealing import Dealer
from gapsum.training.optim.slices import Partition
from gapsum.training.optim.step import Step, add_scaled_

# The optimizer of the tensors that Muon does not take.
BESIDE_MUON = "adamw-beside-muon"

_MOMENTUM = 0.95
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# Few CPUs multiply quickly in bf16.
_ITERATED_IN = {"cpu": torch.float32, "cuda": torch.bfloat16}


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of attention and feed-forward layers: not a table, and not a layer that gives logits or a score."""
    outputs = {getattr(module, "get_output_embeddings", lambda: None)() for module in model.modules()}
    layers = (module for module in model.modules() if isinstance(module, nn.Linear) and module not in outputs)
    return {layer.weight for layer in layers if layer.out_features > 1}


class Muon:
    """With μ = 0.95, for an r-by-c matrix W with gradient G:

    M = μM + (1 - μ)G,  W = (1 - rate * decay) W - rate * 0.2 √max(r, c) * orthogonalized((1 - μ)G + μM)

    The update's RMS is then near 0.2, as AdamW's is, so one rate and one decay serve both.
    """

    def __init__(self, partition: Partition, world: World, weight_decay: float) -> None:
        self._weights, self._weight_decay = partition.weights.detach(), weight_decay
        self._momentum = torch.zeros_like(self._weights)
        self._dealer, self._device = Dealer(partition, world), world.device

    def whole_state(self) -> dict[str, Tensor]:
        return {}

    def sliced_state(self) -> dict[str, Tensor]:
        return {"momentum": self._momentum}

    def update(self, gradients: Tensor, step: Step) -> None:
        self._momentum.lerp_(gradients, step.taken * (1 - _MOMENTUM))
        ahead = gradients.lerp_(self._momentum, _MOMENTUM).to(self._device, _ITERATED_IN[self._device.type])
        update = self._dealer.apply_(_scaled_orthogonal, ahead).to(self._weights.device)
        if self._weight_decay:
            self._weights.mul_(1 - step.rate * self._weight_decay)
        add_scaled_(self._weights, update, -step.rate)


def _scaled_orthogonal(matrices: Tensor) -> Tensor:
    """Newton-Schulz, X = aX + (bA + cA²)X with A = XXᵀ, leaves the singular values between about 0.5 and 1.5."""
    is_tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _COEFFICIENTS
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x) * (0.2 * x.shape[2] ** 0.5)
