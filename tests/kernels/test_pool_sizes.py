"""A pool knows beforehand how many bytes a run of items will take."""

import pytest
import torch

from mag.kernels.memory.pool import HostArena, Pool
from mag.kernels.memory.slabs import SlabPool, Slabs

CAPACITY = 200


def in_an_arena(item_bytes):
    return Pool(HostArena(max(1, item_bytes * CAPACITY)), item_bytes, CAPACITY)


def in_slabs(item_bytes):
    return SlabPool(Slabs(torch.device("cpu"), "a test", 4096), item_bytes, CAPACITY, paged=True)


@pytest.mark.parametrize("make", [in_an_arena, in_slabs])
@pytest.mark.parametrize("item_bytes", [0, 3 << 10, 1 << 14, 1 << 16, 21 << 12])
def test_it_is_what_the_worst_placed_run_takes(make, item_bytes):
    pool = make(item_bytes)
    for count in (0, 1, 2, 9, 40):
        costs = [pool.cost(range(first, first + count)) for first in range(CAPACITY - count)]
        assert pool.bytes_for(count) == max(costs), count
        assert pool.bytes_for(count, first=True) == costs[0], count
