"""What an optimizer is, and the table of them."""

import functools
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.adafactor import Adafactor
from gapsum.training.optim.adamw import AdamW
from gapsum.training.optim.muon import BESIDE_MUON, Muon
from gapsum.training.optim.slices import Partition
from gapsum.training.optim.step import Step


class UpdateRule(Protocol):
    """The update of one parameter group, on a rank's slices. Checkpoints hold its state by tensor name."""

    def update(self, gradients: Tensor, step: Step) -> None:
        """May overwrite `gradients`, and must not wait for the device."""

    def whole_state(self) -> dict[str, Tensor]:
        """State that every rank has whole, by name."""

    def sliced_state(self) -> dict[str, Tensor]:
        """State that is laid out like the partition's weights, by kind."""


# Each is made from a partition, the ranks, and the weight decay.
OPTIMIZERS: dict[str, Callable[[Partition, World, float], UpdateRule]] = {
    "adafactor": Adafactor,
    "adamw": AdamW,
    "muon": Muon,
    BESIDE_MUON: functools.partial(AdamW, second_decay=0.95),
}
