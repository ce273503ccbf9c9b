"""Predictions from elsewhere, such as a prompted LLM's, scored on a run's test documents."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from finetune.data.catalog import short_name
from finetune.evaluation.command import score_rows
from finetune.evaluation.rows import spellings
from finetune.evaluation.scoring import ScoringRules
from gapsum.io import storage
from gapsum.records import find_files, id_of, listed_columns, place, read_records
from gapsum.runtime.errors import GapsumError

OUTSIDE_HELP = "another system's `prediction` for each test `document` or `id`, as a row of a sweep; may be repeated"


class OutsideSystem:
    def __init__(self, given: str) -> None:
        """`given` is NAME=FILE, or a file."""
        name, equals, path = given.partition("=")
        is_named = equals and not storage.is_remote(name) and (storage.is_remote(path) or not storage.exists(given))
        self.name, self.path = (name, path) if is_named else (short_name(given), given)
        self._by_document: dict[str, Any] = {}
        self._by_id: dict[str, Any] = {}
        for file in find_files([self.path]):
            for record in read_records(file.path, (*spellings("prediction"), "document", "id")):
                self._add(record.fields, place(record.file, record.line))

    def _add(self, fields: Mapping[str, Any], where: str) -> None:
        column = next((name for name in spellings("prediction") if name in fields), None)
        document, id = _spaceless(fields.get("document") or ""), id_of(fields, ("id",))
        if column is None or not (document or id):
            raise GapsumError(f"{where} needs `prediction`, and `document` or `id` (found: {listed_columns(fields)}).")
        # An id may only be a row's number in some file, so a row that has its document goes by that.
        if document:
            self._by_document.setdefault(document, fields[column])
        elif self._by_id.setdefault(str(id), fields[column]) != fields[column]:
            raise GapsumError(f"{where}: an earlier row has the id '{id}' too, and another prediction.")

    def lacking(self, tests: Sequence[Mapping[str, Any]]) -> list[str]:
        """The ids of the test rows for which it has no prediction."""
        return [
            it["id"]
            for it in tests
            if _spaceless(it["document"]) not in self._by_document and it["id"] not in self._by_id
        ]

    def scores(self, tests: Sequence[Mapping[str, Any]], rules: ScoringRules) -> dict[str, Any]:
        rows = (
            {**it, "prediction": self._by_document.get(_spaceless(it["document"]), self._by_id.get(it["id"]))}
            for it in tests
        )
        return score_rows(rows, **dataclasses.asdict(rules))


def _spaceless(text: object) -> str:
    return "".join(str(text).split())
