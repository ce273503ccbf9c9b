"""Lays out the result of `gapsum evaluate` for the terminal."""

from collections.abc import Mapping
from typing import Any

from finetune.display.score_table import ScoreRow, ScoreTable, format_interval, format_score, format_score_with_interval
from finetune.display.tables import Table
from finetune.evaluation.analyses import measure_rows
from finetune.evaluation.scoring import ScoringRules


def format_result(result: Mapping[str, Any]) -> str:
    """Return the paragraphs that `evaluate` prints in place of the JSON object `result`."""
    has_rouge = "signature" in result  # Without references there are only the support and the analyses.
    paragraphs = [_heading(result)]
    if has_rouge:
        paragraphs.append(_rouge_table(result))
    if "support" in result:
        paragraphs.append(f"Support, from 0 to 1: {format_score_with_interval(result, 'support')}")
    if "unchecked" in result:
        paragraphs.append(f"Left out of the support, since the checker cannot read them: {result['unchecked']:,}")
    if "against" in result:
        paragraphs.append(_paired_test_table(result["against"]))
    analysed_rows = result["count"]
    if has_rouge:  # Then `count` leaves out the rows that have no reference.
        analysed_rows += result.get("unlabelled", 0)
    paragraphs.append(_analyses_table(result["analyses"], analysed_rows))
    if has_rouge:
        paragraphs.append(result["signature"])
    return "\n\n".join(paragraphs)


def _heading(result: Mapping[str, Any]) -> str:
    heading = "1 summary" if result["count"] == 1 else f"{result['count']:,} summaries"
    if empty := result.get("empty_predictions"):
        heading += f"; {empty:,} empty, scored as 0"
    return heading


def _rouge_table(result: Mapping[str, Any]) -> str:
    """Return a line for each kind of ROUGE, with the score, its interval, the precision and the recall."""
    is_limited_recall = ScoringRules.from_signature(result["signature"]).limited_recall
    columns = [
        ScoreRow(["Limited recall" if is_limited_recall else "F1"], result, format_score),
        ScoreRow(["95% interval"], result, format_interval),
        ScoreRow(["Precision"], result["precision"], format_score),
        ScoreRow(["Recall"], result["recall"], format_score),
    ]
    return _as_paragraph(ScoreTable([""], columns).transposed())


def _paired_test_table(against: Mapping[str, Any]) -> str:
    """Return a line for each kind of ROUGE, with the score of the `--against` system and the difference from it."""
    columns = [
        ScoreRow(["Its score"], against, format_score),
        ScoreRow(["Difference"], against["differences"], _format_difference),
        ScoreRow(["95% interval"], against["intervals"], _format_interval_of_difference),
        ScoreRow(["p"], against["p_values"], _format_p_value),
    ]
    table = _as_paragraph(ScoreTable([""], columns).transposed())
    return f"Against {against['file']}, with rows matched by {against['matched_by']}\n{table}"


def _format_difference(differences: Mapping[str, Any], metric: str) -> str:
    return f"{differences[metric]:+.2f}"


def _format_interval_of_difference(intervals: Mapping[str, Any], metric: str) -> str:
    low, high = intervals[metric]
    return f"{low:+.2f} to {high:+.2f}"


def _format_p_value(p_values: Mapping[str, Any], metric: str) -> str:
    return f"{p_values[metric]:.4f}"


def _analyses_table(analyses: Mapping[str, Any], rows: int) -> str:
    """Return the measures of the predictions beside those of the references, and say if rows had no document."""
    sides = [side for side in ("predictions", "references") if analyses[side]]
    header = ["", *(side.capitalize() for side in sides)]
    text = _as_paragraph(Table(header, measure_rows([analyses[side] for side in sides]), range(1, len(header))))
    if without_document := rows - analyses["documents"]:
        text += f"\nThe measures of copying need `document`. Rows without it: {without_document:,} of {rows:,}."
    return text


def _as_paragraph(table: Table) -> str:
    return table.as_text(gap=3).removesuffix("\n")
