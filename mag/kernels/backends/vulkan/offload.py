"""Experts in the host's memory, behind a cache on the GPU that the GPU's own kernels keep.

An expert's matrices are one blob, and a table for each layer has each blob's address: in a slot of
the cache, or at home, where kernels read it across the link. So any step is right with any cache.
A step that decodes first moves its misses into the cache. A longer one leaves the cache alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from mag.errors import OutOfMemoryError
from mag.kernels.backends.vulkan.driver.gpu import GpuContext
from mag.kernels.backends.vulkan.driver.tensor import empty
from mag.kernels.backends.vulkan.lowering.experts import experts
from mag.kernels.backends.vulkan.packing import BandLayout
from mag.kernels.backends.vulkan.site import MOST_THREADS, Address, ShaderSite, cdiv
from mag.kernels.backends.vulkan.weights import packed_pieces
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.frame import StepFrame
from mag.kernels.memory.slabs import SlabPool, Slabs
from mag.kernels.planning.scratch import aligned
from mag.kernels.runtime.step import Config

_PIECES = 4  # of 16 bytes, that a thread fetches


def matrix_bytes(stack: Weight) -> int:
    packing = BandLayout.of(stack)
    return aligned(packing.bands * packing.band_bytes)


class HostExperts(ExpertCache):
    """Offloaded experts in the host's memory, with a cache of them on the GPU."""

    least_bytes = 0

    def __init__(
        self,
        gpu: GpuContext,
        slabs: Slabs,
        layers: Sequence[ops.Experts],
        site: Callable[[StepFrame, Config], ShaderSite],
    ) -> None:
        super().__init__(layers)
        self._gpu, self._ops, self._site = gpu, layers, site
        self.weights = {w: torch.empty(0) for op in layers for w in op.stacks}
        self._blobs = [sum(map(matrix_bytes, op.stacks)) for op in layers]
        *self._in_slot, size = accumulate(self._blobs, initial=0)
        self.slot_bytes = slabs.rounded(size)
        self._pool = SlabPool(slabs, self.slot_bytes, self.most_slots)
        self._at_home: list[torch.Tensor] = []

        def table(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return empty(gpu, shape, dtype).zero_()

        each = len(layers), self.most_slots
        self._homes, self._places = table(*each), table(*each)  # by expert
        self._residents = table(*each, dtype=torch.int32).fill_(-1)  # by slot
        self._stamps, self._usable = table(*each, dtype=torch.int32), table(1, dtype=torch.int32)
        self._slots = table(self.most_slots)  # their addresses
        self._counts = table(3)  # hits, misses and the clock

    def load(self, progress: Callable[[int], None]) -> None:
        done = 0
        for layer, (op, size) in enumerate(zip(self._ops, self._blobs, strict=True)):
            most = max(self._gpu.adapter.buffer_bytes // 2 // size, 1)
            counts = [min(most, op.count - first) for first in range(0, op.count, most)]
            blobs = [b for n in counts for b in empty(self._gpu, (n, size), where="host").unbind()]
            for stack, at in self._offsets(op).items():
                bands = BandLayout.of(stack).bands
                matrices = (each for piece in packed_pieces(stack) for each in piece.split(bands))
                for blob, matrix in zip(blobs, matrices, strict=True):
                    blob[at : at + matrix.numel()].copy_(matrix.flatten())
                progress(done := done + stack.nbytes)
            self._homes[layer, : op.count].copy_(_addresses([blob.data_ptr() for blob in blobs]))
            self._at_home += blobs
        self._places.copy_(self._homes)

    def keep(self, slots: int) -> None:
        try:
            self._pool.hold(range(slots))
        except OutOfMemoryError:
            return
        if slots < self.slots:
            residents, places, homes = self._residents.cpu(), self._places.cpu(), self._homes.cpu()
            layers, slots_gone = (residents[:, slots:] >= 0).nonzero(as_tuple=True)
            gone = residents[layers, slots + slots_gone].long()
            places[layers, gone], residents[:, slots:] = homes[layers, gone], -1
            self._places.copy_(places)
            self._residents.copy_(residents)
        addresses = [self._pool.address + at for at in self._pool.offsets(range(slots))]
        self._slots[:slots].copy_(_addresses(addresses))
        self._usable.fill_(slots)
        self._pool.drop(range(slots, self.most_slots))
        self.slots = slots

    def lower(self, op: ops.Experts, frame: StepFrame, config: Config) -> list[Any]:
        site, layer = self._site(frame, config), self._layers[op.up]
        site.offloaded = {w: (self._places[layer], at) for w, at in self._offsets(op).items()}
        if frame.shape.tokens <= VERIFY_TOKENS:
            self._admit(site, op, layer)
        experts(op, site)
        return site.dispatches

    def counts(self) -> tuple[int, int]:
        hits, misses, _ = self._counts.tolist()
        return hits, misses

    def close(self) -> None:
        self._pool.close()
        self._at_home.clear()
        self.slots = 0

    def _offsets(self, op: ops.Experts) -> dict[Weight, int]:
        starts = accumulate(map(matrix_bytes, op.stacks), initial=0)
        return dict(zip(op.stacks, starts, strict=False))

    def _admit(self, site: ShaderSite, op: ops.Experts, layer: int) -> None:
        pairs, size = site.shape.rows_of(op.ids) * op.ids.width, self._blobs[layer]
        shared = {"homes": self._homes[layer], "places": self._places[layer], "ids": op.ids}
        shared |= {"moves": site.temporary("int", pairs)}
        site.launch(
            "admit",
            (1,),
            site.subgroup,
            site.rows(op.ids),
            **shared,
            residents=self._residents[layer],
            stamps=self._stamps[layer],
            slots=self._slots,
            usable=self._usable,
            counts=self._counts,
            in_slot=Address(self._in_slot[layer]),
            pairs=pairs,
            active=op.ids.width,
            EXPERTS=self.most_slots,
        )
        grid = cdiv(size, 16 * _PIECES * MOST_THREADS), pairs
        site.launch("fetch", grid, MOST_THREADS, **shared, size=size, PIECES=_PIECES)


def _addresses(addresses: Sequence[int]) -> torch.Tensor:
    return torch.tensor(addresses, dtype=torch.uint64).view(torch.int64)
