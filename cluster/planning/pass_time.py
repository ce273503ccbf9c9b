"""How long a device takes for a forward and backward pass, from the work that the pass is counted to do."""

from dataclasses import dataclass

from gapsum.model.architecture import Architecture

# The shares of its peak that a device is assumed to reach. See docs/reference/performance.md.
MATMUL_SHARE, ATTENTION_SHARE = 0.657, 0.065
# What a kernel takes however little it does, also as a node of a CUDA graph.
KERNEL_SECONDS = 2e-6

# All that follows was counted in the rehearsal of `large`, whose test holds these numbers to its own counts.
# Element-wise kernels move these bytes for each token and feature. A sublayer has a norm, a dropout and a sum.
_SUBLAYER_BYTES, _SELF_ATTENTION_BYTES, _FEED_FORWARD_BYTES = 30, 16, 12
# Attention to the source does more for each source token than for each target token.
_CROSS_QUERY_BYTES, _CROSS_KEY_BYTES = 2, 18
# For the embedding and the last norm, for a target token and each logit, and in any pass for each embedding weight.
_ENDS_BYTES, _LOGIT_BYTES, _EMBEDDING_BYTES = 230, 4, 16
_ENCODER_BLOCK_KERNELS, _DECODER_BLOCK_KERNELS, _OTHER_KERNELS = 50, 82, 100
# Without the compiler a pass moves so many times the bytes, and adds each weight's gradient to the sum on its own.
_UNCOMPILED_FACTOR, _UNCOMPILED_WEIGHT_BYTES = 2.65, 10


@dataclass(frozen=True)
class DeviceRates:
    """What one device does in a second."""

    matmul_flops: float
    attention_flops: float
    memory_bytes: float
    kernels: float

    def scaled(self, factor: float) -> "DeviceRates":
        return DeviceRates(*(factor * rate for rate in vars(self).values()))


@dataclass(frozen=True)
class PassWork:
    matmul_flops: float
    attention_flops: float
    element_wise_bytes: float
    kernels: int

    def seconds(self, rates: DeviceRates) -> float:
        arithmetic = self.matmul_flops / rates.matmul_flops + self.attention_flops / rates.attention_flops
        return arithmetic + self.element_wise_bytes / rates.memory_bytes + self.kernels / rates.kernels


def pass_work(shape: Architecture, source: float, target: float, tokens: float, compiled: bool) -> PassWork:
    """Count a pass over `tokens` tokens of examples whose mean lengths are `source` and `target`."""
    examples = tokens / (source + target)
    attention = shape.attention_flops(source, target)
    moved = examples * _bytes_of_an_example(shape, source, target) + _EMBEDDING_BYTES * shape.rows * shape.hidden
    if not compiled:
        moved = _UNCOMPILED_FACTOR * moved + _UNCOMPILED_WEIGHT_BYTES * shape.parameters
    block_kernels = shape.encoder_layers * _ENCODER_BLOCK_KERNELS + shape.decoder_layers * _DECODER_BLOCK_KERNELS
    return PassWork(
        matmul_flops=examples * (shape.training_flops(source, target) - attention),
        attention_flops=examples * attention,
        element_wise_bytes=moved,
        kernels=block_kernels + _OTHER_KERNELS,
    )


def _bytes_of_an_example(shape: Architecture, source: float, target: float) -> float:
    hidden, wide_outputs = shape.hidden, shape.feed_forward_products - 1
    encoder_block = hidden * (2 * _SUBLAYER_BYTES + _SELF_ATTENTION_BYTES)
    encoder_block += wide_outputs * shape.encoder_feed_forward * _FEED_FORWARD_BYTES
    decoder_block = hidden * (3 * _SUBLAYER_BYTES + _SELF_ATTENTION_BYTES + _CROSS_QUERY_BYTES)
    decoder_block += wide_outputs * shape.decoder_feed_forward * _FEED_FORWARD_BYTES
    by_source_token = shape.encoder_layers * encoder_block + shape.decoder_layers * hidden * _CROSS_KEY_BYTES
    by_target_token = shape.decoder_layers * decoder_block + shape.rows * _LOGIT_BYTES
    return source * by_source_token + target * by_target_token + (source + target) * hidden * _ENDS_BYTES
