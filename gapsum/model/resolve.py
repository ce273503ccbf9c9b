"""Says what the model is that a user names: its kind, its config, its files and its fingerprint. Needs no torch.

Every command that takes MODEL, `--init`, `--tokenizer` or `--checker` calls `resolve_model`. A new kind of model is a
member of `ModelKind` and a case in `Model.kind`. A new place where a model can lie is a case in
`gapsum.io.models.model_source`, which finds and fetches the files. A checkpoint has no such files until
`gapsum.model.checkpoints` writes them.
"""

import enum
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats, storage
from gapsum.io.folder import require_same_settings
from gapsum.io.migrations import matches_old_hash
from gapsum.io.models import model_source
from gapsum.io.models.fingerprint import Fingerprint, weight_files
from gapsum.io.scratch import temporary_folder
from gapsum.model.architecture import Architecture
from gapsum.model.checkpoints.source import CheckpointSource, find_checkpoint_source, run_and_step
from gapsum.model.checkpoints.writing import write_model, write_without_weights
from gapsum.model.config import embedding_rows, is_encoder_decoder, read_non_null_values
from gapsum.model.family import CAUSAL, STOCK, Family, family_of
from gapsum.runtime.errors import GapsumError

ENDPOINT_PREFIX = "openai:"
# A BERTSUM's config.json is that of its encoder, with this key for the rest.
BERTSUM_KEY = "bertsum"


class ModelKind(enum.Enum):
    """What a model is. This decides which commands accept it, and which class runs it."""

    # An encoder-decoder that gapsum implements itself, such as PEGASUS. `Model.family` says which.
    OWN_FAMILY = enum.auto()
    # Any other encoder-decoder, such as T5 or BART. transformers builds it.
    STOCK_ENCODER_DECODER = enum.auto()
    BERTSUM_EXTRACTOR = enum.auto()
    BERTSUM_ABSTRACTOR = enum.auto()
    # A causal language model, such as Llama, Qwen or GPT-2, which is asked for a summary in a prompt.
    DECODER_ONLY = enum.auto()
    # BERT and its like, with or without a classifier. A transformers model of no other kind counts as one.
    ENCODER = enum.auto()
    # A CTranslate2 folder from `gapsum export`.
    EXPORT = enum.auto()
    # A model behind an OpenAI-compatible server.
    ENDPOINT = enum.auto()

    @property
    def is_trainable_generator(self) -> bool:
        """Whether this is an encoder-decoder or a decoder-only model, whose weights gapsum can train."""
        return self in (ModelKind.OWN_FAMILY, ModelKind.STOCK_ENCODER_DECODER, ModelKind.DECODER_ONLY)

    @property
    def is_bertsum(self) -> bool:
        """Whether this is one of BERTSUM's models."""
        return self in (ModelKind.BERTSUM_EXTRACTOR, ModelKind.BERTSUM_ABSTRACTOR)


def resolve_model(name: str | os.PathLike[str], *, on_server: bool = False) -> "Model":
    """Return the model that a run, checkpoint, snapshot, adapter, export, folder, URL or hub name stands for.

    `openai:NAME` is a model on a server, and with `on_server` so is a bare name.
    """
    name = os.fspath(name)
    if on_server or name.startswith(ENDPOINT_PREFIX):
        return Model(name, ENDPOINT_PREFIX + name.removeprefix(ENDPOINT_PREFIX), is_endpoint=True)
    return Model(name, model_source.canonical_path(name), is_endpoint=False)


