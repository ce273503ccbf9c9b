"""Runs a folder of `gapsum export` in CTranslate2. Only the search differs from that of the original model."""

import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.backends.base import refuse
from finetune.summarizing.backends.network import NetworkBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.io import formats, storage
from gapsum.io.model_source import EXPORT_FILE
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError, require_extra

# The most beams, and the most source tokens, in one batch.
_MAX_ROWS = {"cpu": 128, "cuda": 512}
_MAX_TOKENS = {"cpu": 4096, "cuda": 32_768}

# CTranslate2's wheel has the CUDA runtime built in, but opens cuBLAS of CUDA 12 by name, and only at the first matmul.
# PyPI's torch brings that of CUDA 13.
CUBLAS = "libcublas.so.12"
# Where the package nvidia-cublas-cu12 puts the library. The system's loader does not look there.
_CUBLAS_PACKAGE_FOLDER = os.path.join("nvidia", "cublas", "lib")


class ExportedBackend(NetworkBackend):
    """Runs an export, with a CTranslate2 translator in place of the network."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        require_extra("ctranslate2", "export", f"The export {model.name}")
        self._positions: int | None = formats.EXPORT.read(os.path.join(model.folder, EXPORT_FILE))["positions"]
        super().__init__(model, settings)

    def _checked_decoding(self, settings: ModelSettings) -> Decoding:
        for name in ("chunk_tokens", "candidates"):
            refuse(settings, name, "an export")
        if settings.precision != "fp32":
            raise GapsumError(f"--precision does not apply to {self.model.name}. `gapsum export --quantize` chose it.")
        decoding = super()._checked_decoding(settings)
        longest = max(decoding.input_tokens, decoding.target_tokens)
        if self._positions and longest > self._positions:
            raise GapsumError(
                f"{self.model.name} has {self._positions:,} positions, too few for {longest:,} tokens. "
                "Give the same limit to `gapsum export`."
            )
        return decoding

    @functools.cached_property
    def fallback(self) -> str | None:
        """The warning that the export runs on the CPU. Where `--device` asks for the GPU, this raises instead."""
        obstacle = _gpu_obstacle() if super().local_gpus() else None
        if obstacle is None:
            return None
        if self.settings.device:
            raise GapsumError(f"--device {self.settings.device} cannot run the export: {obstacle}")
        return f"The export runs on the CPU: {obstacle}"

    def local_gpus(self) -> int:
        return 0 if self.fallback else super().local_gpus()

    def _load_weights(self, input_tokens: int, target_tokens: int) -> None:
        """Load the translator, whose positions and start token were fixed when it was exported."""
        import ctranslate2
        import torch

        start_token = self._models_decoding.start_token
        if self._language_tokens.get("start_token", start_token) != start_token:
            raise GapsumError(f"{self.model.name} writes another language. Give --language to `gapsum export`.")
        folder = self.model.folder_with_weights
        try:
            self._translator = ctranslate2.Translator(
                folder, self._device.type, device_index=self._device.index or 0, intra_threads=torch.get_num_threads()
            )
        except (RuntimeError, ValueError) as error:
            raise GapsumError(f"The export {self.model.name} cannot be loaded: {error}") from error
        self._tokens = storage.read_json(os.path.join(folder, "shared_vocabulary.json"))
        self._ids = {token: number for number, token in enumerate(self._tokens)}

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        from finetune.models.writer import write_summaries

        decoding = self._decoding_of_call(settings)
        searcher = _TranslatorSearcher(self._translator, self._tokens, self._ids, decoding, self._device.type)
        return write_summaries(searcher, self._codec, decoding, documents, long_documents=settings._long_documents)


# The search


@dataclasses.dataclass
class _TranslatorSearcher:
    """A `Searcher` that runs CTranslate2's search, which takes and gives tokens as text."""

    translator: Any
    tokens: list[str]
    ids: dict[str, int]
    decoding: Decoding
    device_type: str

    def max_documents(self, longest: int) -> int:
        return min(_MAX_ROWS[self.device_type] // self.decoding.beams, _MAX_TOKENS[self.device_type] // longest)

    def outputs(self, sources: Sequence[list[int]], min_tokens: int) -> list[list[int]]:
        forced_first = self.decoding.forced_first
        results = self.translator.translate_batch(
            [_as_text(self.tokens, source) for source in sources],
            target_prefix=None if forced_first is None else [[self.tokens[forced_first]]] * len(sources),
            **search_options(self.decoding, self.tokens) | {"min_decoding_length": min_tokens},
        )
        return [[self.ids[token] for token in self._best(result)] for result in results]

    def _best(self, result: Any) -> list[str]:
        """Return the best finished beam. CTranslate2 divides by length^alpha, so the paper's penalty ranks anew."""

        def score(number: int) -> float:
            length = len(result.hypotheses[number])
            return result.scores[number] * (6 * length / (5 + length)) ** self.decoding.alpha

        best = max(range(len(result.hypotheses)), key=score) if len(result.hypotheses) > 1 else 0
        return [token for token in result.hypotheses[best] if self.ids[token] not in self.decoding.end_tokens]


def search_options(decoding: Decoding, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the keywords of `translate_batch` that come nearest to these settings."""
    forced_tokens = 0 if decoding.forced_last is None else 1
    options: dict[str, Any] = {
        "beam_size": decoding.beams,
        # It stops when so many times `beams` summaries have ended, which are the short ones. More than 2 adds little.
        "patience": 1 if decoding.early_stopping is True or decoding.beams == 1 else 2,
        "length_penalty": decoding.alpha,
        "min_decoding_length": decoding.min_tokens,
        "max_decoding_length": max(decoding.target_tokens - forced_tokens, 1),
        "max_input_length": 0,
        "no_repeat_ngram_size": decoding.blocked_ngram,
        "repetition_penalty": decoding.repetition_penalty,
        "end_token": _as_text(tokens, decoding.end_tokens),
    }
    never_written = [*decoding.banned, *((token,) for token in decoding.suppressed if token < len(tokens))]
    if never_written:
        options["suppress_sequences"] = [_as_text(tokens, sequence) for sequence in never_written]
    if decoding.length_penalty == "paper" and decoding.beams > 1:  # All finished beams are needed, to rank them anew.
        options |= {"num_hypotheses": decoding.beams, "return_scores": True, "return_end_token": True}
    return options


def _as_text(tokens: Sequence[str], ids: Iterable[int]) -> list[str]:
    return [tokens[number] for number in ids]


# On a GPU


def _gpu_obstacle() -> str | None:
    """Return why CTranslate2 cannot use this machine's GPUs, with the remedy. If it can, make them ready for it."""
    import ctranslate2

    if not ctranslate2.get_cuda_device_count():
        return "CTranslate2 finds no GPU. Install a build of it that supports this machine's."
    if not load_cublas():
        return f"on a GPU, CTranslate2 needs {CUBLAS}, which cannot be loaded. Run: pip install nvidia-cublas-cu12"
    return None


def load_cublas() -> bool:
    """Load the system's cuBLAS, or else the package's, so that CTranslate2 finds it. Return whether that worked."""
    packaged = [os.path.join(folder, _CUBLAS_PACKAGE_FOLDER, CUBLAS) for folder in sys.path]
    for path in (CUBLAS, *filter(os.path.isfile, packaged)):
        try:
            ctypes.CDLL(path, ctypes.RTLD_LOCAL)  # Its functions have the names of those that torch uses.
        except OSError:
            continue
        return True
    return False
