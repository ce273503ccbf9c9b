"""Small experiments on the null GPU, which need no whole run. It prints their results as JSON."""

import contextlib
import gc
import json
from unittest import mock

import torch
from seq2seq_folders import random_seq2seq
from specs import PAIRS
from torch.nn import functional
from torch.nn.attention import SDPBackend

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.stock.unpadded import wrap_transformers_model
from gapsum.training.engines.cuda_graph import ForwardBackwardGraph

GPU = torch.device("cuda")


def refused_capture():
    def run(batch):
        return functional.dropout(torch.ones(1 << 28, device=GPU)).sum().item()

    with contextlib.suppress(RuntimeError):
        ForwardBackwardGraph(run, PackedBatch.filler().to(GPU))
    gc.collect()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    run(None)  # The random generator must still work.
    return {"gb_held_after_a_refused_capture": held / 1e9, "gb_of_a_pass": torch.cuda.max_memory_allocated() / 1e9}


def t5_attention():
    """Name the kernel that torch takes for each attention of a T5 with one block on each side."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    network = wrap_transformers_model(random_seq2seq("t5", num_layers=1)).to(GPU, torch.bfloat16).train()
    spy = mock.patch.object(functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention)
    with spy as attention, torch.autocast("cuda", torch.bfloat16):
        network(PackedBatch.of(PAIRS).to(GPU))
    kernels = [SDPBackend(torch._fused_sdp_choice(*call.args)).name for call in attention.call_args_list]
    return {"t5_attention_kernels": kernels}


if __name__ == "__main__":
    print(json.dumps(refused_capture() | t5_attention()))
