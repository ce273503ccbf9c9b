"""Lists the known data sets, the 12 of the PEGASUS paper, NYT and XL-Sum: their presets, sizes and sources."""

import os
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gapsum.labelled import xlsum
from gapsum.runtime.credentials import redact


@dataclass(frozen=True)
class KnownDataset:
    """A known data set brings these defaults for training, decoding and scoring."""

    name: str
    input_tokens: int
    target_tokens: int
    alpha: float  # The exponent of the length penalty.
    learning_rate: float
    steps: int  # An upper bound: the best validation checkpoint is kept.
    lead_sentences: int
    sizes: tuple[int, int, int] | None  # The rows in the published training, validation and test splits.
    third_score: Literal["rougeL", "rougeLsum"] = "rougeL"  # What papers report beside ROUGE-1 and ROUGE-2.
    limited_recall: bool = False  # Its scores are recall, with the output cut to the reference's length.
    language: str = "en"


_SETS = (
    # Name, input tokens, target tokens, alpha, learning rate, steps, LEAD sentences, sizes.
    KnownDataset("xsum", 512, 64, 0.6, 1e-4, 30_000, 1, (204_045, 11_332, 11_334)),
    KnownDataset("cnn_dailymail", 1024, 128, 0.8, 1e-3, 210_000, 3, (287_113, 13_368, 11_490), third_score="rougeLsum"),
    KnownDataset("newsroom", 512, 128, 0.8, 1e-3, 190_000, 3, (995_041, 108_837, 108_862)),
    KnownDataset("multi_news", 1024, 256, 0.8, 1e-4, 60_000, 3, (44_972, 5_622, 5_622)),
    KnownDataset("gigaword", 128, 32, 0.6, 1e-4, 300_000, 1, (3_803_957, 189_651, 1_951)),
    KnownDataset("wikihow", 512, 256, 0.6, 1e-4, 180_000, 3, (157_252, 5_599, 5_577)),
    KnownDataset("reddit_tifu", 512, 128, 0.6, 1e-4, 8_000, 1, (33_711, 4_214, 4_214)),
    KnownDataset("big_patent", 1024, 256, 0.7, 1e-4, 50_000, 3, (1_207_222, 67_068, 67_072)),
    KnownDataset("arxiv", 1024, 256, 0.8, 1e-4, 500_000, 3, (203_037, 6_436, 6_440)),
    KnownDataset("pubmed", 1024, 256, 0.8, 1e-4, 500_000, 3, (119_924, 6_633, 6_658)),
    KnownDataset("aeslc", 512, 32, 0.6, 1e-4, 32_000, 1, (14_436, 1_960, 1_906)),
    KnownDataset("billsum", 1024, 256, 0.6, 1e-4, 180_000, 3, (17_054, 1_895, 3_269)),
    KnownDataset("nyt", 800, 200, 0.95, 1e-4, 50_000, 3, None, third_score="rougeLsum", limited_recall=True),
)
KNOWN_DATASETS = {known.name: known for known in _SETS}
# The authors of these sets publish fewer than three splits, so gapsum draws the others.
PARTLY_DRAWN = ("reddit_tifu", "billsum")


def _xlsum_dataset(name: str, subset: xlsum.Subset) -> KnownDataset:
    """Return a set with the lengths and the alpha of the published mT5.

    That model was trained on all sets at once, so the rate and the steps are gapsum's choice: T5's usual rate, and ten
    epochs in batches of 256, but no fewer steps than on a user's own data.
    """
    steps = max(round(10 * subset.training_rows / 256), 2000)
    sizes = subset.training_rows, subset.held_out_rows, subset.held_out_rows
    return KnownDataset(xlsum.PREFIX + name, 512, 84, 0.6, 1e-3, steps, 1, sizes, language=subset.language)


XLSUM_DATASETS = {name: _xlsum_dataset(name, subset) for name, subset in xlsum.SUBSETS.items()}

