"""Says what `gapsum tokenizer adapt` did, for the terminal and for the model's card."""

from dataclasses import dataclass

from gapsum.io.models.model_card import name_for_card, render_card
from gapsum.runtime.output import format_table
from tokenizer.vocabulary import format_size


@dataclass(frozen=True)
class AdaptReport:
    """The report compares the old vocabulary with the new one, on the sample from which the new one was made."""

    method: str
    # Why that method was taken.
    reason: str
    fingerprint: str
    sample_bytes: int
    old_size: int
    size: int
    old_parameters: int
    parameters: int
    old_tokens: int
    tokens: int
    # The shares of the sample's visible characters that decoding does not give back.
    old_lost_rate: float
    lost_rate: float
    # The shares of the sample's new tokens whose row is that of the same old piece, the mean of its parts, or random.
    copied_share: float
    averaged_share: float
    drawn_share: float


def format_report(report: AdaptReport) -> str:
    """Return the report as text."""
    comparison = [
        ("", "Before", "After"),
        ("Ids", f"{report.old_size:,}", f"{report.size:,}"),
        ("Parameters", f"{report.old_parameters:,}", f"{report.parameters:,}"),
        (f"Tokens in {format_size(report.sample_bytes)}", f"{report.old_tokens:,}", f"{report.tokens:,}"),
        ("Characters lost", f"{report.old_lost_rate:.3%}", f"{report.lost_rate:.3%}"),
    ]
    return f"Method: {report.method}. {report.reason}\n{format_table(comparison, right_from=1)}\n{_rows(report)}"


def model_card(report: AdaptReport, base: str, language: str) -> str:
    """Return the card of the new model. `base` is the canonical name of the old one."""
    text = (
        f"This is {name_for_card(base)} with a vocabulary of {report.size:,} ids in place of {report.old_size:,}, "
        f"from `gapsum tokenizer adapt --method {report.method}`. {_rows(report)}"
    )
    if report.copied_share < 1:
        text += " The new rows are untrained, so pretrain or fine-tune the model before you use it."
    return render_card({"Vocabulary": text}, base=base, languages=[language])


def _rows(report: AdaptReport) -> str:
    return (
        f"Of the corpus's tokens, {report.copied_share:.2%} have rows that were copied, {report.averaged_share:.2%} "
        f"rows that were averaged, and {report.drawn_share:.2%} rows that were drawn at random."
    )
