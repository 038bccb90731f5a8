"""Reads matrices and packs them on the GPU, in parts whose temporaries fit in the room given."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch

from mag.errors import OutOfMemoryError
from mag.kernels.backends.triton.core.packing import BAND, pack
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.read_ahead import read_ahead

# Weights in a part. With fewer, Python's time for each part makes a load slower.
LEAST_AT_ONCE, _MOST_AT_ONCE = 1 << 23, 1 << 27
_AHEAD_BYTES = 1.5  # for each of those
_TAKEN_BYTES = 32  # likewise, at worst: for float32 that is read ahead and rounded to 4 bits


class Packer:
    """For some weights, which must be asked for in their order."""

    def __init__(self, weights: Sequence[Weight], device: torch.device, room: int) -> None:
        self._at_once = min(max(room // _TAKEN_BYTES, LEAST_AT_ONCE), _MOST_AT_ONCE)
        spans = [(weight, rows) for weight in weights for rows in self._spans(weight)]
        self._parts = read_ahead(spans, device, int(_AHEAD_BYTES * self._at_once))

    def fill(self, packed: torch.Tensor, weight: Weight) -> torch.Tensor:
        done = 0
        with needing_room(weight):
            for part in map(pack, islice(self._parts, len(self._spans(weight)))):
                packed[done : done + len(part)] = part
                done += len(part)
        return packed

    def close(self) -> None:
        self._parts.close()

    def _spans(self, weight: Weight) -> list[range]:
        """Of its first axis: whole matrices of a stack, or whole bands."""
        count, step = weight.shape[0], max(1, self._at_once // math.prod(weight.shape[1:]))
        step += -step % BAND * (len(weight.shape) == 2)
        return [range(start, min(start + step, count)) for start in range(0, count, step)]


@contextmanager
def needing_room(weight: Weight) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"the GPU has no room left for {weight.name}") from error
