"""One device's share of a graph: its weights, pools and tables, and its ops as launches."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.mixed import MixedShape, Segment, StepShape
from mag.kernels.ir.weights import KvType, RowTable
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import PinnedTable, Ring, StepFrame
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.slabs import ListedPool, SlabPool
from mag.kernels.memory.tables import Tables
from mag.kernels.memory.workspace import ADDRESSES, SlabWorkspace, Workspace
from mag.kernels.planning.scratch import Scratch
from mag.kernels.planning.state_layout import SessionLayout, ring_pages
from mag.kernels.runtime.backend import Weights
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.launches.host_call import HostCall
from mag.kernels.runtime.step import Config, task_key


@dataclass(frozen=True, eq=False)
class SendValue(ops.Op):
    """Marks where a value leaves for another device. It launches nothing."""

    x: ops.Value


@dataclass(frozen=True, eq=False)
class ReceiveValue(ops.Op):
    """Marks where a value arrives from another device."""

    out: ops.Value


class Stage:
    """One device's share of a graph, with its weights, pools and scratch."""

    def __init__(
        self,
        backend: LaunchBackend[Any],
        weights: Weights,
        tables: Tables,
        layout: SessionLayout,
        *,
        kv: KvType,
        pages: int,
        states: int,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        """`pages` and `states` take no memory yet, unless slabs must have the slots' in a row."""
        self.backend, self.weights, self.tables = backend, weights, tables
        self.expert_cache = expert_cache
        self.configs: dict[str, Config] = {}  # by `task_key`
        self.pinned_tables: dict[RowTable, PinnedTable] = {}
        if slabs := backend.slabs:
            slots = min(len(tables.sessions), states)  # kernels find a state by its slot
            self.pages: Pool = SlabPool(slabs, layout.page_bytes, pages, paged=True)
            if backend.lists_states:
                table = backend.zeros([slots], torch.int64)
                self.states: Pool = ListedPool(slabs, layout.state_bytes, states, table)
            else:
                self.states = SlabPool(slabs, layout.state_bytes, states, slots)
        else:
            self.pages = self._pool(layout.page_bytes, pages)
            self.states = self._pool(layout.state_bytes, states)
        self.scratch = self._workspace()
        tables.numbers = self.pages.numbers
        self._layout, self._kv = layout, kv

    @property
    def weight_bytes(self) -> int:
        least = self.expert_cache.least_bytes if self.expert_cache else 0
        return least + sum(tensor.nbytes for tensor in self.weights.values())

    @property
    def scratch_bytes(self) -> int:
        """Grows to what the largest step built so far needs."""
        return self.scratch.backed_bytes + self.tables.nbytes + self.states.vacant_bytes

    def twin(self) -> Stage:
        """It has the same pools, and can hold another step."""
        twin = copy.copy(self)
        twin.tables, twin.scratch = self.tables.for_another_step(), self._workspace()
        return twin

    def offloads(self, op: ops.Op) -> bool:
        """Whether the op's weights are behind its expert cache."""
        cache = self.expert_cache
        return bool(cache and isinstance(op, ops.Experts) and cache.holds(op))

    def lower(
        self,
        steps: Sequence[ops.Op],
        shape: StepShape,
        kept: Sequence[ops.Value],
        config: Config | None = None,
        verify_ops: int | None = None,
        outline: bool = False,
    ) -> tuple[list[list[Any]], Scratch]:
        """Each op's launches, and where the values are. `config` overrides the tuned ones.

        In a verify step, the ops after the first `verify_ops` do write their state.
        In an `outline`, only the first op of each kind has launches.
        """
        scratch = Scratch(self.scratch, steps, lambda v: self._size(v, shape), kept)
        frames: dict[Segment, StepFrame] = {}
        chosen: dict[str, Config] = {}
        launches: list[list[Any]] = []
        asked: list[HostCall] = []
        for number, op in enumerate(steps):
            scratch.enter(op)
            due = [call for call in asked if set(call.op.outputs) & set(op.inputs)]
            asked = [call for call in asked if call not in due]
            launches.append([call.answer for call in due])
            if isinstance(op, SendValue | ReceiveValue):
                continue
            if isinstance(op, ops.PrepareBatch):
                scratch.forget_keys()
            parts = shape.segments(op) if isinstance(shape, MixedShape) else [Segment(shape)]
            if verify_ops is not None and number >= verify_ops:
                parts = [parts[0]._replace(shape=replace(parts[0].shape, verify=False))]
            for part in parts:
                if part not in frames:
                    frames[part] = self._frame(part, scratch)
                if op.on_host and self.pinned_tables.keys().isdisjoint(op.find(RowTable)):
                    view = partial(self._view_in, frames[part])
                    asked.append(HostCall(op, frames[part], self.backend, view))
                    launches[-1].append(asked[-1].ask)
                    continue
                frame, key = frames[part], task_key(op, part.shape, self._kv)
                if part.skipped:
                    frame = replace(frame, values=self._past(part.skipped, op, scratch))
                if key not in chosen:
                    tuned = self.configs.get(key) if config is None or not op.outputs else config
                    chosen[key] = tuned or self.backend.candidates(op, part.shape, self._kv)[0]
                elif outline:
                    continue
                if self.expert_cache and isinstance(op, ops.Experts) and self.offloads(op):
                    launches[-1] += self.expert_cache.lower(op, frame, chosen[key])
                else:
                    launches[-1] += self.backend.lower(op, frame, chosen[key])
        for call in asked:
            launches[-1].append(call.answer)
        return launches, scratch

    def view(self, address: int, value: ops.Value, shape: StepShape) -> torch.Tensor:
        """A value in the scratch, as a tensor."""
        data = self.scratch.view(address, self._size(value, shape))
        return data.view(self._dtype(value)).view(-1, value.width)

    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""
        self.backend.fence().wait()
        for memory in (self.pages, self.states, self.scratch, self.tables):
            memory.close()
        self.pinned_tables.clear()
        if self.expert_cache:
            self.expert_cache.close()

    def _view_in(self, frame: StepFrame, value: ops.Value) -> torch.Tensor:
        return self.view(frame.values[value], value, frame.shape)

    def _past(self, rows: int, op: ops.Op, scratch: Scratch) -> dict[ops.Value, int]:
        """The op's values, past the first rows of those that have one a session."""
        return {
            v: scratch.addresses[v] + v.per_session * rows * v.width * self._dtype(v).itemsize
            for v in op.find(ops.Value)
        }

    def _frame(self, segment: Segment, scratch: Scratch) -> StepFrame:
        layout, states, shape = self._layout, self.states, segment.shape
        state_at = {key: states.address + at for key, at in layout.state_at.items()}
        rings, staged_rings = {}, {}
        stride = layout.staging_bytes(shape.tokens) if segment.attends else 0
        staging = scratch.lasting(shape.sessions * stride)
        for kv_cache, size in layout.windows.items():
            rings[kv_cache] = Ring(
                state_at[kv_cache], states.item_bytes, ring_pages(kv_cache), size
            )
            if stride:
                staged_rings[kv_cache] = Ring(
                    staging, stride, ring_pages(kv_cache, shape.tokens), size
                )
        return StepFrame(
            shape,
            self._kv,
            self.tables.from_row(segment.first, segment.skipped),
            scratch.addresses,
            {**self.weights, **self.expert_cache.weights} if self.expert_cache else self.weights,
            {kv_cache: self.pages.address + at for kv_cache, at in layout.page_at.items()},
            self.pages.item_bytes,
            state_at,
            states.item_bytes,
            rings,
            staged_rings,
            scratch.temporary,
            scratch.once,
            states.table if isinstance(states, ListedPool) else None,
            self.pinned_tables,
        )

    def _dtype(self, value: ops.Value) -> torch.dtype:
        return {"half": self.backend.half, "float": torch.float32, "index": torch.int32}[value.kind]

    def _size(self, value: ops.Value, shape: StepShape) -> int:
        return shape.rows_of(value) * value.width * self._dtype(value).itemsize

    def _workspace(self) -> Workspace | SlabWorkspace:
        slabs = self.backend.slabs
        return SlabWorkspace(slabs) if slabs else Workspace(self.backend.arena(ADDRESSES))

    def _pool(self, item_bytes: int, capacity: int) -> Pool:
        return Pool(self.backend.arena(max(1, item_bytes * capacity)), item_bytes, capacity)
