"""Decides every setting of a pretraining run, and the model that it trains. This module needs no torch.

`resolve` is the only place where a default is chosen. Each setting takes the first value that exists:

1. The flag that the user gave, or the value that `--gaps-like` stands for. A run that has begun refuses a flag that
   contradicts what it has stored.
2. The value that the run has stored, whatever the defaults have become since. `--steps` is not among these,
   because a run may be extended. A branch that has not begun takes its origin's values; see `branching/inheritance.py`.
3. The default from the table in `presets.py`, with a learning rate that --init can bear.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gapsum.commands.settings import flag_of, setting_values
from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.family import architecture_of_size, load_architecture
from gapsum.model.prompt import shared_positions
from gapsum.model.resolve import Model, ModelKind, resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import find_origin_run, origin_step
from gapsum.training.defaults import (
    Preset,
    combine_presets,
    defaults_for_init,
    find_stored_run,
    is_given,
    max_default_learning_rate,
    with_defaults,
    with_stored_values,
)
from gapsum.training.run import RunFolder
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.shards.folder import ShardFolder
from pretrain.shards.vocabulary import require_tokenizer_fits_model
from pretrain.training.asking import default_gap_marks
from pretrain.training.branching.inheritance import inherit, values_of_run
from pretrain.training.gaps_like import read_gaps_like_rows, with_gaps_like_summaries
from pretrain.training.labelled_rows import with_probe_examples
from pretrain.training.objective import masker_of
from pretrain.training.presets import PRESETS, learning_rate_at
from pretrain.training.settings import PLAIN_DEFAULTS, PretrainSettings
from tokenizer.stock import AnyTokenizer, StockTokenizer, load_tokenizer


@dataclass(frozen=True, kw_only=True)
class PretrainPlan:
    """Everything that was decided about how a run trains. Later code reads this, and derives no default again."""

    # The settings, with a value in place of each `FROM_PRESET`. `config.json` stores them as `settings`.
    settings: PretrainSettings
    # The flags of these names stay None in `settings` if they are left out. Only the warm-up decides the result, so
    # only that is stored, under `derived`.
    warmup_steps: int
    validate_every: int
    validation_examples: int

    @property
    def start_step(self) -> int:
        """Return the number of steps that a branch copies from its origin, or 0."""
        checkpoint = self.settings._origin_checkpoint
        return origin_step(checkpoint) if checkpoint else 0

    @property
    def own_share(self) -> PretrainSettings:
        """Return the settings with only the steps that the run takes itself, for estimates of its epochs."""
        return dataclasses.replace(self.settings, steps=max(self.settings.steps - self.start_step, 0))


def resolve(
    settings: PretrainSettings, *, is_estimate: bool = False, planned_origin: PretrainSettings | None = None
) -> PretrainPlan:
    """Return the plan of the run that these settings begin or continue.

    An estimate reads neither a stored run nor --init, which an earlier stage may have yet to make, and reads the file
    of --gaps-like only if it exists. The estimate of a branch does read its origin, unless `planned_origin` has the
    resolved settings of the earlier stage that will make it.
    """
    stored_run, stored = None, setting_values(planned_origin) if planned_origin else {}
    if not planned_origin and (stored_run := _find_source_run(settings, is_estimate)):
        stored = values_of_run(stored_run)

    labelled_rows = []
    if settings.gaps_like and (not is_estimate or storage.exists(settings.gaps_like)):
        if not is_given(settings.input_tokens):  # The ratio of the gaps depends on it.
            settings = dataclasses.replace(settings, input_tokens=(PLAIN_DEFAULTS | stored)["input_tokens"])
        labelled_rows = read_gaps_like_rows(settings)
        settings = with_gaps_like_summaries(settings, labelled_rows)

    # What the run or its origin has stored counts from here on as if the user had given it.
    if settings._origin_checkpoint:
        has_begun = stored_run is not None and stored_run.path == storage.absolute(settings.out)
        settings = inherit(settings, stored, has_begun=has_begun, has_gaps_like=bool(labelled_rows))
    elif stored_run:
        settings = with_stored_values(settings, stored_run)

    # The rows of the table that apply to this run give a default for everything else.
    preset = combine_presets(_preset_rows(settings))
    defaults: dict[str, Any] = PLAIN_DEFAULTS | dict(preset.values)
    defaults["gap_marks"] = 0
    if is_given(settings.strategy) and not settings.strategy.startswith("ind-"):
        defaults["score_noise"] = 0.0

    if not is_estimate:
        defaults |= defaults_for_init(settings)

    # Each optimizer has its own learning rate, which must not undo what the starting model has learnt.
    optimizer = settings.optimizer if is_given(settings.optimizer) else defaults["optimizer"]
    defaults["learning_rate"] = preset.learning_rates[optimizer]
    if settings.width:
        defaults["learning_rate"] = learning_rate_at(settings.width, optimizer)
    if settings.init and not settings.lora and not is_given(settings.learning_rate) and not is_estimate:
        defaults["learning_rate"] = min(defaults["learning_rate"], max_default_learning_rate(settings.init, optimizer))

    # Whether a gap mark pays depends on the summaries, and on the objective and the size that the defaults give.
    if labelled_rows and not is_given(settings.gap_marks) and not is_estimate:
        resolved = with_defaults(settings, defaults)
        defaults["gap_marks"] = default_gap_marks(resolved, labelled_rows, _hidden_size(resolved))
    settings = with_defaults(settings, defaults)

    validation_examples = settings.validation_examples
    if validation_examples is None:
        validation_examples = min(8 * settings.batch_size, 8192)
    validate_every = settings.validate_every or min(max(settings.steps // 5, 50), 2000)
    return PretrainPlan(
        settings=with_probe_examples(settings, validate_every, stored_run),
        warmup_steps=stored_run.derived_values["warmup_steps"] if stored_run else _warmup_steps(settings),
        validate_every=validate_every,
        validation_examples=validation_examples,
    )


def _find_source_run(settings: PretrainSettings, is_estimate: bool) -> RunFolder | None:
    """Return the run whose stored values these settings take: their own once it has begun, or else their origin."""
    if not settings._origin_checkpoint:
        return None if is_estimate else find_stored_run(settings, "pretrain")
    run = RunFolder(settings.out)
    return run if run.has_begun and run.command == "pretrain" else find_origin_run(settings, "pretrain")


def _preset_rows(settings: PretrainSettings) -> list[Preset]:
    """Return the rows of `PRESETS` that apply to a run. Each overrides those before it."""
    preset = settings.preset if is_given(settings.preset) else PLAIN_DEFAULTS["preset"]
    rows = [PRESETS["all"], PRESETS[preset.removeprefix("modern-")]]
    if preset.startswith("modern-"):
        rows.append(PRESETS["modern-*"])
    if settings.lora:
        rows.append(PRESETS["with --lora"])
    if settings.strategy == "none":
        rows.append(PRESETS["with --strategy none"])
    return rows


def _warmup_steps(settings: PretrainSettings) -> int:
    """Return the warm-up. The paper has none, but AdamW, Muon and trained weights need one."""
    if settings.warmup_steps is not None:
        return settings.warmup_steps
    if settings.optimizer == "adafactor" and not settings.init:
        return 0
    return min(settings.steps // 10, 2000)


def refuse_unused_flags(plan: PretrainPlan, origin: Mapping[str, Any] | None = None) -> None:
    """Raise for a flag whose value the objective would ignore, unless that is its default or the `origin` has it."""
    settings = plan.settings
    defaults = combine_presets(_preset_rows(settings)).values
    values = setting_values(settings)
    is_used = {
        "phrase_words": settings.strategy == KEY_PHRASE,
        "ratio": settings.strategy not in (KEY_PHRASE, "none"),
        "kept_share": settings.strategy != "none",
    }
    for name, used in is_used.items():
        is_inherited = origin is not None and values[name] == origin[name]
        if not used and getattr(settings, name) != defaults[name] and not is_inherited:
            raise GapsumError(f"{flag_of(name)} does not apply to --strategy {settings.strategy}. Leave one out.")


# The model


def plan_architecture(settings: PretrainSettings, shards: ShardFolder) -> Architecture | None:
    """Return the sizes of the model to train, or None if transformers builds it. Raise if --init does not suit."""
    tokenizer = load_tokenizer(shards.tokenizer_folder)
    is_decoder_only = settings.init is not None and resolve_model(settings.init).kind is ModelKind.DECODER_ONLY
    if settings.prompt is not None and not is_decoder_only:
        raise GapsumError("--prompt applies only to a decoder-only model as --init. Leave it out.")
    if settings.init is None:
        if isinstance(tokenizer, StockTokenizer):
            raise GapsumError(
                f"{shards.path} is in the ids of a T5, a BART or the like. Give that model as --init, "
                "or for a new model shard with a vocabulary from `gapsum tokenizer train`."
            )
        return new_architecture(settings, tokenizer.size)

    init = resolve_model(settings.init)
    init.require_trainable()
    architecture = init.architecture
    own = load_tokenizer(settings.init, settings.language)
    only_adds_tokens = not isinstance(own, StockTokenizer) and own.extends(tokenizer.fingerprint)
    if own.fingerprint != tokenizer.fingerprint and not only_adds_tokens:
        raise GapsumError(
            f"{shards.path} was made with another tokenizer than that of {settings.init}. "
            f"Shard again with `--tokenizer {settings.init}`."
        )
    require_tokenizer_fits_model(tokenizer, init)
    if architecture is None:
        if settings.word_mask_ratio:
            raise GapsumError(f"Word masking needs a PEGASUS or a modern model, and {settings.init} is neither.")
        if is_decoder_only:
            _require_room_in_positions(settings, init, tokenizer)
            return None
        limit = init.config.get("max_position_embeddings", math.inf)
        if max(settings.input_tokens, settings.target_tokens) > limit:
            raise GapsumError(f"{settings.init} has {limit} positions. Give no more --input-tokens or --target-tokens.")
        return None

    if settings.strategy == "none" and not architecture.shared:
        raise GapsumError(
            f"--strategy none trains no decoder, so that of {settings.init} would no longer fit its encoder. "
            "Give --word-mask-ratio beside a strategy, or leave out --init."
        )
    return architecture.with_positions(settings.input_tokens, settings.target_tokens)


def _require_room_in_positions(settings: PretrainSettings, init: Model, tokenizer: AnyTokenizer) -> None:
    """Raise unless a decoder-only model has positions for both lengths, and its prompt leaves room for a text."""
    positions = shared_positions(init.config)
    if positions and settings.input_tokens + settings.target_tokens > positions:
        raise GapsumError(
            f"{init.name} has {positions:,} positions for input and target together. "
            "Lower --input-tokens or --target-tokens."
        )
    masker_of(settings, tokenizer)


def _hidden_size(settings: PretrainSettings) -> int:
    """Return the hidden size of the model that resolved settings train, or 0 if the config of --init gives none."""
    if settings.init:
        return resolve_model(settings.init).hidden_size or 0
    return new_architecture(settings, vocab_size=1).hidden


def stored_architecture(settings: PretrainSettings, run: RunFolder) -> Architecture | None:
    """Return a run's architecture with positions for these lengths, or None if transformers builds the model."""
    stored = run.derived_values["architecture"]
    return load_architecture(stored).with_positions(settings.input_tokens, settings.target_tokens) if stored else None


def new_architecture(settings: PretrainSettings, vocab_size: int) -> Architecture:
    """Return the sizes of a model from scratch: the preset's, but for those that flags give."""
    given_sizes = settings.layers, settings.hidden, settings.feed_forward, settings.heads
    architecture = architecture_of_size(
        settings.preset, vocab_size, given_sizes, settings.decoder_layers, width=settings.width
    )
    if settings.copy_init is not None:
        architecture = dataclasses.replace(architecture, copy_init=settings.copy_init)
    positions = max(settings.input_tokens, settings.target_tokens)
    return dataclasses.replace(architecture, positions=positions, shared=settings.strategy == "none")
