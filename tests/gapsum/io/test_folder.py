import json
import subprocess
import sys
import threading

import pytest

from gapsum import GapsumError, _folder, _storage


def test_a_dead_owner_on_this_machine_is_replaced_at_once(tmp_path, capsys):
    script = f"import os\nfrom gapsum._folder import owned\nwith owned({str(tmp_path)!r}): os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    dead = _folder.read_owner(str(tmp_path))
    with _folder.owned(str(tmp_path)):
        assert _folder.read_owner(str(tmp_path))["pid"] != dead["pid"]
    assert capsys.readouterr().err == ""
    assert not list(tmp_path.iterdir())


def test_an_owner_elsewhere_is_replaced_only_when_it_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_HEARTBEAT_SECONDS", 0.1)
    path, owner = str(tmp_path / _folder.OWNER_FILE), {"machine": "node7/1", "pid": 5, "token": "t", "heartbeat": 1}
    _storage.write_json(path, owner)
    threading.Timer(0.5, _storage.write_json, [path, owner | {"heartbeat": 2}]).start()
    with pytest.raises(GapsumError, match="process 5 on node7"), _folder.owned(str(tmp_path)):
        pass
    monkeypatch.setattr(_folder, "_SILENCE_SECONDS", 0.2)
    with _folder.owned(str(tmp_path)):
        assert json.loads(_storage.read_bytes(path))["token"] != "t"


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_file_appears_whole_or_not_at_all(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/deep"
    _storage.write_bytes(f"{folder}/file", b"first")
    with pytest.raises(ZeroDivisionError), _storage.writing(f"{folder}/file") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert _storage.list_names(folder) == ["file"]
    assert _storage.read_bytes(f"{folder}/file", 1, 4) == b"irs"
