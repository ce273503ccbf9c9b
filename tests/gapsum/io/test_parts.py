import pytest

from gapsum.io import storage
from gapsum.io.parts import PartStore


@pytest.fixture(params=["{tmp}/parts", "memory://{tmp.name}/parts"])
def folder(request, tmp_path):
    path = request.param.format(tmp=tmp_path)
    yield path
    storage.remove(path)


def test_parts_are_written_listed_read_and_removed(folder):
    records, runs = PartStore(folder), PartStore(folder, ".run")
    assert records.names() == set() and not records.has("a")
    records.write("a", {"rows": [1]})
    records.write("b", [])
    runs.write_bytes("a", b"\0\1")
    storage.write_bytes(f"{folder}/._c.json", b"left by another program")
    assert (records.names(), runs.names()) == ({"a", "b"}, {"a"})
    assert (records.read("a"), runs.read_bytes("a")) == ({"rows": [1]}, b"\0\1")
    records.remove("a")
    records.remove("a")
    assert (records.has("a"), records.has("b"), runs.has("a")) == (False, True, True)
    records.remove_folder()
    assert runs.names() == set()


def test_a_part_whose_writer_fails_does_not_appear(folder):
    store = PartStore(folder, ".run")
    with pytest.raises(KeyboardInterrupt), store.writing("a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert store.names() == set()


def test_what_a_killed_writer_left_is_no_part_and_can_be_cleared(tmp_path):
    store = PartStore(str(tmp_path))
    store.write("a", 1)
    (tmp_path / "b.json.1234abcd.partial").write_text("[")
    assert store.names() == {"a"}
    store.remove_partial_files()
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]
