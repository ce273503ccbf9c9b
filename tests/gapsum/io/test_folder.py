import json
import subprocess
import sys
import threading

import pytest

from gapsum import GapsumError
from gapsum.io import conditional, storage
from gapsum.io import folder as io_folder


def test_a_dead_owner_on_this_machine_is_replaced_at_once(tmp_path, capsys):
    script = f"import os\nfrom gapsum.io.folder import own_folder\nwith own_folder({str(tmp_path)!r}): os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    dead = io_folder.read_owner(str(tmp_path))
    with io_folder.own_folder(str(tmp_path)):
        assert io_folder.read_owner(str(tmp_path))["pid"] != dead["pid"]
    assert capsys.readouterr().err == ""
    assert not list(tmp_path.iterdir())


def test_an_owner_elsewhere_is_replaced_only_when_it_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(io_folder, "_HEARTBEAT_SECONDS", 0.1)
    path, owner = str(tmp_path / io_folder.OWNER_FILE), {"machine": "node7/1", "pid": 5, "token": "t", "heartbeat": 1}
    storage.write_json(path, owner)
    threading.Timer(0.5, storage.write_json, [path, owner | {"heartbeat": 2}]).start()
    with pytest.raises(GapsumError, match="process 5 on node7"), io_folder.own_folder(str(tmp_path)):
        pass
    monkeypatch.setattr(io_folder, "_SILENCE_SECONDS", 0.2)
    with io_folder.own_folder(str(tmp_path)):
        assert json.loads(storage.read_bytes(path))["token"] != "t"


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_of_two_writers_that_saw_one_version_the_first_wins(tmp_path, scheme):
    path = f"{scheme}{tmp_path}/file"
    for first, second in ((b"a", b"b"), (b"c", b"d")):
        seen = conditional.read_version(path)
        conditional.write_if_unchanged(path, first, seen)
        conditional.write_if_unchanged(path, second, seen)
        assert storage.read_bytes(path) == first
    assert storage.list_names(f"{scheme}{tmp_path}") == ["file"]


def test_a_store_without_if_match_lets_no_writer_in_between_the_check_and_the_write(tmp_path, monkeypatch):
    path, write_bytes = f"memory://{tmp_path}/file", storage.write_bytes
    write_bytes(path, b"dead")
    seen, written = conditional.read_version(path), []

    def let_a_rival_in(path, data):
        written.append(data)
        if data == b"first":
            conditional.write_if_unchanged(path, b"second", seen)
        write_bytes(path, data)

    monkeypatch.setattr(storage, "write_bytes", let_a_rival_in)
    conditional.write_if_unchanged(path, b"first", seen)
    assert written == [b"first"]


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_file_appears_whole_or_not_at_all(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/deep"
    storage.write_bytes(f"{folder}/file", b"first")
    with pytest.raises(ZeroDivisionError), storage.writing(f"{folder}/file") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert storage.list_names(folder) == ["file"]
    assert storage.read_bytes(f"{folder}/file", 1, 4) == b"irs"
