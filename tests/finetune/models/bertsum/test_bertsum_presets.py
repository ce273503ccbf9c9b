import pytest

from finetune import FinetuneSettings
from finetune.training.plan import resolve
from finetune.training.start import plan_start
from gapsum import GapsumError


def planned(**settings):
    return resolve(FinetuneSettings(out="o", **settings))


def test_the_presets_are_the_papers():
    plans = [planned(dataset="nyt=x", system=system) for system in ("bertsum-ext", "bertsum-abs")]
    assert [plan.warmup_steps for plan in plans] == [10_000, 20_000]
    assert (plans[1].decoder_learning_rate, plans[1].decoder_warmup_steps) == (0.1 / 10_000**0.5, 10_000)
    ext, abstractive = (plan.settings for plan in plans)
    assert (ext.init, ext.steps, ext.batch_size, ext.limited_recall) == (
        "google-bert/bert-base-uncased",
        50_000,
        36,
        True,
    )
    assert (ext.learning_rate, abstractive.learning_rate) == pytest.approx((2e-3 / 100, 2e-3 / 20_000**0.5))
    for flag, system in (("beams", "bertsum-ext"), ("sentences", "seq2seq"), ("sentence_layers", "bertsum-abs")):
        with pytest.raises(GapsumError, match="does not apply"):
            FinetuneSettings(dataset="d", out="o", system=system, **{flag: 2})


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("cnn_dailymail", (512, 50, 200, 0.95)),
        ("xsum", (512, 20, 100, 0.9)),
        ("nyt=x", (800, 50, 200, 0.95)),
        ("own.csv", (512, 1, 128, 0.8)),
    ],
)
def test_the_data_sets_decoding_and_the_untrained_sizes_are_the_papers(encoders, dataset, expected):
    for system, hidden, layers in (("transformer-ext", 512, 2), ("transformer-abs", 768, 6)):
        start = plan_start(planned(dataset=dataset, system=system, init=encoders / "bert"))
        names = ("input_tokens", "min_tokens", "target_tokens", "alpha", "beams", "blocked_ngram", "length_penalty")
        assert tuple(getattr(start.decoding, name) for name in names) == (*expected, 5, 3, "paper")
        assert (start.encoder["hidden_size"], start.encoder["num_hidden_layers"]) == (hidden, 6)
        assert (start.design.layers, start.design.feed_forward) == (layers, 2048)
