"""The result of `evaluate`, for people to read."""

from collections.abc import Mapping
from typing import Any

from finetune.evaluation.analyses import measure_rows
from finetune.evaluation.scoring import ScoringRules
from gapsum.runtime.output import table_text
from gapsum.text.rouge import KINDS

LABELS = {kind: "ROUGE-" + kind.removeprefix("rouge") for kind in KINDS} | {"support": "Support"}


def with_interval(scores: Mapping[str, Any], kind: str) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(scores[kind], *scores["intervals"][kind]) if kind in scores else "-"


def score_table(result: Mapping[str, Any]) -> str:
    count, empty, has_rouge = result["count"], result.get("empty_predictions"), "signature" in result
    heading = f"{count:,} {'summary' if count == 1 else 'summaries'}"
    blocks = [f"{heading}; {empty:,} empty, scored as 0" if empty else heading]
    blocks += [_scores(result)] if has_rouge else []
    if "support" in result:
        blocks.append(f"Support, from 0 to 1: {with_interval(result, 'support')}")
    if "unchecked" in result:
        blocks.append(f"Left out of the support, since the checker cannot read them: {result['unchecked']:,}")
    if "against" in result:
        blocks.append(_comparison(result["against"]))
    blocks.append(_analyses(result["analyses"], count + has_rouge * result.get("unlabelled", 0)))
    return "\n\n".join([*blocks, result["signature"]] if has_rouge else blocks)


def _scores(result: Mapping[str, Any]) -> str:
    score_name = "Limited recall" if ScoringRules.of_signature(result["signature"]).limited_recall else "F1"
    rows = [["", score_name, "95% interval", "Precision", "Recall"]]
    for kind in KINDS:
        score, precision, recall = (f"{part[kind]:.2f}" for part in (result, result["precision"], result["recall"]))
        rows.append([LABELS[kind], score, "{:.2f} to {:.2f}".format(*result["intervals"][kind]), precision, recall])
    return _aligned(rows)


def _comparison(against: Mapping[str, Any]) -> str:
    rows = [["", "Its score", "Difference", "95% interval", "p"]]
    for kind in KINDS:
        interval = "{:+.2f} to {:+.2f}".format(*against["intervals"][kind])
        difference, p = against["differences"][kind], against["p_values"][kind]
        rows.append([LABELS[kind], f"{against[kind]:.2f}", f"{difference:+.2f}", interval, f"{p:.4f}"])
    return f"Against {against['file']}, with rows matched by {against['matched_by']}\n{_aligned(rows)}"


def _analyses(analyses: Mapping[str, Any], count: int) -> str:
    sides = [side for side in ("predictions", "references") if analyses[side]]
    rows = [["", *map(str.capitalize, sides)], *measure_rows([analyses[side] for side in sides])]
    if analyses["documents"] == count:
        return _aligned(rows)
    lacking = count - analyses["documents"]
    return f"{_aligned(rows)}\nThe measures of copying need `document`. Rows without it: {lacking:,} of {count:,}."


def _aligned(rows: list[list[str]]) -> str:
    return table_text(rows, right_from=1, gap=3)
