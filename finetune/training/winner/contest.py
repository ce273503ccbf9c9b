"""Lets a finished cell compete for its data set's `best` folder, and removes the weights that the sweep does not keep.

A cell does this in its own job, and the sweep repeats it for cells that were killed. Each step can be repeated.
"""

import posixpath
import shlex
from dataclasses import dataclass

from finetune.training.language import language_of_run
from finetune.training.settings import FinetuneSettings
from finetune.training.winner.record import Contender, read_winner, winner_folder
from finetune.training.winner.replacing import finish_replacement, replace_winner
from gapsum.commands.command import values_to_arguments
from gapsum.io import formats, storage
from gapsum.io.folder import is_owned, own_folder_in_turn
from gapsum.io.models.model_card import CARD_FILE, name_for_card, short_name_for_card
from gapsum.io.models.model_source import WINNER_FILE
from gapsum.model.checkpoints.template import template_folder
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.runtime.signals import handling_stop_signals
from gapsum.text.language import ENGLISH
from gapsum.training.run import FOLDS_FOLDER, RunFolder, fold_folder

# Whoever owns this folder, which lies in the data set's, may change the winner.
_LOCK_FOLDER = ".best.lock"
# These settings place a run in its sweep or among its folds, and do not change its model.
_SETTINGS_OF_THE_SWEEP = ("keep_weights", "score_validation", "compare_examples", "on", "profile", "fold")
_SETTINGS_WITH_PATHS = ("dataset", "init", "tokenizer", "checker")


def end_cell(path: str) -> None:
    """Settle the weights of a run with `--keep-weights best` whose job ends. Outside a sweep, it keeps its model."""
    sweep, *parts = storage.absolute(path).rsplit("/", 3)
    cell, listing = "/".join(parts), formats.SWEEP.peek(storage.join(sweep, "sweep.json"))
    if cell in listing.get("cells", ()):
        Contest(sweep, winner_folder(storage.join(sweep, parts[0]), listing["models"])).settle(cell)


def _remove_working_weights(run: RunFolder) -> None:
    """Remove the run's checkpoints, and any weights of its folds, of which only the test results are needed."""
    fold_names = storage.list_names(storage.join(run.path, FOLDS_FOLDER))
    folds = [RunFolder(fold_folder(run.path, int(name))) for name in fold_names if name.isdecimal()]
    for each in (run, *folds):
        storage.remove(each.checkpoints)
        storage.remove(template_folder(each.path))
    for fold in folds:
        storage.remove(fold.adapter)
        if not fold.is_finished:
            storage.remove(fold.test_results)


def require_free_for_winner(folder: str) -> None:
    """Raise if the winner would replace files that are the user's own."""
    names = storage.list_names(folder)
    if names and WINNER_FILE not in names:
        raise GapsumError(
            f"The sweep keeps its best model in {folder}, which holds other files (such as {names[0]}). "
            "Move that folder, or give --keep-weights none."
        )


