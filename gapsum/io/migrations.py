"""Brings what earlier releases stored up to today's formats, so that no other module has to know about them.

`Format.read` calls a format's migration whenever a file is opened. A migration changes the parsed JSON in place, never
the file, and leaves today's files as they are. A key that was added without a new format version is filled in with the
value under which the older file behaves as it did.
"""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

from gapsum.io import storage

Stored = dict[str, Any]

# The fact checker of a run or job that neither names nor records one.
UNRECORDED_CHECKER = "google/flan-t5-base"


def _fill_in(stored: Stored, defaults: Mapping[str, Any]) -> None:
    """Add the keys that `stored` lacks."""
    for key, value in defaults.items():
        stored.setdefault(key, copy.deepcopy(value))


# Preparing text


_COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz)"
# These are the names of JSON Lines, Parquet and web archives, which 309393c read by today's rules. A `.json` file
# counts only if it is compressed, as C4's files are, since a plain one may well be a table in one object.
_FILES_READ_AS_TODAY = rf"\.((jsonl|ndjson|parquet|warc|wet)({_COMPRESSED})?|json{_COMPRESSED})($|\?)"
_NO_FILES = "^$"
# A message in a Maildir has a name such as "1717401600.M1P2.host", which seems to have a suffix.
_MAILDIR_FILES = r"/(new|cur)/\d+\.[^/]*\.[a-z]+$"
# Other mail has a suffix of its own, no suffix, or a suffix that is not all letters.
_MAIL_FILES = rf"{_MAILDIR_FILES}|\.(eml|mbox|mbx)({_COMPRESSED})?$|/[^/.]+$|\.(?![a-z]+$)[^/.]*$"


