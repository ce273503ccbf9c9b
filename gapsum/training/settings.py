"""The flags that every kind of training shares. This module needs no torch.

Settings hold what the user gave. A flag that was left out is `FROM_PRESET` until the command's `resolve` decides it.
"""

import re
from dataclasses import dataclass
from typing import Literal, cast

from gapsum.commands.settings import FROM_PRESET, Settings, flag_of, setting
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.training.optim.schedules import ScheduleName

# In a shorter run, compiling would take more time than it saves.
STEPS_THAT_COMPILE = 5000


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """The flags that the training loop reads."""

    # This is no flag here. Nothing is compiled unless a command adds `CompileSettings`.
    compile = cast(bool | None, False)
    # Nor is this. Only pretraining has branches other than cool-downs.
    branch_from = cast(str | None, None)

    out: str = setting("the run's folder; the same command continues the run", metavar="DIR", may_change=True)
    steps: int = setting(
        "the number of optimizer steps; a higher number extends a run", FROM_PRESET, minimum=0, may_change=True
    )
    batch_size: int = setting(
        "the examples in each step, summed over all processes", FROM_PRESET, minimum=1, metavar="EXAMPLES"
    )
    seed: int = setting(
        "the seed of the initial weights, the order of the examples, dropout and any masking", 0, minimum=0
    )
    dropout: float = setting(
        "the dropout rate; a decoder-only model has none by default", FROM_PRESET, minimum=0, below=1, metavar="P"
    )
    lora: int | None = setting(
        "freeze the weights of --init, and train LoRA adapters of this rank", None, minimum=1, metavar="RANK"
    )

    optimizer: Literal["adafactor", "adamw", "muon"] = setting(
        "the optimizer; muon leaves embedding matrices, norms and biases to AdamW", FROM_PRESET, topic="Optimizer"
    )
    learning_rate: float = setting("the peak learning rate; each optimizer has its own default", FROM_PRESET, minimum=0)
    warmup_steps: int | None = setting("the steps over which the learning rate rises to its peak", None, minimum=0)
    schedule: ScheduleName = setting(
        "how the learning rate changes after the warm-up; inverse-sqrt usually holds the peak until step 10000, "
        "and wsd holds it until the cool-down",
        FROM_PRESET,
    )
    cool_down_steps: int | None = setting(
        "the length of the cool-down, with --schedule wsd or --cool-down-from (default: a fifth of all steps)",
        None,
        minimum=1,
    )
    cool_down_from: str | None = setting(
        "branch from RUN/checkpoints/step-N, with that run's settings, and end after the cool-down",
        None,
        metavar="CHECKPOINT",
    )
    weight_decay: float = setting("the decoupled weight decay of the matrices", FROM_PRESET, minimum=0)
    clip_norm: float = setting("clip the gradient to this norm; 0 never clips", FROM_PRESET, minimum=0)
    skip_spikes: bool = setting("skip a step whose loss or gradient is far above the recent ones", FROM_PRESET)
    stop_on_blow_up: bool = setting(
        "stop, and go back to an earlier checkpoint, when the loss stays far above its lowest value",
        True,
        may_change=True,
    )

    processes: int | None = setting(
        "the number of training processes, or ranks, on this machine (default: one for each GPU, or 1)",
        None,
        minimum=1,
        may_change=True,
        topic="Memory and speed",
    )
    zero_stage: Literal[0, 1, 2, 3] | None = setting(
        "the DeepSpeed ZeRO stage; 0 is plain PyTorch (default: 0 on one rank, else the lowest from 1 up that fits)",
        None,
        may_change=True,
    )
    offload: bool = setting(
        "keep the optimizer's state, and in stage 3 the weights, in host memory", False, may_change=True
    )
    activation_checkpointing: bool = setting(
        "recompute each block in the backward pass, to save memory", False, may_change=True
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "the precision of the matmuls; auto is bf16 on GPUs that have it", "auto", may_change=True
    )
    without: tuple[Literal["fused-attention", "flash-attention-3", "cuda-graphs"], ...] = setting(
        "fast paths to switch off: fused-attention, flash-attention-3 or cuda-graphs",
        (),
        may_change=True,
        metavar="NAME,...",
    )
    micro_batch_tokens: int | None = setting(
        "the tokens in one micro-batch (default: as many as fit the memory)", None, minimum=1, may_change=True
    )

    log_every: int = setting(
        "the steps between lines of metrics",
        10,
        minimum=1,
        metavar="STEPS",
        may_change=True,
        topic="Checkpoints and metrics",
    )
    save_every: int = setting("the steps between checkpoints", 1000, minimum=1, metavar="STEPS", may_change=True)
    save_minutes: float = setting("also save a checkpoint after this many minutes", 30.0, above=0, may_change=True)
    keep_checkpoints: int = setting("how many of the newest checkpoints are kept", 3, minimum=1, may_change=True)
    stall_minutes: float = setting(
        "end the job after this many minutes without progress; phases other than the training steps get 8 times "
        "as long, and 0 never ends it",
        5.0,
        minimum=0,
        may_change=True,
    )
    tracker: Literal["wandb", "mlflow"] | None = setting(
        "also send the metrics to this experiment tracker", None, may_change=True
    )
    validate_every: int | None = setting(
        "the steps between validations", None, minimum=1, metavar="STEPS", may_change=True, topic="Validation and test"
    )
    validation_examples: int | None = setting("the most examples in one validation", None, minimum=0, may_change=True)

    def _check_together(self) -> None:
        super()._check_together()
        if self.branch_from and self.cool_down_from:
            raise GapsumError("--cool-down-from is a --branch-from that ends in a cool-down. Give only one of them.")
        if self._origin_checkpoint:
            name = "branch_from" if self.branch_from else "cool_down_from"
            # A snapshot has no optimizer state, but the run keeps the checkpoint of its step.
            checkpoint = re.sub(r"/snapshots/(?=step-\d+$)", "/checkpoints/", storage.absolute(self._origin_checkpoint))
            if not re.search(r"/checkpoints/step-\d+$", checkpoint):
                raise GapsumError(f"{flag_of(name)} takes a folder like RUN/checkpoints/step-1000, not {checkpoint}.")
            object.__setattr__(self, name, checkpoint)
        if self.cool_down_steps and not self.cool_down_from and self.schedule not in ("wsd", FROM_PRESET):
            raise GapsumError("--cool-down-steps needs --schedule wsd or --cool-down-from.")
        if self.offload and self.zero_stage == 0:
            raise GapsumError("--offload needs --zero-stage 1, 2 or 3.")

    @property
    def _origin_checkpoint(self) -> str | None:
        """Return the checkpoint that the run branches from, or None if it is no branch."""
        return self.branch_from or self.cool_down_from

    def _require_extras(self) -> None:
        """Raise if a flag needs an optional package that is not installed."""
        if self.tracker:
            require_extra(self.tracker, self.tracker, f"--tracker {self.tracker}")
        if self.lora:
            require_extra("peft", "lora", "--lora")

    def _lowest_zero_stage(self, ranks: int) -> int:
        """Return `--zero-stage`, or else the lowest stage that `MemoryFootprint.lowest_fitting_stage` may choose."""
        if self.zero_stage is not None:
            return self.zero_stage
        return 1 if ranks > 1 or self.offload else 0


@dataclass(frozen=True, kw_only=True)
class CompileSettings(TrainingSettings):
    """Adds `--compile`, for a command whose micro-batches can be given one fixed shape."""

    compile: bool | None = setting(
        "compile the blocks of gapsum's own models "
        f"(default: on a GPU, in runs of {STEPS_THAT_COMPILE:,} steps or more)",
        None,
        may_change=True,
        topic="Memory and speed",
    )
