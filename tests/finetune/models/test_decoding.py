"""A decoding comes from the model, then the preset, then the flags, and keeps its stored keys."""

import dataclasses
import json

import pytest

from finetune.models.decoding import DecodingPreset, describe_decoding, resolve_decoding, save_decoding
from finetune.models.settings import DecodingSettings
from gapsum.io import formats
from gapsum.model.search.decoding import Decoding

FIRST_KEYS = {
    *("input_tokens", "target_tokens", "min_tokens", "beams", "alpha", "length_penalty", "blocked_ngram"),
    *("sentences", "windows", "prefix", "language", "early_stopping"),
    *("start_token", "end_tokens", "pad_token", "forced_first", "forced_last"),
}
LATER_KEYS = {"min_spares_short", "repetition_penalty", "banned", "suppressed", "suppressed_first", "chunk_tokens"}


def test_flags_override_the_preset_which_overrides_the_model():
    of_model = Decoding().with_values({"beams": 2, "target_tokens": 20, "prefix": "Go: "}, origin="decoding.json")
    preset = DecodingPreset("the preset", {"beams": 8, "target_tokens": 30})
    decoding = resolve_decoding(of_model, DecodingSettings(beams=4, block_trigrams=False), preset)
    assert decoding == Decoding(beams=4, target_tokens=30, prefix="Go: ")
    assert describe_decoding(decoding, extracts=False) == (
        "Decoding from gapsum's defaults: input-tokens 512, alpha 0.8, length-penalty paper, language en; "
        "from the preset: target-tokens 30; from flags: beams 4, blocked-ngram 0; from decoding.json: prefix 'Go: '"
    )
    assert describe_decoding(Decoding(beams=5), extracts=True) == (
        "Decoding from gapsum's defaults: input-tokens 512, sentences 3, language en"
    )


@pytest.mark.parametrize(("before", "flag", "window"), [(0, 64, 16_384), (32, 64, 100), (32, 0, 32), (0, 0, 100)])
def test_switching_chunks_on_or_off_changes_the_window(before, flag, window):
    of_model = Decoding(input_tokens=100, chunk_tokens=before)
    assert resolve_decoding(of_model, DecodingSettings(chunk_tokens=flag)).input_tokens == window


def test_each_flag_has_its_field():
    assert all(hasattr(Decoding(), flag.name) for flag in dataclasses.fields(DecodingSettings))


def test_no_stored_key_is_renamed(tmp_path):
    save_decoding(Decoding(), str(tmp_path))
    assert json.loads((tmp_path / "decoding.json").read_text()).keys() >= FIRST_KEYS | LATER_KEYS


def test_a_start_of_the_first_release_gets_the_later_keys():
    decoding = Decoding(input_tokens=48, beams=2)
    stored = {key: value for key, value in decoding.option_values().items() if key in FIRST_KEYS}
    start = {"kind": "pegasus", "decoding": stored, "architecture": {}}
    run = formats.RUN.header | {"format_version": 1, "derived": {"start": start}}
    formats.RUN.check("config.json", run)
    loaded = Decoding(**start["decoding"], origins=start["origins"])
    assert start["decoding"].keys() >= LATER_KEYS and loaded == decoding
    assert (start["windows"], start["language"]) == ({"test": 48, "saved": 48}, None)
    assert start["architecture"] == {"shared": False, "family": "pegasus", "copy_init": False}
    assert describe_decoding(loaded, extracts=False).startswith("Decoding from the run's config.json")
