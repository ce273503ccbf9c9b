"""Turns the result of `plan` into the text that `gapsum plan` prints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gapsum.runtime.credentials import redact_values
from gapsum.runtime.output import format_table
from gapsum.runtime.progress import format_duration
from gapsum.training.costs import MAX_EPOCHS

Row = Mapping[str, Any]


def plan_text(plan: Mapping[str, Any]) -> str:
    """Return each stage's estimates, how the most costly one scales, the total, the assumptions and any advice."""
    stage_lines = []
    for row in plan["stages"]:
        details = _training_lines(row) if "runs" in row else [_sharding_line(row)]
        stage_lines += [row["stage"], *(f"  {line}" for line in details)]
    paragraphs = ["\n".join(stage_lines)]
    if rows_with_scaling := [row for row in plan["stages"] if row.get("scaling")]:
        paragraphs.append(_scaling_table(max(rows_with_scaling, key=lambda row: row["device_hours"])))
    paragraphs.append(f"In all: {_amount(plan['device_hours'])} device-hours")
    paragraphs.append("\n- ".join(["Assumptions", *plan["assumptions"]]))
    if "recommendation" in plan:
        paragraphs += _recommendation_paragraphs(plan["recommendation"])
    return "\n\n".join(paragraphs)


def _amount(value: float) -> str:
    """Return a number whole if it is large, and otherwise to three digits, never with an exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _sharding_line(row: Row) -> str:
    sizes = f"{row['text_bytes'] / 1e9:,.2f} GB of text, {row['stored_bytes'] / 1e9:,.2f} GB of shards"
    return f"{sizes}, {row['tokens']:.3g} tokens, {row['core_hours']:,.2f} core-hours"


def _training_lines(row: Row) -> list[str]:
    several_runs = f"{row['runs']} runs, the largest with " if row["runs"] > 1 else ""
    lines = [
        f"{several_runs}{row['parameters']:,} parameters, {row['steps']:,} steps of "
        f"{row['examples_by_step']:,} examples ({row['source_tokens']:.0f} + {row['target_tokens']:.0f} tokens)",
        f"{row['tokens']:.3g} tokens, {row['flops']:.3g} FLOPs, {_amount(row['device_hours'])} device-hours: "
        f"{format_duration(row['hours'] * 3600)} on {row['ranks']:,} rank(s), at {row['share_of_peak']:.0%} MFU",
    ]
    lines += [_corpus_line(corpus) for corpus in row["corpora"]]
    if step := row["step"]:
        lines.append(
            f"A step takes {step['seconds'] * 1e3:,.0f} ms: {step['device_seconds'] * 1e3:,.0f} on the device, "
            f"overlapped with {step['host_seconds'] * 1e3:,.0f} on the host, then "
            f"{step['exchange_seconds'] * 1e3:,.0f} of communication; "
            f"{step['passes']:,} micro-batch(es), {step['imbalance']:.0%} imbalance"
        )
    if row["pays_up_to"]:
        lines.append(f"More ranks pay up to {row['pays_up_to']:,}")
    lines += [_memory_line(memory, row["zero_stage"]) for memory in row["memory"]]
    return lines


def _corpus_line(corpus: Row) -> str:
    line = (
        f"{'About ' if corpus['is_estimate'] else ''}{_amount(corpus['epochs'])} epochs over the "
        f"{corpus['examples']:,} examples of {redact_values(corpus['path'])}, "
        f"worth {_amount(100 * corpus['worth'])}% of as much new text"
    )
    return f"{line} (too many epochs)" if corpus["epochs"] > MAX_EPOCHS else line


def _memory_line(memory: Row, chosen_zero_stage: int) -> str:
    remarks = []
    if memory["zero_stage"] == chosen_zero_stage:
        remarks.append("the run's stage")
    if not memory["fits"]:
        remarks.append("does not fit")
    line = (
        f"ZeRO {memory['zero_stage']}: {memory['memory_bytes'] / 1e9:5.1f} GB on each rank, "
        f"micro-batches of {memory['micro_batch_tokens']:,} tokens"
    )
    return f"{line} ({'; '.join(remarks)})" if remarks else line


def _scaling_table(row: Row) -> str:
    """Return a table of the run on other numbers of ranks, to two doublings past its own and the last that pays."""
    subject = f"The largest run of {row['stage']}" if row["runs"] > 1 else row["stage"]
    max_ranks = 4 * max(row["pays_up_to"], row["ranks"])
    table = [("ranks", "ZeRO", "time", "device-hours", "MFU")]
    table += [
        (
            f"{option['ranks']:,}",
            str(option["zero_stage"]),
            format_duration(option["hours"] * 3600),
            f"{option['device_hours']:,.1f}",
            f"{option['share_of_peak']:.0%}",
        )
        for option in row["scaling"]
        if option["ranks"] <= max_ranks
    ]
    return f"{subject} on other numbers of ranks\n{format_table(table, right_from=0)}"


def _recommendation_paragraphs(row: Row) -> list[str]:
    """Return the recommended run, its neighbours, the notes on it and the commands."""
    paragraphs = [
        f"Recommended for {_amount(row['budget_hours'])} device-hours\n"
        f"  Width {row['width']:,} ({row['parameters']:,} parameters), {row['steps']:,} steps of "
        f"{row['batch_size']:,} examples, learning rate {row['learning_rate']:g}\n"
        f"  It takes {_amount(row['device_hours'])} device-hours. {_amount(row['reserve_hours'])} are kept in reserve "
        "for starting, compiling, validation and saving."
    ]
    if len(row["sizes"]) > 1:
        paragraphs.append(_sizes_table(row))
    if row["notes"]:
        paragraphs.append("\n".join(f"- {redact_values(note)}" for note in row["notes"]))
    if row["ladder_command"]:
        paragraphs.append(
            f"To check the size and the learning rate for {_amount(row['ladder_device_hours'])} device-hours, run this "
            "on the shards. Then plan again with the hours that are left, and with its --out as --ladder.\n"
            f"  {row['ladder_command']}"
        )
    paragraphs.append("\n  ".join(["To train, run", *row["commands"]]))
    return paragraphs


def _sizes_table(row: Row) -> str:
    if row["law"] == "ladder":
        title = "Neighbouring sizes, with the ladder's prediction of the loss on removed gaps"
    else:
        title = (
            "Neighbouring sizes, by a law that was published for decoders. Compare the losses, but do not expect them."
        )
    table = [("width", "parameters", "batch", "steps", "tokens", "epochs", "device-hours", "loss", "")]
    table += [
        (
            f"{run['width']:,}",
            f"{run['parameters']:,}",
            f"{run['batch_size']:,}",
            f"{run['steps']:,}",
            f"{run['tokens']:.3g}",
            _amount(run["epochs"]),
            _amount(run["device_hours"]),
            f"{run['predicted_loss']:.3f}",
            "recommended" if run["width"] == row["width"] else run["problem"] or "",
        )
        for run in row["sizes"]
    ]
    return f"{title}\n{format_table(table, right_from=0, right_until=-1)}"
