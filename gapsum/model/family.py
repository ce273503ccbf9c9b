"""The table of model families. Needs no torch until a `ModelSpec` is made."""

import dataclasses
import itertools
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gapsum.io import formats
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.architecture import Architecture
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.pegasus.architecture import PegasusArchitecture

if TYPE_CHECKING:
    from gapsum.model.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    # As runs store it.
    name: str
    # Its `ModelSpec`, by name, since that imports torch.
    spec_class: str
    # With one, it can be made from nothing and pretrained, and takes inputs of any length.
    architecture: type[Architecture] | None = None
    # Whether it reads text with a vocabulary from `gapsum tokenizer train`, or else with `AutoTokenizer`.
    has_own_vocabulary: bool = False

    def shape_of(self, config: Mapping[str, Any], source: str) -> Architecture | None:
        return self.architecture.from_config(config, source) if self.architecture else None

    def spec(
        self,
        shape: Architecture | None,
        source: str | None = None,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        lora: int | None = None,
        decoder_layers: int | None = None,
    ) -> "ModelSpec":
        """With `decoder_layers`, it starts from only so many of the source's. A `shape` must have as many."""
        if not (lora and source):
            return pkgutil.resolve_name(self.spec_class)(shape, source, dropout, label_smoothing, decoder_layers)
        from gapsum.model.lora import AdaptedSpec

        shape = shape and dataclasses.replace(shape, shared=False)  # peft gives each side adapters of its own.
        return AdaptedSpec(lambda: self.spec(shape, source, dropout, label_smoothing), source, lora)


STOCK = Family("transformers", "gapsum.model.stock.spec:StockSpec")
FAMILIES = {
    family.name: family
    for family in (
        Family("pegasus", "gapsum.model.pegasus.spec:PegasusSpec", PegasusArchitecture, has_own_vocabulary=True),
        Family("modern", "gapsum.model.modern.spec:ModernSpec", ModernArchitecture, has_own_vocabulary=True),
        STOCK,
    )
}
# The families' sizes, which name the presets.
Size = Literal["tiny", "small", "base", "large", "mixed", "modern-tiny", "modern-small", "modern-base", "modern-large"]


def family_of(config: Mapping[str, Any]) -> Family:
    """Of a transformers `config.json`."""
    return next((it for it in FAMILIES.values() if it.architecture and it.architecture.recognises(config)), STOCK)


def architecture_with(size: str) -> type[Architecture]:
    """The one that has a size of this name."""
    return next(it.architecture for it in FAMILIES.values() if it.architecture and size in it.architecture.sizes)


def new_shape(
    size: str, rows: int, given: Sequence[int | None] = (), decoder_layers: int | None = None
) -> Architecture:
    """`given` replaces numbers of the size, in their order."""
    kind = architecture_with(size)
    shape = kind.of_sizes(rows, *(own or usual for own, usual in itertools.zip_longest(given, kind.sizes[size])))
    return dataclasses.replace(shape, decoder_layers=decoder_layers or shape.decoder_layers)


def stored_shape(stored: Mapping[str, Any]) -> Architecture:
    def shape(family: str, **sizes: Any) -> Architecture:
        kind = FAMILIES[family].architecture
        assert kind
        return kind(**sizes)

    return formats.ARCHITECTURE.load(shape, stored)


def outline_of(source: str) -> Architecture:
    """The shape of any model, for estimates."""
    config = read_config(folder := local_folder(source, weights=False), source)
    if shape := family_of(config).shape_of(config, source):
        return shape
    from gapsum.model.stock.outline import stock_outline

    return stock_outline(folder, source)
