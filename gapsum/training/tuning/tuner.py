"""Finds the fast paths that work on this hardware, and the micro-batch that fits, by trying them before step 1."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from gapsum.model.batches.budget import UNLIMITED, MicroBatchBudget, StaticShape
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import OUT_OF_MEMORY_MESSAGE, halve_micro_batch
from gapsum.model.ops import attention
from gapsum.model.packed.fast_paths import ReferenceModel, require_close
from gapsum.model.packed.layers import stop_fusing_norm_gradients
from gapsum.model.packed.network import PackedNetwork
from gapsum.runtime.errors import JobFailedError, first_line
from gapsum.runtime.progress import say, warn
from gapsum.training.engines.engine import Engine, LocalEngine
from gapsum.training.settings import STEPS_THAT_COMPILE, TrainingSettings
from gapsum.training.task import RankBatch, Task
from gapsum.training.tuning.hardware import keep_freed_memory

T = TypeVar("T")

# The fast paths, by the names that `--without` and the messages use.
FUSED_ATTENTION = "fused-attention"
FLASH_ATTENTION_3 = "flash-attention-3"
COMPILING = "compiling"
CUDA_GRAPHS = "cuda-graphs"

# To choose a static shape, each rank looks at its batches of this many steps.
_STEPS_FOR_SHAPE = 32
# Without a static shape, the largest micro-batch of this many steps is tried.
_STEPS_FOR_LARGEST = 4
# Either search ends early when it has loaded this many tokens.
_MAX_SAMPLED_TOKENS = 3_000_000
# A CUDA graph is checked on a sample of the gradient, taken with this stride and compared in this many chunks.
_GRADIENT_SAMPLE_STRIDE = 97
_GRADIENT_SAMPLE_CHUNKS = 32


class _OutOfMemoryOnSomeRankError(Exception):
    """One of the ranks ran out of memory in a trial. All ranks raise this together."""


@runtime_checkable
class _ChecksOwnAttention(Protocol):
    """A network whose only fast path is fused attention, which it can check by itself."""

    fused_attention: bool

    def check_fused_attention(self, batch: PackedBatch) -> None:
        """Raise if fused attention fails or is wrong on a batch that is on the device."""


class Tuner:
    """Tries the fast paths on the run's largest micro-batch, and halves the micro-batch until it fits.

    A path is used only if its results agree with those of the plainer code on every rank. All ranks must call `tune`,
    and they come to the same choices. The paths are switched on in the model and the engine; the size is `budget`.
    """

    def __init__(self, engine: Engine, task: Task, settings: TrainingSettings, tokens: int) -> None:
        """`tokens` is the size of a micro-batch to begin with."""
        self._engine = engine
        self._task = task
        self._settings = settings
        self._world = engine.world

        self.budget = MicroBatchBudget(tokens)
        self.was_halved = False
        # For each fast path that was tried, this has None if it is used, and otherwise the reason why not.
        self.path_problems: dict[str, str | None] = {}
        self._tried_tokens = tokens  # The size of the micro-batch in the latest trial.

        model, layout = engine.model, engine.layout
        self._has_flash_attention = layout.device == "cuda" and layout.bf16
        self._can_fuse_attention = isinstance(model, PackedNetwork) and self._has_flash_attention
        # Stage 3 swaps the weights' storage under the compiled graphs.
        can_compile = getattr(model, "takes_static_batches", False) and layout.zero_stage < 3
        wants_to_compile = settings.compile
        if wants_to_compile is None:
            wants_to_compile = self._can_fuse_attention and settings.steps >= STEPS_THAT_COMPILE
        self._should_compile = can_compile and wants_to_compile
        if settings.compile and not can_compile and self._world.is_first_rank:
            warn("--compile has no effect here. It needs a PEGASUS or a modern model, and a ZeRO stage below 3.")

    @property
    def used_paths(self) -> list[str]:
        """The fast paths that have passed their checks."""
        return [path for path, problem in self.path_problems.items() if not problem]

    @property
    def tokens_in_use(self) -> int:
        """The size of the largest micro-batch that really occurs. A small batch may not fill the budget."""
        return min(self._tried_tokens, self.budget.tokens)

    def tune(self) -> None:
        """Repeat the trial, with fewer fast paths or a smaller micro-batch each time, until it succeeds."""
        if self._engine.layout.device == "cpu":
            keep_freed_memory()
            if not self._should_compile:  # On a CPU, running out of memory ends the process, so no size can be tried.
                return
        batch_sizes = self._sample_batch_sizes() if self._should_compile else []
        while True:
            # A path that has failed stays dropped. The others must pass again with the new micro-batch.
            self.path_problems = {path: problem for path, problem in self.path_problems.items() if problem}
            self.budget = MicroBatchBudget(self.budget.tokens, self._choose_static_shape(batch_sizes))
            try:
                if self._run_trial(self._largest_micro_batch()):
                    return
            except _OutOfMemoryOnSomeRankError:
                self._halve_micro_batch()

    # The trial

    def _run_trial(self, micro_batch: Any) -> bool:
        """Check each fast path, and run the whole model. Return False if a dropped path calls for a new trial."""
        engine = self._engine
        self._tried_tokens = micro_batch.size
        if isinstance(engine.model, PackedNetwork) and not self._choose_kernels(engine.model, micro_batch):
            return False
        if isinstance(engine.model, _ChecksOwnAttention) and self._has_flash_attention:
            check = functools.partial(engine.model.check_fused_attention, micro_batch.to(self._world.device))
            engine.model.fused_attention = self._may_try(FUSED_ATTENTION) and self._check_path(FUSED_ATTENTION, check)

        if not isinstance(engine, LocalEngine):
            # DeepSpeed cannot leave a pass half done. If this one fails, the job restarts with a smaller micro-batch.
            engine.forward_backward(micro_batch, 0.0, last=False)
            return True

        # No weights are waiting to be gathered here, so this does not communicate.
        self._run_if_it_fits(lambda: engine.forward_backward(micro_batch, 0.0, last=False))
        # With plain attention, a graph would record the sequence lengths of one micro-batch.
        if self.budget.shape and engine.model.fused_attention and self._may_try(CUDA_GRAPHS):
            self._try_cuda_graph(engine, micro_batch, self.budget.shape)
        engine.zero_gradients()

        # FlashAttention-3 may be why the graph failed, and a graph gains far more.
        if self.path_problems.get(CUDA_GRAPHS) and FLASH_ATTENTION_3 in self.used_paths:
            self._drop_path(FLASH_ATTENTION_3, "the CUDA graph failed with it, and is tried again without")
            del self.path_problems[CUDA_GRAPHS]
            return False
        return True

    def _choose_kernels(self, model: PackedNetwork, micro_batch: PackedBatch) -> bool:
        """Switch on fused attention and compiling where they pass. Return False if the micro-batch must change."""
        model.fused_attention = model.compiled = False
        if not (micro_batch.static or self._can_fuse_attention):
            return True
        reference = self._run_if_it_fits(lambda: ReferenceModel(model, micro_batch, self._engine.autocast()))
        attention.deactivate_flash_attention_3()

        if self._can_fuse_attention:
            if self._may_try(FUSED_ATTENTION) and self._check_path(FUSED_ATTENTION, reference.check_attention):
                model.fused_attention = True
                if (
                    model.encoder_uses_shared_embedding
                ):  # BERTSUM's encoder uses attention dropout, which this one refuses.
                    self._try_flash_attention_3(reference)
            elif self._shrink_for_plain_attention():
                return False

        if not micro_batch.static:
            return True
        if self._world.is_first_rank:
            say("Compiling the blocks, which takes a few minutes once. --no-compile skips it.")
        torch.compiler.reset()  # Graphs of shapes that did not fit would count against the compiler's limit.
        model.compiled = self._check_path(COMPILING, lambda: _check_compiled(reference, model.fused_attention))
        return model.compiled

    def _try_flash_attention_3(self, reference: ReferenceModel) -> None:
        """Leave FlashAttention-3 active if all ranks have it, and it passes its check."""

        def check() -> None:
            attention.activate_flash_attention_3()
            reference.check_attention()

        all_ranks_have_it = all(self._world.gather(attention.has_flash_attention_3(self._world.device)))
        if not (all_ranks_have_it and self._may_try(FLASH_ATTENTION_3)):
            return
        if not self._check_path(FLASH_ATTENTION_3, check):
            attention.deactivate_flash_attention_3()

    def _try_cuda_graph(self, engine: LocalEngine, micro_batch: PackedBatch, shape: StaticShape) -> None:
        """Give the engine a CUDA graph if one can be captured, and its replay agrees with running the model.

        This is tried on the model itself and with the collectives, which must keep in step with the graph's events.
        """

        def capture() -> None:
            # It is captured on another micro-batch, so that the comparison shows whether a replay takes its inputs.
            engine.capture(PackedBatch.padded_to(shape, []))
            engine.forward_backward(micro_batch, 0.0, last=False)

        without_graph = self._loss_and_gradient_sample(engine, micro_batch)
        if self._check_path(CUDA_GRAPHS, capture):
            engine.poison_weights()
            with_graph = self._loss_and_gradient_sample(engine, micro_batch)
            if self._check_path(CUDA_GRAPHS, lambda: require_close(with_graph, without_graph)):
                return
        engine.graph = None

    def _loss_and_gradient_sample(self, engine: LocalEngine, micro_batch: PackedBatch) -> list[Tensor]:
        """Run a step without its update. Return the loss, followed by chunks of a sample of the summed gradient."""
        torch.manual_seed(0)
        loss = engine.forward_backward(micro_batch, 1 / micro_batch.size, last=True).clone()
        engine.reduce_gradients()
        sample = torch.cat([gradient[::_GRADIENT_SAMPLE_STRIDE] for gradient in engine.reduced_gradients])
        engine.zero_gradients()
        # The ranks add up their samples. One rank's shard may be a few rows, whose gradient is mostly rounding noise.
        self._world.all_reduce_(sample)
        return [loss, *sample.chunk(_GRADIENT_SAMPLE_CHUNKS)]

    # The size of a micro-batch

    def _choose_static_shape(self, batch_sizes: list[tuple[int, ...]]) -> StaticShape | None:
        """Return the shape to which all micro-batches are padded for compiling, or None if the run does not compile."""
        if not (self._should_compile and self._may_try(COMPILING)):
            return None
        tokens = self.budget.tokens
        shape = StaticShape.for_rank_loads(tokens, batch_sizes, self._world.size, self._task.longest)
        if not shape:
            self._drop_path(COMPILING, f"micro-batches of {tokens:,} tokens have no room for the longest example")
        return shape

    def _shrink_for_plain_attention(self) -> bool:
        """Lower an estimated budget for plain attention, which needs more memory. Return whether it was lowered."""
        if self._settings.micro_batch_tokens:
            return False
        footprint = dataclasses.replace(self._task.footprint, can_fuse_attention=False)
        tokens = footprint.micro_batch_tokens(self._engine.layout)
        if tokens >= self.budget.tokens:
            return False
        self.budget = MicroBatchBudget(tokens)
        return True

    def _halve_micro_batch(self) -> None:
        """Halve the budget, and free what the failed trial has left. Raise if the micro-batch is already tiny."""
        self.was_halved = True
        tokens = halve_micro_batch(self.tokens_in_use)
        if tokens is None:
            self._world.raise_if_any_failed(JobFailedError(OUT_OF_MEMORY_MESSAGE))
        assert tokens
        if self._world.is_first_rank:
            warn(f"A micro-batch of {self._tried_tokens:,} tokens does not fit the GPU. {tokens:,} are tried.")
        if isinstance(self._engine, LocalEngine):
            self._engine.graph = None
            self._engine.zero_gradients()  # A capture that was cut short leaves gradients that were never computed.
        self.budget = MicroBatchBudget(tokens)
        gc.collect()
        torch.cuda.empty_cache()

    def _load_first_batches(self, budget: MicroBatchBudget, steps: int) -> list[RankBatch]:
        """Return this rank's batches of the run's first steps."""
        batches, tokens = [], 0
        for step in range(1, min(steps, self._settings.steps) + 1):
            batches.append(self._task.load_batch(step, self._world, budget))
            tokens += batches[-1].counts["tokens"]
            if tokens > _MAX_SAMPLED_TOKENS:
                break
        return batches

    def _sample_batch_sizes(self) -> list[tuple[int, ...]]:
        """Return the source tokens, target tokens, masked words and examples of every rank's first batches."""
        # With an unlimited budget, each batch is a single micro-batch.
        batches = self._world.run_on_all_ranks(lambda: self._load_first_batches(UNLIMITED, _STEPS_FOR_SHAPE))
        own_sizes = [
            (len(packed.source.tokens), len(packed.labels), len(packed.masked_labels), len(packed.source.lengths))
            for batch in batches
            for packed in batch.micro_batches
        ]
        return [sizes for sizes_of_rank in self._world.gather(own_sizes) for sizes in sizes_of_rank]

    def _largest_micro_batch(self) -> Any:
        """Return the largest micro-batch that any rank has in the first steps, on all ranks."""
        steps = 1 if self.budget.shape else _STEPS_FOR_LARGEST  # Micro-batches of a static shape are all alike.
        batches = self._world.run_on_all_ranks(lambda: self._load_first_batches(self.budget, steps))
        micro_batches = [micro_batch for batch in batches for micro_batch in batch.micro_batches]
        own_largest = max(micro_batches, key=lambda micro_batch: micro_batch.size, default=None)
        sizes = self._world.gather(own_largest.size if own_largest else 0)
        return self._world.broadcast_object(own_largest, source=sizes.index(max(sizes)))

    # Agreeing on the outcome

    def _run_if_it_fits(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate. If it runs out of memory on any rank, raise on all."""
        try:
            result = action()
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        if not all(self._world.gather(fits)):
            raise _OutOfMemoryOnSomeRankError
        return result

    def _check_path(self, path: str, check: Callable[[], None]) -> bool:
        """Run a fast path's check, and return whether it passed on all ranks. If not, all ranks drop the path."""

        def find_problem() -> str | None:
            try:
                check()
            except Exception as failure:  # The compiler and the kernels raise many classes.
                if _is_out_of_memory(failure):
                    raise torch.OutOfMemoryError from failure
                return first_line(failure)
            return None

        self.path_problems[path] = None
        own_problem = self._run_if_it_fits(find_problem)
        for rank, problem in enumerate(self._world.gather(own_problem)):
            if problem:
                self._drop_path(path, f"on rank {rank}, {problem}" if self._world.size > 1 else problem)
                return False
        return True

    def _may_try(self, path: str) -> bool:
        """Return whether a fast path is neither excluded by `--without` nor has failed before."""
        return path not in self._settings.without and not self.path_problems.get(path)

    def _drop_path(self, path: str, problem: str) -> None:
        self.path_problems[path] = problem
        if self._world.is_first_rank:
            warn(f"The fast path {path} is not used, so training is slower: {problem}")


def _check_compiled(reference: ReferenceModel, fused_attention: bool) -> None:
    """Raise if the compiled blocks fail or are wrong, even without the compiler's newest fusion.

    Each rank may give up that fusion by itself, since it does not change the collectives.
    """
    try:
        reference.check_compiled(fused_attention)
    except Exception as failure:
        if _is_out_of_memory(failure) or not stop_fusing_norm_gradients():
            raise
        reference.check_compiled(fused_attention)
        cause = first_line(failure)
        warn(f"The norms' gradients are computed in separate kernels, since the fused one failed: {cause}")


def _is_out_of_memory(failure: Exception) -> bool:
    return "out of memory" in str(failure)  # The class does not tell, since the compiler wraps errors in its own.
