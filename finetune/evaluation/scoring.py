"""Score one system's predictions row by row, summarize the scores, and compare two systems."""

import array
import copy
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from finetune.evaluation.analyses import Analyses
from finetune.evaluation.rows import PredictionRow
from finetune.evaluation.statistics import PERMUTATIONS, RESAMPLES, FloatArray, bootstrap_intervals, paired_p_values
from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge import ROUGE_TYPES, replace_sentence_marks, rouge, split_summary
from gapsum.text.rouge_words import reads_as_english

# Raise this whenever the same rows and settings would get different scores.
_SIGNATURE_VERSION = 3
_NEEDS_SAME_EXAMPLES = "A paired test needs both systems on the same examples."


@dataclass(frozen=True)
class ScoringRules:
    """Holds the settings that decide the scores. A result's `signature` records them."""

    language: str = "en"
    split_sentences: bool = True
    limited_recall: bool = False
    seed: int = 0

    @classmethod
    def from_signature(cls, text: str) -> Self:
        """Read the language and the kind of score from a signature in `text`. All other rules get their defaults."""
        match = re.search(r"\|language:([a-z]+)\|", text)
        language = match[1] if match else cls.language
        return cls(language, limited_recall="|score:limited-recall|" in text)


class _RougeArrays(NamedTuple):
    """Holds ROUGE from 0 to 100. Each array has the shape [rows, kinds of ROUGE]."""

    precision: FloatArray
    recall: FloatArray
    # This is F1, or the recall if the rules ask for limited recall.
    reported: FloatArray


