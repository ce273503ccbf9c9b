"""The README.md of a model's folder, in the form of the hub's model cards."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence

from gapsum.io import storage

CARD_FILE = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A block of code or else a line, with the blank lines after it.
_UNIT = re.compile(r"(?ms:^```.*?^```|[^\n]+)(?:\s*\n)?")
_FIGURE = re.compile(r"\d(?:[\d.,]*\d)?(?:e-\d+)?")


def card_text(sections: Mapping[str, str], library: str = "transformers", base: str | None = None) -> str:
    """`base` is the `lasting_name` of the model that it was made from."""
    front = {"library_name": library, "pipeline_tag": "summarization", "tags": ["gapsum"]}
    front |= {"base_model": base} if base and _HUB_NAME.fullmatch(base) else {}
    head = "".join(f"{key}: {json.dumps(value)}\n" for key, value in front.items())
    body = "".join(f"\n## {title}\n\n{text.strip()}\n" for title, text in sections.items() if text)
    return f"---\n{head}---\n\n# A summarizer made with gapsum\n{body}"


def save_card(folder: str, card: str) -> None:
    """Writes the card. Whatever a user has added to an earlier one in the folder stays where it is."""
    path = storage.join(folder, CARD_FILE)
    card = card.encode(errors="replace").decode()
    if storage.exists(path):
        card = _updated(storage.read_bytes(path).decode(errors="surrogateescape"), card)
    storage.write_bytes(path, card.encode(errors="surrogateescape"))


def _updated(earlier: str, card: str) -> str:
    """`earlier` with the figures of `card`, and with any lines of `card` that it lacks.

    A line is taken for gapsum's own if `card` has it too, but for its figures. The front matter and the title have
    no figures, and stay as they are.
    """
    (head, old), (usual_head, new) = _head_and_units(earlier), _head_and_units(card)
    matcher = difflib.SequenceMatcher(None, list(map(_wording, old)), list(map(_wording, new)), autojunk=False)
    units = []
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        theirs, ours = old[old_start:old_end], new[new_start:new_end]
        if change == "equal":
            units += [own.rstrip() + _ending(other) for own, other in zip(ours, theirs, strict=True)]
        else:
            units += _joined(theirs, ours)
    parts = [head if head.strip() else usual_head, *units]
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in parts)


def _head_and_units(card: str) -> tuple[str, list[str]]:
    """What comes before the first section, and the lines and blocks of code from there on."""
    head, *sections = re.split(r"(?m)^(?=## )", card, maxsplit=1)
    return head, _UNIT.findall("".join(sections))


def _wording(unit: str) -> str:
    """A unit without its figures, and without the padding that a table gives them."""
    return re.sub(r"[\s-]+", "", _FIGURE.sub("0", unit))


def _ending(unit: str) -> str:
    return unit[len(unit.rstrip()) :]


def _joined(theirs: Sequence[str], ours: Sequence[str]) -> list[str]:
    """Both sides of a difference. Where the user has written on in a line of ours, that line gets the new figures."""
    kept, lacking = list(theirs), []
    for own in ours:
        pattern = re.compile(_FIGURE.pattern.join(map(re.escape, _FIGURE.split(own.rstrip()))))
        for number, other in enumerate(kept):
            if found := pattern.search(other):
                kept[number] = other[: found.start()] + own.rstrip() + other[found.end() :]
                break
            if _is_extended_in(own, other):
                kept[number] = own.rstrip() + _ending(other)
                break
        else:
            lacking.append(own)
    return kept + lacking


def _is_extended_in(own: str, other: str) -> bool:
    """Tell whether a unit of ours says all that an earlier one does, as when a release adds to a sentence."""
    wording, lines = _wording(own), [_wording(line) for line in other.splitlines()]
    return bool(lines[0]) and wording.startswith(lines[0]) and all(line in wording for line in lines)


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
