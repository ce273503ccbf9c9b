"""Tells which dtype autocast computes in."""

import torch
from torch import Tensor


def compute_type(like: Tensor) -> torch.dtype:
    """Return the dtype of a matmul with this tensor: autocast's if that is on, and otherwise the tensor's own."""
    device = like.device.type
    casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casting else like.dtype
