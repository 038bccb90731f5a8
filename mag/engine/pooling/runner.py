"""Runs a loaded pooling model's steps, a few slices at a turn.

Work is counted in the bytes that the device could read in the same time. While other models have
sessions, a turn may cost as much as a decode step of theirs, so they keep about half of the device.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mag.engine.cache.budget import MemoryBudget, size_text
from mag.engine.errors import ModelFaultError
from mag.engine.pooling.queue import PoolingQueue, PoolingRequest, Taken
from mag.engine.spec import ModelSpec
from mag.errors import OutOfMemoryError
from mag.kernels.ir.graph import Shape
from mag.kernels.planning.cost import roofline_bytes
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Fence, Row

log = logging.getLogger(__name__)

_TURN_BYTES = {"cpu": 1 << 30, "gpu": 16 << 30}  # with the device to itself: some 20 ms


@dataclass
class _Step:
    taken: Taken
    slices: Iterator[None]
    costs: list[float]  # of the slices that are left


class PoolingRunner:
    """A pooling model while it is loaded. It is a `Tenant` of the budget, with nothing to evict."""

    expert_cache: Any = None

    def __init__(
        self, model: ModelSpec, executor: Executor, queue: PoolingQueue, budget: MemoryBudget
    ) -> None:
        self.executor, self.weight_bytes = executor, executor.runtime.weight_bytes
        self._model, self._queue, self._budget = model, queue, budget
        self._usual = executor.backend.token_buckets[-1]
        self._step: _Step | None = None
        self._credit, self._fence = 0.0, Fence()
        self._costs: dict[tuple[int, int], list[float]] = {}
        self.alone = True  # no other model holds memory that it would give up
        self._short: tuple[PoolingRequest, int] | None = None  # with the bytes that it waits for
        budget.tenants.append(self)

    @property
    def cramped(self) -> bool:
        """Whether an input waits for other models to give memory back."""
        if self._short is None or self.alone:
            return False
        request, size = self._short
        return not request.done and size > self._budget.unpinned()

    def step(self, others: float) -> bool:
        """Take a turn. `others` is the cost of a decode step of all other models that are busy."""
        if self._step and all(request.done for request, _ in self._step.taken):
            self._step = None
        if not (step := self._step or self._begin()):
            return False
        self._step, backend = step, self.executor.backend
        self._credit = min(self._credit, 0) + others if others else _TURN_BYTES[backend.kind]
        while step.costs and self._credit > 0:
            next(step.slices)
            self._credit -= step.costs.pop(0)
        if not step.costs:
            self._finish(step.taken)
        elif not others:  # a request that comes now finds at most two turns queued before it
            fence, self._fence = self._fence, backend.fence()
            fence.wait()
        return True

    def close(self) -> None:
        self._budget.tenants.remove(self)
        self._step = None
        self.executor.close()

    def _begin(self) -> _Step | None:
        executor = self.executor
        while not self.cramped and (
            taken := self._queue.take(self._usual, executor.shapes.token_buckets)
        ):
            words = np.concatenate([each for _, each in taken])
            shape = executor.shapes.holding(1, max(2, len(words)))
            more = self._further_scratch(shape)
            attainable = self.fixed_bytes + more <= self._budget.limit - self._budget.overhead
            fits = not more or self._budget.find_room(more)
            if attainable and not (fits or self.alone):
                self._short = taken[0][0], more
                for request, _ in taken:
                    request.taken -= 1
                return None
            self._short = None
            try:
                if not fits:
                    raise self._no_room(shape, more)
                executor.build(shape)  # a size for long inputs, when the first of them comes
            except OutOfMemoryError as error:
                for request, _ in taken:  # the first made the step so large, and the rest ride on
                    if request is taken[0][0]:
                        request.error = error
                    else:
                        request.taken -= 1
                continue
            costs = self._slice_costs(len(words), max(len(each) for _, each in taken))
            return _Step(taken, executor.slices([Row(0, words.tolist(), False)], shape), [*costs])
        return None

    def _further_scratch(self, shape: Shape) -> int:
        if self.executor.built(shape):
            return 0
        largest = max(op.activation_bytes(shape) for op in self.executor.ops.of(shape))
        return max(0, int(4 * largest) - self.scratch_bytes)  # in float32, with temporaries

    def _no_room(self, shape: Shape, more: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"no room for {size_text(more)} more, for inputs of up to {shape.tokens} tokens: "
            f"{self._budget.figures()}; send shorter ones, or allow more memory"
        )

    def _slice_costs(self, tokens: int, longest: int) -> list[float]:
        """For sizes that are rounded up to two binary digits, so that few are worked out."""
        executor = self.executor
        key = _rounded(tokens), _rounded(longest)
        if key not in self._costs:
            shape, kind = Shape(1, key[0]), executor.backend.kind
            self._costs[key] = [
                sum(roofline_bytes(op.cost(shape, key[1], executor.kv), kind) for op in part)
                for part in executor.ops.slices(executor.shapes.holding(1, max(2, tokens)))
            ]
        return self._costs[key]

    def _finish(self, taken: Taken) -> None:
        assert self._model.pooling
        self._step = None
        lengths = np.array([len(words) for _, words in taken])
        rows = lengths.cumsum() - (lengths if self._model.pooling.mode == "cls" else 1)
        results = self.executor.logits()[0][rows.tolist()].float().cpu().numpy()
        for (request, _), result in zip(taken, results, strict=True):
            request.results.append(result)
            if not (request.error or np.isfinite(result).all()):
                request.error = ModelFaultError(
                    f"a result of {self._model.id} was not finite: "
                    "check the model's files, and the kernels with `mag doctor`"
                )
                log.error("%s", request.error)

    # As a `Tenant`.

    @property
    def busy(self) -> bool:
        return self._step is not None

    @property
    def scratch_bytes(self) -> int:
        return self.executor.runtime.scratch_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes

    @property
    def pooled_bytes(self) -> int:
        return 0

    def pinned_bytes(self) -> int:
        return 0

    def ram_use(self) -> tuple[int, int]:
        return 0, 0

    def free_unused(self, size: float) -> bool:
        return False

    def drop_draft_contexts(self) -> bool:
        return False

    def oldest(self) -> float | None:
        return None

    def evict(self, size: float) -> bool:
        return False


def _rounded(count: int) -> int:
    unit = 1 << max(count.bit_length() - 2, 0)
    return -(-count // unit) * unit