@dataclass(frozen=True)
class Contest:
    """The competition among the cells of one data set. A cell is named by its folder inside the sweep's."""

    sweep: str
    # The winner's folder.
    folder: str

    def settle(self, cell: str) -> None:
        """Make the cell's model the winner if it is the best so far. With `--keep-weights best`, remove its weights.

        An unfinished cell keeps its checkpoints, unless it has diverged, which it would do again from any of them.
        """
        run = self._run_of(cell)
        keeps_only_best = run.settings.get("keep_weights") == "best"
        if keeps_only_best and (run.is_finished or (run.has_diverged and not is_owned(run.path))):
            _remove_working_weights(run)
        contender = Contender.of(cell, run)
        has_weights = run.is_finished and any(map(storage.exists, (run.model, run.adapter)))
        if not has_weights or not (contender or keeps_only_best):
            return

        # A request to stop waits for the hand-over, after which the job ends anyway.
        with handling_stop_signals(lambda _: None), own_folder_in_turn(self._lock):
            finish_replacement(self.folder)
            run.reload()
            reason = None
            if run.has_exported_model:
                reason = self._compete(contender, run) if contender else "it has no validation score"
            if keeps_only_best:
                run.save(exported=False)  # This comes first, or a missing model would count as damage.
                storage.remove(run.model)
                storage.remove(run.adapter)
                if reason:
                    say(f"{cell} keeps no weights, since {reason}.")

    def recover(self) -> None:
        """Complete a replacement of the winner that a kill has interrupted."""
        if storage.exists(self._lock):
            with own_folder_in_turn(self._lock):
                finish_replacement(self.folder)

    def has_lost_its_cell(self, winner: Contender) -> bool:
        """Return whether the winner's cell has been removed, or has been run again with another result."""
        return Contender.of(winner.cell, self._run_of(winner.cell)) != winner

    def _compete(self, contender: Contender, run: RunFolder) -> str | None:
        """Replace the winner if the contender takes its place. Otherwise return why it does not."""
        winner = read_winner(self.folder)
        if winner == contender:
            return None
        if winner and winner.cell != contender.cell:
            if winner.basis != contender.basis and not self.has_lost_its_cell(winner):
                return f"it was validated on other documents or by other rules than {winner.cell}"
            if winner.basis == contender.basis and winner.rank < contender.rank:
                return f"it does not beat {winner.cell} on validation"

        require_free_for_winner(self.folder)
        command = command_for_model(run)
        record = formats.CONTENDER.dump(contender) | {"command": command}
        replace_winner(self.folder, run, record, _card(run, contender, command))
        say(f"{contender.cell} is the best so far, at {contender.score:.2f} on validation. It is in {self.folder}")
        return None

    def _run_of(self, cell: str) -> RunFolder:
        return RunFolder(storage.join(self.sweep, cell))

    @property
    def _lock(self) -> str:
        return storage.join(posixpath.dirname(self.folder), _LOCK_FOLDER)


def command_for_model(run: RunFolder, *, for_card: bool = False) -> str:
    """Return the shell command that trains a cell's model again, with the values that its presets gave it.

    A card is meant to be published, so its command has only the last part of each path.
    """
    values = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in run.stored_settings("finetune").items()
        if name not in _SETTINGS_OF_THE_SWEEP
    }
    if (language := language_of_run(run)) != ENGLISH:  # The sweep may have decided it for the cell.
        values["language"] = language
    if for_card:
        values |= {name: _without_folders(str(values[name])) for name in _SETTINGS_WITH_PATHS if name in values}
    _, dataset, model, _ = run.path.rsplit("/", 3)
    values["out"] = f"runs/{dataset}-{model}"
    return shlex.join(["gapsum", "finetune", *map(redact, values_to_arguments(FinetuneSettings, values))])


def _without_folders(value: str) -> str:
    """Return a PATH or a NAME=PATH with only the last part of the path. A hub name stays as it is."""
    name, equals, path = value.partition("=")
    is_named = equals and "/" not in name
    return f"{name}={short_name_for_card(path)}" if is_named else short_name_for_card(value)


def _card(run: RunFolder, contender: Contender, exact_command: str) -> str:
    """Return the card of the run's model, with a section on how it was chosen."""
    path = storage.join(run.model, CARD_FILE)
    card = storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""
    count = run.comparison_scores["count"]
    if folds := run.settings.get("folds"):
        documents = f"{count:,} documents in {folds} folds"
        caveat = " Since the cross-validated scores made the choice, those of this model are slightly optimistic."
    else:
        documents, caveat = f"{count:,} validation documents", ""
    command = command_for_model(run, for_card=True)
    paths_note = "" if command == exact_command else f"\nIts paths are shortened here, and whole in `{WINNER_FILE}`.\n"
    return (
        f"{card}\n## Selection\n\n`gapsum sweep` chose it by the mean of ROUGE-1, ROUGE-2 and ROUGE-L on "
        f"{documents}, where it scored {contender.score:.2f}.{caveat} "
        f"It comes from the cell {name_for_card(contender.cell)}, and this command makes it again:\n\n"
        f"```sh\n{command}\n```\n{paths_note}"
    )
