"""Claims that have their document's words and still say something else."""

import pytest

from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.mentions import Mentions
from finetune.evaluation.support.stance import changed_stance

# What the document has, what the summary makes of it, and the number that is reported.
CHANGED_NUMBERS = [
    ("€12 million", "$12 million", "$12 million"),
    ("12 million euros", "12 million dollars", "12 million dollars"),
    ("EUR 12m", "USD 12m", "USD 12m"),
    ("12 €", "£ 12", "£ 12"),
    ("C$12", "US$12", "US$12"),
    ("₦12", "₹12", "₹12"),
    ("12 million", "$12 million", "$12 million"),
    ("50 cents", "$50", "$50"),
    ("€5 to 10 million", "$10 million", "$10 million"),
    ("-3.2%", "3.2%", "3.2%"),
    ("3.2%", "-3.2%", "-3.2%"),
    ("\u20113.2%", "3.2%", "3.2%"),
    ("−3.2%", "+3.2%", "+3.2%"),
    ("(–0.4)", "(0.4)", "0.4"),
    ("minus five degrees", "five degrees", "five"),
    ("-$5m", "$5m", "$5m"),
    ("$-5m", "$5m", "$5m"),
    ("为-3.2%", "为3.2%", "3.2%"),
    ("down to 3%", "-3%", "-3%"),
    ("< 65", "> 65", "> 65"),
    ("p<0.05", "p>0.05", ">0.05"),
    ("p < 0.05", "p = 0.05", "0.05"),
    ("≥65", "≤65", "≤65"),
    (">= 65", "> 65", "> 65"),
    ("<= 65", "< 65", "< 65"),
    ("65", "> 65", "> 65"),
    ("under 65", "over 65", "over 65"),
    ("under-21s", "over-21s", "over-21"),
    ("65 or older", "65 or younger", "65 or younger"),
    ("at least $40", "at most $40", "at most $40"),
    ("more than forty", "no more than forty", "no more than forty"),
    ("fewer than 40", "more than 40", "more than 40"),
    ("up to 200", "200", "200"),
]
SAME_NUMBERS = [
    ("€12 million", "12 million euros"),
    ("US$12m", "$ 12 million"),
    ("$12 million", "12 million"),
    ("in $: 12", "$12"),
    ("12 lb", "12 pounds"),
    ("−3.2%", "minus 3.2 per cent"),
    ("-3.2%", "down 3.2%"),
    ("a fall of 3.2%", "-3.2%"),
    ("-3.2%", "- 3.2%"),
    ("28-24", "28 - 24"),
    ("5-10%", "10%"),
    ("COVID-19", "Covid 19"),
    ("a crowd --300 people", "300"),
    ("<b>65</b>", "65"),
    ("3 -> 65", "65"),
    ("< 65", "younger than 65"),
    ("≥ 65", "65 or older"),
    ("65+", "at least 65"),
    ("more than 100", "over 100"),
    ("more than 100", "100"),
    ("in 5 years", "over 5 years"),
    ("a takeover 5", "5"),
    ("tenors 5", "5"),
]


def absent_numbers(document, summary):
    mentions = Mentions(f"The figure was {document} that year.")
    return [text for text, is_there in mentions.numbers(f"The figure was {summary} that year.") if not is_there]


@pytest.mark.parametrize(("document", "summary", "absent"), CHANGED_NUMBERS)
def test_another_sign_currency_or_comparator_makes_another_number(document, summary, absent):
    assert absent_numbers(document, summary) == [absent]


@pytest.mark.parametrize(("document", "summary"), SAME_NUMBERS)
def test_another_spelling_makes_no_other_number(document, summary):
    assert absent_numbers(document, summary) == []


