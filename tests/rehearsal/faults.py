"""Faults that a rehearsal can plant. Each is a context manager."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import sys
from unittest import mock

import torch

from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch
from gapsum.model.ops import attention
from gapsum.training.engines.cuda_graph import ForwardBackwardGraph
from gapsum.training.engines.engine import LocalEngine

# Turns that a run takes only on a real GPU.


def flash_fails():
    return mock.patch.object(attention, "attend_fused", side_effect=RuntimeError("no kernel image is available"))


def capture_fails():
    """The host waits in the middle of the capture, which the runtime refuses."""
    run = LocalEngine._run_model

    def waiting(engine, batch):
        loss = run(engine, batch)
        if torch.cuda.is_current_stream_capturing():
            loss.item()
        return loss

    return mock.patch.object(LocalEngine, "_run_model", waiting)


@contextlib.contextmanager
def flash_attention_3_is_installed(forward=None):
    """torch's own bridge to that package runs, and calls kernels that only give tensors of the right shapes."""

    def shapes_only(query, *_):
        print("FlashAttention-3 was called", file=sys.stderr)
        return torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32), None, None

    torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd = forward or shapes_only, lambda *_: None
    package = importlib.machinery.ModuleSpec("flash_attn_interface", None)
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    yield


def flash_attention_3_fails():
    return flash_attention_3_is_installed(mock.Mock(side_effect=RuntimeError("no kernel image is available")))


@contextlib.contextmanager
def memory_is_taken():
    taken = torch.empty(9 << 29, dtype=torch.uint8, device="cuda")
    yield taken


# Mistakes that give wrong results, which the rehearsal that computes must catch.


def stale_graph_input():
    """A replay gets every tensor of its batch but the source's tokens."""
    replay = ForwardBackwardGraph.replay

    def with_old_tokens(graph, batch):
        source = dataclasses.replace(batch.source, tokens=graph._inputs[0])
        return replay(graph, dataclasses.replace(batch, source=source))

    return mock.patch.object(ForwardBackwardGraph, "replay", with_old_tokens)


def _after_filling(change):
    filling = PackedBatch.padded_to

    def changed(shape, pairs, start_token=0):
        change(batch := filling(shape, pairs, start_token))
        return batch

    return mock.patch.object(PackedBatch, "padded_to", changed)


def filler_counts():
    """One row of the padding has a label."""

    def label_last_row(batch):
        assert batch.labels[-1] == IGNORE_INDEX
        batch.labels[-1] = 0

    return _after_filling(label_last_row)


def wrong_boundary():
    """The attention kernel takes the first target's last token for the second's first."""

    def move_first_boundary(batch):
        batch.target.boundaries[1] -= 1

    return _after_filling(move_first_boundary)
