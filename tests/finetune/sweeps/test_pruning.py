import json

import numpy as np
import pytest
from scipy import stats
from sweeps import add_cell, add_validation

from finetune.reports.sweeps.sweep_folder import Cell
from finetune.sweeps.cells import PlannedCell
from finetune.sweeps.pruning import decide_pruning, ruled_out
from finetune.sweeps.settings import SweepSettings


def test_a_point_is_ruled_out_by_one_standard_error_over_documents_and_seeds():
    noise = np.random.default_rng(0).normal(0, 10, 200)
    noise -= noise.mean()
    leader = np.full((1, 200), 20.0)
    error = np.hypot(stats.sem(noise), np.sqrt(2) * 0.6)
    scores = {"leader": leader, "near": leader + noise - 0.99 * error, "far": leader + noise - 1.01 * error}
    assert ruled_out(scores).keys() == {"far"}

    # Both trail by 2 over two seeds, and only one does so with each.
    leader = np.full((2, 200), 20.0)
    scores = {"leader": leader, "steady": leader - 2, "erratic": leader - [[8], [-4]]}
    assert ruled_out(scores).keys() == {"steady"}
    assert ruled_out({"a": np.zeros((1, 9)), "b": np.zeros((1, 9))}) == {}


@pytest.fixture
def grid(tmp_path):
    class Grid:
        cells = tuple(
            PlannedCell(cell, {"out": str(tmp_path / cell.name)})
            for cell in (Cell("mail", "m", 10, seed, {"beams": beams}, {}) for seed in range(3) for beams in (1, 2, 3))
        )

        def end(self, beams, seed, score, documents=4, **config):
            run = add_validation(add_cell(tmp_path, score, seed=seed, grid={"beams": beams}), [score or 0] * documents)
            stored = json.loads((run / "config.json").read_text())
            (run / "config.json").write_text(json.dumps(stored | {"starts": 1} | config))

        def decide(self, ended_seeds=0, **flags):
            """The pruned and the undecided cells, each as its beams and its seed."""
            settings = SweepSettings(datasets="mail", init="m", out="o", grid="beams=1,2,3", **flags)
            pruning = decide_pruning(self.cells, settings, ended_seeds)
            return tuple(
                " ".join(sorted(name[-8] + name[-1] for name in names)) for names in (pruning.pruned, pruning.undecided)
            )

    return Grid()


def test_each_seed_is_decided_when_the_seeds_before_it_have_ended(grid):
    everything = "11 12 21 22 31 32"
    assert grid.decide() == ("", everything)
    assert grid.decide(prune=False) == grid.decide(validation_examples=0) == ("", "")
    grid.end(1, 0, 10)
    grid.end(2, 0, 20)
    assert grid.decide() == ("", everything)
    assert grid.decide(ended_seeds=1) == ("11 12", "22 32")  # A point whose cell has failed stays in.
    grid.end(3, 0, 19.5)
    assert grid.decide() == ("11 12", "22 32")
    grid.end(2, 1, 20)
    grid.end(3, 1, 19)
    assert grid.decide() == ("11 12 32", "")


def test_divergence_rules_a_point_out_and_a_begun_cell_is_never_pruned(grid):
    grid.end(1, 0, None, diverged=True)
    grid.end(2, 0, 20)
    grid.end(3, 0, 10)
    grid.end(3, 1, None)
    assert grid.decide() == ("11 12 32", "")


def test_scores_on_other_documents_rule_nothing_out(grid):
    grid.end(1, 0, 10, documents=5)
    grid.end(2, 0, 20)
    grid.end(3, 0, 20)
    assert grid.decide() == ("", "")
