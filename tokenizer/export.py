"""The files that transformers' AutoTokenizer opens.

They describe a generic tokenizer. `PegasusTokenizer` would drop line breaks, and run a BPE vocabulary as Unigram.
"""

import unicodedata
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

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

# Unassigned. Nothing is composed or reordered across it, and it ends a grapheme.
_FENCE = "\ufff0"


def tokenizer_config(max_length: int | None) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": CONTROL_PIECES[PAD],
        # The modern models start from it, and converters take their start token from here.
        "bos_token": CONTROL_PIECES[MASK_WORD + 1],
        "eos_token": CONTROL_PIECES[EOS],
        "unk_token": UNKNOWN_PIECE,
        "mask_token": CONTROL_PIECES[MASK_WORD],
        "additional_special_tokens": [CONTROL_PIECES[MASK_SENTENCE], *CONTROL_PIECES[MASK_WORD + 1 :]],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return config if max_length is None else config | {"model_max_length": max_length}


def tokenizer_json(model: Any) -> str:
    """`model` is a ModelProto with SentencePiece's own ids."""
    scored = [(name, 0.0) for name in CONTROL_PIECES] + [(piece.piece, piece.score) for piece in model.pieces[2:]]
    ids = {name: number for number, (name, _) in enumerate(scored)}
    if model.trainer_spec.model_type == schema.TrainerSpec.BPE:
        result = tokenizers.Tokenizer(models.BPE(ids, _merges(ids), unk_token=UNKNOWN_PIECE, fuse_unk=True))
    else:
        result = tokenizers.Tokenizer(models.Unigram(scored, UNKNOWN, False))

    has_line_break = LINE_BREAK_PIECE in ids
    character_map = model.normalizer_spec.precompiled_charsmap
    result.normalizer = normalizers.Sequence(
        [
            normalizers.Replace("\n", LINE_BREAK_PIECE if has_line_break else " "),
            *(_as_sentencepiece(character_map) if character_map else []),
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Strip(),
        ]
    )
    result.pre_tokenizer = pre_tokenizers.Metaspace(WORD_START, prepend_scheme="always")
    result.decoder = decoders.Sequence(
        [
            decoders.Replace(LINE_BREAK_PIECE, "\n"),
            decoders.Metaspace(WORD_START, prepend_scheme="always"),
            decoders.Fuse(),
            decoders.Replace("\n ", "\n"),
        ]
    )
    result.add_special_tokens([AddedToken(name, normalized=False) for name in (*CONTROL_PIECES, UNKNOWN_PIECE)])
    if has_line_break:  # An added token cuts the text, so that each line is encoded alone, as Tokenizer does it.
        result.add_tokens([AddedToken(LINE_BREAK_PIECE, normalized=True, lstrip=True, rstrip=True)])
    end = CONTROL_PIECES[EOS]
    result.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, EOS)]
    )
    return str(result.to_str())


def _as_sentencepiece(character_map: bytes) -> list[normalizers.Normalizer]:
    """`Precompiled` alone leaves Hangul and kana decomposed, and drops the mark after a character that it rewrites.

    So NFC composes. SentencePiece composes only from a bare letter and reorders nothing, so other marks are fenced off.
    """
    composed = {it: parts for it, parts in decompositions().items() if unicodedata.is_normalized("NFC", it)}
    marks = "".join(sorted({mark for parts in composed.values() for mark in parts[1:]}))
    letters = "".join(it for it in composed if not "가" <= it <= "힣")
    apart = rf"(?<=.)(?=[\p{{M}}\u200c\u200d])(?![{marks}])|(?<=[{letters}])(?=\p{{M}})"
    return [
        normalizers.Replace(Regex(apart), _FENCE),
        normalizers.NFC(),
        normalizers.Precompiled(character_map),
        normalizers.NFC(),
        normalizers.Replace(_FENCE, ""),
    ]


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the earliest piece first."""
    return [
        (piece[:cut], piece[cut:])
        for piece, number in ids.items()
        if number > UNKNOWN and piece != LINE_BREAK_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
