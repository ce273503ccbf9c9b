import csv
import io

import pytest
from matplotlib.figure import Figure
from scored_sweeps import add_curve, add_scored_cell, results_of
from sweeps import add_cell

from cluster.jobs.pruning import set_pruned
from finetune.reports.cost_plot import cost_plot
from finetune.reports.grid_plot import grid_plots
from finetune.reports.sweep_files import write_results
from finetune.reports.sweeps.results_table import cells_csv, sweep_table, sweep_table_numbers


def panels(plot):
    plot.draw(figure := Figure())
    return figure.axes


def points(axes, marker):
    return [tuple(point) for line in axes.lines if line.get_marker() == marker for point in line.get_xydata()]


def test_costs_are_in_the_table_the_sheet_the_numbers_and_the_plot(tmp_path):
    add_scored_cell(tmp_path, 5, examples=0, seed=None, cost=(60_506_624, 8, "H100"))
    for seed, (score, speed, seconds) in enumerate([(20, 10, 100), (30, 30, 140)]):
        add_scored_cell(tmp_path, score, seed=seed, cost=(60_506_624, speed, "H100"), seconds=seconds, validation=7)
    results = results_of(tmp_path)
    table = sweep_table(results)
    assert table.header[-3:] == ["Parameters", "Training", "Documents/s"]
    assert [row[-3:] for row in table.rows] == [["", "", ""], ["61M", "-", "8.0"], ["61M", "2 min", "20.0"]]

    header, *_, last = csv.reader(io.StringIO(cells_csv(results)))
    assert header[15:18] == ["run", "error", "parameters"]
    assert header[18:22] == ["training_seconds", "documents_per_second", "device", "validation_rouge1"]
    assert last[17:22] == ["60506624", "140.0", "30.0", "H100", "7"]

    numbers = sweep_table_numbers(results)
    assert (numbers[-1]["training_seconds"], numbers[-1]["documents_per_second"]) == (120, 20)
    for row in numbers:
        assert row["intervals"]["rouge1"] == [row["rouge1_low"], row["rouge1_high"]]
        assert all(type(end) is float for ends in row["intervals"].values() for end in ends)

    to_summarize, to_train = panels(cost_plot(results, "mail"))
    assert (points(to_summarize, "o"), points(to_summarize, "s")) == ([(8, 5)], [(20, 25)])
    assert (points(to_train, "o"), points(to_train, "s")) == ([], [(120, 25)])
    assert [line.get_ydata()[0] for line in to_train.lines if line.get_gid() == "LEAD-1"] == [50]


def test_times_of_different_devices_are_neither_averaged_nor_plotted_together(tmp_path):
    for seed, (speed, device) in enumerate([(1, "CPU"), (100, "H100"), (200, "H100")]):
        add_scored_cell(tmp_path, 20, model="a", seed=seed, cost=(1000, speed, device))
    add_scored_cell(tmp_path, 30, model="b", cost=(5000, 2, "CPU"))
    results = results_of(tmp_path)
    assert [row[-2:] for row in sweep_table(results).rows[1:]] == [["150.0", "H100"], ["2.0", "CPU"]]
    assert "different devices (CPU; H100)" in results.notes[0]
    (by_size,) = panels(cost_plot(results, "mail"))
    assert points(by_size, "o") == [(1000, 20), (5000, 30)]


def test_cells_that_recorded_no_speed_have_only_their_training_time(tmp_path):
    add_curve(tmp_path, "m", {10: [20]}, seconds=0.5)
    results = results_of(tmp_path)
    assert sweep_table(results).header[-2:] == ["95% interval of ROUGE-1", "Training"]
    assert [axes.get_title() for axes in panels(cost_plot(results, "mail"))] == ["To train: left is cheaper"]


def test_each_setting_of_a_grid_is_plotted_through_the_chosen_point(tmp_path):
    for rate, validation, scores in [(1e-3, 30, (20, 24)), (1e-4, 10, (40,)), (1e-2, 25, (10, 12))]:
        for prefix, penalty in (("a", 5), ("b", 0)):
            for seed, score in enumerate(scores):
                grid = {"learning_rate": rate, "prefix": prefix}
                add_scored_cell(tmp_path, score - penalty, seed=seed, grid=grid, validation=validation - penalty)
    pruned = add_cell(tmp_path, None, seed=1, grid={"learning_rate": 1e-4, "prefix": "b"})
    (pruned / "config.json").unlink()
    set_pruned(str(pruned), "Validation has ruled it out.")
    plots = grid_plots(results_of(tmp_path), "mail")
    assert list(plots) == ["learning-rate", "prefix"]

    (axes,) = panels(plots["learning-rate"])
    lines = {line.get_gid(): line for line in axes.lines}
    assert axes.get_xscale() == "log"
    assert list(lines["test"].get_ydata()) == pytest.approx([40, 22, 11])
    assert list(lines["validation"].get_ydata()) == pytest.approx([10, 30, 25])
    assert lines["chosen on validation"].get_xdata()[0] == 1e-3
    assert {(1e-3, 20), (1e-3, 24)} <= set(points(axes, "."))
    hollow = {x for line in axes.lines if line.get_markerfacecolor() == "white" for x in line.get_xdata()}
    assert hollow == {1e-4}
    assert [label.get_text() for label in panels(plots["prefix"])[0].get_xticklabels()] == ["a", "b"]


def test_users_text_stays_text_in_the_verdict_and_its_plots(tmp_path):
    model = "_$\\oops$ <b>\x1b"
    for score, prefix in ((60, "$\\oops$ <i>"), (70, "\x00")):
        add_scored_cell(tmp_path, score, model=model, grid={"prefix": prefix}, cost=(9, 1, "CPU"), validation=-score)
    assert "\x1b" not in write_results(results_of(tmp_path)).as_text()
    assert {"cost.png", "grid-prefix.png"} <= {path.name for path in (tmp_path / "mail").iterdir()}
    assert r"At 10 labels, \_\$\\oops\$ \<b\>" in (tmp_path / "results.md").read_text().partition("|")[0]
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and "<i>" not in page
