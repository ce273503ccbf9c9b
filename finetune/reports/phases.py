"""Shows in a report the phases of a run that was branched from others."""

from finetune.display.tables import Table
from gapsum.training.branching.phases import PHASE_COLUMNS, phase_rows
from gapsum.training.branching.record import Branch
from gapsum.training.run import RunFolder


def phases_table(run: RunFolder) -> Table | None:
    """Return a row for each phase of a pretraining run, up to its planned end, or None if it is no branch."""
    rows = phase_rows(run, run.finished_steps or run.settings["steps"]) if run.has_begun else []
    return Table(PHASE_COLUMNS, rows) if rows else None


def phase_starts(run: RunFolder) -> list[int]:
    """Return the steps after which a new phase began."""
    branch = Branch.of_run(run)
    return [phase.end for phase in branch.earlier_phases] if branch else []
