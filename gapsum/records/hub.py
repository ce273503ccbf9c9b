"""Corpora known by name, which stream from the Hugging Face hub."""

from gapsum.io import storage
from gapsum.records.types import CorpusFile
from gapsum.runtime.errors import GapsumError

_REPOSITORY = "datasets/allenai/c4"
# name: (folder, number of training files)
NAMED_CORPORA = {"c4": ("en", 1024), "c4-realnewslike": ("realnewslike", 512)}


def named_files(name: str) -> list[CorpusFile]:
    folder, count = NAMED_CORPORA[name]
    paths = [f"{_REPOSITORY}/{folder}/c4-train.{index:05}-of-{count:05}.json.gz" for index in range(count)]
    store, _ = storage.filesystem("hf://")
    try:
        sizes = {entry["name"]: entry["size"] for entry in store.ls(f"{_REPOSITORY}/{folder}", detail=True)}
        return [CorpusFile(f"hf://{path}", sizes[path]) for path in paths]
    except Exception as error:  # The hub's client raises its own classes and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        reason = f"it does not list {reason}" if isinstance(error, KeyError) else reason
        raise GapsumError(
            f"The corpus {name} could not be read from allenai/c4 on the Hugging Face hub ({reason}). Check the "
            f"network, HF_ENDPOINT and HF_HUB_OFFLINE, or download {folder}/c4-train.*.json.gz and name their folder."
        ) from error
