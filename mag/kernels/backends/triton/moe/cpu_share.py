"""The GPU's side of sharing a decode step's missed experts with the CPU. A layer is then:

    `deal`          picks the CPU's experts, writes the request, and points them at a blank blob
    the usual ones  fetch the other misses, and sum a row's experts, of which the blank ones add 0
    `await_answer`  polls, for a bounded time
    `collect`       adds the two sums and applies the epilogue, or marks the row as late
    the usual ones  once more, for late rows only, which read the CPU's experts at home

Waiting is paid from a credit, counted in polls. Each expert that the CPU takes earns what the link
would have needed for it. A request that uses up the credit is late, and the CPU then gets a rest.
So a CPU that other programs keep busy costs little. The CPU's share grows while its answers come
first, and shrinks while the link could have carried another expert in the wait.
`memory/expert_worker.py` has the protocol.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import load_float, store_float
from mag.kernels.backends.triton.core.formulas import finished, operands_of, read_values
from mag.kernels.backends.triton.core.launch import (
    Launch,
    Pointer,
    Site,
    cdiv,
    covering,
    packing_of,
)
from mag.kernels.backends.triton.moe import choice, direct
from mag.kernels.backends.triton.moe.blobs import blob_bytes, kind_of, place_of, stack_offsets
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.formula import UNCHANGED
from mag.kernels.memory import expert_worker
from mag.kernels.memory.expert_worker import (
    MOST_PAIRS,
    ExpertWorker,
    MailField,
    TiledLayer,
    TiledStack,
    mailbox_words,
)
from mag.kernels.planning.scratch import ALIGNMENT
from mag.kernels.runtime.launches.backend import LaunchBackend

ASKED, ANSWERED, EXPERTS, WEIGHTS, ROWS = (tl.constexpr(int(field)) for field in MailField)
MOST_ROWS = tl.constexpr(expert_worker.MOST_ROWS)
# The int32 `state`. Of ACTIVE misses the CPU takes TAKEN / PARTS, and each earns WORTH. TAKEN
# follows the waits, up to MOST_TAKEN if that is not 0. The last request had TICKET, and JOBS
# experts, and its answer has ARRIVED or not. REST counts down layers.
TAKEN, MOST_TAKEN, WORTH, CREDIT, REST, TICKET, JOBS, ARRIVED = map(tl.constexpr, range(8))
PARTS = tl.constexpr(32)
MOST_POLLS = 1 << 16  # of one wait. A poll crosses the link, in a microsecond or two
FIRST_CREDIT, MOST_CREDIT = tl.constexpr(8), tl.constexpr(32)  # in units of WORTH
REST_LAYERS = tl.constexpr(512)
_LAST_TICKET = 1 << 30  # after which they begin again
_BLOCK = 512


@triton.jit
def _post(words: tl.tensor, ticket: tl.tensor, content: tl.tensor, mask: tl.tensor) -> None:
    bits = content.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(words, ticket.to(tl.int64) << 32 | bits, mask, cache_modifier=".wt")


@triton.jit
def deal(
    kept: tl.tensor,  # gets `ids`, with -1 for the CPU's
    places: tl.tensor,
    dealt: tl.tensor,  # for each expert, the ticket with which the CPU last got it
    state: tl.tensor,
    mail: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    blank: tl.tensor,
    home: tl.tensor,
    layer: tl.tensor,
    rows: tl.tensor,
    recent: tl.tensor,  # tickets
    BLOB: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program 0 deals, and the others post the rows.

    What the CPU computes is not cached. So an expert that is wanted twice, in this step or in
    `recent` ones, takes the link.
    """
    ticket = tl.load(state + TICKET) + 1
    if tl.program_id(0) == 0:
        expert, uses = tl.arange(0, LANES), tl.zeros((LANES,), tl.int32)
        for each in range(rows * ACTIVE):
            uses += (expert == tl.load(ids + each)).to(tl.int32)
        missed = (uses > 0) & (tl.load(places + expert) == expert.to(tl.int64) * BLOB)
        quota = (tl.sum(missed.to(tl.int32), 0) + 1) * tl.load(state + TAKEN)
        quota //= (ACTIVE + 1) * PARTS
        quota = tl.where(tl.load(state + REST) > 0, 0, quota)
        cold = missed & (uses == 1) & (ticket - tl.load(dealt + expert) > recent)
        chosen = cold & (tl.cumsum(cold.to(tl.int32), 0) <= quota)
        jobs = tl.sum(chosen.to(tl.int32), 0)
        tl.debug_barrier()
        tl.store(places + expert, place_of(blank, home), chosen)
        tl.store(dealt + expert, ticket, chosen)
        tl.store(state + JOBS, jobs)
        tl.debug_barrier()
        pair = tl.arange(0, PAIRS)
        inside = pair < rows * ACTIVE
        own = tl.load(ids + pair, inside, -1)
        theirs = tl.load(dealt + own, own >= 0, 0) == ticket
        tl.store(kept + pair, tl.where(theirs, -1, own), inside)
        _post(mail + EXPERTS + pair, ticket, tl.where(theirs, own, -1), inside)
        _post(mail + WEIGHTS + pair, ticket, tl.load(weights + pair, inside, 0.0), inside)
        _post(mail + ASKED, ticket, layer << 16 | tl.where(jobs > 0, rows, 0), ticket > 0)
    else:
        at = (tl.program_id(0) - 1) * BLOCK + tl.arange(0, BLOCK)
        _post(mail + ROWS + at, ticket, load_float(x + at, at < rows * WIDTH), at < rows * WIDTH)


