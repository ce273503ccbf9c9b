"""Learns a SentencePiece model of an exact size, or finds a size that the text allows."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from typing import Any

from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import duration, say
from tokenizer.alphabet import Alphabet
from tokenizer.files import schema
from tokenizer.ids import LINE_BREAK_PIECE
from tokenizer.normalization import KEEPS_MEANING, normalizer_of

SMALLEST_VOCABULARY = 1000
LARGEST_VOCABULARY = 256_000

# The trainer's sums, and so its pieces, depend on the thread count. It must not follow the machine.
_THREADS = 8
_SCORE_STEP = 2**-7
_REPORT_SECONDS = 30


class VocabularySizeError(GapsumError):
    """The text does not allow the vocabulary size. `working_size` was tried and works; None if more text is needed."""

    def __init__(self, message: str, working_size: int | None = None) -> None:
        super().__init__(message)
        self.working_size = working_size


def learn_vocabulary(
    passages: Sequence[bytes], size: int, kind: str, normalization: str, *, is_whole_corpus: bool, fit: bool = False
) -> bytes:
    """The content of a spiece.model with `size` pieces, or with `fit` as many as the text allows."""
    alphabet = Alphabet(passages, normalization)
    smallest = max(SMALLEST_VOCABULARY, -(-alphabet.smallest_vocabulary // 100) * 100)
    too_few = size < alphabet.smallest_vocabulary
    subject = f"The {'corpus' if is_whole_corpus else 'sample'} ({text_size(sum(map(len, passages)))} of text)"
    more_text = "give more text" if is_whole_corpus else "raise --sample-mb"

    # How many pieces the trainer finds depends on how many it is asked for, so only a trial proves a size.
    tried = smallest if too_few else size
    while True:
        if tried != size:
            say(f"{size:,} pieces do not suit this text. Checking that {tried:,} would.")
        model = _trained(alphabet.training_lines(tried), tried, kind, normalization)
        if len(model.pieces) == tried:
            break
        if len(model.pieces) < smallest:
            raise VocabularySizeError(
                f"{subject} yields only {len(model.pieces):,} pieces, and the smallest vocabulary for it has "
                f"{smallest:,}. More text is needed{'' if is_whole_corpus else ': raise --sample-mb'}."
            )
        tried = len(model.pieces) // 100 * 100

    if too_few and not fit:
        raise VocabularySizeError(
            f"--vocab-size {size} is too small for this corpus, which needs {alphabet.needed:,} pieces "
            f"for single characters alone. --vocab-size {tried} works, and a larger one gives shorter sequences.",
            tried,
        )
    if tried != size and not fit:
        raise VocabularySizeError(
            f"{subject} is too small for {size:,} pieces. Use --vocab-size {tried}, or {more_text}.", tried
        )
    # Sums of these scores are exact in float32. Two equally good divisions of a word then tie exactly, and the same one
    # wins wherever in a line the word stands, in SentencePiece and in transformers (which sums in float64).
    for piece in model.pieces:
        piece.score = round(piece.score / _SCORE_STEP) * _SCORE_STEP
    rule = schema.NormalizerSpec.FromString(normalizer_of(normalization).serialized_normalizer_spec())
    model.normalizer_spec.name, model.normalizer_spec.precompiled_charsmap = normalization, rule.precompiled_charsmap
    return bytes(model.SerializeToString())


def text_size(size: int) -> str:
    if size < 1000:
        return f"{size} bytes"
    return f"{size / 1e3:.0f} kB" if size < 1e6 else f"{size / 1e6:,.1f} MB"


def _trained(lines: Iterable[bytes], size: int, kind: str, normalization: str) -> Any:
    """A ModelProto with `size` pieces, or fewer if the text has no more."""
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
        "normalization_rule_name": "identity" if normalization == KEEPS_MEANING else normalization,
        "character_coverage": 1.0,
        "max_sentence_length": 1 << 20,  # Normalization can make a passage many times longer.
        "num_threads": _THREADS,
        "minloglevel": 2,
    }
    program = os.path.join(os.path.dirname(__file__), "trainer_process.py")
    command = [sys.executable, "-P", program, json.dumps(options), str(os.getpid())]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        code = _run(command, lines, stdout=output, stderr=log)
        if code == 0:
            output.seek(0)
            return schema.ModelProto.FromString(output.read())
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    if code == -signal.SIGKILL or "bad_alloc" in last_line or "MemoryError" in last_line:
        raise JobFailedError("SentencePiece was killed, most likely for lack of memory. Lower --sample-mb.")
    raise JobFailedError(f"SentencePiece failed with exit code {code}: {last_line}")


def _run(command: list[str], lines: Iterable[bytes], **streams: Any) -> int:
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
                say(f"Still training, after {duration(time.monotonic() - started)}")
    finally:
        process.kill()
        process.wait()
