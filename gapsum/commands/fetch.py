"""For a command's `fetch`: downloads ahead of a job whose nodes may have no internet."""

import os

from gapsum.io import storage
from gapsum.io.model_source import lasting_name, local_folder


def fetch_model(source: str | None, *, weights: bool) -> None:
    """Into the hub's cache. Anything but a hub name is left alone: an earlier stage may have yet to make it."""
    if source and not (os.path.isabs(lasting_name(source)) or storage.is_remote(source)):
        local_folder(source, weights=weights)
