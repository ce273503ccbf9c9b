"""Loads and calls a user's own sentence scorer, which is named as `module:function` or `file.py:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.errors import GapsumError

SCORER_HELP = "your own function that scores a list of sentences, as module:function or file.py:function"


def canonical_scorer_name(name: str) -> str:
    """Return the scorer's name in a form that means the same in any working folder."""
    module_or_file, _, function_name = name.rpartition(":")
    if not module_or_file.endswith(".py"):
        return name
    return f"{os.path.abspath(os.path.expanduser(module_or_file))}:{function_name}"


class Scorer:
    """Wraps the user's function, and turns its failures into messages that name it."""

    def __init__(self, name: str) -> None:
        self._name = name
        module_or_file, _, function_name = name.rpartition(":")
        if not module_or_file or not function_name:
            raise GapsumError(f"--scorer needs the form module:function or file.py:function, not '{name}'.")
        load = _import_file if module_or_file.endswith(".py") else importlib.import_module
        try:
            self._module = load(module_or_file)
        except Exception as error:  # The user's code may raise anything.
            is_not_found = isinstance(error, ModuleNotFoundError) and module_or_file.startswith(error.name or "?")
            remedy = " The working folder is not searched: give the file, as file.py:function." if is_not_found else ""
            raise GapsumError(f"--scorer {name} cannot be loaded ({type(error).__name__}: {error}).{remedy}") from error
        function = getattr(self._module, function_name, None)
        if not callable(function):
            raise GapsumError(f"--scorer {name}: {module_or_file} has no function '{function_name}'.")
        self._function: Callable[[list[str]], Any] = function

    @property
    def identity(self) -> str:
        """Return the name and a hash of the module's source, so that no job continues with an edited scorer."""
        try:
            source = inspect.getsource(self._module)
        except (OSError, TypeError):
            source = ""
        name_without_folder = self._name.rpartition("/")[2]
        return f"{name_without_folder}@{hashlib.sha256(source.encode()).hexdigest()[:12]}"

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float64]:
        """Return one finite score for each sentence, and raise if the function gives anything else."""
        if not sentences:
            return np.empty(0)
        context = f"--scorer {self._name}, on the text that begins {sentences[0][:60]!r},"
        try:
            scores = np.array(list(self._function(list(sentences))), np.float64)
        except Exception as error:
            raise GapsumError(f"{context} failed with {type(error).__name__}: {error}") from error
        if scores.shape != (len(sentences),) or not np.isfinite(scores).all():
            raise GapsumError(f"{context} must give one finite number for each of {len(sentences)} sentences: {scores}")
        return scores


def _import_file(path: str) -> Any:
    """Import a Python file by its path, and return the module."""
    spec = importlib.util.spec_from_file_location("gapsum_scorer", os.path.expanduser(path))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses look their module up there.
    spec.loader.exec_module(module)
    return module
