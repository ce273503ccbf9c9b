"""Reads a model's tokenizer as a `Vocabulary`, and writes a changed one as that model's tokenizer."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Collection

import tokenizers

from gapsum.io import storage
from gapsum.model.resolve import Model
from gapsum.runtime.errors import GapsumError
from tokenizer.adapting.pieces import Vocabulary
from tokenizer.export import tokenizer_json
from tokenizer.files import CONFIG_FILE, JSON_FILE, Piece, read_model, schema
from tokenizer.ids import UNKNOWN
from tokenizer.special_tokens import language_codes
from tokenizer.stock import AnyTokenizer, StockTokenizer
from tokenizer.tokenizer import Tokenizer

# mT5 has T5's gap marks as ordinary pieces, which no corpus uses.
_SENTINEL = re.compile(r"▁?<extra_id_\d+>")


def read_vocabulary(model: Model, tokenizer: AnyTokenizer, named_ids: Collection[int]) -> Vocabulary:
    """Return the vocabulary of a model's tokenizer. `named_ids` are those that its configs name, and are reserved."""
    if isinstance(tokenizer, Tokenizer):
        sentencepiece = read_model(model.folder, model.name)
        content = tokenizer_json(
            sentencepiece, tokenizer.added_tokens, encodes_lines_alone=tokenizer.encodes_lines_alone
        )
        vocabulary = Vocabulary.from_json(content, sentencepiece)
        reserved = {piece.piece for piece in sentencepiece.pieces if piece.type != Piece.NORMAL}
    else:
        backend = getattr(tokenizer.auto, "backend_tokenizer", None)
        if backend is None or not isinstance(backend.model, tokenizers.models.Unigram | tokenizers.models.BPE):
            raise GapsumError(
                f"The vocabulary of {model.name} cannot be adapted, since transformers does not read it as Unigram or "
                "BPE. Name a PEGASUS, a modern model, a T5, an mT5, a BART, an mBART or a T5Gemma."
            )
        vocabulary = Vocabulary.from_json(backend.to_str())
        reserved = set(filter(_SENTINEL.fullmatch, vocabulary.pieces))
        named_ids = [*named_ids, *tokenizer.special, *tokenizer.tags, *tokenizer.source.before, *tokenizer.source.after]
    reserved.update(vocabulary.pieces[id] for id in named_ids if id < len(vocabulary))
    if vocabulary.unknown:
        reserved.add(vocabulary.unknown)
    return dataclasses.replace(vocabulary, reserved=vocabulary.reserved | reserved)


def in_stored_order(vocabulary: Vocabulary, tokenizer: AnyTokenizer) -> Vocabulary:
    """Return the vocabulary in the order that its files need. In PEGASUS's id layout, added tokens come last."""
    if isinstance(tokenizer, StockTokenizer) or not tokenizer.added_tokens:
        return vocabulary
    added = dict.fromkeys(tokenizer.added_tokens, 0.0)
    return vocabulary.keeping(vocabulary.ids.keys() - added.keys()).adding(added)


def save_vocabulary(new: Vocabulary, old: Vocabulary, model: Model, tokenizer: AnyTokenizer, folder: str) -> None:
    """Write the files of the new vocabulary into a local folder. All else is as in the model's old `tokenizer`."""
    if isinstance(tokenizer, StockTokenizer):
        _save_for_transformers(new, old, tokenizer, folder)
        return
    config_path = os.path.join(model.folder, CONFIG_FILE)
    max_length = storage.read_json(config_path).get("model_max_length") if os.path.exists(config_path) else None
    model_file = _sentencepiece_model(new, len(new) - len(tokenizer.added_tokens))
    # Google's way with line breaks stays for as long as Google's pieces do.
    encodes_lines_alone = tokenizer.encodes_lines_alone or new.sentencepiece is not old.sentencepiece
    new_tokenizer = Tokenizer(model_file, tokenizer.added_tokens, encodes_lines_alone=encodes_lines_alone)
    new_tokenizer.save(folder, max_length=max_length)


def _sentencepiece_model(vocabulary: Vocabulary, end: int) -> bytes:
    """Return the content of spiece.model for the ids below `end` of a vocabulary in PEGASUS's id layout."""
    model = schema.ModelProto()
    model.CopyFrom(vocabulary.sentencepiece)
    types = {piece.piece: piece.type for piece in model.pieces}
    del model.pieces[2:]
    for id in range(UNKNOWN, end):
        piece = vocabulary.pieces[id]
        # SentencePiece's BPE merges into the piece with the highest score first.
        score = vocabulary.scores[id] if vocabulary.merges is None else -id
        usual_type = Piece.USER_DEFINED if piece in vocabulary.reserved else Piece.NORMAL
        model.pieces.add(piece=piece, score=score, type=types.get(piece, usual_type))
    model.trainer_spec.vocab_size = len(model.pieces)
    return bytes(model.SerializeToString())


def _save_for_transformers(new: Vocabulary, old: Vocabulary, tokenizer: StockTokenizer, folder: str) -> None:
    """Write tokenizer.json and its config. They replace spiece.model, merges.txt and the like."""
    before = [old.pieces[id] for id in tokenizer.source.before]
    after = [old.pieces[id] for id in tokenizer.source.after]
    encoder = tokenizers.Tokenizer.from_str(new.encoder.to_str())
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, "$B", *after],
        special_tokens=[(piece, new.ids[piece]) for piece in {*before, *after}],
    )
    encoder.save(os.path.join(folder, JSON_FILE))

    with tempfile.TemporaryDirectory() as old_files:
        tokenizer.save(old_files)
        config = storage.read_json(os.path.join(old_files, CONFIG_FILE))
    config.pop("added_tokens_decoder", None)  # It lists old ids, and tokenizer.json has the new ones.
    # A model's own class rebuilds its own kind of pipeline, whatever the file says. Only mBART's cannot be spared,
    # since it switches the language tokens, and its pipeline suits any Unigram vocabulary.
    if new.pipeline != old.pipeline and not language_codes(tokenizer.auto):
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": new.unknown}
        for key in ("add_prefix_space", "add_bos_token", "add_eos_token"):
            config.pop(key, None)
    storage.write_json(os.path.join(folder, CONFIG_FILE), config)
