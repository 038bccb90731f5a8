"""Pieces of device code that several kernels use."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mag.kernels.ir import control

ROW_FIELDS = tl.constexpr(control.ROW_FIELDS)
SESSION_FIELDS = tl.constexpr(control.SESSION_FIELDS)
PAGE_TOKENS = tl.constexpr(control.PAGE_TOKENS)
SLOT = tl.constexpr(int(control.BatchField.SLOT))
COUNT = tl.constexpr(int(control.BatchField.COUNT))
START = tl.constexpr(int(control.BatchField.START))
FIRST = tl.constexpr(int(control.BatchField.FIRST))
SHARED = tl.constexpr(int(control.BatchField.SHARED))
MEMBERS = tl.constexpr(int(control.BatchField.MEMBERS))
BEHIND = tl.constexpr(int(control.BatchField.BEHIND))


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """With PDL (programmatic dependent launch), every program must call this.

    The kernel starts before earlier ones end. Above the call it may read only weights, `batch` and
    state from earlier steps, and write nothing. 1 is eager: it lets the next kernel start at once,
    and 2 only when this one's inputs are ready.
    """
    if PDL == 1:
        gdc_launch_dependents()
    if PDL != 0:
        gdc_wait()
    if PDL == 2:
        gdc_launch_dependents()


@triton.jit
def session_of(batch: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The slot, token count and first position of a row of the step."""
    entry = batch + row * ROW_FIELDS
    return tl.load(entry + SLOT), tl.load(entry + COUNT), tl.load(entry + START)


@triton.jit
def first_tile(
    batch: tl.tensor,
    session: tl.tensor,
    step_tokens: tl.tensor,
    TILE: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """Each session's tokens are cut into tiles, which are numbered through the step.

    With a TILE of 1, the numbers are rows. PACKED is the number of sessions in a packed step.
    """
    if PACKED == 0:
        first = session * tl.cdiv(step_tokens, TILE)
    else:
        first = tl.load(batch + session * ROW_FIELDS + FIRST) // TILE + session * (TILE > 1)
    return first


@triton.jit
def tile_of(
    batch: tl.tensor,
    number: tl.tensor,
    step_tokens: tl.tensor,
    TILE: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """A tile's session, and its place there. That of a tile of padding is past the last token."""
    if PACKED == 0:
        session, place = number // tl.cdiv(step_tokens, TILE), number % tl.cdiv(step_tokens, TILE)
    else:
        session = tl.zeros_like(number)
        for later in tl.static_range(1, PACKED):
            session += number >= first_tile(batch, later, step_tokens, TILE, PACKED)
        place = number - first_tile(batch, session, step_tokens, TILE, PACKED)
        place = tl.where(place < 0, step_tokens, place)
    return session, place


@triton.jit
def is_real(
    batch: tl.tensor, row: tl.tensor, step_tokens: tl.tensor, PACKED: tl.constexpr = 0
) -> tl.tensor:
    session, token = tile_of(batch, row, step_tokens, 1, PACKED)
    return token < tl.load(batch + session * ROW_FIELDS + COUNT)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-tl.where(x < -80.0, -80.0, x)))  # `tl.maximum` drops a NaN


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1.0 - 0.5 * small), tl.log(1.0 + small))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """That of a `CausalConv1d`."""
    return silu(x) if ACTIVATION == "silu" else x


@triton.jit
def load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def saturated(x: tl.tensor) -> tl.tensor:
    """As float16, with no overflow. A NaN or an infinity becomes NaN, for the sampler to see."""
    return (tl.minimum(tl.maximum(x, -65504.0), 65504.0) + x * 0.0).to(tl.float16)


@triton.jit
def store_float(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """A float16 target saturates instead of overflowing."""
    if pointer.dtype.element_ty == tl.float16:
        value = saturated(value)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@triton.jit
def store_gated(
    out: tl.tensor, gate: tl.tensor, at: tl.tensor, y: tl.tensor, mask: tl.tensor
) -> None:
    if gate is not None:
        y *= sigmoid(load_float(gate + at, mask))
    store_float(out + at, y, mask)


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """int32 keys that sort as the floats do."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
