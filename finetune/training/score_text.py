"""Describes a fine-tuning run's data and test scores, for its model card and for the terminal."""

from collections.abc import Mapping
from typing import Any

from finetune.display.score_table import ScoreTable
from gapsum.io.models.model_card import name_for_card
from gapsum.text.rouge import ROUGE_TYPES
from gapsum.training.run import RunFolder


def data_and_score_sections(run: RunFolder) -> dict[str, str]:
    """Return the model card's sections "Data" and "Scores", as Markdown."""
    dataset = run.dataset
    assert dataset is not None, "A fine-tuning run records its data set before it trains."
    data = f"{dataset.train_examples:,} labelled examples of {name_for_card(dataset.name)}."
    # The card is written before the run is marked as finished, so `run.test_scores` is still empty.
    scores, lead_scores = run.read_scores("scores"), run.read_scores("lead")
    if not scores:
        return {"Data": data, "Scores": "It was not tested."}
    systems = {"This model": scores}
    if lead_scores:
        systems[dataset.lead_name] = lead_scores
    table = ScoreTable.of_systems("", systems, ROUGE_TYPES)
    return {"Data": data, "Scores": f"{_describe_scoring(run, scores)}\n\n{table.as_markdown()}"}


def format_test_scores(run: RunFolder) -> str:
    """Return a finished run's test scores beside those of its baselines, as the command prints them at its end."""
    table = ScoreTable.of_systems("", {"This run": run.test_scores} | run.baseline_scores)
    return f"{_describe_scoring(run, run.test_scores)}\n{table.as_text()}"


def _describe_scoring(run: RunFolder, scores: Mapping[str, Any]) -> str:
    """Return the sentence above the table, which says what was measured on which documents."""
    measure = "Limited-length recall" if run.settings.get("limited_recall") else "F1"
    if run.settings.get("folds"):
        documents = "documents, each by a model that was trained without it"
    else:
        documents = "test documents"
    text = f"{measure} on {scores['count']:,} {documents}, with 95% bootstrap intervals."
    if "checkpoints" in scores:
        text += f" It is the mean of the {len(scores['checkpoints'])} best checkpoints."
    return text
