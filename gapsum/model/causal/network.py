"""`CausalNetwork` runs any decoder-only model of transformers through its own forward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor

from gapsum.model.batches.packing import PackedBatch, PackedSequences
from gapsum.model.batches.pair import Tokens
from gapsum.model.causal.decoding import CachedSteps, UncachedSteps, logits_at
from gapsum.model.causal.sequences import join
from gapsum.model.losses.cross_entropy import token_losses
from gapsum.model.search.beams import DecoderState
from gapsum.model.stock.network import TransformersNetwork

# These types have no cache that can be reordered, or with their cache a padded prompt gives other logits.
_TYPES_WITHOUT_CACHE = {"dory", "minimax", "moshi", "openai-gpt", "recurrent_gemma", "rwkv", "xlstm"}


class CausalNetwork(TransformersNetwork):
    """This network wraps a model from `AutoModelForCausalLM`, for which it pads the batch."""

    beams_share_source = False

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each label without a gradient."""
        whole, predicting = join(batch)
        # The padding follows the tokens, so a causal model needs no mask to ignore it.
        padded_indices = whole.example[predicting] * whole.longest + whole.positions[predicting]
        logits = logits_at(self.model, padded_indices, input_ids=whole.padded(whole.tokens))
        losses = token_losses(logits, None, batch.labels, self._active_smoothing, None)
        return losses.sum(), losses.detach()

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> DecoderState:
        """Return the decoder as it stands before the first token of the prompts' summaries."""
        prompts = PackedSequences.of(sources).to(next(self.parameters()).device)
        if self.model.config.model_type in _TYPES_WITHOUT_CACHE:
            return UncachedSteps(self.model, prompts)
        return CachedSteps(self.model, prompts)

    def kv_cache_values_per_token(self) -> int:
        """Return the size of a cache in which no heads share their keys. It leaves room for a recurrent state too."""
        config = self.model.config.get_text_config()
        return int(2 * config.num_hidden_layers * self.model.get_input_embeddings().embedding_dim)

    def adaptable_layers(self) -> list[str]:
        """Return the linear layers for LoRA. Mamba reads two weights without calling their layers, past any adapter."""
        layers = super().adaptable_layers()
        mixers = [name for name, module in self.named_modules() if "Mamba" in type(module).__name__]
        fused_layers = {f"{mixer}.{layer}" for mixer in mixers for layer in ("dt_proj", "out_proj")}
        return [name for name in layers if name not in fused_layers]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the network as `to` or `bfloat16` asks, but keep the rotary frequencies in fp32.

        Rounded to bf16, they could turn a key at position 1,000 by a whole radian too much or too little.
        """
        frequencies = {buffer for name, buffer in self.named_buffers() if name.endswith("inv_freq")}

        @functools.cache  # torch would otherwise untie the frozen embeddings of LoRA, which are buffers.
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if tensor in frequencies else converted

        return super()._apply(convert, recurse)
