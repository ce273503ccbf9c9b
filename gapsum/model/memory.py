"""This module estimates the memory that training takes on one rank. It needs no torch.

    peak = the runtime + the fixed bytes + the tokens of a micro-batch * the activations of one token

The micro-batch size and the ZeRO stage are chosen from that estimate.
"""

import dataclasses
from dataclasses import dataclass

# The loss holds this many logits at a time. With fewer, its matmuls would be limited by memory bandwidth.
LOGITS_PER_CHUNK = {"cpu": 48_000_000, "cuda": 400_000_000}
# DeepSpeed exchanges this many values at a time, and in stage 3 it keeps as many weights gathered.
DEEPSPEED_BUFFER_ELEMENTS = 100_000_000
OUT_OF_MEMORY_MESSAGE = (
    "The GPU has too little memory, and smaller micro-batches do not help. Check that no other program is using it, "
    "or continue with --activation-checkpointing, --offload or a larger GPU."
)

# Larger micro-batches are no faster.
_MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 65536}
_MIN_MICRO_BATCH_TOKENS = 256
# A ZeRO stage fits if it leaves room for micro-batches of this size. Smaller ones leave a GPU waiting for the host.
_EFFICIENT_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
# The rest is left for fragmentation, for the runtime's own buffers, and on a CPU for other programs.
_USABLE_FRACTION = {"cpu": 0.6, "cuda": 0.8}
# This is what Python and torch take on a CPU, and the CUDA context and NCCL on a GPU.
_RUNTIME_BYTES = {"cpu": 400_000_000, "cuda": 1_500_000_000}
_FP32_BYTES = 4
_BF16_BYTES = 2


def halve_micro_batch(tokens: int) -> int | None:
    """Return the micro-batch size to try after `tokens` ran out of memory, or None if no smaller one is worthwhile."""
    return tokens // 2 if tokens > _MIN_MICRO_BATCH_TOKENS else None


@dataclass(frozen=True)
class HardwareLayout:
    """A layout holds all facts about the hardware, and all choices about its use, that affect memory."""

    device: str  # "cpu" or "cuda"
    memory_bytes: int  # per rank
    ranks: int
    zero_stage: int
    bf16: bool
    offload: bool
    activation_checkpointing: bool
    optimizer: str

    @property
    def accumulates_locally(self) -> bool:
        """Return whether each rank accumulates its whole gradient in fp32, without DeepSpeed and without its peers."""
        return self.zero_stage == 0 or (self.zero_stage == 1 and self.bf16 and not self.offload)

    @property
    def compute_bytes(self) -> int:
        """Return the size of one value in the dtype that the forward and the backward pass compute in."""
        return _BF16_BYTES if self.bf16 else _FP32_BYTES


