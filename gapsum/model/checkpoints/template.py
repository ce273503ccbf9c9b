"""A run's model template has all files of its model but the weights, and the names under which those are saved.

The run's task writes it at each start, by exporting placeholders in place of weights. So a checkpoint becomes the very
model that the task would export, without the task, its data or torch.
"""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from gapsum.commands import table
from gapsum.io import formats, storage
from gapsum.io.models.checkpoint import Checkpoint, finished_steps
from gapsum.io.scratch import temporary_folder
from gapsum.io.tensor_file import StoredTensor, stored_tensors
from gapsum.runtime.errors import GapsumError, JobFailedError

WEIGHTS_FILE = "model.safetensors"
# The template's card gives this step, which stands for that of a checkpoint.
PLACEHOLDER_STEP = 999_999_999_999
_FOLDER = ".model_template"
_RECORD = "template.json"

# Writes a model with these weights into this local folder.
Export = Callable[[Mapping[str, StoredTensor], str], None]


@dataclass(frozen=True)
class ModelTemplate:
    """What a checkpoint lacks to be a model."""

    folder: str
    # The files in `folder` that belong to the model.
    files: Sequence[str]
    # For each tensor of the model's file, in its order, the name in a checkpoint. With LoRA there are none.
    weight_names: Mapping[str, str]
    tokenizer_fingerprint: str


def template_folder(run: str) -> str:
    """Return where a run keeps its template."""
    return storage.join(run, _FOLDER)


def write_template(folder: str, export: Export, weight_names: Sequence[str], tokenizer_fingerprint: str) -> None:
    """Write the template of the models that `export` makes from checkpoints with these weights."""
    with tempfile.TemporaryDirectory(prefix="gapsum-template-") as scratch:
        # Each placeholder holds its own number, which shows under which names the export has saved it.
        names = sorted(weight_names)
        placeholders_path, exported = os.path.join(scratch, "placeholders"), os.path.join(scratch, "exported")
        numbers = {name: np.array([number], np.float32) for number, name in enumerate(names)}
        safetensors.numpy.save_file(numbers, placeholders_path)
        export(dict(sorted(stored_tensors(placeholders_path).items())), exported)

        files = storage.list_names(exported)
        saved_names = {}
        if WEIGHTS_FILE in files:
            files.remove(WEIGHTS_FILE)
            weights_path = os.path.join(exported, WEIGHTS_FILE)
            saved_numbers = safetensors.numpy.load_file(weights_path)
            saved_names = {name: names[int(saved_numbers[name][0])] for name in stored_tensors(weights_path)}
        for name in files:
            _copy_if_changed(os.path.join(exported, name), storage.join(folder, name))

    template = ModelTemplate(folder, files, saved_names, tokenizer_fingerprint)
    record = formats.MODEL_TEMPLATE.header | formats.MODEL_TEMPLATE_RECORD.dump(template)
    storage.write_json(storage.join(folder, _RECORD), record)  # This comes last, and completes the template.


def _copy_if_changed(source: str, destination: str) -> None:
    """Copy a file unless it is there already, so that a run which resumes needs no room for a second tokenizer."""
    if not storage.exists(destination) or storage.read_bytes(destination) != storage.read_bytes(source):
        storage.copy_file(source, destination)


def read_template(run: str) -> ModelTemplate:
    """Return the template of a run that has a checkpoint. The run is left as it is, even if it has no template."""
    folder = template_folder(run)
    if not storage.exists(storage.join(folder, _RECORD)):
        folder = _rebuild_template(run, json.dumps(formats.RUN.read(storage.join(run, "config.json"))))
    record = formats.MODEL_TEMPLATE.read(storage.join(folder, _RECORD))
    return formats.MODEL_TEMPLATE_RECORD.load(functools.partial(ModelTemplate, folder), record)


@functools.cache
def _rebuild_template(run: str, config_text: str) -> str:
    """Have the run's command write the template into a temporary folder, and return that. This needs the run's data."""
    checkpoints = storage.join(run, "checkpoints")
    opened = (Checkpoint.at(checkpoints, step) for step in reversed(finished_steps(checkpoints)))
    checkpoint = next(filter(None, opened), None)
    if checkpoint is None:
        raise GapsumError(f"Every checkpoint in {checkpoints} is damaged. Restore one from a backup.")

    folder, command_name = temporary_folder(), json.loads(config_text)["command"]
    try:
        command, settings = table.parse([command_name, f"--out={run}"])
        assert command.write_template is not None, "Every training command can write its template."
        command.write_template(settings, list(checkpoint.weights()), folder)
    except JobFailedError:
        raise
    except GapsumError as error:
        raise GapsumError(
            f"{run} has no {_FOLDER}, so its data and its --init are needed to make a model of a checkpoint: {error} "
            "Put them back where its config.json says. A run that resumes stores the template."
        ) from None
    return folder
