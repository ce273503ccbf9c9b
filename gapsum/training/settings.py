"""The settings that every kind of training shares. Needs no torch."""

from dataclasses import dataclass
from typing import Literal

from gapsum.commands.settings import FROM_PRESET, Settings, setting
from gapsum.runtime.errors import GapsumError

# Shorter runs would not repay it.
STEPS_THAT_COMPILE = 5000


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    out: str = setting("the run's folder; the same command continues it", metavar="DIR", may_change=True)
    steps: int = setting("optimizer steps in all; more extends a run", FROM_PRESET, minimum=0, may_change=True)
    batch_size: int = setting("examples in each step, over all processes", FROM_PRESET, minimum=1, metavar="EXAMPLES")
    seed: int = setting("decides the first weights, the order of the examples and their masks", 0, minimum=0)
    dropout: float = setting("dropout rate", 0.1, minimum=0, below=1, metavar="P")

    optimizer: Literal["adafactor", "adamw"] = setting("the update rule", FROM_PRESET, topic="Optimizer")
    learning_rate: float = setting("the highest rate", FROM_PRESET, minimum=0)
    warmup_steps: int | None = setting("steps of linear warm-up", None, minimum=0)
    weight_decay: float = setting("decoupled decay of the matrices", 0.0, minimum=0)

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
        "compile PEGASUS's blocks (default: on a GPU, in runs of 5,000 steps or more)", None, may_change=True
    )
    without: tuple[Literal["fused-attention", "cudnn-attention", "cuda-graphs"], ...] = setting(
        "fast paths not to try, of fused-attention, cudnn-attention and cuda-graphs",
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
    validate_every: int | None = setting(
        "steps between validations", None, minimum=1, metavar="STEPS", may_change=True, topic="Validation and test"
    )
    validation_examples: int | None = setting("most examples in one validation", None, minimum=0, may_change=True)

    def _check_together(self) -> None:
        if self.offload and self.zero_stage == 0:
            raise GapsumError("--offload needs --zero-stage 1, 2 or 3.")

    def _stage_on(self, ranks: int) -> int:
        """The stage that was asked for, or else the lowest that `Footprint.fitting_stage` may choose."""
        if self.zero_stage is not None:
            return self.zero_stage
        return 1 if ranks > 1 or self.offload else 0
