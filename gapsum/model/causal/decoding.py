"""Any decoder-only model decodes one token at a time here, through its own forward pass.

Each beam has a row of its own, with a copy of its prompt. The first step reads the prompts, and ignores its tokens.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import PackedSequences

# transformers has given the cache these names, as an argument and as an output.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def run_with_logits_at(model: Any, indices: Tensor, **inputs: Any) -> Any:
    """Run the model, with an LM head that sees only the states at `indices` of the flattened [rows, length].

    The output's logits are [1, indices, vocabulary], and are scaled or capped in the model's own way.
    """

    def select_states(lm_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0].flatten(0, 1).index_select(0, indices)[None]

    with model.get_output_embeddings().register_forward_pre_hook(select_states):
        return model(**inputs, return_dict=True)


def logits_at(model: Any, indices: Tensor, input_ids: Tensor) -> Tensor:
    """Return the logits [indices, vocabulary] at `indices` of the flattened `input_ids`, without a cache."""
    return run_with_logits_at(model, indices, input_ids=input_ids, use_cache=False).logits[0]


class CachedSteps:
    """This decoder pads the prompts on the left and keeps the model's own cache, as transformers' `generate` does."""

    def __init__(self, model: Any, prompts: PackedSequences) -> None:
        self.device = prompts.tokens.device
        self._model = model
        arguments = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in arguments
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), "cache")
        self._cache: Any = None
        is_token = prompts.attention_mask().flip(1)
        self._tokens = torch.zeros_like(is_token, dtype=torch.long).masked_scatter(is_token, prompts.tokens)
        self._attention_mask = is_token.long()  # Like the tokens, this is [rows, length].

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits, [beams, vocabulary], of the token that follows each beam's newest in `tokens`."""
        is_first_step = self._cache is None
        if not is_first_step:
            self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
            self._attention_mask = nn.functional.pad(self._attention_mask, (0, 1), value=1)
        state = {"attention_mask": self._attention_mask, self._cache_name: self._cache}
        if self._takes_positions:
            state["position_ids"] = (self._attention_mask.cumsum(1) - 1).clamp(min=0)
        inputs = self._model.prepare_inputs_for_generation(
            self._tokens,
            next_sequence_length=None if is_first_step else 1,
            is_first_iteration=is_first_step,
            use_cache=True,
            **state,
        )
        inputs.pop("logits_to_keep", None)
        rows, length = inputs["input_ids"].shape
        last_tokens = torch.arange(length - 1, rows * length, length, device=self.device)
        output = run_with_logits_at(self._model, last_tokens, **inputs)
        self._cache = output[self._cache_name]
        return output.logits[0]

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from the beams in `rows`."""
        self._cache.reorder_cache(rows)
        self._tokens = self._tokens[rows]
        self._attention_mask = self._attention_mask[rows]


class UncachedSteps:
    """This decoder reads each whole sequence again at every step, for a model whose cache cannot serve a search."""

    def __init__(self, model: Any, prompts: PackedSequences) -> None:
        self.device = prompts.tokens.device
        self._model = model
        self._tokens = prompts.padded(prompts.tokens)  # [rows, length], with the padding on the right
        self._lengths = prompts.boundaries.diff().long()
        self._has_begun = False

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits, [beams, vocabulary], of the token that follows each beam's newest in `tokens`."""
        if self._has_begun:
            self._tokens = nn.functional.pad(self._tokens, (0, 1)).scatter(1, self._lengths[:, None], tokens[:, None])
            self._lengths = self._lengths + 1
        self._has_begun = True
        rows, length = self._tokens.shape
        row_starts = torch.arange(rows, device=self.device) * length
        return logits_at(self._model, row_starts + self._lengths - 1, self._tokens)

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from the beams in `rows`."""
        self._tokens = self._tokens[rows]
        self._lengths = self._lengths[rows]
