"""Writes the README.md of a model's folder as a model card for the hub, and keeps what a user has added to it."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence

from gapsum.io import storage

CARD_FILE = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Cards are compared block by block. A block is a fenced block of code or else one line, with the blank lines after it.
_BLOCK = re.compile(r"(?ms:^```.*?^```|[^\n]+)(?:\s*\n)?")
_NUMBER = re.compile(r"\d(?:[\d.,]*\d)?(?:e-\d+)?")


def render_card(
    sections: Mapping[str, str], library: str = "transformers", base: str | None = None, languages: Sequence[str] = ()
) -> str:
    """Return a card with the sections that have text. `base` is the `canonical_path` of the model it was made from."""
    metadata: dict[str, object] = {"library_name": library, "pipeline_tag": "summarization", "tags": ["gapsum"]}
    if languages:
        metadata["language"] = languages[0] if len(languages) == 1 else list(languages)
    if base and _HUB_NAME.fullmatch(base):
        metadata["base_model"] = base
    front_matter = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    body = "".join(f"\n## {title}\n\n{text.strip()}\n" for title, text in sections.items() if text)
    return f"---\n{front_matter}---\n\n# A summarizer made with gapsum\n{body}"


def short_name_for_card(name: str) -> str:
    """Return only the last part of a path, and of a checkpoint also its run, since a card is meant to be published."""
    if not (name.startswith("/") or storage.is_remote(name)):
        return name
    path = name.partition("?")[0].removesuffix("/model")
    return path.replace("/checkpoints/step-", "-step-").rpartition("/")[2]


def name_for_card(name: str) -> str:
    """Return a name without its folders and as inline code, so that Markdown leaves it alone."""
    one_line = " ".join(short_name_for_card(name).replace("`", "'").split())
    return f"`{one_line}`"


def read_card_sections(folder: str) -> dict[str, str]:
    """Return the text under each heading of the folder's card, or an empty dict if gapsum wrote no card there."""
    path = storage.join(folder, CARD_FILE)
    if not storage.exists(path):
        return {}
    text = storage.read_bytes(path).decode(errors="replace")
    if 'tags: ["gapsum"]' not in text:
        return {}
    _, *titles_and_texts = re.split(r"(?m)^## (.*)\n", text)
    return dict(zip(titles_and_texts[::2], titles_and_texts[1::2], strict=True))


def save_card(folder: str, card: str) -> None:
    """Write the card into the folder. Whatever a user has added to an existing card stays where it is."""
    path = storage.join(folder, CARD_FILE)
    card = card.encode(errors="replace").decode()  # A file's name may hold bytes that are not text.
    if storage.exists(path):
        old_card = storage.read_bytes(path).decode(errors="surrogateescape")
        card = _merge_cards(old_card, card)
    storage.write_bytes(path, card.encode(errors="surrogateescape"))


def _merge_cards(old_card: str, new_card: str) -> str:
    """Return the old card with the numbers of the new one, and with any blocks of the new one that it lacks.

    A block counts as gapsum's own if both cards have it, apart from its numbers. The front matter and the title have
    no numbers, and stay as they are.
    """
    old_head, old_blocks = _split_card(old_card)
    new_head, new_blocks = _split_card(new_card)
    old_wording = [_wording(block) for block in old_blocks]
    new_wording = [_wording(block) for block in new_blocks]
    matcher = difflib.SequenceMatcher(None, old_wording, new_wording, autojunk=False)

    parts = [old_head if old_head.strip() else new_head]
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        old_span = old_blocks[old_start:old_end]
        new_span = new_blocks[new_start:new_end]
        if change == "equal":
            parts += [_replace_text(old, new) for old, new in zip(old_span, new_span, strict=True)]
        else:
            parts += _merge_differing_blocks(old_span, new_span)
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in parts)


def _split_card(card: str) -> tuple[str, list[str]]:
    """Return the text before the first section, and the blocks from there on."""
    head, *sections = re.split(r"(?m)^(?=## )", card, maxsplit=1)
    return head, _BLOCK.findall("".join(sections))


def _wording(block: str) -> str:
    """Return a block without its numbers, and without the padding that a table gives them."""
    return re.sub(r"[\s-]+", "", _NUMBER.sub("0", block))


def _replace_text(old_block: str, new_block: str) -> str:
    """Return the text of the new block, followed by the blank lines of the old one."""
    trailing_space = old_block[len(old_block.rstrip()) :]
    return new_block.rstrip() + trailing_space


def _merge_differing_blocks(old_blocks: Sequence[str], new_blocks: Sequence[str]) -> list[str]:
    """Return the old blocks, updated where a new block corresponds to one, and then the other new blocks."""
    merged = list(old_blocks)
    added = []
    for new_block in new_blocks:
        for index, old_block in enumerate(merged):
            updated = _update_block(old_block, new_block)
            if updated is not None:
                merged[index] = updated
                break
        else:
            added.append(new_block)
    return merged + added


def _update_block(old_block: str, new_block: str) -> str | None:
    """Return the old block brought up to date, or None if the new block does not correspond to it."""
    # The user may have added words to one of gapsum's lines. Those stay, and the line gets the new numbers.
    new_text = new_block.rstrip()
    texts_between_numbers = [re.escape(text) for text in _NUMBER.split(new_text)]
    if match := re.search(_NUMBER.pattern.join(texts_between_numbers), old_block):
        return old_block[: match.start()] + new_text + old_block[match.end() :]
    if _extends(new_block, old_block):
        return _replace_text(old_block, new_block)
    return None


def _extends(new_block: str, old_block: str) -> bool:
    """Return whether the new block says all that the old one does, as when a release adds to a sentence."""
    new_wording = _wording(new_block)
    old_lines = [_wording(line) for line in old_block.splitlines()]
    begins_alike = bool(old_lines[0]) and new_wording.startswith(old_lines[0])
    return begins_alike and all(line in new_wording for line in old_lines)
