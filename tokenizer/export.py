"""Builds the files that transformers' AutoTokenizer opens.

They describe a generic tokenizer. `PegasusTokenizer` would drop line breaks, and run a BPE vocabulary as Unigram.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokenizer.added_tokens import is_control_name
from tokenizer.files import schema
from tokenizer.ids import (
    CONTROL_PIECES,
    EOS,
    LINE_BREAK_PIECE,
    MASK_SENTENCE,
    MASK_WORD,
    PAD,
    UNKNOWN,
    UNKNOWN_PIECE,
    WORD_START,
)
from tokenizer.normalization import decompositions

# This code point is unassigned. Nothing is composed or reordered across it, and it ends a grapheme.
_FENCE = "\ufff0"


def tokenizer_config(max_length: int | None) -> dict[str, Any]:
    """Return the content of tokenizer_config.json. `max_length` is the input limit of the model beside it."""
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": CONTROL_PIECES[PAD],
        # The modern models start decoding from this token, and converters take their start token from here.
        "bos_token": CONTROL_PIECES[MASK_WORD + 1],
        "eos_token": CONTROL_PIECES[EOS],
        "unk_token": UNKNOWN_PIECE,
        "mask_token": CONTROL_PIECES[MASK_WORD],
        "additional_special_tokens": [CONTROL_PIECES[MASK_SENTENCE], *CONTROL_PIECES[MASK_WORD + 1 :]],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return config if max_length is None else config | {"model_max_length": max_length}


def tokenizer_json(model: Any, added_tokens: Sequence[str] = (), *, encodes_lines_alone: bool = True) -> str:
    """Return the content of tokenizer.json for a ModelProto that has SentencePiece's own ids.

    The other arguments are the attributes of `Tokenizer` that have these names.
    """
    scored_pieces = [(name, 0.0) for name in CONTROL_PIECES]
    scored_pieces += [(piece.piece, piece.score) for piece in model.pieces[2:]]
    ids = {name: id for id, (name, _) in enumerate(scored_pieces)}
    if model.trainer_spec.model_type == schema.TrainerSpec.BPE:
        tokenizer = tokenizers.Tokenizer(models.BPE(ids, _merges(ids), unk_token=UNKNOWN_PIECE, fuse_unk=True))
    else:
        tokenizer = tokenizers.Tokenizer(models.Unigram(scored_pieces, UNKNOWN, False))

    has_line_break = LINE_BREAK_PIECE in ids
    character_map = model.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Replace("\n", LINE_BREAK_PIECE if has_line_break else " "),
            *_sentencepiece_normalizers(character_map),
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(WORD_START, prepend_scheme="always")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(LINE_BREAK_PIECE, "\n"),
            decoders.Metaspace(WORD_START, prepend_scheme="always"),
            decoders.Fuse(),
            decoders.Replace("\n ", "\n"),
        ]
    )
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in (*CONTROL_PIECES, UNKNOWN_PIECE)])
    if has_line_break and encodes_lines_alone:  # An added token cuts the text, and each part is encoded alone.
        tokenizer.add_tokens([AddedToken(LINE_BREAK_PIECE, normalized=True, lstrip=True, rstrip=True)])
    # The owner's tokens are not marked as special, so that `skip_special_tokens` leaves them in a summary.
    tokenizer.add_tokens([AddedToken(name, normalized=False, special=is_control_name(name)) for name in added_tokens])
    end = CONTROL_PIECES[EOS]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, EOS)]
    )
    return str(tokenizer.to_str())


def _sentencepiece_normalizers(character_map: bytes) -> list[normalizers.Normalizer]:
    """Return normalizers that rewrite text as SentencePiece does with this character map.

    `Precompiled` alone leaves Hangul and kana decomposed, and drops the combining mark after a character that it
    rewrites, so NFC composes first. But SentencePiece composes only from a bare letter and reorders nothing, so all
    other marks are fenced off from NFC.
    """
    if not character_map:
        return []
    composed = {letter: parts for letter, parts in decompositions().items() if unicodedata.is_normalized("NFC", letter)}
    composing_marks = "".join(sorted({mark for parts in composed.values() for mark in parts[1:]}))
    composed_letters = "".join(letter for letter in composed if not "가" <= letter <= "힣")
    before_other_mark = rf"(?<=.)(?=[\p{{M}}\u200c\u200d])(?![{composing_marks}])"
    after_composed_letter = rf"(?<=[{composed_letters}])(?=\p{{M}})"
    return [
        normalizers.Replace(Regex(f"{before_other_mark}|{after_composed_letter}"), _FENCE),
        normalizers.NFC(),
        normalizers.Precompiled(character_map),
        normalizers.NFC(),
        normalizers.Replace(_FENCE, ""),
    ]


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return the BPE merges. SentencePiece joins any two neighbours that spell a piece, the earliest piece first."""
    return [
        (piece[:cut], piece[cut:])
        for piece, id in ids.items()
        if id > UNKNOWN and piece != LINE_BREAK_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
