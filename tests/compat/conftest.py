import json

import pytest

from .pinned import RELEASES, unpack


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """What the release made of its folders, which are unpacked into the working folder."""
    unpack(release, tmp_path.resolve())
    monkeypatch.chdir(tmp_path)
    return json.loads((release / "expected.json").read_text())
