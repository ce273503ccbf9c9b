"""Which column of a file holds the documents, and telling the user so."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.records.columns import ID_FIELDS, SUMMARY_FIELDS, VAGUE_FIELDS, Differing
from gapsum.records.types import Record, Rejected

_SAMPLE_RECORDS = 20
_NEVER_DOCUMENTS = {*ID_FIELDS, *SUMMARY_FIELDS, "title", "subject", "prediction"}
_LABEL_WORDS, _BLURB_WORDS = 5, 200
_CLEARLY_LONGER = 1.5
_SENTENCE_END = re.compile(r"[.!?。！？।]\W*$")
# In scripts without spaces, two characters count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")


@dataclass(frozen=True)
class TextColumn:
    """The choice for a file. `name` is the column that was looked for, if there is none."""

    name: str
    better: tuple[str, ...] = ()  # Taken in its place by a later record that has one.
    passed_over: tuple[str, ...] = ()

    def of(self, fields: Mapping[str, Any]) -> str:
        for name in self.better:
            if name in fields:
                return name
        return self.name


def choice_note(what: str, name: str, passed_over: Sequence[str], flag: str) -> str:
    """The line by which every command names a column. Empty where there was no choice."""
    others = ", ".join(f"'{other}'" for other in passed_over)
    return others and f"{what} are read from the column '{name}', not {others}. {flag} names another."


def with_text_column(
    items: Iterable[Record | Rejected],
    names: Sequence[str],
    taken: Collection[str] = (),
    *,
    by_name: bool = False,
    is_live: bool = False,
) -> Iterator[tuple[Record | Rejected, TextColumn]]:
    """Each item of a file, with the choice that the first records with any of `names` lead to.

    `taken` are columns that have another role. With `by_name`, or a single name, values do not count. If the file
    `is_live`, a first record with real text in a usual column is enough.
    """
    items = iter(items)
    for item in items:
        present = [name for name in names if name in item.fields] if isinstance(item, Record) else []
        if not present:
            yield item, TextColumn(names[0])
            continue
        ahead = [item]
        if by_name or len(names) == 1:
            column = TextColumn(present[0], tuple(names[: names.index(present[0])]), tuple(present[1:]))
        else:
            first = _text(item.fields[present[0]]) if isinstance(item, Record) else ""
            is_plain = is_live and (_words(first) > _LABEL_WORDS or _SENTENCE_END.search(first))
            if (present[1:] and not is_plain) or present[0] in VAGUE_FIELDS:
                ahead += itertools.islice(items, _SAMPLE_RECORDS - 1)
            column = _choose([it.fields for it in ahead if isinstance(it, Record)], names, present, taken)
        yield from zip(itertools.chain(ahead, items), itertools.repeat(column))


def _choose(
    sample: Sequence[Mapping[str, Any]], names: Sequence[str], present: Sequence[str], taken: Collection[str]
) -> TextColumn:
    """The first usual name, unless its values are labels or blurbs beside a column of real text."""
    first = present[0]
    texts = {name: [_text(fields.get(name)) for fields in sample] for name in sample[0]}
    words = {name: sum(map(_words, values)) / len(sample) for name, values in texts.items()}
    free = [name for name in words if name != first and name not in _NEVER_DOCUMENTS and name not in taken]
    is_paired = first in ("source", "src") and not words.keys().isdisjoint(("target", "tgt"))
    holds_labels = words[first] <= _LABEL_WORDS and not any(map(_SENTENCE_END.search, texts[first]))
    if first not in VAGUE_FIELDS:  # As a file's name in `document` beside `text`.
        rivals = [
            name for name in present[1:] if holds_labels and words[name] > max(2 * words[first], _LABEL_WORDS / 2)
        ]
        rivals = [name for name in rivals if name not in VAGUE_FIELDS]
    elif holds_labels:
        rivals = [name for name in free if words[name] > words[first]]
    elif words[first] <= _BLURB_WORDS and not is_paired:
        rivals = [name for name in free if words[name] >= _CLEARLY_LONGER * words[first]]
    else:
        rivals = []
    if rivals:
        longest = max(rivals, key=words.__getitem__)
        return TextColumn(longest, (), tuple(name for name in dict.fromkeys([*present, *rivals]) if name != longest))
    is_publisher = first == "source" and holds_labels and not is_paired
    if is_publisher and any(count >= words[first] for name, count in words.items() if name != first):
        return TextColumn(names[0])
    least = _LABEL_WORDS / 2 if first in VAGUE_FIELDS else max(words[first], _LABEL_WORDS)
    others = [name for name in free if name in present or words[name] > least]
    return TextColumn(first, tuple(names[: names.index(first)]), tuple(others))


def _text(value: Any) -> str:
    if isinstance(value, list | Differing):
        return " ".join(map(_text, value))
    return value if isinstance(value, str) else ""


def _words(text: str) -> int:
    return len(text.split()) + len(_UNSPACED.findall(text))
