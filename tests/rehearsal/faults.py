"""What `REHEARSED_FAULT` may name, for the turns that a run takes only on a real GPU."""

import torch

from gapsum.model import attention
from gapsum.model.packed import fast_paths
from gapsum.training.engines.engine import LocalEngine


def cudnn_is_faster():
    seconds = fast_paths.Twin.attention_seconds
    fast_paths.Twin.attention_seconds = lambda twin, kernel: seconds(twin, kernel) / (1 + (kernel == "cudnn"))


def flash_fails():
    def fail(*_):
        raise RuntimeError("no kernel image is available")

    attention.attend_fused = fail


def capture_fails():
    cudnn_is_faster()
    run = LocalEngine._pass

    def waiting(engine, batch):
        loss = run(engine, batch)
        if torch.cuda.is_current_stream_capturing():
            loss.item()
        return loss

    LocalEngine._pass = waiting


def memory_is_taken():
    _held.append(torch.empty(9 << 29, dtype=torch.uint8, device="cuda"))


_held = []
