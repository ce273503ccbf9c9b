"""Before the first step: finds the fast paths that work here, and the micro-batch that fits, by trying them."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.static_shape import UNLIMITED, Budget, StaticShape
from gapsum.model.memory import TOO_LITTLE_MEMORY, smaller_than
from gapsum.model.ops import attention
from gapsum.model.packed.fast_paths import Twin, require_close
from gapsum.model.packed.layers import stop_fusing_norm_gradients
from gapsum.model.packed.network import PackedNetwork
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.progress import say, warn
from gapsum.training.engines.engine import Engine, LocalEngine
from gapsum.training.settings import STEPS_THAT_COMPILE, TrainingSettings
from gapsum.training.task import Task, Work
from gapsum.training.tuning.hardware import keep_freed_memory

T = TypeVar("T")

FUSED, FLASH_3, COMPILING, GRAPHS = "fused-attention", "flash-attention-3", "compiling", "cuda-graphs"
# Each rank looks at its shares of this many steps, but at no more tokens than this.
_SAMPLED_STEPS, _SAMPLED_TOKENS = 32, 3_000_000
_GRADIENT_STRIDE, _GRADIENT_PARTS = 97, 32


class _TooLargeError(Exception):
    """All ranks know that one of them ran out of memory."""


def _check_compiled(twin: Twin, fused_attention: bool) -> None:
    """If the check fails, try once more without the youngest of the compiler's fusions. Each rank may choose alone."""
    try:
        twin.check_compiled(fused_attention)
    except Exception as failure:
        if _is_out_of_memory(failure) or not stop_fusing_norm_gradients():
            raise
        twin.check_compiled(fused_attention)
        warn(f"The norms' gradients are computed in separate kernels, since the fused one failed: {_cause(failure)}")


def _is_out_of_memory(failure: Exception) -> bool:
    return "out of memory" in str(failure)  # The compiler wraps that error in one of its own.


def _cause(failure: Exception) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


