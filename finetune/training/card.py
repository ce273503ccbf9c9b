"""What a fine-tuned model's card says of its data and its scores."""

from collections.abc import Mapping
from typing import Any

from finetune.display.tables import Table
from finetune.evaluation.score_table import with_interval
from gapsum.io import storage
from gapsum.io.model_card import shown_name
from gapsum.text.rouge import KINDS
from gapsum.training.run import RunFolder


def scores_of(run: RunFolder, name: str) -> dict[str, Any]:
    path = storage.join(run.path, "eval", "test", f"{name}.json")
    return storage.read_json(path) if storage.exists(path) else {}


def data_and_scores(run: RunFolder) -> dict[str, str]:
    data = run.config["derived"]["dataset"]
    sections = {"Data": f"{data['train_examples']:,} labelled examples of {shown_name(data['name'])}."}
    if not (scores := scores_of(run, "scores")):
        return sections | {"Scores": "It was not tested."}
    systems = {"This model": scores, f"LEAD-{data['lead_sentences']}": scores_of(run, "lead")}
    rows = [[name, *(with_interval(its, kind) for kind in KINDS)] for name, its in systems.items() if its]
    table = Table(["", *(f"ROUGE-{kind.removeprefix('rouge')}" for kind in KINDS)], rows, range(1, 1 + len(KINDS)))
    return sections | {"Scores": f"{_how_scored(scores, run.config['settings'])}\n\n{table.as_markdown()}"}


def _how_scored(scores: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    measure = "Limited-length recall" if settings.get("limited_recall") else "F1"
    documents = "documents, each by a model that was trained without it" if settings.get("folds") else "test documents"
    mean = f" It is the mean of the {len(scores['checkpoints'])} best checkpoints." if "checkpoints" in scores else ""
    return f"{measure} on {scores['count']:,} {documents}, with 95% bootstrap intervals.{mean}"
