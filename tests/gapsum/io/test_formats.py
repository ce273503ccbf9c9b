import json
from dataclasses import dataclass

import pytest

from gapsum import GapsumError
from gapsum.io.formats import Format, Keys


def test_an_earlier_version_is_migrated_and_a_later_one_refused():
    stored = Format("notes").header | {"lines": "a b"}

    def migrate(notes):
        if notes["format_version"] < 2:
            notes["lines"] = notes["lines"].split()
        if notes["format_version"] < 3:
            notes["lines"].append("c")

    third = Format("notes", 3, migrate)
    for _ in range(2):
        third.check("notes.json", stored)
        assert stored == {"format": "notes", "format_version": 3, "lines": ["a", "b", "c"]}
    with pytest.raises(GapsumError, match=r"notes\.json has format version 3, and this gapsum reads version 1"):
        Format("notes").check("notes.json", stored)
    with pytest.raises(GapsumError, match="is not in the format 'other'"):
        Format("other").check("notes.json", stored)


def test_stored_keys_outlive_a_renamed_attribute_and_a_missing_key_is_damage():
    @dataclass
    class Renamed:
        width: int
        tags: list
        scratch: int = 0

    keys = Keys("hidden=width tags")
    assert keys.dump(Renamed(3, ["a"], scratch=9)) == {"hidden": 3, "tags": ["a"]}
    assert keys.load(Renamed, {"hidden": 3, "tags": ["a"]}) == Renamed(3, ["a"])
    with pytest.raises(KeyError, match="tags"):
        keys.load(Renamed, {"hidden": 3})


@pytest.mark.parametrize("other", [None, [], {"model_type": "t5"}, {"format": "other"}])
def test_peeking_accepts_every_version_of_the_format_and_nothing_else(tmp_path, other):
    path = tmp_path / "config.json"
    if other is not None:
        path.write_text(json.dumps(other))
    assert Format("notes").peek(str(path)) == {}
    path.write_text(json.dumps(Format("notes", 9).header))
    assert Format("notes").peek(str(path)) == {"format": "notes", "format_version": 9}
