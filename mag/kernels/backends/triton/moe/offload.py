"""Experts in pinned RAM, behind a cache on the GPU that the GPU's own kernels keep.

An expert's matrices are one blob, and a table for each layer says where each blob is: in a slot of
the cache, or at home in RAM, which kernels read across the link. So any step is right with any
cache, and three kinds of step differ only in speed:

    decoding      `admit` gives the misses slots, and `fetch_blobs` fills those. The CPU may take
                  some of the misses meanwhile: see `cpu_share.py`
    short chunks  read each expert once, wherever it is, and leave the cache alone
    long chunks   `gather` copies a layer's experts to a stage while the layer before computes

The two stages are the memory of the cache's first slots, which a long chunk therefore empties.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from mag.errors import OutOfMemoryError, cause_of
from mag.kernels.backends.triton.core.launch import Launch, Pointer, Site, cdiv, covering
from mag.kernels.backends.triton.core.packing import dtype_of
from mag.kernels.backends.triton.moe import choice
from mag.kernels.backends.triton.moe.blobs import (
    WORDS,
    blob_bytes,
    place_of,
    stack_offsets,
)
from mag.kernels.backends.triton.moe.calibration import Calibrator
from mag.kernels.backends.triton.moe.cpu_share import CpuShare
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.memory.expert_worker import ExpertWorker
from mag.kernels.memory.frame import StepFrame
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.slabs import SlabPool
from mag.kernels.memory.tables import upload
from mag.kernels.planning.scratch import ALIGNMENT
from mag.kernels.runtime.launches.backend import LaunchBackend
from mag.kernels.runtime.step import Config

log = logging.getLogger(__name__)

_STAGED_PAIRS = 16  # tokens for each expert, from which a step is long
_BLOCK, _GATHERERS = 4096, 32


@triton.jit
def admit(
    moves: tl.tensor,  # for each (token, rank) pair: the slot to fill with its expert, or -1
    places: tl.tensor,
    residents: tl.tensor,
    stamps: tl.tensor,
    counts: tl.tensor,
    usable: tl.tensor,
    ids: tl.tensor,
    cache: tl.tensor,
    home: tl.tensor,
    pairs: tl.tensor,
    offsets: tl.tensor,  # of each slot from `cache`
    BLOB: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """No expert of this step is evicted. One that gets no slot is read at home."""
    slot = tl.arange(0, SLOTS)
    held, stamp, offered = tl.load(residents + slot), tl.load(stamps + slot), slot < tl.load(usable)
    now, hits, asked = tl.max(stamp, 0) + 1, 0, 0
    for pair in range(pairs):
        stamp = tl.where((held == tl.load(ids + pair)) & (held >= 0), now, stamp)
    for pair in range(pairs):
        expert = tl.load(ids + pair)
        hit = (tl.max((held == expert).to(tl.int32), 0) > 0) & (expert >= 0)
        oldest = tl.min(tl.where(offered, stamp, now), 0)
        victim = tl.min(tl.where(offered & (stamp == oldest), slot, SLOTS), 0)
        moved = (expert >= 0) & (oldest < now) & (hit == 0)
        evicted = tl.max(tl.where(slot == victim, held, -1), 0)
        tl.store(places + evicted, evicted.to(tl.int64) * BLOB, moved & (evicted >= 0))
        offset = tl.load(offsets + tl.minimum(victim, SLOTS - 1))
        tl.store(places + expert, place_of(cache, home) + offset, moved)
        tl.store(moves + pair, tl.where(moved, victim, -1))
        held = tl.where(moved & (slot == victim), expert, held)
        stamp = tl.where(moved & (slot == victim), now, stamp)
        hits += hit.to(tl.int32)
        asked += (expert >= 0).to(tl.int32)
    tl.store(residents + slot, held)
    tl.store(stamps + slot, stamp)
    tl.store(counts, tl.load(counts) + hits)
    tl.store(counts + 1, tl.load(counts + 1) + asked - hits)


@triton.jit
def fetch_blobs(
    cache: tl.tensor,
    home: tl.tensor,
    ids: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    BLOB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair, word = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(moves + pair), word < BLOB * WORDS
    if slot >= 0:
        blob = tl.load(home + tl.load(ids + pair).to(tl.int64) * (BLOB * WORDS) + word, inside)
        tl.store(cache + tl.load(offsets + slot) * WORDS + word, blob, inside)


@triton.jit
def gather(
    staged: tl.tensor,  # gets the places that the layer's products are to use
    stage: tl.tensor,
    home: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    BLOB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A few programs fill the link, and leave the other processors to the layer before."""
    for expert in range(tl.program_id(0), experts, tl.num_programs(0)):
        place, own = tl.load(places + expert), tl.full((), BLOB, tl.int64) * expert
        tl.store(staged + expert, tl.where(place == own, place_of(stage, home) + own, place))
        if place == own:
            for first in range(0, BLOB * WORDS, BLOCK):
                word = first + tl.arange(0, BLOCK)
                blob = tl.load(home + own * WORDS + word, word < BLOB * WORDS)
                tl.store(stage + own * WORDS + word, blob, word < BLOB * WORDS)


