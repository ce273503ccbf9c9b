"""Downloads a model for a command's `fetch`, ahead of a job whose nodes may have no internet."""

from gapsum.io.model_source import is_hub_name, local_folder


def fetch_model(source: str | None, *, weights: bool) -> None:
    """Download a hub model into the hub's cache. Any other is left alone: an earlier stage may have yet to make it."""
    if source and is_hub_name(source):
        local_folder(source, weights=weights)
