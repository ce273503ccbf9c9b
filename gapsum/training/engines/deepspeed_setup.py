"""Imports DeepSpeed quietly, and writes its config for a hardware layout."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gapsum.model.memory import DEEPSPEED_BUFFER_ELEMENTS, HardwareLayout
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.world import World
from gapsum.training.engines.deepspeed_internals import skip_shared_memory_build


def deepspeed_config(layout: HardwareLayout, parameter_count: int) -> dict[str, Any]:
    """Return the `config` of `deepspeed.initialize`."""
    return {
        "zero_optimization": _zero_config(layout, parameter_count),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # The engine marks the end of each step itself. Any count of steps above 1 makes DeepSpeed accumulate.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        # The overflow check and the timer would wait for the device. Our own norm shows a gradient that is not finite.
        "bf16": {"enabled": layout.bf16, "check_grad_overflow": False},
        "timers": {"throughput": {"enabled": False}},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }


def _zero_config(layout: HardwareLayout, parameter_count: int) -> dict[str, Any]:
    """Return the config's `zero_optimization` section."""
    on_gpu = layout.device == "cuda"
    bucket_size = min(math.ceil(parameter_count / 1024) * 1024, DEEPSPEED_BUFFER_ELEMENTS)
    config: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
        "overlap_comm": on_gpu,
    }
    in_host_memory = {"device": "cpu", "pin_memory": on_gpu}
    if layout.offload:
        config["offload_optimizer"] = in_host_memory
    elif layout.zero_stage < 3 and not layout.accumulates_locally:  # DeepSpeed refuses this option in any other case.
        config["compute_grad_norm"] = False

    if layout.zero_stage == 3:
        config |= {
            # Gathering and scattering would cost the host a call for each tensor and rank.
            "stage3_use_all_reduce_for_fetch_params": True,
            "reduce_scatter": False,
            # Adafactor must get a whole group in one call.
            "sub_group_size": 10**12,
            # No weight may stay gathered, or it would outlive a checkpoint that is loaded.
            "stage3_param_persistence_threshold": 0,
            # By default, a model of under a billion parameters would stay gathered from the forward to the backward.
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": DEEPSPEED_BUFFER_ELEMENTS,
        }
        if layout.offload:
            config["offload_param"] = in_host_memory
    return config


@contextlib.contextmanager
def importing_deepspeed(world: World) -> Iterator[Any]:
    """Yield the `deepspeed` module, with the environment from which it reads its rank, and with its notes silenced."""
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # This stays set, since stage 3 reads it while training.
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    # DeepSpeed requires an address and a port, but does not use them, because the ranks have met already.
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": str(world.rank), "WORLD_SIZE": str(world.size)}

    # torch is retiring the names of some collectives. DeepSpeed calls them, and so does gapsum, to support torch 2.11.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # The current device is the right one, since each rank has set it.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    with _setting_environment(variables), _silencing_notes():
        try:
            import deepspeed
        except ImportError as error:
            raise GapsumError(f"ZeRO needs DeepSpeed ({error}). Install it, or give --zero-stage 0.") from error
        skip_shared_memory_build()
        yield deepspeed
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)


@contextlib.contextmanager
def _setting_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables within the block, and restore only them afterwards."""
    earlier_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _silencing_notes() -> Iterator[None]:
    """Drop logged warnings, and standard output, where DeepSpeed prints notes on its memory."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
