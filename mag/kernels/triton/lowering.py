"""Which kernels serve an op, and the ways in which they can."""

from collections.abc import Mapping

from mag.kernels import ops
from mag.kernels.control import TENTATIVE_TOKENS
from mag.kernels.graph import Shape
from mag.kernels.triton import (
    appending,
    attention,
    attention_choices,
    attention_decode,
    attention_expanded,
    conv,
    delta_chunked,
    delta_short,
    delta_step,
    elementwise,
    experts_direct,
    experts_grouped,
    matmul,
    matvec,
    picking,
    routing,
    rowwise,
    sampling,
    scan_chunked,
    scan_short,
    sessions,
)
from mag.kernels.triton.launch import Card, Site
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
                return experts_direct.candidates(shape.rows)
            return experts_grouped.candidates(op, shape.rows, card)
        case ops.Attention():
            return attention_choices.candidates(op, shape, kv, card)
        case ops.Delta() if shape.tokens <= TENTATIVE_TOKENS:
            return delta_step.candidates() if shape.tokens == 1 else delta_short.candidates()
        case ops.Delta():
            return delta_chunked.candidates(card)
        case ops.Scan() if shape.tokens <= TENTATIVE_TOKENS:
            return scan_short.candidates()
        case ops.Scan():
            return scan_chunked.candidates(card)
    return [{}]


def lower(op: ops.Op, site: Site) -> None:
    tiled, short = "m" in site.config, site.shape.tokens <= TENTATIVE_TOKENS
    match op:
        case ops.Begin():
            sessions.lower_begin(op, site)
        case ops.Embed():
            rowwise.lower_embed(op, site)
        case ops.Norm():
            rowwise.lower_norm(op, site)
        case ops.Add() if op.scaling or op.gain:
            rowwise.lower_add(op, site)
        case ops.Activate() | ops.Add() | ops.Softcap() | ops.Join() | ops.Blend():
            elementwise.lower(op, site)
        case ops.Linear() if tiled:
            matmul.lower(op, site)
            if op.route:
                routing.lower(op.route, site)
        case ops.Linear():
            matvec.lower(op, site)
        case ops.Route():
            routing.lower(op, site)
        case ops.Experts():
            (experts_grouped if tiled else experts_direct).lower(op, site)
        case ops.Attention() if "window_kib" in site.config:
            attention_expanded.lower(op, site)
        case ops.Attention():
            (attention if tiled else attention_decode).lower(op, site)
        case ops.Append():
            appending.launch_append(op, site)
        case ops.Conv():
            conv.lower(op, site)
        case ops.Delta() if short:
            (delta_step if site.shape.tokens == 1 else delta_short).lower(op, site)
        case ops.Delta():
            delta_chunked.lower(op, site)
        case ops.Scan():
            (scan_short if short else scan_chunked).lower(op, site)
        case ops.Pick():
            picking.lower(op, site)
        case ops.Last():
            rowwise.lower_last(op, site)
        case ops.Sample():
            sampling.lower(op, site)
        case _:
            raise TypeError(f"the triton backend has no kernel for {type(op).__name__}")
