"""How much memory training takes, and so how large a micro-batch may be. Needs no torch."""

import dataclasses
from dataclasses import dataclass

# What the loss holds at once. Fewer would make its products with the table wait for memory.
LOGITS_AT_ONCE = {"cpu": 48_000_000, "cuda": 400_000_000}
# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 4096, "cuda": 65536}
_LEAST_TOKENS = 256
# The rest is for fragmentation, the runtime's own buffers, and on a CPU for other programs.
_USABLE_SHARE = {"cpu": 0.6, "cuda": 0.8}
# Python and torch, or the CUDA context and NCCL.
_RUNTIME_BYTES = {"cpu": 400_000_000, "cuda": 1_500_000_000}
# A stage fits if it leaves room for micro-batches of this size. Smaller ones would leave a GPU waiting for the host.
_FITTING_TOKENS = {"cpu": 1024, "cuda": 4096}
# What DeepSpeed exchanges, or in stage 3 keeps gathered, at once.
DEEPSPEED_BUFFER_NUMBERS = 100_000_000
TOO_LITTLE_MEMORY = (
    "The GPU has too little memory, and smaller micro-batches do not help. See that no other program is using it, "
    "or continue with --activation-checkpointing, --offload or a larger GPU."
)


def smaller_than(tokens: int) -> int | None:
    """The micro-batch to try after one that did not fit, if any is worth trying."""
    return tokens // 2 if tokens > _LEAST_TOKENS else None


@dataclass(frozen=True)
class HardwareLayout:
    """Everything about the hardware and the way it is used that bears on memory."""

    device: str  # "cpu" or "cuda"
    memory_bytes: int  # for each rank
    ranks: int
    zero_stage: int
    bf16: bool
    offload: bool
    activation_checkpointing: bool
    optimizer: str

    @property
    def has_local_passes(self) -> bool:
        """Whether each rank sums its own whole gradient in fp32, so that a pass needs neither DeepSpeed nor a peer."""
        return self.zero_stage == 0 or (self.zero_stage == 1 and self.bf16 and not self.offload)


@dataclass(frozen=True)
class Footprint:
    """A model's needs, counted in numbers."""

    parameters: int
    table: int  # the embedding table, whose gradient the loss holds apart
    blocks: int  # that one token passes
    hidden: int
    kept_by_block: int  # for each token, until the backward pass
    attention_weights: int  # the same, in addition, where attention is not fused
    logits_by_token: int = 0  # for models that do not chunk their loss
    fusable: bool = True  # False where there is no fused attention, or it has failed
    frozen: int = 0  # weights that are not trained, of which every rank holds all

    def fixed_bytes(self, layout: HardwareLayout) -> int:
        """Weights, gradients, optimizer state and the loss's buffers."""
        working = 2 if layout.bf16 else 4
        # Muon has one moment, and needs as much again while it works.
        moments = 0 if layout.optimizer == "adafactor" else 8
        if layout.zero_stage == 0:
            each: float = 4 + 4 + moments + (2 if layout.bf16 else 0)
        elif layout.has_local_passes:
            # A rank's shards: the master weights, their summed gradients, and their copy that is sent to the others.
            each = working + 4 + (4 + 4 + working + moments) / layout.ranks
        else:
            on_device = not layout.offload or layout.device == "cpu"
            # Master weights, summed gradients, and their copy that the optimizer gets.
            sharded = (4 + 4 + 4 + moments) / layout.ranks if on_device else 4 / layout.ranks
            # In stage 3, the backward pass keeps the gathered weights unless it recomputes the blocks.
            gathered = working * (not layout.activation_checkpointing) + working / layout.ranks
            each = sharded + {1: 2 * working + 4, 2: working, 3: gathered}[layout.zero_stage]
        logits = min(LOGITS_AT_ONCE[layout.device], self.table // self.hidden * _MOST_TOKENS[layout.device] // 2)
        loss = self.table * (4 + 2 * working) + logits * (8 if layout.bf16 else 4)
        # Stage 3 also gathers weights ahead of their use.
        buckets = 0 if layout.has_local_passes else 3 if layout.zero_stage == 3 else 2
        return (
            int(self.parameters * each)
            + 4 * self.frozen
            + loss
            + buckets * 4 * min(self.parameters, DEEPSPEED_BUFFER_NUMBERS)
        )

    def bytes_by_token(self, layout: HardwareLayout) -> int:
        fused = self.fusable and layout.device == "cuda" and layout.bf16
        # In bf16 the residual stream, three times in each block, stays in fp32.
        block = (self.kept_by_block + 3 * self.hidden) * 2 if layout.bf16 else self.kept_by_block * 4
        block += 0 if fused else self.attention_weights * 4
        kept = block + self.blocks * self.hidden * 4 if layout.activation_checkpointing else block * self.blocks
        return kept + block + self.logits_by_token * 12

    def peak_bytes(self, layout: HardwareLayout, tokens: int) -> int:
        return _RUNTIME_BYTES[layout.device] + self.fixed_bytes(layout) + tokens * self.bytes_by_token(layout)

    def micro_batch_tokens(self, layout: HardwareLayout) -> int:
        free = layout.memory_bytes * _USABLE_SHARE[layout.device] - self.fixed_bytes(layout)
        fitting = int(free / self.bytes_by_token(layout)) // 256 * 256
        return max(_LEAST_TOKENS, min(fitting, _MOST_TOKENS[layout.device]))

    def fitting_stage(self, layout: HardwareLayout) -> int:
        """The lowest ZeRO stage, from the layout's own up, that fits. If none does, the one that needs least."""
        if layout.ranks == 1:  # There is nothing to shard over.
            return layout.zero_stage
        options = [dataclasses.replace(layout, zero_stage=stage) for stage in range(layout.zero_stage, 4)]
        fitting = (it for it in options if self.micro_batch_tokens(it) >= _FITTING_TOKENS[layout.device])
        return next(fitting, min(options, key=self.fixed_bytes)).zero_stage
