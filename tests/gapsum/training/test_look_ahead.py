"""What the look-ahead announces, and when each result arrives."""

import contextlib
import types

import pytest
import torch

from gapsum import GapsumError
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.look_ahead import STEPS_AHEAD, LookAhead, RankStatus, StepOutput
from gapsum.training.task import LossTerm, RankBatch

UNREADABLE_STEP = 6


def load_batch(step, world, budget):
    if step == UNREADABLE_STEP:
        raise GapsumError("a shard is damaged")
    return RankBatch([None] * step, (10 * step, 0), {"tokens": 100 * step, "gaps": 7}, flops=1000.0 * step)


@pytest.fixture
def look_ahead():
    task = types.SimpleNamespace(terms=(LossTerm("fit", 0.5), LossTerm("absent")), load_batch=load_batch)
    with contextlib.closing(LookAhead(task, World(RankInfo(), torch.device("cpu")), None, range(1, 9))) as look_ahead:
        for _ in range(STEPS_AHEAD):
            look_ahead.send(None, 0, RankStatus)
        yield look_ahead


def take_step(look_ahead, step, **status):
    pending = look_ahead.receive()
    loss_sums = torch.tensor([40.0 * step, 0], dtype=torch.float64)
    output = StepOutput(step, pending.batch.result(), loss_sums, torch.tensor(9.0), torch.tensor(2.0))
    look_ahead.send(output, 5000, lambda: RankStatus(**status))
    return pending


def test_a_step_is_announced_with_its_own_counts_and_the_result_of_the_step_before_last(look_ahead):
    first, second, third = (take_step(look_ahead, step) for step in (1, 2, 3))
    assert first.earlier_result is second.earlier_result is None
    assert (third.global_divisors, third.max_micro_batches) == ([30, 0], 3)
    result = third.earlier_result
    assert (result.step, result.loss, result.term_means, result.term_divisors) == (1, 2, [4, 0], [10, 0])
    assert (result.gradient_norm, result.skipped_steps, result.peak_memory_bytes) == (3, 2, 5000)
    assert (result.counts, result.flops) == ({"tokens": 100, "gaps": 7}, 1000)


def test_each_result_is_given_once(look_ahead):
    for step in (1, 2):
        take_step(look_ahead, step)
    assert [result.step for result in look_ahead.wait_for_results()] == [1, 2]
    assert list(look_ahead.wait_for_results()) == []
    assert take_step(look_ahead, 3).earlier_result is None


def test_a_request_to_stop_takes_effect_after_one_more_step(look_ahead):
    take_step(look_ahead, 1, wants_to_stop=True)
    assert [take_step(look_ahead, step).status.wants_to_stop for step in (2, 3)] == [False, True]


def test_a_save_cancels_only_the_earlier_requests_about_saving(look_ahead):
    asked = {"wants_to_stop": True, "wants_to_save": True, "has_flushed_checkpoint": True}
    take_step(look_ahead, 1, **asked)
    look_ahead.cancel_save_requests()
    take_step(look_ahead, 2, **asked)
    assert take_step(look_ahead, 3).status == RankStatus(wants_to_stop=True)
    assert take_step(look_ahead, 4).status == RankStatus(**asked)


def test_a_batch_that_cannot_be_loaded_fails_its_own_step_and_no_earlier_one(look_ahead):
    assert not any(take_step(look_ahead, step).status.has_failed for step in range(1, UNREADABLE_STEP))
    pending = look_ahead.receive()
    assert pending.status.has_failed
    with pytest.raises(GapsumError, match="a shard is damaged"):
        pending.batch.result()
