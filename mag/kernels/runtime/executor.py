"""Runs a graph's steps on any backend, and keeps each size of step once it is built."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from mag.kernels.ir.control import FIRST_SLOTS, PAGE_TOKENS
from mag.kernels.ir.graph import Draft, Graph, Shape
from mag.kernels.ir.mixed import MixedShape, StepShape
from mag.kernels.ir.weights import KvType
from mag.kernels.planning.step_ops import StepOps
from mag.kernels.runtime.adapter_steps import AdapterStep
from mag.kernels.runtime.backend import Backend, GraphSetup, Saving, Split, StageRuntime, Weights
from mag.kernels.runtime.shapes import StepShapes
from mag.kernels.runtime.step import DeviceStep, Masks, Row, SampledTokens, StepPlan

log = logging.getLogger(__name__)


class Executor:
    """Queues steps. A step is `forward` and then `sample`; both return before the device is done.

    `shapes` says which size serves a batch, `ops` what that size computes, and the backend's
    `runtime` how. The caller holds the pages that a step will write, and state item `slot` for
    each open session. State items from `slots` on are the caller's to copy snapshots into.
    """

    _running: DeviceStep  # since the first `forward`

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        weights: Weights,
        *,
        kv: KvType,
        context: int,
        slots: int,
        pages: int | None = None,
        snapshots: int = 0,
        split: Split | None = None,
    ) -> None:
        """`pages` and `snapshots` reserve addresses only; by default, a full context a slot.

        `weights` may be `stand_ins`, and must be under a `split`, until `load` replaces them.
        """
        asked, kv = kv, graph.kv_type(kv)
        if kv != asked:
            log.warning(
                "this model's KV cache is %s, since %s would ruin its biased keys", kv, asked
            )
        self.backend, self.graph, self.kv = backend, graph, kv
        self.context, self.slots, self.split = context, slots, split or Split()
        buckets = backend.session_buckets, backend.token_buckets, backend.verify_buckets
        offered = StepShapes(*buckets, least_mixed=FIRST_SLOTS if backend.slow_builds else 1)
        self.shapes = offered.packing(context) if graph.packed else offered.within(slots, context)
        further = None if self.split.guests else backend.fused_further
        self.ops = StepOps(graph.base or graph, fused=backend.fused, further=further)
        self._adapted = StepOps(graph, fused=backend.fused) if graph.base else None
        sessions = self.shapes.session_buckets[-1]
        setup = GraphSetup(
            graph,
            kv,
            context,
            sessions,
            rows=sessions * self.shapes.token_buckets[-1],
            pages=pages or slots * -(-context // PAGE_TOKENS),
            states=slots + snapshots,
            split=self.split,
        )
        self.runtime = runtime = backend.runtime(setup, weights)
        self.tables, self.pages, self.states = runtime.tables, runtime.pages, runtime.states
        self.build_seconds = 0.0  # the least that making a step of the model ready has taken
        self._built: dict[tuple[StepShape, Draft | None], DeviceStep] = {}
        self._compiling: dict[tuple[StepShape, Draft | None], DeviceStep] = {}

    @property
    def stages(self) -> list[tuple[Backend, StageRuntime]]:
        """Its own first, and then its guests'."""
        backends = [self.backend, *(guest.backend for guest in self.split.guests)]
        return list(zip(backends, [self.runtime, *self.runtime.guests], strict=True))

    def load(
        self, progress: Callable[[int], None] = lambda done: None, saving: Saving | None = None
    ) -> None:
        """Put the weights in place. `progress` gets the bytes done, and may raise to give up."""
        self._drop_steps()  # they refer to the stand-ins
        self.runtime.load(progress, saving)

    def compile(self, shape: StepShape, draft: Draft | None = None) -> list[Future[Any]]:
        """Start compiling in the background. Once all are done, `build` is quick."""
        self._compiling[shape, draft] = step = self._new_step(shape, draft)
        return step.compile()

    def compile_kernels(self, shape: Shape) -> list[Future[Any]]:
        """Like `compile`, at a fraction of the work. For use while the weights are stand-ins."""
        return self._new_step(shape, None, outline=True).compile()

    def build(self, shape: StepShape, draft: Draft | None = None) -> None:
        """Make a step ready to run, as its first use otherwise does."""
        if (shape, draft) in self._built:
            return
        began, compiled = time.monotonic(), self._compiling.pop((shape, draft), None)
        step = compiled or self._new_step(shape, draft)
        step.build()
        self._built[shape, draft] = step
        if not (compiled or draft):
            took = time.monotonic() - began
            self.build_seconds = min(self.build_seconds or took, took)

    def built(self, shape: StepShape, draft: Draft | None = None) -> bool:
        return (shape, draft) in self._built

    def forget(self, shape: Shape) -> None:
        """Drop the steps that follow a shape's configs or fusions, after those have changed."""
        for backend, _ in self.stages:
            backend.fence().wait()
        for steps in (self._built, self._compiling):
            for key in [key for key in steps if self._tuned_as(key[0]) == shape]:
                del steps[key]

    def forward(self, rows: Sequence[Row], *, every_token: bool = False) -> None:
        tokens = max(len(row.tokens) for row in rows)
        self.run(rows, self.shapes.holding(len(rows), tokens, every_token))

    def run(self, rows: Sequence[Row], shape: StepShape) -> None:
        """`forward` in a step of a given size. A mixed one takes MIXED_CHUNKS chunks first."""
        self.build(shape)
        self._running = self._built[shape, None]
        self._running.forward(rows)

    def slices(self, rows: Sequence[Row], shape: Shape) -> Iterator[None]:
        """`run` for packed inputs. Each item that is taken queues one of `ops.slices`."""
        self.build(shape)
        self._running = self._built[shape, None]
        return self._running.slices(rows)

    def sample(self, masks: Masks | None = None) -> SampledTokens:
        """Sample and commit. `masks` holds the allowed tokens' bits, by row of the step.

        In a verify step, a row's masks are [tokens, words]. After any other step with
        `every_token`, no row may sample.
        """
        return self._running.sample(masks)

    def logits(self) -> torch.Tensor:
        """The last `forward`'s, float32 [sessions, 1 or tokens, vocabulary], until the next one."""
        return self._running.results()[0]

    def draft(self, slots: Sequence[int], draft: Draft) -> list[list[int]]:
        """Each session's guesses at what follows its last sampled token. Waits for them."""
        shape = self.shapes.drafting(len(slots), draft)
        self.build(shape, draft)
        step = self._built[shape, draft]
        step.forward([Row(slot, draft.tokens, False) for slot in slots])
        guesses: list[list[int]] = torch.cat(list(step.results()), 1).flatten(1).tolist()
        return guesses

    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""
        self.runtime.close()
        self._drop_steps()

    def _tuned_as(self, shape: StepShape) -> Shape:
        plain = Shape(1, shape.tokens) if isinstance(shape, MixedShape) else shape
        return self.runtime.tuned_as(replace(plain, images=None))

    def _new_step(self, shape: StepShape, draft: Draft | None, outline: bool = False) -> DeviceStep:
        def step(ops: StepOps) -> DeviceStep:
            return self.runtime.step(replace(self._plan(ops, shape, draft), outline=outline))

        if draft or not self._adapted:
            return step(self.ops)
        return AdapterStep(step(self.ops), step(self._adapted), self.tables.adapted)

    def _plan(self, ops: StepOps, shape: StepShape, draft: Draft | None) -> StepPlan:
        if draft:
            rows = slice(draft.first_row, len(draft.tokens))
            return StepPlan(shape, ops.of_draft(draft), draft.picks, rows, samples=False)
        own = shape.chunks if isinstance(shape, MixedShape) else shape
        steps = ops.of(own)
        plan = StepPlan(shape, steps, [self.graph.logits], slice(None), not self.graph.packed)
        if self.graph.packed and isinstance(shape, Shape):
            return replace(plan, cuts=list(accumulate(map(len, ops.slices(shape))))[:-1])
        return replace(plan, given=ops.given(own))

    def _drop_steps(self) -> None:
        self._built.clear()
        self._compiling.clear()
        vars(self).pop("_running", None)