@dataclass(frozen=True)
class MemoryFootprint:
    """A footprint counts the values that training a model must hold. Its methods turn those counts into bytes."""

    # Only the trained parameters count here.
    parameters: int
    # This many of them are in the embedding matrix, whose gradient the loss holds in a buffer of its own.
    embedding_parameters: int
    # One token passes through this many blocks.
    blocks: int
    hidden: int
    # A block saves this many values per token for the backward pass.
    activations_per_block: int
    # Where attention is not fused, a block also saves this many attention weights per token.
    attention_weights: int
    # This is 0 for a model whose loss is chunked, since the chunk's size does not depend on the micro-batch.
    logits_per_token: int = 0
    # This is False where the model has no fused attention, or where that kernel has failed its check.
    can_fuse_attention: bool = True
    # Every rank holds all frozen weights, in fp32.
    frozen_parameters: int = 0
    # On a CPU, micro-batches of more tokens are no faster.
    max_cpu_tokens: int = _MAX_MICRO_BATCH_TOKENS["cpu"]

    def with_lora(self, rank: int) -> "MemoryFootprint":
        """Return the footprint with these weights frozen, and with an estimate of the size of their adapters."""
        block_parameters = self.parameters - self.embedding_parameters
        # A block's average matrix is [hidden, 2 hidden], so it has 2 hidden² weights and its adapter has 3 hidden rank.
        adapter_parameters = block_parameters * rank * 3 // (2 * self.hidden)
        return dataclasses.replace(self, parameters=adapter_parameters, frozen_parameters=self.parameters)

    def peak_bytes(self, layout: HardwareLayout, tokens: int) -> int:
        """Return the peak memory of a rank that trains on micro-batches of so many tokens."""
        return _RUNTIME_BYTES[layout.device] + self.fixed_bytes(layout) + tokens * self.bytes_per_token(layout)

    def micro_batch_tokens(self, layout: HardwareLayout) -> int:
        """Return the largest worthwhile micro-batch that is expected to fit, or the smallest if none is."""
        free_bytes = layout.memory_bytes * _USABLE_FRACTION[layout.device] - self.fixed_bytes(layout)
        tokens = int(free_bytes / self.bytes_per_token(layout))
        tokens -= tokens % _MIN_MICRO_BATCH_TOKENS
        return max(_MIN_MICRO_BATCH_TOKENS, min(tokens, self._max_tokens(layout)))

    def _max_tokens(self, layout: HardwareLayout) -> int:
        return self.max_cpu_tokens if layout.device == "cpu" else _MAX_MICRO_BATCH_TOKENS[layout.device]

    def lowest_fitting_stage(self, layout: HardwareLayout) -> int:
        """Return the lowest ZeRO stage that fits, from the layout's upwards, or else the one that needs least."""
        if layout.ranks == 1:  # There is nothing to shard over.
            return layout.zero_stage
        candidates = [dataclasses.replace(layout, zero_stage=stage) for stage in range(layout.zero_stage, 4)]
        efficient_tokens = min(_EFFICIENT_MICRO_BATCH_TOKENS[layout.device], self._max_tokens(layout))
        for candidate in candidates:
            if self.micro_batch_tokens(candidate) >= efficient_tokens:
                return candidate.zero_stage
        return min(candidates, key=self.fixed_bytes).zero_stage

    def fixed_bytes(self, layout: HardwareLayout) -> int:
        """Return the memory that does not depend on the size of the micro-batch."""
        trained_state = int(self.parameters * _bytes_per_parameter(layout))
        frozen_weights = self.frozen_parameters * _FP32_BYTES
        return trained_state + frozen_weights + self._loss_bytes(layout) + self._deepspeed_buffer_bytes(layout)

    def _loss_bytes(self, layout: HardwareLayout) -> int:
        """Return the size of the buffers of the chunked cross-entropy."""
        embedding_gradient = self.embedding_parameters * _FP32_BYTES
        # The padded embedding matrix, and one chunk's part of its gradient, are both in the compute dtype.
        embedding_copies = 2 * self.embedding_parameters * layout.compute_bytes
        vocab_size = self.embedding_parameters // self.hidden
        logits_of_largest_micro_batch = vocab_size * self._max_tokens(layout) // 2  # Half are targets.
        logits = min(LOGITS_PER_CHUNK[layout.device], logits_of_largest_micro_batch)
        bytes_per_logit = 8 if layout.bf16 else 4  # bf16 logits are also copied to fp32 for the softmax.
        return embedding_gradient + embedding_copies + logits * bytes_per_logit

    def _deepspeed_buffer_bytes(self, layout: HardwareLayout) -> int:
        """Return the size of the buffers in which DeepSpeed communicates."""
        if layout.accumulates_locally:
            return 0
        buffers = 3 if layout.zero_stage == 3 else 2  # Stage 3 also gathers weights ahead of their use.
        return buffers * _FP32_BYTES * min(self.parameters, DEEPSPEED_BUFFER_ELEMENTS)

    def bytes_per_token(self, layout: HardwareLayout) -> int:
        """Return the memory that each token of a micro-batch takes for its activations."""
        one_block = self.activations_per_block * layout.compute_bytes
        if layout.bf16:  # The residual stream stays in fp32, and each of the three sublayers saves it.
            one_block += 3 * self.hidden * (_FP32_BYTES - _BF16_BYTES)
        has_fused_attention = self.can_fuse_attention and layout.device == "cuda" and layout.bf16
        if not has_fused_attention:
            one_block += self.attention_weights * _FP32_BYTES

        if layout.activation_checkpointing:
            block_inputs = self.blocks * self.hidden * _FP32_BYTES
            saved_activations = block_inputs + one_block  # One block at a time is recomputed.
        else:
            saved_activations = self.blocks * one_block
        activation_gradients = one_block  # The backward pass works on one block at a time.
        logits = self.logits_per_token * 3 * _FP32_BYTES  # They come with their log-softmax and their gradient.
        return saved_activations + activation_gradients + logits


def _bytes_per_parameter(layout: HardwareLayout) -> float:
    """Return what one rank holds for each trained parameter: copies of its weight and gradient, and optimizer state."""
    master_weight = _FP32_BYTES
    compute_weight = layout.compute_bytes
    gradient_sum = _FP32_BYTES
    # Adafactor's factored state is negligible. AdamW has two moments. Muon has one, and as much again while it works.
    optimizer_state = 0 if layout.optimizer == "adafactor" else 2 * _FP32_BYTES

    if layout.zero_stage == 0:
        unsharded = master_weight + gradient_sum + optimizer_state
        return unsharded + compute_weight if layout.bf16 else unsharded

    if layout.accumulates_locally:
        # A rank's shard has the gradient's sum over all ranks, and a copy of the weights that it sends to the others.
        sharded = master_weight + gradient_sum + compute_weight + optimizer_state
        return compute_weight + gradient_sum + sharded / layout.ranks

    # In all remaining cases, DeepSpeed holds the state.
    if layout.offload and layout.device != "cpu":
        sharded = gradient_sum
    else:
        gradient_for_optimizer = _FP32_BYTES
        sharded = master_weight + gradient_sum + gradient_for_optimizer + optimizer_state

    working_copies: float
    if layout.zero_stage == 1:
        compute_gradient = layout.compute_bytes
        working_copies = compute_weight + compute_gradient + gradient_sum
    elif layout.zero_stage == 2:
        working_copies = compute_weight
    else:
        working_copies = compute_weight / layout.ranks
        if not layout.activation_checkpointing:  # The gathered weights are then kept for the backward pass.
            working_copies += compute_weight
    return sharded / layout.ranks + working_copies
