"""The 12 data sets of the PEGASUS paper, and NYT: their presets, published scores, and where they are found."""

import os
import re
from dataclasses import dataclass
from typing import Literal

PublishedScores = tuple[float, float, float]  # ROUGE-1, ROUGE-2 and the set's third score; F1.

CONVERTED = "refs/convert/parquet"  # The branch on which the hub keeps its own Parquet copy of a data set.


@dataclass(frozen=True, kw_only=True)
class Known:
    name: str
    input_tokens: int
    target_tokens: int
    alpha: float
    learning_rate: float
    steps: int  # An upper bound: the best validation checkpoint is kept.
    lead_sentences: int
    published: dict[str, PublishedScores]  # By model, after fine-tuning on the whole training part.
    published_zero_shot: PublishedScores | None = None  # Of PEGASUS-large.
    third_score: Literal["rougeL", "rougeLsum"] = "rougeL"
    limited_recall: bool = False  # Its scores are recall, with the output cut to the reference's length.
    sizes: tuple[int, int, int] | None  # Of the whole set's training, validation and test parts.
    repository: str | None = None  # On the hub; None where the files must be downloaded by hand.
    hub_folders: tuple[tuple[str, str], ...] = ()  # Branch and folder; the first that has the whole set is read.
    files: str  # What the authors distribute, and where.


def _published(
    on_c4: PublishedScores, on_news: PublishedScores, mixed: PublishedScores | None = None
) -> dict[str, PublishedScores]:
    scores = {"PEGASUS-large (C4)": on_c4, "PEGASUS-large (HugeNews)": on_news}
    return scores | ({"PEGASUS-large (mixed)": mixed} if mixed else {})


