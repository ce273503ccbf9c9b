"""The commands, flags and public names of each release are still there, and none needs more than it did."""

import json

import pytest

from gapsum.cli import main
from pretrain import ShardFolder
from tokenizer import Tokenizer

from . import interface


@pytest.fixture
def described(release):
    return json.loads((release / "interface.json").read_text())


def breaks(before, describe):
    found = []
    for name, then in before.items():
        now = describe(name)
        found += [f"{name} has lost {item}" for item in then["offers"] if item not in now["offers"]]
        # A new method may need what it likes.
        old = (item for item in now["needs"] if not item.startswith(".") or item.partition("(")[0] in then["offers"])
        found += [f"{name} now needs {item}" for item in old if item not in then["needs"]]
    return found


def test_no_command_flag_choice_or_positional_is_lost(described):
    assert set(described["commands"]) <= set(interface.commands())
    assert breaks(described["commands"], interface.command_line) == []


def test_no_public_name_parameter_method_or_field_is_lost(described):
    assert set(described["python"]) <= set(interface.public_names())
    assert breaks(described["python"], interface.python_object) == []


def test_no_attribute_of_an_opened_folder_is_lost(expected):
    for name, opened in {"Tokenizer": Tokenizer.load("tokenizer"), "ShardFolder": ShardFolder("shards")}.items():
        assert set(expected["attributes"][name]) <= set(interface.attributes(opened))


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_the_launchers_flag_that_help_leaves_out_is_accepted(expected, flag):
    assert main([*expected["commands"]["pretrained"].split(), "--out=pretrained", flag]) == 0
