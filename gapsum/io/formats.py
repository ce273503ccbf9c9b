"""Every format that gapsum stores: its name, its version and its keys.

Users' folders depend on what stands here, and not on the classes in memory, which may be renamed freely. Whatever an
earlier release stored differently is handled in `migrations.py`. A change that an earlier release would misread raises
the version. Each format has a fixture in `tests/compat`.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gapsum.io import migrations, storage
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """A JSON object that names its `format` and `format_version`."""

    name: str
    version: int = 1
    # Brings the contents of an older file up to date, in place.
    migrate: Callable[[dict[str, Any]], None] | None = None

    @property
    def header(self) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version}

    def check(self, path: str, stored: Any) -> None:
        """Refuse another format and a later version. An earlier one is brought up to date, in place."""
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise GapsumError(f"{path} is not in the format '{self.name}'.")
        if (version := stored.get("format_version")) not in range(1, self.version + 1):
            raise GapsumError(
                f"{path} has format version {version}, and this gapsum reads version {self.version}. Upgrade gapsum."
            )
        if self.migrate:
            self.migrate(stored)
        stored.update(self.header)

    def read(self, path: str) -> dict[str, Any]:
        """The JSON file's contents, checked and up to date."""
        stored = storage.read_json(path)
        self.check(path, stored)
        return stored


@dataclass(frozen=True)
class Keys:
    """The stored form of an object within a format."""

    # Separated by spaces. `key=attribute` is a key whose attribute has another name.
    names: str
    # Keys that older files lack, with the values that those files mean.
    later: Mapping[str, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[str, str]:
        return {name.partition("=")[0]: name.rpartition("=")[2] for name in self.names.split()}

    def dump(self, value: object) -> dict[str, Any]:
        return {key: getattr(value, attribute) for key, attribute in self.attributes.items()}

    def load(self, kind: Callable[..., T], stored: Mapping[str, Any]) -> T:
        """Raises KeyError or TypeError where `stored` is damaged."""
        values = {**copy.deepcopy(dict(self.later)), **stored}
        return kind(**{attribute: values[key] for key, attribute in self.attributes.items()})


REJECTED = Keys("file line reason")

# Raise the versions of CORPUS and SHARD_JOB whenever a readable file would give other documents, and let the migration
# say in `valid_files_pattern` which files are still read the same.
CORPUS = Format("gapsum-corpus", 3, migrations.migrate_corpus)
CORPUS_JOB = Keys(
    "settings inputs=stamps part_bytes=batch_bytes groups=group_lengths sample_bytes "
    "valid_files_pattern skipped_files_pattern"
)

TOKENIZER = Format("gapsum-tokenizer", 1, migrations.migrate_tokenizer)
TOKENIZER_REPORT = Keys(
    "size fingerprint files rejected_records trained_bytes measured_bytes measured_on_held_out tokens_per_word "
    "characters_per_token unknown_rate"
)

SHARDS = Format("gapsum-shards", 1, migrations.migrate_shards)
SHARD_JOB = Format("gapsum-shard-job", 3, migrations.migrate_shard_job)
SHARD_JOB_RECORD = Keys(
    "settings tar_text_bytes=batch_bytes held_out_interval group_lengths sample_bytes files=stamps "
    "valid_files_pattern skipped_files_pattern"
)
SHARD_GROUP = Keys("tars rejected held_out")

# The versions of the rules that divide a data set, which runs and submissions record. The first drew single rows, and
# found splits in parts of file names.
FIRST_SPLIT_RULES, SPLIT_RULES = 1, 2

RUN = Format("gapsum-run", 2, migrations.migrate_run)
# In a run's `derived`: its labelled data set.
RUN_DATASET = Keys("name known=catalog_name train_examples lead_sentences")
# In a model's folder: the `optimizer` that trained it last.
TRAINED_WITH = Format("gapsum-trained-with")
# In an adapter's folder: the fingerprint of the `weights` that it was trained on.
ADAPTER_BASE = Format("gapsum-adapter-base")
# By tracker, the id of the run there.
TRACKER = Format("gapsum-tracker")
ARCHITECTURE = Keys(
    "rows=vocab_size hidden encoder_layers decoder_layers encoder_heads decoder_heads encoder_feed_forward "
    "decoder_feed_forward positions activation scale_embedding start_token shared family"
)
HARDWARE_LAYOUT = Keys("device memory_bytes ranks zero_stage bf16 offload activation_checkpointing optimizer")
TEST_SUMMARY = Keys("text details")

CHECKPOINT = Format("gapsum-checkpoint", 1, migrations.migrate_checkpoint)
RANKING = Keys("best validations_since_best")
LOSS_WATCH = Keys("calm_step high_steps seen=averaged_steps mean=mean_loss lowest=lowest_loss validation_loss")

# A model's decoding.json. Its keys, like those of a run's `derived.start.decoding`, are the fields of `Decoding`.
DECODING = Format("gapsum-decoding", 1, migrations.migrate_decoding)

# In the folder of `export`: its `settings`, its `files`, and the `positions` that it has, if they are limited.
EXPORT = Format("gapsum-export", 1, migrations.migrate_export)
# Beside the file of `summarize --out`: its `settings`, the model's `weight_bytes`, and the `rows` made in `seconds`.
SUMMARIES_JOB = Format("gapsum-summaries-job", 2, migrations.migrate_summaries_job)

BERTSUM = Format("gapsum-bertsum")
BERTSUM_DESIGN = Keys("extracts layers feed_forward interval_segments positions")

# Its version is part of the cache's key: raise it whenever the same files would give other rows. If only users'
# files would, raise `SplitRules.files_cache_key` instead.
DATASET = Format("gapsum-dataset", 1, migrations.migrate_dataset)

SWEEP = Format("gapsum-sweep", 1, migrations.migrate_sweep)
SWEEP_FOLDER = Keys("datasets models cells failures complete")
SWEEP_CELL = Keys("dataset model examples seed grid shared")

HUMAN_STUDY = Format("gapsum-human")
HUMAN_KEY = Keys("task systems items")
HUMAN_ITEM = Keys("rater document systems question answer")

# A TOML file that users write, and of which a recipe's folder keeps a copy in `.jobs/recipes/`. It gives only its
# version, and may leave that out.
RECIPE = Format("gapsum-recipe")

SUBMISSION = Format("gapsum-submission", 1, migrations.migrate_submission)
SUBMITTED_STAGE = Keys("name folder handle finish_mark")

SLURM_JOB = Format("gapsum-slurm-job")
SLURM_RECORD = Keys("state failures fruitless=restarts_without_progress")

RAY_JOB = Format("gapsum-ray-job")
RAY_PLAN = Keys("working_folder at_once max_restarts variables stages")
RAY_STAGE = Keys(
    "name arguments kind folder log=log_path after despite_failures family nodes ranks=ranks_per_node "
    "resources=reserved seconds=time_limit_seconds"
)

DOCTOR_REPORT = Format("gapsum-doctor")
DOCTOR_FINDINGS = Keys("preset parameters folder ranks folder_is_shared bus_bytes_per_second problems")
DOCTOR_RANK = Keys("rank host torch cuda driver gpu gpu_memory_bytes cpus memory_bytes speed")
DOCTOR_SPEED = Keys(
    "fast_paths pass_tokens tokens_per_second flops_per_second peak_flops share_of_peak used_memory_bytes"
)
DOCTOR_PROBLEM = Keys("check message remedy ranks")