def migrate_corpus(job: Stored) -> None:
    """Update the record of a `corpus` job."""
    if job["format_version"] >= 4 or "inputs" not in job:  # The corpus's manifest has the same header, but no input.
        return
    # Version 4 changed the rules for words, for C4's lines and for ruby. English pages are judged alike under both.
    has_other_text_rules = job["settings"]["language"] != "en"
    if job["format_version"] < 3:
        has_other_text_rules |= job["settings"].pop("text_rules", 1) == 1 or job.get("reading", 1) == 1
        _mark_other_reading_rules(job)
        _fill_in(job, {"sample_bytes": max((128 << 20) // (2 * len(job["inputs"])), 32 << 10)})
    if has_other_text_rules:
        # Other rules for sentences and words decided which pages were kept, and made the keys of duplicates and the
        # overlap index. So every page is cleaned again. The hash of the bad words cannot be compared either.
        job["valid_files_pattern"] = _NO_FILES
        if job["settings"].get("bad_words"):
            del job["settings"]["bad_words"]


def migrate_shard_job(job: Stored) -> None:
    """Update the record of a `shard` job.

    Tars that were made with other rules for sentences and words hold the same documents, so they are kept.
    """
    _fill_in(job["settings"], {"language": "en"})
    if job["format_version"] < 3:
        # The first edition of the reader chose the column by its name alone. Both choose alike if it is "text".
        chose_by_name = job.get("reading", 1) == 1 and job["settings"]["text_field"] is None
        job["valid_text_column"] = "text" if chose_by_name else None
        _mark_other_reading_rules(job)
        job["settings"].pop("text_rules", None)


def _mark_other_reading_rules(job: Stored) -> None:
    """Replace the edition of the reader that began a job by the two patterns of file names that `JobRecord` explains.

    Every edition guessed encodings, and had other rules for tables and mail. The first also knew no mail.
    """
    is_first_edition = job.pop("reading", 1) == 1
    job["valid_files_pattern"] = _FILES_READ_AS_TODAY
    job["skipped_files_pattern"] = _MAIL_FILES if is_first_edition else _MAILDIR_FILES
    _fill_in(job["settings"], {"encoding": "utf-8"})


def migrate_shards(manifest: Stored) -> None:
    """Update the manifest of a shard folder."""
    _fill_in(manifest["settings"], {"scorer": None, "language": "en"})
    for columns in manifest["tars"].values():
        rows = columns.setdefault("mean_lengths", [None] * len(columns["name"]))
        for index, row in enumerate(rows):
            if row is None:
                rows[index] = _estimate_mean_lengths(columns["tokens"][index], columns["examples"][index])


def migrate_tar_row(row: list[Any]) -> list[Any]:
    """Return an entry of a shard job's list of tars with its last field, `mean_lengths`, filled in."""
    if len(row) > 9 and row[9] is not None:
        return row
    examples, tokens = row[2], row[4]
    return [*row[:9], _estimate_mean_lengths(tokens, examples)]


def _estimate_mean_lengths(tokens: int, examples: int) -> list[int]:
    """Return a tar's mean lengths under the four limits of the format, as if all its examples were equally long."""
    return [min(tokens // max(examples, 1), limit) for limit in (64, 256, 768, 2048)]


def migrate_tokenizer(record: Stored) -> None:
    """Update the record of a trained tokenizer. The first ones had SentencePiece's normalization, and no language."""
    if isinstance(record.get("settings"), dict):
        _fill_in(record["settings"], {"normalization": "nmt_nfkc", "language": None})


def migrate_dataset(record: Stored) -> None:
    """Update the record of a prepared data set. The first ones noted neither choices of columns nor drawn rows."""
    _fill_in(record, {"choices": [], "drawn": 0})


# Training


# The settings that the first runs and sweeps did not record, with the values that they worked with.
_LATER_SETTINGS = {
    "schedule": "inverse-sqrt",
    "cool_down_steps": None,
    "cool_down_from": None,
    "clip_norm": 0.0,
    "skip_spikes": False,
    "decoder_layers": None,
    "lora": None,
    "chunk_tokens": None,
    "test_size": None,
    "validation_size": None,
    "folds": None,
    "support": False,
    "clean_references": False,
    "min_support": 0.5,
    "checker": None,
    "cut": True,
}
# Likewise, but a sweep does not record these for its cells.
_LATER_RUN_SETTINGS = {"fold": None, "gaps_like": None, "split_rules": 1}
_LATER_PRETRAINING_SETTINGS = {
    "phrase_words": 4,
    "width": None,
    "copy_init": None,
    "branch_from": None,
    "gap_marks": 0,
    "prompt": None,
    "language": None,
}
# Earlier runs, sweeps, exports and `summarize` jobs could not be given these.
_LATER_DECODING_FLAGS = {"gap_marks": None, "repetition_penalty": None, "prompt": None}


def migrate_run(run: Stored) -> None:
    """Update a run's `config.json`.

    Later settings go into its identity, but not into its `settings`, which are given to a command as flags. A command
    takes what is not given from the identity, and would refuse flags that it does not have or does not use.
    """
    if "identity" in run:
        if run.get("command") == "pretrain":
            _fill_in(run["identity"], _LATER_PRETRAINING_SETTINGS)
        _fill_in(run["identity"], _LATER_SETTINGS | _LATER_RUN_SETTINGS | _LATER_DECODING_FLAGS)
    if "starts" in run:  # Without a working folder, relative paths are taken from the current one.
        _fill_in(run, {"restarts": max(run["starts"] - 1, 0), "working_folder": ""})
    settings = run.get("settings", {})
    if run["format_version"] == 1 and "without" in settings:  # This fast path no longer exists.
        settings["without"] = [path for path in settings["without"] if path != "cudnn-attention"]
    _migrate_model_of_run(run)
    _migrate_plan_of_run(run)
    _migrate_cool_down(run)


def _migrate_cool_down(run: Stored) -> None:
    """Turn the record of a cool-down into that of a branch. Its origin had the same settings, and was no branch."""
    branch = run.get("derived", {}).get("branch")
    if not branch or "schedule" in branch:
        return
    settings, step = run.get("identity", {}) | run["settings"], branch["step"]
    segment = {"cool_down_steps": None, "decay_from": 0, "ramp_start": 0, "ramp_steps": 0, "ramp_from": 0.0}
    before = segment | {"shape": settings["schedule"], "end": branch["steps"]}
    before["cool_down_steps"] = branch["cool_down_steps"]
    cool_down = segment | {"shape": "cool-down", "end": settings["steps"], "decay_from": step}
    phase = {"start": 0, "end": step, "settings": settings, "schedule": before, "shard_examples": None}
    run["derived"]["branch"] = {"step": step, "schedule": [before, cool_down], "phases": [phase], "data": None}


def _migrate_plan_of_run(run: Stored) -> None:
    """Add the defaults that a fine-tuning or calibration run worked with, but did not store."""
    derived, settings = run.get("derived", {}), run.get("settings", {})
    if "starts" not in run or "validate_every" not in derived:  # Pretraining does not store that interval.
        return
    plan: Stored = {"validation_examples": 1000}
    if settings.get("system", "").endswith("-abs"):
        plan |= {
            "decoder_learning_rate": 0.02 if settings["optimizer"] == "adafactor" else 0.001,
            "decoder_warmup_steps": derived["warmup_steps"] // 2,
        }
    for name, default in plan.items():
        derived.setdefault(name, default if settings[name] is None else settings[name])


def migrate_sweep(sweep: Stored) -> None:
    """Update a `sweep.json`. A setting that a cell which trains does not record was not given, and so is None."""
    _fill_in(sweep, {"languages": {}})
    for cell in sweep["cells"].values():
        _fill_in(cell["shared"], {name: None for name in _LATER_DECODING_FLAGS if name not in cell["grid"]})
        if cell["examples"] != 0:
            _fill_in(cell["shared"], {name: None for name in _LATER_SETTINGS if name not in cell["grid"]})


def migrate_checkpoint(manifest: Stored) -> None:
    """Update a checkpoint's manifest. A missing part of the loop's state starts afresh at the checkpoint's step."""
    _fill_in(manifest, {"crc32": None})  # The first manifests had no checksum of their own.
    state = manifest.get("state")
    if not isinstance(state, dict):  # The manifest is damaged, which its reader finds out next.
        return
    ranking = {"best": [], "validations_since_best": 0}
    watch = {"calm_step": manifest.get("step"), "high_steps": 0, "seen": 0, "mean": 0.0, "lowest": None}
    _fill_in(state, {"ranking": ranking, "watch": watch, "guard": None})
    _fill_in(state["watch"], {"validation_loss": None})


# Models and summaries

# The problems under which a job that names no server may have stored a passing fault of its server.
_PROBLEMS_THAT_MAY_PASS = (
    "the answer is empty",
    "the server refused it",
    "the answer ended with 'error'",
    "the answer ended with 'abort'",
)


def migrate_decoding(decoding: Stored) -> None:
    """Update a model's `decoding.json`, or the same keys in a run's start."""
    if decoding.get("partial"):
        return
    _fill_in(decoding, {"chunk_tokens": 0, "min_spares_short": False, "repetition_penalty": 1.0})
    _fill_in(decoding, {"banned": [], "suppressed": [], "suppressed_first": [], "gap_marks": 0})


def _migrate_architecture(architecture: Stored) -> None:
    """Update a run's architecture. A modern model of any size was initialized to copy."""
    _fill_in(architecture, {"shared": False, "family": "pegasus"})
    _fill_in(architecture, {"copy_init": architecture["family"] == "modern"})


def _migrate_model_of_run(run: Stored) -> None:
    """Update what a run has derived about its model, its decoding and its fact checker."""
    derived, settings = run.get("derived", {}), run.get("settings", {})
    if derived.get("architecture"):  # Pretraining stores None for a model that transformers builds.
        _migrate_architecture(derived["architecture"])
    if "start" not in derived:
        return
    start = derived["start"]
    if "architecture" in start:
        _migrate_architecture(start["architecture"])
    migrate_decoding(start["decoding"])
    window = start["decoding"]["input_tokens"]
    _fill_in(start, {"windows": {"test": window, "saved": window}})
    _fill_in(start, {"language": None})  # The tokenizer keeps the language token that it came with.
    _fill_in(start, {"origins": dict.fromkeys(start["decoding"], "the run's config.json")})
    for counts in derived.get("cut", {}).values():
        _fill_in(counts, {"unknown": 0})
    ranks_by_support = settings.get("rank_by") in ("support", "both")
    needs_checker = settings.get("support") or settings.get("clean_references") or ranks_by_support
    if "starts" in run and needs_checker and not settings.get("checker"):
        _fill_in(derived, {"checker": UNRECORDED_CHECKER})


def migrate_export(record: Stored) -> None:
    """Update the record of an export. The first ones listed no files, and had a hash only of local safetensors."""
    weights_and_vocabulary = ["model.bin", "shared_vocabulary.json"]
    configs = ["decoding.json", "generation_config.json", "tokenizer_config.json", "config.json"]
    _fill_in(record, {"files": weights_and_vocabulary + configs})
    _fill_in(record["settings"], {"init_weights": None, "average": 1} | _LATER_DECODING_FLAGS)


def migrate_summary_row(row: Mapping[str, Any], job_settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a row of `summarize --out`, with `ask_again` if its job did not yet mark a server's passing faults."""
    is_unmarked = job_settings.get("model", "").startswith("openai:") and "endpoint" not in job_settings
    if is_unmarked and str(row.get("problem")).startswith(_PROBLEMS_THAT_MAY_PASS):
        return {**row, "ask_again": True}
    return row


def migrate_summaries_job(job: Stored) -> None:
    """Update the record of a `summarize --out` job.

    Version 1 always cut long documents, and did not store the defaults of `--choose` and `--checker`.
    """
    settings = job.get("settings")
    if settings is None:  # The job's manifest has the same header, but no settings.
        return
    _fill_in(settings, _LATER_DECODING_FLAGS)
    _fill_in(job, {"language": settings.get("language")})
    if job["format_version"] > 1:
        return
    if not settings["model"].startswith("openai:"):  # A server is sent whole documents.
        settings["cut"] = not (settings["two_stage"] or settings["windows"])
    if settings.get("candidates"):
        settings["choose"] = settings["choose"] or "likelihood"
    if settings.get("choose") == "support":
        settings["checker"] = settings["checker"] or UNRECORDED_CHECKER


# The releases up to 309393c stored a hash of four pieces of one file in runs, adapters, exports and summary jobs. To
# turn such a hash into a fingerprint would need the weights, so it stays as it is and is checked in the old way.
_OLD_HASH_DIGITS = 12  # A fingerprint has more digits, which tells the two apart.
_OLD_HASH_PIECES = 4
_OLD_HASH_PIECE_BYTES = 65536
_OLD_HASH_FILES = ("model.safetensors", "model/model.safetensors", "model.bin")


def matches_old_hash(source: str, stored_hash: str) -> bool:
    """Return whether `stored_hash` is of the old kind, and the weights in the folder or run `source` still have it."""
    if len(stored_hash) != _OLD_HASH_DIGITS:
        return False
    for name in _OLD_HASH_FILES:
        path = storage.join(source, name)
        if storage.exists(path):
            return _hash_of_pieces(path) == stored_hash
    return False


def _hash_of_pieces(path: str) -> str:
    """Return the hash of evenly spaced pieces of a file."""
    size = storage.size(path)
    starts = [size * piece // _OLD_HASH_PIECES for piece in range(_OLD_HASH_PIECES)]
    pieces = [storage.read_bytes(path, start, min(start + _OLD_HASH_PIECE_BYTES, size)) for start in starts]
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:_OLD_HASH_DIGITS]


# Cluster jobs


def migrate_submission(submission: Stored) -> None:
    """Update a `submission.json`. One that records no split rules divided its data sets by the first ones."""
    _fill_in(submission, {"split_rules": 1})