@pytest.mark.parametrize(
    ("passage", "claim", "changed"),
    [
        ("The plant may close next year.", "The plant will close next year.", ["certainty"]),
        ("This may close the plant.", "This will close the plant.", ["certainty"]),
        ("The firm may report a loss.", "The firm will report a loss.", ["certainty"]),
        ("The drug might cause cancer.", "The drug causes cancer.", ["certainty"]),
        ("Police said the man allegedly stole the car.", "The man stole the car.", ["certainty"]),
        ("The firm plans to cut 200 jobs.", "The firm cut 200 jobs.", ["certainty"]),
        ("He is accused of taking bribes.", "He is taking bribes.", ["certainty"]),
        ("It is unclear whether the plant will close.", "The plant will close.", ["certainty"]),
        ("If the vote fails, the plant will close.", "The plant will close.", ["certainty"]),
        ("The plant will close if the vote fails.", "The plant will close.", ["certainty"]),
        ("It is false that the mayor took bribes.", "The mayor took bribes.", ["negation"]),
        ("It isn't true that the mayor took bribes.", "The mayor took bribes.", ["negation"]),
        ("It is wrong to say that the mayor took bribes.", "The mayor took bribes.", ["negation"]),
        ("It is false that the U.S. army took bribes.", "The U.S. army took bribes.", ["negation"]),
        ("It is false that, in 2020, Dr. Smith took bribes.", "Dr. Smith took bribes.", ["negation"]),
        ("It is false that he took bribes, but the mayor resigned today.", "The mayor resigned today.", []),
        ("It is false that the mayor took bribes.", "The mayor did not take bribes.", []),
        ("It is not true that the mayor took bribes.", "The mayor took bribes.", ["negation"]),
        ("The story that the mayor took bribes is untrue.", "The mayor took bribes.", ["negation"]),
        ("The mayor denied that he took bribes.", "The mayor took bribes.", ["negation"]),
        ("There is no evidence that the drug works.", "The drug works.", ["negation"]),
        ("The board didn’t approve the deal.", "The board did approve the deal.", ["negation"]),
        ("The board approved the deal.", "The board never approved the deal.", ["negation"]),
        ("The plant may close next year.", "The plant could close next year.", []),
        ("The plant will close next year.", "The plant may close next year.", []),
        ("The firm plans to cut 200 jobs.", "The firm has a plan for cutting 200 jobs.", []),
        ("If the vote fails, the plant will close.", "The plant will close if the vote fails.", []),
        ("The mayor could not attend.", "The mayor did not attend.", []),
        ("Theresa May closed the plant in may.", "Theresa closed the plant.", []),
        ("The board failed to approve the deal.", "The board did not approve the deal.", []),
        ("The board approved the deal, but the bank did not.", "The board approved the deal.", []),
        ("The board approved the deal without a vote.", "The board approved the deal.", []),
        ("The board not only approved the deal.", "The board approved the deal.", []),
        ("The board did not approve the deal. Then the board approved the deal.", "The board approved the deal.", []),
    ],
)
def test_negations_and_hedges_are_compared(passage, claim, changed):
    assert changed_stance(claim, passage) == changed


NEAR_COPIES = [
    ("The firm paid €12 million for the site.", "The firm paid $12 million for the site."),
    ("Growth was -3.2% in the spring.", "Growth was 3.2% in the spring."),
    ("Patients aged < 65 were enrolled.", "Patients aged > 65 were enrolled."),
    ("The bank lent €12 million to the club. The city gave $12 million.", "The bank lent $12 million to the club."),
    ("The plant in Leeds may close next year.", "The plant in Leeds will close next year."),
    ("It is false that the mayor took bribes.", "The mayor took bribes."),
    ("Police said the man allegedly stole the car.", "The man stole the car."),
]


@pytest.mark.parametrize("name", ["words", pytest.param(None, marks=pytest.mark.realdata)])
def test_false_near_copies_fail_and_true_copies_pass(name):
    checker = Checker(name)
    assert [found["support"] < 0.5 for found in checker.check(NEAR_COPIES)] == [True] * len(NEAR_COPIES)
    copies = [(document, document) for document, _ in NEAR_COPIES]
    assert [found["support"] > 0.5 for found in checker.check(copies)] == [True] * len(copies)
