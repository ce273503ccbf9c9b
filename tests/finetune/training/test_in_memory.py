import numpy as np
import pandas as pd
import pyarrow
import pytest
from labelled import QUICK, rows
from prose import write_jsonl
from seq2seq_folders import random_seq2seq

from finetune import BaselineSettings, EvaluateSettings, FinetuneSettings, Summarizer, baseline, evaluate, finetune
from gapsum import GapsumError
from tokenizer import Tokenizer

ROWS = rows(10, 3)
DOCUMENTS = [row["document"] for row in ROWS]


class LikeDataset(list):
    """Hugging Face's has `column_names`, and gives a dict for each row."""

    column_names = tuple(ROWS[0])


FORMS = {
    "list": list,
    "generator": iter,
    "pandas": pd.DataFrame,
    "indexed": lambda given: pd.DataFrame(given).set_index("id"),
    "arrow": pyarrow.Table.from_pylist,
    "columns": lambda given: pd.DataFrame(given).to_dict("list"),
    "dataset": LikeDataset,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_rows_of_a_file(form, tmp_path):
    expected = list(baseline(BaselineSettings(system="lead", file=write_jsonl(tmp_path / "rows.jsonl", ROWS))))
    made = baseline(BaselineSettings(system="lead", file=FORMS[form](ROWS)))
    assert list(made) == expected
    assert made.scores() == evaluate(EvaluateSettings(file=FORMS[form](expected)))


def test_missing_values_and_arrays_of_references():
    table = pd.DataFrame({"prediction": ["a b", pd.NA, np.nan], "reference": [np.array(["c", "a b"]), "a", "b"]})
    scores = evaluate(EvaluateSettings(file=table))
    assert (scores["rouge1"], scores["empty_predictions"]) == (pytest.approx(100 / 3), 2)


def test_finetune_returns_the_scores_and_knows_its_data_again(starts, tmp_path, capsys):
    def scores(dataset, out="run"):
        return finetune(FinetuneSettings(dataset=dataset, init=starts / "pegasus", out=tmp_path / out, **QUICK))

    first = scores(pd.DataFrame(ROWS))
    assert first == scores(write_jsonl(tmp_path / "rows.jsonl", ROWS), "from-file") == scores(ROWS)
    assert "is finished" in capsys.readouterr().err
    assert scores({"train": pd.DataFrame(ROWS[:7]), "test": ROWS[7:]}, "splits")["count"] == 3


def test_a_summarizer_takes_tables_and_settings_for_one_call(small_tokenizer, tmp_path):
    random_seq2seq("pegasus", rows=1103).save_pretrained(model := tmp_path / "model")
    Tokenizer.load(small_tokenizer).save(model)
    summarizer = Summarizer(model, target_tokens=4, input_tokens=16, device="cpu")
    assert len(set(usual := summarizer(DOCUMENTS))) > 2
    assert all(summarizer(form(ROWS)) == usual for form in FORMS.values())
    assert summarizer({"text": DOCUMENTS[0]}) == summarizer(pd.DataFrame(ROWS).iloc[0]) == usual[:1]
    assert summarizer(pd.DataFrame({"mail": DOCUMENTS}), document_field="mail") == usual
    for other in ({"beams": 2, "target_tokens": 9, "input_tokens": 600}, {"chunk_tokens": 16, "input_tokens": 60}):
        expected = Summarizer(model, **{"target_tokens": 4} | other)(DOCUMENTS)
        assert summarizer(DOCUMENTS, **other) == expected != usual
    assert summarizer(DOCUMENTS) == usual
    with pytest.raises(GapsumError, match="no column 'document'"):
        summarizer({"first": "Ba do.", "second": "Ki."})
    with pytest.raises(GapsumError, match="from call to call"):
        summarizer("Ba do.", precision="bf16")
    with pytest.raises(GapsumError, match="GPU"):
        Summarizer(model, device="cuda:99")


@pytest.mark.parametrize("data", [3, ["Ba do."], {"document": ["a"], "summary": []}])
def test_other_data_is_refused(data):
    with pytest.raises(GapsumError, match="must be"):
        EvaluateSettings(file=data)
