import pytest
from rouge_score.rouge_scorer import RougeScorer
from seq2seq_folders import random_seq2seq, save_with_letters
from small_models import TEXTS

from finetune import FactcheckSettings, Summarizer, SummarizeSettings, factcheck, summarize
from finetune.evaluation.support.checker import Checker
from finetune.models.summary import Summary
from finetune.summarizing.reranking import rerank_by_consensus, rerank_by_support
from gapsum import GapsumError

ROWS = [{"document": text} for text in [*TEXTS[:3], ""]]


def summary_among(*texts):
    return Summary(
        texts[0], extra_fields={"candidates": [{"prediction": it, "hit_length_limit": False} for it in texts]}
    )


def test_consensus_is_the_mean_rouge_against_the_others_and_duplicates_vote():
    texts = ["a dog barks", "the cat sat down", "the cat sat", "rain", "rain", "rain", "rain"]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    few, many = rerank_by_consensus([summary_among(*texts[:4]), summary_among(*texts)], "en")
    assert (few.text, many.text) == ("the cat sat down", "rain")
    expected = sum(it.fmeasure for other in texts[:1] + texts[2:4] for it in scorer.score(other, texts[1]).values()) / 9
    assert few.extra_fields["candidates"][1]["consensus"] == pytest.approx(expected, abs=1e-4)


def test_support_passes_over_an_invention_and_an_empty_candidate():
    candidates = summary_among("Sales rose 9%.", "", "Sales rose 5%.", "Sales rose 5% in May.")
    (chosen,) = rerank_by_support([("Sales rose 5% in May.", candidates)], Checker("words"))
    assert (chosen.text, chosen.extra_fields["support"]) == ("Sales rose 5%.", 1.0)


def test_of_candidates_that_the_checker_cannot_read_the_likeliest_stays(tmp_path):
    checker = Checker(str(save_with_letters(random_seq2seq("t5"), tmp_path / "flan")))
    (chosen,) = rerank_by_support([("利润上升了。", summary_among("利润上升。", "", "利润下降。"))], checker)
    assert (chosen.text, chosen.extra_fields["support"]) == ("利润上升。", None)
    assert "cannot read" in chosen.extra_fields["unchecked"]


@pytest.mark.parametrize("search", [{"group_beams": 2}, {"temperature": 1.0, "two_stage": True, "input_tokens": 8}])
def test_rows_hold_their_candidates_and_the_chosen_one(pegasus, search):
    def made(**more):
        return list(summarize(SummarizeSettings(model=pegasus, file=ROWS, candidates=4, **search, **more)))

    likeliest, supported = made(choose="likelihood"), made(choose="support", checker="words")
    assert [len(row.get("candidates", ())) for row in likeliest] == [4, 4, 4, 0]
    assert all(row["prediction"] == row["candidates"][0]["prediction"] for row in likeliest[:3])
    assert list(factcheck(FactcheckSettings(file=supported, model="words"))) == supported
    agreed = [row["prediction"] for row in made(choose="consensus")]
    assert Summarizer(pegasus)(ROWS, candidates=4, **search) == [row["prediction"] for row in made()] == agreed


def test_one_group_is_the_usual_search_and_a_seed_decides_the_samples(pegasus):
    summarizer = Summarizer(pegasus)
    assert summarizer(TEXTS, candidates=1, group_beams=3) == summarizer(TEXTS, beams=3)
    first, again, other = (summarizer(TEXTS, candidates=1, temperature=1.0, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"choose": "support"}, "Give --candidates"),
        ({"temperature": 0.7}, "Give --candidates"),
        ({"candidates": 2, "beams": 4}, "--group-beams"),
        ({"candidates": 2, "temperature": 1, "diversity": 2}, "Give one of them"),
        ({"candidates": 2, "checker": "words"}, "--choose support"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(pegasus, given, cause):
    with pytest.raises(GapsumError, match=cause):
        Summarizer(pegasus, **given)
