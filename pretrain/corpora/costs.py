"""Tells `gapsum plan` how much text `gapsum corpus` will write."""

import contextlib

from cluster.ray_data.job import MANIFEST_FILE
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Cost, PlannedOutputs
from pretrain.corpora.pages import names_web_archives
from pretrain.corpora.settings import CorpusSettings
from pretrain.shards.text_size import estimate_text_bytes


def corpus_costs(settings: CorpusSettings, planned: PlannedOutputs) -> list[Cost]:
    """Tell later stages that the corpus keeps all the text of its inputs, which is an upper bound. It has no cost.

    They are told nothing of a finished corpus, whose own files say more, or of a crawl, whose size says little.
    """
    out = storage.absolute(settings.out)
    if storage.exists(storage.join(out, MANIFEST_FILE)) or any(map(names_web_archives, settings.inputs)):
        return []
    with contextlib.suppress(GapsumError):  # An earlier stage may have yet to write the inputs.
        planned.text_bytes[out] = sum(
            estimate_text_bytes(path, settings.max_files, planned) for path in settings.inputs
        )
    return []
