"""For ops with rival kernels: which ones compete at a size of step, and which a config means.

An op with one kernel is registered in that kernel's file.
"""

from mag.kernels.backends.triton.core.launch import Card, Site, covering
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS, Configs
from mag.kernels.backends.triton.gemm import dots, matmul, matvec, pipelined
from mag.kernels.backends.triton.rows import routing
from mag.kernels.backends.triton.sampling import sampler
from mag.kernels.backends.triton.ssm import (
    delta_chunked,
    delta_hopper,
    delta_short,
    delta_step,
    scan_chunked,
    scan_short,
)
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType, Weight

LOWERINGS.register(ops.Sample)(sampler.lower)


@CANDIDATES.register(ops.Linear)
def _linear_candidates(op: ops.Linear, shape: Shape, kv: KvType, card: Card) -> Configs:
    rows = shape.rows_of(op.gemms[0].out)
    portable = _portable_linear(op, rows, card)
    if not pipelined.suits(op, card):
        return portable
    own = (dots if dots.suits(op, rows) else pipelined).candidates(op, rows, card)
    if "depth" in portable[0] and op.route and ("runs" not in own[0] or op.x.width <= 512):
        return [*portable[:2], own[0]]
    return [*own, *portable[:2]]


def _portable_linear(op: ops.Linear, rows: int, card: Card) -> Configs:
    if rows > 32 or rows != covering(rows) or not matvec.suits(op):
        return matmul.candidates(covering(rows), card)
    direct, tiled = matvec.candidates(op, rows), matmul.candidates(rows, card)
    if rows < 4:
        return direct
    floats = not max(op.find(Weight), key=lambda weight: weight.size).layout.quantised
    return [*tiled, *direct] if floats else [*direct, *tiled]


@LOWERINGS.register(ops.Linear)
def _linear(op: ops.Linear, site: Site) -> None:
    if "depth" in site.config or "runs" in site.config:
        (matvec if "depth" in site.config else dots).lower(op, site)  # with its routing
        return
    (matmul if "m" in site.config else pipelined).lower(op, site)
    if op.route:
        routing.lower(op.route, site)


@CANDIDATES.register(ops.GatedDeltaRule)
def _delta_candidates(op: ops.GatedDeltaRule, shape: Shape, kv: KvType, card: Card) -> Configs:
    if shape.tokens > VERIFY_TOKENS:
        portable = delta_chunked.candidates(card)
        return [{"cuda": 1}, portable[0]] if delta_hopper.suits(op, card) else portable
    return delta_step.candidates(op, card) if shape.tokens == 1 else delta_short.candidates()


@LOWERINGS.register(ops.GatedDeltaRule)
def _delta(op: ops.GatedDeltaRule, site: Site) -> None:
    if site.shape.tokens > VERIFY_TOKENS:
        (delta_hopper if "cuda" in site.config else delta_chunked).lower(op, site)
    else:
        (delta_step if site.shape.tokens == 1 else delta_short).lower(op, site)


@CANDIDATES.register(ops.SelectiveScan)
def _scan_candidates(op: ops.SelectiveScan, shape: Shape, kv: KvType, card: Card) -> Configs:
    long = shape.tokens > VERIFY_TOKENS
    return scan_chunked.candidates(card) if long else scan_short.candidates()


@LOWERINGS.register(ops.SelectiveScan)
def _scan(op: ops.SelectiveScan, site: Site) -> None:
    (scan_chunked if site.shape.tokens > VERIFY_TOKENS else scan_short).lower(op, site)
