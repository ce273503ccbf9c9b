import numpy as np
import pytest
from scipy import stats
from scored_sweeps import add_curve, add_scored_cell, results_of

from finetune.evaluation.statistics import margin_over_seeds_and_documents
from finetune.reports.sweeps.comparison import comparison_bars
from finetune.reports.sweeps.differences import System, compare
from finetune.reports.sweeps.verdict.findings import Contest, sweep_findings
from gapsum.cli import main


def draw(rng, seeds, documents, seed_noise, document_noise):
    """Scores [seeds, documents] whose true mean is 0."""
    crossed = rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, document_noise, documents)
    return crossed + rng.normal(0, 10, (seeds, documents))


def system(scores, seeds=None):
    return System("", scores.mean(), scores, tuple(range(len(scores))) if seeds is None else seeds)


def test_the_margin_is_that_of_an_analysis_of_variance_by_least_squares():
    scores = draw(np.random.default_rng(0), 3, 30, 3, 10)
    seed, document = np.eye(3).repeat(30, axis=0), np.tile(np.eye(30), (3, 1))

    def unexplained(design):
        return np.sum((scores.ravel() - design @ np.linalg.lstsq(design, scores.ravel())[0]) ** 2)

    residual = unexplained(np.hstack([seed, document]))
    of_seeds = (unexplained(document) - residual) / 2 / 90
    of_documents = ((unexplained(seed) - residual) / 29 - residual / 58) / 90
    weighted = stats.t.ppf(0.975, 2) * of_seeds + stats.t.ppf(0.975, 29) * of_documents
    assert margin_over_seeds_and_documents([scores]) == pytest.approx(weighted / (of_seeds + of_documents) ** 0.5)


def test_with_one_source_of_noise_the_interval_is_that_of_scipys_paired_t_test():
    first, second = np.random.default_rng(0).normal(20, 5, (2, 1, 4))
    expected = pytest.approx(tuple(stats.ttest_rel(first[0], second[0]).confidence_interval()))
    assert compare(system(first), system(second)).interval == expected
    assert compare(system(first.T.repeat(9, axis=1)), system(second.T.repeat(9, axis=1))).interval == expected


def test_other_seeds_are_not_paired_and_an_untrained_model_has_none():
    first = np.array([[10.0], [20], [30]]).repeat(5, axis=1)
    assert compare(system(first + 1), system(first)).interval == pytest.approx((1, 1))
    unpaired = compare(system(first + 1), system(first, seeds=(3, 4, 5)))
    assert unpaired.margin == pytest.approx(stats.t.ppf(0.975, 2) * (2 * 100 / 3) ** 0.5)
    assert not compare(system(first), system(first[:1], seeds=())).lacks_seeds
    assert compare(system(first), system(first[:1])).lacks_seeds


@pytest.mark.parametrize(("seed_noise", "document_noise"), [(0, 10), (2, 5), (4, 10), (20, 0)])
def test_three_seeds_of_equal_models_differ_in_at_most_5_percent_of_sweeps(seed_noise, document_noise):
    rng = np.random.default_rng(0)
    sweeps = [draw(rng, 3, 50, seed_noise, document_noise) for _ in range(3000)]
    rate = np.mean([abs(scores.mean()) > margin_over_seeds_and_documents([scores]) for scores in sweeps])
    assert 0.015 < rate < 0.06  # The simulation's own standard error is 0.004.


def test_the_best_of_five_equal_models_wins_in_at_most_5_percent_of_sweeps():
    rng = np.random.default_rng(0)
    wins = []
    for _ in range(600):
        models = [system(draw(rng, 3, 50, seed_noise, 5)) for seed_noise in (0, 0, 1, 3, 9)]
        leader, *others = sorted(models, key=lambda model: -model.score)
        wins.append(Contest(None, dict(enumerate(compare(leader, other) for other in others)), {}).is_won)
    assert np.mean(wins) < 0.05


def test_the_interval_against_lead_widens_with_the_models_that_could_have_led(tmp_path):
    add_curve(tmp_path, "best", {0: [60]})
    for model in "abcd":
        add_curve(tmp_path, model, {0: [1]})
    scores = np.load(tmp_path / "mail/best/examples-0/eval/test/rouge.npy")[:, 0]
    difference = sweep_findings(results_of(tmp_path))[0].contests[0].over_baselines["LEAD-1"]
    assert difference.interval == pytest.approx(tuple(stats.ttest_1samp(scores - 50, 0).confidence_interval(0.98)))


def test_the_bars_of_all_sizes_are_shares_of_the_best_score(tmp_path):
    add_curve(tmp_path, "mute", {0: [0.01], 100: [40]})
    add_curve(tmp_path, "toy", {0: [4], 100: [10]})
    bars = comparison_bars([results_of(tmp_path)])
    heights = {(bar.size, bar.model): bar.height for bar in bars}
    assert heights == pytest.approx(
        {
            ("0 labels", "mute"): 0.00025,
            ("0 labels", "toy"): 0.1,
            ("100 labels", "mute"): 1,
            ("100 labels", "toy"): 0.25,
        }
    )
    toy, best = (
        np.load(tmp_path / f"mail/{it}/examples-100_seed-0/eval/test/rouge.npy")[:, 0] for it in ("toy", "mute")
    )
    assert bars[-1].interval == pytest.approx(1 + np.array(stats.ttest_rel(toy, best).confidence_interval()) / 40)


def test_a_report_on_several_sweeps_has_the_chart_below_their_verdicts(tmp_path):
    for sweep, model, score in (("a", "first", 10), ("a", "second", 20), ("b", "third", 5)):
        add_scored_cell(tmp_path / sweep, score, model=model)
    assert main(["report", str(tmp_path), f"--out={tmp_path}/r.html"]) == 0
    page = (tmp_path / "r.html").read_text()
    assert page.index("second wins") < page.index("<table") < page.index("Normalised ROUGE")
    assert ">0.500<" in page and ">0.250<" in page
