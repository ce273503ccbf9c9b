"""The ranks' first meeting. It needs no process group, which ranks with and without a working GPU could not form."""

import dataclasses
import datetime
import json

import torch.distributed as dist

from gapsum.doctor.machine import Machine
from gapsum.training.distributed.launch import Place, rendezvous

# The examination's own deadline comes first, and explains itself.
_PATIENCE = datetime.timedelta(minutes=30)


class RollCall:
    """Keep it until the ranks part: the first one serves the store, and the process group will share that."""

    def __init__(self, place: Place, own: Machine) -> None:
        self._place, self.machines = place, [own]
        if place.size > 1:
            store, _, _ = next(dist.rendezvous(rendezvous(), place.rank, place.size, timeout=_PATIENCE))
            self._store = dist.PrefixStore("gapsum-doctor", store)
            self._store.set(f"machine-{place.rank}", json.dumps(dataclasses.asdict(own)))
            self.machines = [Machine(**json.loads(self._store.get(f"machine-{rank}"))) for rank in range(place.size)]

    def part(self) -> None:
        """The first rank must have spoken before a launcher sees another end, and must itself leave last."""
        if self._place.rank:
            self._store.get("spoken")
            self._store.set(f"left-{self._place.rank}", "")
        elif self._place.size > 1:
            self._store.set("spoken", "")
            self._store.wait([f"left-{rank}" for rank in range(1, self._place.size)])
