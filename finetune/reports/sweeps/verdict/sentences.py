"""Words a sweep's findings as the few plain sentences that open its table and its report."""

import collections
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finetune.display.score_table import METRIC_TITLES
from finetune.display.tables import Table, escape_markdown, without_control_characters
from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.sweep_folder import grid_text, safe_file_name
from finetune.reports.sweeps.verdict.findings import METRIC, Contest, Findings, Gain, sweep_findings
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact

# With more data sets than this, the sentences leave out what the page's table of tests has.
_MAX_DETAILED_DATASETS = 3


class Paragraph(NamedTuple):
    """The sentences about one data set, or without a title those about the whole sweep."""

    title: str
    sentences: list[str]


@dataclass(frozen=True)
class Verdict:
    """What a sweep has shown, in words, and the tests behind them."""

    paragraphs: list[Paragraph]
    tests: Table | None

    def as_text(self) -> str:
        """Return the sentences for the terminal, one on each line, and indented under their data set."""
        blocks = []
        for title, sentences in self.paragraphs:
            lines = [f"{title}:", *(f"  {sentence}" for sentence in sentences)] if title else sentences
            blocks.append("".join(f"{without_control_characters(line)}\n" for line in lines))
        return "\n".join(blocks)

    def as_markdown(self) -> str:
        """Return the sentences as paragraphs of Markdown."""
        blocks = []
        for title, sentences in self.paragraphs:
            heading = f"**{escape_markdown(title)}.** " if title else ""
            blocks.append(f"{heading}{escape_markdown(' '.join(sentences))}\n")
        return "\n".join(blocks)


def sweep_verdict(results: SweepScores) -> Verdict:
    """Return the verdict on a sweep as it stands."""
    findings = sweep_findings(results)
    is_brief = len(findings) > _MAX_DETAILED_DATASETS
    paragraphs = [
        Paragraph("", [*_unfinished_cells(results), *_overall_leader(findings)]),
        *(Paragraph(_title(found), list(_dataset_sentences(found, is_brief))) for found in findings),
        Paragraph("", list(_caveats(findings))),
    ]
    paragraphs = [Paragraph(redact(title), list(map(redact, texts))) for title, texts in paragraphs if texts]
    return Verdict(paragraphs, _tests_table(findings))


# The whole sweep


def _unfinished_cells(results: SweepScores) -> Iterator[str]:
    counts = collections.Counter(result.status for result in results.cells)
    parts = [f"{counts['failed']:,} failed"] if counts["failed"] else []
    if unfinished := counts["unfinished"]:
        parts.append(f"{unfinished:,} {'is' if unfinished == 1 else 'are'} unfinished")
    if parts:
        yield f"This verdict may change: of {_count(len(results.cells), 'cell')}, {_join(parts)}."


def _overall_leader(findings: Sequence[Findings]) -> Iterator[str]:
    """Yield a sentence on who leads most data sets, if several had a contest of models at their largest size."""
    finals = [found.contests[-1] for found in findings if found.contests and found.contests[-1].leads]
    if len(finals) < 2:
        return
    led = group_by((final for final in finals if not _tied_models(final)), lambda final: final.leader.cell.model)
    counts = []
    for model, contests in sorted(led.items(), key=lambda item: -len(item[1])):
        wins = sum(contest.is_won for contest in contests)
        counts.append(f"{model} on {len(contests)} ({wins} shown to be real)")
    if counts:
        yield f"Of {len(finals)} data sets, each at its largest size, the lead is with {_join(counts)}."


def _caveats(findings: Sequence[Findings]) -> Iterator[str]:
    """Yield what the reader must know about the tests."""
    differences = [difference for found in findings for _, _, difference in found.differences()]
    tested = [difference for difference in differences if difference.margin is not None]
    if any(difference.lacks_seeds for difference in tested):
        yield "Where a model has only one seed, the test cannot count seeds, and another seed may give another result."
    if len(tested) < len(differences):
        yield "Some differences could not be tested, which takes the scores by document of at least two documents."
    if any(not difference.is_real for difference in tested):
        yield "A difference that is not shown may still exist: more seeds or test documents could show it."


# One data set


