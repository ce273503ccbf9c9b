"""The benchmarks take too long for the suite, so these tests only check that they still fit the code."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/[a-z]*.py")))
def test_a_benchmark_imports_and_the_names_that_it_patches_exist(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    module = importlib.import_module(f"benchmarks.{name}")
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "mock.patch.object":
            owner, attribute = node.args[:2]
            assert hasattr(getattr(module, owner.id), attribute.value)
