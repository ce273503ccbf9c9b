"""Tells which service a URL belongs to, and configures the clients of those services."""

import re
from typing import Any

# A server that sends nothing for this long has timed out. A whole download may take any time.
_SILENT_SECONDS = 60.0
# A mirror of Common Crawl is known by the folder crawl-data/.
_COMMON_CRAWL = re.compile(r"https?://data\.commoncrawl\.org/|s3://commoncrawl/|\w+://[^?]*/crawl-data/")
# The stores that use aiohttp, with the name of their option for its session.
_SESSION_OPTION = {"http": "client_kwargs", "https": "client_kwargs", "gs": "session_kwargs", "gcs": "session_kwargs"}


def is_remote(path: str) -> bool:
    """Return whether `path` is a URL of anything but a local file."""
    return "://" in path and not path.startswith("file://")


def is_http(path: str) -> bool:
    """Return whether `path` is a web address."""
    return path.startswith(("http://", "https://"))


def is_hub(path: str) -> bool:
    """Return whether `path` is a URL on the Hugging Face hub."""
    return path.startswith("hf://")


def is_s3(path: str) -> bool:
    """Return whether `path` is a URL on S3, or on a server with its interface."""
    return path.startswith(("s3://", "s3a://"))


def is_common_crawl(path: str) -> bool:
    """Return whether `path` is a URL of Common Crawl or of a mirror of it."""
    return is_remote(path) and bool(_COMMON_CRAWL.match(path))


def client_options(path: str) -> dict[str, Any]:
    """Return the options that fsspec needs for each protocol in `path`. The user's own fsspec config wins.

    Without them, aiohttp ignores HTTP_PROXY and HTTPS_PROXY, and ends any request after five minutes.
    """
    import fsspec

    protocols = {link.partition("://")[0] for link in path.split("::")}  # As in zip://*.jsonl::https://...
    options = {}
    for protocol in protocols & _SESSION_OPTION.keys():
        import aiohttp

        name = _SESSION_OPTION[protocol]
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        user_config = fsspec.config.apply_config(fsspec.get_filesystem_class(protocol), {})
        session_options = {"trust_env": True, "timeout": timeout} | (user_config.get(name) or {})
        options[protocol] = {name: session_options}
    return options


def hub_session() -> Any:
    """Return the session of the hub's client, with timeouts. Without them, it waits for a listing for ever."""
    from huggingface_hub import get_session

    session = get_session()
    if _set_timeouts not in session.event_hooks["request"]:
        session.event_hooks["request"].append(_set_timeouts)
    return session


def _set_timeouts(request: Any) -> None:
    """Give a timeout to each phase of an httpx request that has none."""
    from huggingface_hub import constants

    default_seconds = max(_SILENT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or default_seconds for phase, seconds in timeouts.items()}


def hub_is_offline() -> bool:
    """Return whether HF_HUB_OFFLINE forbids requests to the hub."""
    from huggingface_hub import is_offline_mode

    return is_offline_mode()
