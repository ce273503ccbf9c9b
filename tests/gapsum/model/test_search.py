import itertools
import random

import pytest
import torch
from seq2seq_folders import BEGIN, END, PAD, generated, random_seq2seq
from table_steps import TableSteps

from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.network import PegasusSpec
from gapsum.model.search.beams import beam_search
from gapsum.model.search.decoding import Decoding
from gapsum.model.search.next_token import _blockwise_top_k
from gapsum.model.stock.unpadded import wrap_transformers_model

_rng = random.Random(0)
SOURCES = [[_rng.randrange(3, 60) for _ in range(length)] + [END] for length in (30, 2, 11, 17, 5, 23, 8, 14)]

# What `generate` is given. Its lengths count the start token.
CASES = [
    {"num_beams": 1},
    {"num_beams": 1, "min_length": 6, "no_repeat_ngram_size": 2, "forced_eos_token_id": END},
    {"num_beams": 3, "length_penalty": 1.0, "early_stopping": False},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": False},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 5, "length_penalty": -0.5, "early_stopping": "never", "min_length": 4, "no_repeat_ngram_size": 1},
    {"num_beams": 2, "length_penalty": 0.8, "early_stopping": False, "eos_token_id": [END, 7, 20]},
    {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 7, "no_repeat_ngram_size": 3}
    | {"forced_bos_token_id": BEGIN, "forced_eos_token_id": END},
]


def search_like(case, target_tokens):
    return Decoding(
        start_token=PAD,
        end_tokens=tuple(case.get("eos_token_id", [END])),
        target_tokens=target_tokens,
        min_tokens=case.get("min_length", 1) - 1,
        beams=case["num_beams"],
        alpha=case.get("length_penalty", 1.0),
        length_penalty="transformers",
        early_stopping=case.get("early_stopping", False),
        blocked_ngram=case.get("no_repeat_ngram_size", 0),
        forced_first=case.get("forced_bos_token_id"),
        forced_last=case.get("forced_eos_token_id"),
    )


# m2m_100 stands for the kinds whose beams do not share the source.
@pytest.mark.parametrize("kind", ["pegasus", "bart", "t5", "mbart", "marian", "mt5", "m2m_100"])
def test_search_equals_generate(kind, tmp_path):
    model = random_seq2seq(kind, eagerness=2.0)
    if kind == "pegasus":
        model.save_pretrained(tmp_path)
        ours = PegasusSpec(PegasusArchitecture.from_config(model.config.to_dict(), ""), str(tmp_path)).network()
    lengths = set()
    for case in CASES if kind in ("pegasus", "bart", "t5") else CASES[1::3] + CASES[-1:]:
        with torch.inference_mode():
            steps = (ours if kind == "pegasus" else wrap_transformers_model(model)).steps(SOURCES)
            outputs = beam_search(steps, len(SOURCES), search_like(case, 14))
        assert outputs == generated(model, SOURCES, max_length=15, **case), case
        lengths |= set(map(len, outputs))
    assert len(lengths) >= 3  # So documents did leave the batch early.


def brute_force(document, alpha, most):
    def score(tokens):
        total = sum(
            TableSteps.after((document, PAD, *tokens[:at])).log_softmax(0)[token] for at, token in enumerate(tokens)
        )
        return total / ((5 + len(tokens)) / 6) ** alpha

    bodies = [body for length in range(most + 1) for body in itertools.product((0, 2, 3), repeat=length)]
    return list(max(bodies, key=lambda body: score(body if len(body) == most else (*body, END))))


def test_paper_penalty_finds_what_brute_force_finds():
    found = []
    for alpha in (0.0, 0.8, 3.0):
        search = Decoding(start_token=PAD, end_tokens=(END,), target_tokens=4, beams=108, alpha=alpha)
        found.append(beam_search(TableSteps(12), 12, search))
        assert found[-1] == [brute_force(document, alpha, 4) for document in range(12)]
    assert found[0] != found[1] != found[2]


@pytest.mark.parametrize("stopping", [True, False, "never"])
def test_finished_documents_cost_nothing_more(stopping):
    steps = TableSteps(20)
    unpenalized = {"alpha": 0.0, "length_penalty": "transformers", "early_stopping": stopping}
    search = Decoding(start_token=PAD, end_tokens=(END,), target_tokens=50, beams=2, **unpenalized)
    beam_search(steps, 20, search)
    assert steps.widths[0] == 20 and steps.widths[-1] <= 10 and len(steps.widths) < 20


def test_output_ends_where_every_token_is_blocked():
    search = Decoding(
        start_token=PAD, end_tokens=(END,), target_tokens=9, min_tokens=8, beams=3, alpha=0.0, blocked_ngram=1
    )
    assert [sorted(output) for output in beam_search(TableSteps(2), 2, search)] == [[2, 3], [2, 3]]


@pytest.mark.parametrize("size", [5, 1024, 5000])
def test_top_equals_topk(size):
    values = torch.randn(6, size, generator=torch.Generator().manual_seed(0))
    values[0, -1] += 10
    values[1, :4] += 10
    for ours, theirs in zip(_blockwise_top_k(values, 4), values.topk(4), strict=True):
        assert torch.equal(ours, theirs)
