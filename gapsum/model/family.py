"""`FAMILIES` lists the model families, and these functions find the family and the architecture of a model.

torch is not imported until a `ModelSpec` is made, so that settings can be checked without it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gapsum.io import formats
from gapsum.model.architecture import Architecture, Dimensions
from gapsum.model.config import is_decoder_only
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.pegasus.architecture import PegasusArchitecture

if TYPE_CHECKING:
    from gapsum.model.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    """A family is one kind of model, with the code that builds, loads and saves it."""

    # Runs store this name, so it must not change.
    name: str
    # This imports the family's `ModelSpec`, and with it torch, and returns that class.
    import_spec_class: Callable[[], Callable[..., "ModelSpec"]]
    # A family that has an architecture can be trained from scratch and pretrained, and takes inputs of any length.
    architecture: type[Architecture] | None = None
    # Such a family reads text with a vocabulary from `gapsum tokenizer train`. The others use `AutoTokenizer`.
    has_own_vocabulary: bool = False

    def read_architecture(self, config: Mapping[str, Any], model_name: str) -> Architecture | None:
        """Read the architecture from a transformers `config.json`. Return None if the family has no such class."""
        if self.architecture is None:
            return None
        return self.architecture.from_config(config, model_name)

    def spec(
        self,
        architecture: Architecture | None,
        pretrained: str | None = None,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        lora: int | None = None,
        decoder_layers: int | None = None,
    ) -> "ModelSpec":
        """Return the `ModelSpec` of a model that starts from the folder or hub name `pretrained`, or from scratch.

        `lora` is the rank of the adapters that are trained in place of the pretrained weights. With `decoder_layers`,
        only so many of the pretrained decoder's layers are kept, and `architecture` must have that many.
        """
        spec_class = self.import_spec_class()
        if not (lora and pretrained):
            return spec_class(architecture, pretrained, dropout, label_smoothing, decoder_layers)

        from gapsum.model.lora import LoraSpec

        if architecture is not None:  # peft gives the encoder and the decoder separate adapters.
            architecture = dataclasses.replace(architecture, shared=False)
        make_base_spec = functools.partial(spec_class, architecture, pretrained, dropout, label_smoothing)
        return LoraSpec(make_base_spec, pretrained, lora)


def _import_pegasus_spec() -> type["ModelSpec"]:
    from gapsum.model.pegasus.network import PegasusSpec

    return PegasusSpec


def _import_modern_spec() -> type["ModelSpec"]:
    from gapsum.model.modern.network import ModernSpec

    return ModernSpec


def _import_stock_spec() -> type["ModelSpec"]:
    from gapsum.model.stock.spec import StockSpec

    return StockSpec


def _import_causal_spec() -> type["ModelSpec"]:
    from gapsum.model.causal.spec import CausalSpec

    return CausalSpec


# This family takes the decoder-only models of transformers.
CAUSAL = Family("causal", _import_causal_spec)
# This family takes every transformers model that belongs to no other.
STOCK = Family("transformers", _import_stock_spec)
FAMILIES = {
    family.name: family
    for family in (
        Family("pegasus", _import_pegasus_spec, PegasusArchitecture, has_own_vocabulary=True),
        Family("modern", _import_modern_spec, ModernArchitecture, has_own_vocabulary=True),
        CAUSAL,
        STOCK,
    )
}
# These are the keys of all families' `sizes`. The presets are named after them.
ModelSize = Literal[
    "tiny", "small", "base", "large", "mixed", "modern-tiny", "modern-small", "modern-base", "modern-large"
]


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family of the model that a transformers `config.json` describes."""
    for family in FAMILIES.values():
        if family.architecture and family.architecture.matches_config(config):
            return family
    return CAUSAL if is_decoder_only(config) else STOCK


def architecture_class_of(size: str) -> type[Architecture]:
    """Return the `Architecture` subclass of the family that has a size of this name."""
    for family in FAMILIES.values():
        if family.architecture and size in family.architecture.sizes:
            return family.architecture
    raise KeyError(size)


def architecture_of_size(
    size: str,
    vocab_size: int,
    overrides: Sequence[int | None] = (),
    decoder_layers: int | None = None,
    *,
    width: int | None = None,
) -> Architecture:
    """Return the architecture of a named size, for a model that is trained from scratch.

    With `width`, the size names only the family. `overrides` then replaces single numbers, in the order of the fields
    of `Dimensions`. None keeps a number.
    """
    architecture_class = architecture_class_of(size)
    changes = {name: value for name, value in zip(Dimensions._fields, overrides, strict=False) if value}
    dimensions = architecture_class.dimensions_at(width) if width else architecture_class.sizes[size]
    architecture = architecture_class.from_dimensions(vocab_size, dimensions._replace(**changes))
    if decoder_layers:
        return dataclasses.replace(architecture, decoder_layers=decoder_layers)
    return architecture


def load_architecture(stored: Mapping[str, Any]) -> Architecture:
    """Return the architecture that a run stored with `formats.ARCHITECTURE`."""

    def build(family: str, **fields: Any) -> Architecture:
        architecture_class = FAMILIES[family].architecture
        assert architecture_class
        return architecture_class(**fields)

    return formats.ARCHITECTURE.load(build, stored)
