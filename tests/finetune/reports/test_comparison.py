import numpy as np
import pytest
from scipy import stats
from sweeps import add_cell

from finetune.reports.comparison import relative_scores
from gapsum.cli import main


def test_bars_and_intervals_agree_with_scipy():
    rng = np.random.default_rng(0)
    first = rng.uniform(0, 60, (300, 3))
    second = first * [1.1, 1.5, 1] + rng.normal(0, 8, (300, 3))

    def height(rows):
        return (second[rows].mean(0) / first[rows].mean(0)).mean()

    theirs = stats.bootstrap([np.arange(300)], height, method="percentile", vectorized=False, n_resamples=2000, rng=0)
    ours = relative_scores([first[None], second[None]])
    assert ours[0].tolist() == [1, 1, 1]
    assert ours[1] == pytest.approx([height(np.arange(300)), *theirs.confidence_interval], abs=0.004)


def test_seeds_that_differ_widen_the_interval():
    first = np.full((1, 50, 3), 10.0)
    assert relative_scores([first, np.concatenate([first, 2 * first])])[1].tolist() == pytest.approx([1.5, 1, 2])


def test_a_report_on_several_models_has_the_chart(tmp_path):
    for sweep, model, score in (("a", "first", 10), ("a", "second", 15), ("b", "third", 5)):
        run = add_cell(tmp_path / sweep, score, model=model)
        np.save(run / "eval/test/rouge.npy", np.full((1, 4), score))
    assert main(["report", str(tmp_path), f"--out={tmp_path}/r.html"]) == 0
    page = (tmp_path / "r.html").read_text()
    assert "Normalised ROUGE" in page and "1.500 to 1.500" in page and "0.500 to 0.500" in page
