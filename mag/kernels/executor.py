"""A graph on a device: its weights, pools and tables, and a program for each size of step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from mag.kernels import ops
from mag.kernels.backend import Backend, Config, Fence, Frame, Program, Ring
from mag.kernels.control import PAGE_TOKENS, PREVIOUS, ROW_FIELDS, TENTATIVE_ROWS, PlanField
from mag.kernels.fusion import FUSIONS, fuse, without_last
from mag.kernels.graph import Draft, Graph, Shape
from mag.kernels.planes import FLOAT_TYPES
from mag.kernels.pool import Pool
from mag.kernels.scratch import Scratch
from mag.kernels.state import SessionLayout, ring_pages
from mag.kernels.tables import Tables, upload
from mag.kernels.weights import KvType, Weight

Weights = Mapping[Weight, torch.Tensor]
_SCRATCH_ADDRESSES = 16 << 30
_SCRATCH_ITEM = 2 << 20


class Row(NamedTuple):
    """One session's part in a step."""

    slot: int
    tokens: Sequence[int] = (PREVIOUS,)
    draw: bool = True  # False in the middle of a prompt


@dataclass(frozen=True)
class Drawn:
    """The tokens of a queued step."""

    fence: Fence
    _tokens: torch.Tensor

    def result(self) -> list[int]:
        """Waits for the step. A token for each draw, or `NOTHING`; see `control.py`."""
        self.fence.wait()
        return self._tokens.tolist()


def load_weights(
    backend: Backend[Any], graph: Graph, progress: Callable[[int], None] = lambda done: None
) -> Weights:
    """Put every weight on the device. `progress` gets the bytes done, and may raise to give up."""
    taps = {f.weight for op in graph.ops for f in op.find(ops.Filter)}
    loaded, done = {}, 0
    for weight in graph.weights:
        if len(weight.shape) > 1 and weight not in taps:
            loaded[weight] = backend.pack(weight)
        else:
            planes = weight.read(0, weight.shape[0], backend.device)
            loaded[weight] = planes.dequantise().clone(memory_format=torch.contiguous_format)
        done += weight.nbytes
        progress(done)
    return loaded


def stand_ins(graph: Graph) -> Weights:
    """Enough of the weights to compile with, so that compiling can overlap their loading."""
    return {w: torch.empty(0, dtype=FLOAT_TYPES.get(w.layout, torch.int32)) for w in graph.weights}


def task_key(op: ops.Op, shape: Shape, kv: KvType) -> str:
    """What a tuning result applies to."""
    suffix = f" {kv}" if isinstance(op, ops.Attention) else ""
    return f"{shape.sessions}x{shape.tokens}{'?' * shape.tentative} {op.description}{suffix}"


