"""Vocabularies that SentencePiece trains by itself, without gapsum."""

import io

import sentencepiece


def google_like_model(lines, size, **options):
    """Returns the bytes of a model that is made as Google's is: with its ids, and with the symbol <n>."""
    model = io.BytesIO()
    options = {"user_defined_symbols": ["<n>"], "character_coverage": 1.0} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=size,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()
