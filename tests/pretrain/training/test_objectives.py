"""Word masking alone, a user's own scorer, and snapshots."""

import json

import pytest
import torch
from commands import gapsum
from prose import documents, write_jsonl
from ranks import run_on_ranks
from shards import make_shards
from tiny import TINY, assert_same_weights, flags, losses, weights
from transformers import AutoModelForSeq2SeqLM

from gapsum import GapsumError
from gapsum.cli import main
from pretrain import PretrainSettings, ShardFolder, pretrain
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.shards.stream import ExampleStream
from tokenizer import Tokenizer
from tokenizer.ids import MASK_SENTENCE

SHARED = "layers.0.fc1.weight", "layers.0.self_attn.q_proj.weight", "layer_norm.weight"
CROSS = "model.decoder.layers.0.encoder_attn.q_proj.weight"


def first_batch(shards, size, **objective):
    folder = ShardFolder(str(shards))
    masker = Masker(MaskingObjective(**objective), Tokenizer.load(folder.tokenizer_folder).word_starts())
    return [example.pair for example in ExampleStream([folder], (), masker, size, 0).training(1, range(size))]


def train(shards, out, **settings):
    pretrain(PretrainSettings(shards=shards, out=out, **TINY | {"dropout": 0} | settings))
    return out


def test_word_masking_alone_is_the_encoders_loss(small_shards, tmp_path):
    start, run = (train(small_shards, tmp_path / str(steps), steps=steps, strategy="none") for steps in (0, 2))
    theirs, terms = AutoModelForSeq2SeqLM.from_pretrained(start / "model").eval(), []
    for pair in first_batch(small_shards, 5, strategy="none", ratios=(0.3,), word_mask_ratio=0.15):
        assert MASK_SENTENCE not in pair.source
        states = theirs.get_encoder()(torch.tensor(pair.source)[None])[0][0, pair.masked_positions]
        terms += (-theirs.lm_head(states).log_softmax(-1)[range(len(states)), pair.masked_labels]).tolist()
    assert losses(run)[0] == pytest.approx(sum(terms) / len(terms), abs=1e-4)
    assert torch.equal(weights(run)[CROSS], weights(start)[CROSS])


@pytest.mark.cluster
def test_after_word_masking_the_decoder_shares_the_encoders_weights(small_shards, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"document": text, "summary": text[:20]} for text in documents(20)])

    def commands(name, **own):
        mlm, tuned = tmp_path / f"mlm-{name}", tmp_path / f"tuned-{name}"
        tuning = flags(
            steps=2, batch_size=4, target_tokens=8, dropout=0, learning_rate=0.01, micro_batch_tokens=64, **own
        )
        training = flags(**TINY | {"layers": 2}, dropout=0, strategy="none", **own)
        pretraining = [["pretrain", small_shards, "--out", mlm, *training, f"--steps={steps}"] for steps in (1, 3)]
        return [*pretraining, ["finetune", data, "--init", mlm, "--out", tuned, *tuning]]

    assert not any(main(list(map(str, command))) for command in commands("lone"))
    start, tuned = weights(tmp_path / "mlm-lone"), weights(tmp_path / "tuned-lone")
    for name in SHARED:
        assert torch.equal(tuned[f"model.encoder.{name}"], tuned[f"model.decoder.{name}"])
        assert not torch.equal(tuned[f"model.encoder.{name}"], start[f"model.encoder.{name}"])
    assert not torch.equal(tuned[CROSS], start[CROSS])
    *pretraining, tuning = commands("3", zero_stage=3)
    run_on_ranks(2, [*commands("2", zero_stage=2), *pretraining])
    assert_same_weights(tmp_path / "tuned-2", tmp_path / "tuned-lone", tolerance=1e-4)
    assert_same_weights(tmp_path / "mlm-3", tmp_path / "mlm-lone", tolerance=1e-4)
    assert "Give --zero-stage 2" in gapsum(*tuning, expect=2).stderr


def test_a_snapshot_is_the_model_of_a_shorter_run(small_shards, tmp_path):
    run = train(small_shards, tmp_path / "run", steps=5, snapshots=(2,), save_every=1, keep_checkpoints=1)
    with pytest.raises(GapsumError, match="past step 3 and has no snapshot"):
        train(small_shards, run, steps=6, snapshots=(2, 3))
    short = train(small_shards, tmp_path / "short", steps=2)
    assert (run / "snapshots/step-2/model.safetensors").read_bytes() == (short / "model/model.safetensors").read_bytes()


def test_a_users_scorer_chooses_the_gaps(small_tokenizer, small_shards, tmp_path, capsys):
    (code := tmp_path / "mine.py").write_text("def asks(sentences):\n    return [s.endswith('?') for s in sentences]\n")
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": f"Ba b{n}.\nBi bo?\nBu da."} for n in "abcde"])
    assert main(["select", str(corpus), "--scorer", f"{code}:asks"]) == 0
    assert json.loads(capsys.readouterr().out.split("\n")[0])["target"] == "Bi bo?"
    shards = make_shards(corpus, small_tokenizer, tmp_path / "shards", scorer=f"{code}:asks").path
    pairs = first_batch(shards, 5, strategy="custom", ratios=(0.3,))
    assert {Tokenizer.load(small_tokenizer).decode(pair.target.tolist()).strip() for pair in pairs} == {"Bi bo?"}
    assert len(losses(train(shards, tmp_path / "run", steps=1, strategy="custom"))) == 1
    assert main(["inspect", shards, "--strategy=custom"]) == 0
    with pytest.raises(GapsumError, match="no custom scores"):
        train(small_shards, tmp_path / "other", strategy="custom")
    code.write_text("def asks(sentences):\n    return [1]\n")
    with pytest.raises(GapsumError, match="made with other settings"):
        make_shards(corpus, small_tokenizer, shards, scorer=f"{code}:asks")


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ("mine", "needs the form"),
        ("mine:asks", "give the file"),
        ("absent.py:asks", "cannot be loaded"),
        ("math:nothing", "has no function"),
        ("math:sqrt", "failed with TypeError"),
        ("collections:UserList", "failed with ValueError"),
    ],
)
def test_a_bad_scorer_is_one_message(tmp_path, capsys, scorer, message):
    assert main(["select", str(write_jsonl(tmp_path / "c.jsonl", [{"text": "A b. C d."}])), "--scorer", scorer]) == 2
    assert message in capsys.readouterr().err
