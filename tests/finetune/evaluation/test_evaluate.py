import csv
import io
import json
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from prose import documents, write_jsonl
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from finetune.evaluation.analyses import copied_lengths
from finetune.evaluation.command import EvaluateSettings, evaluate, score_rows
from finetune.evaluation.statistics import bootstrap_intervals, paired_p_values
from gapsum.cli import main
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge import ROUGE_TYPES, rouge_f1

JUDGE = RougeScorer(ROUGE_TYPES, use_stemmer=True)


def system(seed, count=12):
    texts = zip(documents(count, 100, 4), documents(count, seed, 4), strict=True)
    return [
        {"id": n, "prediction": prediction, "reference": reference} for n, (reference, prediction) in enumerate(texts)
    ]


def test_means_equal_rouge_scores_and_an_empty_prediction_counts_as_zero():
    rows = [*system(1), {"prediction": "", "reference": "A cat."}, {"prediction": None, "reference": ["A", "cat"]}]
    result = score_rows(rows, split_sentences=False)
    assert (result["count"], result["empty_predictions"]) == (14, 2)
    scores = [JUDGE.score(row["reference"], row["prediction"]) for row in rows[:12]]
    for kind in ROUGE_TYPES:
        for part, name in ((result, "fmeasure"), (result["precision"], "precision"), (result["recall"], "recall")):
            assert part[kind] == pytest.approx(100 * sum(getattr(score[kind], name) for score in scores) / 14)
    assert "|sentences:lines|references:1-2|" in result["signature"]


def test_sentences_are_split_for_lsum():
    row = {"prediction": "Dogs bark. Cats sleep.", "reference": "Cats sleep. Dogs bark."}
    assert (score_rows([row])["rougeL"], score_rows([row])["rougeLsum"]) == (50, 100)
    assert score_rows([row], split_sentences=False)["rougeLsum"] == 50
    assert rouge_f1(row["prediction"], ["Birds.", row["reference"]]) == {k: score_rows([row])[k] for k in ROUGE_TYPES}


def test_limited_recall():
    result = score_rows([{"prediction": "a x y b c d", "reference": "a b c d"}], limited_recall=True)
    assert result["rouge1"] == 50
    assert "score:limited-recall" in result["signature"]


