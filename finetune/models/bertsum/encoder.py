"""Any BERT-like transformers encoder, with interval segments and as many positions as are needed."""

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

# In a saved model, what is not the transformers encoder has this before its name.
OWN_PREFIX = "bertsum."
# Making the mask itself, transformers waits for the GPU to say whether there is padding. Other families add to it.
_TAKE_A_FINISHED_MASK = ("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra")


def encoder_config(stored: Mapping[str, Any], positions: int, dropout: float | None = None) -> Any:
    """A transformers config that has room for `positions` tokens."""
    values = dict(stored)
    try:
        config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    except (KeyError, ValueError) as error:
        raise GapsumError(f"transformers does not know the encoder '{stored.get('model_type')}'.") from error
    if dropout is not None:
        config.update(dropout_options(config.to_dict(), dropout))
    with torch.device("meta"):
        table = _position_table(_without_pooler(transformers.AutoModel.from_config(config, dtype=torch.float32)))
    if table is not None:
        config.max_position_embeddings += max(_first_position(table) + positions - len(table.weight), 0)
    return config


def _position_table(model: Any) -> nn.Embedding | None:
    """None where positions are relative."""
    return getattr(getattr(model, "embeddings", None), "position_embeddings", None)


def _first_position(table: nn.Embedding) -> int:
    """RoBERTa's positions begin after its padding row."""
    return 0 if table.padding_idx is None else table.padding_idx + 1


def _without_pooler(model: Any) -> Any:
    """It would get no gradient, which ZeRO cannot bear."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model


class SentenceEncoder(nn.Module):
    """Reads packed tokens in which each sentence begins with `cls`, and pads them only for its own pass."""

    def __init__(self, config: Any, design: BertsumDesign, cls: int) -> None:
        super().__init__()
        self.model = _without_pooler(transformers.AutoModel.from_config(copy.deepcopy(config), dtype=torch.float32))
        self.cls, self._pad = cls, config.pad_token_id or 0
        self.hidden: int = config.hidden_size
        self._has_segments = design.interval_segments and getattr(config, "type_vocab_size", 0) >= 2
        self.segments: nn.Embedding | None = None
        if design.interval_segments and not self._has_segments:
            self.segments = nn.Embedding(2, self.model.get_input_embeddings().embedding_dim)
            nn.init.zeros_(self.segments.weight)  # So that it begins as the pretrained model.

    def load_start(self, folder: str) -> None:
        """The weights of a pretrained encoder, or of an earlier BERTSUM. Further positions repeat the known ones."""
        start = _without_pooler(load_pretrained(folder, "AutoModel"))
        if (table := _position_table(start)) is not None and (own := _position_table(self.model)) is not None:
            first, rows = _first_position(table), torch.arange(len(own.weight))
            rows[first:] = first + (rows[first:] - first) % (len(table.weight) - first)
            table.weight = nn.Parameter(table.weight[rows])
        self.model.load_state_dict(start.state_dict())
        if self.segments is not None and os.path.exists(path := os.path.join(folder, "model.safetensors")):
            with safetensors.safe_open(path, "pt") as stored:
                if (name := f"{OWN_PREFIX}encoder.segments.weight") in stored.keys():  # noqa: SIM118
                    self.segments.weight.data.copy_(stored.get_tensor(name))

    def require_usable(self, positions: int, name: str) -> None:
        """One trial pass, since transformers does not say what a family of encoders needs."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()(PackedSequences.of([[self.cls] * positions]))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise GapsumError(
                f"The '{self.model.config.model_type}' encoder of {name} cannot read {positions:,} tokens as BERT "
                f"would ({error}). If it was made for fewer, lower --input-tokens; otherwise give another as --init."
            ) from error
        self.train(was_training)

    def forward(self, source: PackedSequences) -> Tensor:
        """[tokens, hidden], in fp32."""
        places = source.example, source.positions
        tokens = source.tokens.new_full((len(source.lengths), source.longest), self._pad).index_put(
            places, source.tokens
        )
        visible = torch.arange(source.longest, device=tokens.device) < source.boundaries.diff()[:, None]
        segments = ((tokens == self.cls).cumsum(1) - 1) % 2
        inputs = {"input_ids": tokens}
        if self._has_segments:
            inputs["token_type_ids"] = segments
        elif self.segments is not None:
            inputs = {"inputs_embeds": self.model.get_input_embeddings()(tokens) + self.segments(segments)}
        mask, config = visible.long(), self.model.config
        if config.model_type in _TAKE_A_FINISHED_MASK and config._attn_implementation == "sdpa":
            mask = visible[:, None, None].expand(-1, 1, source.longest, -1)
        return self.model(**inputs, attention_mask=mask)[0][places].float()
