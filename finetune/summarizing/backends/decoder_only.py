"""Runs a decoder-only model, such as Llama or Qwen, with the same search as an encoder-decoder."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.backends.answers import with_any_problem
from finetune.summarizing.backends.seq2seq import Seq2SeqBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.model.prompt import stored_prompt
from gapsum.model.search.decoding import Decoding
from tokenizer.prompts.prompted_tokenizer import PromptedTokenizer


class DecoderOnlyBackend(Seq2SeqBackend):
    """Marks the answers that are cut off or empty, since such a model often writes labels for a smaller one."""

    documents_per_batch = {"cpu": 16, "cuda": 256}  # noqa: RUF012

    def _load_tokenizer(self) -> PromptedTokenizer:
        """Return the tokenizer. A model that gapsum has trained, and so has a stored prompt, answers at once."""
        return PromptedTokenizer(self.model, may_reason=stored_prompt(self.model) is None)

    def _build_network(self, positions: int, target_tokens: int) -> Any:
        """Return the network in the precision that it will run in, since such a model may not fit in fp32."""
        import torch

        from gapsum.model.causal.spec import CausalSpec

        dtype = torch.bfloat16 if self.settings.precision == "bf16" else torch.float32
        return CausalSpec(None, self.model.folder_with_weights, dropout=0, label_smoothing=0, dtype=dtype).network()

    def _grow_positions(self, decoding: Decoding) -> None:
        """Do nothing, since the model was loaded with all the positions that it has."""

    def _run_network(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        documents, documents_to_check = itertools.tee(documents)
        summaries = super()._run_network(network, decoding, documents, settings)
        for summary, document in zip(summaries, documents_to_check, strict=True):
            yield with_any_problem(summary) if document.strip() else summary