def _title(found: Findings) -> str:
    """Return the data set's name with what its scores are, as in "xsum, ROUGE-1 on 400 test documents"."""
    if not found.contests:
        return found.dataset
    run = found.contests[0].leader.runs[0]
    score = METRIC_TITLES[METRIC] + (" limited recall" if run.settings.get("limited_recall") else "")
    if folds := run.settings.get("folds"):
        return f"{found.dataset}, {score} on {_count(run.test_scores['count'], 'document')} in {folds} folds"
    return f"{found.dataset}, {score} on {_count(run.test_scores['count'], 'test document')}"


def _dataset_sentences(found: Findings, is_brief: bool) -> Iterator[str]:
    if not found.contests:
        yield "No cell has finished."
        return
    stretches = [list(stretch) for _, stretch in itertools.groupby(found.contests, _outcome)]
    has_rivals = any(contest.leads for contest in found.contests)
    if is_brief and has_rivals:
        yield "; ".join(map(_brief_leader_clause, stretches)) + "."
    else:
        yield from (_leader_sentence(stretch, has_rivals) for stretch in stretches)
    for baseline in found.contests[0].over_baselines:
        yield _baseline_sentence(found.contests, baseline)
    if found.gains:
        yield _gains_sentence(found.gains[-1:] if is_brief else found.gains)
    yield from _kept_sentences(found, is_brief)
    if found.incomparable:
        yield f"This leaves out cells of {_join(found.incomparable)}, whose test documents or scoring differ."


# Who wins


def _tied_models(contest: Contest) -> list[str]:
    """Return the models that share the highest score, if several do."""
    tied = [name for name, lead in contest.leads.items() if lead.is_tie]
    return [contest.leader.cell.model, *tied] if tied else []


def _outcome(contest: Contest) -> tuple[object, ...]:
    """Return a key that is equal for sizes that one sentence can cover."""
    return contest.leader.cell.model, bool(contest.leads), contest.is_won, _tied_models(contest)


def _leader_sentence(contests: Sequence[Contest], has_rivals: bool) -> str:
    """Return the sentence on neighbouring sizes that have the same outcome."""
    first = contests[0]
    model, sizes = first.leader.cell.model, _sizes(contests)
    scores = _join(_points(contest.leader.mean(METRIC)) for contest in contests)
    if tied := _tied_models(first):
        return f"At {sizes}, {_join(tied)} tie with {scores}."
    if not first.leads:
        alone = ", and no other model has a score" if has_rivals else ""
        return f"At {sizes}, {model} scores {scores}{alone}."

    leads = [(contest.rival, contest.leads[contest.rival]) for contest in contests if contest.rival]
    gaps = _join(
        f"{_join(_points(lead.points) for _, lead in same_rival)} over {rival}"
        for rival, same_rival in itertools.groupby(leads, lambda pair: pair[0])
    )
    subject = f"lead of {gaps} is" if len(leads) == 1 else f"leads of {gaps} are"
    interval = leads[0][1].interval if len(leads) == 1 else None
    evidence = f" (95% interval {_points(interval[0])} to {_points(interval[1])})" if interval else ""
    if first.is_won:
        seeds = ", as far as one seed can tell" if any(lead.lacks_seeds for _, lead in leads) else ""
        return f"At {sizes}, {model} wins with {scores}, and its {subject} real{seeds}{evidence}."
    return f"At {sizes}, {model} is ahead with {scores}, but its {subject} not shown to be real{evidence}."


def _brief_leader_clause(contests: Sequence[Contest]) -> str:
    first = contests[0]
    model, sizes = first.leader.cell.model, _sizes(contests)
    if tied := _tied_models(first):
        return f"{_join(tied)} tie at {sizes}"
    if not first.leads:
        return f"{model} alone has a score at {sizes}"
    return f"{model} wins at {sizes}" if first.is_won else f"{model} is ahead at {sizes} (not shown to be real)"


# Baselines, gains and the kept model


