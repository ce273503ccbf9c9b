"""Every model family implements these two interfaces, through which training and decoding use it.

A `Network` is the `nn.Module` with the weights. A `ModelSpec` builds and saves that network, and makes its
micro-batches. `family.py` lists the families.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.chunking import Chunking
from gapsum.model.batches.packing import PackedBatch, PackedSequences
from gapsum.model.batches.pair import TokenizedPair, Tokens
from gapsum.model.memory import MemoryFootprint
from gapsum.model.search.beams import DecoderState

# Before decoding, the encoder reads this many tokens at a time. A CPU is no faster on more, and small groups need
# little padding.
_ENCODER_BATCH_TOKENS = {"cpu": 768, "cuda": 16_384}


class Network(nn.Module, ABC):
    """A network is a model with its weights. Calling it on a micro-batch returns the loss."""

    # `forward` also reports the loss of the tokens whose entry in `PackedBatch.parts` is 1, 2 and so on up to this.
    loss_parts = 0
    # If set, the encoder reads a long source in overlapping chunks. A network without an encoder has None.
    chunking: Chunking | None = None
    # Whether a document's beams share the keys and values of its source. Otherwise each beam has a copy.
    beams_share_source = True

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return the loss, summed over a micro-batch from `ModelSpec.micro_batches`.

        With `loss_parts`, the result is [1 + loss_parts]: the total, and then each part's sum without a gradient.
        """
        total, token_losses = self.losses(batch)
        if not self.loss_parts:
            return total
        part_numbers = torch.arange(1, self.loss_parts + 1, device=token_losses.device)
        is_in_part = batch.parts == part_numbers[:, None]  # [loss_parts, target tokens]
        target_losses = token_losses[: len(batch.parts)]  # The losses of masked source tokens come after these.
        part_losses = (target_losses * is_in_part).sum(1)
        return torch.cat([total[None], part_losses])

    @abstractmethod
    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each label without a gradient.

        There is no label smoothing in eval mode, so a label's loss is then its negative log probability.
        """

    @abstractmethod
    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> DecoderState:
        """Return the decoder as it stands before the first token of the sources' summaries."""

    @abstractmethod
    def kv_cache_values_per_token(self) -> int:
        """Return how many values the decoder's key-value cache holds for one token, over all layers."""

    def adaptable_layers(self) -> list[str]:
        """Return the names of the linear layers that LoRA adapts."""
        return [name for name, module in self.named_modules() if isinstance(module, nn.Linear)]


class EncoderDecoderNetwork(Network):
    """This network reads its source with an encoder, to whose states the decoder attends."""

    # Set this for an encoder whose result depends on the padding, and so would depend on the rest of the batch.
    encodes_documents_alone = False

    @abstractmethod
    def encode(self, source: PackedSequences) -> Tensor:
        """Run the encoder on each whole example, and return [source tokens, hidden]."""

    def encode_with_chunking(self, source: PackedSequences) -> Tensor:
        """Return the states that the decoder attends to, [source tokens, hidden]. Long sources are read in chunks."""
        if self.chunking is None or source.longest <= self.chunking.tokens:
            return self.encode(source)
        chunks, kept_states = self.chunking.split(source)
        return self.encode(chunks).index_select(0, kept_states)

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> DecoderState:
        """Encode the documents, and return the decoder as it stands before the first token of their summaries."""
        device = next(self.parameters()).device
        if self.encodes_documents_alone:
            group_size = 1
        else:
            longest = max(len(source) for source in sources)
            group_size = max(_ENCODER_BATCH_TOKENS[device.type] // longest, 1)
        groups = (
            PackedSequences.of(sources[start : start + group_size]) for start in range(0, len(sources), group_size)
        )
        encoder_states = torch.cat([self.encode_with_chunking(group.to(device)) for group in groups])
        return self._start_decoder(PackedSequences.of(sources).to(device), encoder_states)

    @abstractmethod
    def _start_decoder(self, source: PackedSequences, encoder_states: Tensor) -> DecoderState:
        """Return a decoder with an empty cache that attends to `encoder_states`, [source tokens, hidden]."""


class ModelSpec(ABC):
    """A spec knows how to build, feed and save one model. `Family.spec` makes it, and describes its arguments."""

    # peft loads the model's adapters with the class for this task.
    peft_task_type = "SEQ_2_SEQ_LM"
    # Whether the linear layers store their weights as [inputs, outputs], as GPT-2's do.
    has_transposed_weights = False

    @abstractmethod
    def network(self) -> Network:
        """Return the network on the CPU and in fp32, with the pretrained weights or else newly initialized."""

    @abstractmethod
    def network_for_training(self, *, resuming: bool, recompute: bool) -> Network:
        """Return the network, prepared for training. `recompute` turns activation checkpointing on.

        When `resuming`, the weights may be left uninitialized, since a checkpoint will overwrite them.
        """

    @abstractmethod
    def transformers_name(self, name: str) -> str:
        """Return the name that transformers gives to one of the network's tensors."""

    @abstractmethod
    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write a checkpoint's weights as a model that transformers loads.

        Write all other files first: this ends with the config, which marks the folder as complete.
        """

    @abstractmethod
    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Split the examples into micro-batches that keep to the budget."""

    @abstractmethod
    def training_flops(self, source_length: int, target_length: int) -> float:
        """Return the FLOPs of the forward and the backward pass for one example."""

    @abstractmethod
    def footprint(self, input_tokens: int) -> MemoryFootprint:
        """Return the sizes from which memory is estimated, for sources of up to `input_tokens` tokens."""