class Tuner:
    """All ranks must call its methods, and come to the same choices."""

    def __init__(self, engine: Engine, task: Task, settings: TrainingSettings, tokens: int) -> None:
        self._engine, self._task, self._settings, self._world = engine, task, settings, engine.world
        self.budget = Budget(tokens)
        # Of the largest micro-batch that was tried.
        self.tried_tokens, self.was_halved = tokens, False
        # Each path that was tried: None if it is used, and otherwise why not.
        self.paths: dict[str, str | None] = {}
        model, layout = engine.model, engine.layout
        on_gpu = layout.device == "cuda"
        self._fusable = isinstance(model, PackedNetwork) and on_gpu and layout.bf16
        usual = self._fusable and settings.steps >= STEPS_THAT_COMPILE
        # Stage 3 swaps the weights' storage under the compiled graphs.
        possible = getattr(model, "takes_static_batches", False) and layout.zero_stage < 3
        self._compiling = possible and (usual if settings.compile is None else settings.compile)
        if settings.compile and not possible and self._world.is_first:
            warn("--compile has no effect here. It needs a PEGASUS or a modern model, and a ZeRO stage below 3.")

    def tune(self) -> None:
        if self._engine.layout.device == "cpu":
            keep_freed_memory()
            if not self._compiling:  # Running out of memory there ends the process, so nothing can be tried.
                return
        shares = self._sampled_shares() if self._compiling else []
        while True:
            self.paths = {path: reason for path, reason in self.paths.items() if reason}
            compiling, tokens = self._compiling and self._is_open(COMPILING), self.budget.tokens
            shape = StaticShape.for_shares(tokens, shares, self._world.size, self._task.longest) if compiling else None
            if compiling and not shape:
                self._drop(COMPILING, f"micro-batches of {tokens:,} tokens have no room for the longest example")
            self.budget = Budget(tokens, shape)
            try:
                if self._suits(self._largest_batch()):
                    return
            except _TooLargeError:
                self._halve()

    def _suits(self, batch: Any) -> bool:
        """False if a path was dropped that the micro-batch depends on."""
        engine, self.tried_tokens = self._engine, batch.size
        if isinstance(engine.model, PackedNetwork) and not self._choose_kernels(engine.model, batch):
            return False
        if not isinstance(engine, LocalEngine):
            # DeepSpeed cannot leave a pass half done. If this one fails, the job starts again with a smaller one.
            engine.accumulate(batch, 0.0, last=False)
            return True
        # No weights are waiting to be gathered here, so the pass does not communicate.
        self._fitting(lambda: engine.accumulate(batch, 0.0, last=False))
        # With plain attention a graph would record the lengths of one batch.
        if self.budget.shape and engine.model.fused_attention and self._is_open(GRAPHS):
            self._try_graph(engine, batch, self.budget.shape)
        engine.forget_gradients()
        why_no_graph = self.paths.get(GRAPHS)
        if why_no_graph and self._is_used(FLASH_3):  # Graphs gain far more.
            self._drop(FLASH_3, "the CUDA graph failed with it, and is tried again without")
            del self.paths[GRAPHS]
            return False
        return True

    def _choose_kernels(self, model: PackedNetwork, batch: PackedBatch) -> bool:
        model.fused_attention = model.compiled = False
        if not (batch.static or self._fusable):
            return True
        twin = self._fitting(lambda: Twin(model, batch, self._engine.computing()))
        attention.deactivate_flash_attention_3()
        if self._fusable and self._is_open(FUSED) and self._works(FUSED, twin.check_attention):
            model.fused_attention = True
            if model.reads_source_from_table:  # BERTSUM's encoder would pass it dropout, which it refuses.
                self._try_flash_attention_3(twin)
        elif self._fusable and not self._settings.micro_batch_tokens:
            tokens = dataclasses.replace(self._task.footprint, fusable=False).micro_batch_tokens(self._engine.layout)
            if tokens < self.budget.tokens:
                self.budget = Budget(tokens)
                return False
        if not batch.static:
            return True
        if self._world.is_first:
            say("Compiling the blocks, which takes a few minutes once. --no-compile skips it.")
        torch.compiler.reset()  # Graphs of shapes that did not fit would count against the compiler's limit.
        model.compiled = self._works(COMPILING, lambda: _check_compiled(twin, model.fused_attention))
        return model.compiled

    def _try_flash_attention_3(self, twin: Twin) -> None:
        def check() -> None:
            attention.activate_flash_attention_3()
            twin.check_attention()

        is_offered = all(self._world.gather(attention.has_flash_attention_3(self._world.device)))
        if is_offered and self._is_open(FLASH_3) and not self._works(FLASH_3, check):
            attention.deactivate_flash_attention_3()

    def _try_graph(self, engine: LocalEngine, batch: PackedBatch, shape: StaticShape) -> None:
        """Try it on the model itself, with the exchanges, which must keep in step with the graph's events."""

        def outcome() -> list[Tensor]:
            torch.manual_seed(0)
            loss = engine.accumulate(batch, 1 / batch.size, last=True).clone()
            with engine.summed_gradients() as gradients:
                sample = torch.cat([flat[::_GRADIENT_STRIDE] for flat in gradients])
            # One rank's shard may be a few rows, whose gradient is mostly rounding noise.
            self._world.sum_(sample)
            return [loss, *sample.chunk(_GRADIENT_PARTS)]

        def capture() -> None:
            # On another batch, so that the comparison shows whether a replay takes its inputs.
            engine.capture(PackedBatch.filling(shape, []))
            engine.accumulate(batch, 0.0, last=False)

        expected = outcome()
        if self._works(GRAPHS, capture):
            engine.spoil_weights()
            found = outcome()
            if self._works(GRAPHS, lambda: require_close(found, expected)):
                return
        engine.graph = None

    def _halve(self) -> None:
        tokens, self.was_halved = smaller_than(min(self.tried_tokens, self.budget.tokens)), True
        if tokens is None:
            self._world.raise_first(JobFailedError(TOO_LITTLE_MEMORY))
        assert tokens
        if self._world.is_first:
            warn(f"A micro-batch of {self.tried_tokens:,} tokens does not fit the GPU. {tokens:,} are tried.")
        if isinstance(self._engine, LocalEngine):
            self._engine.graph = None
            self._engine.forget_gradients()  # A capture that was cut short leaves some that were never computed.
        self.budget = Budget(tokens)
        gc.collect()
        torch.cuda.empty_cache()

    def _sampled_works(self, budget: Budget, steps: int) -> list[Work]:
        works: list[Work] = []
        while len(works) < min(steps, self._settings.steps):
            works.append(self._task.work(len(works) + 1, self._world, budget))
            if sum(work.counts["tokens"] for work in works) > _SAMPLED_TOKENS:
                break
        return works

    def _sampled_shares(self) -> list[tuple[int, ...]]:
        """As `StaticShape.for_shares` takes them."""
        works = self._world.together(lambda: self._sampled_works(UNLIMITED, _SAMPLED_STEPS))
        sizes = [
            (len(it.source.tokens), len(it.labels), len(it.masked_labels), len(it.source.lengths))
            for work in works
            for it in work.micro_batches
        ]
        return [share for shares in self._world.gather(sizes) for share in shares]

    def _largest_batch(self) -> Any:
        """Of the first steps, on any rank."""
        works = self._world.together(lambda: self._sampled_works(self.budget, 1 if self.budget.shape else 4))
        batches = [batch for work in works for batch in work.micro_batches]
        own = max(batches, key=lambda batch: batch.size, default=None)
        sizes = self._world.gather(own.size if own else 0)
        return self._world.from_rank(sizes.index(max(sizes)), own)

    def _fitting(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate. If it runs out of memory on any rank, all learn of it."""
        results = []
        with contextlib.suppress(torch.OutOfMemoryError):
            results.append(action())
        if not all(self._world.gather(bool(results))):
            raise _TooLargeError
        return results[0]

    def _works(self, path: str, check: Callable[[], None]) -> bool:
        """The path is dropped on all ranks if its check fails on any."""

        def problem() -> str | None:
            try:
                check()
            except Exception as failure:  # The compiler and the kernels raise many classes.
                if _is_out_of_memory(failure):
                    raise torch.OutOfMemoryError from failure
                return _cause(failure)
            return None

        self.paths[path] = None
        for rank, found in enumerate(self._world.gather(self._fitting(problem))):
            if found:
                self._drop(path, f"on rank {rank}, {found}" if self._world.size > 1 else found)
                return False
        return True

    def _is_used(self, path: str) -> bool:
        return path in self.paths and not self.paths[path]

    def _is_open(self, path: str) -> bool:
        return path not in self._settings.without and not self.paths.get(path)

    def _drop(self, path: str, reason: str) -> None:
        self.paths[path] = reason
        if self._world.is_first:
            warn(f"The fast path {path} is not used, so training is slower: {reason}")
