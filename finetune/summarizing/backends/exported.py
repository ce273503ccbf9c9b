"""Runs a folder of `gapsum export` in CTranslate2. Only the search differs from that of the original model."""

import ctypes
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.backends.base import refuse_flag
from finetune.summarizing.backends.seq2seq import Seq2SeqBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.io import formats, storage
from gapsum.io.models.model_source import EXPORT_FILE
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


class ExportedBackend(Seq2SeqBackend):
    """Runs an export, with a CTranslate2 translator in place of the network."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        require_extra("ctranslate2", "export", f"The export {model.name}")
        self._positions: int | None = formats.EXPORT.read(os.path.join(model.folder, EXPORT_FILE))["positions"]
        super().__init__(model, settings)

    def _resolve_decoding(self, settings: ModelSettings) -> Decoding:
        for name in ("chunk_tokens", "candidates"):
            refuse_flag(settings, name, "an export")
        if settings.precision != "fp32":
            raise GapsumError(f"--precision does not apply to {self.model.name}. `gapsum export --quantize` chose it.")
        decoding = super()._resolve_decoding(settings)
        longest = max(decoding.input_tokens, decoding.target_tokens)
        if self._positions and longest > self._positions:
            raise GapsumError(
                f"{self.model.name} has {self._positions:,} positions, too few for {longest:,} tokens. "
                "Give the same limit to `gapsum export`."
            )
        return decoding

    @functools.cached_property
    def cpu_fallback_warning(self) -> str | None:
        """Return the warning that the export runs on the CPU. If `--device` asks for the GPU, raise instead."""
        obstacle = _prepare_gpus() if super().local_gpus() else None
        if obstacle is None:
            return None
        if self.settings.device:
            raise GapsumError(f"--device {self.settings.device} cannot run the export: {obstacle}")
        return f"The export runs on the CPU: {obstacle}"

    def local_gpus(self) -> int:
        """Return how many of this machine's GPUs CTranslate2 can use."""
        return 0 if self.cpu_fallback_warning else super().local_gpus()

    def _load_weights(self, input_tokens: int, target_tokens: int) -> None:
        """Load the translator, whose positions and start token were fixed when it was exported."""
        import ctranslate2
        import torch

        start_token = self._model_decoding.start_token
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
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    def summarize(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """Yield each document's summary, in order. The translator is safe to use from several threads."""
        from finetune.models.generation import generate_summaries

        decoding = self._decoding_for_call(settings)
        searcher = _TranslatorSearcher(self._translator, self._tokens, self._ids, decoding, self._device.type)
        return generate_summaries(
            searcher, self._tokenizer, decoding, documents, long_documents=settings._long_documents
        )


# The search


@dataclasses.dataclass
class _TranslatorSearcher:
    """A `Searcher` that runs CTranslate2's search, which takes and gives tokens as text."""

    translator: Any
    tokens: list[str]
    ids: dict[str, int]
    decoding: Decoding
    device_type: str

    def max_batch_size(self, longest_source: int) -> int:
        """Return how many documents stay within both the most beams and the most source tokens of a batch."""
        by_beams = _MAX_ROWS[self.device_type] // self.decoding.beams
        by_tokens = _MAX_TOKENS[self.device_type] // longest_source
        return min(by_beams, by_tokens)

    def generate(self, sources: Sequence[list[int]], min_tokens: int) -> list[list[int]]:
        """Return the ids of each source's best sequence."""
        target_prefix = None
        if self.decoding.forced_first is not None:
            target_prefix = [[self.tokens[self.decoding.forced_first]]] * len(sources)
        options = search_options(self.decoding, self.tokens) | {"min_decoding_length": min_tokens}
        source_tokens = [_token_strings(self.tokens, source) for source in sources]
        results = self.translator.translate_batch(source_tokens, target_prefix=target_prefix, **options)
        return [self._best_ids(result) for result in results]

    def _best_ids(self, result: Any) -> list[int]:
        """Return the ids of the best finished beam, without its end token.

        CTranslate2 knows only the length penalty length^alpha. For PEGASUS's, it returns all beams to be ranked here.
        """

        def pegasus_score(index: int) -> float:
            length = len(result.hypotheses[index])
            return result.scores[index] * (6 * length / (5 + length)) ** self.decoding.alpha

        best = 0
        if len(result.hypotheses) > 1:
            best = max(range(len(result.hypotheses)), key=pegasus_score)
        ids = [self.ids[token] for token in result.hypotheses[best]]
        return [token for token in ids if token not in self.decoding.end_tokens]


def search_options(decoding: Decoding, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the keywords of `translate_batch` that come nearest to these settings."""
    forced_tokens = 0 if decoding.forced_last is None else 1
    options: dict[str, Any] = {
        "beam_size": decoding.beams,
        # The search stops once `patience * beams` beams have ended, which favours short ones. Over 2 adds little.
        "patience": 1 if decoding.early_stopping is True or decoding.beams == 1 else 2,
        "length_penalty": decoding.alpha,
        "min_decoding_length": decoding.min_tokens,
        "max_decoding_length": max(decoding.target_tokens - forced_tokens, 1),
        "max_input_length": 0,
        "no_repeat_ngram_size": decoding.blocked_ngram,
        "repetition_penalty": decoding.repetition_penalty,
        "end_token": _token_strings(tokens, decoding.end_tokens),
    }
    suppressed_sequences = list(decoding.banned)
    suppressed_sequences += [(token,) for token in decoding.suppressed if token < len(tokens)]
    if suppressed_sequences:
        options["suppress_sequences"] = [_token_strings(tokens, sequence) for sequence in suppressed_sequences]
    if decoding.length_penalty == "paper" and decoding.beams > 1:  # All finished beams are needed, to rank them anew.
        options |= {"num_hypotheses": decoding.beams, "return_scores": True, "return_end_token": True}
    return options


def _token_strings(tokens: Sequence[str], ids: Iterable[int]) -> list[str]:
    return [tokens[index] for index in ids]


# On a GPU


def _prepare_gpus() -> str | None:
    """Make this machine's GPUs ready for CTranslate2. Return None if that worked, or else the cause and the remedy."""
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
            ctypes.CDLL(path, ctypes.RTLD_LOCAL)  # Its symbols must not replace those of torch's own cuBLAS.
        except OSError:
            continue
        return True
    return False
