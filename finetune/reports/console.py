"""The gist of a report, for the terminal: some test documents with their summaries, and the scores."""

import textwrap
from collections.abc import Iterator, Mapping

from finetune.display.tables import Table, printable
from finetune.evaluation.score_table import with_interval
from finetune.reports.run import MAIN_SCORES, SCORES, Run
from finetune.reports.sections import samples
from gapsum.runtime.batching import grouped

_WIDTH, _DOCUMENT_CHARACTERS = 100, 500


def gist(runs: Mapping[str, Run], documents: int) -> Iterator[str]:
    """Paragraphs, for each test set on which any of the runs was scored."""
    scored = grouped((name for name, run in runs.items() if run.scores), lambda name: runs[name].test_identity)
    for names in scored.values():
        alike = {name: runs[name] for name in names}
        for ((title, document),), *summaries in samples(alike, documents):
            texts = [(title, textwrap.shorten(document, _DOCUMENT_CHARACTERS)), *(it for c in summaries for it in c)]
            margin = max(len(title) for title, _ in texts) + 2
            yield "".join(_titled(title, text, margin) for title, text in texts)
        first = alike[names[0]]
        systems = {run.marked(name): run.scores for name, run in alike.items()} | first.baselines
        rows = [[name, *(with_interval(scores, score) for score in MAIN_SCORES)] for name, scores in systems.items()]
        yield Table(
            [f"On {first.scores['count']:,} test documents", *(SCORES[it] for it in MAIN_SCORES)], rows, range(1, 4)
        ).as_text()


def _titled(title: str, text: str, margin: int) -> str:
    lines = textwrap.wrap(printable(text), max(_WIDTH - margin, 40))
    return printable(title).ljust(margin) + f"\n{' ' * margin}".join(lines) + "\n"
