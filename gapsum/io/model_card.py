"""The README.md of a model's folder, in the form of the hub's model cards."""

import json
import re
from collections.abc import Mapping

from gapsum.io import storage

CARD_FILE = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def card_text(sections: Mapping[str, str], library: str = "transformers", base: str | None = None) -> str:
    """`base` is the `lasting_name` of the model that it was made from."""
    front = {"library_name": library, "pipeline_tag": "summarization", "tags": ["gapsum"]}
    front |= {"base_model": base} if base and _HUB_NAME.fullmatch(base) else {}
    head = "".join(f"{key}: {json.dumps(value)}\n" for key, value in front.items())
    body = "".join(f"\n## {title}\n\n{text.strip()}\n" for title, text in sections.items() if text)
    return f"---\n{head}---\n\n# A summarizer made with gapsum\n{body}"


def sections_in(folder: str) -> dict[str, str]:
    """Of a card that gapsum wrote."""
    path = storage.join(folder, CARD_FILE)
    text = storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""
    parts = re.split(r"(?m)^## (.*)\n", text)[1:] if 'tags: ["gapsum"]' in text else []
    return dict(zip(parts[::2], parts[1::2], strict=True))


def shown_name(name: str) -> str:
    """As code, so that it stays text. Of a path it shows only the end, since a card is for publishing."""
    if name.startswith("/") or storage.is_remote(name):
        name = name.partition("?")[0].removesuffix("/model").rpartition("/")[2]
    return "`{}`".format(" ".join(name.replace("`", "'").split()))
