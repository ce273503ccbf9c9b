"""Defines BERTSUM's two networks, the extractor and the abstractor, and saves and loads them."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.encoder import EXTRA_WEIGHTS_PREFIX, SentenceEncoder, build_encoder_config
from finetune.models.bertsum.presets import HEADS
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch, PackedSequences
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.blocks import PegasusBlock, PegasusStack, initialize_linears
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.model.resolve import BERTSUM_KEY, Model
from gapsum.model.weights import save_model
from gapsum.runtime.errors import GapsumError

_ENCODER_PREFIX = "encoder.model."


class Extractor(nn.Module):
    """Classifies sentences: p(sentence) = sigmoid(w · layers([CLS] vectors + sinusoids) + b)."""

    def __init__(self, encoder: SentenceEncoder, design: BertsumDesign, dropout: float = 0.0) -> None:
        super().__init__()
        self._dropout = dropout
        hidden = encoder.hidden
        heads = math.gcd(hidden, HEADS)
        blocks = [PegasusBlock(hidden, heads, design.feed_forward, "gelu", decoder=False) for _ in range(design.layers)]
        self.sentences = PegasusStack(blocks, hidden, design.positions // 2)
        self.head = nn.Linear(hidden, 1)
        initialize_linears(self)
        self.encoder = encoder

    def logits(self, source: PackedSequences, sentences: PackedSequences) -> Tensor:
        """Return a logit for each sentence, [sentences]. `sentences` only says how many each source has."""
        # Indexing with a boolean mask would make the host wait for the GPU to count the matches.
        cls_positions = torch.nonzero_static(source.tokens == self.encoder.cls, size=len(sentences.tokens))[:, 0]
        cls_vectors = self.encoder(source).index_select(0, cls_positions)  # [sentences, hidden]
        dropout = self._dropout if self.training else 0.0
        sentence_states = self.sentences(cls_vectors, sentences, dropout)  # [sentences, hidden]
        return self.head(sentence_states).float()[:, 0]

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return the summed binary cross-entropy. The labels are 1 for the oracle's sentences, and 0 for the others."""
        labels = batch.labels.clamp(min=0).float()
        loss_weights = (batch.labels != IGNORE_INDEX).float()
        logits = self.logits(batch.source, batch.target)
        return functional.binary_cross_entropy_with_logits(logits, labels, loss_weights, reduction="sum")


class Abstractor(PegasusNetwork):
    """Generates summaries with BERTSUM's encoder and a decoder, which in the paper is PEGASUS's with GELU."""

    encoder: SentenceEncoder
    encoder_uses_shared_embedding = False

    def __init__(
        self,
        encoder: SentenceEncoder,
        design: BertsumDesign,
        target_tokens: int,
        dropout: float = 0.0,
        smoothing: float = 0.0,
    ) -> None:
        vocab_size = encoder.model.config.vocab_size
        heads = math.gcd(encoder.hidden, HEADS)
        architecture = PegasusArchitecture.symmetric(
            vocab_size, design.layers, encoder.hidden, design.feed_forward, heads
        )
        architecture = dataclasses.replace(
            architecture, encoder_layers=0, positions=target_tokens, activation="gelu", start_token=encoder.cls
        )
        super().__init__(architecture, dropout, smoothing)
        self.encoder = encoder

    def copy_encoder_embedding(self) -> None:
        """Initialize the decoder's embedding matrix from the encoder's, as the original code does."""
        encoder_embedding = self.encoder.model.get_input_embeddings().weight
        if encoder_embedding.shape == self.embedding.shape:  # ALBERT's is narrower than its hidden size.
            self.embedding.data.copy_(encoder_embedding)

    def encode(self, source: PackedSequences) -> Tensor:
        """Return the encoder's hidden states, [tokens, hidden]."""
        return self.encoder(source)


def _stored_name(name: str) -> str:
    """Return a weight's name in model.safetensors, apart from the encoder's base model prefix."""
    if name.startswith(_ENCODER_PREFIX):
        return name.removeprefix(_ENCODER_PREFIX)
    return EXTRA_WEIGHTS_PREFIX + name


def _is_sinusoids(name: str) -> bool:
    """Return whether a weight is a sinusoidal position embedding, which is computed and not stored."""
    return name in ("sentences.embed_positions.weight", "decoder.embed_positions.weight")


def save_bertsum(folder: str, weights: Mapping[str, StoredTensor], config: Any, design: BertsumDesign) -> None:
    """Write a BERTSUM's weights and config, in such a way that `AutoModel` loads the fine-tuned encoder.

    The encoder's weights get the prefix that they have in any model with a head, such as `bert.`. Without it,
    transformers 4 takes `bertsum.` for that prefix, and loads no weights at all.
    """
    base_prefix = transformers.MODEL_MAPPING[type(config)].base_model_prefix
    stored = {}
    for name, tensor in weights.items():
        if name.startswith(_ENCODER_PREFIX):
            stored[f"{base_prefix}.{_stored_name(name)}"] = tensor
        elif not _is_sinusoids(name):
            stored[_stored_name(name)] = tensor
    save_model(folder, stored, config.to_diff_dict() | design.as_config())


def load_bertsum(model: Model, cls: int, target_tokens: int) -> Extractor | Abstractor:
    """Return the network of a saved BERTSUM. `cls` is the id of its [CLS] token."""
    design = BertsumDesign.of_model(model)
    assert design is not None
    stored_encoder = {name: value for name, value in model.config.items() if name != BERTSUM_KEY}
    encoder = SentenceEncoder(build_encoder_config(stored_encoder, design.positions), design, cls)
    network = Extractor(encoder, design) if design.extracts else Abstractor(encoder, design, target_tokens)
    load_bertsum_weights(model.folder_with_weights, network, with_encoder=True)
    return network


def load_bertsum_weights(folder: str, model: Extractor | Abstractor, *, with_encoder: bool) -> None:
    """Copy a saved BERTSUM's weights into `model`: all of them, or only those outside the encoder."""
    try:
        stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
        base_prefix = f"{model.encoder.model.base_model_prefix}."
        stored = {name.removeprefix(base_prefix): tensor for name, tensor in stored.items()}
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                is_wanted = with_encoder or not name.startswith("encoder.")
                if is_wanted and not _is_sinusoids(name):
                    tensor.copy_(stored[_stored_name(name)].view(tensor.shape))
    except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise GapsumError(f"The weights in {folder} are damaged, or are not this model's: {error}") from error
