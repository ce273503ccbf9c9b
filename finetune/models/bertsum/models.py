"""The extractor and the abstractor, and their folders."""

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
from finetune.models.bertsum.encoder import OWN_PREFIX, SentenceEncoder, encoder_config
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
    """p(sentence) = sigmoid(w · layers([CLS] vectors + sinusoids) + b)"""

    def __init__(self, encoder: SentenceEncoder, design: BertsumDesign, dropout: float = 0.0) -> None:
        super().__init__()
        hidden, self._dropout = encoder.hidden, dropout
        heads = math.gcd(hidden, HEADS)
        blocks = [PegasusBlock(hidden, heads, design.feed_forward, "gelu", decoder=False) for _ in range(design.layers)]
        self.sentences = PegasusStack(blocks, hidden, design.positions // 2)
        self.head = nn.Linear(hidden, 1)
        initialize_linears(self)
        self.encoder = encoder

    def logits(self, source: PackedSequences, sentences: PackedSequences) -> Tensor:
        """[sentences]. Of `sentences` only the boundaries are read."""
        # Indexing by a mask would wait for the GPU to count it.
        starts = torch.nonzero_static(source.tokens == self.encoder.cls, size=len(sentences.tokens))[:, 0]
        vectors = self.encoder(source).index_select(0, starts)
        return self.head(self.sentences(vectors, sentences, self._dropout * self.training)).float()[:, 0]

    def forward(self, batch: PackedBatch) -> Tensor:
        """Binary cross-entropy, summed. The batch's targets are 1 for the oracle's sentences, and 0 for the others."""
        labels, counted = batch.labels.clamp(min=0).float(), (batch.labels != IGNORE_INDEX).float()
        logits = self.logits(batch.source, batch.target)
        return functional.binary_cross_entropy_with_logits(logits, labels, counted, reduction="sum")


class Abstractor(PegasusNetwork):
    """The paper's decoder is PEGASUS's with GELU, so only the encoder differs."""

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
        rows, heads = encoder.model.config.vocab_size, math.gcd(encoder.hidden, HEADS)
        shape = PegasusArchitecture.symmetric(rows, design.layers, encoder.hidden, design.feed_forward, heads)
        shape = dataclasses.replace(
            shape, encoder_layers=0, positions=target_tokens, activation="gelu", start_token=encoder.cls
        )
        super().__init__(shape, dropout, smoothing)
        self.encoder = encoder

    def copy_word_vectors(self) -> None:
        """As in the original, the decoder's table starts as the encoder's. ALBERT's is too narrow for that."""
        words = self.encoder.model.get_input_embeddings().weight
        if words.shape == self.embedding.shape:
            self.embedding.data.copy_(words)

    def encode(self, source: PackedSequences) -> Tensor:
        return self.encoder(source)


def _stored_name(name: str) -> str:
    return name.removeprefix(_ENCODER_PREFIX) if name.startswith(_ENCODER_PREFIX) else OWN_PREFIX + name


def _is_sinusoids(name: str) -> bool:
    return name in ("sentences.embed_positions.weight", "decoder.embed_positions.weight")


def save_bertsum(folder: str, weights: Mapping[str, StoredTensor], config: Any, design: BertsumDesign) -> None:
    """`AutoModel` opens the folder as the fine-tuned encoder.

    The encoder's weights get the prefix that they have in any model with a head, such as `bert.`. Without it,
    transformers 4 takes `bertsum.` for that prefix, and loads no weights at all.
    """
    base_prefix = transformers.MODEL_MAPPING[type(config)].base_model_prefix
    stored = {
        f"{base_prefix}.{_stored_name(name)}" if name.startswith(_ENCODER_PREFIX) else _stored_name(name): tensor
        for name, tensor in weights.items()
        if not _is_sinusoids(name)
    }
    save_model(folder, stored, config.to_diff_dict() | design.as_config())


def load_bertsum(model: Model, cls: int, target_tokens: int) -> Extractor | Abstractor:
    """Return the network of a saved BERTSUM. `cls` is the id of its [CLS] token."""
    design = BertsumDesign.of_model(model)
    assert design is not None
    stored_encoder = {name: value for name, value in model.config.items() if name != BERTSUM_KEY}
    encoder = SentenceEncoder(encoder_config(stored_encoder, design.positions), design, cls)
    network = Extractor(encoder, design) if design.extracts else Abstractor(encoder, design, target_tokens)
    fill_from(model.folder_with_weights, network, with_encoder=True)
    return network


def fill_from(folder: str, model: Extractor | Abstractor, *, with_encoder: bool) -> None:
    try:
        stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
        base_prefix = f"{model.encoder.model.base_model_prefix}."
        stored = {name.removeprefix(base_prefix): tensor for name, tensor in stored.items()}
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                if not _is_sinusoids(name) and (with_encoder or not name.startswith("encoder.")):
                    tensor.copy_(stored[_stored_name(name)].view(tensor.shape))
    except (OSError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise GapsumError(f"The weights in {folder} are damaged, or are not this model's: {error}") from error
