"""Declares the flags of `gapsum serve`. The command and its replicas on Ray both import them."""

from dataclasses import dataclass

from finetune.summarizing.settings import ModelSettings
from gapsum.commands.settings import setting


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ModelSettings):
    """The settings of `gapsum serve`."""

    port: int = setting("the port to listen on", 8000, minimum=1, maximum=65_535)
    host: str = setting("the address to listen on; the server has no authentication", "127.0.0.1", metavar="ADDRESS")
    replicas: int | None = setting(
        "the number of copies of the model (default: one for each GPU, or 1)", None, minimum=1, topic="Resources"
    )
    max_batch: int = setting("the most requests that a replica summarizes in one batch", 32, minimum=1)
    max_queue: int = setting("the most requests that wait for a replica; further ones get status 503", 128, minimum=1)
    max_documents: int = setting("the most documents in a request", 64, minimum=1)
    max_request_mb: float = setting("the largest request, in megabytes", 4.0, above=0)
