"""The model of a step against sums done by hand, and `gapsum plan` on top of it."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cluster import PlanSettings, plan
from cluster.planning import exchange_time
from cluster.planning import step_time as planning_step_time
from cluster.planning.micro_batch_time import DeviceRates, micro_batch_work
from cluster.planning.step_time import RankRates, Workload, step_time
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.doctor.report import DoctorReport, RankReport, RankSpeed
from gapsum.model.memory import HardwareLayout
from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training.optim import muon

LARGE = PegasusArchitecture.symmetric(96_103, *SIZES["large"])
PARAMETERS, TABLE = 568_699_904, 96_103 * 1024
EXAMPLE_FLOPS = LARGE.training_flops(214, 126)
DEVICE = DeviceRates(matmul_flops=6e14, attention_flops=1e14, memory_bytes=2e12, kernels=5e5)
RATES = RankRates(DEVICE, bus_within_node=4e11, bus_across_nodes=1e10)
HOP, BUCKET, BUCKETS = 2e-6, 48 * 2**20, 11
# Divided by examples, so that every count is a round one.
EVEN = Workload(LARGE, 8192, 214, 126, compiled=True)
PRETRAIN = ("pretrain", "missing", "--out=o", "--preset=large")


@pytest.fixture
def round_figures(monkeypatch):
    figures = {"UPDATE_BYTES": 32, "UPDATE_KERNELS": 100, "HOST_STEP": 0.01}
    figures |= {"HOST_TEAM_EXAMPLE": 1e-4, "HOST_OWN_EXAMPLE": 5e-5}
    figures |= {"HOST_REPLAYED": 0.001, "HOST_COMPILED": 0.1, "HOST_EAGER": 0.16, "HOST_STAGE_2": 0.2}
    figures |= {"HOST_STAGE_3": 1.0}
    for name, value in (figures | {"TEAM_EXAMPLES": 256, "TEAM_SPREAD": 0.2, "SHAPE_MARGIN": 2}).items():
        monkeypatch.setattr(planning_step_time, name, value)
    for name, value in {"BACKWARD_SHARE": 0.5, "HOP_SECONDS": HOP, "SMALL_COLLECTIVES": 3}.items():
        monkeypatch.setattr(exchange_time, name, value)


def step(ranks, stage, work=EVEN, nodes=1, rates=RATES, optimizer="adafactor"):
    """A pass holds 64 examples."""
    layout = HardwareLayout("cuda", 80 << 30, ranks, stage, True, False, False, optimizer)
    return step_time(work, layout, nodes, 21760, rates)


def pass_seconds(examples):
    """The rehearsal's test holds the counted bytes and kernels to what a real pass launches."""
    counted = micro_batch_work(LARGE, 214, 126, examples * 340, compiled=True)
    attention = 6 * 16 * 1024 * (2 * 214**2 + 126**2 + 2 * 126 * 214)
    arithmetic = examples * ((EXAMPLE_FLOPS - attention) / 6e14 + attention / 1e14)
    return arithmetic + counted.element_wise_bytes / 2e12 + counted.kernels * 2e-6


def planned(*flags, **settings):
    (row,) = plan(PlanSettings(command=(*PRETRAIN, *flags), **settings))["stages"]
    return row


def test_a_step_on_one_node_equals_the_sum_by_hand(round_figures):
    found = step(8, 1)
    device = 16 * pass_seconds(64) + (32 / 8 + 4) * PARAMETERS / 2e12 + 100 * 2e-6
    # Half a pass hides all but the first two buckets, which are reduced in fp32 and gathered in bf16.
    exchange = (4 + 2) * (TABLE + BUCKET) * 7 / 8 / 4e11 + 2 * 2 * 7 * HOP + 3 * 2 * 3 * HOP
    assert dataclasses.astuple(found) == pytest.approx((16, 0, device, 0.026, exchange))
    assert found.seconds == pytest.approx(device + exchange)


