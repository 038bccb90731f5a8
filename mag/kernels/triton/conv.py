"""The causal convolution. Its state is a ring of the last inputs, indexed by position."""

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton.common import await_inputs, load_float, session_of, silu, store_float
from mag.kernels.triton.launch import Pointer, Site, cdiv

RING = tl.constexpr(ops.CONV_RING)


@triton.jit
def from_ring(
    ring: tl.tensor,
    taps: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The earlier inputs' part of the result at `position`, and the tap for the new input."""
    total = tl.zeros(channel.shape, tl.float32)
    for back in tl.static_range(1, TAPS):
        at = (position - back + RING) % RING * WIDTH + channel
        earlier = load_float(ring + at, mask & (position >= back))
        total += earlier * load_float(taps + channel * TAPS + TAPS - 1 - back, mask)
    return total, load_float(taps + channel * TAPS + TAPS - 1, mask)


@triton.jit
def conv(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    rings: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BT: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    session, first = tl.program_id(2), tl.program_id(1) * BT
    slot, count, start = session_of(batch, session)
    await_inputs(EARLY)
    if first < count:
        token = first + tl.arange(0, BT)[:, None]
        channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inputs = x + session * step_tokens * WIDTH + channel
        ring = rings + slot.to(tl.int64) * state_stride + channel
        mask = (token < count) & (channel < WIDTH)
        y = tl.zeros((BT, BLOCK), tl.float32)
        for back in tl.static_range(TAPS):
            source = token - back
            earlier = load_float(inputs + source * WIDTH, mask & (source >= 0))
            if first == 0:
                stored = mask & (source < 0) & (start + source >= 0)
                earlier += load_float(ring + (start + source + RING) % RING * WIDTH, stored)
            y += earlier * load_float(taps + channel * TAPS + TAPS - 1 - back, channel < WIDTH)
        store_float(out + (session * step_tokens + token) * WIDTH + channel, silu(y), mask)
        if first == 0:  # the only program that reads these channels' ring also renews it
            tl.debug_barrier()
            newest = count - 1 - tl.arange(0, RING)[:, None]
            renewed = (newest >= 0) & (channel < WIDTH)
            latest = load_float(inputs + newest * WIDTH, renewed)
            tl.store(ring + (start + newest + RING) % RING * WIDTH, latest, renewed)


def launch_conv(site: Site, out: ops.Value | Pointer, x: ops.Value, filter: ops.Filter) -> None:
    tokens, block = 16, 256
    site.launch(
        conv,
        (cdiv(x.width, block), cdiv(site.shape.tokens, tokens), site.shape.sessions),
        out=out,
        x=x,
        taps=filter.weight,
        rings=Pointer(site.frame.states[filter], "fp32"),
        state_stride=site.frame.state_bytes // 4,
        WIDTH=x.width,
        TAPS=filter.weight.shape[1],
        BT=tokens,
        BLOCK=block,
    )


def lower(op: ops.Conv, site: Site) -> None:
    launch_conv(site, op.out, op.x, op.filter)