class Scores:
    """Holds one system's scores. It keeps a few numbers for each row, and none of the text.

    With `analysed`, it also measures length, repetition and copying.
    """

    def __init__(self, rows: Iterable[PredictionRow], rules: ScoringRules, *, analysed: bool = True) -> None:
        self.rules = rules
        # These count rows: those that do not read as English, with an empty prediction, without a reference, and
        # those that the checker could not read.
        self.not_english = 0
        self.empty = 0
        self.unlabelled = 0
        self.unchecked = 0
        self._analyses = Analyses(rules.language) if analysed else None
        self._supports = array.array("d")
        self._reference_counts: set[int] = set()
        # The rest have an entry for each row with a reference. `_rouge` is flat: [rows, kinds, (P, R, F1)].
        self._rouge = array.array("d")
        self._ids: list[str | None] = []
        self._locations: list[str] = []
        self._reference_hashes: list[bytes] = []
        for row in rows:
            self._add(row)

    def __len__(self) -> int:
        """Return the number of rows that have a reference."""
        return len(self._ids)

    def require_rows(self, source: str) -> None:
        """Raise if there were no rows at all, with or without a reference."""
        if len(self) + self.unlabelled == 0:
            raise GapsumError(f"There are no rows to score in {source}.")

    def _add(self, row: PredictionRow) -> None:
        """Add a row's support and analyses, and its ROUGE if it has a reference."""
        prediction = replace_sentence_marks(row.prediction)
        references = [replace_sentence_marks(reference) for reference in row.references]
        prediction_sentences = split_summary(prediction, self.rules.language)
        reference_sentences = [split_summary(reference, self.rules.language) for reference in references]

        support = None
        if row.checked:
            support = row.checked["support"]
            if support is None:
                self.unchecked += 1
            else:
                self._supports.append(support)
        if self._analyses is not None:
            first_reference = reference_sentences[0] if references else None
            self._analyses.add(prediction_sentences, first_reference, row.document, support)
        if not references:
            self.unlabelled += 1
            return

        if self.rules.split_sentences:
            self._add_rouge(prediction_sentences, reference_sentences)
        else:
            self._add_rouge(prediction.split("\n"), [reference.split("\n") for reference in references])
        if not prediction_sentences:
            self.empty += 1
        if self.rules.language == "en" and not reads_as_english(" ".join([prediction, *references])):
            self.not_english += 1
        self._reference_counts.add(len(references))
        self._ids.append(row.id)
        self._locations.append(row.where)
        self._reference_hashes.append(_hash_references(references))

    def _add_rouge(self, prediction: list[str], references: list[list[str]]) -> None:
        for score in rouge(prediction, references, self.rules.language, limited=self.rules.limited_recall):
            self._rouge.extend(score)

    def _rouge_arrays(self) -> _RougeArrays:
        percentages = 100 * np.frombuffer(self._rouge).reshape(-1, len(ROUGE_TYPES), 3)
        precision, recall, f1 = percentages.transpose(2, 0, 1)
        reported = recall if self.rules.limited_recall else f1
        return _RougeArrays(precision, recall, np.ascontiguousarray(reported))

    def by_row(self) -> FloatArray:
        """Return each row's reported ROUGE from 0 to 100, with the shape [rows, kinds of ROUGE]."""
        return self._rouge_arrays().reported

    @staticmethod
    def mean_of(systems: Sequence["Scores"]) -> "Scores":
        """Average each row's ROUGE over systems that scored the same rows. Analyses and support come from the first."""
        mean_rouge = np.mean([system._rouge for system in systems], axis=0)
        mean = copy.copy(systems[0])
        mean._rouge = array.array("d", mean_rouge.tobytes())
        return mean

    def summary(self) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints. It has no ROUGE if no row has a reference."""
        result: dict[str, Any] = {"count": self.unlabelled, "intervals": {}}
        if len(self) > 0:
            result = self._rouge_summary()
        if self._supports:
            supports = np.frombuffer(self._supports)
            (interval,) = bootstrap_intervals(supports[:, None], self.rules.seed)
            result["support"] = supports.mean().item()
            result["intervals"]["support"] = interval.tolist()
        if self.unchecked:
            result["unchecked"] = self.unchecked
        if self.unlabelled:
            result["unlabelled"] = self.unlabelled
        result["analyses"] = {} if self._analyses is None else self._analyses.result()
        return result

    def _rouge_summary(self) -> dict[str, Any]:
        precision, recall, reported = self._rouge_arrays()
        return {
            "count": len(self),
            **_by_kind(reported.mean(axis=0)),
            "intervals": _by_kind(bootstrap_intervals(reported, self.rules.seed)),
            "precision": _by_kind(precision.mean(axis=0)),
            "recall": _by_kind(recall.mean(axis=0)),
            "empty_predictions": self.empty,
            "signature": self._signature(),
        }

    def _signature(self) -> str:
        """Return one line that names every setting that the scores depend on."""
        rules = self.rules
        if rules.language != "en":
            words = "whole"
        elif self.not_english:
            words = "rouge-score+whole"
        else:
            words = "rouge-score"
        min_references, max_references = min(self._reference_counts), max(self._reference_counts)
        parts = {
            "gapsum-rouge": _SIGNATURE_VERSION,
            "score": "limited-recall" if rules.limited_recall else "f1",
            "language": rules.language,
            "words": words,
            "stem": "porter" if rules.language == "en" else "no",
            "sentences": "split" if rules.split_sentences else "lines",
            "references": min_references if min_references == max_references else f"{min_references}-{max_references}",
            "bootstrap": RESAMPLES,
            "seed": rules.seed,
        }
        return "|".join(f"{name}:{value}" for name, value in parts.items())

    def compare_with(self, other: "Scores") -> dict[str, Any]:
        """Return the other system's scores and a paired test. A difference is this system's score minus the other's."""
        matched_by, other_rows = self.match_rows(other)
        other_scores = other.by_row()[other_rows]
        differences = self.by_row() - other_scores
        return {
            "matched_by": matched_by,
            **_by_kind(other_scores.mean(axis=0)),
            "differences": _by_kind(differences.mean(axis=0)),
            "intervals": _by_kind(bootstrap_intervals(differences, self.rules.seed)),
            "p_values": _by_kind(paired_p_values(differences, self.rules.seed)),
            "permutations": min(PERMUTATIONS, 1 << len(self)),
        }

    def match_rows(self, other: "Scores") -> tuple[str, list[int]]:
        """Match each row with a row of `other`, and raise if the two systems were scored on different examples.

        Return how the rows were matched ("id" or "order"), and for each row here the index of its row in `other`.
        """
        share_an_id = not set(self._ids).isdisjoint(other._ids)
        if share_an_id and self._has_unique_ids() and other._has_unique_ids():
            matched_by, other_rows = "id", self._match_by_id(other)
        else:
            matched_by, other_rows = "order", self._match_by_order(other)
        for row, other_row in enumerate(other_rows):
            if self._reference_hashes[row] != other._reference_hashes[other_row]:
                raise GapsumError(
                    f"The references differ between {self._locations[row]} and {other._locations[other_row]} "
                    f"(rows are matched by {matched_by}). {_NEEDS_SAME_EXAMPLES}"
                )
        return matched_by, other_rows

    def _has_unique_ids(self) -> bool:
        distinct_ids = set(self._ids)
        return None not in distinct_ids and len(distinct_ids) == len(self._ids)

    def _match_by_id(self, other: "Scores") -> list[int]:
        self._require_ids_in(other)
        other._require_ids_in(self)
        index_in_other = {row_id: index for index, row_id in enumerate(other._ids)}
        return [index_in_other[row_id] for row_id in self._ids]

    def _require_ids_in(self, other: "Scores") -> None:
        other_ids = set(other._ids)
        for row_id, location in zip(self._ids, self._locations, strict=True):
            if row_id not in other_ids:
                raise GapsumError(
                    f"{location}: the other system has no row with the id '{row_id}'. {_NEEDS_SAME_EXAMPLES}"
                )

    def _match_by_order(self, other: "Scores") -> list[int]:
        if len(self) != len(other):
            raise GapsumError(
                f"One system has {len(self):,} rows and that of --against has {len(other):,}. {_NEEDS_SAME_EXAMPLES}"
            )
        return list(range(len(self)))


def _hash_references(references: Sequence[str]) -> bytes:
    """Return a short hash of a row's references that ignores their order and the space around them."""
    joined = "\0".join(sorted(reference.strip() for reference in references))
    return hashlib.blake2b(joined.encode(), digest_size=8).digest()


def _by_kind(values: FloatArray) -> dict[str, Any]:
    """Label the entries of an array with "rouge1", "rouge2" and so on."""
    return dict(zip(ROUGE_TYPES, values.tolist(), strict=True))
