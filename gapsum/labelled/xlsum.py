"""Knows XL-Sum's 45 sets: their languages and sizes, the names that users give them, and the authors' files."""

import difflib
import functools
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gapsum.io.scratch import temporary_folder
from gapsum.records import open_stored
from gapsum.runtime.errors import GapsumError
from gapsum.text.language_tags import parse_language_tag

PREFIX = "xlsum:"
REPOSITORY = "csebuetnlp/xlsum"


class Subset(NamedTuple):
    """A subset is scored by the rules of `language`. Its validation and test splits have `held_out_rows` each."""

    language: str
    training_rows: int
    held_out_rows: int


# These are the names and sizes of version 2.0, from https://github.com/csebuetnlp/xl-sum.
SUBSETS = {
    "amharic": Subset("am", 5_761, 719),
    "arabic": Subset("ar", 37_519, 4_689),
    "azerbaijani": Subset("az", 6_478, 809),
    "bengali": Subset("bn", 8_102, 1_012),
    "burmese": Subset("my", 4_569, 570),
    "chinese_simplified": Subset("zh", 37_362, 4_670),
    "chinese_traditional": Subset("zh", 37_373, 4_670),
    "english": Subset("en", 306_522, 11_535),
    "french": Subset("fr", 8_697, 1_086),
    "gujarati": Subset("gu", 9_119, 1_139),
    "hausa": Subset("ha", 6_418, 802),
    "hindi": Subset("hi", 70_778, 8_847),
    "igbo": Subset("ig", 4_183, 522),
    "indonesian": Subset("id", 38_242, 4_780),
    "japanese": Subset("ja", 7_113, 889),
    "kirundi": Subset("rn", 5_746, 718),
    "korean": Subset("ko", 4_407, 550),
    "kyrgyz": Subset("ky", 2_266, 500),
    "marathi": Subset("mr", 10_903, 1_362),
    "nepali": Subset("ne", 5_808, 725),
    "oromo": Subset("om", 6_063, 757),
    "pashto": Subset("ps", 14_353, 1_794),
    "persian": Subset("fa", 47_251, 5_906),
    "pidgin": Subset("en", 9_208, 1_151),  # West African Pidgin English has no rules of its own.
    "portuguese": Subset("pt", 57_402, 7_175),
    "punjabi": Subset("pa", 8_215, 1_026),
    "russian": Subset("ru", 62_243, 7_780),
    "scottish_gaelic": Subset("gd", 1_313, 500),
    "serbian_cyrillic": Subset("sr", 7_275, 909),
    "serbian_latin": Subset("sr", 7_276, 909),
    "sinhala": Subset("si", 3_249, 500),
    "somali": Subset("so", 5_962, 745),
    "spanish": Subset("es", 38_110, 4_763),
    "swahili": Subset("sw", 7_898, 987),
    "tamil": Subset("ta", 16_222, 2_027),
    "telugu": Subset("te", 10_421, 1_302),
    "thai": Subset("th", 6_616, 826),
    "tigrinya": Subset("ti", 5_451, 681),
    "turkish": Subset("tr", 27_176, 3_397),
    "ukrainian": Subset("uk", 43_201, 5_399),
    "urdu": Subset("ur", 67_665, 8_458),
    "uzbek": Subset("uz", 4_728, 590),
    "vietnamese": Subset("vi", 32_111, 4_013),
    "welsh": Subset("cy", 9_732, 1_216),
    "yoruba": Subset("yo", 6_350, 793),
}
# These tags name a subset that its language's code does not. The code alone means the first subset with that code.
_SUBSET_BY_TAG = {
    ("zh", "hant"): "chinese_traditional",
    ("zh", "tw"): "chinese_traditional",
    ("zh", "hk"): "chinese_traditional",
    ("zh", "cn"): "chinese_simplified",
    ("sr", "latn"): "serbian_latin",
    ("pcm", ""): "pidgin",
    ("pcm", "latn"): "pidgin",
}
# This is the authors' word for each split, as in french_val.jsonl.
_SPLIT_WORDS = {"train": "train", "validation": "val", "test": "test"}
# This is a table or an archive of the authors, or the subset's folder in the hub's Parquet copy.
_AUTHORS_NAME = re.compile(
    rf"(?:.*/)?({'|'.join(SUBSETS)})(?:_(?:train|val|test)\.|_XLSum_|/(?:train|validation|test)/)"
)
_SCRIPT_LETTERS = 4


def subset_name(language: str) -> str:
    """Return the subset that a name such as `french`, or a code such as `fr` or `fra_Latn`, stands for."""
    name = re.sub("[- ]", "_", language.lower())
    if name in SUBSETS:
        return name
    tag = parse_language_tag(name)
    if tag in _SUBSET_BY_TAG:
        return _SUBSET_BY_TAG[tag]
    with_code = [subset for subset in SUBSETS if SUBSETS[subset].language == tag.language]
    if with_code and len(tag.rest) in (0, _SCRIPT_LETTERS):
        return with_code[0]

    with_word = [subset for subset in SUBSETS if name in subset.split("_")]
    close = with_code or with_word or difflib.get_close_matches(name, SUBSETS, n=3, cutoff=0.7)
    if close:
        remedy = f"Did you mean {' or '.join(PREFIX + subset for subset in close)}?"
    else:
        remedy = f"After {PREFIX} give one of these, or its ISO 639 code: {', '.join(SUBSETS)}."
    raise GapsumError(f"XL-Sum has no language '{language}'. {remedy}")


def archive_name(subset: str) -> str:
    """Return the name of the archive in which the authors distribute a subset."""
    return f"{subset}_XLSum_v2.0.tar.bz2"


def table_names(subset: str) -> dict[str, str]:
    """Return the split of each table in a subset's archive, by the table's name."""
    return {f"{subset}_{word}.jsonl": split for split, word in _SPLIT_WORDS.items()}


def files_of_subset(subset: str, files: Sequence[str], path: str) -> list[str]:
    """Return the files at `path` without those of other subsets, since the authors' whole download has all 45."""
    subset_by_file = {file: name[1] for file in files if (name := _AUTHORS_NAME.match(file))}
    if not subset_by_file:
        return list(files)
    if own := [file for file, name in subset_by_file.items() if name == subset]:
        return own
    other = min(subset_by_file.values())
    raise GapsumError(
        f"{path} has XL-Sum's files for {other}, and none for {subset}. Give it as {PREFIX}{other}={path}"
    )


def table_unpacker(subset: str, fetch_archive: Callable[[], str]) -> Callable[[str], str]:
    """Return a function that gives a local path for a table's name. Its first call fetches and unpacks the archive."""
    unpack_once = functools.cache(lambda: _unpack(subset, fetch_archive()))
    return lambda table: os.path.join(unpack_once(), os.path.basename(table))


def _unpack(subset: str, archive: str) -> str:
    """Write a subset's three tables to a temporary folder, and return it. The archive's own paths are not used."""
    folder, missing = temporary_folder(), set(table_names(subset))
    try:
        with open_stored(archive) as stream, tarfile.open(fileobj=stream, mode="r|*") as members:
            for member in members:
                name = os.path.basename(member.name)
                if name in missing and member.isfile() and (content := members.extractfile(member)):
                    with open(os.path.join(folder, name), "wb") as table:
                        shutil.copyfileobj(content, table)
                    missing.remove(name)
    except (tarfile.TarError, EOFError) as error:
        raise GapsumError(f"{archive} is cut off or damaged ({error}). Remove it, and download it again.") from error
    if missing:
        raise GapsumError(f"{archive} has no {min(missing)}. Remove it, and download it again.")
    return folder
