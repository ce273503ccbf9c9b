import re

from prose import write_jsonl
from scored_sweeps import ROWS, add_curve, add_scored_cell, keep_as_winner, results_of
from sweeps import add_cell

from finetune.reports.sweeps.verdict.sentences import sweep_verdict

MAY_EXIST = "A difference that is not shown may still exist: more seeds or test documents could show it."
ONE_SEED = "Where a model has only one seed, the test cannot count seeds, and another seed may give another result."


def verdict(path, *predictions):
    """The lines of the verdict, with the intervals' numbers left out."""
    text = sweep_verdict(results_of(path, *predictions)).as_text()
    return [re.sub(r"95% interval \S+ to [^)]+", "CI", line.strip()) for line in text.splitlines() if line]


def test_a_race(tmp_path):
    add_curve(tmp_path, "llm", {0: [45], 10: [52, 46, 55], 100: [60, 61, 59], 1000: [61, 62, 60]})
    add_curve(tmp_path, "bart", {0: [20], 10: [50, 53, 47], 100: [70, 71, 69], 1000: [71, 69, 68.5]})
    keep_as_winner(tmp_path, "mail/bart/examples-1000_seed-1")
    assert verdict(tmp_path) == [
        "mail, ROUGE-1 on 40 test documents:",
        "At 0 labels, llm wins with 45.0, and its lead of 25.0 over bart is real (CI).",
        "At 10 labels, llm is ahead with 51.0, but its lead of 1.0 over bart is not shown to be real (CI).",
        "At 100 and 1,000 labels, bart wins with 70.0 and 69.5, and its leads of 10.0 and 8.5 over llm are real.",
        "The best model loses to LEAD-1 (50.0) at 0 labels, is ahead of it at 10 labels (not shown to be real), "
        "and beats it at 100 and 1,000 labels.",
        "For bart, the first 10 labels gained 30.0 points; ten times the labels gained 20.0 points from 10 to 100 "
        "and cost 0.5 points from 100 to 1,000 (not shown to be real).",
        "mail/best holds bart, trained on 1,000 labels (seed 1). Validation chose it, although bart at 100 labels "
        "has the highest test score.",
        MAY_EXIST,
    ]


def test_the_gains_are_those_of_the_model_with_the_highest_score_at_any_size(tmp_path):
    add_curve(tmp_path, "late", {10: [20], 100: [70]})
    add_curve(tmp_path, "early", {10: [80], 100: [60]})
    assert "For early, ten times the labels cost 20.0 points from 10 to 100." in verdict(tmp_path)


def test_a_kept_model_that_ties_for_the_highest_score_needs_no_excuse(tmp_path):
    add_curve(tmp_path, "m", {0: [60], 10: [60]})
    keep_as_winner(tmp_path, "mail/m/examples-10_seed-0")
    assert "mail/best holds m, trained on 10 labels (seed 0)." in verdict(tmp_path)


def test_a_leader_must_beat_every_rival_and_not_only_the_runner_up(tmp_path):
    for model, scores in {"first": [70] * 3, "steady": [65] * 3, "erratic": [40, 60, 80]}.items():
        add_curve(tmp_path, model, {10: scores})
    assert "first is ahead with 70.0, but its lead of 10.0 over erratic is not shown" in verdict(tmp_path)[1]


def test_one_model_with_one_seed_uneven_sizes_and_an_outside_system(tmp_path):
    add_curve(tmp_path / "sweep", "m", {5: [55], 20: [58], 50: [65], None: [60]}, settings={"folds": 5})
    keep_as_winner(tmp_path / "sweep", "mail/m/examples-50_seed-0")
    perfect = write_jsonl(tmp_path / "llm.jsonl", [row | {"prediction": row["reference"]} for row in ROWS])
    assert verdict(tmp_path / "sweep", f"llm={perfect}") == [
        "mail, ROUGE-1 on 40 documents in 5 folds:",
        "At 5, 20, 50 and all 2,500 labels, m scores 55.0, 58.0, 65.0 and 60.0.",
        "m beats LEAD-1 (50.0) at every size.",
        "m loses to llm (100.0) at every size.",
        "For m, ten times the labels gained 10.0 points from 5 to 50; "
        "50 times the labels cost 5.0 points from 50 to all 2,500.",
        "mail/best holds m, trained on 50 labels (seed 0). "
        "It was chosen by these cross-validated scores, so its own are slightly optimistic.",
        ONE_SEED,
    ]


def test_ties_and_cells_without_scores(tmp_path):
    add_curve(tmp_path, "a", {0: [60], 10: [70, 70]})
    add_curve(tmp_path, "b", {0: [60]})
    add_cell(tmp_path, None, model="b", failure="Out of memory.")
    add_cell(tmp_path, None, dataset="news")
    lines = verdict(tmp_path)
    assert lines[0] == "This verdict may change: of 6 cells, 1 failed and 1 is unfinished."
    assert lines[2:4] == [
        "At 0 labels, a and b tie with 60.0.",
        "At 10 labels, a scores 70.0, and no other model has a score.",
    ]
    assert lines[-3:-1] == ["news:", "No cell has finished."]
    assert ONE_SEED not in lines


def test_a_model_that_was_scored_in_another_way_does_not_compete(tmp_path):
    add_scored_cell(tmp_path, 60, model="a", settings={"limited_recall": True})
    add_scored_cell(tmp_path, 90, model="b")
    lines = verdict(tmp_path)
    assert lines[:2] == ["mail, ROUGE-1 limited recall on 40 test documents:", "At 10 labels, a scores 60.0."]
    assert lines[3].startswith("This leaves out cells of b,")


def test_without_scores_by_document_nothing_is_called_real(tmp_path):
    add_cell(tmp_path, 90, model="a")
    add_cell(tmp_path, 10, model="b")
    lines = verdict(tmp_path)
    assert lines[1] == "At 10 labels, a is ahead with 90.0, but its lead of 80.0 over b is not shown to be real."
    assert "could not be tested" in lines[-1]


def test_many_data_sets_get_a_count_and_shorter_sentences(tmp_path):
    for dataset, score in zip("wxyz", (80, 80, 70.1, 60), strict=True):
        add_curve(tmp_path, "large", {0: [60], 10: [score]}, dataset=dataset)
        add_curve(tmp_path, "base", {0: [55], 10: [70]}, dataset=dataset)
    lines = verdict(tmp_path)
    assert lines[0] == (
        "Of 4 data sets, each at its largest size, the lead is with large on 3 (2 shown to be real) "
        "and base on 1 (1 shown to be real)."
    )
    assert lines[2] == "large wins at 0 and 10 labels."
    assert lines[10] == "large wins at 0 labels; large is ahead at 10 labels (not shown to be real)."
