"""Turns a run's resolved settings into its masking, and warns of settings that waste the run. Needs no torch."""

from collections.abc import Collection, Sequence

from gapsum.runtime.progress import warn
from gapsum.training.costs import MAX_EPOCHS, REPEAT_DECAY, TrainingCorpus, discounted
from pretrain.gaps.masking import MaskedExample, Masker, MaskingObjective
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.shards.folder import ShardFolder
from pretrain.training.asking import pretraining_tokens_of_init
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import AnyTokenizer, StockTokenizer

_MAX_CUT_SHARE = 0.1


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
    """Return the masker for resolved settings. A model that transformers builds keeps its own special tokens."""
    marks = None
    if isinstance(tokenizer, StockTokenizer) and settings.init:
        marks = pretraining_tokens_of_init(settings, tokenizer)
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

    paths, counts = [folder.path for folder in folders], [folder.count("train") for folder in folders]
    warn_of_repeats(settings, training_corpora(paths, counts, settings.weights))


def training_corpora(
    paths: Sequence[str], counts: Sequence[int], weights: Sequence[float], estimated: Collection[str] = ()
) -> list[TrainingCorpus]:
    """Return the shard folders with their shares of a run. The counts of the paths in `estimated` are not exact."""
    weights = weights or counts
    return [
        TrainingCorpus(path, count, weight / sum(weights), is_estimate=path in estimated)
        for path, count, weight in zip(paths, counts, weights, strict=True)
    ]


def warn_of_repeats(settings: PretrainSettings, corpora: Sequence[TrainingCorpus]) -> None:
    """Warn of each corpus that the run repeats so often that further epochs teach nothing."""
    for corpus in corpora:
        epochs = corpus.epochs(settings.steps * settings.batch_size)
        if epochs > MAX_EPOCHS:
            about = "about " if corpus.is_estimate else ""
            warn(
                f"The run makes {about}{epochs:,.0f} epochs over the {corpus.examples:,} examples of {corpus.path}, "
                f"and will learn them by heart. They are worth {discounted(epochs, REPEAT_DECAY):.0f} epochs of new "
                "text. Give more text, or fewer --steps; `gapsum plan --hours` finds a run that suits the text."
            )
