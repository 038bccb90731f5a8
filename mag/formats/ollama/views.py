"""Tensors that are made of others when they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mag.formats.encodings import ENCODINGS
from mag.formats.tensor import Bytes, Floats, Tensor


def rearranged(tensor: Tensor, shape: tuple[int, ...], pick: Callable[[Floats], Floats]) -> Tensor:
    """Some numbers of a small float tensor, in float32."""

    def fetch(start: int, stop: int) -> Bytes:
        numbers = np.ascontiguousarray(pick(tensor.floats())).reshape(*shape[:-1] or (1,), -1)
        return numbers[start:stop].view(np.uint8)

    return Tensor(tensor.name, shape, ENCODINGS["F32"], fetch)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Vectors end to end, or matrices one below the other. All have one shape and encoding."""
    first = parts[0]

    def fetch(start: int, stop: int) -> Bytes:
        each = [part.fetch(0, first.shape[0]) for part in parts]
        return np.concatenate(each, axis=1 if len(first.shape) == 1 else 0)[start:stop]

    return Tensor(
        first.name, (len(parts) * first.shape[0], *first.shape[1:]), first.encoding, fetch
    )
