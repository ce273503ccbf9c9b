"""A real S3 server on loopback (moto), which records its requests and can be made to fail or to wait."""

import contextlib
import logging
import os
import re
import threading
import uuid
from dataclasses import dataclass

import pytest

from gapsum.io import storage


@dataclass
class Request:
    method: str
    path: str
    # The access key, by which a test can tell processes apart.
    client: str
    sent_bytes: int = 0


class S3:
    def __init__(self, application):
        self._application = application
        self._one_at_a_time = threading.Lock()  # moto may close an object that another request is still reading.
        self.requests = []
        # Sees each request first, and may wait. It may return a status such as "503 Slow Down", or "drop".
        self.interfere = lambda request: None

    def __call__(self, environ, start_response):
        key = re.search(r"Credential=([^/]+)", environ.get("HTTP_AUTHORIZATION", ""))
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], key[1] if key else "")
        self.requests.append(request)
        fault = self.interfere(request)
        if fault and fault != "drop":
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(fault, [("Content-Length", "0")])
            return []
        with self._one_at_a_time, contextlib.closing(self._application(environ, start_response)) as answer:
            body = b"".join(answer)
        request.sent_bytes = len(body)
        return [body[: len(body) // 2] if fault else body]

    def new_bucket(self):
        self.requests, self.interfere = [], lambda request: None
        store, name = storage.filesystem(f"s3://test-{uuid.uuid4().hex}")
        store.mkdir(name)
        return f"s3://{name}"

    def upload(self, folder, url):
        for path in folder.rglob("*"):
            if path.is_file():
                storage.write_bytes(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    def download(self, url, folder):
        store, inner = storage.filesystem(url)
        store.invalidate_cache()
        for name in store.find(inner):
            storage.copy_file(f"s3://{name}", str(folder / name.removeprefix(f"{inner}/")))
        return folder

    def fetches(self, pattern, client=None):
        return [
            request
            for request in self.requests
            if request.method == "GET" and re.search(pattern, request.path) and client in (None, request.client)
        ]


@contextlib.contextmanager
def s3_server():
    """Within the block, this process and those that it starts take `s3://` to mean this server."""
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # So that the retries under test are gapsum's.
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield s3
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()
            server.server_close()
