"""The addresses that a backend is given to lower a step's ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import CausalConv1d, KVCache, Value
from mag.kernels.ir.weights import KvType, RowTable, Weight
from mag.kernels.memory.tables import Tables


class Ring(NamedTuple):
    """Pages of a windowed KV cache: a session's page p is at `p % pages` in its part."""

    address: int
    stride: int  # bytes from one session's part to the next
    pages: int
    page_bytes: int


class PinnedTable(NamedTuple):
    """A `RowTable` in RAM that a GPU's kernels read, as its backend has laid it out."""

    parts: Sequence[torch.Tensor]
    heads: torch.Tensor  # on the GPU: how to find a row in each


@dataclass(frozen=True)
class StepFrame:
    """Where everything is, for steps of one shape. Addresses are multiples of 8 at least."""

    shape: Shape
    kv: KvType
    tables: Tables
    values: Mapping[Value, int]  # dense [rows, width]; an op's outputs never overlap its inputs
    weights: Mapping[Weight, torch.Tensor]  # matrices as `pack` left them; the rest float32
    pages: Mapping[KVCache, int]  # its part of page 0, for a KV cache with no window
    page_bytes: int
    # A convolution's part of slot 0's state, or by an op's `decay`.
    states: Mapping[CausalConv1d | Weight, int]
    state_bytes: int
    rings: Mapping[KVCache, Ring]  # of windowed KV caches, by slot
    # A step longer than RING_SPARE would overwrite what it must still read. The op that appends
    # then copies the window's pages to this longer ring (by row of the step), works there, and
    # copies the new window's pages back. All KV caches share its memory, which lasts for the step.
    staged_rings: Mapping[KVCache, Ring]
    temporary: Callable[[int], int]  # the address of so many bytes, for the current op alone
    # Likewise for what ops work out from `batch`, by a key, and whether it is yet to be written.
    once: Callable[[Hashable, int], tuple[int, bool]]
    # If the backend `lists_states`: each slot's offset from `states` and `rings`, for a stride.
    slot_offsets: torch.Tensor | None = None
    pinned_tables: Mapping[RowTable, PinnedTable] = field(default_factory=dict)
