"""Lists the files of the corpora that are known by name: C4, FineWeb-2 and FineWeb-Edu. They stream from the hub."""

import difflib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from gapsum.io import storage
from gapsum.io.remote.hub import ask_hub
from gapsum.records.types import CorpusFile
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once, warn
from gapsum.text.language_tags import parse_language_tag

# This ends a list of what a corpus may be, in the help and in messages.
CORPUS_NAMES = "c4, c4-realnewslike, fineweb-edu or fineweb-2:LANGUAGE"


class _C4Variant(NamedTuple):
    """A variant of C4 lies in this folder of allenai/c4."""

    folder: str
    training_files: int


_C4_REPOSITORY = "datasets/allenai/c4"
_C4_VARIANTS = {"c4": _C4Variant("en", 1024), "c4-realnewslike": _C4Variant("realnewslike", 512)}

_FINEWEB_2 = "HuggingFaceFW/fineweb-2"
_FINEWEB_EDU = "HuggingFaceFW/fineweb-edu"
# The samples are random and never change. The whole is sorted by crawl, and grows.
_FINEWEB_EDU_FOLDERS = {"10BT": "sample/10BT", "100BT": "sample/100BT", "350BT": "sample/350BT", "all": "data"}


def named_corpus_files(argument: str) -> list[CorpusFile] | None:
    """Return the training files of the corpus that `argument` names, or None if it is a path. None is downloaded."""
    if argument in _C4_VARIANTS:
        if os.path.exists(argument):
            warn(f"{argument} means the corpus on the Hugging Face hub. For the one here, write ./{argument}")
        return _c4_files(argument)
    name, _, variant = argument.partition(":")
    if name not in ("fineweb-2", "fineweb-edu"):
        return None
    if os.path.exists(argument):  # A download of the corpus has this name.
        say_once(f"{argument} is read from this folder, and not from the Hugging Face hub.")
        return None
    return _fineweb_2_files(variant) if name == "fineweb-2" else _fineweb_edu_files(variant)


def closest_corpus_name(argument: str) -> str | None:
    """Return the named corpus that a missing path may be a misspelling of, as `fineweb2:de` is."""
    name, colon, variant = argument.partition(":")
    close = difflib.get_close_matches(name.lower(), [*_C4_VARIANTS, "fineweb-2", "fineweb-edu"], n=1, cutoff=0.8)
    return close[0] + colon + variant if close and "/" not in argument else None


def _c4_files(name: str) -> list[CorpusFile]:
    folder, count = _C4_VARIANTS[name]
    paths = [f"{_C4_REPOSITORY}/{folder}/c4-train.{index:05}-of-{count:05}.json.gz" for index in range(count)]

    def list_folder() -> list[CorpusFile]:
        hub, _ = storage.filesystem("hf://")
        sizes = {entry["name"]: entry["size"] for entry in hub.ls(f"{_C4_REPOSITORY}/{folder}", detail=True)}
        if missing := [path for path in paths if path not in sizes]:
            raise GapsumError(f"it does not list {missing[0]}")
        return [CorpusFile(f"hf://{path}", sizes[path]) for path in paths]

    return ask_hub(
        list_folder,
        _C4_REPOSITORY,
        f"The corpus {name} could not be read from allenai/c4 on the Hugging Face hub",
        f"Check the network and HF_ENDPOINT, or download {folder}/c4-train.*.json.gz and name their folder.",
    )


def _fineweb_edu_files(size: str) -> list[CorpusFile]:
    folders = {name.lower(): folder for name, folder in _FINEWEB_EDU_FOLDERS.items()}
    folder = folders.get(size.lower() or "10bt")
    if folder is None:
        raise GapsumError(
            f"fineweb-edu has no part '{size}'. After the colon, give one of {', '.join(_FINEWEB_EDU_FOLDERS)}. "
            "It is English; for another language, name fineweb-2:LANGUAGE."
        )
    return _parquet_files(_FINEWEB_EDU, folder, "en")


def _fineweb_2_files(language: str) -> list[CorpusFile]:
    """Return the training split of a language. Of several scripts, the one with the most text is taken."""
    if not language:
        raise GapsumError("fineweb-2 needs a language, as in fineweb-2:de or fineweb-2:deu_Latn.")
    wanted = parse_language_tag(language)
    if wanted.language == "en":
        raise GapsumError("FineWeb-2 has no English. Name fineweb-edu or c4.")
    folders = {entry.path.split("/")[1] for entry in _list_tree(_FINEWEB_2, "data", recursive=False)}
    # A folder such as deu_Latn_removed holds what the authors' filters have rejected.
    subsets = sorted(folder for folder in folders if not folder.endswith("_removed"))
    of_language = [subset for subset in subsets if parse_language_tag(subset).language == wanted.language]
    matches = [subset for subset in of_language if wanted.rest in ("", parse_language_tag(subset).rest)]
    # Two varieties may share a short code, and then the one whose own code was given is meant.
    matches = [subset for subset in matches if subset.lower().startswith(f"{language[:3].lower()}_")] or matches
    if not matches:
        raise _unknown_language_error(language, of_language or _close_subsets(language, subsets))

    files_by_subset = {
        subset: _parquet_files(_FINEWEB_2, f"data/{subset}/train", wanted.language) for subset in matches
    }
    largest = max(matches, key=lambda subset: sum(file.size for file in files_by_subset[subset]))
    if len(matches) > 1:
        say_once(f"fineweb-2:{language} is read as fineweb-2:{largest}, the largest of {', '.join(matches)}.")
    return files_by_subset[largest]


def _close_subsets(language: str, subsets: Sequence[str]) -> list[str]:
    """Return the subsets whose language codes are spelt most like the beginning of `language`."""
    codes = {subset.partition("_")[0] for subset in subsets}
    close = difflib.get_close_matches(language[:3].lower(), codes, n=5, cutoff=0.6)
    return [subset for code in close for subset in subsets if subset.startswith(f"{code}_")]


def _unknown_language_error(language: str, close: Sequence[str]) -> GapsumError:
    suggestion = f" Close ones are {', '.join(close)}." if close else ""
    return GapsumError(
        f"FineWeb-2 has no language '{language}'.{suggestion} Give an ISO 639 code, with or without a script, such as "
        f"de or deu_Latn. https://huggingface.co/datasets/{_FINEWEB_2} lists them all."
    )


def _parquet_files(repository: str, folder: str, language: str) -> list[CorpusFile]:
    entries = _list_tree(repository, folder, recursive=True)
    sizes = {entry.path: entry.size for entry in entries if entry.path.endswith(".parquet")}
    if not sizes:
        raise GapsumError(
            f"{repository} on the Hugging Face hub has no Parquet files in {folder}/. "
            f"Name its files as hf://datasets/{repository}/FOLDER."
        )
    return [
        CorpusFile(f"hf://datasets/{repository}/{path}", sizes[path], is_unsorted=True, language=language)
        for path in sorted(sizes)
    ]


def _list_tree(repository: str, folder: str, *, recursive: bool) -> list[Any]:
    """Return the hub's entries for the files and folders in one folder of a data set's repository."""
    from huggingface_hub import list_repo_tree

    return ask_hub(
        lambda: list(list_repo_tree(repository, folder, recursive=recursive, repo_type="dataset")),
        f"datasets/{repository}",
        f"{folder}/ could not be listed in {repository} on the Hugging Face hub",
        "Check the network and HF_ENDPOINT, or download the corpus's Parquet files and name their folder.",
    )
