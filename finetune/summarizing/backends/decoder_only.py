"""Runs a decoder-only model, such as Llama or Qwen, with the same search as an encoder-decoder."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.backends.answers import with_any_problem
from finetune.summarizing.backends.seq2seq import Seq2SeqBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.model.search.decoding import Decoding


class DecoderOnlyBackend(Seq2SeqBackend):
    """Marks the answers that are cut off or empty, since such a model often writes labels for a smaller one."""

    documents_per_batch = {"cpu": 16, "cuda": 256}  # noqa: RUF012

    def _grow_positions(self, decoding: Decoding) -> None:
        """Do nothing, since the model was loaded with all the positions that it has."""

    def _run_network(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        documents, documents_to_check = itertools.tee(documents)
        summaries = super()._run_network(network, decoding, documents, settings)
        for summary, document in zip(summaries, documents_to_check, strict=True):
            yield with_any_problem(summary) if document.strip() else summary
