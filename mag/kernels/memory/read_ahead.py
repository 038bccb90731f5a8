"""Keeps reads of weights on their way to a device, while the caller works on earlier ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from mag.kernels.ir.weights import QuantizedTensor, Weight

if TYPE_CHECKING:
    import torch


def read_ahead(
    parts: Iterable[tuple[Weight, range]], device: torch.device, window: int
) -> Generator[QuantizedTensor, None, None]:
    """Those ranges of the weights' first axes, in order, with `window` bytes on their way.

    Closing it waits for what has begun.
    """
    begun: deque[tuple[Callable[[], QuantizedTensor], int]] = deque()
    try:
        for weight, rows in parts:
            size = weight.nbytes * len(rows) // weight.shape[0]
            begun.append((weight.begin_read(rows.start, rows.stop, device), size))
            while sum(size for _, size in begun) >= window:
                yield begun.popleft()[0]()
        while begun:
            yield begun.popleft()[0]()
    finally:
        for end, _ in begun:
            with suppress(Exception):  # the caller has its own reason to stop
                end()
