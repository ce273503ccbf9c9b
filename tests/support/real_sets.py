"""Every sample of the 12 sets in the folder that GAPSUM_REAL_DATA names, with the counts that it must give."""

import json
from typing import NamedTuple

from finetune.data.dataset import InputSettings, load_dataset


class Sample(NamedTuple):
    dataset: str  # NAME=PATH, relative to the data folder.
    counts: tuple[int, int, int]  # Training, validation and test, after any missing split is drawn.

    def argument(self, data):
        name, _, path = self.dataset.partition("=")
        return f"{name}={data / path}"

    def training_argument(self, data, scratch):
        """A DATASET with training rows: the sample itself, or, if it has none, its rows in one unsplit file."""
        if self.counts[0]:
            return self.argument(data)
        loaded = load_dataset(self.argument(data), InputSettings())
        rows = [row for split in loaded.splits.values() for row in split]
        lines = (json.dumps({"id": row.id, "document": row.document, "summary": row.references[0]}) for row in rows)
        (file := scratch / "rows.jsonl").write_text("\n".join(lines))
        return f"{loaded.name}={file}"


SAMPLES = [
    Sample("aeslc=aeslc", (14436, 1960, 1906)),
    Sample("aeslc=aeslc/native", (8, 6, 6)),
    Sample("cnn_dailymail=cnndm", (100, 1000, 200)),
    Sample("cnn_dailymail=cnndm/native", (9, 10, 1)),  # It has no list of test stories.
    Sample("cnn_dailymail=cnndm/presumm", (4, 1, 1)),
    Sample("xsum=xsum", (0, 0, 1000)),
    Sample("xsum=xsum/native", (0, 0, 10)),  # With the split's file above it, which lacks the one `.summary`.
    Sample("xsum=xsum/native/xsum-extracts-from-downloads", (8, 1, 1)),
    Sample("xsum=xsum/native/bbc-summary-data", (1, 0, 0)),
    Sample("arxiv=other/arxiv-dataset", (5, 5, 5)),
    Sample("pubmed=other/pubmed-dataset", (5, 5, 5)),
    Sample("big_patent=other/bigpatent", (113, 14, 14)),
    Sample("gigaword=other/gigaword", (180, 200, 20)),
    Sample("multi_news=other/multi_news", (0, 250, 250)),
    Sample("multi_news=other/multi_news/rebuilt_native", (0, 0, 10)),
    Sample("newsroom=other/newsroom", (0, 0, 100)),
    Sample("newsroom=other/layout_only/newsroom", (3, 2, 1)),
    Sample("wikihow=other/wikihow", (1, 0, 0)),
    Sample("reddit_tifu=other/layout_only/reddit_tifu", (1, 0, 0)),
    Sample("billsum=other/layout_only/billsum", (1, 0, 1)),
]
# These posts have no summaries: they can be summarized, but not trained on.
UNLABELLED = {"other/reddit_tifu/posts_without_references.jsonl": 100}