# Messages say what the authors of each set distribute, and where.
AUTHORS_FILES = {
    "xsum": "bbc-summary-data/*.summary and the split's JSON file, by way of https://github.com/EdinburghNLP/XSum",
    "cnn_dailymail": "the .story files and url_lists/, by way of https://github.com/abisee/cnn-dailymail",
    "newsroom": "train.jsonl.gz, dev.jsonl.gz and test.jsonl.gz from http://lil.datasets.cornell.edu/newsroom/",
    "multi_news": "{train,val,test}.src and .tgt, by way of https://github.com/Alex-Fabbri/Multi-News",
    "gigaword": "sumdata/ by way of https://github.com/harvardnlp/sent-summary, or UniLM's org_data/",
    "wikihow": "wikihowAll.csv and all_{train,val,test}.txt from https://github.com/mahnazkoupaee/WikiHow-Dataset",
    "reddit_tifu": "tifu_all_tokenized_and_filtered.json, by way of https://github.com/ctr4si/MMN",
    "big_patent": "the folders train/, val/ and test/, by way of https://evasharma.github.io/bigpatent/",
    "arxiv": "train.txt, val.txt and test.txt, by way of https://github.com/armancohan/long-summarization",
    "pubmed": "train.txt, val.txt and test.txt, by way of https://github.com/armancohan/long-summarization",
    "aeslc": "the folder enron_subject_line/ from https://github.com/ryanzhumich/AESLC",
    "billsum": "us_{train,test}_data_final_OFFICIAL.jsonl, by way of https://github.com/FiscalNote/BillSum",
    "nyt": "the unpacked .xml files of LDC2008T19, under a licence from https://catalog.ldc.upenn.edu/LDC2008T19",
    **{
        known.name: f"{', '.join(xlsum.table_names(name))} from https://github.com/csebuetnlp/xl-sum"
        for name, known in XLSUM_DATASETS.items()
    },
}


class HubFolder(NamedTuple):
    """A data set's files may lie in this folder on this branch of its repository."""

    branch: str
    folder: str


class HubCopy(NamedTuple):
    """The Hugging Face hub has a set in this repository. The first of the folders that has the whole set is read."""

    repository: str
    folders: list[HubFolder]


def _main(folder: str) -> HubFolder:
    return HubFolder("main", folder)


def _converted(folder: str) -> HubFolder:
    """Return a folder on the branch where the hub keeps its own Parquet copy of a data set."""
    return HubFolder("refs/convert/parquet", folder)


# The other sets must be downloaded by hand.
ON_HUB = {
    "xsum": HubCopy("EdinburghNLP/xsum", [_main("data"), _converted("default")]),
    "cnn_dailymail": HubCopy("abisee/cnn_dailymail", [_main("3.0.0")]),
    "multi_news": HubCopy("alexfabbri/multi_news", [_main("data"), _converted("default")]),
    "gigaword": HubCopy("Harvard/gigaword", [_main("data"), _converted("default")]),
    "reddit_tifu": HubCopy("ctr4si/reddit_tifu", [_converted("long"), _main("data")]),
    "big_patent": HubCopy("NortheasternUniversity/big_patent", [_main("all")]),
    "arxiv": HubCopy("ccdv/arxiv-summarization", [_main("document"), _converted("document")]),
    "pubmed": HubCopy("ccdv/pubmed-summarization", [_main("document"), _converted("document")]),
    "aeslc": HubCopy("Yale-LILY/aeslc", [_main("data"), _converted("default")]),
    "billsum": HubCopy("FiscalNote/billsum", [_main("data")]),
    **{known.name: HubCopy(xlsum.REPOSITORY, [_main("data")]) for known in XLSUM_DATASETS.values()},
}


def find_known_dataset(dataset: str) -> KnownDataset | None:
    """Return the known set that `NAME` or `NAME=PATH` names, or None for a user's own files.

    Raises GapsumError for a language that XL-Sum lacks.
    """
    name = dataset.partition("=")[0]
    if name.startswith(xlsum.PREFIX):
        return XLSUM_DATASETS[xlsum.subset_name(name.removeprefix(xlsum.PREFIX))]
    return KNOWN_DATASETS.get(name)


def dataset_path(dataset: str) -> str | None:
    """Return the path in a DATASET argument, or None for a bare name, which means the hub."""
    if find_known_dataset(dataset) is None:
        return dataset
    _, equals, path = dataset.partition("=")
    return path if equals else None


def short_name(dataset: str) -> str:
    """Return a name for tables and folders: the known set's, or that of the file or folder without its suffixes."""
    if known := find_known_dataset(dataset):
        return known.name.replace(":", "-")
    path = redact(dataset) if "://" in dataset else os.path.abspath(os.path.expanduser(dataset))
    before_wildcards = re.split(r"[*?]", path)[0]
    name = os.path.basename(before_wildcards.rstrip("/"))
    stem = re.sub(r"(\.[A-Za-z]\w{1,6}){1,2}$", "", name)
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "dataset"
