"""Declares every format that gapsum stores: its name, its version and its keys.

A `Format` is a whole JSON file, and `Keys` are the keys of one object inside such a file. Users' folders depend on what
stands here, and not on the classes in memory, which may be renamed freely. Whatever an earlier release stored
differently is handled in `migrations.py`. A change that an earlier release would misread raises the version. Each
format has a fixture in `tests/compat`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gapsum.io import migrations, storage
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """A kind of JSON file, which names its `format` and its `format_version`."""

    name: str
    version: int = 1
    # Brings the contents of an older file up to date, in place.
    migrate: Callable[[dict[str, Any]], None] | None = None

    @property
    def header(self) -> dict[str, Any]:
        """The two keys that a writer adds to the file's contents."""
        return {"format": self.name, "format_version": self.version}

    def check(self, path: str, stored: Any) -> None:
        """Raise if `stored` is in another format or of a later version. Otherwise bring it up to date, in place."""
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise GapsumError(f"{path} is not in the format '{self.name}'.")
        version = stored.get("format_version")
        if version not in range(1, self.version + 1):
            raise GapsumError(
                f"{path} has format version {version}, and this gapsum reads version {self.version}. Upgrade gapsum."
            )
        if self.migrate:
            self.migrate(stored)
        stored.update(self.header)

    def read(self, path: str) -> dict[str, Any]:
        """Return the contents of a file in this format, brought up to date."""
        stored = storage.read_json(path)
        self.check(path, stored)
        return stored

    def peek(self, path: str) -> dict[str, Any]:
        """Return the file's contents as they are stored, or an empty dict if it is missing or in another format.

        This tells what a folder is. It accepts every version, and migrates nothing.
        """
        stored = storage.read_json(path) if storage.exists(path) else None
        if isinstance(stored, dict) and stored.get("format") == self.name:
            return stored
        return {}


@dataclass(frozen=True)
class Keys:
    """Converts between an object in memory and the JSON object that is stored for it."""

    # The stored keys, separated by spaces. Each is also the name of an attribute, unless it is written `key=attribute`.
    names: str

    @property
    def attributes(self) -> dict[str, str]:
        """The name of the attribute for each stored key."""
        attributes = {}
        for name in self.names.split():
            key, _, attribute = name.partition("=")
            attributes[key] = attribute or key
        return attributes

    def dump(self, value: object) -> dict[str, Any]:
        """Return the JSON object to store for `value`."""
        return {key: getattr(value, attribute) for key, attribute in self.attributes.items()}

    def load(self, kind: Callable[..., T], stored: Mapping[str, Any]) -> T:
        """Return an object of the class `kind` with the stored values. Damage raises KeyError or TypeError."""
        return kind(**{attribute: stored[key] for key, attribute in self.attributes.items()})


# Preparing text

# An input record that could not be read.
REJECTED = Keys("file line reason")

# Raise the versions of CORPUS and SHARD_JOB whenever a readable file would give other documents, and let the migration
# say in `valid_files_pattern` which files are still read the same.
# A corpus's manifest has `input_language` if all its input was known to be in one language.
CORPUS = Format("gapsum-corpus", 4, migrations.migrate_corpus)
CORPUS_JOB = Keys(
    "settings inputs=stamps part_bytes=batch_bytes groups=group_lengths sample_bytes "
    "valid_files_pattern skipped_files_pattern"
)

# The record of `tokenizer train`, and the figures that it reports.
TOKENIZER = Format("gapsum-tokenizer", 1, migrations.migrate_tokenizer)
TOKENIZER_REPORT = Keys(
    "size fingerprint files rejected_records trained_bytes measured_bytes measured_on_held_out tokens_per_word "
    "characters_per_token unknown_rate"
)

# The record of `tokenizer adapt` in the new model's folder, and the figures that it reports.
ADAPTATION = Format("gapsum-adaptation")
ADAPTATION_REPORT = Keys(
    "method reason fingerprint sample_bytes old_size size old_parameters parameters old_tokens tokens "
    "old_lost_rate lost_rate copied_share averaged_share drawn_share"
)

SHARDS = Format("gapsum-shards", 1, migrations.migrate_shards)
SHARD_JOB = Format("gapsum-shard-job", 3, migrations.migrate_shard_job)
SHARD_JOB_RECORD = Keys(
    "settings tar_text_bytes=batch_bytes held_out_interval group_lengths sample_bytes files=stamps "
    "valid_files_pattern skipped_files_pattern valid_text_column"
)
SHARD_GROUP = Keys("tars rejected held_out")


# Training

# The versions of the rules that divide a data set, which runs and submissions record. The first drew single rows, and
# found splits in parts of file names.
FIRST_SPLIT_RULES, SPLIT_RULES = 1, 2

