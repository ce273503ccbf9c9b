"""Generates tokens for batches of sources, and says how large a batch the memory allows."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from gapsum.model.device import decoding_mode
from gapsum.model.search.beams import beam_search
from gapsum.model.search.candidates import generate_candidates
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.spec import Network
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.machine import usable_memory

# The most beams in a batch. More would not be faster.
_MAX_ROWS = {"cpu": 64, "cuda": 1024}
# Each beam has its logits and their log-softmax, in fp32.
_BYTES_PER_LOGIT = 8


class TorchSearcher:
    """Runs gapsum's own beam search on a network in torch."""

    def __init__(
        self, network: Network, vocab_size: int, decoding: Decoding, candidates: CandidateSearch | None = None
    ) -> None:
        parameter = next(network.parameters())
        self.device_type = parameter.device.type
        self._network = network
        self._decoding = decoding
        self._candidates = candidates
        self._rows_per_document = candidates.rows if candidates else decoding.beams
        self._memory_budget = _gpu_memory_budget(parameter.device) if parameter.is_cuda else usable_memory() // 8
        self._cache_bytes_per_token = network.kv_cache_values_per_token() * parameter.element_size()
        self._bytes_per_beam = decoding.target_tokens * self._cache_bytes_per_token + _BYTES_PER_LOGIT * vocab_size

    def max_batch_size(self, longest_source: int) -> int:
        """Return how many documents fit into the memory budget, and into the most rows that are of use."""
        source_copies = 1 if self._network.beams_share_source else self._rows_per_document
        source_bytes = source_copies * longest_source * self._cache_bytes_per_token
        bytes_per_document = source_bytes + self._rows_per_document * self._bytes_per_beam
        return min(self._memory_budget // bytes_per_document, _MAX_ROWS[self.device_type] // self._rows_per_document)

    def generate(self, sources: Sequence[list[int]], min_tokens: int) -> list[Any]:
        """Read the sources and run the search. If memory runs out, run each half, and keep later batches smaller."""
        decoding = dataclasses.replace(self._decoding, min_tokens=min_tokens)
        with contextlib.suppress(torch.OutOfMemoryError), decoding_mode(self._network):
            # No variable holds the decoder's KV cache, so it is free again before the halves are tried.
            if self._candidates:
                return generate_candidates(self._network.steps(sources), sources, decoding, self._candidates)
            return beam_search(self._network.steps(sources), len(sources), decoding)

        if len(sources) == 1:
            flag = "--candidates" if self._candidates else "--beams"
            raise JobFailedError(f"The GPU has too little memory for one document. Lower {flag} or --input-tokens.")
        self._memory_budget //= 2
        half = len(sources) // 2
        return self.generate(sources[:half], min_tokens) + self.generate(sources[half:], min_tokens)


def _gpu_memory_budget(device: torch.device) -> int:
    """Return how many bytes a batch may take: a quarter of the GPU, and at most half of what is free.

    Little is free during validation, when training's CUDA graph holds most of the memory.
    """
    free, total = torch.cuda.mem_get_info(device)
    if free < total // 2:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    return min(total // 4, free // 2)
