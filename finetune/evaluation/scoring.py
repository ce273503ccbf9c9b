"""One system's scores, row by row, and what is reported of them."""

import array
import copy
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from finetune.evaluation.analyses import Analyses
from finetune.evaluation.rows import PredictionRow
from finetune.evaluation.statistics import PERMUTATIONS, RESAMPLES, Floats, bootstrap_intervals, paired_p_values
from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge import KINDS, rouge, sentences_of, with_line_breaks
from gapsum.text.rouge_words import reads_as_english

# Raised whenever the same rows and settings would get other scores.
_RULES_VERSION = 2


@dataclass(frozen=True)
class ScoringRules:
    language: str = "en"
    split_sentences: bool = True
    limited_recall: bool = False
    seed: int = 0

    @classmethod
    def of_signature(cls, text: str) -> Self:
        """The language and the kind of score that a signature in `text` names."""
        language = re.search(r"\|language:([a-z]+)\|", text)
        return cls(language[1] if language else cls.language, limited_recall="|score:limited-recall|" in text)


class Scores:
    """Keeps a few numbers for each row, and none of its text."""

    def __init__(self, rows: Iterable[PredictionRow], rules: ScoringRules, *, analysed: bool = True) -> None:
        self.rules = rules
        self.not_english = self.empty = self.unlabelled = self.unchecked = 0
        self._analyses = Analyses() if analysed else None
        self._values, self._supports = array.array("d"), array.array("d")
        self._reference_counts: set[int] = set()
        self._ids: list[str | None] = []
        self._places: list[str] = []
        self._digests: list[bytes] = []
        for row in rows:
            self._add(row)

    def __len__(self) -> int:
        """The rows that have a reference."""
        return len(self._ids)

    def require_rows(self, source: str) -> None:
        if not (self or self.unlabelled):
            raise GapsumError(f"There are no rows to score in {source}.")

    def _add(self, row: PredictionRow) -> None:
        rules, texts = self.rules, [with_line_breaks(text) for text in (row.prediction, *row.references)]
        sentences = [sentences_of(text, rules.language) for text in texts]
        prediction, *references = sentences if rules.split_sentences else [text.split("\n") for text in texts]
        support = row.checked["support"] if row.checked else None
        if support is not None:
            self._supports.append(support)
        elif row.checked:
            self.unchecked += 1
        if self._analyses is not None:
            self._analyses.add(sentences[0], sentences[1] if references else None, row.document, support)
        if not references:
            self.unlabelled += 1
            return
        for score in rouge(prediction, references, rules.language, limited=rules.limited_recall):
            self._values.extend(score)
        self.empty += not sentences[0]
        self.not_english += rules.language == "en" and not reads_as_english(" ".join(texts))
        self._reference_counts.add(len(references))
        self._ids.append(row.id)
        self._places.append(row.where)
        joined = "\0".join(sorted(reference.strip() for reference in texts[1:]))
        self._digests.append(hashlib.blake2b(joined.encode(), digest_size=8).digest())

    def _columns(self) -> tuple[Floats, Floats, Floats]:
        """Precision, recall and the reported score, each [rows, kinds] and from 0 to 100."""
        precision, recall, f1 = 100 * np.frombuffer(self._values).reshape(-1, len(KINDS), 3).transpose(2, 0, 1)
        return precision, recall, np.ascontiguousarray(recall if self.rules.limited_recall else f1)

    def by_row(self) -> Floats:
        return self._columns()[2]

    @staticmethod
    def mean_of(systems: Sequence["Scores"]) -> "Scores":
        """Each row's mean over several systems on the same rows. The analyses and the support are the first's."""
        mean = copy.copy(systems[0])
        mean._values = array.array("d", np.mean([system._values for system in systems], axis=0).tobytes())
        return mean

    def summary(self) -> dict[str, Any]:
        result: dict[str, Any] = self._rouge() if self else {"count": self.unlabelled, "intervals": {}}
        if self._supports:
            supports = np.frombuffer(self._supports)
            result["support"] = supports.mean().item()
            result["intervals"]["support"] = bootstrap_intervals(supports[:, None], self.rules.seed)[0].tolist()
        result |= {"unchecked": self.unchecked} if self.unchecked else {}
        result |= {"unlabelled": self.unlabelled} if self.unlabelled else {}
        return result | {"analyses": {} if self._analyses is None else self._analyses.result()}

    def _rouge(self) -> dict[str, Any]:
        precision, recall, scores = self._columns()
        return {
            "count": len(self),
            **_by_kind(scores.mean(axis=0)),
            "intervals": _by_kind(bootstrap_intervals(scores, self.rules.seed)),
            "precision": _by_kind(precision.mean(axis=0)),
            "recall": _by_kind(recall.mean(axis=0)),
            "empty_predictions": self.empty,
            "signature": self._signature(),
        }

    def _signature(self) -> str:
        rules, counts = self.rules, self._reference_counts
        words = "whole" if rules.language != "en" else "rouge-score+whole" if self.not_english else "rouge-score"
        parts = {
            "gapsum-rouge": _RULES_VERSION,
            "score": "limited-recall" if rules.limited_recall else "f1",
            "language": rules.language,
            "words": words,
            "stem": "porter" if rules.language == "en" else "no",
            "sentences": "split" if rules.split_sentences else "lines",
            "references": min(counts) if len(counts) == 1 else f"{min(counts)}-{max(counts)}",
            "bootstrap": RESAMPLES,
            "seed": rules.seed,
        }
        return "|".join(f"{name}:{value}" for name, value in parts.items())

    def compared_with(self, other: "Scores") -> dict[str, Any]:
        """The other system's scores, and the paired differences: this system's less the other's."""
        matched_by, order = self.partners_in(other)
        theirs = other.by_row()[order]
        differences = self.by_row() - theirs
        return {
            "matched_by": matched_by,
            **_by_kind(theirs.mean(axis=0)),
            "differences": _by_kind(differences.mean(axis=0)),
            "intervals": _by_kind(bootstrap_intervals(differences, self.rules.seed)),
            "p_values": _by_kind(paired_p_values(differences, self.rules.seed)),
            "permutations": min(PERMUTATIONS, 1 << len(self)),
        }

    def partners_in(self, other: "Scores") -> tuple[str, list[int]]:
        """How rows are matched, and for each row here the number of its row there. Raises if the examples differ."""
        matched_by, order = self._partners(other)
        for number, partner in enumerate(order):
            if self._digests[number] != other._digests[partner]:
                raise GapsumError(
                    f"The references differ between {self._places[number]} and {other._places[partner]} "
                    f"(rows are matched by {matched_by}). A paired test needs both systems on the same examples."
                )
        return matched_by, order

    def _partners(self, other: "Scores") -> tuple[str, list[int]]:
        mine, theirs = Counter(self._ids), Counter(other._ids)
        usable = all(None not in ids and len(ids) == ids.total() for ids in (mine, theirs))
        if not usable or mine.keys().isdisjoint(theirs):
            if len(self) != len(other):
                raise GapsumError(
                    f"One system has {len(self):,} rows and that of --against has {len(other):,}. "
                    "A paired test needs both systems on the same examples."
                )
            return "order", list(range(len(self)))
        for scores, partners in ((self, theirs), (other, mine)):
            for identifier, where in zip(scores._ids, scores._places, strict=True):
                if identifier not in partners:
                    raise GapsumError(
                        f"{where}: the other system has no row with the id '{identifier}'. "
                        "A paired test needs both systems on the same examples."
                    )
        numbers = {identifier: number for number, identifier in enumerate(other._ids)}
        return "id", [numbers[identifier] for identifier in self._ids]


def _by_kind(values: Floats) -> dict[str, Any]:
    return dict(zip(KINDS, values.tolist(), strict=True))
