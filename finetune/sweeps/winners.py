"""Looks after a sweep's winners between its cells, and tells the user what was kept.

The rules by which a cell becomes the winner are in `finetune/training/winner/contest.py`.
"""

from collections.abc import Iterator, Sequence

from finetune.reports.sweeps.choice import kept_winner
from finetune.reports.sweeps.results import CellResult, SweepScores
from finetune.reports.sweeps.sweep_folder import Cell, SweepFolder
from finetune.sweeps.cells import PlannedCell, canonical_dataset
from finetune.training.winner.contest import Contest, command_for_model, require_free_for_winner
from finetune.training.winner.record import Contender, read_winner
from gapsum.io import formats, storage
from gapsum.io.models.model_source import WINNER_FILE
from gapsum.io.storage import is_within
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.training.run import RunFolder


def require_room_for_winners(cells: Sequence[PlannedCell], folder: SweepFolder) -> None:
    """Raise if a winner would replace the user's own files, or a model that cells start from."""
    inits = {planned.values["init"] for planned in cells} - {None}
    for dataset in dict.fromkeys(planned.cell.dataset for planned in cells):
        path = folder.winner_of(dataset)
        require_free_for_winner(path)
        if any(is_within(init, path) for init in inits):
            raise GapsumError(f"This sweep may replace {path} while cells start from it. Give a copy of it to --init.")


def warn_of_cells_that_cannot_compete(
    cells: Sequence[PlannedCell], folder: SweepFolder, without_validation_split: Sequence[str]
) -> None:
    """Warn of the unfinished cells whose weights will be removed whatever they score, and say how to keep them."""
    without_split = set(map(canonical_dataset, without_validation_split))
    unfinished = (planned for planned in cells if not RunFolder(planned.values["out"]).is_finished)
    for dataset, (first, *_) in group_by(unfinished, lambda planned: planned.cell.dataset).items():
        values, kept = first.values, kept_winner(folder, dataset)
        if not values.get("folds") and (values["dataset"] in without_split or not values["compare_examples"]):
            remedy = "a validation split" if values["compare_examples"] else "--validation-examples above 0"
            warn(
                f"{dataset} is not validated, so no best model can be chosen, and no weights will be kept. To keep the "
                f"best, give {remedy}, or --folds. --keep-weights model keeps every cell's model."
            )
        elif kept and _has_other_documents(first.cell, kept[1]):
            warn(
                f"The new cells have other data or other --folds than {kept[1].name}, the best so far, so they cannot "
                "compete and will keep no weights. To keep the best of them, choose another --out."
            )


def _has_other_documents(cell: Cell, winner: Cell) -> bool:
    """Return whether a cell is known to be validated on other documents than the winner's cell."""
    names = cell.shared.keys() & winner.shared.keys() & {"folds", "dataset_fingerprint"}
    return any(cell.shared[name] != winner.shared[name] for name in names)


def settle_winners(folder: SweepFolder, keep_weights: str) -> None:
    """Complete what killed cells have left undone, and let the cells that keep their own models compete."""
    for dataset, cells in group_by(folder.cells.values(), lambda cell: cell.dataset).items():
        contest = Contest(folder.path, folder.winner_of(dataset))
        contest.recover()
        runs = {cell.name: RunFolder(folder.folder_of(cell)) for cell in cells}
        # The best goes first, so that no model is copied in vain.
        contenders = sorted(filter(None, map(Contender.of, runs, runs.values())), key=lambda contender: contender.rank)
        names = list(dict.fromkeys([*(contender.cell for contender in contenders), *runs]))
        if (winner := read_winner(contest.folder)) and winner.cell in runs:
            names.insert(0, winner.cell)  # If it was run again, the others must meet its new result.
        for name in names:
            if keep_weights != "none" or runs[name].settings.get("keep_weights") == "best":
                contest.settle(name)


def kept_winners(folder: SweepFolder) -> dict[str, str]:
    """Return the folder of each winner, by the label of its data set."""
    paths = {dataset: folder.winner_of(dataset) for dataset in folder.datasets}
    return {dataset: path for dataset, path in paths.items() if read_winner(path)}


def announce_winner(path: str) -> None:
    """Say where a winner is, and how to make it again."""
    record = formats.WINNER.read(storage.join(path, WINNER_FILE))
    say(f"The best model on validation is {record['cell']}. It is in {path}, and this makes it again:")
    say(f"  {record['command']}")


def notes_on_winners(results: SweepScores) -> Iterator[str]:
    """Yield a warning for each way in which a winner may not be the model that a reader of the table expects."""
    for dataset, cells in group_by(results.cells, lambda result: result.cell.dataset).items():
        contest = Contest(results.path, results.folder.winner_of(dataset))
        winner = read_winner(contest.folder)
        finished = [result for result in cells if result.status == "finished"]
        contenders = list(filter(None, (Contender.of(result.cell.name, result.run) for result in finished)))
        comparable = [contender for contender in contenders if winner is None or contender.basis == winner.basis]

        compared = {contender.cell for contender in comparable}
        left_out = [result for result in finished if result.cell.name not in compared]
        if winner is None:  # The sweep has warned of these before they ran.
            left_out = [result for result in left_out if result.run.settings.get("keep_weights") != "best"]
        yield from _notes_on_left_out(dataset, left_out)
        best = min(comparable, key=lambda contender: contender.rank, default=None)
        if best and (winner is None or best.score > winner.score):
            kept = f"The kept model, of {winner.cell}, scores {winner.score:.2f}" if winner else "No model is kept"
            yield (
                f"{best.cell} is the best cell on validation, at {best.score:.2f}, but its weights are gone. {kept}. "
                f"Remove that cell's folder and run it again, or run: {command_for_model(results.runs[best.cell])}"
            )
        if winner is None:
            continue
        shown = {seed.cell.name for row in results.rows_by_dataset[dataset] for seed in row.seeds}
        if contest.has_lost_its_cell(winner):
            yield f"The kept model of {dataset} is from an earlier run of {winner.cell}, which the table does not show."
        elif winner.cell not in shown:
            yield (
                f"The kept model, of {winner.cell}, is the best single cell on validation. "
                "The table shows another grid point, since it goes by the mean over the seeds."
            )


def _notes_on_left_out(dataset: str, left_out: Sequence[CellResult]) -> Iterator[str]:
    """Yield a warning about the finished cells that could not compete, for those with a model and those without."""
    for has_model, results in group_by(left_out, lambda result: result.run.has_exported_model).items():
        remedy = "Each keeps its own model/."
        if not has_model:
            remedy = "They kept no weights; `gapsum finetune --config CELL/config.json --out NEW` trains one again."
        yield (
            f"{len(results):,} finished cell(s), such as {results[0].cell.name}, have no validation ROUGE that "
            f"compares, so they did not compete for the best model of {dataset}. {remedy}"
        )
