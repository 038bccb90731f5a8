"""For ops with rival kernels: which ones compete at a size of step, and which a config means.

An op with one kernel is registered in that kernel's file.
"""

from mag.kernels import ops
from mag.kernels.control import TENTATIVE_TOKENS
from mag.kernels.graph import Shape
from mag.kernels.triton import (
    attention,
    attention_decode,
    attention_expanded,
    delta_chunked,
    delta_short,
    delta_step,
    elementwise,
    experts_direct,
    experts_grouped,
    matmul,
    matvec,
    routing,
    rowwise,
    sampling,
    scan_chunked,
    scan_short,
)
from mag.kernels.triton.launch import Card, Site
from mag.kernels.triton.registry import CANDIDATES, LOWERINGS, Configs
from mag.kernels.weights import KvType, Weight

LOWERINGS.register(ops.Sample)(sampling.lower)


@CANDIDATES.register(ops.Linear)
def _linear_candidates(op: ops.Linear, shape: Shape, kv: KvType, card: Card) -> Configs:
    rows = shape.rows_of(op.gemms[0].out)
    if rows > 32 or not matvec.suits(op):
        return matmul.candidates(rows, card)
    direct, tiled = matvec.candidates(op, rows), matmul.candidates(rows, card)
    if rows < 4:
        return direct
    floats = not max(op.find(Weight), key=lambda weight: weight.size).layout.quantised
    return [*tiled, *direct] if floats else [*direct, *tiled]


@LOWERINGS.register(ops.Linear)
def _linear(op: ops.Linear, site: Site) -> None:
    if "m" not in site.config:
        matvec.lower(op, site)
        return
    matmul.lower(op, site)
    if op.route:
        routing.lower(op.route, site)


@CANDIDATES.register(ops.Experts)
def _experts_candidates(op: ops.Experts, shape: Shape, kv: KvType, card: Card) -> Configs:
    few = shape.rows <= 8 or shape.rows * op.ids.width <= op.count
    if few and experts_direct.suits(op):
        return experts_direct.candidates(shape.rows)
    return experts_grouped.candidates(op, shape.rows, card)


@LOWERINGS.register(ops.Experts)
def _experts(op: ops.Experts, site: Site) -> None:
    (experts_grouped if "m" in site.config else experts_direct).lower(op, site)


@LOWERINGS.register(ops.Attention)
def _attention(op: ops.Attention, site: Site) -> None:
    if "window_kib" in site.config:
        attention_expanded.lower(op, site)
    else:
        (attention if "m" in site.config else attention_decode).lower(op, site)


@CANDIDATES.register(ops.GatedDeltaRule)
def _delta_candidates(op: ops.GatedDeltaRule, shape: Shape, kv: KvType, card: Card) -> Configs:
    if shape.tokens > TENTATIVE_TOKENS:
        return delta_chunked.candidates(card)
    return delta_step.candidates() if shape.tokens == 1 else delta_short.candidates()


@LOWERINGS.register(ops.GatedDeltaRule)
def _delta(op: ops.GatedDeltaRule, site: Site) -> None:
    if site.shape.tokens > TENTATIVE_TOKENS:
        delta_chunked.lower(op, site)
    else:
        (delta_step if site.shape.tokens == 1 else delta_short).lower(op, site)


@CANDIDATES.register(ops.SelectiveScan)
def _scan_candidates(op: ops.SelectiveScan, shape: Shape, kv: KvType, card: Card) -> Configs:
    long = shape.tokens > TENTATIVE_TOKENS
    return scan_chunked.candidates(card) if long else scan_short.candidates()


@LOWERINGS.register(ops.SelectiveScan)
def _scan(op: ops.SelectiveScan, site: Site) -> None:
    (scan_chunked if site.shape.tokens > TENTATIVE_TOKENS else scan_short).lower(op, site)


@LOWERINGS.register(ops.ResidualAdd)
def _add(op: ops.ResidualAdd, site: Site) -> None:
    (rowwise if op.norm or op.gain else elementwise).lower_add(op, site)
