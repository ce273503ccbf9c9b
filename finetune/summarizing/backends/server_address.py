"""The address of an OpenAI-compatible server. Any part of it but the host may hold a key."""

import hashlib
import os
import urllib.parse

from gapsum.runtime.errors import GapsumError

OPENAI_ADDRESS = "https://api.openai.com/v1"
_USUAL_PATHS = ("", "/v1", "/api/v1", "/openai/v1")
_USUAL_PORTS = {"http": 80, "https": 443}
# A shorter value, such as the 1 of `version=1`, is no key, and masking it would garble messages.
_SHORTEST_KEY = 8


class ServerAddress:
    """That of `--endpoint`, or else of OPENAI_BASE_URL, or else OpenAI's."""

    def __init__(self, endpoint: str | None) -> None:
        named = endpoint or os.environ.get("OPENAI_BASE_URL", "").strip()
        self.is_named = bool(named)
        try:
            self._parts = parts = urllib.parse.urlsplit(named or OPENAI_ADDRESS)
            self._port = parts.port
            if parts.scheme not in _USUAL_PORTS or not parts.hostname:
                raise ValueError
        except ValueError:  # Its text may quote a password.
            source = "--endpoint" if endpoint else "OPENAI_BASE_URL"
            raise GapsumError(f"{source} must be an address such as http://localhost:8000/v1.") from None
        # The client takes the query apart from the rest, to which it appends its own path.
        self.base_url = parts._replace(query="", fragment="").geturl()
        self.query = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))

    @property
    def is_openai(self) -> bool:
        return self._parts.netloc.lower() == urllib.parse.urlsplit(OPENAI_ADDRESS).netloc

    @property
    def public(self) -> str:
        """A name for the server that may be stored: without password and query, and with an unusual path hashed."""
        parts, host = self._parts, str(self._parts.hostname)
        host = f"[{host}]" if ":" in host else host
        port = "" if self._port in (None, _USUAL_PORTS[parts.scheme]) else f":{self._port}"
        if (path := parts.path.rstrip("/")) not in _USUAL_PATHS:
            path = f"/<path {hashlib.sha256(path.encode(errors='replace')).hexdigest()[:8]}>"
        return f"{parts.scheme}://{host}{port}{path}"

    @property
    def secrets(self) -> set[str]:
        """The parts that may be keys, in the spellings in which a server may quote them."""
        parts = self._parts
        values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
        pieces = [parts.username or "", *parts.path.split("/"), *values]
        written = {parts.password or "", *(piece for piece in pieces if len(piece) >= _SHORTEST_KEY)}
        plain = {decode(piece) for piece in written for decode in (urllib.parse.unquote, urllib.parse.unquote_plus)}
        return (written | plain | set(map(urllib.parse.quote_plus, plain))) - {""}
