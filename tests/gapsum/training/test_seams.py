"""A task of its own with two terms and two optimizers needs no change to the loop. The judge is plain torch."""

import dataclasses

import pytest
import torch
from tiny import losses
from torch import nn
from transformers import Adafactor

from gapsum.model.batches.packing import TensorDataclass
from gapsum.model.memory import MemoryFootprint
from gapsum.training.defaults import USUAL_TRAINING
from gapsum.training.job import TrainingJob
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.runner import run_job
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import LossTerm, ParameterGroup, RankBatch, Task, ValidationResult

STEPS = 5


@dataclasses.dataclass(frozen=True)
class Batch(TensorDataclass):
    rows: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Halving:
    def learning_rate(self, step):
        return 0.1 / 2**step


class TwoTerms(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, batch):
        hidden = self.body(batch.rows)
        return torch.stack([(self.head(hidden) - 1).square().sum(), hidden[batch.rows[:, 0] > 0].abs().sum()])


def rows_of(step):
    return torch.randn(7 + step, 4, generator=torch.Generator().manual_seed(step))


def divisors_of(rows):
    return len(rows), int((rows[:, 0] > 0).sum())


class OwnTask(Task):
    tokenizer_fingerprint, validate_every, footprint = "", 100, MemoryFootprint(51, 6, 1, 6, 6, 0)
    terms = LossTerm("fit"), LossTerm("size", weight=0.25)

    def build_model(self, resuming):
        return TwoTerms()

    def parameter_groups(self, model):
        body, head = (dict(part.named_parameters(name)) for name, part in model.named_children())
        return [
            ParameterGroup(body, InverseSqrtSchedule(0.05)),
            ParameterGroup(head, Halving(), "head", optimizer="adamw"),
        ]

    def load_batch(self, step, world, budget):
        rows = rows_of(step)
        return RankBatch([Batch(part) for part in rows.split(3)], divisors_of(rows), {"tokens": len(rows)}, flops=1)

    def filler(self):
        return Batch(torch.empty(0, 4))

    def validate(self, model, world, budget):
        return ValidationResult({})

    def export(self, weights, folder):
        pass


class OwnJob(TrainingJob):
    def make_task(self, run):
        return OwnTask()


def judged():
    model, history = TwoTerms(), []
    body = Adafactor(model.body.parameters(), lr=0.05, relative_step=False)
    head = torch.optim.AdamW(model.head.parameters(), weight_decay=0)
    for step in range(1, STEPS + 1):
        fit, size = model(Batch(rows_of(step))) / torch.tensor(divisors_of(rows_of(step)))
        (loss := fit + 0.25 * size).backward()
        head.param_groups[0]["lr"] = Halving().learning_rate(step)
        for optimizer in (body, head):
            optimizer.step()
            optimizer.zero_grad()
        history.append({"loss": loss.item(), "loss_fit": fit.item(), "loss_size": size.item()})
    return history


@pytest.mark.parametrize("stage", [0, 2])
def test_terms_have_their_own_divisors_and_groups_their_own_optimizers_also_after_resuming(tmp_path, stage):
    shared = {"batch_size": 1, "optimizer": "adafactor", "learning_rate": 0, "log_every": 1, "processes": 1}
    for steps in (2, STEPS):
        settings = TrainingSettings(out=tmp_path, steps=steps, zero_stage=stage, **shared, **USUAL_TRAINING)
        run_job(OwnJob("own", settings, {}))
    for key in ("loss", "loss_fit", "loss_size"):
        assert losses(tmp_path, key) == pytest.approx([line[key] for line in judged()], rel=1e-5)
    assert losses(tmp_path, "learning_rate") == [0.05] * STEPS
    assert losses(tmp_path, "head_learning_rate") == [0.1 / 2**step for step in range(1, STEPS + 1)]
