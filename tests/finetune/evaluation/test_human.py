"""Every rating in this file is synthetic."""

import csv
import json
import random

import numpy as np
import openpyxl
import pytest
from prose import write_jsonl
from scipy import stats

from finetune import HumanExportSettings, HumanScoreSettings, human_export, human_score
from finetune.evaluation.human.score import krippendorff_alpha
from gapsum import GapsumError
from gapsum.cli import main

DOCUMENTS = 6


@pytest.fixture
def study(tmp_path):
    def export(**settings):
        files = [
            write_jsonl(
                tmp_path / f"{system}.jsonl",
                [
                    {"id": n, "document": f"=Text <b>{n}</b>", "prediction": f"{word}\n{n}", "reference": f"gold {n}"}
                    for n in range(DOCUMENTS)
                ],
            )
            for system, word in (("alpha", "fine"), ("beta", "poor"))
        ]
        human_export(HumanExportSettings(systems=files, out=tmp_path / "study", **settings))
        return tmp_path / "study"

    return export


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def score(folder, *sheets):
    return human_score(HumanScoreSettings(study=folder, sheets=sheets))


def test_sheets_are_blind_shuffled_and_inert(study):
    sheets = study() / "sheets"
    text = "".join(path.read_text() for path in sheets.iterdir())
    assert not any(name in text for name in ("alpha", "beta", "reference"))
    orders = [[row["summary"] for row in read(sheets / f"rater-{rater}.csv")] for rater in (1, 2)]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) and len(set(orders[0])) == 18
    assert len({summary.split()[0] for summary in orders[0][::3]}) > 1
    assert read(sheets / "rater-1.csv")[0]["document"].startswith("'=Text")
    page = (sheets / "rater-1.html").read_text()
    assert "<b>" not in page and "http:" not in page.replace("http-equiv", "") and page.count('type="radio"') == 90


def test_ratings_agree_with_scipy_however_the_sheets_were_saved(study, capsys):
    folder, rng, given = study(), random.Random(0), {}
    for rater in (1, 2, 3):
        rows = read(path := folder / f"sheets/rater-{rater}.csv")
        for row in rows:
            word, number = row["summary"].split()
            row["rating"] = rng.randint(1, 3) + 2 * (word != "poor")
            given.setdefault(word, np.zeros(DOCUMENTS))[int(number)] += row["rating"] / 3
        if rater == 1:
            save(path, [row | {"rating": f"{row['rating']},0"} for row in rows], "utf-16", delimiter=";")
        elif rater == 2:
            save(path, [{"Item": row["item"], "Rating": f" {row['rating']}"} for row in reversed(rows)])
        else:
            book = openpyxl.Workbook()
            for line in (list(rows[0]), *(list(row.values()) for row in rows)):
                book.active.append(line)
            book.save(path.with_suffix(".xlsx"))
    result = score(folder)
    assert (result["raters"], result["items"], result["blank_items"]) == (3, 54, 0)
    for system, word in (("alpha", "fine"), ("beta", "poor")):
        ours, theirs = result["systems"][system], stats.ttest_rel(given[word], given["gold"])
        assert ours["mean"] == pytest.approx(given[word].mean())
        assert ours["interval"] == pytest.approx(list(stats.ttest_1samp(given[word], 0).confidence_interval()))
        assert [ours["against_reference"][name] for name in "tp"] == pytest.approx([theirs.statistic, theirs.pvalue])
    capsys.readouterr()
    assert main(["human", "score", str(folder), "--json"]) == 0 and json.loads(capsys.readouterr().out) == result


def test_best_worst_scaling(study):
    folder = study(task="best-worst", raters=2)
    for rater in (1, 2):
        rows = read(path := folder / f"sheets/rater-{rater}.csv")
        for row in rows:
            letters = {row[f"summary {letter}"].split()[0]: letter for letter in "ABC"}
            best = "fine" if row["document"].endswith(("0</b>", "1</b>")) else "gold"
            row |= {"best": letters[best].lower(), "worst": letters["poor"]}
        save(path, rows)
    result = score(folder)
    assert [system["mean"] for system in result["systems"].values()] == pytest.approx([2 / 6, -1, 4 / 6])
    assert result["agreement"] == 1
    save(path, [rows[0] | {"worst": rows[0]["best"]}])
    with pytest.raises(GapsumError, match="line 2: `best` and `worst` must be two different"):
        score(folder)


def test_answers_are_marked_blind_and_then_scored(study, tmp_path, capsys):
    questions = [
        {"id": n, "question": f"{word} {n}?", "answer": "secret"} for n in range(3) for word in ("Who", "When")
    ]
    folder = study(task="questions", questions=write_jsonl(tmp_path / "q.jsonl", questions))
    for rater in (1, 2, 3):
        rows = read(path := folder / f"sheets/rater-{rater}.csv")
        assert len({row["summary"] for row in rows}) == 3 and "secret" not in path.read_text()
        save(path, [row | {"answer": row["summary"].split()[0]} for row in rows])
    assert main(["human", "score", str(folder)]) == 0 and "18 answers have no mark" in capsys.readouterr().err
    marks = {"gold": 1, "fine": "0,5", "poor": 0}
    rows = read(folder / "marking.csv")
    save(folder / "marking.csv", [row | {"mark": marks[row["answer"]]} for row in rows], delimiter=";")
    assert {name: it["mean"] for name, it in score(folder)["systems"].items()} == {
        "alpha": 50,
        "beta": 0,
        "reference": 100,
    }
    save(path, [row | {"answer": "changed"} for row in read(path)])
    assert score(folder)["unmarked_answers"] == 6 and sum(not row["mark"] for row in read(folder / "marking.csv")) == 6


def test_bad_sheets_name_their_line(study, tmp_path):
    folder = study()
    first = read(folder / "sheets/rater-1.csv")[0]
    with pytest.raises(GapsumError, match="Nothing is filled in"):
        score(folder)
    for rows, message in (
        ([first | {"rating": 6}], "line 2: `rating` must be one of 1, 2, 3, 4, 5, not '6'"),
        ([first | {"item": "s0-1-1", "rating": 1}], "another study"),
        ([first | {"rating": 1}, first | {"rating": 2}], "line 3 give different values"),
    ):
        save(tmp_path / "bad.csv", rows)
        with pytest.raises(GapsumError, match=message):
            score(folder, tmp_path / "bad.csv")
    with pytest.raises(GapsumError, match="holds other files"):
        study()


def test_alpha_is_that_of_krippendorffs_worked_example():
    """From "Computing Krippendorff's Alpha-Reliability" (2011): 4 observers, 12 units, interval alpha 0.849."""
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    units = [[int(value) for value in unit if value != "."] for unit in zip(*observers, strict=True)]
    assert krippendorff_alpha(units) == pytest.approx(0.849, abs=5e-4)
    assert krippendorff_alpha([[1], [2]]) is None and krippendorff_alpha([[3, 3]]) is None
