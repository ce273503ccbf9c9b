"""Lets one process play the first of any number of ranks. Between hosts, the others say whatever it says."""

import os

import torch.distributed as dist

from gapsum.training.checkpoint import saving


class Peers:
    def __init__(self, ranks):
        self.blocking_exchanges = 0
        self._hosts = hosts = object()
        os.environ.update(RANK="0", WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(min(ranks, 8)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", DS_ACCELERATOR="cuda")
        meet, new_group = dist.init_process_group, dist.new_group
        dist.init_process_group = lambda backend, init_method=None, **named: meet(
            backend, **{"store": dist.HashStore()} | named
        )
        dist.new_group = lambda *given, **named: hosts if named.get("backend") == "gloo" else new_group(*given, **named)
        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda group=None: None if group is hosts else destroy(group)
        self._between_hosts("all_reduce", lambda table: table.copy_(table[0].clone()) if table.dim() == 2 else None)
        self._between_hosts("all_gather_object", lambda values, own: values.__setitem__(slice(None), [own] * ranks))
        self._between_hosts("broadcast_object_list", lambda values, src: None)
        self._between_hosts("broadcast", lambda tensor, source: None)
        saving._MOST_PARTS = 1  # There is no one else to write a part.
        # ZeRO 3 compares its order of modules with what it hears from the others, which is zeros.
        from deepspeed.runtime.zero import partitioned_param_coordinator

        partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda *_: None

    def _between_hosts(self, name, stand_in):
        real = getattr(dist, name)

        def collective(*given, group=None, **named):
            if group is not self._hosts:
                return real(*given, group=group, **named)
            self.blocking_exchanges += 1
            return stand_in(*given, **named)

        setattr(dist, name, collective)
