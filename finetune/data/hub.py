"""Known sets on the Hugging Face hub. Only data files are fetched: a repository's script is never run."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from finetune.data.catalog import AUTHORS_FILES, Known
from finetune.data.rows import TableReader
from finetune.data.split_files import SplitFiles, holds_rows, split_files_of
from gapsum.runtime.errors import GapsumError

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
    import huggingface_hub
    from huggingface_hub.errors import RevisionNotFoundError

    repository, folders = ON_HUB[known.name]
    for branch, folder in folders:
        with _hub_errors(known, repository):
            try:
                names = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=branch)
            except RevisionNotFoundError:
                continue
        files = sorted(name for name in names if name.startswith(folder + "/") and holds_rows(name))
        # The hub's own copy of a large set stops after 5 GB, in a folder such as `partial-train`.
        if files and not any("/partial" in file for file in files):
            files = [file for file in files if file.endswith(".parquet")] or files
            split_files = split_files_of(
                files, folder, table, fetch=functools.partial(_download, known, repository, branch)
            )
            split_files.notes.insert(0, f"From {repository} ({branch}, {folder}/) on the hub.")
            return split_files
    raise GapsumError(
        f"{repository} on the Hugging Face hub has no whole copy of {known.name} that can be read without "
        f"running a script. Get {_by_hand(known)}"
    )


def _download(known: Known, repository: str, branch: str, file: str) -> str:
    import huggingface_hub

    with _hub_errors(known, repository):
        return str(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=branch))


@contextlib.contextmanager
def _hub_errors(known: Known, repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its own classes and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise GapsumError(
            f"{known.name} could not be downloaded from {repository} on the Hugging Face hub ({reason}). "
            f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. Or get {_by_hand(known)}"
        ) from error
