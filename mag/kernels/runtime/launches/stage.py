"""One device's share of a graph: its weights, pools and tables, and its ops as launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import Ring, StepFrame
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.slabs import SlabPool
from mag.kernels.memory.tables import Tables
from mag.kernels.memory.workspace import ADDRESSES, SlabWorkspace, Workspace
from mag.kernels.planning.scratch import Scratch
from mag.kernels.planning.state_layout import SessionLayout, ring_pages
from mag.kernels.runtime.backend import Weights
from mag.kernels.runtime.launches.backend import LaunchBackend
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
        """`pages` and `states` reserve addresses only, but slabs take the slots' states at once."""
        self.backend, self.weights, self.tables = backend, weights, tables
        self.expert_cache = expert_cache
        self.configs: dict[str, Config] = {}  # by `task_key`
        if slabs := backend.slabs:
            slots = min(len(tables.sessions), states)  # kernels find a state by its slot
            self.pages: Pool = SlabPool(slabs, layout.page_bytes, pages, paged=True)
            self.states: Pool = SlabPool(slabs, layout.state_bytes, states, slots)
            self.scratch: Workspace | SlabWorkspace = SlabWorkspace(slabs)
        else:
            self.pages = self._pool(layout.page_bytes, pages)
            self.states = self._pool(layout.state_bytes, states)
            self.scratch = Workspace(backend.arena(ADDRESSES))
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

    def offloads(self, op: ops.Op) -> bool:
        """Whether the op's weights are behind its expert cache."""
        cache = self.expert_cache
        return bool(cache and isinstance(op, ops.Experts) and cache.holds(op))

    def lower(
        self,
        steps: Sequence[ops.Op],
        shape: Shape,
        kept: Sequence[ops.Value],
        config: Config | None = None,
        verify_ops: int | None = None,
    ) -> tuple[list[list[Any]], Scratch]:
        """Each op's launches, and where the values are. `config` overrides the tuned ones.

        In a verify step, the ops after the first `verify_ops` do write their state.
        """
        scratch = Scratch(self.scratch, steps, lambda v: self._size(v, shape), kept)
        frame = self._frame(shape, scratch)
        chosen: dict[str, Config] = {}
        launches: list[list[Any]] = []
        for op in steps:
            if len(launches) == verify_ops:
                frame = replace(frame, shape=replace(shape, verify=False))
            scratch.enter(op)
            if isinstance(op, SendValue | ReceiveValue):
                launches.append([])
                continue
            key = task_key(op, frame.shape, self._kv)
            if key not in chosen:
                tuned = self.configs.get(key) if config is None or not op.outputs else config
                chosen[key] = tuned or self.backend.candidates(op, frame.shape, self._kv)[0]
            if self.expert_cache and isinstance(op, ops.Experts) and self.expert_cache.holds(op):
                launches.append(self.expert_cache.lower(op, frame, chosen[key]))
            else:
                launches.append(self.backend.lower(op, frame, chosen[key]))
        return launches, scratch

    def view(self, address: int, value: ops.Value, shape: Shape) -> torch.Tensor:
        """A value in the scratch, as a tensor."""
        data = self.scratch.view(address, self._size(value, shape))
        return data.view(self._dtype(value)).view(-1, value.width)

    def close(self) -> None:
        """Give back the pools. The weights go with their last reference."""
        self.backend.fence().wait()
        for memory in (self.pages, self.states, self.scratch, self.tables):
            memory.close()
        if self.expert_cache:
            self.expert_cache.close()

    def _frame(self, shape: Shape, scratch: Scratch) -> StepFrame:
        layout, states = self._layout, self.states
        state_at = {key: states.address + at for key, at in layout.state_at.items()}
        rings, staged_rings = {}, {}
        stride = layout.staging_bytes(shape.tokens)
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
            self.tables,
            scratch.addresses,
            {**self.weights, **self.expert_cache.weights} if self.expert_cache else self.weights,
            {kv_cache: self.pages.address + at for kv_cache, at in layout.page_at.items()},
            self.pages.item_bytes,
            state_at,
            states.item_bytes,
            rings,
            staged_rings,
            scratch.temporary,
        )

    def _dtype(self, value: ops.Value) -> torch.dtype:
        return {"half": self.backend.half, "float": torch.float32, "index": torch.int32}[value.kind]

    def _size(self, value: ops.Value, shape: Shape) -> int:
        return shape.rows_of(value) * value.width * self._dtype(value).itemsize

    def _pool(self, item_bytes: int, capacity: int) -> Pool:
        return Pool(self.backend.arena(max(1, item_bytes * capacity)), item_bytes, capacity)
