"""Corpora known by name, which stream from the Hugging Face hub."""

from gapsum.io import storage
from gapsum.io.hub import ask_hub
from gapsum.records.types import CorpusFile
from gapsum.runtime.errors import GapsumError

_REPOSITORY = "datasets/allenai/c4"
# name: (folder, number of training files)
NAMED_CORPORA = {"c4": ("en", 1024), "c4-realnewslike": ("realnewslike", 512)}


def named_files(name: str) -> list[CorpusFile]:
    folder, count = NAMED_CORPORA[name]
    paths = [f"{_REPOSITORY}/{folder}/c4-train.{index:05}-of-{count:05}.json.gz" for index in range(count)]

    def listed() -> list[CorpusFile]:
        entries = storage.filesystem("hf://")[0].ls(f"{_REPOSITORY}/{folder}", detail=True)
        sizes = {entry["name"]: entry["size"] for entry in entries}
        if missing := [path for path in paths if path not in sizes]:
            raise GapsumError(f"it does not list {missing[0]}")
        return [CorpusFile(f"hf://{path}", sizes[path]) for path in paths]

    return ask_hub(
        listed,
        _REPOSITORY,
        f"The corpus {name} could not be read from allenai/c4 on the Hugging Face hub",
        f"Check the network and HF_ENDPOINT, or download {folder}/c4-train.*.json.gz and name their folder.",
    )
