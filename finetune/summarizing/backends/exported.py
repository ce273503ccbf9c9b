"""A folder of `gapsum export`, in CTranslate2. Only the search differs from that of the model that it was made from."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.models.settings import Decoding
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import refuse
from finetune.summarizing.backends.cublas import gpu_obstacle
from finetune.summarizing.backends.network import NetworkBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.io import formats, storage
from gapsum.io.model_source import EXPORT_FILE, local_folder
from gapsum.runtime.errors import GapsumError, require_extra

# Of a batch: the beams, and the sources' tokens.
_MOST_ROWS, _MOST_TOKENS = {"cpu": 128, "cuda": 512}, {"cpu": 4096, "cuda": 32_768}


class ExportedBackend(NetworkBackend):
    def __init__(self, settings: ModelSettings) -> None:
        require_extra("ctranslate2", "export", f"The export {settings.model}")
        self._export = formats.EXPORT.read(os.path.join(local_folder(settings.model, weights=False), EXPORT_FILE))
        super().__init__(settings)

    def _decoding(self, settings: ModelSettings) -> Decoding:
        for name in ("chunk_tokens", "candidates"):
            refuse(settings, name, "an export")
        if settings.precision != "fp32":
            raise GapsumError(f"--precision does not apply to {settings.model}. `gapsum export --quantize` chose it.")
        decoding, positions = super()._decoding(settings), self._export["positions"]
        if positions and (longest := max(decoding.input_tokens, decoding.target_tokens)) > positions:
            raise GapsumError(
                f"{settings.model} has {positions:,} positions, too few for {longest:,} tokens. "
                "Give the same limit to `gapsum export`."
            )
        return decoding

    @functools.cached_property
    def fallback(self) -> str | None:
        """Raises instead where `--device` asks for the GPU."""
        if not super().local_gpus() or not (obstacle := gpu_obstacle()):
            return None
        if self.settings.device:
            raise GapsumError(f"--device {self.settings.device} cannot run the export: {obstacle}")
        return f"The export runs on the CPU: {obstacle}"

    def local_gpus(self) -> int:
        return 0 if self.fallback else super().local_gpus()

    def _load_model(self, inputs: int, targets: int) -> None:
        import ctranslate2
        import torch

        if self._opening.get("start_token", self._own.start_token) != self._own.start_token:
            raise GapsumError(f"{self.settings.model} writes another language. Give --language to `gapsum export`.")
        try:
            self._model = ctranslate2.Translator(
                self._folder,
                self._device.type,
                device_index=self._device.index or 0,
                intra_threads=torch.get_num_threads(),
            )
        except (RuntimeError, ValueError) as error:
            raise GapsumError(f"The export {self.settings.model} cannot be loaded: {error}") from error
        self._tokens = storage.read_json(os.path.join(self._folder, "shared_vocabulary.json"))
        self._ids = {token: number for number, token in enumerate(self._tokens)}

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        from finetune.models.writer import write_summaries

        decoding = dataclasses.replace(self._decoding(settings), **self._opening)
        searcher = _Searcher(self._model, self._tokens, self._ids, decoding, self._device.type)
        return write_summaries(searcher, self._codec, decoding, documents, long_documents=settings._long_documents)


@dataclasses.dataclass
class _Searcher:
    translator: Any
    tokens: list[str]
    ids: dict[str, int]
    decoding: Decoding
    device_type: str

    def most_documents(self, longest: int) -> int:
        return min(_MOST_ROWS[self.device_type] // self.decoding.beams, _MOST_TOKENS[self.device_type] // longest)

    def outputs(self, sources: Sequence[list[int]], least_tokens: int) -> list[list[int]]:
        results = self.translator.translate_batch(
            [named(self.tokens, source) for source in sources],
            target_prefix=None if (it := self.decoding.forced_first) is None else [[self.tokens[it]]] * len(sources),
            **search_options(self.decoding, self.tokens) | {"min_decoding_length": least_tokens},
        )
        return [[self.ids[token] for token in self._best(result)] for result in results]

    def _best(self, result: Any) -> list[str]:
        """CTranslate2 divides by length^alpha. For the paper's penalty, its finished beams are ranked anew."""

        def score(number: int) -> float:
            length = len(result.hypotheses[number])
            return result.scores[number] * (6 * length / (5 + length)) ** self.decoding.alpha

        best = max(range(len(result.hypotheses)), key=score) if len(result.hypotheses) > 1 else 0
        return [token for token in result.hypotheses[best] if self.ids[token] not in self.decoding.end_tokens]


def named(tokens: Sequence[str], ids: Iterable[int]) -> list[str]:
    return [tokens[number] for number in ids]


def search_options(decoding: Decoding, tokens: Sequence[str]) -> dict[str, Any]:
    """The keywords of `translate_batch` that come nearest to these settings."""
    ranks_anew = decoding.length_penalty == "paper" and decoding.beams > 1
    never = [*decoding.banned, *((it,) for it in decoding.suppressed if it < len(tokens))]
    return {
        "beam_size": decoding.beams,
        # It stops when so many times `beams` summaries have ended, which are the short ones. More than 2 adds little.
        "patience": 1 if decoding.early_stopping is True or decoding.beams == 1 else 2,
        "length_penalty": decoding.alpha,
        "min_decoding_length": decoding.min_tokens,
        "max_decoding_length": max(decoding.target_tokens - (decoding.forced_last is not None), 1),
        "max_input_length": 0,
        "no_repeat_ngram_size": decoding.blocked_ngram,
        "repetition_penalty": decoding.repetition_penalty,
        "end_token": named(tokens, decoding.end_tokens),
        **({"suppress_sequences": [named(tokens, it) for it in never]} if never else {}),
        **({"num_hypotheses": decoding.beams, "return_scores": True, "return_end_token": True} if ranks_anew else {}),
    }
