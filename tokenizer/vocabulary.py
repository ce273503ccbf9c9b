"""Learns a SentencePiece model of an exact size, or finds a size that the text allows."""

import contextlib
import json
import math
import os
import re
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import format_duration, say
from tokenizer.files import schema
from tokenizer.ids import LINE_BREAK_PIECE, SCORE_STEP
from tokenizer.normalization import NMT_NFC, build_normalizer

SMALLEST_VOCABULARY = 1000
LARGEST_VOCABULARY = 256_000

# The trainer's sums, and so its pieces, depend on the number of threads, which therefore must not follow the machine.
_THREADS = 8
_REPORT_SECONDS = 30

# These are always in the alphabet, so that markup such as </s> is spelled out even if the corpus never has it.
_REQUIRED_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
# SentencePiece cannot learn NUL, and skips a whole line for U+2585, its own mark for an unknown character.
_FORBIDDEN_CHARACTERS = "\0\u2585"
_CHARACTER_COVERAGE = 0.9995
# The characters that this coverage needs may take up to this share of the vocabulary.
_MAX_ALPHABET_SHARE = 0.9
# Rarer characters are added until the alphabet is this share of the vocabulary.
_USUAL_ALPHABET_SHARE = 0.1
_PASSAGES_PER_BATCH = 1000


class VocabularySizeError(GapsumError):
    """The text does not allow the vocabulary size. `working_size` was tried and works; None if more text is needed."""

    def __init__(self, message: str, working_size: int | None = None) -> None:
        super().__init__(message)
        self.working_size = working_size


def learn_vocabulary(
    passages: Sequence[bytes], size: int, kind: str, normalization: str, *, is_whole_corpus: bool, fit: bool = False
) -> bytes:
    """Return the content of a spiece.model with `size` pieces.

    If the text does not allow that size, a size that it allows is taken with `fit`, and otherwise named in an error.
    """
    alphabet = _Alphabet(passages, normalization)
    smallest = max(SMALLEST_VOCABULARY, 100 * math.ceil(alphabet.smallest_vocabulary / 100))
    is_too_small = size < alphabet.smallest_vocabulary
    subject = f"The {'corpus' if is_whole_corpus else 'sample'} ({format_size(sum(map(len, passages)))} of text)"
    more_text = "give more text" if is_whole_corpus else "raise --sample-mb"

    # How many pieces the trainer finds depends on how many it is asked for, so only a trial proves a size.
    tried = smallest if is_too_small else size
    while True:
        if tried != size:
            say(f"{size:,} pieces do not suit this text. Checking that {tried:,} would.")
        model = _train_sentencepiece(alphabet.training_lines(tried), tried, kind, normalization)
        if len(model.pieces) == tried:
            break
        if len(model.pieces) < smallest:
            raise VocabularySizeError(
                f"{subject} yields only {len(model.pieces):,} pieces, and the smallest vocabulary for it has "
                f"{smallest:,}. More text is needed{'' if is_whole_corpus else ': raise --sample-mb'}."
            )
        tried = len(model.pieces) // 100 * 100

    if is_too_small and not fit:
        raise VocabularySizeError(
            f"--vocab-size {size} is too small for this corpus, which needs {alphabet.min_characters:,} pieces "
            f"for single characters alone. --vocab-size {tried} works, and a larger one gives shorter sequences.",
            tried,
        )
    if tried != size and not fit:
        raise VocabularySizeError(
            f"{subject} is too small for {size:,} pieces. Use --vocab-size {tried}, or {more_text}.", tried
        )
    for piece in model.pieces:
        piece.score = rounded_score(piece.score)
    rule = schema.NormalizerSpec.FromString(build_normalizer(normalization).serialized_normalizer_spec())
    model.normalizer_spec.name = normalization
    model.normalizer_spec.precompiled_charsmap = rule.precompiled_charsmap
    return bytes(model.SerializeToString())


def rounded_score(score: float) -> float:
    """Return a piece's score so rounded that sums of scores are exact in float32.

    Two equally good divisions of a word then tie exactly, and the same one wins wherever in a line the word stands, in
    SentencePiece and in transformers, which sums in float64.
    """
    return round(score / SCORE_STEP) * SCORE_STEP


def format_size(size: int) -> str:
    """Return a number of bytes for a message, in bytes, kB or MB."""
    if size < 1000:
        return f"{size} bytes"
    return f"{size / 1e3:.0f} kB" if size < 1e6 else f"{size / 1e6:,.1f} MB"


