"""`--clean-references`: a reference that its document does not support teaches the model to invent."""

from collections.abc import Iterator, Sequence

from finetune.evaluation.support.checker import Checker
from finetune.training.parts import DistributedParts
from finetune.training.splits import Splits
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.training.run import RunFolder

_LEFT_OUT = "left_out_ids.json"


def leave_out_unsupported(
    splits: Splits, checker: Checker, least: float, parts: DistributedParts, run: RunFolder
) -> None:
    """Of the training split alone. The scores are stored, so that every start leaves out the same examples."""

    def score(places: Sequence[int]) -> Iterator[float | None]:
        examples = splits.examples("train", places)
        return (it["support"] for it in checker.check((it.document, it.references[0]) for it in examples))

    def record() -> None:
        ids = [splits.examples("train", [place])[0].id for place, stays in enumerate(staying) if not stays]
        storage.write_json(path := storage.join(run.path, _LEFT_OUT), ids, indent=0)
        say(f"{len(ids):,} of {count:,} training references have a support under {least:g} and are left out: {path}")
        if unchecked := supports.count(None):
            warn(f"{unchecked:,} training references stay unchecked, since {checker.name} cannot read them.")
        if not kept:
            raise GapsumError("No training reference is left. Lower --min-support, or drop --clean-references.")
        if len(kept) < len(ids):
            warn("That is most of them. The references may be very abstractive; a lower --min-support keeps more.")

    splits.numbers["train"] = splits.drawn  # After running out of memory, a run starts again in the same process.
    key = splits.key_of_training(checker.name, checker.language)
    count, folder = splits.size("train"), storage.join(run.path, "reference_support", key)
    supports = list(parts.items(folder, count, score, "Checking references", "references"))
    staying = [support is None or support >= least for support in supports]
    kept = [number for number, stays in zip(splits.numbers["train"], staying, strict=True) if stays]
    parts.world.run_on_first_rank(record)
    splits.numbers["train"] = kept
    run.config["derived"]["dataset"]["train_examples"] = len(kept)
