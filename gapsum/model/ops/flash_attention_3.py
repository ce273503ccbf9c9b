"""Makes torch's variable-length attention use FlashAttention-3, a separate package for Hopper GPUs."""

import importlib.util

import torch
from torch.nn import attention

_HOPPER = 9


def is_offered(device: torch.device) -> bool:
    is_installed = importlib.util.find_spec("flash_attn_interface") is not None
    return is_installed and torch.cuda.get_device_capability(device)[0] == _HOPPER


def activate() -> None:
    """This holds for the whole process. The kernel refuses dropout, so it suits only gapsum's own blocks."""
    attention.activate_flash_attention_impl("FA3")


def deactivate() -> None:
    if attention.current_flash_attention_impl() == "FA3":
        attention.restore_flash_attention_impl()
