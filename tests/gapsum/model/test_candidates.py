import collections
import math

import pytest
import torch
from seq2seq_folders import BEGIN, END, PAD, random_seq2seq
from table_steps import TableSteps

from gapsum.model.search.candidates import generate_candidates
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.stock.unpadded import wrap_transformers_model

SOURCES = [[5, 9, 30, 7, END], [8, END], [40, 41, 3, 3, 17, 22, 9, END]]


def gains_after(document, tokens):
    return TableSteps.after((document, PAD, *tokens)).log_softmax(0).tolist()


def diverse_by_hand(document, variety, most):
    """Every continuation of every beam, and no early end. A beam is (score, tokens)."""
    groups, ended = [[(0.0, ())] for _ in range(variety.count)], [[] for _ in range(variety.count)]
    for length in range(1, most + 1):
        taken = collections.Counter()
        for number, beams in enumerate(groups):
            options = [
                (score + gain - variety.diversity * taken[token], (*tokens, token))
                for score, tokens in beams
                for token, gain in enumerate(gains_after(document, tokens))
            ]
            options.sort(reverse=True)
            top = options[: variety.group_beams]
            ended[number] += [it for it in top if it[1][-1] == END or length == most]
            groups[number] = [it for it in (top if variety.group_beams == 1 else options) if it[1][-1] != END]
            del groups[number][variety.group_beams :]
            # Without a length penalty, a group whose best has ended can find no better.
            if ended[number] and groups[number] and groups[number][0][0] <= max(ended[number])[0]:
                counted, groups[number] = groups[number], []
            else:
                counted = groups[number]
            taken.update(tokens[-1] for _, tokens in counted)
    return [[token for token in max(each)[1] if token != END] for each in ended]


@pytest.mark.parametrize(
    "variety", [CandidateSearch(4), CandidateSearch(3, diversity=0.0), CandidateSearch(3, group_beams=2, diversity=0.7)]
)
def test_diverse_beams_equal_a_search_by_hand(variety):
    search = Decoding(start_token=PAD, end_tokens=(END,), target_tokens=5, alpha=0.0)
    found = generate_candidates(TableSteps(20), [[]] * 20, search, variety)
    assert [[it.tokens for it in each] for each in found] == [diverse_by_hand(it, variety, 5) for it in range(20)]
    assert (max(len({tuple(it.tokens) for it in each}) for each in found) > 1) == bool(variety.diversity)


def test_samples_are_as_frequent_as_their_probabilities_at_the_temperature():
    search = Decoding(start_token=PAD, end_tokens=(END,), target_tokens=2, min_tokens=2)
    (found,) = generate_candidates(TableSteps(1), [[7]], search, CandidateSearch(4000, temperature=2.0))
    counts = collections.Counter(tuple(it.tokens) for it in found)

    def chance(tokens, token):
        weights = [math.exp(gain / 2) * (other != END) for other, gain in enumerate(gains_after(0, tokens))]
        return weights[token] / sum(weights)

    for first in range(4):
        for second in range(4):
            expected = chance((), first) * chance((first,), second)
            assert counts[first, second] / 4000 == pytest.approx(expected, abs=4 * math.sqrt(expected / 4000))


@pytest.mark.parametrize("kind", ["t5", "pegasus"])
@pytest.mark.parametrize("variety", [CandidateSearch(3, group_beams=2), CandidateSearch(4, temperature=0.9)])
def test_log_probabilities_are_the_models_whatever_the_batch(kind, variety):
    model = random_seq2seq(kind, eagerness=2.0)
    search = Decoding(
        start_token=PAD, end_tokens=(END,), target_tokens=9, alpha=0.8, forced_first=BEGIN, blocked_ngram=2
    )
    with torch.inference_mode():
        together, alone = (
            generate_candidates(wrap_transformers_model(model).steps(it), it, search, variety)
            for it in (SOURCES, SOURCES[1:2])
        )
    assert [it.tokens for it in alone[0]] == [it.tokens for it in together[1]]
    for source, outputs in zip(SOURCES, together, strict=True):
        for output in outputs:
            labels = torch.tensor([[*output.tokens, END][:9]])
            gains = model(input_ids=torch.tensor([source]), labels=labels).logits.log_softmax(-1)
            expected = gains.gather(2, labels[..., None])[0, 1:].sum().item()  # The first is forced.
            assert output.log_probability == pytest.approx(expected, abs=1e-3)
            assert output.likelihood == pytest.approx(expected / search.length_divisor(labels.shape[1]), abs=1e-3)