@triton.jit
def _receive(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Past every cache. Triton heeds `volatile` only for NVIDIA, and the modifier only for AMD."""
    return tl.load(words, mask, 0, volatile=True, cache_modifier=".cv")


@triton.jit
def await_answer(state: tl.tensor, mail: tl.tensor, MOST: tl.constexpr) -> None:
    """For one warp, since several could each see another answer."""
    ticket, jobs, worth = tl.load(state + TICKET) + 1, tl.load(state + JOBS), tl.load(state + WORTH)
    credit, rest = tl.load(state + CREDIT) + jobs * worth, tl.load(state + REST)
    patience = tl.where(jobs > 0, tl.minimum(credit, MOST), 0)
    polls, arrived = tl.zeros_like(jobs), tl.zeros_like(jobs)
    while (polls < patience) & (arrived == 0):
        arrived = (_receive(mail + ANSWERED, jobs > 0) >> 32 == ticket).to(tl.int32)
        polls += 1
    late = (jobs > 0) & (arrived == 0)
    credit = tl.where(late, worth * FIRST_CREDIT, tl.minimum(credit - polls, worth * MOST_CREDIT))
    taken, most = tl.load(state + TAKEN), tl.load(state + MOST_TAKEN)
    taken += tl.where(polls > worth, -2, tl.where(polls == 1, 1, 0))
    tl.debug_barrier()
    tl.store(state + TAKEN, tl.minimum(tl.maximum(taken, 2 * PARTS), most), most > 0)
    tl.store(state + CREDIT, credit)
    tl.store(state + REST, tl.where(late, REST_LAYERS, tl.maximum(rest - 1, 0)))
    tl.store(state + TICKET, ticket)
    tl.store(state + ARRIVED, arrived)


@triton.jit
def collect(
    out: tl.tuple,  # and the epilogue's operands
    late: tl.tensor,  # gets the `ids` of rows that are still to do, and -1 for the others
    places: tl.tensor,
    counts: tl.tensor,  # for each row: experts that the CPU computed, and those it was late with
    sums: tl.tensor,
    state: tl.tensor,
    mail: tl.tensor,
    ids: tl.tensor,
    kept: tl.tensor,
    C: tl.constexpr,
    BLOB: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row, which takes the CPU's sum only if all of its words have the ticket."""
    row, rank, column = tl.program_id(0), tl.arange(0, RANKS), tl.arange(0, BLOCK)
    pair, inside = row * ACTIVE + rank, (column < WIDTH) & (tl.load(ids + row * ACTIVE) >= 0)
    own = tl.load(ids + pair, rank < ACTIVE, -1)
    theirs = own != tl.load(kept + pair, rank < ACTIVE, -1)
    jobs = tl.sum(theirs.to(tl.int32), 0)
    wanted = inside & (jobs > 0)
    answer = mail + ROWS + (row + MOST_ROWS) * WIDTH + column
    words = _receive(answer, wanted & (tl.load(state + ARRIVED) != 0))
    lacking = tl.max((wanted & (words >> 32 != tl.load(state + TICKET))).to(tl.int32), 0)
    y = load_float(sums + row * WIDTH + column, inside)
    y += words.to(tl.int32).to(tl.float32, bitcast=True)
    y = finished(C, y, y, read_values(out, 1, C, row, column, inside, WIDTH))
    store_float(out[0] + row * WIDTH + column, y, inside & (lacking == 0))
    tl.store(late + pair, tl.where(lacking != 0, own, -1), rank < ACTIVE)
    tl.store(places + own, own.to(tl.int64) * BLOB, theirs)
    tl.store(counts + 2 * row + lacking, tl.load(counts + 2 * row + lacking) + jobs)


class CpuShare:
    """The mailbox, the tables of the kernels above, and the worker that answers them."""

    def __init__(
        self,
        backend: LaunchBackend[Launch],
        worker: ExpertWorker,
        layers: Sequence[ops.Experts],
        pinned: Callable[[int], torch.Tensor],
    ) -> None:
        """The worker suits all of these layers. It takes no memory before `start`."""
        self._backend, self._worker, self._pinned = backend, worker, pinned
        self.layers, self._numbers = layers, {op.up: n for n, op in enumerate(layers)}
        self._kinds = {kind_of(op): op for op in layers}
        self.nbytes = sum(blob_bytes(op) + ALIGNMENT for op in self._kinds.values())  # on the GPU
        self._queued = 0  # tickets

    def start(self, homes: Sequence[torch.Tensor]) -> None:
        """`homes` are the layers' blobs, as [experts, bytes]."""
        device, width = self._backend.device, max(op.x.width for op in self.layers)
        self._tiled = list(map(_tiled, self.layers, homes))
        self._blanks = {
            kind: _blank(op, homes[self._numbers[op.up]][0], device)
            for kind, op in self._kinds.items()
        }
        self._mail = self._pinned(8 * mailbox_words(width)).view(torch.int64)
        self._state = torch.zeros(8, dtype=torch.int32, device=device)
        lanes = max(covering(max(op.count for op in self.layers)), 16)
        self._dealt = torch.zeros(len(self.layers), lanes, dtype=torch.int32, device=device)
        self.counts = torch.zeros(expert_worker.MOST_ROWS, 2, dtype=torch.int64, device=device)
        self._begin()

    def steer(self, taken: int, worth: int, *, follow: bool = False) -> None:
        """If all of a row's experts miss, the CPU takes so many, at first if it is to `follow`.

        `worth` is in polls.
        """
        most = follow * max(op.ids.width for op in self.layers)
        parts = (2 * taken + follow) * PARTS.value // 2  # midway, so that one wait changes nothing
        first = parts, most * PARTS.value, worth, FIRST_CREDIT.value * worth, 0
        self._state[: TICKET.value] = torch.tensor(first)
        self._dealt.fill_(-_LAST_TICKET // 2)

    def takes(self, op: ops.Experts, shape: Shape) -> bool:
        few = shape.rows <= expert_worker.MOST_ROWS and shape.rows * op.ids.width <= MOST_PAIRS
        return few and op.up in self._numbers

    def lower(
        self,
        op: ops.Experts,
        site: Site,
        places: Pointer,
        admit: Callable[[Pointer], None],
    ) -> None:
        """`admit` adds the launches that cache the misses among some ids."""
        layer, rows, active, width = self._numbers[op.up], site.shape.rows, op.ids.width, op.x.width
        kept, late = (site.temporary("i32", rows * active) for _ in range(2))
        sums = site.temporary("fp32", rows * width)
        shared: dict[str, Any] = {"state": self._state, "mail": self._mail, "places": places}
        shared |= {"ids": op.ids, "kept": kept, "WIDTH": width, "ACTIVE": active}
        shared["BLOB"] = blob_bytes(op) // ALIGNMENT
        site.launch(
            deal,
            (1 + cdiv(rows * width, _BLOCK),),
            warps=1,
            announce=self._expect,
            dealt=self._dealt[layer],
            x=op.x,
            weights=op.weights,
            blank=Pointer(self._blanks[kind_of(op)].data_ptr(), "i32"),
            home=Pointer(self._tiled[layer].memory.data_ptr(), "i32"),
            layer=layer,
            rows=rows,
            # So long that under even routing, at most a quarter of the misses come back in it.
            recent=len(self.layers) * max(op.count // (4 * rows * active), 1),
            LANES=self._dealt.shape[1],
            PAIRS=covering(rows * active),
            BLOCK=_BLOCK,
            **shared,
        )
        admit(kept)
        part = replace(op, out=ops.Value(width, "float"), epilogue=UNCHANGED)
        choice.lower(part, site.with_values({part.out: sums}), places=places)
        site.launch(await_answer, (1,), warps=1, MOST=MOST_POLLS, **shared)
        site.launch(
            collect,
            (rows,),
            warps=8,
            out=(op.out, *operands_of(op.epilogue)),
            late=late,
            counts=self.counts,
            sums=sums,
            C=op.epilogue.code,
            RANKS=covering(active),
            BLOCK=covering(width),
            **shared,
        )
        again = replace(op, ids=ops.Value(active, "index"))
        config = _by_token(site.config, rows)
        choice.lower(again, site.with_values({again.ids: late}, config), places=places)

    def vain_wait(self, site: Site, polls: int) -> torch.Tensor:
        """Adds one wait of so many polls, to time them. Keep the result while that may run."""
        state = torch.zeros_like(self._state)
        state[JOBS.value], state[WORTH.value], state[TICKET.value] = 1, polls, -_LAST_TICKET
        site.launch(await_answer, (1,), warps=1, state=state, mail=self._mail, MOST=MOST_POLLS)
        return state

    def close(self) -> None:
        """Once no step is queued."""
        self._worker.stop()

    def _expect(self, tickets: int) -> None:
        if self._queued + tickets > _LAST_TICKET:
            self._begin()
        self._queued += tickets
        self._worker.expect(self._queued)

    def _begin(self) -> None:
        """With the first ticket, and no word left that has any."""
        self._backend.fence().wait()
        self._worker.stop()
        self._mail.zero_()
        self._state[TICKET.value] = self._queued = 0
        self._dealt.fill_(-_LAST_TICKET // 2)
        self._worker.start(self._tiled, self._mail)


def _by_token(config: Mapping[str, int], rows: int) -> Mapping[str, int]:
    """A config whose kernels leave a row alone if its ids are -1."""
    return config if "depth" in config or "runs" in config else direct.candidates(rows)[0]


def _tiled(op: ops.Experts, home: torch.Tensor) -> TiledLayer:
    stacks = [
        TiledStack(home.data_ptr() + at, p.stride, p.high_at, p.scales_at, p.super_at)
        for p, at in zip(map(packing_of, op.stacks), stack_offsets(op), strict=True)
    ]
    return TiledLayer(op, home, stacks)


def _blank(op: ops.Experts, blob: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An expert whose scales are all 0. Its bands keep the address of their codebook."""
    blank = torch.zeros_like(blob)
    for stack, at in zip(op.stacks, stack_offsets(op), strict=True):
        p = packing_of(stack)
        if p.compact and p.compact.grid:
            span = slice(at, at + 4 * p.size(stack.shape[1]))
            bands, given = (each[span].view(-1, 4 * p.stride) for each in (blank, blob))
            bands[:, -16:] = given[:, -16:]
    room = torch.empty(len(blank) + ALIGNMENT, dtype=torch.uint8, device=device)
    return room[-room.data_ptr() % ALIGNMENT :][: len(blank)].copy_(blank)
