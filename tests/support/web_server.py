"""A server on loopback that answers as a web server, a proxy, or the Hugging Face hub with its published limits."""

import collections
import contextlib
import hashlib
import http.server
import json
import math
import re
import threading
import time
import urllib.parse
from dataclasses import dataclass

# For an anonymous address, in a fixed window of five minutes.
HUB_LIMITS, HUB_WINDOW_SECONDS = {"api": 500, "resolvers": 3000}, 300
_ENTRIES_ON_A_PAGE = 1000
_COMMIT = "a" * 40


@dataclass
class Request:
    method: str
    path: str
    headers: object
    status: int = 0

    @property
    def bucket(self):
        """The hub's limit that it counts toward."""
        return "api" if self.path.startswith("/api/") else "resolvers" if "/resolve/" in self.path else None


class WebServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.files, self.requests, self.has_ranges = {}, [], True
        # The files of each repository on the hub, such as "datasets/allenai/c4".
        self.repositories = {}
        self.used, self._window_end, self._skipped = collections.Counter(), None, 0
        self.window_seconds = HUB_WINDOW_SECONDS
        # Sees each request first, and may wait. It may return (status, headers), or "drop" to send half of the body.
        self.interfere = lambda request: None

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def skip(self, seconds):
        """Stands in for a client's sleep."""
        self._skipped += seconds

    def count(self, **wanted):
        return sum(all(getattr(request, name) == value for name, value in wanted.items()) for request in self.requests)

    def over_limit(self, bucket):
        with self.lock:
            now = time.monotonic() + self._skipped
            if self._window_end is not None and now >= self._window_end:
                self.used.clear()
                self._window_end = None
            self.used[bucket] += 1
            if self.used[bucket] <= HUB_LIMITS[bucket]:
                return None
            self._window_end = self._window_end or now + self.window_seconds
            return 429, {"RateLimit": f'"{bucket}";r=0;t={math.ceil(self._window_end - now)}'}

    def answer(self, request, query):
        for name, files in self.repositories.items():
            api = f"/api/{name if name.startswith('datasets/') else 'models/' + name}"
            if re.fullmatch(f"{api}(/revision/\\w+)?", request.path):
                siblings = [{"rfilename": path} for path in files]
                return 200, {}, json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode()
            if tree := re.fullmatch(f"{api}/tree/\\w+/?(.*)", request.path):
                return self._page(request, files, tree[1], query)
            if (file := re.fullmatch(f"/{name}/resolve/\\w+/(.*)", request.path)) and file[1] in files:
                self.files[place := f"/cdn/{name}/{file[1]}"] = body = files[file[1]]
                details = {"X-Linked-Etag": hashlib.sha256(body).hexdigest(), "X-Linked-Size": len(body)}
                return 302, {"Location": self.url + place, "X-Repo-Commit": _COMMIT} | details, b""
        if (body := self.files.get(request.path)) is None:
            return 401 if request.bucket == "api" else 404, {}, b""
        if self.has_ranges and (asked := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))):
            return 206, {"Content-Range": f"bytes {asked[1]}-{len(body) - 1}/{len(body)}"}, body[int(asked[1]) :]
        return 200, {}, body

    def _page(self, request, files, folder, query):
        prefix = f"{folder}/" if folder else ""
        below = [path.removeprefix(prefix) for path in files if path.startswith(prefix)]
        inner = {prefix + path.partition("/")[0] for path in below if "/" in path}
        entries = [{"type": "directory", "path": path, "oid": "0"} for path in sorted(inner)]
        is_recursive = query.get("recursive", "").lower() == "true"
        paths = [prefix + path for path in below if is_recursive or "/" not in path]
        entries += [{"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in paths]
        end = (start := int(query.get("cursor", 0))) + _ENTRIES_ON_A_PAGE
        link = f"{self.url}{request.path}?{urllib.parse.urlencode(query | {'cursor': end})}"
        more = {"Link": f'<{link}>; rel="next"'} if end < len(entries) else {}
        return 200, more, json.dumps(entries[start:end]).encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, address = self.server, urllib.parse.urlsplit(self.path)  # A proxy is sent the whole address.
        server.requests.append(request := Request(self.command, urllib.parse.unquote(address.path), self.headers))
        fault = server.interfere(request) or (request.bucket and server.over_limit(request.bucket))
        if fault and fault != "drop":
            request.status, headers, body = *fault, b""
        else:
            request.status, headers, body = server.answer(request, dict(urllib.parse.parse_qsl(address.query)))
        self.send_response(request.status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server():
    with WebServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def in_turn(*faults):
    """For `interfere`: one fault for each of the next requests."""
    left = iter(faults)
    return lambda request: next(left, None)


def c4_files(body_of, folder="en", count=1024):
    """The repository of C4. `body_of` gives the content of each training file, by its number."""
    files = {f"{folder}/c4-train.{number:05}-of-{count:05}.json.gz": body_of(number) for number in range(count)}
    return {"datasets/allenai/c4": files | {f"{folder}/c4-validation.00000-of-00001.json.gz": b""}}