def test_a_slow_network_shows_in_each_stage_as_often_as_it_exchanges(round_figures):
    def around(numbers, bytes_each, collectives):
        return bytes_each * numbers * 63 / 64 / 1e10 + collectives * 63 * HOP

    scattering, gathering = around(PARAMETERS, 4, BUCKETS), around(PARAMETERS, 2, BUCKETS)
    hidden, small = pass_seconds(64) / 2, 3 * 2 * 6 * HOP
    expected = [2 * scattering - hidden, (scattering - hidden) + (gathering - hidden)]
    expected.append(2 * (2 * scattering - 0.1) + gathering)
    # Stage 3's host is so slow that all but the first two buckets hide behind it.
    expected.append(2 * 2 * around(TABLE + BUCKET, 4, 2) + 4 * gathering)
    assert [step(64, stage, nodes=8).exchange_seconds - small for stage in range(4)] == pytest.approx(expected)
    assert step(1, 0).exchange_seconds == 0


def test_muon_adds_the_matmuls_that_torch_counts_and_an_exchange(round_figures):
    with torch.device("meta"):
        matrices = muon.hidden_matrices(PegasusNetwork(LARGE))
    flops = []
    for matrix in matrices:
        with FlopCounterMode(display=False) as counter:
            muon._orthogonalize_and_scale(matrix.detach()[None])
        flops.append(counter.get_total_flops())
    for ranks, busiest in ((8, sum(flops) / 8), (1024, max(flops))):
        plain, with_muon = step(ranks, 1), step(ranks, 1, optimizer="muon")
        assert with_muon.device_seconds - plain.device_seconds == pytest.approx(busiest / 6e14)
        assert with_muon.exchange_seconds > plain.exchange_seconds


def test_without_graphs_the_host_bounds_a_small_share(round_figures):
    found = step(256, 1, rates=dataclasses.replace(RATES, has_graphs=False))
    assert found.device_seconds < 0.07
    assert found.seconds - found.exchange_seconds == pytest.approx(0.11)
    half = dataclasses.replace(EVEN, shape=PegasusArchitecture.symmetric(96_103, 8, 1024, 4096, 16), compiled=False)
    assert step(256, 1, half).host_seconds == pytest.approx(0.08 + 0.01)