_SETS = (
    Known(
        name="xsum",
        input_tokens=512,
        target_tokens=64,
        alpha=0.6,
        learning_rate=1e-4,
        steps=30_000,
        lead_sentences=1,
        published=_published((45.20, 22.06, 36.99), (47.21, 24.56, 39.25), (47.60, 24.83, 39.64)),
        published_zero_shot=(19.27, 3.00, 12.72),
        sizes=(204_045, 11_332, 11_334),
        repository="EdinburghNLP/xsum",
        hub_folders=(("main", "data"), (CONVERTED, "default")),
        files="bbc-summary-data/*.summary and the split's JSON file, by way of https://github.com/EdinburghNLP/XSum",
    ),
    Known(
        name="cnn_dailymail",
        input_tokens=1024,
        target_tokens=128,
        alpha=0.8,
        learning_rate=1e-3,
        steps=210_000,
        lead_sentences=3,
        published=_published((43.90, 21.20, 40.76), (44.17, 21.47, 41.11), (44.16, 21.56, 41.30)),
        published_zero_shot=(32.90, 13.28, 29.38),
        third_score="rougeLsum",
        sizes=(287_113, 13_368, 11_490),
        repository="abisee/cnn_dailymail",
        hub_folders=(("main", "3.0.0"),),
        files="the .story files and url_lists/, by way of https://github.com/abisee/cnn-dailymail",
    ),
    Known(
        name="newsroom",
        input_tokens=512,
        target_tokens=128,
        alpha=0.8,
        learning_rate=1e-3,
        steps=190_000,
        lead_sentences=3,
        published=_published((45.07, 33.39, 41.28), (45.15, 33.51, 41.33), (45.98, 34.20, 42.18)),
        sizes=(995_041, 108_837, 108_862),
        files="train.jsonl.gz, dev.jsonl.gz and test.jsonl.gz from http://lil.datasets.cornell.edu/newsroom/",
    ),
    Known(
        name="multi_news",
        input_tokens=1024,
        target_tokens=256,
        alpha=0.8,
        learning_rate=1e-4,
        steps=60_000,
        lead_sentences=3,
        published=_published((46.74, 17.95, 24.26), (47.52, 18.72, 24.91), (47.65, 18.75, 24.95)),
        sizes=(44_972, 5_622, 5_622),
        repository="alexfabbri/multi_news",
        hub_folders=(("main", "data"), (CONVERTED, "default")),
        files="{train,val,test}.src and .tgt, by way of https://github.com/Alex-Fabbri/Multi-News",
    ),
    Known(
        name="gigaword",
        input_tokens=128,
        target_tokens=32,
        alpha=0.6,
        learning_rate=1e-4,
        steps=300_000,
        lead_sentences=1,
        published=_published((38.75, 19.96, 36.14), (39.12, 19.86, 36.24), (39.65, 20.47, 36.76)),
        sizes=(3_803_957, 189_651, 1_951),
        repository="Harvard/gigaword",
        hub_folders=(("main", "data"), (CONVERTED, "default")),
        files="sumdata/ by way of https://github.com/harvardnlp/sent-summary, or UniLM's org_data/",
    ),
    Known(
        name="wikihow",
        input_tokens=512,
        target_tokens=256,
        alpha=0.6,
        learning_rate=1e-4,
        steps=180_000,
        lead_sentences=3,
        # The mixed model's score was taken on text that was prepared in another way.
        published=_published((43.07, 19.70, 34.79), (41.35, 18.51, 33.42)),
        sizes=(157_252, 5_599, 5_577),
        files="wikihowAll.csv and all_{train,val,test}.txt from https://github.com/mahnazkoupaee/WikiHow-Dataset",
    ),
    Known(
        name="reddit_tifu",
        input_tokens=512,
        target_tokens=128,
        alpha=0.6,
        learning_rate=1e-4,
        steps=8_000,
        lead_sentences=1,
        published=_published((26.54, 8.94, 21.64), (26.63, 9.01, 21.60), (27.99, 9.81, 22.94)),
        sizes=(33_711, 4_214, 4_214),
        repository="ctr4si/reddit_tifu",
        hub_folders=((CONVERTED, "long"), ("main", "data")),
        files="tifu_all_tokenized_and_filtered.json, by way of https://github.com/ctr4si/MMN",
    ),
    Known(
        name="big_patent",
        input_tokens=1024,
        target_tokens=256,
        alpha=0.7,
        learning_rate=1e-4,
        steps=50_000,
        lead_sentences=3,
        # The mixed model's score was taken on text that was prepared in another way.
        published=_published((53.63, 33.16, 42.25), (53.41, 32.89, 42.07)),
        sizes=(1_207_222, 67_068, 67_072),
        repository="NortheasternUniversity/big_patent",
        hub_folders=(("main", "all"),),
        files="the folders train/, val/ and test/, by way of https://evasharma.github.io/bigpatent/",
    ),
    Known(
        name="arxiv",
        input_tokens=1024,
        target_tokens=256,
        alpha=0.8,
        learning_rate=1e-4,
        steps=500_000,
        lead_sentences=3,
        published=_published((44.70, 17.27, 25.80), (44.67, 17.18, 25.73), (44.21, 16.95, 25.67)),
        sizes=(203_037, 6_436, 6_440),
        repository="ccdv/arxiv-summarization",
        hub_folders=(("main", "document"), (CONVERTED, "document")),
        files="train.txt, val.txt and test.txt, by way of https://github.com/armancohan/long-summarization",
    ),
    Known(
        name="pubmed",
        input_tokens=1024,
        target_tokens=256,
        alpha=0.8,
        learning_rate=1e-4,
        steps=500_000,
        lead_sentences=3,
        published=_published((45.49, 19.90, 27.69), (45.09, 19.56, 27.42), (45.97, 20.15, 28.25)),
        sizes=(119_924, 6_633, 6_658),
        repository="ccdv/pubmed-summarization",
        hub_folders=(("main", "document"), (CONVERTED, "document")),
        files="train.txt, val.txt and test.txt, by way of https://github.com/armancohan/long-summarization",
    ),
    Known(
        name="aeslc",
        input_tokens=512,
        target_tokens=32,
        alpha=0.6,
        learning_rate=1e-4,
        steps=32_000,
        lead_sentences=1,
        published=_published((37.69, 21.85, 36.84), (37.40, 21.22, 36.45), (37.68, 21.25, 36.51)),
        sizes=(14_436, 1_960, 1_906),
        repository="Yale-LILY/aeslc",
        hub_folders=(("main", "data"), (CONVERTED, "default")),
        files="the folder enron_subject_line/ from https://github.com/ryanzhumich/AESLC",
    ),
    Known(
        name="billsum",
        input_tokens=1024,
        target_tokens=256,
        alpha=0.6,
        learning_rate=1e-4,
        steps=180_000,
        lead_sentences=3,
        published=_published((57.20, 39.56, 45.80), (57.31, 40.19, 45.82), (59.67, 41.58, 47.59)),
        sizes=(17_054, 1_895, 3_269),
        repository="FiscalNote/billsum",
        hub_folders=(("main", "data"),),
        files="us_{train,test}_data_final_OFFICIAL.jsonl, by way of https://github.com/FiscalNote/BillSum",
    ),
    Known(
        name="nyt",
        input_tokens=800,
        target_tokens=200,
        alpha=0.95,
        learning_rate=1e-4,
        steps=50_000,
        lead_sentences=3,
        published={},
        third_score="rougeLsum",
        limited_recall=True,
        sizes=None,
        files="the unpacked .xml files of LDC2008T19, under a licence from https://catalog.ldc.upenn.edu/LDC2008T19",
    ),
)
KNOWN = {known.name: known for known in _SETS}


def known_of(dataset: str) -> Known | None:
    """The set that `NAME` or `NAME=PATH` names; None for a user's own files."""
    return KNOWN.get(dataset.partition("=")[0])


def path_of(dataset: str) -> str | None:
    """The path in a DATASET argument; None for a bare name."""
    if known_of(dataset) is None:
        return dataset
    _, equals, path = dataset.partition("=")
    return path if equals else None


def short_name(dataset: str) -> str:
    """A name for tables and folders: the set's own, or that of the file or folder without its suffixes."""
    if known := known_of(dataset):
        return known.name
    path = dataset if "://" in dataset else os.path.abspath(os.path.expanduser(dataset))
    name = os.path.basename(re.split(r"[*?]", path)[0].rstrip("/"))
    name = re.sub(r"(\.[A-Za-z]\w{1,6}){1,2}$", "", name)
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "dataset"
