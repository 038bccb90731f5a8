"""Device code that reads quantised tiles (see `packing.py`) straight into tensor-core operands."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.halves import (
    decode,
    halves_of,
    load_runs,
    look_up,
    sixteen,
    words_of,
)
from mag.kernels.backends.triton.core.records import fetch_records, unpack_records


@triton.jit
def fetch(band: tl.tensor, tile: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Load tiles, undecoded. `band` points at each one's band, and broadcasts with `tile` to
    [C, B, 1]. Warps spread over B, so make it at least their number.
    """
    return _fetch_planes(band, tile, P) if P.compact is None else fetch_records(band, tile, P)


@triton.jit
def _fetch_planes(band: tl.tensor, tile: tl.tensor, P: tl.constexpr) -> tl.tuple:
    lane = tl.arange(0, 32)[None, None, :]
    codes = band + tile * (32 * P.low_bits) + lane * 4
    low = load_runs(codes, 4)
    scales = load_runs(band + P.scales_at + (tile * 8 + lane // 4) * P.scale_words, P.scale_words)
    rest, upper = low, scales  # where the layout has none
    if P.low_bits == 8:
        rest = load_runs(codes + 128, 4)
    elif P.high_bits != 0:
        rest = load_runs(band + P.high_at + (tile * 32 + lane) * P.high_bits, P.high_bits)
    if P.two_level:
        upper = load_runs(band + P.super_at + (tile // 4 * 8 + lane // 4) * 2, 2)
    return low, scales, rest, upper


@triton.jit
def _scales(raw: tl.tuple, H: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """The scales and the offsets of a lane's row H, for each 16 columns."""
    words = words_of(raw[1])
    none = tl.zeros(words[0].shape, tl.float16)
    if P.two_level:
        upper = halves_of(words_of(raw[3])[H])
        if P.scale_words == 1:
            a, c = decode(words, words, H, 8, 128, upper, none, PTX)
        else:
            a, b = decode(words, words, 2 * H, 8, 128, upper, none, PTX)
            c, d = decode(words, words, 2 * H + 1, 8, 128, upper, none, PTX)
    elif P.scale_words == 4:
        a, b = halves_of(words[2 * H])
        c, d = halves_of(words[2 * H + 1])
    else:
        a, c = halves_of(words[H])
    if P.has_minimum:
        result = (a, a, c, c), (b, b, d, d)
    elif P.group == 16:
        result = (a, b, c, d), (none, none, none, none)
    else:
        result = (a, a, c, c), (none, none, none, none)
    return result


@triton.jit
def _row(raw: tl.tuple, H: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    scales, offsets = _scales(raw, H, P, PTX)
    low = words_of(raw[0])
    BITS: tl.constexpr = P.low_bits + P.high_bits if P.table is None else 8
    if BITS == 8:
        low += words_of(raw[2])
    high = words_of(raw[2]) if P.high_bits != 0 else low
    w = ()
    for j in tl.static_range(8):
        scale, offset = (scales[j // 2], scales[j // 2]), offsets[j // 2]
        w += decode(low, high, 8 * H + j, BITS, P.zero, scale, offset, PTX)
    return sixteen(w)


@triton.jit
def unpack(raw: tl.tuple, B: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """What `fetch` loaded, as float16 [B, 16, 64 C]."""
    return _unpack_planes(raw, B, P, PTX) if P.compact is None else unpack_records(raw, B, P, PTX)


@triton.jit
def _unpack_planes(raw: tl.tuple, B: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    C: tl.constexpr = raw[0].shape[0] // (32 * B)
    TABLE: tl.constexpr = P.table
    if TABLE is not None:
        low, rest = look_up(raw[0], TABLE, PTX)
        raw = low, raw[1], rest, raw[3]
    w = tl.join(_row(raw, 0, P, PTX), _row(raw, 1, P, PTX))
    w = tl.reshape(w, C, B, 8, 4, 8, 2, 2)  # tile, band, g, t, j, member, h
    return tl.reshape(tl.permute(w, 1, 6, 2, 0, 4, 3, 5), B, 16, 64 * C)


@triton.jit
def read_block(
    weight: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    P: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """[N, K] of a matrix of ROWS rows, in float16. Past its edges come finite numbers."""
    if P.quantised:
        band = tl.minimum(first_row // 16 + tl.arange(0, N // 16), (ROWS - 1) // 16)[None, :, None]
        tile = first_column // 64 + tl.arange(0, K // 64)[:, None, None]
        if P.tiles % (K // 64) != 0:
            tile = tl.minimum(tile, P.tiles - 1)
        block = tl.reshape(unpack(fetch(weight + band * P.stride, tile, P), N // 16, P, PTX), N, K)
    else:
        row = tl.minimum(first_row + tl.arange(0, N), ROWS - 1)[:, None]
        block = read_columns(weight + row * P.columns, first_column, K, P.columns)
    return block


@triton.jit
def read_row(
    weight: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    P: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """K columns of one row, in float32. A quantised one is picked from its whole band."""
    if P.quantised:
        band = read_block(weight, row, first_column, ROWS, 16, K, P, PTX).to(tl.float32)
        x = tl.sum(tl.where(tl.arange(0, 16)[:, None] == row % 16, band, 0.0), 0)
    else:
        column = first_column + tl.arange(0, K)
        x = tl.load(weight + row.to(tl.int64) * P.columns + column, column < P.columns, 0.0)
    return x.to(tl.float32)


@triton.jit
def read_columns(
    rows: tl.tensor, first: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """K columns of float rows [R, 1], in float16, with zeros past their end."""
    column = first + tl.arange(0, K)[None, :]
    if COLUMNS % K == 0:
        block = tl.load(rows + column)
    else:
        block = tl.load(rows + column, column < COLUMNS, 0.0)
    return block.to(tl.float16)


@triton.jit
def warp_tiles(C: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """For `fetch` and `band_dot`: W warps share one band, and each takes C tiles in a row."""
    return tl.arange(0, W)[None, :, None] * C + tl.arange(0, C)[:, None, None]


@triton.jit
def _regroup(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Reorder the last axis so that the four columns in a row are a lane's, as Triton wants."""
    A: tl.constexpr = x.shape[0]
    B: tl.constexpr = x.shape[1]
    K: tl.constexpr = x.shape[2]
    if P.compact is None:
        x = tl.reshape(x, A, B, K // 16, 2, 4, 2)
    else:
        x = tl.reshape(x, A, B, K // 64, 4, 4, 4)
    return tl.reshape(tl.permute(x, 0, 1, 2, 4, 3, 5), A, B, K)


@triton.jit
def band_inputs(x: tl.tensor, W: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Input rows [T, 64 C W] as the second operand of `band_dot`."""
    split = tl.reshape(x.to(tl.float16), x.shape[0], W, x.shape[1] // W)
    return tl.permute(_regroup(split, P), 1, 2, 0)


@triton.jit
def band_dot(
    raw: tl.tuple, inputs: tl.tensor, sums: tl.tensor, P: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Add each warp's tiles times its inputs to `sums` [W, 16, T]."""
    return tl.dot(_regroup(unpack(raw, sums.shape[0], P, PTX), P), inputs, sums)