def _baseline_sentence(contests: Sequence[Contest], baseline: str) -> str:
    """Return how each size's leader compares with LEAD or an outside system."""

    def relation(contest: Contest) -> tuple[str, str]:
        """Return the verb, and what qualifies it."""
        difference = contest.over_baselines[baseline]
        if difference.is_tie:
            return "ties with", ""
        if difference.is_real:
            return "beats" if difference.points > 0 else "loses to", ""
        return "is ahead of" if difference.points > 0 else "is behind", " (not shown to be real)"

    leaders = {contest.leader.cell.model for contest in contests}
    subject = leaders.pop() if len(leaders) == 1 else "The best model"
    score = contests[0].leader.mean(METRIC) - contests[0].over_baselines[baseline].points
    by_relation = group_by(contests, relation)
    clauses = []
    for number, ((verb, doubt), group) in enumerate(by_relation.items()):
        target = "it" if number else f"{baseline} ({_points(score)})"
        where = "at every size" if len(group) == len(contests) > 1 else f"at {_sizes(group)}"
        clauses.append(f"{verb} {target} {where}{doubt}")
    return f"{subject} {_join(clauses, ', and ')}."


def _gains_sentence(gains: Sequence[Gain]) -> str:
    """Return what more examples did for one model. A change is real unless the sentence says otherwise."""
    clauses = [
        f"{cause} {_join(map(_change, same_cause))}" for cause, same_cause in itertools.groupby(gains, _added_labels)
    ]
    return f"For {gains[0].more.cell.model}, {'; '.join(clauses)}."


def _added_labels(gain: Gain) -> str:
    if not gain.fewer.examples:
        return f"the first {gain.more.labels_text}" if gain.more.cell.examples else f"using {gain.more.labels_text}"
    factor = (gain.more.examples or 0) / gain.fewer.examples
    if factor == 10:
        return "ten times the labels"
    return f"{factor:,.0f} times the labels" if factor >= 100 else f"{factor:.3g} times the labels"


def _change(gain: Gain) -> str:
    difference = gain.difference
    step = f" from {gain.fewer.size_label} to {gain.more.size_label}" if gain.fewer.examples else ""
    if difference.is_tie:
        return f"left the score as it was{step}"
    change = f"{'gained' if difference.points > 0 else 'cost'} {_points(abs(difference.points))} points{step}"
    return change if difference.is_real else f"{change} (not shown to be real)"


def _kept_sentences(found: Findings, is_brief: bool) -> Iterator[str]:
    if found.kept is None:
        return
    (path, cell), best = found.kept, found.best_row
    if cell.examples == 0:
        training = "without fine-tuning"
    else:
        training = f"trained on {'all labels' if cell.examples is None else _count(cell.examples, 'label')}"
    details = [] if is_brief else [grid_text(cell.grid), "" if cell.seed is None else f"seed {cell.seed}"]
    if any(details):
        training += f" ({', '.join(filter(None, details))})"
    sentence = f"{safe_file_name(found.dataset)}/{posixpath.basename(path)} holds {cell.model}, {training}."
    if best.runs[0].settings.get("folds"):
        sentence += " It was chosen by these cross-validated scores, so its own are slightly optimistic."
    elif not found.has_highest_score(cell):
        sentence += (
            f" Validation chose it, although {best.cell.model} at {best.labels_text} has the highest test score."
        )
    yield sentence


def _tests_table(findings: Sequence[Findings]) -> Table | None:
    rows = []
    for found in findings:
        for first, second, difference in found.differences():
            interval = "{:.2f} to {:.2f}".format(*difference.interval) if difference.interval else "-"
            outcome = "real" if difference.is_real else "not shown"
            seeds = ", with one seed" if difference.lacks_seeds else ""
            rows.append([found.dataset, first, second, f"{difference.points:+.2f}", interval, outcome + seeds])
    header = ["Data set", "Model", "Against", METRIC_TITLES[METRIC], "Interval", "Difference"]
    return Table(header, [list(map(redact, row)) for row in rows], range(3, 5)) if rows else None


# Words


def _join(items: Iterable[str], last_separator: str = " and ") -> str:
    """Return the items as a list in prose, such as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)}{last_separator}{last}" if others else last


def _sizes(contests: Sequence[Contest]) -> str:
    """Return the contests' sizes, as in "0, 10 and 100 labels"."""
    *others, last = (contest.leader for contest in contests)
    return _join([*(row.size_label for row in others), last.labels_text])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _points(points: float) -> str:
    """Return a score or a difference with one decimal, or with two if one would hide it."""
    return f"{points:.2f}" if 0 < abs(points) < 0.05 else f"{points:.1f}"
