"""What reports work out from a `RunFolder`, beyond what it reads itself."""

import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from finetune.evaluation.files import read_predictions
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.statistics import FloatArray
from gapsum.io import storage
from gapsum.labelled.catalog import KnownDataset, find_known_dataset
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError
from gapsum.text.lead import lead
from gapsum.training.run import RunFolder


def open_redacted(path: str) -> RunFolder:
    """Open a run for a report, without the credentials that URLs in its settings may hold.

    Reports open every run through this function. Do not continue or save the result.
    """
    run = RunFolder(path)
    run.config = redact_values(run.config)
    return run


def catalog_entry(run: RunFolder) -> KnownDataset | None:
    """Return the catalog's entry for the run's data set, or None for a user's own files."""
    if run.dataset is None or run.dataset.catalog_name is None:
        return None
    return find_known_dataset(run.dataset.catalog_name)


def paper_metrics(run: RunFolder) -> tuple[str, str, str]:
    """Return the three kinds of ROUGE that the PEGASUS paper reports for the run's data set."""
    known = catalog_entry(run)
    return "rouge1", "rouge2", known.third_score if known else "rougeL"


def with_recall_note(label: str, run: RunFolder) -> str:
    """Return a row's label, with a note if the run's scores are limited-length recall, since other rows may be F1."""
    return f"{label} (limited recall)" if run.settings.get("limited_recall") else label


def scoring_key(run: RunFolder) -> tuple[Any, ...]:
    """Return a key that is equal for runs that were scored in the same way on the same test documents."""
    return run.identity.get("dataset_fingerprint"), run.test_scores["count"], run.settings.get("limited_recall")


def shared_lead(runs: Iterable[RunFolder]) -> dict[str, dict[str, Any]]:
    """Return LEAD's scores by its name, for runs that share their test documents. It is empty if none was tested."""
    for run in runs:
        if run.lead_scores and run.dataset:
            return {run.dataset.lead_name: run.lead_scores}
    return {}


def read_scores_by_document(runs: Iterable[RunFolder]) -> FloatArray | None:
    """Return the ROUGE of runs that share their test documents, as [runs, documents, kinds].

    The result is None if a run's `rouge.npy` is missing.
    """
    by_run = []
    for run in runs:
        path = storage.join(run.test_results, "rouge.npy")
        if not storage.exists(path):
            return None
        try:
            by_run.append(np.load(io.BytesIO(storage.read_bytes(path))).astype(float))
        except (ValueError, EOFError) as error:
            raise GapsumError(f"{path} is damaged ({error}).") from error
    return np.stack(by_run)


def score_lead_by_document(run: RunFolder) -> FloatArray | None:
    """Return LEAD's ROUGE on a tested run's documents, as [documents, kinds], or None if its predictions are gone."""
    path = storage.join(run.test_results, "predictions.jsonl")
    if run.dataset is None or not storage.exists(path):
        return None
    rules, sentences = ScoringRules.from_signature(run.test_scores["signature"]), run.dataset.lead_sentences
    rows = (
        dataclasses.replace(row, prediction=lead(row.document, sentences, rules.language), checked=None)
        for row in read_predictions(path)
    )
    return Scores(rows, rules, analysed=False).by_row()


class TitledText(NamedTuple):
    """A document or a summary, with the heading under which it is shown."""

    title: str
    text: str


@dataclass(frozen=True)
class SampleDocument:
    """A test document, with its references and the summary that each run wrote of it."""

    document: TitledText
    references: list[TitledText]
    predictions: list[TitledText]


def sample_documents(runs: Mapping[str, RunFolder], count: int) -> Iterator[SampleDocument]:
    """Yield the first `count` test documents of runs that share them. A run's name is the title of its summary."""
    rows_by_run = {name: run.read_predictions(count) for name, run in runs.items()}
    rows_by_run = {name: rows for name, rows in rows_by_run.items() if rows}
    for rows in zip(*rows_by_run.values(), strict=False):
        first = rows[0]
        references = first["reference"] if isinstance(first["reference"], list) else [first["reference"]]
        yield SampleDocument(
            document=TitledText(f"Document {first['id']}", first["document"]),
            references=[TitledText("Reference", reference) for reference in references],
            predictions=[TitledText(name, row["prediction"]) for name, row in zip(rows_by_run, rows, strict=True)],
        )
