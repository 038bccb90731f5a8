"""A graph on its devices: a program for each size of step, and the tables that steer them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, PREVIOUS, ROW_FIELDS, VERIFY_ROWS, PlanField
from mag.kernels.ir.graph import Draft, Graph, Shape
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.multi_device_pool import MultiDevicePool
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.tables import Tables, upload
from mag.kernels.planning.fusion import FUSIONS, fuse, without_last
from mag.kernels.planning.state_layout import SessionLayout
from mag.kernels.runtime.backend import Backend, Config, Fence, Program
from mag.kernels.runtime.pipeline import Pipeline, Where, stages_of
from mag.kernels.runtime.stage import Stage
from mag.kernels.runtime.stage import Weights as Weights
from mag.kernels.runtime.stage import load_weights as load_weights
from mag.kernels.runtime.stage import stand_ins as stand_ins
from mag.kernels.runtime.stage import task_key as task_key

log = logging.getLogger(__name__)


class Guest(NamedTuple):
    """A further device."""

    backend: Backend[Any]
    room: float = math.inf  # bytes for its part of pages and states


@dataclass(frozen=True)
class Split:
    """How a graph is laid out. Stage 0 is the executor's own backend, and the guests follow."""

    guests: Sequence[Guest] = ()
    where: Where = field(default_factory=dict)
    expert_caches: Mapping[int, ExpertCache] = field(default_factory=dict)  # by stage


class Row(NamedTuple):
    """One session's part in a step."""

    slot: int
    tokens: Sequence[int] = (PREVIOUS,)
    sample: bool = True  # False in the middle of a prompt


@dataclass(frozen=True)
class SampledTokens:
    """The tokens of a queued step."""

    fence: Fence
    _tokens: torch.Tensor

    def result(self) -> list[int]:
        """Waits for the step. A token for each sample, or `NOTHING`; see `control.py`."""
        self.fence.wait()
        return self._tokens.tolist()


