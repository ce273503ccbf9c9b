"""Makes any BERT-like transformers model BERTSUM's encoder, with interval segments and enough positions."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from finetune.models.bertsum.design import BertsumDesign
from gapsum.model.batches.packing import PackedSequences
from gapsum.model.config import dropout_options
from gapsum.model.weights import load_pretrained
from gapsum.runtime.errors import GapsumError

# In a saved model, the weights that are not part of the transformers encoder have this before their names.
EXTRA_WEIGHTS_PREFIX = "bertsum."
# These model types are given a ready 4D attention mask. To build one itself, transformers would wait for the GPU to
# say whether there is padding. Other types add to the mask, and so need the usual 2D one.
_TYPES_WITH_4D_MASK = ("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra")


def build_encoder_config(stored: Mapping[str, Any], positions: int, dropout: float | None = None) -> Any:
    """Return the transformers config for the `stored` values, with position embeddings for `positions` tokens."""
    values = dict(stored)
    try:
        config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    except (KeyError, ValueError) as error:
        raise GapsumError(f"transformers does not know the encoder '{stored.get('model_type')}'.") from error
    if dropout is not None:
        config.update(dropout_options(config.to_dict(), dropout))
    with torch.device("meta"):
        embeddings = _position_embeddings(_build_model(config))
    if embeddings is not None:
        missing_rows = _first_position(embeddings) + positions - len(embeddings.weight)
        config.max_position_embeddings += max(missing_rows, 0)
    return config


class SentenceEncoder(nn.Module):
    """Encodes packed documents in which each sentence begins with the token `cls`.

    With interval segments, the sentences alternate between two segment embeddings. Those are the model's token types
    if it has two, and otherwise a new embedding.
    """

    def __init__(self, config: Any, design: BertsumDesign, cls: int) -> None:
        super().__init__()
        self.model = _build_model(copy.deepcopy(config))
        self.cls = cls
        self.hidden: int = config.hidden_size
        self._pad = config.pad_token_id or 0
        self._uses_token_types = design.interval_segments and getattr(config, "type_vocab_size", 0) >= 2
        self.segments: nn.Embedding | None = None
        if design.interval_segments and not self._uses_token_types:
            self.segments = nn.Embedding(2, self.model.get_input_embeddings().embedding_dim)
            nn.init.zeros_(self.segments.weight)  # With zeros, training starts from the pretrained model's outputs.

    def load_pretrained_weights(self, folder: str) -> None:
        """Load the weights of a pretrained encoder, or of a BERTSUM's encoder."""
        pretrained = _drop_pooler(load_pretrained(folder, "AutoModel"))
        pretrained_positions = _position_embeddings(pretrained)
        positions = _position_embeddings(self.model)
        if pretrained_positions is not None and positions is not None:
            _resize_position_embeddings(pretrained_positions, len(positions.weight))
        self.model.load_state_dict(pretrained.state_dict())

        weights_path = os.path.join(folder, "model.safetensors")
        if self.segments is not None and os.path.exists(weights_path):
            name = f"{EXTRA_WEIGHTS_PREFIX}encoder.segments.weight"
            with safetensors.safe_open(weights_path, "pt") as stored:
                if name in stored.keys():  # noqa: SIM118
                    self.segments.weight.data.copy_(stored.get_tensor(name))

    def require_usable(self, positions: int, name: str) -> None:
        """Raise if a trial forward pass fails. transformers has no other way to tell what an encoder can read."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad():
                self(PackedSequences.of([[self.cls] * positions]))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise GapsumError(
                f"The '{self.model.config.model_type}' encoder of {name} cannot read {positions:,} tokens as BERT "
                f"would ({error}). If it was made for fewer, lower --input-tokens; otherwise give another as --init."
            ) from error
        self.train(was_training)

    def forward(self, source: PackedSequences) -> Tensor:
        """Return the packed hidden states [tokens, hidden], in fp32. The batch is padded only within this method."""
        padded_indices = (source.example, source.positions)
        padding = source.tokens.new_full((len(source.lengths), source.longest), self._pad)
        input_ids = padding.index_put(padded_indices, source.tokens)  # [documents, longest]
        lengths = source.boundaries.diff()
        is_token = torch.arange(source.longest, device=input_ids.device) < lengths[:, None]  # [documents, longest]
        sentence_indices = (input_ids == self.cls).cumsum(1) - 1
        segment_ids = sentence_indices % 2

        inputs = {"input_ids": input_ids}
        if self._uses_token_types:
            inputs["token_type_ids"] = segment_ids
        elif self.segments is not None:
            inputs = {"inputs_embeds": self.model.get_input_embeddings()(input_ids) + self.segments(segment_ids)}

        config = self.model.config
        if config.model_type in _TYPES_WITH_4D_MASK and config._attn_implementation == "sdpa":
            attention_mask = is_token[:, None, None].expand(-1, 1, source.longest, -1)
        else:
            attention_mask = is_token.long()
        hidden_states = self.model(**inputs, attention_mask=attention_mask)[0]  # [documents, longest, hidden]
        return hidden_states[padded_indices].float()


def _build_model(config: Any) -> Any:
    """Return the transformers encoder for a config, with random weights in fp32."""
    return _drop_pooler(transformers.AutoModel.from_config(config, dtype=torch.float32))


def _drop_pooler(model: Any) -> Any:
    """Drop the pooler, and return the model. ZeRO fails on parameters without gradients."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model


def _position_embeddings(model: Any) -> nn.Embedding | None:
    """Return the model's absolute position embeddings, or None if its positions are relative."""
    embeddings = getattr(model, "embeddings", None)
    return getattr(embeddings, "position_embeddings", None)


def _first_position(embeddings: nn.Embedding) -> int:
    """Return the row of position 0. RoBERTa's positions begin after its padding row."""
    return 0 if embeddings.padding_idx is None else embeddings.padding_idx + 1


def _resize_position_embeddings(embeddings: nn.Embedding, row_count: int) -> None:
    """Give the embeddings `row_count` rows, in place. New positions repeat the trained ones from the start."""
    first = _first_position(embeddings)
    trained_positions = len(embeddings.weight) - first
    rows = torch.arange(row_count)
    rows[first:] = first + (rows[first:] - first) % trained_positions
    embeddings.weight = nn.Parameter(embeddings.weight[rows])
