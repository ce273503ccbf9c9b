import json
import math

import pytest

from gapsum.cli import main
from gapsum.io import formats
from gapsum.model.family import architecture_of_size
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.ladder.folder import read_ladder
from gapsum.training.ladder.laws import Rung

TOKENS_PER_STEP = 100_000
SETTINGS = {
    **dict.fromkeys(("score_noise", "word_mask_ratio", "dropout", "weight_decay"), 0.0),
    "preset": "modern-large",
    "optimizer": "muon",
    "batch_size": 256,
    "weights": [],
    "strategy": "ind-orig",
    "ratio": [0.45],
    "kept_share": 0.2,
    "phrase_words": 4,
    "input_tokens": 512,
    "target_tokens": 256,
    "validation_examples": 4096,
}


def true_loss(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def true_rate(parameters, tokens):
    return 3 / parameters**0.33 / tokens**0.1


def size(width):
    return architecture_of_size("modern-large", 1000, width=width).non_embedding_parameters


def write_cool_down(folder, width, steps, rate, finished=True, **settings):
    """Write a run whose loss follows the true laws, and is a parabola in log(rate) around the best rate."""
    tokens = steps * TOKENS_PER_STEP
    loss = true_loss(size(width), tokens) + 0.002 * math.log(rate / true_rate(size(width), tokens)) ** 2
    run = folder / "cool-downs" / f"{width}-{rate}-{steps}"
    run.mkdir(parents=True)
    config = formats.RUN.header | {
        "command": "pretrain",
        "settings": SETTINGS | {"learning_rate": rate} | settings,
        "identity": {"shard_fingerprints": ["a"], "tokenizer_fingerprint": "b"},
        "derived": {"architecture": formats.ARCHITECTURE.dump(architecture_of_size("modern-large", 1000, width=width))},
        "finished_steps": steps if finished else None,
    }
    (run / "config.json").write_text(json.dumps(config))
    lines = [
        {"step": steps // 2, "tokens": tokens // 2, "validation_loss_removed_gaps": 9.0},
        {"step": steps, "tokens": tokens // 2},
        {"step": steps, "validation_loss": 1.0, "validation_loss_removed_gaps": loss},
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_ladder(folder, widths=(256, 384, 512), rates=(0.0003, 0.001, 0.003, 0.009)):
    for width in widths:
        for steps in (4000, 8000, 16_000):
            for rate in rates:
                write_cool_down(folder, width, steps, rate)
    return str(folder)


def test_the_fit_finds_known_laws_and_predicts_a_far_larger_run(tmp_path):
    ladder = read_ladder(write_ladder(tmp_path))
    assert ladder.warnings == []
    assert (ladder.max_parameters, ladder.max_tokens) == (size(512), 1.6e9)
    assert ladder.loss(size(1024), 1e11) == pytest.approx(true_loss(size(1024), 1e11), rel=0.01)
    assert ladder.learning_rate(size(1024), 1e11) == pytest.approx(true_rate(size(1024), 1e11), rel=1e-6)


def test_the_best_rate_lies_between_those_tried_unless_the_lowest_loss_is_at_an_edge():
    def rung(losses):
        return Rung(32, 1000, 10, 100.0, losses)

    assert rung({1: 4.0, 4: 3.0, 16: 3.0, 64: 9.0}).best_rate == pytest.approx(8)
    assert rung({1: 3.0, 4: 3.5, 16: 9.0}).best_rate == 1


@pytest.mark.parametrize("rates, side", [((0.01, 0.03), "lower"), ((1e-5, 1e-4), "higher")])
def test_a_ladder_says_when_its_rates_miss_the_best(tmp_path, rates, side):
    (warning,) = read_ladder(write_ladder(tmp_path, rates=rates)).warnings
    assert f"In 9 of the ladder's 9 rungs, a {side} learning rate" in warning


def test_an_unfinished_run_is_left_out_and_counted(tmp_path):
    write_cool_down(tmp_path, 640, 4000, 0.001, finished=False)
    ladder = read_ladder(write_ladder(tmp_path))
    assert ladder.max_parameters == size(512) and "1 unfinished" in ladder.warnings[0]


def test_a_folder_that_cannot_be_fitted_is_refused(tmp_path):
    with pytest.raises(MissingInputError, match="gapsum run ladder"):
        read_ladder(str(tmp_path))
    with pytest.raises(GapsumError, match="too few finished cool-downs"):
        read_ladder(write_ladder(tmp_path, widths=(256, 384)))
    write_cool_down(tmp_path, 512, 4000, 0.001, batch_size=64)
    with pytest.raises(GapsumError, match="differ in --batch-size"):
        read_ladder(str(tmp_path))


def test_a_ladder_whose_small_models_alone_start_by_copying_is_refused(tmp_path):
    with pytest.raises(GapsumError, match="differ in --copy-init"):
        read_ladder(write_ladder(tmp_path, widths=(192, 256, 384)))


def test_the_report_tests_the_laws_on_a_width_that_they_were_not_fitted_to(tmp_path, capsys):
    write_ladder(tmp_path)
    for rate in (0.0003, 0.001, 0.003):
        write_cool_down(tmp_path, 768, 16_000, rate)
    for metrics in tmp_path.glob("cool-downs/768-*/metrics.jsonl"):  # This width is a tenth worse than the law says.
        *lines, last = map(json.loads, metrics.read_text().splitlines())
        last["validation_loss_removed_gaps"] /= 0.9
        metrics.write_text("".join(json.dumps(line) + "\n" for line in [*lines, last]))

    assert not main(["report", str(tmp_path)])
    row = capsys.readouterr().out.split("as the others predict it")[1].splitlines()[2].split()
    assert row[0] == "768" and row[5] == "1.00"
    assert float(row[8].rstrip("%")) == pytest.approx(-10, abs=0.3)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 2 and row[8] in page
