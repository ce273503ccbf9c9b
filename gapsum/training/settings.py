"""The settings that every kind of training shares. Needs no torch."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from gapsum.commands.settings import FROM_PRESET, Settings, setting
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.training.optim.schedules import ScheduleName

# Shorter runs would not repay it.
STEPS_THAT_COMPILE = 5000
# What a preset need not say.
USUAL_TRAINING = {
    "dropout": 0.1,
    "schedule": "inverse-sqrt",
    "weight_decay": 0.0,
    "clip_norm": 0.0,
    "skip_spikes": False,
}
# Adafactor's steps are relative to a tensor's size, so it needs a high rate to move an adapter that starts at zero.
LORA_RATES = {"adamw": 1e-3, "muon": 1e-3, "adafactor": 0.03}
LORA_TRAINING = {"optimizer": "adamw", "learning_rate": LORA_RATES["adamw"]}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    _left_open = frozenset[str]()  # The settings whose values the preset chose.

    out: str = setting("the run's folder; the same command continues it", metavar="DIR", may_change=True)
    steps: int = setting("optimizer steps in all; more extends a run", FROM_PRESET, minimum=0, may_change=True)
    batch_size: int = setting("examples in each step, over all processes", FROM_PRESET, minimum=1, metavar="EXAMPLES")
    seed: int = setting("decides the first weights, the order of the examples and their masks", 0, minimum=0)
    dropout: float = setting("dropout rate", FROM_PRESET, minimum=0, below=1, metavar="P")
    lora: int | None = setting(
        "leave the weights of --init as they are, and train adapters of this rank", None, minimum=1, metavar="RANK"
    )

    optimizer: Literal["adafactor", "adamw", "muon"] = setting(
        "the update rule; muon leaves tables, norms and biases to AdamW", FROM_PRESET, topic="Optimizer"
    )
    learning_rate: float = setting("the highest rate", FROM_PRESET, minimum=0)
    warmup_steps: int | None = setting("steps of linear warm-up", None, minimum=0)
    schedule: ScheduleName = setting("the rate after the warm-up; wsd holds it, and then cools down", FROM_PRESET)
    cool_down_steps: int | None = setting(
        "the steps that cool down, with wsd or --cool-down-from (default: a fifth of all)", None, minimum=1
    )
    cool_down_from: str | None = setting(
        "branch from RUN/checkpoints/step-N, with that run's settings, and end after the cool-down",
        None,
        metavar="CHECKPOINT",
    )
    weight_decay: float = setting("decoupled decay of the matrices", FROM_PRESET, minimum=0)
    clip_norm: float = setting("scale a gradient with a larger norm down to this; 0 never does", FROM_PRESET, minimum=0)
    skip_spikes: bool = setting("leave out a step whose loss or gradient is far above the recent ones", FROM_PRESET)
    stop_on_blow_up: bool = setting(
        "stop, and go back, when the loss stays far above its lowest", True, may_change=True
    )

    processes: int | None = setting(
        "ranks to start on this machine (default: one for each GPU, or 1)",
        None,
        minimum=1,
        may_change=True,
        topic="Memory and speed",
    )
    zero_stage: Literal[0, 1, 2, 3] | None = setting(
        "DeepSpeed ZeRO stage; 0 is plain PyTorch (default: the lowest from 1 up that fits; on one rank 0)",
        None,
        may_change=True,
    )
    offload: bool = setting("keep the optimizer, and in stage 3 the weights, in host memory", False, may_change=True)
    activation_checkpointing: bool = setting("recompute each block to save memory", False, may_change=True)
    precision: Literal["auto", "fp32", "bf16"] = setting("auto is bf16 on GPUs that have it", "auto", may_change=True)
    compile: bool | None = setting(
        "compile the blocks of gapsum's own models (default: on a GPU, in runs of 5,000 steps or more)",
        None,
        may_change=True,
    )
    without: tuple[Literal["fused-attention", "flash-attention-3", "cuda-graphs"], ...] = setting(
        "fast paths not to try, of fused-attention, flash-attention-3 and cuda-graphs",
        (),
        may_change=True,
        metavar="PATH,...",
    )
    micro_batch_tokens: int | None = setting(
        "tokens in one pass (default: from the memory)", None, minimum=1, may_change=True
    )

    log_every: int = setting(
        "steps between lines of metrics",
        10,
        minimum=1,
        metavar="STEPS",
        may_change=True,
        topic="Checkpoints and metrics",
    )
    save_every: int = setting("steps between checkpoints", 1000, minimum=1, metavar="STEPS", may_change=True)
    save_minutes: float = setting("also save when this long has passed", 30.0, above=0, may_change=True)
    keep_checkpoints: int = setting("how many of the newest checkpoints stay", 3, minimum=1, may_change=True)
    stall_minutes: float = setting(
        "end the job after this long without progress, or 8 times as long outside the steps; 0 never does",
        5.0,
        minimum=0,
        may_change=True,
    )
    tracker: Literal["wandb", "mlflow"] | None = setting("also send the metrics there", None, may_change=True)
    validate_every: int | None = setting(
        "steps between validations", None, minimum=1, metavar="STEPS", may_change=True, topic="Validation and test"
    )
    validation_examples: int | None = setting("most examples in one validation", None, minimum=0, may_change=True)

    def __post_init__(self) -> None:
        left_open = (name for name, value in vars(self).items() if value is FROM_PRESET)
        object.__setattr__(self, "_left_open", frozenset(left_open))
        super().__post_init__()

    def _given(self) -> dict[str, Any]:
        """The values, without those that a preset chose."""
        return {it.name: getattr(self, it.name) for it in dataclasses.fields(self) if it.name not in self._left_open}

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._given() | changes)

    def _preset_values(self) -> Mapping[str, Any]:
        return USUAL_TRAINING

    def _lora_values(self) -> dict[str, Any]:
        """Return the defaults that `--lora` changes."""
        if not self.lora:
            return {}
        return LORA_TRAINING if self.optimizer is FROM_PRESET else {"learning_rate": LORA_RATES[self.optimizer]}

    def _check_together(self) -> None:
        if self.cool_down_from:
            self._end_after_cool_down(storage.absolute(self.cool_down_from))
        elif self.cool_down_steps and self.schedule != "wsd":
            raise GapsumError("--cool-down-steps needs --schedule wsd or --cool-down-from.")
        if self.offload and self.zero_stage == 0:
            raise GapsumError("--offload needs --zero-stage 1, 2 or 3.")

    def _end_after_cool_down(self, checkpoint: str) -> None:
        if not (match := re.search(r"/checkpoints/step-(\d+)$", checkpoint)):
            raise GapsumError(f"--cool-down-from takes a folder like RUN/checkpoints/step-1000, not {checkpoint}.")
        start = int(match[1])
        object.__setattr__(self, "cool_down_from", checkpoint)
        object.__setattr__(self, "steps", start + (self.cool_down_steps or max(start // 4, 1)))

    def _require_extras(self) -> None:
        if self.tracker:
            require_extra(self.tracker, self.tracker, f"--tracker {self.tracker}")
        if self.lora:
            require_extra("peft", "lora", "--lora")

    def _stage_on(self, ranks: int) -> int:
        """The stage that was asked for, or else the lowest that `MemoryFootprint.lowest_fitting_stage` may choose."""
        if self.zero_stage is not None:
            return self.zero_stage
        return 1 if ranks > 1 or self.offload else 0