def layer_bytes(op: ops.Experts) -> int:
    """What a layer's experts take of pinned memory."""
    return op.count * blob_bytes(op)


class StreamedExperts(ExpertCache):
    """Offloaded experts in the host's memory, with a cache of them on the GPU."""

    takes_worker = True

    def __init__(
        self,
        backend: LaunchBackend[Launch],
        layers: Sequence[ops.Experts],
        site: Callable[[StepFrame, Config], Site],
        pinned: Callable[[int], torch.Tensor],
    ) -> None:
        """`site` and `pinned` are the backend's."""
        super().__init__(layers)
        self._backend, self._ops, self.site, self._pinned = backend, layers, site, pinned
        self.weights = {w: torch.empty(0, dtype=dtype_of(w)) for op in layers for w in op.stacks}
        self._blobs = [blob_bytes(op) for op in layers]
        self._homes = [0] * len(layers)  # their addresses
        self._share: CpuShare | None = None
        self._missed = 1.0
        *self._in_slot, self.slot_bytes = accumulate(self._blobs, initial=0)
        if backend.slabs:
            self.slot_bytes = backend.slabs.rounded(self.slot_bytes)
        self._stage_bytes = self.most_slots * max(self._blobs)
        self.least_slots = cdiv(2 * self._stage_bytes, self.slot_bytes)
        self.least_bytes = self.least_slots * self.slot_bytes

        def table(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=backend.device)

        lanes = max(covering(self.most_slots), 16)
        sizes = torch.tensor(self._blobs)[:, None] // ALIGNMENT
        # The last is no expert.
        self._at_home = (sizes * torch.arange(lanes + 16)).to(backend.device)
        self._places, self._staged = self._at_home.clone(), table(2, lanes)
        self._stamps, self._counts = table(len(layers), lanes, dtype=torch.int32), table(2)
        self._residents, self._usable = self._stamps - 1, table(1, dtype=torch.int32)
        self._offsets = table(lanes)

    @cached_property
    def _pool(self) -> Pool:
        """Not before it is needed, since slabs take the stages' memory at once."""
        size, most = self.slot_bytes, max(self.least_slots, self.most_slots)
        if slabs := self._backend.slabs:
            return SlabPool(slabs, size, most, self.least_slots)
        return Pool(self._backend.arena(most * size), size, most)

    def share_with(self, worker: ExpertWorker, missed: float) -> None:
        if suited := [op for op in self._ops if worker.suits(op)]:
            self._share = CpuShare(self._backend, worker, suited, self._pinned)
            self._missed = missed
            self.least_bytes += self._share.nbytes
        else:
            log.info("the CPU computes no missed experts, since they are not quantised")

    def load(self, progress: Callable[[int], None]) -> None:
        done, homes = 0, {}
        for layer, op in enumerate(self._ops):
            size = self._blobs[layer]
            home = self._pinned(layer_bytes(op))
            blobs = torch.empty(op.count, size, dtype=torch.uint8, device=self._backend.device)
            for stack, at in zip(op.stacks, stack_offsets(op), strict=True):
                packed = self._backend.pack(stack).view(torch.uint8).view(op.count, -1)
                blobs[:, at : at + packed.shape[1]] = packed
                self.weights[stack] = home[at:].view(dtype_of(stack))
                done += stack.nbytes
                progress(done)
            home.copy_(blobs.flatten())
            self._homes[layer], homes[op] = home.data_ptr(), home.view(op.count, size)
        del blobs, packed
        torch.cuda.empty_cache()
        self._pool.hold(range(self.least_slots))
        self.resize(0)
        if self._share:
            shared = [homes[op] for op in self._share.layers]
            self._try_sharing(self._share, shared, partial(progress, done))

    def keep(self, slots: int) -> None:
        try:
            self._pool.hold(range(slots))
        except OutOfMemoryError:
            return
        offsets = np.array(self._pool.offsets(range(slots)), np.int64) // ALIGNMENT
        if slots:
            upload(self._offsets[:slots], offsets)
        self._evict(slots, self.slots)
        self._usable.fill_(slots)
        self._pool.drop(range(max(slots, self.least_slots), self._pool.capacity))
        self.slots = slots

    def lower(self, op: ops.Experts, frame: StepFrame, config: Config) -> list[Any]:
        site, layer = self.site(frame, config), self._layers[op.up]
        pairs, places = frame.shape.rows * op.ids.width, self._places[layer]
        if frame.shape.tokens <= VERIFY_TOKENS:
            share = self._share if self.cpu_speedup else None
            self.decode(op, site, share if share and share.takes(op, frame.shape) else None)
            return list(site.launches)
        if pairs < _STAGED_PAIRS * op.count:
            choice.lower(op, site, places=Pointer(places.data_ptr(), "i64"))
            return list(site.launches)
        if layer == 0:
            self._gather(site, 0)
        first, last = len(site.launches), layer + 1 == len(self._ops)
        if not last:
            self._gather(site, layer + 1)
        choice.lower(op, site, places=Pointer(self._staged[layer % 2].data_ptr(), "i64"))
        site.launches[first] = replace(site.launches[first], aside=-1 if last else 1)
        return [*[partial(self._evict, 0, self.least_slots)] * (layer == 0), *site.launches]

    def decode(self, op: ops.Experts, site: Site, share: CpuShare | None) -> None:
        """Adds the launches of a step that decodes."""
        layer = self._layers[op.up]
        places = Pointer(self._places[layer].data_ptr(), "i64")
        admit = partial(self._admit, site, layer, site.shape.rows * op.ids.width)
        if share:
            share.lower(op, site, places, admit)
        else:
            admit(op.ids)
            choice.lower(op, site, places=places)

    def counts(self) -> tuple[int, int]:
        hits, misses = self._counts.tolist()
        return hits, misses + sum(self.cpu_counts())

    def cpu_counts(self) -> tuple[int, int]:
        if not self._share:
            return 0, 0
        computed, late = self._share.counts.sum(0).tolist()
        return computed, late

    def empty(self) -> None:
        """Evict all, and count from 0."""
        self._evict(0, self.slots)
        self._counts.zero_()

    def close(self) -> None:
        if self._share:
            self._share.close()
        self._pool.close()
        self.slots = 0

    def _try_sharing(
        self, share: CpuShare, homes: Sequence[torch.Tensor], waiting: Callable[[], None]
    ) -> None:
        with self._declining(share):
            share.start(homes)
            calibrator = Calibrator(self._backend, self, share)
        if not self._share:
            return
        while wait(calibrator.compiling, timeout=0.05).not_done:
            waiting()
        with self._declining(share):
            taken, worth, self.cpu_speedup = calibrator.run(self._missed)
            share.steer(taken, worth, follow=True)
            share.counts.zero_()
            shown = taken, share.layers[0].ids.width, self.cpu_speedup
            log.info("the CPU computes %d of %d missed experts, %.1f times as fast", *shown)
        self.empty()

    @contextmanager
    def _declining(self, share: CpuShare) -> Iterator[None]:
        """The model can do without the CPU, so no failure here ends its load."""
        try:
            yield
        except Exception as error:
            log.warning("the CPU computes no missed experts, since %s", cause_of(error))
            self._backend.fence().wait()
            share.close()
            self._share = None
            self.least_bytes -= share.nbytes

    def _evict(self, first: int, end: int) -> None:
        gone = self._residents[:, first:end].long() % self._places.shape[1]
        self._places.scatter_(1, gone, self._at_home.gather(1, gone))
        self._residents[:, first:end], self._stamps[:, first:end] = -1, 0

    def _admit(self, site: Site, layer: int, pairs: int, ids: ops.Value | Pointer) -> None:
        shared: dict[str, Any] = {
            "moves": site.temporary("i32", pairs),
            "ids": ids,
            "cache": Pointer(self._pool.address + self._in_slot[layer], "i32"),
            "home": Pointer(self._homes[layer], "i32"),
            "offsets": self._offsets,
            "BLOB": self._blobs[layer] // ALIGNMENT,
        }
        site.launch(
            admit,
            (1,),
            warps=1,
            places=self._places[layer],
            residents=self._residents[layer],
            stamps=self._stamps[layer],
            counts=self._counts,
            usable=self._usable,
            pairs=pairs,
            SLOTS=self._stamps.shape[1],
            **shared,
        )
        grid = cdiv(self._blobs[layer], 4 * _BLOCK), pairs
        site.launch(fetch_blobs, grid, BLOCK=_BLOCK, **shared)

    def _gather(self, site: Site, layer: int) -> None:
        site.launch(
            gather,
            (_GATHERERS,),
            warps=8,
            staged=self._staged[layer % 2],
            stage=Pointer(self._pool.address + layer % 2 * self._stage_bytes, "i32"),
            home=Pointer(self._homes[layer], "i32"),
            places=self._places[layer],
            experts=self._ops[layer].count,
            BLOB=self._blobs[layer] // ALIGNMENT,
            BLOCK=2 * _BLOCK,
        )