class Executor:
    """Queues steps. A step is `forward` and then `sample`; both return before the device is done.

    The caller holds the pages that a step will write, and state item `slot` for each open
    session. State items from `slots` on are the caller's to copy snapshots into.
    """

    def __init__(
        self,
        backend: Backend[Any],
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
        self.context, self.slots = context, slots
        self.session_buckets = _buckets(backend.session_buckets, slots)
        self.token_buckets = _buckets(backend.token_buckets, context)
        self.fusions: dict[Shape, frozenset[str]] = {}  # where not all are wanted; see `forget`
        self.build_seconds = 0.0  # the least that making a step of the model ready has taken
        self._split = split = split or Split()

        self.stages: list[Stage] = []
        numbers, sessions = stages_of(graph.ops, split.where), self.session_buckets[-1]
        for number, each in enumerate([backend, *(guest.backend for guest in split.guests)]):
            own = [op for op, at in zip(graph.ops, numbers, strict=True) if at == number]
            rows, vocabulary = sessions * self.token_buckets[-1], 0 if number else graph.vocabulary
            stage = Stage(
                each,
                weights,
                Tables(each.device, sessions, rows, context, vocabulary),
                SessionLayout(own, partial(each.page_bytes, kv=kv)),
                kv=kv,
                pages=pages or slots * -(-context // PAGE_TOKENS),
                states=slots + snapshots,
                expert_cache=split.expert_caches.get(number),
            )
            self.stages.append(stage)
        self.home = home = self.stages[0]
        self.tables, self.lower, self.view = home.tables, home.lower, home.view
        self.reserve_scratch = home.reserve_scratch
        self.tables.mirrors = [stage.tables for stage in self.stages[1:]]
        self.pages, self.states = self._joint(lambda s: s.pages), self._joint(lambda s: s.states)

        self._programs: dict[tuple[Shape, Draft | None], Sequence[Program]] = {}
        self._lowered: dict[
            tuple[Shape, Draft | None], Pipeline
        ] = {}  # from `compile`, for `build`
        self._picks: dict[tuple[Shape, Draft], list[torch.Tensor]] = {}
        self._fused: dict[tuple[frozenset[str], bool], tuple[ops.Op, ...]] = {}
        self._shape = Shape(0, 0)
        self._rows: Sequence[Row] = ()
        self._plan = np.zeros((0, ROW_FIELDS), np.int32)
        self._tokens = np.zeros(0, np.int32)

    @property
    def weights(self) -> Weights:
        return self.home.weights

    @property
    def configs(self) -> dict[str, Config]:
        """Tuned ones, by `task_key`. Call `forget` after a change."""
        return self.home.configs

    @property
    def whole(self) -> bool:
        """Whether all of the graph is on its own backend."""
        return not (self._split.guests or self._split.expert_caches)

    @property
    def weight_bytes(self) -> int:
        return self.home.weight_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.home.scratch_bytes

    def at_home(self, op: ops.Op) -> bool:
        """Whether an op runs on the executor's own backend, with its weights there."""
        offloaded = (
            isinstance(op, ops.Experts)
            and self.home.expert_cache
            and self.home.expert_cache.holds(op)
        )
        return not offloaded and stages_of([op], self._split.where) == [0]

    def load(self, progress: Callable[[int], None] = lambda done: None) -> None:
        """Put the weights in place. `progress` gets the bytes done, and may raise to give up."""
        offloaded = {
            weight
            for expert_cache in self._split.expert_caches.values()
            for weight in expert_cache.weights
        }
        done = 0
        self._lowered.clear()  # for the stand-ins

        def wanted(number: int, matrix: Weight) -> bool:
            return self._split.where.get(matrix, 0) == number and matrix not in offloaded

        def report(more: int) -> None:
            progress(done + more)

        for number, stage in enumerate(self.stages):
            stage.weights = load_weights(stage.backend, self.graph, report, partial(wanted, number))
            done += sum(weight.nbytes for weight in stage.weights)
            if stage.expert_cache:
                stage.expert_cache.load(report)
                done += sum(weight.nbytes for weight in stage.expert_cache.weights)

    @property
    def shapes(self) -> list[Shape]:
        """Every decode step and every one-session prefill step."""
        decode = [Shape(sessions, 1) for sessions in self.session_buckets]
        return decode + [Shape(1, tokens) for tokens in self.token_buckets]

    def shape_for(self, sessions: int, tokens: int, every_token: bool = False) -> Shape:
        return Shape(
            next(n for n in self.session_buckets if n >= sessions),
            next(n for n in (1, *self.token_buckets) if n >= tokens),
            every_token,
        )

    def verifying(self, sessions: int, tokens: int) -> Shape | None:
        """The verify step that holds so many, if there is one."""
        size = next((n for n in self.backend.verify_buckets if n >= tokens), None)
        shape = size and Shape(self.shape_for(sessions, 1).sessions, size, True, True)
        return shape if shape and shape.rows <= VERIFY_ROWS else None

    def drafting(self, sessions: int, draft: Draft) -> Shape:
        tokens = 1 << (len(draft.tokens) - 1).bit_length()
        return Shape(self.shape_for(sessions, 1).sessions, tokens, verify=True)

    def compile(self, shape: Shape, draft: Draft | None = None) -> list[Future[Any]]:
        """Start compiling in the background. Once all are done, `build` is quick."""
        self._lowered[shape, draft] = pipeline = self._pipeline(shape, draft)
        return pipeline.compile()

    def build(self, shape: Shape, draft: Draft | None = None) -> None:
        """Make a step ready to run, as its first use otherwise does."""
        if self.built(shape, draft):
            return
        began, lowered = time.monotonic(), self._lowered.pop((shape, draft), None)
        pipeline = lowered or self._pipeline(shape, draft)
        self._programs[shape, draft] = pipeline.programs()
        if not (lowered or draft):
            took = time.monotonic() - began
            self.build_seconds = min(self.build_seconds or took, took)
        if draft:
            self._picks[shape, draft] = [
                pipeline.view(pick).view(shape.sessions, -1)[
                    :, 0 if pick.per_session else draft.first_row : len(draft.tokens)
                ]
                for pick in draft.picks
            ]

    def built(self, shape: Shape, draft: Draft | None = None) -> bool:
        return (shape, draft) in self._programs

    def forget(self, shape: Shape) -> None:
        self.backend.fence().wait()
        self._programs.pop((shape, None), None)
        self._lowered.pop((shape, None), None)

    def forward(self, rows: Sequence[Row], *, every_token: bool = False) -> None:
        tokens = max(len(row.tokens) for row in rows)
        self.run(rows, self.shape_for(len(rows), tokens, every_token))

    def run(self, rows: Sequence[Row], shape: Shape) -> None:
        """`forward` in a step of a given size."""
        self.build(shape)
        self.set_rows(rows, shape)
        self._programs[shape, None][0]()

    def sample(self, masks: Mapping[int, npt.NDArray[np.int32]] | None = None) -> SampledTokens:
        """Sample and commit. `masks` holds the allowed tokens' bits, by row of the step.

        In a verify step, a row's masks are [tokens, words]. After any other step with
        `every_token`, no row may sample.
        """
        each = self._shape.tokens if self._shape.verify else 1
        if masks:
            plan = self._plan.copy()
            for row, mask in masks.items():
                mask = np.atleast_2d(mask)
                upload(self.tables.masks[row * each : row * each + len(mask)], mask)
                plan[row, PlanField.MASKED] = 1
            self._set_plan(plan)
        self._programs[self._shape, None][1]()
        sampled = self.tables.sampled[: len(self._rows) * each].to(
            "cpu", non_blocking=True, copy=True
        )
        return SampledTokens(self.backend.fence(), sampled)

    def draft(self, slots: Sequence[int], draft: Draft) -> list[list[int]]:
        """Each session's guesses at what follows its last sampled token. Waits for them."""
        shape = self.drafting(len(slots), draft)
        self.build(shape, draft)
        self.set_rows([Row(slot, draft.tokens, False) for slot in slots], shape)
        self._programs[shape, draft][0]()
        guesses: list[list[int]] = torch.cat(self._picks[shape, draft], 1)[: len(slots)].tolist()
        return guesses

    def logits(self) -> torch.Tensor:
        """The last `forward`'s, float32 [sessions, 1 or tokens, vocabulary], until the next one."""
        shape, logits = self._shape, self.graph.logits
        values = self.home.view(self.home.scratch.address, logits, shape)
        return values.view(shape.sessions, -1, logits.width)[: len(self._rows)]

    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""
        for stage in self.stages:
            stage.close()
        self._programs.clear()
        self._lowered.clear()
        self._picks.clear()

    def ops_for(self, shape: Shape, fusions: frozenset[str] | None = None) -> tuple[ops.Op, ...]:
        if fusions is None:
            fusions = self.fusions.get(shape, frozenset(FUSIONS))
        key = fusions, shape.tokens == 1 or shape.every_token
        if key not in self._fused:
            graph = without_last(self.graph) if key[1] else self.graph
            self._fused[key] = fuse(graph, fusions).ops
        return self._fused[key]

    def set_rows(self, rows: Sequence[Row], shape: Shape) -> None:
        """Write `plan` and `tokens`, unless they are as the last step left them."""
        plan = np.zeros((shape.sessions, ROW_FIELDS), np.int32)
        tokens = np.zeros((shape.sessions, shape.tokens), np.int32)
        for i, row in enumerate(rows):
            plan[i, : PlanField.MASKED] = row.slot, len(row.tokens), row.sample
            tokens[i, : len(row.tokens)] = row.tokens
        self._shape, self._rows = shape, rows
        self._set_plan(plan)
        if not np.array_equal(tokens.ravel(), self._tokens):
            self._tokens = tokens.ravel()
            upload(self.tables.tokens[: tokens.size], self._tokens)

    def _pipeline(self, shape: Shape, draft: Draft | None) -> Pipeline:
        logits, where = self.graph.logits, self._split.where
        if draft:
            steps = ops.PrepareBatch(), *fuse(Graph(draft.ops, logits)).ops
            return Pipeline(self.stages, where, steps, shape, draft.picks)
        forward = self.ops_for(shape)
        commit = [op for op in forward if shape.verify and op.recurrent]
        steps = ops.PrepareBatch(), *forward, ops.Sample(logits), *commit
        return Pipeline(self.stages, where, steps, shape, [logits])

    def _joint(self, pool_of: Callable[[Stage], Pool]) -> Pool:
        def room(stage: Stage, guest: Guest) -> float:
            return guest.room - stage.pages.backed_bytes - stage.states.backed_bytes

        guests = zip(self.stages[1:], self._split.guests, strict=True)
        others = [(pool_of(stage), partial(room, stage, guest)) for stage, guest in guests]
        return MultiDevicePool(pool_of(self.home), others) if others else pool_of(self.home)

    def _set_plan(self, plan: npt.NDArray[np.int32]) -> None:
        if not np.array_equal(plan, self._plan):
            self._plan = plan
            upload(self.tables.plan[: len(plan)], plan)


def _buckets(sizes: Iterable[int], most: int) -> tuple[int, ...]:
    """Those below `most`, and the first that covers it."""
    sizes = tuple(sizes)
    return sizes[: sum(size < most for size in sizes) + 1]