def test_every_source_gives_the_same_result(tmp_path, monkeypatch, capsys):
    rows = system(1)
    (tmp_path / "run/eval/test").mkdir(parents=True)
    file = write_jsonl(tmp_path / "run/eval/test/predictions.jsonl", rows)
    (file.parent / "scores.json").write_text("{}")
    storage.write_bytes("memory://evaluated/eval/test/predictions.jsonl", file.read_bytes())
    with open(tmp_path / "rows.csv", "w", newline="") as table:
        csv.writer(table).writerows([["ID", "Output", "Gold"], *(row.values() for row in rows)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(file.read_bytes()))))
    named = [tmp_path / "rows.csv", "--prediction-field", "Output", "--reference-field", "Gold"]
    for arguments in ([file], [file.parent], [tmp_path / "run"], ["memory://evaluated"], [], named):
        assert main(["evaluate", *map(str, arguments), "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == score_rows(rows)
    storage.remove("memory://evaluated")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prediction": "a", "summary": "b"}, "no column 'reference' .found: 'prediction', 'summary'"),
        ({"reference": "a"}, "no column 'prediction'"),
        ({"prediction": {"text": "a"}, "reference": "a"}, "'prediction' is an object"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, message):
    file = write_jsonl(tmp_path / "rows.jsonl", [*system(1, 2), row])
    with pytest.raises(GapsumError, match=f"rows.jsonl, line 3: .*{message}"):
        evaluate(EvaluateSettings(file=file))


@pytest.mark.parametrize("blank", [{}, {"reference": None}, {"reference": " "}, {"references": []}])
def test_rows_without_a_reference_are_analysed_but_left_out_of_rouge(tmp_path, capsys, blank):
    rows = [{"prediction": "a"} | blank, *system(1, 2)]
    found, labelled = evaluate(EvaluateSettings(file=write_jsonl(tmp_path / "a.jsonl", rows))), score_rows(rows[1:])
    words = [scores.pop("analyses")["predictions"]["words"] for scores in (found, labelled)]
    assert found == labelled | {"unlabelled": 1} and words[0] == pytest.approx((1 + 2 * words[1]) / 3, abs=0.01)
    assert "1 of 3 rows have no reference and are left out" in capsys.readouterr().err
    with pytest.raises(GapsumError, match=r"b\.jsonl, line 1: .*'reference"):
        evaluate(EvaluateSettings(file=write_jsonl(tmp_path / "b.jsonl", rows[:1])))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"prediction": ["a b", "c d", "7"], "reference": ["c d", "a b", 7]}'),
        ("a.json", '{"predictions": ["a b", "c d", 7], "references": [["c", "d"], ["a"], ["x", "7"]]}'),
        ("a.csv", """prediction,references\na b,"['c', 'd']"\nc d,['a']\n7,"[""it's"" '7']"\n"""),
    ],
)
def test_columns_numbers_and_lists_of_references(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    result = evaluate(EvaluateSettings(file=tmp_path / name))
    assert (result["count"], result["rouge1"]) == (3, pytest.approx(100 / 3))


def test_a_run_is_scored_in_its_own_language(tmp_path):
    rows = [{"prediction": "Zwei Autos", "reference": "Zwei Auto"}]
    stored = score_rows(rows, language="de")
    storage.write_json(f"{tmp_path}/eval/test/scores.json", stored)
    write_jsonl(tmp_path / "eval/test/predictions.jsonl", rows)
    assert evaluate(EvaluateSettings(file=tmp_path)) == stored
    assert (stored["rouge1"], evaluate(EvaluateSettings(file=tmp_path, language="en"))["rouge1"]) == (50, 100)


def test_nothing_to_score_is_refused(tmp_path):
    with pytest.raises(GapsumError, match="no rows"):
        evaluate(EvaluateSettings(file=write_jsonl(tmp_path / "rows.jsonl", [])))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(GapsumError, match="has no eval/test/predictions"):
        evaluate(EvaluateSettings(file=tmp_path))


def test_the_table_shows_scores_comparison_and_warnings(tmp_path, capsys):
    rows = [{"prediction": "Кошка не спит", "reference": "Кошка спит дома", "document": "Кошка спит."}]
    file = str(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert main(["evaluate", file, "--against", file]) == 0
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "ROUGE-1 66.67 66.67 to 66.67 66.67 66.67" in lines
    assert "ROUGE-1 66.67 +0.00 +0.00 to +0.00 1.0000" in lines
    assert "Extractive density 0.67 1.33" in lines
    assert "words:rouge-score+whole" in lines[-1]
    assert "--language" in err


def compare(tmp_path, first, second):
    file, against = write_jsonl(tmp_path / "a.jsonl", first), write_jsonl(tmp_path / "b.jsonl", second)
    return evaluate(EvaluateSettings(file=file, against=against))["against"]


def test_the_paired_test_equals_scipys_whatever_the_order_of_rows(tmp_path):
    first, second = system(1, 10), system(2, 10)
    by_id = compare(tmp_path, first, second[::-1])
    by_order = compare(tmp_path, first, [row | {"id": None} for row in second])
    assert (by_id.pop("matched_by"), by_order.pop("matched_by")) == ("id", "order")
    assert by_id == by_order
    mine, theirs = ([rouge_f1(r["prediction"], [r["reference"]])["rouge1"] for r in rows] for rows in (first, second))
    differences = np.subtract(mine, theirs)
    expected = stats.permutation_test((differences,), np.mean, permutation_type="samples")
    assert by_id["differences"]["rouge1"] == pytest.approx(expected.statistic)
    assert by_id["p_values"]["rouge1"] == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (system(2)[:-1], "a.jsonl, line 12: the other system has no row with the id '11'"),
        ([*system(2), system(2)[0] | {"id": "new"}], "b.jsonl, line 13: the other system has no row"),
        ([row | {"id": 0} for row in system(2)[:-1]], "12 rows and that of --against has 11"),
        ([system(2)[0] | {"reference": "x"}, *system(2)[1:]][::-1], "a.jsonl, line 1 and .*b.jsonl, line 12"),
    ],
)
def test_systems_on_other_examples_are_not_compared(tmp_path, second, message):
    with pytest.raises(GapsumError, match=message):
        compare(tmp_path, system(1), second)


