"""Makes the adapted model in a local folder: measures the old vocabulary, changes it, and rewrites the model."""

import os
from collections.abc import Sequence

from gapsum.io import storage
from gapsum.io.models.model_source import TRAINED_WITH_FILE
from gapsum.model.resolve import Model
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from tokenizer.adapting import configs
from tokenizer.adapting.choice import Choice, Method, choose_method
from tokenizer.adapting.extend import extend, with_missing_characters
from tokenizer.adapting.pieces import Vocabulary, count_characters
from tokenizer.adapting.replace import replace
from tokenizer.adapting.report import AdaptReport
from tokenizer.adapting.rows import write_weights
from tokenizer.adapting.tokenizer_files import in_stored_order, read_vocabulary, save_vocabulary
from tokenizer.adapting.trim import trim
from tokenizer.ids import LINE_BREAK_PIECE, WORD_START
from tokenizer.measure import measure
from tokenizer.stock import load_tokenizer


def write_adapted_model(
    model: Model, texts: Sequence[str], folder: str, *, method: Method | None, max_size: int | None, seed: int
) -> AdaptReport:
    """Write the model with a vocabulary for these texts. Without a `method`, one is chosen."""
    old_configs = configs.read_configs(model.folder)
    old_tokenizer = load_tokenizer(model.folder)
    old = read_vocabulary(model, old_tokenizer, configs.special_ids(old_configs))
    characters = count_characters(texts, old)
    say(f"Measuring the vocabulary of {model.name}")
    before = measure(old_tokenizer, texts)
    if not before.visible_characters:
        raise GapsumError("The corpus holds no visible text. Check its files, and --text-field.")

    choice = (
        Choice(method, max_size, "It was given by --method.") if method else choose_method(old, characters, max_size)
    )
    say(f"Making the new vocabulary by {choice.method}")
    if choice.method == "trim":
        # `trim` keeps every character of the corpus, so it also keeps those that are added first.
        whole = with_missing_characters(old, characters) if choice.adds_characters else old
        new = trim(whole, texts, before.token_counts, characters, configs.prefixes(old_configs), choice.max_size)
    elif choice.method == "extend":
        new = extend(old, texts, before.tokens, characters, choice.max_size)
    else:
        new = replace(old, texts, choice.max_size)

    new = in_stored_order(new, old_tokenizer)
    save_vocabulary(new, old, model, old_tokenizer, folder)
    spellings = _old_spellings(new, old, is_new_spelling=choice.method == "replace")
    old_rows = model.embedding_rows
    assert old_rows is not None, "An encoder-decoder's config has its vocabulary's size."
    old_ids = [[id for id in old.split(spelling) if id < old_rows] for spelling in spellings]
    written = write_weights(model.folder_with_weights, old_ids, seed, folder)
    new_ids = {id: new.ids[piece] for id, piece in enumerate(old.pieces) if piece in new.ids}
    # transformers 5 drops an older config's options of generation, such as its beams, so the old keys stay too.
    model_config = model.config | written.config
    for name, config in (old_configs | {"config.json": model_config}).items():
        storage.write_json(os.path.join(folder, name), configs.with_new_ids(config, new_ids, len(new)))
    if os.path.exists(trained_with := os.path.join(model.folder, TRAINED_WITH_FILE)):
        storage.copy_file(trained_with, os.path.join(folder, TRAINED_WITH_FILE))

    # The figures come from the files, as every later command reads them.
    tokenizer = load_tokenizer(folder)
    if tokenizer.size != len(new):
        raise GapsumError(
            f"transformers adds tokens of its own to the new vocabulary, so {model.name} cannot be adapted."
        )
    say("Measuring the new vocabulary")
    after = measure(tokenizer, texts)
    drawn = sum(count for id, count in after.token_counts.items() if not old_ids[id])
    copied = sum(count for id, count in after.token_counts.items() if old_ids[id] and spellings[id] in old.ids)
    return AdaptReport(
        method=choice.method,
        reason=choice.reason,
        fingerprint=tokenizer.fingerprint,
        sample_bytes=after.text_bytes,
        old_size=len(old),
        size=len(new),
        old_parameters=written.old_parameters,
        parameters=written.new_parameters,
        old_tokens=before.tokens,
        tokens=after.tokens,
        old_lost_rate=before.lost_rate,
        lost_rate=after.lost_rate,
        copied_share=copied / after.tokens,
        averaged_share=(after.tokens - copied - drawn) / after.tokens,
        drawn_share=drawn / after.tokens,
    )


def _old_spellings(new: Vocabulary, old: Vocabulary, *, is_new_spelling: bool) -> list[str]:
    """Return each new piece as the old vocabulary writes it. Its row starts from the old pieces of that spelling."""
    spellings = []
    for piece in new.pieces:
        spelling = piece
        if piece == LINE_BREAK_PIECE and piece not in old.ids:
            spelling = WORD_START  # The old vocabulary read a line break as a space.
        elif is_new_spelling and piece not in new.reserved:
            spelling = old.spell(piece.replace(WORD_START, " "))
        spellings.append(spelling)
    return spellings
