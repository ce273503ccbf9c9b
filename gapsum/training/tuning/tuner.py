"""Before the first step: finds the fast paths that work here, and the micro-batch that fits, by trying them."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gapsum.model import cudnn as model_cudnn
from gapsum.model.memory import TOO_LITTLE_MEMORY, smaller_than
from gapsum.model.packed.fast_paths import Twin, require_close
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packing import PackedBatch
from gapsum.model.static_shape import UNLIMITED, Budget, StaticShape
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.progress import say, warn
from gapsum.training.engines.engine import Engine, LocalEngine
from gapsum.training.settings import STEPS_THAT_COMPILE, TrainingSettings
from gapsum.training.task import Task, Work
from gapsum.training.tuning.hardware import keep_freed_memory

T = TypeVar("T")

FUSED, CUDNN, COMPILING, GRAPHS = "fused-attention", "cudnn-attention", "compiling", "cuda-graphs"
# Each rank looks at its shares of this many steps, but at no more tokens than this.
_SAMPLED_STEPS, _SAMPLED_TOKENS = 32, 3_000_000
# cuDNN must be this much faster than the flash kernel, so that noise does not decide.
_CLEAR_GAIN = 0.97
_GRADIENT_STRIDE, _GRADIENT_PARTS = 97, 32


class _TooLargeError(Exception):
    """All ranks know that one of them ran out of memory."""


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
        self._fitting(lambda: engine.accumulate(batch, 0.0, last=False))
        # With plain attention a graph would record the lengths of one batch.
        if self.budget.shape and engine.model.kernel != "plain" and self._is_open(GRAPHS):
            self._try_graph(engine, batch, self.budget.shape)
        engine.forget_gradients()
        if self.paths.get(GRAPHS) and getattr(engine.model, "kernel", None) == "cudnn":  # Graphs gain far more.
            self._drop(CUDNN, "the CUDA graph failed with it, and is tried again without")
            del self.paths[GRAPHS]
            return False
        return True

    def _choose_kernels(self, model: PackedNetwork, batch: PackedBatch) -> bool:
        model.kernel, model.compiled = "plain", False
        if not (batch.static or self._fusable):
            return True
        twin = self._fitting(lambda: Twin(model, batch, self._engine.computing()))
        if self._fusable and self._is_open(FUSED) and self._works(FUSED, lambda: twin.check_attention("flash")):
            model.kernel = "cudnn" if batch.static and self._prefers_cudnn(twin, model) else "flash"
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
        if model.kernel == "cudnn" and not self._works(CUDNN, lambda: twin.check_compiled("cudnn")):
            model.kernel = "flash"
        model.compiled = self._works(COMPILING, lambda: twin.check_compiled(model.kernel))
        return model.compiled

    def _prefers_cudnn(self, twin: Twin, model: PackedNetwork) -> bool:
        offered = model_cudnn.is_offered(self._world.device, model.shape.hidden // model.shape.decoder_heads)
        if not (all(self._world.gather(offered)) and self._is_open(CUDNN)):
            return False
        if not self._works(CUDNN, lambda: twin.check_attention("cudnn")):
            return False
        seconds = self._fitting(lambda: [twin.attention_seconds("flash"), twin.attention_seconds("cudnn")])
        flash, cudnn = self._world.gather_numbers(seconds).sum(0).tolist()
        if cudnn > _CLEAR_GAIN * flash:  # That is no fault, so there is nothing to report.
            del self.paths[CUDNN]
        return CUDNN in self.paths

    def _try_graph(self, engine: LocalEngine, batch: PackedBatch, shape: StaticShape) -> None:
        """On the model itself, and with the exchange, which would begin too early if it missed the graph's signals."""

        def outcome() -> list[Tensor]:
            torch.manual_seed(0)
            loss = engine.accumulate(batch, 1 / batch.size, last=True).clone()
            with engine.summed_gradients() as gradients:
                sample = torch.cat([flat[::_GRADIENT_STRIDE] for flat in gradients])
            return [loss, *sample.chunk(_GRADIENT_PARTS)]

        def capture() -> None:
            # On another batch, so that the comparison shows whether a replay takes its inputs.
            engine.capture(PackedBatch.filling(shape, []))
            engine.accumulate(batch, 0.0, last=False)

        expected = outcome()
        if self._works(GRAPHS, capture):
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
                if "out of memory" in str(failure):  # The compiler wraps that error in one of its own.
                    raise torch.OutOfMemoryError from failure
                return str(failure).strip().partition("\n")[0] or type(failure).__name__
            return None

        self.paths[path] = None
        for rank, found in enumerate(self._world.gather(self._fitting(problem))):
            if found:
                self._drop(path, f"on rank {rank}, {found}" if self._world.size > 1 else found)
                return False
        return True

    def _is_open(self, path: str) -> bool:
        return path not in self._settings.without and not self.paths.get(path)

    def _drop(self, path: str, reason: str) -> None:
        self.paths[path] = reason
        if self._world.is_first:
            warn(f"The fast path {path} is not used, so training is slower: {reason}")
