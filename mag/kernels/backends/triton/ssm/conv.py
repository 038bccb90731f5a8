"""The causal convolution. Its state is a ring of the last inputs, indexed by position."""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    activated,
    await_inputs,
    first_tile,
    load_float,
    session_of,
    store_float,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, cdiv
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import control, ops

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
def causal_conv1d(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    rings: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    state_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    APART: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BT: tl.constexpr,
    BLOCK: tl.constexpr,
    VERIFY: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = RING * APART
    tl.static_assert(ROWS <= BT)
    session, tile = tile_of(batch, tl.program_id(1), step_tokens, BT, PACKED)
    first, top = tile * BT, first_tile(batch, session, step_tokens, 1, PACKED)
    slot, count, start = session_of(batch, session)
    await_inputs(PDL)
    if first < count:
        token = first + tl.arange(0, BT)[:, None]
        channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inputs = x + top * WIDTH + channel
        ring = rings + slot.to(tl.int64) * state_stride + channel
        mask = (token < count) & (channel < WIDTH)
        y = tl.zeros((BT, BLOCK), tl.float32)
        for back in tl.static_range(TAPS):
            source = token - back * APART
            earlier = load_float(inputs + source * WIDTH, mask & (source >= 0))
            if first == 0:
                stored = mask & (source < 0) & (start + source >= 0)
                earlier += load_float(ring + (start + source + ROWS) % ROWS * WIDTH, stored)
            y += earlier * load_float(taps + channel * TAPS + TAPS - 1 - back, channel < WIDTH)
        if bias is not None:
            y += load_float(bias + channel, channel < WIDTH)
        y, at = activated(y, ACTIVATION), (top + token) * WIDTH
        if gate is not None:
            y *= load_float(gate + at + channel, mask)
        store_float(out + at + channel, y, mask)
        # The only program that reads these channels' ring also renews it.
        if not VERIFY and first == 0:
            tl.debug_barrier()
            age = tl.arange(0, RING if APART == 1 else BT)[:, None]
            newest = count - 1 - age
            renewed = (age < ROWS) & (newest >= 0) & (channel < WIDTH)
            latest = load_float(inputs + newest * WIDTH, renewed)
            tl.store(ring + (start + newest + ROWS) % ROWS * WIDTH, latest, renewed)


@triton.jit
def conv_short(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    rings: tl.tensor,
    batch: tl.tensor,
    state_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    VERIFY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A thread takes one channel through a few tokens. Bound by latency, so all loads go first."""
    session, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, count, start = session_of(batch, session)
    ring, used = rings + slot.to(tl.int64) * state_stride + channel, (channel < WIDTH) & (count > 0)
    weights: tl.tuple = ()
    inputs: tl.tuple = ()
    gates: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (load_float(taps + channel * TAPS + tap, used),)
    for tap in tl.static_range(TAPS - 1):
        position = start - (TAPS - 1 - tap)
        inputs += (load_float(ring + (position + RING) % RING * WIDTH, used & (position >= 0)),)
    base = tl.zeros((BLOCK,), tl.float32) if bias is None else load_float(bias + channel, used)
    await_inputs(PDL)
    at = session * TOKENS * WIDTH + channel
    for t in tl.static_range(TOKENS):
        inputs += (load_float(x + at + t * WIDTH, used & (t < count)),)
        if gate is not None:
            gates += (load_float(gate + at + t * WIDTH, used & (t < count)),)
    for t in tl.static_range(TOKENS):
        y = base
        for tap in tl.static_range(TAPS):
            y += inputs[t + tap] * weights[tap]
        y = activated(y, ACTIVATION)
        if gate is not None:
            y *= gates[t]
        store_float(out + at + t * WIDTH, y, used & (t < count))
        if not VERIFY:
            renewed = used & (t < count) & (t + RING >= count)
            tl.store(ring + (start + t) % RING * WIDTH, inputs[t + TAPS - 1], renewed)


def launch_conv(
    site: Site,
    out: ops.Value | Pointer,
    x: ops.Value,
    conv: ops.CausalConv1d,
    gate: ops.Value | None = None,
) -> None:
    shape = site.shape
    arguments: dict[str, Any] = {
        "out": out,
        "x": x,
        "gate": gate,
        "taps": conv.weight,
        "bias": conv.bias,
        "rings": Pointer(site.frame.states[conv], "fp32"),
        "state_stride": site.frame.state_bytes // 4,
        "WIDTH": x.width,
        "TAPS": conv.weight.shape[1],
        "ACTIVATION": conv.activation,
    }
    if shape.tokens <= control.VERIFY_TOKENS and conv.dilation == 1:
        grid = cdiv(x.width, 128), shape.sessions
        site.launch(conv_short, grid, eager=True, TOKENS=shape.tokens, BLOCK=128, **arguments)
    else:
        tiles = cdiv(x.width, 256), site.tiles(16)
        site.launch(causal_conv1d, tiles, APART=conv.dilation, BT=16, BLOCK=256, **arguments)


def convolved(
    site: Site, x: ops.Value, conv: ops.CausalConv1d | None, element: str
) -> ops.Value | Pointer:
    """A recurrence's input, through its convolution if it has one."""
    if conv is None:
        return x
    out = site.temporary(element, site.shape.rows * x.width)
    launch_conv(site, out, x, conv)
    return out


@LOWERINGS.register(ops.ShortConv)
def lower(op: ops.ShortConv, site: Site) -> None:
    launch_conv(site, op.out, op.x, op.conv, op.gate)