@pytest.mark.parametrize(("ranks", "teams"), [(8, 8), (256, 32)])
def test_imbalance_is_near_that_of_drawn_teams(round_figures, ranks, teams):
    work = dataclasses.replace(EVEN, compiled=False, longest_example=768)
    sums = np.random.default_rng(0).normal(1, 0.2, (200, teams, 8192 // teams)).mean(2)
    drawn, found = (sums.max(1) - 1).mean(), step(ranks, 1, work)
    assert drawn < found.imbalance < 1.6 * drawn
    static = step(ranks, 1, dataclasses.replace(work, compiled=True))
    assert static.imbalance - found.imbalance == pytest.approx(2 * sums.std(), rel=0.1)
    loading = 8192 / teams * 1e-4 + 8192 / ranks * 5e-5
    assert static.host_seconds == pytest.approx(static.passes * 0.001 + 0.01 + loading)


def test_an_example_is_never_divided():
    assert step(8, 1, dataclasses.replace(EVEN, examples=9)).imbalance == pytest.approx(2 / (9 / 8) - 1)
    one_each = dataclasses.replace(EVEN, examples=8, longest_example=768)
    assert step(8, 1, one_each).imbalance == pytest.approx(768 / 340 - 1)


def test_more_gpus_stop_paying_and_the_plan_says_where(capsys):
    row = planned(nodes=8, gpus=8)
    hours = {option["ranks"]: option["hours"] for option in row["scaling"]}
    last = row["pays_up_to"]
    assert (row["zero_stage"], row["hours"]) == (1, hours[64])
    assert row["share_of_peak"] == pytest.approx(row["flops"] / (64 * 989e12 * row["hours"] * 3600))
    assert all(hours[ranks] >= 1.5 * hours[2 * ranks] for ranks in hours if ranks < last)
    assert hours[last] < 1.5 * hours[2 * last]
    assert planned("--no-compile", gpus=8)["pays_up_to"] < last
    assert planned("--batch-size=256", gpus=8)["pays_up_to"] < last
    assert main(["plan", "--gpus=8", "--", *PRETRAIN]) == 0
    assert f"More ranks pay up to {last:,}\n" in capsys.readouterr().out


def test_a_given_utilization_holds_at_any_size():
    for nodes in (1, 64):
        row = planned(nodes=nodes, gpus=8, utilization=0.35)
        assert row["device_hours"] == pytest.approx(row["flops"] / (0.35 * 989e12) / 3600)


def report(path, tflops, hosts=("a", "a"), bus=5e10, dropped=None):
    def rank(number, host, flops):
        speed = RankSpeed({"cuda-graphs": dropped}, 32768, flops / EXAMPLE_FLOPS * 340, flops, 8e14, flops / 8e14, 1)
        return RankReport(number, host, "2.13.0", "13.0", "580.1", "GPU", 80 << 30, 8, 1 << 36, speed)

    ranks = [rank(number, host, it * 1e12) for number, (host, it) in enumerate(zip(hosts, tflops, strict=True))]
    path.write_text(json.dumps(DoctorReport("large", PARAMETERS, "/", ranks, True, bus).as_json()))
    return str(path)


def test_the_doctors_slowest_rank_and_its_bandwidth_are_taken(tmp_path):
    path = report(tmp_path / "doctor.json", (400, 200))
    alone = planned(doctor=path)
    assert alone["flops"] / (alone["hours"] * 3600) == pytest.approx(200e12, rel=0.02)
    assert alone["share_of_peak"] == pytest.approx(200 / 800, rel=0.02)
    exchange = planned(doctor=path, gpus=8)["step"]["exchange_seconds"]
    assert exchange == pytest.approx((4 + 2) * (TABLE + BUCKET) * 7 / 8 / 5e10, rel=0.01)


def test_a_rate_within_a_node_is_not_taken_for_the_network(tmp_path):
    def exchange(hosts):
        path = report(tmp_path / "doctor.json", (400, 400), hosts, bus=1e13)
        return planned(doctor=path, nodes=2, gpus=8)["step"]["exchange_seconds"]

    assert exchange("ab") < exchange("aa") == planned(nodes=2, gpus=8)["step"]["exchange_seconds"]


def test_a_dropped_fast_path_costs_host_time(tmp_path):
    paths = [report(tmp_path / f"{why}.json", (400, 400), dropped=why) for why in (None, "differs")]
    kept, dropped = (planned(doctor=path, nodes=32, gpus=8)["step"]["host_seconds"] for path in paths)
    assert dropped - kept == pytest.approx(planning_step_time.HOST_COMPILED - planning_step_time.HOST_REPLAYED)
    assert planned("--without=cuda-graphs", nodes=32, gpus=8)["step"]["host_seconds"] == dropped


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda it: it.clear(), {}, "not a whole report"),
        (lambda it: it.update(preset="huge"), {}, "not a whole report"),
        (lambda it: it["ranks"].clear(), {}, "not a whole report"),
        (lambda it: it["ranks"][0].pop("host"), {}, "not a whole report"),
        (lambda it: it["ranks"][0]["speed"].update(flops_per_second=0), {}, "not a whole report"),
        (lambda it: it["ranks"][0].update(speed=None), {}, "lacks the speed"),
        (lambda it: None, {"device": "cpu"}, "measured on GPUs"),
        (lambda it: None, {"utilization": 0.3}, "Give one of them"),
    ],
)
def test_a_report_that_cannot_be_used_is_refused(tmp_path, change, settings, message):
    report(path := tmp_path / "doctor.json", (400, 400))
    change(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(GapsumError, match=message):
        planned(doctor=str(path), **settings)
