"""Linear layers that read the same input run as one matmul, and add their weight gradients straight to `main_grad`.

Compiled code cannot add to a `main_grad` without copying it. So the work is split between two autograd functions:

- `_Linear` may be compiled. Its backward pass computes the gradients of the input and of the biases.
- `_WeightGradients` is never compiled. Its backward pass adds the weight gradients to their `main_grad`.

A weight's gradient is the matmul of the layer's input and its output's gradient, and both reach `_WeightGradients`
through autograd. That function's outputs are tensors without memory, the "taps", which `_Linear` takes as inputs and
does not read. In the backward pass, `_Linear` returns the two factors as if they were the gradients of the taps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.ops.main_grad import add_matmul_, main_grad_of


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype of a matmul with this tensor: autocast's if that is on, and otherwise the tensor's own."""
    device = tensor.device.type
    is_autocast_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast_on else tensor.dtype


@dataclass(frozen=True)
class Projection:
    """A projection is one call of linear layers of the same shape, such as those of the queries, keys and values.

    Make it outside compiled code, and call it once.
    """

    layers: tuple[nn.Linear, ...]
    # This is [layers * outputs, inputs], the layers' weights on top of each other. With None, each layer is called.
    weight: Tensor | None = None
    # The first tap is for the input, and then there is one for each layer's output.
    taps: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, *layers: nn.Linear, tokens: int, compiled: bool = False) -> Self:
        """Prepare for an input of so many tokens. Layers with adapters or without a `main_grad` are not fused."""
        if not all(type(layer) is nn.Linear and main_grad_of(layer.weight) is not None for layer in layers):
            return cls(layers)
        weights = [layer.weight for layer in layers]
        if matmul_dtype(weights[0]) == torch.bfloat16 and not compiled:  # `add_matmul_` would save no kernel here.
            return cls(layers)
        taps = _WeightGradients.apply(tokens, compiled, *weights)
        return cls(layers, _stack_weights([weight.detach() for weight in weights]), taps)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's output for `x`, which is [tokens, inputs]."""
        if self.weight is None:
            x = x.to(matmul_dtype(x))  # Autocast would convert it again for each layer.
            return tuple(layer(x) for layer in self.layers)
        dtype = self.taps[0].dtype
        biases = [layer.bias.to(dtype) for layer in self.layers if layer.bias is not None]
        return _Linear.apply(x.to(dtype), self.weight.to(dtype), len(self.layers), *self.taps, *biases)


def project(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Return each layer's output for `x`, in code that is not compiled."""
    return Projection.of(*layers, tokens=len(x))(x)


class _Linear(torch.autograd.Function):
    """This applies stacked linear layers, and leaves their weight gradients to `_WeightGradients`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer_count: int, *taps_and_biases: Tensor) -> tuple[Tensor, ...]:
        biases = taps_and_biases[1 + layer_count :]
        ctx.save_for_backward(x, weight)
        ctx.biases_need_grad = [bias.requires_grad for bias in biases]
        if not biases:
            bias = None
        elif layer_count == 1:
            bias = biases[0]
        else:
            bias = torch.cat(biases)
        output = functional.linear(x, weight, bias)
        if layer_count == 1:  # A chunk would be a view, which an activation could not change in place.
            return (output,)
        return output.chunk(layer_count, dim=1)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if len(output_gradients) == 1:
            input_gradient = output_gradients[0] @ weight
        elif torch.compiler.is_compiling():
            input_gradient = _sum_of_matmuls_operator(list(output_gradients), weight)
        else:
            input_gradient = _sum_of_matmuls(list(output_gradients), weight)
        bias_gradients = [
            gradient.sum(0) if needs_grad else None
            for gradient, needs_grad in zip(output_gradients, ctx.biases_need_grad, strict=False)
        ]
        tap_gradients = x, *output_gradients
        return input_gradient, None, None, *tap_gradients, *bias_gradients


class _WeightGradients(torch.autograd.Function):
    """The forward pass makes the taps. The backward pass adds each weight's gradient to its `main_grad`."""

    @staticmethod
    def forward(ctx: Any, tokens: int, compiled: bool, *weights: Any) -> tuple[Tensor, ...]:
        ctx.main_grads = [weight.main_grad for weight in weights]
        ctx.compiled = compiled
        first = weights[0]
        input_width, output_widths = first.shape[1], [len(weight) for weight in weights]
        dtype = matmul_dtype(first)
        # Each tap has the shape of the tensor that it will receive, but is only an expanded scalar.
        return tuple(first.new_empty((), dtype=dtype).expand(tokens, width) for width in (input_width, *output_widths))

    @staticmethod
    def backward(ctx: Any, x: Tensor, *output_gradients: Tensor) -> tuple[None, ...]:
        for main_grad, gradient in zip(ctx.main_grads, output_gradients, strict=True):
            add_matmul_(main_grad, gradient.T, x, ctx.compiled)
        return (None,) * (2 + len(output_gradients))


def _sum_of_matmuls(gradients: list[Tensor], weight: Tensor) -> Tensor:
    """Compute cat(gradients, dim=1) @ weight without copying the gradients side by side."""
    layer_weights = weight.chunk(len(gradients))
    total = gradients[0] @ layer_weights[0]
    for gradient, layer_weight in zip(gradients[1:], layer_weights[1:], strict=True):
        total.addmm_(gradient, layer_weight)
    return total


# The compiler would rewrite the in-place sums as copies, so it gets an operator that it cannot look into.
_sum_of_matmuls_operator = torch.library.custom_op("gapsum::sum_of_matmuls", _sum_of_matmuls, mutates_args=())


@_sum_of_matmuls_operator.register_fake
def _fake_sum_of_matmuls(gradients: list[Tensor], weight: Tensor) -> Tensor:
    return weight.new_empty(len(gradients[0]), weight.shape[1])


def _stack_weights(matrices: Sequence[Tensor]) -> Tensor:
    """Concatenate matrices of one shape. Those that follow each other in an engine's flat buffer are not copied."""
    first = matrices[0]
    are_adjacent = all(
        matrix.untyped_storage() is first.untyped_storage()
        and matrix.storage_offset() == first.storage_offset() + index * first.numel()
        for index, matrix in enumerate(matrices)
    )
    if not are_adjacent:
        return torch.cat(list(matrices))
    outputs, inputs = first.shape
    return first.as_strided((len(matrices) * outputs, inputs), (inputs, 1))
