"""Where each layer's part of a page and of a session's state lies. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mag.kernels import ops
from mag.kernels.control import PAGE_TOKENS, RING_SPARE
from mag.kernels.scratch import aligned


def ring_pages(store: ops.Store, tokens: int = RING_SPARE) -> int:
    """Enough for a window and a step of so many tokens, wherever in a page they begin."""
    return -(-(store.window + tokens) // PAGE_TOKENS) + 1


class SessionLayout:
    def __init__(self, steps: Sequence[ops.Op], page_bytes: Callable[[ops.Store], int]) -> None:
        stores = dict.fromkeys(store for op in steps for store in op.find(ops.Store))
        self.windows = {store: aligned(page_bytes(store)) for store in stores if store.window}
        paged = {store: page_bytes(store) for store in stores if not store.window}
        self.page_at, self.page_bytes = _offsets(paged)

        sizes: dict[Any, int] = {s: ring_pages(s) * size for s, size in self.windows.items()}
        for op in steps:
            for filter in op.find(ops.Filter):
                sizes[filter] = 4 * ops.CONV_RING * filter.weight.shape[0]
            if isinstance(op, ops.Delta | ops.Scan):  # `decay` stays the same object under fusion
                sizes[op.decay] = 4 * op.state_size
        self.state_at, self.state_bytes = _offsets(sizes)

    def stage_bytes(self, tokens: int) -> int:
        """For one session in a step of so many tokens. Short steps work in the rings."""
        sizes = (ring_pages(store, tokens) * size for store, size in self.windows.items())
        return max(sizes, default=0) if tokens > RING_SPARE else 0


def _offsets(sizes: Mapping[Any, int]) -> tuple[dict[Any, int], int]:
    offsets, total = {}, 0
    for key, size in sizes.items():
        offsets[key] = total
        total += aligned(size)
    return offsets, total
