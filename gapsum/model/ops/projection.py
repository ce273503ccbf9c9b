"""Linear layers that read one input, as one matmul whose weight gradients go straight to their `main_grad`.

Compiled code cannot add to a `main_grad` without copying it. So the work is cut in two. `_Linear` may be compiled; its
backward pass computes every gradient but the weights'. For those it hands out its input and its outputs' gradients,
as if they were the gradients of some empty tensors, the taps. The taps come from `_WeightGradients`, which is never
compiled, so autograd delivers both factors there, and a matmul adds their product to the `main_grad`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.ops.autocast import compute_type
from gapsum.model.ops.main_grad import add_matmul_, main_grad_of


@dataclass(frozen=True)
class Projection:
    """One use of layers with equally many outputs. Make it outside compiled code, and call it once."""

    layers: tuple[nn.Linear, ...]
    # The layers' weights on top of each other. None if the layers are simply called.
    weight: Tensor | None = None
    # One for the input, and then one for each layer's output.
    taps: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, *layers: nn.Linear, tokens: int, compiled: bool = False) -> Self:
        """Prepare for an input of so many tokens. Layers with adapters or without a `main_grad` are simply called."""
        if not all(type(layer) is nn.Linear and main_grad_of(layer.weight) is not None for layer in layers):
            return cls(layers)
        weights = [layer.weight for layer in layers]
        if compute_type(weights[0]) == torch.bfloat16 and not compiled:  # See `add_matmul_`: no kernel would be saved.
            return cls(layers)
        taps = _WeightGradients.apply(tokens, compiled, *weights)
        return cls(layers, _stacked([weight.detach() for weight in weights]), taps)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's output for `x`, which is [tokens, features]."""
        if self.weight is None:
            x = x.to(compute_type(x))  # Autocast would do it again for each layer.
            return tuple(layer(x) for layer in self.layers)
        dtype = self.taps[0].dtype
        biases = [layer.bias.to(dtype) for layer in self.layers if layer.bias is not None]
        return _Linear.apply(x.to(dtype), self.weight.to(dtype), len(self.layers), *self.taps, *biases)


def project(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Return each layer's output for `x`, in code that is not compiled."""
    return Projection.of(*layers, tokens=len(x))(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layers: int, *taps_and_biases: Tensor) -> tuple[Tensor, ...]:
        biases = taps_and_biases[1 + layers :]
        ctx.save_for_backward(x, weight)
        ctx.biases_learn = [bias.requires_grad for bias in biases]
        bias = None if not biases else biases[0] if layers == 1 else torch.cat(biases)
        output = functional.linear(x, weight, bias)
        # A view of the output could not be changed in place, as some activations do.
        return (output,) if layers == 1 else output.chunk(layers, dim=1)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if len(output_gradients) == 1:
            input_gradient = output_gradients[0] @ weight
        else:
            summed = _sum_of_matmuls_operator if torch.compiler.is_compiling() else _sum_of_matmuls
            input_gradient = summed(list(output_gradients), weight)
        bias_gradients = [
            gradient.sum(0) if learns else None
            for gradient, learns in zip(output_gradients, ctx.biases_learn, strict=False)
        ]
        return input_gradient, None, None, x, *output_gradients, *bias_gradients


class _WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: int, compiled: bool, *weights: Any) -> tuple[Tensor, ...]:
        ctx.main_grads, ctx.compiled = [weight.main_grad for weight in weights], compiled
        first = weights[0]
        widths = first.shape[1], *(len(weight) for weight in weights)
        # Each tap has the shape of what it will receive, and takes no memory.
        return tuple(first.new_empty((), dtype=compute_type(first)).expand(tokens, width) for width in widths)

    @staticmethod
    def backward(ctx: Any, x: Tensor, *output_gradients: Tensor) -> tuple[None, ...]:
        for main_grad, gradient in zip(ctx.main_grads, output_gradients, strict=True):
            add_matmul_(main_grad, gradient.T, x, ctx.compiled)
        return (None,) * (2 + len(output_gradients))


def _sum_of_matmuls(gradients: list[Tensor], weight: Tensor) -> Tensor:
    """Compute cat(gradients, dim=1) @ weight without copying the gradients side by side."""
    parts = weight.chunk(len(gradients))
    total = gradients[0] @ parts[0]
    for gradient, part in zip(gradients[1:], parts[1:], strict=True):
        total.addmm_(gradient, part)
    return total


# The compiler would rewrite the sums in place as copies, so it gets an operator that it cannot look into.
_sum_of_matmuls_operator = torch.library.custom_op("gapsum::sum_of_matmuls", _sum_of_matmuls, mutates_args=())


@_sum_of_matmuls_operator.register_fake
def _shape_of_sum(gradients: list[Tensor], weight: Tensor) -> Tensor:
    return weight.new_empty(len(gradients[0]), weight.shape[1])


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Concatenate matrices of one shape. Those that follow each other in an engine's flat buffer are not copied."""
    first = matrices[0]
    are_neighbours = all(
        matrix.untyped_storage() is first.untyped_storage()
        and matrix.storage_offset() == first.storage_offset() + index * first.numel()
        for index, matrix in enumerate(matrices)
    )
    if not are_neighbours:
        return torch.cat(list(matrices))
    rows, columns = first.shape
    return first.as_strided((len(matrices) * rows, columns), (columns, 1))