class _Alphabet:
    """Chooses the characters that a vocabulary can spell. All others become the unknown piece."""

    def __init__(self, passages: Sequence[bytes], normalization: str) -> None:
        self._passages = passages
        self._normalizer = build_normalizer(normalization)
        # Where signs such as ½ are not rewritten, ASCII must not fill the alphabet's share of a small vocabulary.
        self._characters_beyond_share = len(_REQUIRED_CHARACTERS) if normalization == NMT_NFC else 0

        counts = self._count_characters()
        counts[[ord(character) for character in " \n" + _FORBIDDEN_CHARACTERS]] = 0
        max_unknown = counts.sum() * (1 - _CHARACTER_COVERAGE)
        counts[[ord(character) for character in _REQUIRED_CHARACTERS]] = 0
        code_points = np.flatnonzero(counts)
        code_points = code_points[np.argsort(-counts[code_points], kind="stable")]
        self._optional_characters = "".join(map(chr, code_points))  # The most frequent come first.
        unknown_without_rarest = np.cumsum(counts[code_points][::-1])
        self.min_characters = len(_REQUIRED_CHARACTERS) + int((unknown_without_rarest > max_unknown).sum())
        self.smallest_vocabulary = math.ceil(self.min_characters / _MAX_ALPHABET_SHARE)

    def training_lines(self, vocab_size: int) -> Iterator[bytes]:
        """Yield blocks of lines whose characters are exactly the alphabet for `vocab_size`.

        SentencePiece's own `required_chars` and `character_coverage` cannot express that.
        """
        usual_size = int(vocab_size * _USUAL_ALPHABET_SHARE) + self._characters_beyond_share
        optional_count = max(self.min_characters, usual_size) - len(_REQUIRED_CHARACTERS)
        dropped = re.compile(f"[{re.escape(_FORBIDDEN_CHARACTERS + self._optional_characters[optional_count:])}]")
        yield " ".join(_REQUIRED_CHARACTERS).encode() + b"\n"
        for text in self._normalized_batches():
            yield dropped.sub(" ", text).encode() + b"\n"

    def _count_characters(self) -> np.ndarray:
        """Return how often each code point occurs in the normalized text."""
        counts = np.zeros(sys.maxunicode + 1, np.int64)
        for text in self._normalized_batches():
            batch_counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
            counts[: len(batch_counts)] += batch_counts
        return counts

    def _normalized_batches(self) -> Iterator[str]:
        for start in range(0, len(self._passages), _PASSAGES_PER_BATCH):
            batch = [passage.decode() for passage in self._passages[start : start + _PASSAGES_PER_BATCH]]
            yield "\n".join(self._normalizer.normalize(batch))


def _train_sentencepiece(lines: Iterable[bytes], size: int, kind: str, normalization: str) -> Any:
    """Return a ModelProto with `size` pieces, or fewer if the text has no more."""
    options = {
        "model_type": kind,
        "vocab_size": size,
        "hard_vocab_limit": False,
        "pad_id": 0,
        "eos_id": 1,
        "unk_id": 2,
        "bos_id": -1,
        "user_defined_symbols": LINE_BREAK_PIECE,
        # The trainer knows only SentencePiece's rules, and its lines are normalized already.
        "normalization_rule_name": "identity" if normalization == NMT_NFC else normalization,
        "character_coverage": 1.0,
        "max_sentence_length": 1 << 20,  # Normalization can make a passage many times longer.
        "num_threads": _THREADS,
        "minloglevel": 2,
    }
    program = os.path.join(os.path.dirname(__file__), "trainer_process.py")
    command = [sys.executable, "-P", program, json.dumps(options), str(os.getpid())]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        code = _run_trainer(command, lines, stdout=output, stderr=log)
        if code == 0:
            output.seek(0)
            return schema.ModelProto.FromString(output.read())
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    if code == -signal.SIGKILL or "bad_alloc" in last_line or "MemoryError" in last_line:
        raise JobFailedError("SentencePiece was killed, most likely for lack of memory. Lower --sample-mb.")
    raise JobFailedError(f"SentencePiece failed with exit code {code}: {last_line}")


def _run_trainer(command: list[str], lines: Iterable[bytes], **streams: Any) -> int:
    """Feed the lines to the trainer's process, wait for it, and return its exit code."""
    started = time.monotonic()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, **streams)
    assert process.stdin is not None
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:  # Its exit code and log tell why it stopped reading.
            process.stdin.writelines(lines)
        while True:
            try:
                return process.wait(_REPORT_SECONDS)
            except subprocess.TimeoutExpired:
                say(f"Still training, after {format_duration(time.monotonic() - started)}")
    finally:
        process.kill()
        process.wait()
