"""Reading and writing the residual streams of hyper-connections. Bound by bandwidth."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, is_real, load_float, store_float
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams

_BLOCK = 512


@triton.jit
def mix_streams(
    out: tl.tensor,
    streams: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = (column < WIDTH) & is_real(batch, row, step_tokens, PACKED)
    await_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(COUNT):
        total += load_float(streams + (row * COUNT + stream) * WIDTH + column, mask)
    store_float(out + row * WIDTH + column, total / COUNT, mask)


@triton.jit
def add_to_streams(
    out: tl.tensor,
    out_normed: tl.tensor,
    streams: tl.tensor,
    x: tl.tensor,
    shares: tl.tensor,
    gains: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    eps: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each stream of a row."""
    row, stream, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    mask = (column < WIDTH) & is_real(batch, row, step_tokens, PACKED)
    if gains is not None:
        own = load_float(gains + stream * WIDTH + column, mask)
    await_inputs(PDL)
    at, share = (row * COUNT + stream) * WIDTH + column, tl.load(shares + row * COUNT + stream)
    y = load_float(streams + at, mask) + share * load_float(x + row * WIDTH + column, mask)
    store_float(out + at, y, mask)
    if gains is not None:
        store_float(out_normed + at, y * tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps) * own, mask)


@LOWERINGS.register(MixStreams)
def lower_mix(op: MixStreams, site: Site) -> None:
    rows = site.shape.rows_of(op.out)
    site.launch(
        mix_streams,
        (rows, cdiv(op.out.width, _BLOCK)),
        eager=True,
        out=op.out,
        streams=op.streams,
        step_tokens=site.tokens_in(rows),
        COUNT=op.count,
        WIDTH=op.out.width,
        BLOCK=_BLOCK,
    )


@LOWERINGS.register(AddToStreams)
def lower_add(op: AddToStreams, site: Site) -> None:
    rows = site.shape.rows_of(op.out)
    site.launch(
        add_to_streams,
        (rows, op.shares.width),
        warps=8 if op.x.width > 2048 else 4,
        eager=True,
        out=op.out,
        out_normed=op.out_normed,
        streams=op.streams,
        x=op.x,
        shares=op.shares,
        gains=op.norm and op.norm.weight,
        step_tokens=site.tokens_in(rows),
        eps=float(op.norm.eps) if op.norm else 0.0,
        COUNT=op.shares.width,
        WIDTH=op.x.width,
        BLOCK=covering(op.x.width),
    )
