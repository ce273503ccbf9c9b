"""Known sets on the Hugging Face hub. Only data files are fetched: a repository's script is never run."""

import contextlib
import functools
from collections.abc import Iterator

from finetune.data.catalog import Known
from finetune.data.rows import TableReader
from finetune.data.split_files import SplitFiles, holds_rows, split_files_of
from gapsum.runtime.errors import GapsumError


def _by_hand(known: Known) -> str:
    return f"{known.files}; put them in a folder, unpacked, and give it as {known.name}=FOLDER."


def hub_split_files(known: Known, table: TableReader) -> SplitFiles:
    """Lists the files; each is downloaded, into the hub's own cache, when its part is read."""
    if known.repository is None:
        raise GapsumError(f"{known.name} must be downloaded by hand. Get {_by_hand(known)}")
    import huggingface_hub
    from huggingface_hub.errors import RevisionNotFoundError

    for branch, folder in known.hub_folders:
        with _hub_errors(known):
            try:
                names = huggingface_hub.list_repo_files(known.repository, repo_type="dataset", revision=branch)
            except RevisionNotFoundError:
                continue
        files = sorted(name for name in names if name.startswith(folder + "/") and holds_rows(name))
        # The hub's own copy of a large set stops after 5 GB, in a folder such as `partial-train`.
        if files and not any("/partial" in file for file in files):
            files = [file for file in files if file.endswith(".parquet")] or files
            split_files = split_files_of(files, folder, table, fetch=functools.partial(_download, known, branch))
            return SplitFiles(
                split_files.parts, [f"From {known.repository} ({branch}, {folder}/) on the hub.", *split_files.notes]
            )
    raise GapsumError(
        f"{known.repository} on the Hugging Face hub has no whole copy of {known.name} that can be read without "
        f"running a script. Get {_by_hand(known)}"
    )


def _download(known: Known, branch: str, file: str) -> str:
    import huggingface_hub

    with _hub_errors(known):
        return str(huggingface_hub.hf_hub_download(str(known.repository), file, repo_type="dataset", revision=branch))


@contextlib.contextmanager
def _hub_errors(known: Known) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its own classes and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise GapsumError(
            f"{known.name} could not be downloaded from {known.repository} on the Hugging Face hub ({reason}). "
            f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. Or get {_by_hand(known)}"
        ) from error
