import json

import pytest
import torch
import transformers
from encoders import save_encoder
from prose import documents, write_jsonl
from seq2seq_folders import random_seq2seq, save_with_letters

from finetune import EvaluateSettings, FactcheckSettings, evaluate, factcheck
from finetune.evaluation.support.entailment import KNOWN_PAIRS, EntailmentModel
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.mentions import Mentions
from finetune.evaluation.support.passages import Passages
from finetune.reports.page import mark_absent_words
from gapsum import GapsumError
from gapsum.cli import main

PROFIT = "Profit rose 5% to 10 million. The firm, led by Ann Smith, is based in Leeds."
ROWS = [
    {"id": "a", "document": PROFIT, "prediction": "Profit fell 10% to 5 million.", "year": 2020},
    {
        "id": "b",
        "document": PROFIT,
        "prediction": "Profit rose 5% to 10 million.\nThe firm is led by <b>Ann Jones</b>.",
    },
    {"id": "c", "document": PROFIT, "prediction": "Profit rose 5% to 10 million."},
    {"id": "d", "document": PROFIT, "prediction": ""},
]


def checked(rows, model="words", **settings):
    return list(factcheck(FactcheckSettings(file=rows, model=model, **settings)))


@pytest.mark.parametrize(
    ("document", "summary", "absent"),
    [
        ("Profit rose 5% to 10 million.", "It fell 10% to 5 million.", ["10%", "5 million"]),
        ("It rose 5 per cent to £10,000,000.", "Up five percent, to £10m.", []),
        ("1,200 came, and twenty-one left.", "1200 came and 21 left, not twenty.", ["twenty"]),
        ("It cost 1. 5 billion for 12, 000 homes.", "1.50bn for 12,000 homes, or 15 billion.", ["15 billion"]),
        ("On May 5 some 200 came.", "On May 5, 200 came.", []),
        ("From 5 to 10 million.", "At least 5 million, at most 10.", ["10"]),
        ("From 5 million to 10 million, or 5% to 10%.", "5 to 10 million, 5-10%, but not 6 to 10 million.", ["6"]),
        ("Two hundred and fifty of 2,500 paid $2 billion.", "250 of two thousand five hundred paid $2B.", []),
        ("Between two hundred and three hundred in 2019-2020.", "200 to 300 in 2019-20, not 203.", ["203"]),
        ("The wall is 5 metres high.", "One of the walls has 5m.", []),
        ("Two hundred thousand, and a million.", "200,000 and 1m, not 2 hundred.", ["2 hundred"]),
        ("Am 12.05.2020 um 3,5 Prozent, ٣ mal.", "Am 12.06.2020 um 3,5, 3 mal.", ["12.06.2020"]),
        ("It is 9" + "9" * 5000, "Or " + "9" * 5001 + " or 8.", ["8"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numbers_are_compared_by_value(document, summary, absent):
    assert [text for text, is_there in Mentions(document).numbers(summary) if not is_there] == absent


@pytest.mark.parametrize(
    ("summary", "absent"),
    [
        ("Earnings pleased Mr Smith's firm in LEEDS.", []),
        ("Bob Jones met Mary Smith in New York.", ["Bob Jones", "Mary", "New York"]),
        ("They met Jose\u0301 and Zoë.", ["Zoë"]),
        ("Earnings Climb at the Firm", []),
        ("Yesterday Smith spoke.", []),
    ],
)
def test_names_are_found_in_any_case(summary, absent):
    mentions = Mentions("ann smith and josé run a firm in leeds.")
    assert [text for text, is_there in mentions.names(summary) if not is_there] == absent


def test_each_row_comes_back_with_its_weakest_sentences_support():
    wrong, mixed, true, empty = found = checked(ROWS)
    assert [{name: row[name] for name in given} for row, given in zip(found, ROWS, strict=True)] == ROWS
    assert wrong["sentences"] == [
        {
            "text": "Profit fell 10% to 5 million.",
            "support": 0.0,
            "passage": "Profit rose 5% to 10 million.",
            "absent_names": [],
            "absent_numbers": ["10%", "5 million"],
            "absent_words": ["fell"],
        }
    ]
    assert [it["absent_names"] for it in mixed["sentences"]] == [[], ["Jones"]]
    assert mixed["support"] == mixed["sentences"][1]["support"] < 0.5
    assert (true["support"], empty["support"]) == (1, 0)
    assert checked(found) == found


def test_other_columns_are_named_and_a_users_own_support_is_kept(capsys):
    (row,) = checked([{"article": PROFIT, "summary": "Profit rose.", "support": "yes"}])
    assert (row["support"], row["input_support"]) == (1, "yes")
    assert evaluate(EvaluateSettings(file=[row]))["analyses"]["predictions"]["support"] == 1
    (row,) = checked([ROWS[0] | {"reference": "Profit rose."}], prediction_field="reference")
    assert (row["prediction"], row["input_prediction"]) == ("Profit rose.", ROWS[0]["prediction"])
    assert checked([{"document": None, "prediction": "A."}])[0]["support"] == 0
    assert "has no document" in capsys.readouterr().err
    for rows, cause in (([{"prediction": "A."}], "--document-field"), ([{"document": "A."}], "--prediction-field")):
        with pytest.raises(GapsumError, match=cause):
            checked(rows)


@pytest.mark.parametrize("text", [" ".join(documents(30)), "x" * 5000, "字" * 900 + "。 word " * 300])
def test_chunks_hold_the_whole_document_and_fit(text):
    chunks = Passages(text, "en", len, 120).chunks
    assert "".join("".join(chunks).split()) == "".join(text.split())
    assert max(len(chunk.replace(" ", "")) for chunk in chunks) <= 120


def classifier(folder, labels):
    save_encoder(folder, positions=64, initializer_range=0.5)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate(labels)))
    model.save_pretrained(folder)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


PAIRS = [(text[: 20 + 9 * number], text[-12:]) for number, text in enumerate(documents(4))]


@pytest.mark.parametrize(
    ("labels", "column"),
    [(["ENTAILMENT", "neutral", "contradiction"], 0), (["contradiction", "neutral", "entailment"], 2)],
)
def test_classifiers_are_asked_as_their_authors_do(tmp_path, labels, column):
    model, tokenizer = classifier(tmp_path, labels)
    ours = EntailmentModel(str(tmp_path), checker_kind(str(tmp_path)), torch.device("cpu")).probabilities(PAIRS)
    expected = [model(**tokenizer(*it, return_tensors="pt")).logits.softmax(-1)[0, column].item() for it in PAIRS]
    assert ours == pytest.approx(expected, abs=1e-5)
    long = {"document": " [SEP] ".join(documents(20)), "prediction": "".join(documents(3)).replace(".", "")}
    assert 0 < checked([long], tmp_path)[0]["support"] < 1  # Neither fits its 64 positions.


def unnamed_classifier(folder, classes, entailed, joined):
    """Train a tiny classifier on the known pairs, given as one joined text or as a pair. Return its own answers."""
    words = sorted({word for pair in KNOWN_PAIRS for text in pair for word in text.lower().rstrip(".").split()})
    vocabulary = {token: number for number, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_labels=classes, initializer_range=0.2, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    texts = [[f"{passage}[SEP]{claim}" for passage, claim in KNOWN_PAIRS]] if joined else zip(*KNOWN_PAIRS, strict=True)
    inputs = tokenizer(*map(list, texts), padding=True, return_tensors="pt")
    labels = torch.tensor([entailed if is_true else (entailed + 1) % classes for is_true in KNOWN_PAIRS.values()])
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(60):
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model(**inputs).logits.softmax(-1)[:, entailed].tolist()


@pytest.mark.parametrize(
    ("classes", "entailed", "joined"), [(2, 0, False), (2, 1, True), (3, 2, False)], ids=["rte", "minicheck", "mnli"]
)
def test_known_pairs_show_which_unnamed_class_is_entailment(tmp_path, classes, entailed, joined):
    expected = unnamed_classifier(tmp_path, classes, entailed, joined)
    model = EntailmentModel(str(tmp_path), checker_kind(str(tmp_path)), torch.device("cpu"))
    assert model.probabilities(list(KNOWN_PAIRS)) == pytest.approx(expected, abs=1e-5)
    assert [probability > 0.5 for probability in expected] == list(KNOWN_PAIRS.values())


def test_an_unnamed_classifier_that_fails_the_known_pairs_is_no_checker(tmp_path):
    classifier(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(GapsumError, match="none of them tells true claims from false ones"):
        checked(ROWS, tmp_path)


@pytest.fixture
def english_checker(tmp_path):
    classifier(tmp_path / "nli", ["entailment", "neutral", "contradiction"])
    return tmp_path / "nli"


@pytest.mark.parametrize("entailment", [0.0, 0.3, 0.499, 0.9])
def test_overlap_never_raises_the_models_probability(english_checker, monkeypatch, entailment):
    monkeypatch.setattr(EntailmentModel, "probabilities", lambda _, pairs: [entailment] * len(pairs))
    claims = ["Profit rose.", "Profit climbed.", "Profit rose in 华为 lately."]
    copy, reworded, unread = checked([{"document": "Profit rose.", "prediction": it} for it in claims], english_checker)
    assert copy["support"] == entailment
    assert reworded["support"] == pytest.approx(entailment * 2 / 3, abs=1e-4)
    assert unread["support"] <= 0.4 * entailment


def test_a_claim_in_other_words_is_looked_for_in_the_whole_document(english_checker, monkeypatch):
    monkeypatch.setattr(
        EntailmentModel, "probabilities", lambda _, pairs: [float("doctor" in text) for text, _ in pairs]
    )
    document = "The committee met again. " * 40 + "A doctor bought cars."
    (row,) = checked([{"document": document, "prediction": "The physician purchased vehicles."}], english_checker)
    assert row["support"] >= 0.5 and "doctor" in row["sentences"][0]["passage"]


UNREADABLE = [
    {"document": "公司利润上升了。", "prediction": "公司利润下降了。"},
    {"document": "Прибыль выросла на 5%.", "prediction": "Profit rose 5%."},
    {"document": PROFIT, "prediction": "Profit rose.\nΤα κέρδη έπεσαν."},
]


def test_unreadable_rows_get_no_support_and_cost_no_other_row(english_checker):
    *refused, read = found = checked([*UNREADABLE, ROWS[2]], english_checker)
    assert [row["support"] for row in refused] == [None] * 3
    assert [row["unchecked"].split()[-1] for row in refused] == ["summary.", "document.", "summary."]
    assert read == checked([ROWS[2]], english_checker)[0]
    result = evaluate(EvaluateSettings(file=found))
    assert (result["support"], result["unchecked"]) == (read["support"], 3)
    assert result == evaluate(EvaluateSettings(file=[*UNREADABLE, ROWS[2]], support=True, checker=english_checker))
    assert checked(found, "words") == checked([*UNREADABLE, ROWS[2]], "words")


def test_a_file_with_no_readable_row_is_refused(english_checker, tmp_path, capsys):
    file = str(write_jsonl(tmp_path / "rows.jsonl", [*UNREADABLE, ROWS[3]]))
    assert main(["factcheck", file, f"--model={english_checker}"]) == 2
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 4 and "multilingual" in printed.err.splitlines()[-1]
    assert main(["evaluate", file, "--support", f"--checker={english_checker}"]) == 2


def test_a_vocabulary_decides_which_scripts_are_read(english_checker):
    known = "公司利润上升下降了"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *known]
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(english_checker)
    assert [row["support"] is None for row in checked(UNREADABLE[:2], english_checker)] == [False, True]
    # A few stray characters in an English vocabulary do not make it read Chinese.
    tokens += [f"word{number}" for number in range(200)]
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(english_checker)
    with pytest.raises(GapsumError, match="cannot read"):
        checked(UNREADABLE[:1], english_checker)


def test_minichecks_t5_is_asked_as_its_authors_do(tmp_path):
    folder = save_with_letters(model := random_seq2seq("t5", rows=220), tmp_path / "MiniCheck-T5")
    ours = EntailmentModel(str(folder), checker_kind(str(folder)), torch.device("cpu")).probabilities(PAIRS)
    for (passage, claim), found in zip(PAIRS, ours, strict=True):
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(
            f"predict: {passage}</s>{claim}", return_tensors="pt"
        )
        logits = model(input_ids=inputs.input_ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        assert found == pytest.approx(logits[[3, 209]].softmax(0)[1].item(), abs=1e-4)


def test_another_classifier_is_no_checker(tmp_path):
    classifier(tmp_path, ["negative", "positive"])
    with pytest.raises(GapsumError, match=r"none of its classes \(negative, positive\)"):
        checked(ROWS, tmp_path)


def test_a_t5_that_answers_no_questions_is_no_checker(tmp_path):
    with pytest.raises(GapsumError, match="is no checker"):
        checked(ROWS, save_with_letters(random_seq2seq("t5"), tmp_path))


def test_only_whole_words_are_marked():
    (row,) = checked([{"document": "Они придут. 天气很好。", "prediction": "Они и придут 天雨"}])
    assert [text for text, kind in mark_absent_words(row["sentences"][0]) if kind] == ["и", "天雨"]


@pytest.mark.realdata
@pytest.mark.parametrize("model", [None, "cross-encoder/nli-deberta-v3-small"])
def test_real_checkers_tell_true_from_false_also_at_the_end_of_a_long_document(model):
    long = "The committee met again on Tuesday and talked about the weather. " * 40 + "The doctor bought a new car."
    pairs = [(PROFIT, "Profit rose."), (long, "The physician purchased a car.")]
    pairs += [
        (PROFIT, ROWS[0]["prediction"]),
        (PROFIT, "Profit did not rise."),
        (PROFIT, "Profit fell 5% to 10 million."),
    ]
    found = checked([{"document": document, "prediction": claim} for document, claim in pairs], model)
    assert [row["support"] >= 0.5 for row in found] == [True, True, False, False, False]
    assert "new car" in found[1]["sentences"][0]["passage"]


def test_evaluate_describes_rows_without_references(tmp_path, capsys):
    supports, file = [row["support"] for row in checked(ROWS)], str(write_jsonl(tmp_path / "rows.jsonl", ROWS))
    result = evaluate(EvaluateSettings(file=file, support=True, checker="words"))
    assert result == evaluate(EvaluateSettings(file=checked(ROWS)))
    assert (result["count"], result["unlabelled"], "rouge1" in result) == (4, 4, False)
    assert result["support"] == pytest.approx(sum(supports) / 4)
    assert result["analyses"]["predictions"]["unsupported"] == 75
    assert result["analyses"]["predictions"]["absent_numbers"] == pytest.approx(100 / 3)
    mixed = evaluate(EvaluateSettings(file=[ROWS[0] | {"reference": "Profit fell."}, *ROWS[1:]]))
    assert (mixed["count"], mixed["unlabelled"], mixed["rouge1"]) == (1, 3, pytest.approx(50))
    assert mixed["analyses"]["documents"] == 4
    assert main(["evaluate", file]) == 0
    printed = capsys.readouterr()
    assert "Novel words" in printed.out and "ROUGE" not in printed.out and "no ROUGE" in printed.err
    assert main(["evaluate", file, "--against", file]) == main(["evaluate", file, "--reference-field=gold"]) == 2


def test_the_report_marks_the_doubtful_words_of_the_least_supported(tmp_path, capsys):
    assert main(["factcheck", str(write_jsonl(tmp_path / "rows.jsonl", ROWS)), "--model=words"]) == 0
    printed = capsys.readouterr()
    assert "3 of 4 summaries" in printed.err
    file = write_jsonl(tmp_path / "checked.jsonl", [json.loads(line) for line in printed.out.splitlines()][::-1])
    assert main(["report", str(file), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert 'Profit <mark class="word">fell</mark> <mark class="fact">10%</mark> to <mark class="fact">5 million' in page
    assert page.index("Document a") < page.index("Document b") < page.index("Document c")
    assert "<b>" not in page and "Document d" not in page
    assert page.index("Sentence 2 of 2") < page.index("Sentence 1 of 2")
