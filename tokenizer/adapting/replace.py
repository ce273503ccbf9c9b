"""The method `replace` trains a new Unigram vocabulary, and keeps only the special tokens of the old one."""

import dataclasses
import itertools
from collections.abc import Sequence

from gapsum.runtime.errors import GapsumError
from tokenizer.adapting.pieces import Vocabulary
from tokenizer.export import tokenizer_json
from tokenizer.files import schema
from tokenizer.ids import LINE_BREAK_PIECE, OFFSET, UNKNOWN, UNKNOWN_PIECE
from tokenizer.normalization import NMT_NFC
from tokenizer.sample import cut_into_passages
from tokenizer.vocabulary import SMALLEST_VOCABULARY, VocabularySizeError, learn_vocabulary

# Every new row has to be trained, so without --vocab-size a small corpus gets few of them.
_TEXT_BYTES_PER_PIECE = 1000
USUAL_SIZE = 32_000
# SentencePiece's own first pieces are <pad>, </s>, <unk> and <n>.
_FIRST_PIECES = 4


def replace(old: Vocabulary, texts: Sequence[str], max_size: int | None) -> Vocabulary:
    """Return a new vocabulary for the texts, with the old one's special tokens and in its id layout."""
    # Added tokens for runs of white space are of no use where white space is collapsed.
    reserved = [piece for piece in old.pieces if piece in old.reserved and piece.strip("▁ \t\n")]
    has_pegasus_layout = old.sentencepiece is not None
    if has_pegasus_layout:
        reserved = [piece for piece in old.pieces[UNKNOWN + 1 :] if piece in reserved and piece != LINE_BREAK_PIECE]
    other_ids = len(reserved) + (OFFSET if has_pegasus_layout else -_FIRST_PIECES)

    passages = [passage.encode() for passage in cut_into_passages(texts)]
    size = default_size(sum(map(len, passages))) if max_size is None else max_size - other_ids
    folds_case = old.spell("A") == old.spell("a")
    normalization = "nmt_nfkc_cf" if folds_case else NMT_NFC
    try:
        model_file = learn_vocabulary(passages, size, "unigram", normalization, is_whole_corpus=True, fit=True)
    except VocabularySizeError as error:
        raise GapsumError(f"{error} Or keep the model's pieces, with --method extend or trim.") from error
    model = schema.ModelProto.FromString(model_file)
    if max_size and len(model.pieces) > size:
        raise GapsumError(
            f"--vocab-size {max_size} is too small for the corpus's characters and the model's special tokens. "
            f"--vocab-size {len(model.pieces) + other_ids} works."
        )

    if has_pegasus_layout:
        new = Vocabulary.from_json(tokenizer_json(model), model)
        new = new.adding({piece: 0.0 for piece in reserved if piece not in new.ids})
        return dataclasses.replace(new, reserved=new.reserved | old.reserved)
    del model.pieces[_FIRST_PIECES - 1]  # Only PEGASUS's layout has a token for the line break.
    return _with_special_tokens_of(old, reserved, Vocabulary.from_json(tokenizer_json(model)))


def default_size(text_bytes: float) -> int:
    """Return how many pieces are trained on so much text without --vocab-size."""
    return int(min(max(round(text_bytes / _TEXT_BYTES_PER_PIECE, -3), SMALLEST_VOCABULARY), USUAL_SIZE))


def _with_special_tokens_of(old: Vocabulary, reserved: Sequence[str], learnt: Vocabulary) -> Vocabulary:
    """Return the learnt pieces between the old vocabulary's reserved ones. Those at its start keep their ids."""
    unknown = old.unknown or UNKNOWN_PIECE  # A byte-level vocabulary may name none.
    kept = dict.fromkeys([*reserved, unknown], 0.0)
    first = dict.fromkeys(itertools.takewhile(kept.__contains__, old.pieces), 0.0)
    ordinary = dict(zip(learnt.pieces[UNKNOWN + 1 :], learnt.scores[UNKNOWN + 1 :], strict=True))
    scores = first | ordinary | kept
    return dataclasses.replace(
        learnt,
        pieces=list(scores),
        scores=list(scores.values()),
        unknown=unknown,
        reserved=frozenset(kept),
        pipeline={**learnt.pipeline, "added_tokens": old.pipeline["added_tokens"]},
    )