def test_sampled_statistics_agree_with_scipy_and_repeat():
    values = np.random.default_rng(0).normal([0, 0.05, 0.1, 1], size=(401, 4))
    assert paired_p_values(values, 0) == pytest.approx(stats.ttest_1samp(values, 0).pvalue, abs=0.015)
    assert paired_p_values(values, 0)[3] == 1e-4
    expected = stats.bootstrap((values,), np.mean, n_resamples=3000, method="percentile", rng=0).confidence_interval
    intervals = bootstrap_intervals(values, 0)
    assert intervals == pytest.approx(np.transpose(expected), abs=0.012)
    assert intervals.tolist() == bootstrap_intervals(values, 0).tolist() != bootstrap_intervals(values, 1).tolist()


def test_resamples_are_not_all_held_at_once():
    values = np.ones((10_000, 4))
    tracemalloc.start()
    bootstrap_intervals(values, 0)
    paired_p_values(values, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10e6


def test_copied_lengths_equal_a_search():
    rng = random.Random(0)
    for _ in range(2000):
        summary, document = ("".join(rng.choices(letters, k=rng.randint(0, 16))) for letters in ("aabbc", "aabbd"))
        expected = [
            max(n for n in range(len(summary) - start + 1) if summary[start : start + n] in document)
            for start in range(len(summary))
        ]
        assert copied_lengths(summary, document) == expected


def test_a_long_repetitive_document_can_be_its_own_summary():
    assert copied_lengths(["a"] * 100_000, ["a"] * 100_000) == list(range(100_000, 0, -1))


def test_analyses_of_a_worked_example():
    row = {
        "document": "Ann met Bob in Paris. They paid 1,200 euros for 3.5 days.",
        "prediction": "Then Ann met Bob in Rome. Ann met Bob for 1200 or 5 days.",
        "reference": "Ann met Bob.",
    }
    analyses = score_rows([row, {"prediction": "", "reference": "One"}])["analyses"]
    assert analyses["documents"] == 1
    # The fragments are "ann met bob in", "ann met bob", "for" and "5 days".
    assert analyses["predictions"] == pytest.approx(
        {
            "words": 7,
            "sentences": 1,
            "repeated_trigrams": 100 / 12,
            "novel_1grams": 100 * 4 / 14,
            "novel_2grams": 100 * 7 / 13,
            "novel_3grams": 100 * 9 / 12,
            "novel_4grams": 100 * 10 / 11,
            "coverage": 10 / 14,
            "density": (16 + 9 + 1 + 4) / 14,
            "absent_names": 100 / 3,
            "absent_numbers": 50,
        }
    )
    assert (analyses["references"]["density"], analyses["references"]["novel_3grams"]) == (3, 0)
    assert "novel_4grams" not in analyses["references"]


def test_analyses_that_need_the_document_are_left_out_without_it():
    assert list(score_rows(system(1))["analyses"]["predictions"]) == ["words", "sentences", "repeated_trigrams"]


def test_baseline_and_evaluate_load_no_torch(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"document": "A cat.", "summary": "Cat", "prediction": "A cat."}])
    script = f"""
import sys
from gapsum.cli import main
import finetune.evaluation.command, finetune.evaluation.baseline
assert "nltk" not in sys.modules
assert main(["baseline", "oracle", {str(file)!r}]) == 0
assert main(["evaluate", {str(file)!r}, "--reference-field", "summary"]) == 0
assert not {{"torch", "deepspeed", "transformers", "ray", "scipy"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