# The copy of a run that a queued branch keeps in `.jobs/origin/` also names the checkpoint that it is a `copy_of`.
RUN = Format("gapsum-run", 3, migrations.migrate_run)
# In a run's `derived`: its labelled data set.
RUN_DATASET = Keys("name known=catalog_name train_examples lead_sentences")
# In a branch's `derived`: its schedule, the phases before it, and for pretraining how far those have read each corpus.
BRANCH = Keys("step schedule phases=earlier_phases data=data_position")
SCHEDULE_SEGMENT = Keys("shape end cool_down_steps decay_from ramp_start ramp_steps ramp_from")
PHASE = Keys("start end settings schedule shard_examples")
DATA_POSITION = Keys("examples corpora")
CORPUS_POSITION = Keys("fingerprint key position")
# This file in a model's folder names the `optimizer` that trained it last.
TRAINED_WITH = Format("gapsum-trained-with")
# This file in an adapter's folder has the fingerprint of the `weights` that the adapter was trained on.
ADAPTER_BASE = Format("gapsum-adapter-base")
# Has the id that each experiment tracker has given to the run.
TRACKER = Format("gapsum-tracker")
ARCHITECTURE = Keys(
    "rows=vocab_size hidden encoder_layers decoder_layers encoder_heads decoder_heads encoder_feed_forward "
    "decoder_feed_forward positions activation scale_embedding start_token shared copy_init family"
)
HARDWARE_LAYOUT = Keys("device memory_bytes ranks zero_stage bf16 offload activation_checkpointing optimizer")
TEST_SUMMARY = Keys("text details=extra_fields")
# A run's eval/test/cost.json.
INFERENCE_COST = Format("gapsum-inference-cost")
INFERENCE_COST_RECORD = Keys("parameters documents_per_second device")

# A checkpoint's manifest. Its `state` has the best checkpoints so far, and what the loop watches for a rising loss.
CHECKPOINT = Format("gapsum-checkpoint", 1, migrations.migrate_checkpoint)
RANKING = Keys("best validations_since_best")
LOSS_WATCH = Keys("calm_step high_steps seen=averaged_steps mean=mean_loss lowest=lowest_loss validation_loss")

# The record of a run's model template, with which its checkpoints become models.
MODEL_TEMPLATE = Format("gapsum-model-template")
MODEL_TEMPLATE_RECORD = Keys("files weight_names tokenizer_fingerprint")
# Lists the `copies` that a job has made of checkpoints' models.
MODEL_COPIES = Format("gapsum-model-copies")
MODEL_COPY = Keys("given checkpoint name")


# Models and summaries

# A model's decoding.json. Its keys, like those of a run's `derived.start.decoding`, are the fields of `Decoding`.
# With `partial`, as `pretrain` and `store_language` write it, the fields that it lacks come from the model's
# transformers files.
DECODING = Format("gapsum-decoding", 2, migrations.migrate_decoding)

# The record of `export` has its `settings`, its `files`, and the model's number of `positions` if that is limited.
# That of an export for transformers has the fingerprint of its own `weights` instead.
EXPORT = Format("gapsum-export", 1, migrations.migrate_export)
# The record of `summarize --out` has its `settings`, the model's `weight_bytes`, the `rows` made in `seconds`, and
# their `language` if one was given, stored or detected.
SUMMARIES_JOB = Format("gapsum-summaries-job", 3, migrations.migrate_summaries_job)

# The key `bertsum` in the config.json of a BERTSUM model.
BERTSUM = Format("gapsum-bertsum")
BERTSUM_DESIGN = Keys("extracts layers feed_forward interval_segments positions")


# Data sets, sweeps and human studies

# The record of a prepared data set. Its version is part of the cache's key: raise it whenever the same files would give
# other rows. If only users' files would, raise `SplitRules.files_cache_key` instead.
DATASET = Format("gapsum-dataset", 1, migrations.migrate_dataset)

# A sweep's sweep.json, which lists its cells.
SWEEP = Format("gapsum-sweep", 1, migrations.migrate_sweep)
SWEEP_FOLDER = Keys("datasets models languages cells failures complete")
SWEEP_CELL = Keys("dataset model examples seed grid shared")
# The winner.json in a sweep's DATASET/best. It has the keys of CONTENDER, and the `command` that makes the model again.
# While the files are being copied on a store, it also has the `card`, and the run that it is `copying_from`.
WINNER = Format("gapsum-winner")
CONTENDER = Keys("cell score basis")
# The .jobs/pruned.json of a stage that executors skip, with the `reason`.
PRUNED = Format("gapsum-pruned")

# The key of a human study, which says which system is behind each item of the blinded sheets.
HUMAN_STUDY = Format("gapsum-human")
HUMAN_KEY = Keys("task systems items")
HUMAN_ITEM = Keys("rater document systems question answer")


# Cluster jobs

# A recipe is a TOML file that users write, and of which its folder keeps a copy in `.jobs/recipes/`. It has no
# `format` key, and may leave out its version.
RECIPE = Format("gapsum-recipe")

# A submission.json, which lists the stages that were handed to a scheduler.
SUBMISSION = Format("gapsum-submission", 1, migrations.migrate_submission)
SUBMITTED_STAGE = Keys("name folder handle finish_mark")

# What a Slurm job remembers between its restarts.
SLURM_JOB = Format("gapsum-slurm-job")
SLURM_RECORD = Keys("state failures fruitless=restarts_without_progress")

# The plan that the driver of a Ray job carries out.
RAY_JOB = Format("gapsum-ray-job")
RAY_PLAN = Keys("working_folder at_once max_restarts variables stages")
RAY_STAGE = Keys(
    "name arguments kind folder log=log_path after despite_failures family nodes ranks=ranks_per_node "
    "resources=reserved seconds=time_limit_seconds"
)

# The report of `doctor`.
DOCTOR_REPORT = Format("gapsum-doctor")
DOCTOR_FINDINGS = Keys("preset parameters folder ranks folder_is_shared bus_bytes_per_second problems")
DOCTOR_RANK = Keys("rank host torch cuda driver gpu gpu_memory_bytes cpus memory_bytes speed")
DOCTOR_SPEED = Keys(
    "fast_paths pass_tokens tokens_per_second flops_per_second peak_flops share_of_peak used_memory_bytes"
)
DOCTOR_PROBLEM = Keys("check message remedy ranks")
