"""Settings that work, and most likely waste the run. `pretrain` and `plan` warn of them. Needs no torch."""

from collections.abc import Iterator, Sequence

from pretrain.gaps.masking import Masked
from pretrain.shards.folder import ShardFolder
from pretrain.training.settings import PretrainSettings

_MOST_CUT_SHARE = 0.1
# Further repeats teach next to nothing (Muennighoff and others, 2023).
_MOST_EPOCHS = 40


def doubts(settings: PretrainSettings, folders: Sequence[ShardFolder], sample: Sequence[Masked]) -> Iterator[str]:
    cut = sum(example.cut_tokens for example in sample)
    share = cut / (cut + sum(len(example.pair.source) + len(example.pair.target) for example in sample))
    if share > _MOST_CUT_SHARE and any(folder.window for folder in folders):  # Whole documents are meant to be cut.
        yield (
            f"--input-tokens {settings.input_tokens} and --target-tokens {settings.target_tokens} cut off {share:.0%} "
            f"of a sample's tokens. Raise them, or shard with --window {settings.input_tokens}."
        )
    counts = [folder.count("train") for folder in folders]
    weights = settings.weights or counts
    for folder, count, weight in zip(folders, counts, weights, strict=True):
        if (epochs := settings.steps * settings.batch_size * weight / sum(weights) / count) > _MOST_EPOCHS:
            yield (
                f"The run makes {epochs:,.0f} epochs over the {count:,} examples of {folder.path}, and will learn them "
                "by heart. Give more text, or fewer --steps."
            )
