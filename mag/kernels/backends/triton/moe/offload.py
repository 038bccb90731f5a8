"""Experts in pinned RAM, behind a cache on the GPU that the GPU's own kernels keep.

An expert's matrices are one blob, and a table for each layer says where each blob is: in a slot of
the cache, or at home in RAM, which kernels read across the link. So any step is right with any
cache, and three kinds of step differ only in speed:

    decoding      `admit` gives the misses slots, and `fetch_blobs` fills those. The CPU may take
                  some of the misses meanwhile: see `cpu_share.py`. The link then carries some
                  of those that `lookahead.py` expects in the next layer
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

from mag.errors import OutOfMemoryError, cause_of
from mag.kernels.backends.triton.core.launch import Launch, Pointer, Site, cdiv, covering
from mag.kernels.backends.triton.core.packing import dtype_of
from mag.kernels.backends.triton.moe import choice, lookahead
from mag.kernels.backends.triton.moe.blobs import blob_bytes, stack_offsets
from mag.kernels.backends.triton.moe.cache_kernels import admit, fetch_blobs, gather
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
_BLOCK, _FETCHERS = 4096, 32
_AHEAD_ROWS = 4  # of a step. More have so many misses that the link's rests hardly count
_AHEAD_BYTES = 6 << 20  # about what a fast link carries between the fetches of two layers
_AHEAD_FETCHERS = 8  # with more, polls for the CPU's answer queue behind them on the link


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
        self._stamps, self._counts = table(len(layers), lanes, dtype=torch.int32), table(3)
        self._residents, self._usable = self._stamps - 1, table(1, dtype=torch.int32)
        self._offsets = table(lanes)
        self._routers: dict[int, ops.Linear] = {}  # by layer
        # A guess's ids and moves, which are read after its layer's scratch has been given up.
        self._guess = table(2, _AHEAD_ROWS * lanes, dtype=torch.int32)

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

    def look_ahead(self, steps: Sequence[ops.Op], missed: float) -> None:
        self._routers.clear()
        for layer, op in list(enumerate(self._ops))[1:]:
            # A guess delays a layer with no miss. Real routing is taken to miss half as often.
            pays = missed * op.ids.width / 2 >= 1 and op.x.width == self._ops[layer - 1].x.width
            if pays and (router := lookahead.router_of(op, steps)):
                self._routers[layer] = router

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
            share = share if share and share.takes(op, frame.shape) else None
            self.decode(op, site, share, ahead=frame.shape.rows <= _AHEAD_ROWS)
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

    def decode(
        self, op: ops.Experts, site: Site, share: CpuShare | None, *, ahead: bool = False
    ) -> None:
        """Adds the launches of a step that decodes."""
        layer = self._layers[op.up]
        places = Pointer(self._places[layer].data_ptr(), "i64")
        admit = partial(self._fetch, op, site, ahead)
        if share:
            share.lower(op, site, places, admit)
        else:
            admit(op.ids)
            choice.lower(op, site, places=places)

    def counts(self) -> tuple[int, int]:
        hits, misses, _ = self._counts.tolist()
        return hits, misses + sum(self.cpu_counts())

    def fetched_ahead(self) -> int:
        return int(self._counts[2])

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

    def _fetch(self, op: ops.Experts, site: Site, ahead: bool, ids: ops.Value | Pointer) -> None:
        """The next layer's guess is made beside this layer's fetch, and is fetched after it."""
        layer, pairs = self._layers[op.up], site.shape.rows * op.ids.width
        own = self._admit(site, layer, pairs, ids, site.temporary("i32", pairs))
        router = self._routers.get(layer + 1) if ahead else None
        if router and router.route:
            guessed, moves = (Pointer(it.data_ptr(), "i32") for it in self._guess)
            count = site.shape.rows * router.route.out_ids.width
            with site.aside() as side:
                lookahead.guess(router, op.x, side, guessed)
                most = max(round(_AHEAD_BYTES / self._blobs[layer + 1]), 1)
                later = self._admit(side, layer + 1, count, guessed, moves, most)
        site.launch(fetch_blobs, (_FETCHERS,), BLOCK=_BLOCK, **own)
        if router:
            with site.aside() as side:
                side.launch(fetch_blobs, (_AHEAD_FETCHERS,), BLOCK=_BLOCK, **later)
        elif ahead and layer in self._routers:
            site.launches[-1] = replace(site.launches[-1], aside=-1)

    def _admit(
        self,
        site: Site,
        layer: int,
        pairs: int,
        ids: ops.Value | Pointer,
        moves: Pointer,
        ahead: int = 0,
    ) -> dict[str, Any]:
        """Returns the arguments of the fetch that must follow."""
        shared: dict[str, Any] = {
            "moves": moves,
            "pairs": pairs,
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
            SLOTS=self._stamps.shape[1],
            AHEAD=ahead,
            **shared,
        )
        return shared

    def _gather(self, site: Site, layer: int) -> None:
        site.launch(
            gather,
            (_FETCHERS,),
            warps=8,
            staged=self._staged[layer % 2],
            stage=Pointer(self._pool.address + layer % 2 * self._stage_bytes, "i32"),
            home=Pointer(self._homes[layer], "i32"),
            places=self._places[layer],
            experts=self._ops[layer].count,
            BLOB=self._blobs[layer] // ALIGNMENT,
            BLOCK=2 * _BLOCK,
        )
