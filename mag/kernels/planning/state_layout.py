"""Where each layer's part of a page and of a session's state lies. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS, RING_SPARE
from mag.kernels.planning.scratch import aligned


def ring_pages(kv_cache: ops.KVCache, tokens: int = RING_SPARE) -> int:
    """Enough for a window and a step of so many tokens, wherever in a page they begin."""
    return -(-(kv_cache.window + tokens) // PAGE_TOKENS) + 1


class SessionLayout:
    """The offsets of each layer's part in a KV page and in a session's state."""

    def __init__(self, steps: Sequence[ops.Op], page_bytes: Callable[[ops.KVCache], int]) -> None:
        kv_caches = dict.fromkeys(kv_cache for op in steps for kv_cache in op.find(ops.KVCache))
        self.windows = {
            kv_cache: aligned(page_bytes(kv_cache)) for kv_cache in kv_caches if kv_cache.window
        }
        paged = {kv_cache: page_bytes(kv_cache) for kv_cache in kv_caches if not kv_cache.window}
        self.page_at, self.page_bytes = _offsets(paged)

        sizes: dict[Any, int] = {s: ring_pages(s) * size for s, size in self.windows.items()}
        for op in steps:
            sizes |= {key: 4 * math.prod(shape) for key, shape in op.states.items()}
        self.state_at, self.state_bytes = _offsets(sizes)

    def staging_bytes(self, tokens: int) -> int:
        """For one session in a step of so many tokens. Short steps work in the rings."""
        sizes = (ring_pages(kv_cache, tokens) * size for kv_cache, size in self.windows.items())
        return max(sizes, default=0) if tokens > RING_SPARE else 0


def _offsets(sizes: Mapping[Any, int]) -> tuple[dict[Any, int], int]:
    offsets, total = {}, 0
    for key, size in sizes.items():
        offsets[key] = total
        total += aligned(size)
    return offsets, total
