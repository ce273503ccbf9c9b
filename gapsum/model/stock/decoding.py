"""A transformers encoder-decoder decodes one token at a time, through its own forward pass and its own cache.

In the shapes here, `beams` counts the beams of all documents. They are ordered by document, equally many for each.
"""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from gapsum.model.batches.packing import PackedSequences

# In these types of model, cross-attention is known to treat all its queries alike. Its modules' names end like this.
_CROSS_ATTENTION_SUFFIXES = {
    "bart": ".encoder_attn",
    "mbart": ".encoder_attn",
    "marian": ".encoder_attn",
    "t5": ".EncDecAttention",
    "mt5": ".EncDecAttention",
}


@dataclass
class EncoderOutput(BaseModelOutput):
    """Any model takes the encoder's states in this form. Mixtures of experts also read `router_logits`."""

    router_logits: None = None


class TransformersSteps:
    """This is the decoder that a search drives.

    Where the type of model allows it, a document's beams share the keys and values of its source: hooks present the
    beams to cross-attention as one sequence of queries. In all other models, each beam has a copy.
    """

    def __init__(self, model: Any, source: PackedSequences, encoder_states: Tensor) -> None:
        self.device = encoder_states.device
        self._model = model
        self._shared_cross_attentions = []
        suffix = _CROSS_ATTENTION_SUFFIXES.get(model.config.model_type)
        if suffix:
            self._shared_cross_attentions = [module for name, module in model.named_modules() if name.endswith(suffix)]

        # transformers renamed this argument within version 5.
        self._cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        # This cache grows to the decoder's depth. ProphetNet would make its own as deep as the encoder.
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

        self._encoder_states = source.padded(encoder_states)  # [documents, longest source, hidden]
        self._attention_mask = source.attention_mask().long()
        if self._shared_cross_attentions:
            # transformers passes an additive mask of four dimensions on unchanged, so it can have a row per document.
            is_padding = self._attention_mask[:, None, None] == 0
            zeros = self._encoder_states.new_zeros(is_padding.shape, dtype=model.dtype)
            self._attention_mask = zeros.masked_fill(is_padding, -torch.inf)

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits, [beams, vocabulary], of the token that follows each beam's newest in `tokens`."""
        with contextlib.ExitStack() as hooks:
            for module in self._shared_cross_attentions:
                hooks.enter_context(module.register_forward_pre_hook(self._group_beams, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._ungroup_beams))
            output = self._model(
                encoder_outputs=EncoderOutput(self._encoder_states),
                attention_mask=self._attention_mask,
                decoder_input_ids=tokens[:, None],
                use_cache=True,
                return_dict=True,
                **{self._cache_argument: self._cache},
            )
        return output.logits[:, -1]

    def _group_beams(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Turn cross-attention's input from [beams, 1, hidden] into [documents, their beams, hidden]."""
        states = args[0] if args else kwargs.pop("hidden_states")
        grouped = states.reshape(len(self._encoder_states), -1, states.shape[-1])
        return (grouped, *args[1:]), kwargs

    def _ungroup_beams(self, module: nn.Module, args: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turn cross-attention's output back into [beams, 1, hidden]."""
        states, *other_outputs = output
        return states.reshape(-1, 1, states.shape[-1]), *other_outputs

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from the beams in `rows`, and if `documents` is given, with those documents alone."""
        self._cache.self_attention_cache.reorder_cache(rows)
        if self._shared_cross_attentions:
            if documents is not None:
                self._keep_sources(documents)
        # The copies of one document's source are equal, so they need no reordering while the layout stays the same.
        elif documents is not None or len(rows) != len(self._encoder_states):
            self._keep_sources(rows)

    def _keep_sources(self, indices: Tensor) -> None:
        self._cache.cross_attention_cache.reorder_cache(indices)
        self._encoder_states = self._encoder_states[indices]
        self._attention_mask = self._attention_mask[indices]
