import types

import pytest
from web_server import web_server

from gapsum.io.models import model_source
from gapsum.io.remote import retries
from gapsum.records import compression, remote


@pytest.fixture
def server(monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr(retries, "_given_up", {})
    for module in (compression, remote):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 4096)
    with web_server() as server:
        server.waits = []
        monkeypatch.setattr(retries, "_sleep", lambda seconds: (server.waits.append(seconds), server.skip(seconds)))
        yield server


@pytest.fixture
def empty_hub(server, monkeypatch, tmp_path):
    from huggingface_hub import HfFileSystem, constants, hf_api
    from huggingface_hub.utils import _http

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    values = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
    values |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in values.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(_http, "time", types.SimpleNamespace(sleep=server.skip))  # The client's own retries.
    yield server
    HfFileSystem.clear_instance_cache()
    model_source._download_from_hub.cache_clear()
