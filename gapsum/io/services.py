"""Which service an address belongs to, and what its client must be told."""

import re
from typing import Any

# A server that sends nothing for this long has timed out. A whole download may take any time.
_SILENT_SECONDS = 60.0
# Mirrors keep Common Crawl's folders.
_COMMON_CRAWL = re.compile(r"https?://data\.commoncrawl\.org/|s3://commoncrawl/|\w+://[^?]*/crawl-data/")
# The stores that use aiohttp, with the name of their option for its session.
_SESSION_OPTION = {"http": "client_kwargs", "https": "client_kwargs", "gs": "session_kwargs", "gcs": "session_kwargs"}


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def is_http(path: str) -> bool:
    """Whether `path` is a web address."""
    return path.startswith(("http://", "https://"))


def is_hub(path: str) -> bool:
    return path.startswith("hf://")


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


def is_common_crawl(path: str) -> bool:
    return is_remote(path) and bool(_COMMON_CRAWL.match(path))


def client_options(path: str) -> dict[str, Any]:
    """For fsspec, by protocol. Left alone, aiohttp ignores HTTP(S)_PROXY and ends any request after five minutes."""
    import fsspec

    options = {}
    for protocol in {link.partition("://")[0] for link in path.split("::")} & _SESSION_OPTION.keys():
        import aiohttp

        name = _SESSION_OPTION[protocol]
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        configured = fsspec.config.apply_config(fsspec.get_filesystem_class(protocol), {}).get(name) or {}
        options[protocol] = {name: {"trust_env": True, "timeout": timeout} | configured}
    return options


def hub_session() -> Any:
    """The session of the hub's client, which from now on times out. Left alone, it waits for a listing for ever."""
    from huggingface_hub import get_session

    session = get_session()
    if _set_timeouts not in session.event_hooks["request"]:
        session.event_hooks["request"].append(_set_timeouts)
    return session


def _set_timeouts(request: Any) -> None:
    from huggingface_hub import constants

    usual = max(_SILENT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    request.extensions["timeout"] = {phase: given or usual for phase, given in request.extensions["timeout"].items()}


def hub_is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()