class Executor:
    """Queues steps. A step is `forward` and then `sample`; both return before the device is done.

    The caller holds the pages that a step will write, and state item `slot` for each open
    session. State items from `slots` on are the caller's to copy checkpoints into.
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
        checkpoints: int = 0,
    ) -> None:
        """`pages` and `checkpoints` reserve addresses only; by default, a full context a slot."""
        self.backend, self.graph, self.weights, self.kv = backend, graph, weights, kv
        self.context, self.slots = context, slots
        self.session_buckets = _buckets(backend.session_buckets, slots)
        self.token_buckets = _buckets(backend.token_buckets, context)
        rows = self.session_buckets[-1] * self.token_buckets[-1]
        self.tables = Tables(
            backend.device, self.session_buckets[-1], rows, context, graph.vocabulary
        )
        self.configs: dict[str, Config] = {}  # by `task_key`; call `forget` after a change
        self.fusions: dict[Shape, frozenset[str]] = {}  # where not all are wanted; likewise

        self._layout = layout = SessionLayout(graph.ops, lambda s: backend.page_bytes(s, kv))
        self.pages = self._pool(layout.page_bytes, pages or slots * -(-context // PAGE_TOKENS))
        self.states = self._pool(layout.state_bytes, slots + checkpoints)
        self._scratch = self._pool(_SCRATCH_ITEM, _SCRATCH_ADDRESSES // _SCRATCH_ITEM)

        self._programs: dict[tuple[Shape, Draft | None], Sequence[Program]] = {}
        self._picks: dict[tuple[Shape, Draft], list[torch.Tensor]] = {}
        self._fused: dict[tuple[frozenset[str], bool], tuple[ops.Op, ...]] = {}
        self._shape = Shape(0, 0)
        self._rows: Sequence[Row] = ()
        self._plan = np.zeros((0, ROW_FIELDS), np.int32)
        self._tokens = np.zeros(0, np.int32)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights.values())

    @property
    def scratch_bytes(self) -> int:
        """Grows to what the largest step built so far needs."""
        return self._scratch.backed_bytes + self.tables.nbytes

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
        """The tentative step that holds so many, if there is one."""
        size = next((n for n in self.backend.verify_buckets if n >= tokens), None)
        shape = size and Shape(self.shape_for(sessions, 1).sessions, size, True, True)
        return shape if shape and shape.rows <= TENTATIVE_ROWS else None

    def drafting(self, sessions: int, draft: Draft) -> Shape:
        return Shape(self.shape_for(sessions, 1).sessions, len(draft.tokens), tentative=True)

    def compile(self, shape: Shape, draft: Draft | None = None) -> list[Future[Any]]:
        """Start compiling in the background. Once all are done, `build` is quick."""
        return self.backend.compile(chain(*self._lower_step(shape, draft)[0]))

    def build(self, shape: Shape, draft: Draft | None = None) -> None:
        """Make a step ready to run, as its first use otherwise does."""
        if self.built(shape, draft):
            return
        parts, scratch = self._lower_step(shape, draft)
        self.reserve_scratch(scratch.size)
        self.backend.compile(chain(*parts))
        self._programs[shape, draft] = [self.backend.program(part) for part in parts]
        if draft:
            self._picks[shape, draft] = [
                self.view(scratch.addresses[pick], pick, shape).view(shape.sessions, -1)[
                    :, 0 if pick.per_session else draft.first_row :
                ]
                for pick in draft.picks
            ]

    def built(self, shape: Shape, draft: Draft | None = None) -> bool:
        return (shape, draft) in self._programs

    def forget(self, shape: Shape) -> None:
        self.backend.fence().wait()
        self._programs.pop((shape, None), None)

    def forward(self, rows: Sequence[Row], *, every_token: bool = False) -> None:
        tokens = max(len(row.tokens) for row in rows)
        self.run(rows, self.shape_for(len(rows), tokens, every_token))

    def run(self, rows: Sequence[Row], shape: Shape) -> None:
        """`forward` in a step of a given size."""
        self.build(shape)
        self.set_rows(rows, shape)
        self._programs[shape, None][0]()

    def sample(self, masks: Mapping[int, npt.NDArray[np.int32]] | None = None) -> Drawn:
        """Draw and commit. `masks` holds the allowed tokens' bits, by row of the step.

        In a tentative step, a row's masks are [tokens, words]. After any other step with
        `every_token`, no row may draw.
        """
        each = self._shape.tokens if self._shape.tentative else 1
        if masks:
            plan = self._plan.copy()
            for row, mask in masks.items():
                mask = np.atleast_2d(mask)
                upload(self.tables.masks[row * each : row * each + len(mask)], mask)
                plan[row, PlanField.MASKED] = 1
            self._set_plan(plan)
        self._programs[self._shape, None][1]()
        drawn = self.tables.drawn[: len(self._rows) * each].to("cpu", non_blocking=True, copy=True)
        return Drawn(self.backend.fence(), drawn)

    def draft(self, slots: Sequence[int], draft: Draft) -> list[list[int]]:
        """Each session's guesses at what follows its last drawn token. Waits for them."""
        shape = self.drafting(len(slots), draft)
        self.build(shape, draft)
        self.set_rows([Row(slot, draft.tokens, False) for slot in slots], shape)
        self._programs[shape, draft][0]()
        guesses: list[list[int]] = torch.cat(self._picks[shape, draft], 1)[: len(slots)].tolist()
        return guesses

    def logits(self) -> torch.Tensor:
        """The last `forward`'s, float32 [sessions, 1 or tokens, vocabulary], until the next one."""
        shape, logits = self._shape, self.graph.logits
        values = self.view(self._scratch.address, logits, shape)
        return values.view(shape.sessions, -1, logits.width)[: len(self._rows)]

    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""
        self.backend.fence().wait()
        self._programs.clear()
        self._picks.clear()
        for pool in (self.pages, self.states, self._scratch):
            pool.clear()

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
            plan[i, : PlanField.MASKED] = row.slot, len(row.tokens), row.draw
            tokens[i, : len(row.tokens)] = row.tokens
        self._shape, self._rows = shape, rows
        self._set_plan(plan)
        if not np.array_equal(tokens.ravel(), self._tokens):
            self._tokens = tokens.ravel()
            upload(self.tables.tokens[: tokens.size], self._tokens)

    def lower(
        self,
        steps: Sequence[ops.Op],
        shape: Shape,
        kept: Sequence[ops.Value],
        config: Config | None = None,
    ) -> tuple[list[list[Any]], Scratch]:
        """Each op's launches, and where the values are. `config` overrides the tuned ones.

        Ops that follow a `Sample` are not tentative.
        """
        scratch = Scratch(self._scratch.address, steps, lambda v: self._size(v, shape), kept)
        frame = self._frame(shape, scratch)
        chosen: dict[str, Config] = {}
        launches = []
        for op in steps:
            scratch.enter(op)
            key = task_key(op, frame.shape, self.kv)
            if key not in chosen:
                tuned = self.configs.get(key) if config is None or not op.outputs else config
                chosen[key] = tuned or self.backend.candidates(op, frame.shape, self.kv)[0]
            launches.append(self.backend.lower(op, frame, chosen[key]))
            if isinstance(op, ops.Sample):
                frame = replace(frame, shape=replace(shape, tentative=False))
        return launches, scratch

    def reserve_scratch(self, size: int) -> None:
        self._scratch.hold(range(-(-size // _SCRATCH_ITEM)))

    def view(self, address: int, value: ops.Value, shape: Shape) -> torch.Tensor:
        """A value in the scratch, as a tensor."""
        start = address - self._scratch.address
        data = self._scratch.view(0, self._scratch.capacity)
        typed = data[start : start + self._size(value, shape)].view(self._dtype(value))
        return typed.view(-1, value.width)

    def _lower_step(self, shape: Shape, draft: Draft | None) -> tuple[list[list[Any]], Scratch]:
        """The launches of each of its programs."""
        if draft:
            fused = fuse(Graph(draft.ops, self.graph.logits)).ops
            launches, scratch = self.lower((ops.Begin(), *fused), shape, draft.picks)
            return [list(chain(*launches))], scratch
        logits, forward = self.graph.logits, (ops.Begin(), *self.ops_for(shape))
        commit = [op for op in forward if shape.tentative and isinstance(op, ops.Recurrent)]
        launches, scratch = self.lower((*forward, ops.Sample(logits), *commit), shape, [logits])
        before, after = launches[: len(forward)], launches[len(forward) :]
        return [list(chain(*before)), list(chain(*after))], scratch

    def _frame(self, shape: Shape, scratch: Scratch) -> Frame:
        layout, states = self._layout, self.states
        state_at = {key: states.address + at for key, at in layout.state_at.items()}
        rings, stages = {}, {}
        stride = layout.stage_bytes(shape.tokens)
        stage = scratch.lasting(shape.sessions * stride)
        for store, size in layout.windows.items():
            rings[store] = Ring(state_at[store], states.item_bytes, ring_pages(store), size)
            if stride:
                stages[store] = Ring(stage, stride, ring_pages(store, shape.tokens), size)
        return Frame(
            shape,
            self.kv,
            self.tables,
            scratch.addresses,
            self.weights,
            {store: self.pages.address + at for store, at in layout.page_at.items()},
            self.pages.item_bytes,
            state_at,
            states.item_bytes,
            rings,
            stages,
            scratch.temporary,
        )

    def _set_plan(self, plan: npt.NDArray[np.int32]) -> None:
        if not np.array_equal(plan, self._plan):
            self._plan = plan
            upload(self.tables.plan[: len(plan)], plan)

    def _dtype(self, value: ops.Value) -> torch.dtype:
        return {"half": self.backend.half, "float": torch.float32, "index": torch.int32}[value.kind]

    def _size(self, value: ops.Value, shape: Shape) -> int:
        return shape.rows_of(value) * value.width * self._dtype(value).itemsize

    def _pool(self, item_bytes: int, capacity: int) -> Pool:
        return Pool(self.backend.arena(max(1, item_bytes * capacity)), item_bytes, capacity)


def _buckets(sizes: Iterable[int], most: int) -> tuple[int, ...]:
    """Those below `most`, and the first that covers it."""
    sizes = tuple(sizes)
    return sizes[: sum(size < most for size in sizes) + 1]
