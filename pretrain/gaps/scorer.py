"""A user's own sentence scorer, named as `module:function` or `file.py:function`."""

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

SCORER_HELP = "your own function from a list of sentences to their scores, as module:function or file.py:function"


def canonical_scorer_name(name: str) -> str:
    """The same scorer from any working folder."""
    place, _, function = name.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{function}" if place.endswith(".py") else name


class Scorer:
    def __init__(self, name: str) -> None:
        self._name = name
        place, _, function = name.rpartition(":")
        if not place or not function:
            raise GapsumError(f"--scorer needs the form module:function or file.py:function, not '{name}'.")
        try:
            self._module = _module_in(place) if place.endswith(".py") else importlib.import_module(place)
        except Exception as error:  # The user's code may raise anything.
            unseen = isinstance(error, ModuleNotFoundError) and place.startswith(error.name or "?")
            remedy = " The working folder is not searched: give the file, as file.py:function." if unseen else ""
            raise GapsumError(f"--scorer {name} cannot be loaded ({type(error).__name__}: {error}).{remedy}") from error
        if not callable(found := getattr(self._module, function, None)):
            raise GapsumError(f"--scorer {name}: {place} has no function '{function}'.")
        self._function: Callable[[list[str]], Any] = found

    @property
    def identity(self) -> str:
        """Its name and a hash of its module's source, so that a job is not continued with an edited scorer."""
        try:
            source = inspect.getsource(self._module)
        except (OSError, TypeError):
            source = ""
        return f"{self._name.rpartition('/')[2]}@{hashlib.sha256(source.encode()).hexdigest()[:12]}"

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float64]:
        if not sentences:
            return np.empty(0)
        where = f"--scorer {self._name}, on the text that begins {sentences[0][:60]!r},"
        try:
            scores = np.array(list(self._function(list(sentences))), np.float64)
        except Exception as error:
            raise GapsumError(f"{where} failed with {type(error).__name__}: {error}") from error
        if scores.shape != (len(sentences),) or not np.isfinite(scores).all():
            raise GapsumError(f"{where} must give one finite number for each of {len(sentences)} sentences: {scores}")
        return scores


def _module_in(path: str) -> Any:
    spec = importlib.util.spec_from_file_location("gapsum_scorer", os.path.expanduser(path))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # Dataclasses look their module up.
    spec.loader.exec_module(module)
    return module
