import math

import pytest

from gapsum.runtime.errors import GapsumError
from pretrain.training.plan import resolve
from pretrain.training.settings import PretrainSettings


def rate(**values):
    return resolve(PretrainSettings(shards="s", out="o", **values), is_estimate=True).settings.learning_rate


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw", "muon"])
def test_the_learning_rate_follows_the_width_between_the_presets(optimizer):
    for preset, width in [("tiny", 128), ("small", 512), ("base", 768), ("large", 1024), ("tiny", 32)]:
        assert rate(preset="modern-base", width=width, optimizer=optimizer) == rate(preset=preset, optimizer=optimizer)
    midway = math.sqrt(rate(preset="tiny", optimizer=optimizer) * rate(preset="small", optimizer=optimizer))
    assert rate(width=256, optimizer=optimizer) == pytest.approx(midway, rel=0.03)


def test_beyond_the_presets_only_an_absolute_learning_rate_falls():
    assert (rate(width=2048), rate(width=2048, preset="modern-tiny")) == (0.01, 5e-4)
    assert rate(width=2048, learning_rate=0.3) == 0.3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"width": 256, "hidden": 256}, "--width and --hidden"),
        ({"width": 256, "init": "model"}, "--width cannot be given with --init"),
        ({"width": 16}, "--width must be at least 32"),
    ],
)
def test_a_width_that_cannot_apply_is_refused(values, message):
    with pytest.raises(GapsumError, match=message):
        rate(**values)