@dataclass(frozen=True)
class Model:
    """A model that a user has named. Each file is fetched when it is first needed, and the weights only on request.

    A model that does not exist raises `MissingInputError` only then, since an earlier stage may have yet to make it.
    """

    # The name as the user gave it, for messages.
    name: str
    # A name that means the same from any working folder, for storing and for other processes.
    canonical_name: str
    is_endpoint: bool
    # The temporary folder into which `fixed` has written the model of a checkpoint, or a sweep's winner.
    written_folder: str | None = None

    # What it is

    @functools.cached_property
    def kind(self) -> ModelKind:
        """The model's kind. The first case that fits wins: an export also has the config of its original."""
        if self.is_endpoint:
            return ModelKind.ENDPOINT
        config = self.config
        if model_source.is_export(self.folder):
            return ModelKind.EXPORT
        if BERTSUM_KEY in config:
            formats.BERTSUM.check(self.name, config[BERTSUM_KEY])
            return ModelKind.BERTSUM_EXTRACTOR if config[BERTSUM_KEY]["extracts"] else ModelKind.BERTSUM_ABSTRACTOR
        if self.family.architecture:
            return ModelKind.OWN_FAMILY
        if is_encoder_decoder(config):
            return ModelKind.STOCK_ENCODER_DECODER
        if self.family is CAUSAL:
            return ModelKind.DECODER_ONLY
        return ModelKind.ENCODER

    @property
    def has_config(self) -> bool:
        """Whether there is a config.json. A folder that holds only a tokenizer has none, and so has no kind."""
        return os.path.exists(os.path.join(self.folder, "config.json"))

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The contents of the model's config.json."""
        config = model_source.read_config(self.folder, self.name)
        if not isinstance(config, dict):
            raise GapsumError(f"{self.name} is not a model: its config.json holds no JSON object.")
        return config

    @property
    def model_type(self) -> str:
        """transformers' name for the architecture, such as "t5", or "" if the config gives none."""
        return self.config.get("model_type") or ""

    @property
    def hidden_size(self) -> int | None:
        """The hidden size of the encoder, or of a decoder-only model, if the config gives it."""
        # Some configs have a section for each side, or one for text beside one for images.
        section = self.config.get("encoder") or self.config.get("text_config") or self.config
        return next((section[key] for key in ("d_model", "hidden_size", "n_embd", "n_embed") if section.get(key)), None)

    @property
    def embedding_rows(self) -> int | None:
        """The number of ids with a row, if the config gives it. A tokenizer may have more, as bart-large-cnn's has."""
        return embedding_rows(self.config)

    @property
    def family(self) -> Family:
        """The entry in the table of families that builds this model, or the original of this export."""
        family = family_of(self.config)
        # A chat model's config need not name the class with its LM head.
        is_chat_model = family is STOCK and not is_encoder_decoder(self.config) and _has_chat_template(self.folder)
        return CAUSAL if is_chat_model else family

    @property
    def architecture(self) -> Architecture | None:
        """The sizes of a model of one of gapsum's own families, and None for any other."""
        return self.family.read_architecture(self.config, self.name)

    def estimated_architecture(self) -> Architecture:
        """Return the sizes of a model of any family, for estimates of its cost."""
        if architecture := self.architecture:
            return architecture
        # These import torch and transformers.
        from gapsum.model.causal.estimate import estimate_causal_architecture
        from gapsum.model.stock.estimate import approximate_as_pegasus

        if self.family is CAUSAL:
            return estimate_causal_architecture(self.folder, self.name)
        return approximate_as_pegasus(self.folder, self.name)

    @property
    def last_optimizer(self) -> str | None:
        """The optimizer that last trained the model, if gapsum trained it."""
        if self.is_endpoint:
            return None
        path = os.path.join(self.folder, model_source.TRAINED_WITH_FILE)
        return formats.TRAINED_WITH.read(path).get("optimizer") if os.path.exists(path) else None

    @property
    def drawn_share(self) -> float:
        """The share of its corpus's tokens whose embeddings `tokenizer adapt` drew at random, or 0 for other models."""
        path = os.path.join(self.folder, model_source.ADAPTATION_FILE)
        return formats.ADAPTATION.read(path)["report"]["drawn_share"] if formats.ADAPTATION.peek(path) else 0.0

    # Its files

    @functools.cached_property
    def folder(self) -> str:
        """A local transformers folder with the configs and the tokenizer. It may lack the weights."""
        if source := self._unwritten_checkpoint:
            source.steps()  # This raises if there is no such checkpoint.
            folder = temporary_folder()
            write_without_weights(source.run, folder)
            return folder
        return model_source.local_folder(self._source, weights=False)

    @functools.cached_property
    def folder_with_weights(self) -> str:
        """A local transformers folder with all files. Asking for it downloads the weights of a remote model."""
        return model_source.local_folder(self._source_of_weights, weights=True)

    def weight_bytes(self) -> int:
        """Return the size of the weights' files, which are downloaded if need be."""
        folder = self.folder_with_weights
        return sum(os.path.getsize(os.path.join(folder, name)) for name in weight_files(os.listdir(folder)))

    def fingerprint(self) -> Fingerprint:
        """Return the hashes of the files as they are at this moment. A model on the hub is downloaded for them."""
        return model_source.model_fingerprint(self._source_of_weights)

    @property
    def _source(self) -> str:
        """The name under which the files are found."""
        if self.is_endpoint:
            raise GapsumError(f"{self.name} is on a server, and its files are needed. Name a folder or a hub model.")
        return self.written_folder or self.name

    @functools.cached_property
    def _source_of_weights(self) -> str:
        """The name under which the weights are found. For a checkpoint, they are first written to a folder."""
        return self.fixed()._source if self._unwritten_checkpoint else self._source

    # Checkpoints

    def checkpoint_source(self, average: int = 1) -> CheckpointSource | None:
        """Return where the weights come from, if this is a checkpoint or an unfinished run, and otherwise None.

        For an `average` of several checkpoints, a finished run and a snapshot count too. Any other model is refused.
        """
        if self.is_endpoint or self.written_folder:
            return None
        source = find_checkpoint_source(self.name)
        if source or average == 1:
            return source
        run, step = run_and_step(self.canonical_name) or (self.canonical_name, None)
        if not formats.RUN.peek(storage.join(run, "config.json")):
            _ = self.config  # This raises the error for a model that does not exist yet.
            raise GapsumError(f"--average takes a run or one of its checkpoints, and {self.name} is neither.")
        source = CheckpointSource(run, step)
        if not storage.list_names(source.checkpoints):
            raise GapsumError(f"{run} has kept no checkpoints to average. Train with --keep-weights all.")
        return source

    def fixed(self, average: int = 1) -> "Model":
        """Return the model as it is at this moment, or the mean of its last `average` checkpoints.

        A checkpoint is verified and written to a temporary folder, so that its run may remove it. An unfinished run
        gives its newest checkpoint, and the user is told which. A command calls this once, when its work begins, and a
        job that can be continued calls `checkpoints.copies.keep_copy` instead. A running sweep's winner is copied too.
        """
        source = self.checkpoint_source(average)
        if source is None:
            is_settled = self.is_endpoint or self.written_folder
            copy = None if is_settled else model_source.copy_of_contested_winner(self.name)
            return Model(self.name, self.canonical_name, is_endpoint=False, written_folder=copy) if copy else self
        with source.opened(average) as checkpoints:
            folder = temporary_folder()
            write_model(source.run, checkpoints, folder)
        last = checkpoints[-1].folder
        return Model(last if source.step is None else self.name, last, is_endpoint=False, written_folder=folder)

    @functools.cached_property
    def _unwritten_checkpoint(self) -> CheckpointSource | None:
        """The checkpoint that stands in for a folder of files, if there is no such folder.

        A run that is being extended keeps its older model until `fixed` is called, since jobs that began from that
        model go on with it.
        """
        source = self.checkpoint_source()
        return None if source is None or source.has_older_model else source

    # Checks that several commands share

    def require_newest(self) -> None:
        """Raise if this is a run that did not save the model of its last training. New work calls this."""
        if not self.is_endpoint:
            model_source.require_newest(self.name)

    def require_unchanged(self, out: str, stored: Mapping[str, Any], keys: tuple[str, str], remedy: str) -> None:
        """Raise if the model has changed since the job in `out` stored its fingerprint.

        `keys` are those under which `stored` has the hash of the weights and, if at all, the hash of the settings.
        """
        weights_key, settings_key = keys
        fingerprint = self.fingerprint()
        present = {weights_key: fingerprint.weights, settings_key: fingerprint.settings}
        if matches_old_hash(self.name, stored[weights_key]):
            del present[weights_key]
        require_same_settings(out, stored, present, remedy)

    def require_trainable(self, remedy: str = "") -> None:
        """Raise unless this model writes text and can be trained. `remedy` is for other transformers models."""
        if self.kind is ModelKind.ENDPOINT:
            raise GapsumError(
                f"{self.name} is on a server, and cannot be trained. Name a model whose weights you have."
            )
        if self.kind is ModelKind.EXPORT:
            raise GapsumError(f"{self.name} is an export, which cannot be trained. Name the model that it came from.")
        if not self.kind.is_trainable_generator:
            cause = f"{self.name} is a '{self.model_type}' model, which is not an encoder-decoder or decoder-only."
            raise GapsumError(f"{cause} {remedy}".rstrip())


def _has_chat_template(folder: str) -> bool:
    """Return whether a folder has a chat template, in a file of its own or in the tokenizer's config."""
    has_own_file = os.path.exists(os.path.join(folder, "chat_template.jinja"))
    return has_own_file or bool(read_non_null_values(folder, "tokenizer_config.json").get("chat_template"))
