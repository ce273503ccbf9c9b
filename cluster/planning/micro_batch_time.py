"""Counts the work in one micro-batch's forward and backward pass, and estimates how long a device takes for it."""

from dataclasses import dataclass

from gapsum.model.architecture import Architecture

# The shares of its peak FLOP/s that a device is assumed to reach. See docs/reference/performance.md.
MATMUL_EFFICIENCY = 0.657
ATTENTION_EFFICIENCY = 0.065
# A kernel takes this long however little it does, even as a node of a CUDA graph.
KERNEL_SECONDS = 2e-6

# All that follows was counted in the rehearsal of `large`, whose test holds these numbers to its own counts.

# Element-wise kernels move these bytes for each token and feature.
_SUBLAYER_BYTES = 30  # Each sublayer has a norm, a dropout and a residual sum.
_SELF_ATTENTION_BYTES = 16
_FEED_FORWARD_BYTES = 12
_CROSS_QUERY_BYTES = 2  # Cross-attention does this for each target token,
_CROSS_KEY_BYTES = 18  # and this for each source token.
_INPUT_AND_OUTPUT_BYTES = 230  # This is for the embedding and the last norm.
# They move these for each logit of a target token, and in every micro-batch for each weight of the embedding matrix.
_LOGIT_BYTES = 4
_EMBEDDING_WEIGHT_BYTES = 16
# Without the compiler they move so many times the bytes, and add each weight's gradient to the sum separately.
_UNCOMPILED_FACTOR = 2.65
_UNCOMPILED_WEIGHT_BYTES = 10

_ENCODER_BLOCK_KERNELS = 50
_DECODER_BLOCK_KERNELS = 82
_OTHER_KERNELS = 100


@dataclass(frozen=True)
class DeviceRates:
    """Holds what one device does in a second."""

    matmul_flops: float
    attention_flops: float
    memory_bytes: float
    kernels: float

    def scaled(self, factor: float) -> "DeviceRates":
        """Return the rates of a device that is `factor` times as fast in everything."""
        return DeviceRates(**{name: factor * rate for name, rate in vars(self).items()})


@dataclass(frozen=True)
class MicroBatchWork:
    """Holds the work in one forward and backward pass."""

    matmul_flops: float
    attention_flops: float
    element_wise_bytes: float
    kernels: int

    def seconds(self, rates: DeviceRates) -> float:
        """Return the time that a device with these rates takes."""
        arithmetic = self.matmul_flops / rates.matmul_flops + self.attention_flops / rates.attention_flops
        return arithmetic + self.element_wise_bytes / rates.memory_bytes + self.kernels / rates.kernels


def micro_batch_work(
    shape: Architecture, source: float, target: float, tokens: float, compiled: bool
) -> MicroBatchWork:
    """Count the work in a micro-batch of `tokens` tokens, whose examples have mean lengths `source` and `target`."""
    examples = tokens / (source + target)
    attention_flops = shape.attention_flops(source, target)
    embedding_bytes = _EMBEDDING_WEIGHT_BYTES * shape.vocab_size * shape.hidden
    element_wise_bytes = examples * _element_wise_bytes(shape, source, target) + embedding_bytes
    if not compiled:
        element_wise_bytes = _UNCOMPILED_FACTOR * element_wise_bytes + _UNCOMPILED_WEIGHT_BYTES * shape.parameters
    block_kernels = shape.encoder_layers * _ENCODER_BLOCK_KERNELS + shape.decoder_layers * _DECODER_BLOCK_KERNELS
    return MicroBatchWork(
        matmul_flops=examples * (shape.training_flops(source, target) - attention_flops),
        attention_flops=examples * attention_flops,
        element_wise_bytes=element_wise_bytes,
        kernels=block_kernels + _OTHER_KERNELS,
    )


def _element_wise_bytes(shape: Architecture, source: float, target: float) -> float:
    """Return the bytes that element-wise kernels move for one example with these lengths."""
    hidden = shape.hidden
    up_projections = shape.feed_forward_matmuls - 1  # A gated feed-forward layer has two.
    encoder_block = hidden * (2 * _SUBLAYER_BYTES + _SELF_ATTENTION_BYTES)
    encoder_block += up_projections * shape.encoder_feed_forward * _FEED_FORWARD_BYTES
    decoder_block = hidden * (3 * _SUBLAYER_BYTES + _SELF_ATTENTION_BYTES + _CROSS_QUERY_BYTES)
    decoder_block += up_projections * shape.decoder_feed_forward * _FEED_FORWARD_BYTES
    per_source_token = shape.encoder_layers * encoder_block + shape.decoder_layers * hidden * _CROSS_KEY_BYTES
    per_target_token = shape.decoder_layers * decoder_block + shape.vocab_size * _LOGIT_BYTES
    per_token = hidden * _INPUT_AND_OUTPUT_BYTES
    return source * per_source_token + target * per_target_token + (source + target) * per_token
