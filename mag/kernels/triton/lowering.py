"""Which kernels serve an op, and the ways in which they can."""

from collections.abc import Mapping

from mag.kernels import ops
from mag.kernels.graph import Shape
from mag.kernels.triton import (
    attention,
    attention_decode,
    attention_expanded,
    conv,
    delta_chunked,
    delta_step,
    experts_direct,
    experts_grouped,
    matmul,
    matvec,
    routing,
    rowwise,
    sampling,
)
from mag.kernels.triton.launch import Card, Site, around
from mag.kernels.weights import KvType, Weight


def candidates(op: ops.Op, shape: Shape, kv: KvType, card: Card) -> list[Mapping[str, int]]:
    """The default first. Near the crossing of two implementations, each competes."""
    match op:
        case ops.Linear():
            rows = shape.rows_of(op.products[0].out)
            if rows > 32 or not matvec.suits(op):
                return matmul.candidates(rows, card)
            direct, tiled = matvec.candidates(op, rows), matmul.candidates(rows, card)
            if rows < 4:
                return direct
            floats = not max(op.find(Weight), key=lambda weight: weight.size).layout.quantised
            return [*tiled, *direct] if floats else [*direct, *tiled]
        case ops.Experts():
            few = shape.rows <= 8 or shape.rows * op.ids.width <= op.count
            if few and experts_direct.suits(op):
                return experts_direct.candidates()
            return experts_grouped.candidates(op, shape.rows, card)
        case ops.Attention():
            return _attention_candidates(op, shape, kv, card)
        case ops.Delta():
            return delta_step.candidates() if shape.tokens == 1 else delta_chunked.candidates(card)
    return [{}]


def _attention_candidates(
    op: ops.Attention, shape: Shape, kv: KvType, card: Card
) -> list[Mapping[str, int]]:
    n = 32 if op.head_dim > 128 and not card.roomy else 64
    if shape.tokens == 1:
        tiled = around(
            {"m": 16, "n": n, "warps": 4, "stages": 3 if card.roomy else 2, "waves": 2},
            {"n": 32, "warps": 2, "waves": 4},
            {"n": 32, "waves": 4},
        )
        if not attention_decode.suits(op, kv):
            return tiled
        direct = around(
            {"warps": 2, "waves": 4}, {"warps": 4, "waves": 2}, {"warps": 4, "waves": 1}
        )
        return [*direct, tiled[0]]
    if not card.roomy:
        return around({"m": 64, "n": n, "warps": 4, "stages": 1, "waves": 2}, {"stages": 2})
    tiled = around({"m": 128, "n": n, "warps": 8, "stages": 3, "waves": 1}, {"stages": 2})
    if shape.sessions > 1 or shape.tokens < 1024 or kv == "f16":
        return tiled
    expanded = around(
        {"m": 128, "n": 64, "warps": 8, "stages": 2, "window_kib": 64 << 10},
        {"n": 32, "stages": 4},
        {"m": 64, "n": 32, "warps": 4},
    )
    return [*expanded, tiled[0]]


def lower(op: ops.Op, site: Site) -> None:
    tiled = "m" in site.config
    match op:
        case ops.Begin():
            sampling.lower_begin(op, site)
        case ops.Embed():
            rowwise.lower_embed(op, site)
        case ops.Norm():
            rowwise.lower_norm(op, site)
        case ops.Activate() | ops.Add():
            rowwise.lower_elementwise(op, site)
        case ops.Linear():
            (matmul if tiled else matvec).lower(op, site)
        case ops.Route():
            routing.lower(op, site)
        case ops.Experts():
            (experts_grouped if tiled else experts_direct).lower(op, site)
        case ops.Attention() if "window_kib" in site.config:
            attention_expanded.lower(op, site)
        case ops.Attention():
            (attention if tiled else attention_decode).lower(op, site)
        case ops.Conv():
            conv.lower(op, site)
        case ops.Delta():
            (delta_step if site.shape.tokens == 1 else delta_chunked).lower(op, site)
        case ops.Last():
            rowwise.lower_last(op, site)
        case ops.Sample():
            sampling.lower_sample(op, site)
        case _:
            raise TypeError(f"the triton backend has no kernel for {type(op).__name__}")
