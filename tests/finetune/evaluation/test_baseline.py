import contextlib
import io
import itertools
import json
import random

import pytest
from prose import write_jsonl
from rouge_score.rouge_scorer import RougeScorer

from finetune.data.dataset import LabelledExample
from finetune.evaluation.baseline import BaselineSettings, baseline
from finetune.evaluation.command import score_rows
from finetune.evaluation.oracle import oracle
from finetune.evaluation.rows import build_output_row
from gapsum.cli import main
from gapsum.text.sentences import split_sentences

JUDGE = RougeScorer(["rouge1", "rouge2"], use_stemmer=True)
DOCUMENT = "Dr. Li came. It rained.\nCats sleep all day. Dogs bark."


def brute_force(sentences, reference, most):
    def score(numbers):
        scores = JUDGE.score(reference, "\n".join(sentences[number] for number in numbers))
        return round(scores["rouge1"].fmeasure + scores["rouge2"].fmeasure, 12)

    chosen = []
    for _ in range(most):
        chosen = max([chosen, *(sorted([*chosen, n]) for n in range(len(sentences)) if n not in chosen)], key=score)
    return chosen


def test_the_oracle_equals_a_brute_force():
    rng = random.Random(0)
    sizes = set()
    for _ in range(600):
        words = ["a", "b", "c", "d", "e", "f", "cat", "cats", "!"][rng.randint(0, 6) :]
        sentences = [" ".join(rng.choices(words, k=rng.randint(0, 4))) for _ in range(rng.randint(0, 8))]
        reference, most = " ".join(rng.choices(words, k=rng.randint(0, 14))), rng.randint(1, 5)
        chosen = oracle(sentences, reference, most)
        assert chosen == brute_force(sentences, reference, most)
        sizes.add(len(chosen))
    assert sizes == set(range(6))


def test_the_oracle_reads_other_scripts():
    assert oracle(["Идёт дождь.", "Кошка спит.", "Собака лает."], "кошка спит", 3) == [1]


def printed(capsys, *arguments):
    assert main(["baseline", *map(str, arguments)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_lead_gives_each_record_its_row(tmp_path, capsys):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"id": "a", "document": DOCUMENT}, {"id": "b", "document": ""}])
    assert printed(capsys, "lead", file) == [
        {"id": "a", "document": DOCUMENT, "prediction": "Dr. Li came.\nIt rained.\nCats sleep all day."},
        {"id": "b", "document": "", "prediction": ""},
    ]
    assert printed(capsys, "lead", file, "--sentences", 1)[0]["prediction"] == "Dr. Li came."
    assert main(["baseline", "oracle", str(file)]) == 2
    assert "record a has no summary" in capsys.readouterr().err


def test_the_oracle_prints_in_document_order(tmp_path, capsys):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"document": DOCUMENT, "summary": "Cats sleep all day; it rains."}])
    (row,) = printed(capsys, "oracle", file)
    assert (row["prediction"], row["reference"]) == ("It rained.\nCats sleep all day.", "Cats sleep all day; it rains.")
    assert printed(capsys, "oracle", file, "--sentences", 1)[0]["prediction"] == "Cats sleep all day."


def test_several_references_stay_a_list():
    assert build_output_row(LabelledExample("1", "text", ("a", "b")), "c")["reference"] == ["a", "b"]


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("file", "sentences", "expected"),
    [
        ("xsum/test.jsonl.gz", 1, (16.09, 1.70, 11.70)),
        ("aeslc/test.jsonl.gz", 1, (15.35, 6.59, 14.06)),
        ("cnndm/validation.jsonl.gz", 3, (28.54, 10.57, 25.38)),
    ],
)
def test_lead_scores_as_measured_with_rouge_score(real_data, file, sentences, expected):
    result = score_rows(baseline(BaselineSettings(system="lead", file=real_data / file, sentences=sentences)))
    assert (result["rouge1"], result["rouge2"], result["rougeLsum"]) == pytest.approx(expected, abs=0.3)


@pytest.mark.realdata
def test_the_oracle_equals_a_brute_force_on_news(real_data):
    for row in itertools.islice(baseline(BaselineSettings(system="oracle", file=real_data / "cnndm/test.jsonl.gz")), 5):
        sentences = split_sentences(row["document"])
        assert row["prediction"].split("\n") == [sentences[n] for n in brute_force(sentences, row["reference"], 3)]


@pytest.mark.parametrize("command", [["baseline", "lead"], ["examples", "--splits=train"]])
def test_rows_can_be_printed_to_a_notebook(tmp_path, command):
    (tmp_path / "a.jsonl").write_text('{"document": "Café one.", "summary": "One."}\n', encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*command, str(tmp_path / "a.jsonl")]) == 0
    assert json.loads(output.getvalue())["document"] == "Café one."
