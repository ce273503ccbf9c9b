"""Muon (Jordan and others, 2024): momentum that is orthogonalized matrix by matrix, at Moonlight's scale."""

import torch
from torch import Tensor, nn

from gapsum.training.distributed.world import World
from gapsum.training.optim.matrix_sharder import MatrixSharder
from gapsum.training.optim.optimizer import OptimizerStep, add_scaled_
from gapsum.training.optim.slices import Partition

_MOMENTUM = 0.95
_UPDATE_RMS = 0.2
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# Few CPUs multiply quickly in bf16.
_NEWTON_SCHULZ_DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weights that Muon trains: those of the attention and feed-forward layers.

    That leaves out embedding matrices, and the layers that give logits or a single score.
    """
    output_layers = {
        module.get_output_embeddings()  # type: ignore[operator]
        for module in model.modules()
        if hasattr(module, "get_output_embeddings")
    }
    linear_layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    matrices = {layer.weight for layer in linear_layers if layer not in output_layers and layer.out_features > 1}
    # GPT-2's linear layers have a class of their own. It is found by its name, since transformers is slow to import.
    transposed_layers = (module for module in model.modules() if type(module).__name__ == "Conv1D")
    return matrices | {layer.get_parameter("weight") for layer in transposed_layers}


class Muon:
    """Updates each r-by-c matrix W with gradient G, where μ = 0.95:

        M = μM + (1 - μ)G
        O = orthogonalize((1 - μ)G + μM)
        W = (1 - learning_rate * weight_decay) W - learning_rate * 0.2 √max(r, c) * O

    The update's RMS is then near 0.2, as AdamW's is, so one learning rate and one weight decay serve both.
    """

    def __init__(self, partition: Partition, world: World, weight_decay: float) -> None:
        self._weights = partition.weights.detach()
        self._weight_decay = weight_decay
        self._momentum = torch.zeros_like(self._weights)
        self._sharder = MatrixSharder(partition, world)
        self._device = world.device

    def replicated_state(self) -> dict[str, Tensor]:
        return {}

    def sharded_state(self) -> dict[str, Tensor]:
        return {"momentum": self._momentum}

    def update(self, gradients: Tensor, step: OptimizerStep) -> None:
        self._momentum.lerp_(gradients, step.applied * (1 - _MOMENTUM))
        nesterov_momentum = gradients.lerp_(self._momentum, _MOMENTUM)

        # Orthogonalizing needs whole matrices, and runs on the device even if the weights are offloaded.
        on_device = nesterov_momentum.to(self._device, _NEWTON_SCHULZ_DTYPE[self._device.type])
        updates = self._sharder.apply_(_orthogonalize_and_scale, on_device).to(self._weights.device)

        if self._weight_decay:
            self._weights.mul_(1 - step.learning_rate * self._weight_decay)
        add_scaled_(self._weights, updates, -step.learning_rate)


def _orthogonalize_and_scale(matrices: Tensor) -> Tensor:
    """Orthogonalize each of [matrices, rows, columns], and scale it to an RMS near 0.2.

    The Newton-Schulz iteration, X = aX + (bA + cA²)X with A = XXᵀ, leaves singular values between about 0.5 and 1.5.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    _, rows, columns = matrices.shape
    is_tall = rows > columns
    x = matrices.mT if is_tall else matrices  # A wide matrix has the smaller Gram matrix.
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)  # No singular value is now above 1.
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    orthogonal = x.mT if is_tall else x
    return orthogonal * (_UPDATE_RMS * max(rows, columns) ** 0.5)
