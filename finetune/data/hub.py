"""Known sets on the Hugging Face hub. Only data files are fetched: a repository's script is never run."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from finetune.data.catalog import AUTHORS_FILES, Known
from finetune.data.rows import TableReader
from finetune.data.split_files import SplitFiles, holds_rows, split_files_of, splits_by_name
from gapsum.io.hub import ask_hub
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

_CONVERTED = "refs/convert/parquet"  # The branch on which the hub keeps its own Parquet copy of a data set.


class HubCopy(NamedTuple):
    repository: str
    folders: list[tuple[str, str]]  # Branch and folder; the first that has the whole set is read.


# The other sets must be downloaded by hand.
ON_HUB = {
    "xsum": HubCopy("EdinburghNLP/xsum", [("main", "data"), (_CONVERTED, "default")]),
    "cnn_dailymail": HubCopy("abisee/cnn_dailymail", [("main", "3.0.0")]),
    "multi_news": HubCopy("alexfabbri/multi_news", [("main", "data"), (_CONVERTED, "default")]),
    "gigaword": HubCopy("Harvard/gigaword", [("main", "data"), (_CONVERTED, "default")]),
    "reddit_tifu": HubCopy("ctr4si/reddit_tifu", [(_CONVERTED, "long"), ("main", "data")]),
    "big_patent": HubCopy("NortheasternUniversity/big_patent", [("main", "all")]),
    "arxiv": HubCopy("ccdv/arxiv-summarization", [("main", "document"), (_CONVERTED, "document")]),
    "pubmed": HubCopy("ccdv/pubmed-summarization", [("main", "document"), (_CONVERTED, "document")]),
    "aeslc": HubCopy("Yale-LILY/aeslc", [("main", "data"), (_CONVERTED, "default")]),
    "billsum": HubCopy("FiscalNote/billsum", [("main", "data")]),
}


def _by_hand(known: Known) -> str:
    return f"{AUTHORS_FILES[known.name]}; put them in a folder, unpacked, and give it as {known.name}=FOLDER."


def hub_split_files(known: Known, table: TableReader) -> SplitFiles:
    """Lists the files; each is downloaded, into the hub's own cache, when its part is read."""
    if known.name not in ON_HUB:
        raise GapsumError(f"{known.name} must be downloaded by hand. Get {_by_hand(known)}")
    repository, folders = ON_HUB[known.name]
    for branch, folder in folders:
        names = _ask(known, repository, functools.partial(_listed, repository, branch))
        files = sorted(name for name in names if name.startswith(folder + "/") and holds_rows(name))
        # The hub's own copy of a large set stops after 5 GB, in a folder such as `partial-train`.
        if files and not any("/partial" in file for file in files):
            files = [file for file in files if file.endswith(".parquet")] or files
            download = functools.partial(_download, known, repository, branch)
            split_files = split_files_of(splits_by_name(files, folder, known), folder, table, fetch=download)
            split_files.notes.insert(0, f"From {repository} ({branch}, {folder}/) on the hub.")
            return split_files
    raise GapsumError(
        f"{repository} on the Hugging Face hub has no whole copy of {known.name} that can be read without "
        f"running a script. Get {_by_hand(known)}"
    )


def _listed(repository: str, branch: str) -> list[str]:
    from huggingface_hub import list_repo_files
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return list_repo_files(repository, repo_type="dataset", revision=branch)
    except RevisionNotFoundError:
        return []


def _download(known: Known, repository: str, branch: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return _ask(known, repository, lambda: str(hf_hub_download(repository, file, repo_type="dataset", revision=branch)))


def _ask(known: Known, repository: str, action: Callable[[], T]) -> T:
    return ask_hub(
        action,
        f"datasets/{repository}",
        f"{known.name} could not be downloaded from {repository} on the Hugging Face hub",
        f"Check the network and HF_ENDPOINT. Or get {_by_hand(known)}",
    )
