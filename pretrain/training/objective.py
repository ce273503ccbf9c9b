"""Turns a run's resolved settings into its masking, and warns of settings that waste the run. Needs no torch."""

from collections.abc import Sequence

from gapsum.model.resolve import resolve_model
from gapsum.runtime.progress import warn
from pretrain.gaps.masking import MaskedExample, Masker, MaskingObjective
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.shards.folder import ShardFolder
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import AnyTokenizer, StockTokenizer

_MAX_CUT_SHARE = 0.1
# Further repeats teach next to nothing (Muennighoff and others, 2023).
_MAX_EPOCHS = 40


def objective_of(settings: PretrainSettings) -> MaskingObjective:
    """Return the objective that resolved settings describe."""
    return MaskingObjective(
        strategy=settings.strategy,
        ratios=settings.ratio,
        kept_share=settings.kept_share,
        score_noise=settings.score_noise,
        word_mask_ratio=settings.word_mask_ratio,
        phrase_words=settings.phrase_words,
        input_tokens=settings.input_tokens,
        target_tokens=settings.target_tokens,
    )


def masker_of(settings: PretrainSettings, tokenizer: AnyTokenizer) -> Masker:
    """Return the masker for resolved settings. A T5 or a BART keeps its own special tokens."""
    marks = None
    if isinstance(tokenizer, StockTokenizer) and settings.init:
        config = resolve_model(settings.init).config
        # T5 learns the task under the prefix with which it will later be asked for summaries.
        task = (config.get("task_specific_params") or {}).get("summarization", config)
        marks = tokenizer.marks(task.get("prefix") or "", config.get("vocab_size", tokenizer.size))
    pieces = tokenizer.pieces(range(tokenizer.size)) if settings.strategy == KEY_PHRASE else ()
    return Masker(objective_of(settings), tokenizer.word_starts(), pieces, marks)


def warn_of_waste(settings: PretrainSettings, folders: Sequence[ShardFolder], sample: Sequence[MaskedExample]) -> None:
    """Warn if the lengths cut off much of a sample of examples, or if the run repeats its examples very often."""
    cut_tokens = sum(example.cut_tokens for example in sample)
    kept_tokens = sum(len(example.pair.source) + len(example.pair.target) for example in sample)
    cut_share = cut_tokens / (cut_tokens + kept_tokens)
    has_windows = any(folder.window for folder in folders)  # Shards of whole documents are meant to be cut.
    if cut_share > _MAX_CUT_SHARE and has_windows:
        warn(
            f"--input-tokens {settings.input_tokens} and --target-tokens {settings.target_tokens} cut off "
            f"{cut_share:.0%} of a sample's tokens. Raise them, or shard with --window {settings.input_tokens}."
        )

    counts = [folder.count("train") for folder in folders]
    weights = settings.weights or counts
    for folder, count, weight in zip(folders, counts, weights, strict=True):
        epochs = settings.steps * settings.batch_size * weight / sum(weights) / count
        if epochs > _MAX_EPOCHS:
            warn(
                f"The run makes {epochs:,.0f} epochs over the {count:,} examples of {folder.path}, and will learn them "
                "by heart. Give more text, or fewer --steps."
            )
