"""Keeps a copy of each recipe that has run in a folder, as FOLDER/.jobs/recipes/NAME.toml.

A shipped recipe may change with gapsum, so a folder continues with its copy. A user's own file changes only when the
user edits it, so the file counts, and the copy follows it.
"""

from collections.abc import Sequence

from cluster.jobs.stage import Stage
from cluster.jobs.status import holds_work
from cluster.jobs.submission import Submission
from cluster.recipes.recipe import is_file_path, recipe_path, shipped_recipes
from gapsum.io import storage
from gapsum.io.folder import JOBS_FOLDER
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once


def choose_recipe(recipe: str, out: str) -> str:
    """Return the recipe to run in `out`, which is `recipe` or the path of its stored copy. Say so if the two differ."""
    copy = _copy_path(recipe, out)
    if not storage.exists(copy):
        return recipe

    if is_file_path(recipe):
        if not storage.exists(recipe):
            raise GapsumError(f"{recipe} does not exist. To continue {out} as it last ran, run its copy, {copy}")
        if _text_to_store(recipe) != _text_to_store(copy):
            say_once(f"{recipe} has changed since it last ran in {out}, and is taken as it is now.")
        return recipe

    shipped = shipped_recipes().get(recipe)
    if shipped and _text_to_store(shipped) != _text_to_store(copy):
        say_once(
            f"{out} continues with its stored recipe, {copy}, which differs from the `{recipe}` of this gapsum. "
            "To run that one, choose another --out."
        )
    return copy


def store_recipe(recipe: str, out: str) -> None:
    """Copy the recipe that `choose_recipe` gives into the folder. This is for when the work has really begun."""
    source, copy = recipe_path(choose_recipe(recipe, out)), _copy_path(recipe, out)
    if source != copy:
        storage.write_bytes(copy, _text_to_store(source).encode())


def _copies_folder(out: str) -> str:
    return storage.join(out, JOBS_FOLDER, "recipes")


def _copy_path(recipe: str, out: str) -> str:
    """Return where the recipe's copy belongs. A file `tiny.toml` takes the place of the shipped `tiny`."""
    without_query = recipe.partition("?")[0]  # A URL's signature changes from one start to the next.
    name = without_query.rpartition("/")[2].removesuffix(".toml")
    return storage.join(_copies_folder(out), f"{name}.toml")


def _text_to_store(path: str) -> str:
    """Return a recipe's text without the credentials of its URLs."""
    import webencodings

    text, _ = webencodings.decode(storage.read_bytes(path), "utf-8")
    return redact(text)


def submission_of_unknown_recipe(out: str) -> Submission | None:
    """Return the folder's submission if stages have begun in it and it stores no recipe to say which."""
    if storage.list_names(_copies_folder(out)):
        return None
    return Submission.read(out)


def require_fitting_stages(stages: Sequence[Stage], earlier: Submission) -> None:
    """Raise if running `stages` would strand the work of the `earlier` submission, or give it other inputs.

    A stage's own check finds any other difference. It cannot find these two, since it never sees a folder that no
    stage writes, and cannot compare an input that a new stage has yet to make.
    """
    stage_folders = [stage.folder for stage in stages if stage.folder]
    for entry in earlier.entries:
        if entry.folder is None or not storage.is_within(entry.folder, earlier.folder):
            continue
        is_continued = any(storage.is_within(entry.folder, folder) for folder in stage_folders)
        if not is_continued and holds_work(entry.folder):
            raise GapsumError(f"No stage would continue the work in {entry.folder}.")

    earlier_names = {entry.name.partition("/")[0] for entry in earlier.entries}  # A sweep's cell is STAGE/CELL.
    # For each new stage, and each stage that waits for one however indirectly, the name of that new stage.
    new_stage_behind: dict[str, str] = {}
    for stage in stages:
        has_begun = stage.folder is not None and holds_work(stage.folder)
        new_stages = [new_stage_behind[name] for name in stage.after if name in new_stage_behind]
        if new_stages and has_begun:
            raise GapsumError(f"{stage.name} has begun, and would now wait for the new stage {new_stages[0]}.")
        if new_stages:
            new_stage_behind[stage.name] = new_stages[0]
        elif stage.name not in earlier_names and not has_begun:
            new_stage_behind[stage.name] = stage.name
