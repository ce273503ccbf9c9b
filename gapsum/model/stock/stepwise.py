"""A transformers encoder-decoder, one token at a time, through its own forward pass and cache."""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from gapsum.model.batches.packing import Packed

# Where the attention to the source is known to treat all its queries alike: the end of that module's name.
_SOURCE_ATTENTION = {
    **dict.fromkeys(("bart", "mbart", "marian"), ".encoder_attn"),
    **dict.fromkeys(("t5", "mt5"), ".EncDecAttention"),
}


@dataclass
class EncoderOutput(BaseModelOutput):
    """The encoder's states as any model takes them. Mixtures of experts also read `router_logits`."""

    router_logits: None = None


class TransformersSteps:
    """In the kinds of model above, a document's beams share its keys and values. In others each has a copy."""

    def __init__(self, model: Any, source: Packed, memory: Tensor) -> None:
        self._model, self.device = model, memory.device
        suffix = _SOURCE_ATTENTION.get(model.config.model_type)
        self._shared = [module for name, module in model.named_modules() if suffix and name.endswith(suffix)]
        # transformers renamed this argument within version 5.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        # This one grows to the decoder's depth. ProphetNet would make its own as deep as the encoder.
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._memory, self._mask = source.padded(memory), source.visible().long()
        if self._shared:  # A mask of four dimensions reaches the attention as it is.
            hidden = self._mask[:, None, None] == 0
            self._mask = self._memory.new_zeros(hidden.shape, dtype=model.dtype).masked_fill(hidden, -torch.inf)

    def logits(self, tokens: Tensor) -> Tensor:
        with contextlib.ExitStack() as hooks:
            for module in self._shared:
                hooks.enter_context(module.register_forward_pre_hook(self._beams_as_queries, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._beams_as_rows))
            output = self._model(
                encoder_outputs=EncoderOutput(self._memory),
                attention_mask=self._mask,
                decoder_input_ids=tokens[:, None],
                use_cache=True,
                return_dict=True,
                **{self._cache_name: self._cache},
            )
        return output.logits[:, -1]

    def _beams_as_queries(
        self, _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """[rows, 1, hidden] to [documents, beams, hidden]."""
        states = arguments[0] if arguments else named.pop("hidden_states")
        return (states.reshape(len(self._memory), -1, states.shape[-1]), *arguments[1:]), named

    def _beams_as_rows(self, _: nn.Module, __: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        return output[0].reshape(-1, 1, output[0].shape[-1]), *output[1:]

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        self._cache.self_attention_cache.reorder_cache(rows)
        if not self._shared and (documents is not None or len(rows) != len(self._memory)):
            documents = rows
        if documents is not None:
            self._cache.cross_attention_cache.reorder_cache(documents)
            self._memory, self._mask = self._memory[documents], self._mask[documents]
