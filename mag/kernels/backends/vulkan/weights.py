"""Puts a matrix on the device, in several buffers if one cannot hold it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from mag.errors import OutOfMemoryError
from mag.hardware import usable_threads
from mag.kernels.backends.vulkan.driver.gpu import GpuContext
from mag.kernels.backends.vulkan.driver.tensor import DeviceTensor, empty
from mag.kernels.backends.vulkan.packing import BAND, BandLayout
from mag.kernels.ir.weights import Weight

# Weights. So few stay in the CPU's cache, but among many threads they would queue for the GIL.
_AT_ONCE, _MANY_CORES = 1 << 22, 8


class SplitMatrix(DeviceTensor):
    """The addresses of a matrix's buffers. It keeps them, and has their size."""

    buffers: list[DeviceTensor]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(buffer.nbytes for buffer in self.buffers)


def packed_pieces(weight: Weight) -> Iterator[torch.Tensor]:
    """Its bands in order, as [bands, bytes] on the host. A stack comes in whole matrices.

    Each core takes a piece, since torch's own threads gain little on so many small ops.
    """
    packing, count, cores = BandLayout.of(weight), weight.shape[0], usable_threads()
    at_once = _AT_ONCE * (4 if cores >= _MANY_CORES and weight.size >= 64 * _AT_ONCE else 1)
    step = max(at_once // math.prod(weight.shape[1:]), 1)
    step = step if len(weight.shape) > 2 else -(-step // BAND) * BAND

    def packed(start: int) -> torch.Tensor:
        return packing.pack(weight.read(start, min(start + step, count), torch.device("cpu")))

    starts, torchs = range(0, count, step), torch.get_num_threads()
    if len(starts) == 1:
        yield packed(0)
        return
    try:
        with ThreadPoolExecutor(cores, "mag-pack", torch.set_num_threads, (1,)) as threads:
            ahead = deque[Future[torch.Tensor]]()
            for start in starts:
                ahead.append(threads.submit(packed, start))
                if len(ahead) > 2 * cores:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)
    finally:
        torch.set_num_threads(torchs)  # the last call holds for every later thread


def put(gpu: GpuContext, weight: Weight) -> torch.Tensor:
    packing = BandLayout.of(weight)
    total, split = packing.all_bands, packing.part_bands(gpu.adapter.buffer_bytes)
    each, done = split or total, 0
    try:
        sizes = [min(each, total - first) for first in range(0, total, each)]
        buffers = [empty(gpu, (bands, packing.band_bytes)) for bands in sizes]
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"the GPU has no room left for {weight.name}") from error
    for piece in packed_pieces(weight):
        while len(piece):
            target = buffers[done // each][done % each :][: len(piece)]
            target.copy_(piece[: len(target)])
            piece, done = piece[len(target) :], done + len(target)
    if not split:
        return buffers[0]
    addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], dtype=torch.uint64)
    table = empty(gpu, addresses.shape, torch.uint64)
    table.copy_(addresses)
    parts = SplitMatrix(table.place, torch.empty_like(addresses, device="meta"))
    parts.buffers = buffers
    return parts
