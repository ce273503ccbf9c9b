"""Checks that a tokenizer can be pretrained with. `shard` asks before its work, and `pretrain` about --init."""

from gapsum.model.resolve import Model, ModelKind, resolve_model
from gapsum.model.search.decoding import DEFAULT_PROMPT
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once
from tokenizer.language import has_token_for
from tokenizer.prompts.prompted_tokenizer import PromptedTokenizer
from tokenizer.stock import AnyTokenizer, StockTokenizer, load_tokenizer

_REMEDY = "Name a PEGASUS, a T5, a BART or a decoder-only model, or make a tokenizer with `gapsum tokenizer train`."


def require_pretrainable_tokenizer(source: str, language: str) -> None:
    """Raise if `pretrain` would refuse shards that were made with the tokenizer of `source`.

    A vocabulary in PEGASUS's id layout can always start a new model. Any other needs its own model as --init.
    """
    model, tokenizer = resolve_model(source), load_tokenizer(source)
    has_token_for(tokenizer, language)  # This only warns, as in `pretrain`.
    if model.has_config:
        if isinstance(tokenizer, StockTokenizer):
            model.require_trainable(f"`pretrain` could not use shards in its ids. {_REMEDY}")
            _ = model.architecture  # This raises for a variant of PEGASUS that gapsum cannot train.
        require_tokenizer_fits_model(tokenizer, model)
    elif isinstance(tokenizer, StockTokenizer):
        # A tokenizer without a mask token may be a decoder's, such as GPT-2's. Only its model can tell what it needs.
        if tokenizer.marks("", tokenizer.size).gaps == (tokenizer.unknown,):
            raise GapsumError(
                f"{source} holds a tokenizer without a mask token, and no model that `pretrain` could start from. "
                f"{_REMEDY}"
            )
        say_once(f"{source} holds no model. `pretrain` will need an encoder-decoder with this vocabulary as --init.")


def require_tokenizer_fits_model(tokenizer: AnyTokenizer, model: Model) -> None:
    """Raise unless the model has an embedding row for each id of a text, an end token and a token for gaps."""
    rows = model.embedding_rows or tokenizer.size
    ids_without_row = set(range(rows, tokenizer.size))
    if isinstance(tokenizer, StockTokenizer):
        # Either call raises without an end token or a token for gaps.
        if model.kind is ModelKind.DECODER_ONLY:
            PromptedTokenizer(model).pretraining_tokens(DEFAULT_PROMPT)
        else:
            tokenizer.marks("", rows)
        # No text has control tokens. BART's summarizers have no row for <mask>.
        ids_without_row -= tokenizer.special - tokenizer.tags_without_row
    if ids_without_row:
        raise GapsumError(
            f"{model.name} has {rows:,} embedding rows, but its tokenizer has {tokenizer.size:,} ids. "
            "Save the model again after `resize_token_embeddings`, or with its own tokenizer."
        )
