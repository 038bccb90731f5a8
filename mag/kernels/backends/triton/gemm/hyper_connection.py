"""A hyper-connection for one row in two launches, on Hopper, where its four ops would take four.

Each launch costs a microsecond or more, and Qwen4 has two such connections in a layer.
`cuda/streams_down.cu` leaves each stream's part of the low-rank products, which
`cuda/streams_up.cu` adds up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mag.kernels.backends.triton.core.cuda_source import epilogue_of
from mag.kernels.backends.triton.core.launch import Site, cdiv
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.backends.triton.gemm.dots import (
    RUN,
    band_rows,
    registers,
    run_registers,
    shared_bytes,
)
from mag.kernels.backends.triton.gemm.parts import packing_constants, readable
from mag.kernels.ir import ops
from mag.kernels.ir.ops.base import OpPart, ReferenceState, Rounding, Values
from mag.kernels.ir.ops.examples import matrix, reseed, wide
from mag.kernels.ir.ops.expression import ACTIVATIONS, PRODUCT, sigmoid
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams
from mag.kernels.ir.weights import F32, Q8, KvType, Layout, Weight

_MOST_WARPS = 16


@dataclass(frozen=True)
class InnerGEMM(OpPart):
    """A `GEMM` whose result need not reach memory."""

    weight: Weight
    epilogue: ops.Formula

    tag = "inner-gemm"

    def reference(self, s: ReferenceState, v: Values, x: Any) -> Any:
        gemm = ops.GEMM(ops.Value(self.weight.shape[0]), self.weight, None, self.epilogue)
        return gemm.reference(s, v, x)


@dataclass(frozen=True, eq=False)
class HyperConnection(ops.Op):
    """An `AddToStreams`, the products that gate its normalised streams, and their `MixStreams`."""

    add: AddToStreams
    down: InnerGEMM
    inject: InnerGEMM | None  # beside `down`, for the next addition's shares
    up: InnerGEMM
    out_shares: ops.Value | None
    out: ops.Value

    tag = "hyper-connection"
    heavy = True

    def reference(self, s: ReferenceState, v: Values) -> Values:
        results = self.add.reference(s, v)
        assert self.add.out_normed
        normed = results[self.add.out_normed]
        gated = self.up.reference(s, results, self.down.reference(s, v, normed))
        results[self.out] = gated.unflatten(-1, (-1, self.out.width)).mean(-2)
        if self.inject and self.out_shares:
            results[self.out_shares] = self.inject.reference(s, v, normed)
        return results

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(6e-7, 8e-4, 1.7e-2)  # as of a `Linear`


def fused(steps: Sequence[ops.Op]) -> Iterator[ops.Op]:
    """The same steps, with each connection that the kernels can take as one op."""
    readers, place = Counter(value for op in steps for value in op.inputs), 0
    while place < len(steps):
        connection = _connection(steps[place : place + 4], readers)
        yield connection or steps[place]
        place += 4 if connection else 1


def _connection(steps: Sequence[ops.Op], readers: Counter[ops.Value]) -> HyperConnection | None:
    match steps:
        case [
            AddToStreams(out_normed=ops.Value() as normed) as add,
            ops.Linear(gemms=(down, *beside), prologue=None, route=None) as first,
            ops.Linear(gemms=(up,), prologue=None, route=None) as second,
            MixStreams() as mix,
        ]:
            inject, count, rank = next(iter(beside), None), mix.count, down.out.width
        case _:
            return None
    chained = first.x is normed and second.x is down.out and mix.streams is up.out
    private = readers[down.out] == readers[up.out] == 1
    plain = (
        [first.inputs, second.inputs] == [[normed], [down.out, normed]]
        and not any(gemm.up or gemm.epilogue.weights for gemm in (*first.gemms, up))
        and [(gemm.out.kind, gemm.out.width) for gemm in beside] in ([], [("float", count)])
        and (add.streams.kind, add.x.width) == ("float", mix.out.width)
    )
    warps = max(mix.out.width // RUN, count * cdiv(rank, RUN))
    sized = mix.out.width % RUN == 0 and rank % 8 == 0 and warps <= _MOST_WARPS
    if not (chained and private and plain and sized and readable(first) and readable(second)):
        return None
    return HyperConnection(
        add,
        InnerGEMM(down.weight, down.epilogue),
        InnerGEMM(inject.weight, inject.epilogue) if inject else None,
        InnerGEMM(up.weight, up.epilogue),
        inject.out if inject else None,
        mix.out,
    )


def example(
    count: int = 4,
    width: int = 512,
    rank: int = 320,
    *,
    down: Layout = Q8,
    up: Layout = Q8,
    inject: Layout | None = F32,
    added: Literal["half", "float"] = "half",
) -> list[ops.Op]:
    """For checks: the four ops, on random weights."""
    reseed(HyperConnection.tag)
    every, silu = count * width, ACTIVATIONS["silu"](PRODUCT * (1 / count))
    x, norm = ops.Value(width, added), random_norm(every, width)
    add = AddToStreams.of(wide(every), x, wide(count), norm)
    assert add.out_normed
    gemms = [ops.GEMM.of(ops.Value(rank), matrix(down, rank, every, gain=4), silu)]
    if inject:
        gemms += [ops.GEMM.of(wide(count), matrix(inject, count, every), 2 * sigmoid(PRODUCT))]
    gated = sigmoid(PRODUCT) * add.out_normed
    gate = ops.GEMM.of(ops.Value(every), matrix(up, every, rank, gain=4), gated)
    products = ops.Linear(add.out_normed, tuple(gemms)), ops.Linear(gemms[0].out, (gate,))
    return [add, *products, MixStreams.of(gate.out, count)]


@LOWERINGS.register(HyperConnection)
def lower(op: HyperConnection, site: Site) -> None:
    add, down, inject, up = op.add, op.down, op.inject, op.up
    assert add.norm
    count, width, rank = add.shares.width, op.out.width, down.weight.shape[0]
    both: dict[str, Any] = {
        "low_parts": site.temporary("fp32", count * rank),
        "share_parts": site.temporary("fp32", count * count),
        "COUNT": count,
        "WIDTH": width,
        "RANK": rank,
        "eager": True,
    }
    bands, runs = cdiv(rank, band_rows(down.weight)), width // RUN
    held = max(run_registers(each.weight) for each in (down, inject) if each)
    site.launch_cuda(
        "streams_down",
        (bands + (cdiv(count, band_rows(inject.weight)) if inject else 0), count),
        warps=runs,
        shared_bytes=shared_bytes(runs, 1, 16),
        registers=registers(held + 48, runs),
        added=add.out,
        normed=add.out_normed,
        streams=add.streams,
        x=add.x,
        shares=add.shares,
        gains=add.norm.weight,
        eps=float(add.norm.eps),
        down=down.weight,
        inject=inject and inject.weight,
        bands=bands,
        DOWN=packing_constants(down.weight),
        INJECT=inject and packing_constants(inject.weight),
        **both,
    )
    runs = cdiv(rank, RUN)
    site.launch_cuda(
        "streams_up",
        (width // band_rows(up.weight),),
        warps=count * runs,
        shared_bytes=shared_bytes(runs, 1, 16 * count),
        registers=registers(run_registers(up.weight) + 32, count * runs),
        out=op.out,
        shares=op.out_shares,
        up=up.weight,
        UP=packing_constants(up.weight),
        LOW=down.epilogue.code,
        SHARE=inject and inject.epilogue.code,
        **epilogue_of(up.epilogue),
        **both,
    )
