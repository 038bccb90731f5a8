"""One or two bands of quantised weights times a few rows of input, shared out among warps.

Triton's tensors come in powers of two, so a band is covered by *pieces* of such a size. The pieces
of a *round* are all asked for before the first is used.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.launch import cdiv, covering, packing_of
from mag.kernels.backends.triton.core.tiles import band_dot, band_inputs, fetch, warp_tiles
from mag.kernels.ir.weights import Weight

_SHORT = 16  # tiles; such a band waits for memory, however much of a piece is padding
_DEEPEST = 8  # tiles a warp in one round
_LOOP_ROOM = 32  # registers for one of a loop's two rounds; two programs then fit a processor


@dataclass(frozen=True)
class Spread:
    """How a band's tiles are shared among warps and rounds."""

    warps: int
    depth: int  # tiles a warp in one piece
    pieces: int = 1  # in a round
    looped: bool = False  # rounds are not unrolled, and each fetches the next

    def __repr__(self) -> str:
        return f"{self.warps}x{self.depth}x{self.pieces}{'l' * self.looped}"

    @property
    def piece(self) -> int:
        return self.warps * self.depth

    @property
    def round(self) -> int:
        return self.piece * self.pieces


def lane_registers(*weights: Weight | None) -> int:
    """What a lane holds of one tile of each matrix, before decoding. Of floats, nothing."""
    packings = (packing_of(weight) for weight in weights if weight)
    return sum(
        2 * cdiv(p.compact.size, 4) + 4
        if p.compact
        else p.low_bits + p.high_bits + p.scale_words + 2 * p.two_level
        for p in packings
    )


def unrolled(tiles: int, depth: int, registers: int) -> Spread:
    """About `depth` tiles a warp, in as few rounds as fit."""
    warps = _warps(tiles, depth)
    needed = cdiv(tiles if tiles > _SHORT else covering(tiles), warps)
    most = min(max(_room(warps) // registers, 1), _DEEPEST)
    depth = _snug(needed, most)
    return Spread(warps, depth, min(most // depth, cdiv(needed, depth)))


def spread(tiles: int, depth: int, registers: int, rows: int) -> Spread:
    """Loops where unrolled code would be slow to compile, or hold a processor by itself."""
    if rows > 4:  # the inputs pass through shared memory
        warps = min(_warps(tiles, depth), 8)
        depth = min(max(256 // (rows * warps), 1), _DEEPEST)
        if warps * depth >= tiles and depth * registers <= _room(warps):
            return Spread(warps, covering(cdiv(tiles, warps)))
    elif tiles > 64 and tiles != covering(tiles):
        warps = 32 // depth
    else:
        return unrolled(tiles, depth, registers)
    depth = _snug(cdiv(tiles, warps), max(min(depth, _LOOP_ROOM // registers), 1))
    return Spread(warps, depth, looped=warps * depth < tiles)


def _warps(tiles: int, depth: int) -> int:
    nearest = covering(tiles * 2 // 3 if tiles > _SHORT else tiles)
    return min(max(nearest // depth, 1), 16)


def _room(warps: int) -> int:
    """Registers for undecoded tiles, of a thread's 128 or 255."""
    return 80 if warps == 16 else 160


def _snug(needed: int, most: int) -> int:
    """The largest power of two up to `most` whose multiples pad `needed` by a seventh or less."""
    sizes = (1 << i for i in range(most.bit_length()))
    return max(size for size in sizes if -needed % size <= needed // 7)


@triton.jit
def fetch_round(band: tl.tensor, first: tl.tensor, P: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The pieces from tile `first` on, undecoded, or none if there is no matrix."""
    PIECES: tl.constexpr = 0 if P is None else S.pieces
    raws: tl.tuple = ()
    for i in tl.static_range(PIECES):
        if i == 0 or first + i * S.piece < P.tiles:
            tile = first + i * S.piece + warp_tiles(S.depth, S.warps)
            raws += (fetch(band, tl.minimum(tile, P.tiles - 1), P),)
    return raws


@triton.jit
def round_columns(first: tl.tensor, P: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Those that go with `fetch_round`'s pieces."""
    PIECES: tl.constexpr = S.pieces
    COLUMNS: tl.constexpr = S.piece * 64
    columns: tl.tuple = ()
    for i in tl.static_range(PIECES):
        if i == 0 or first + i * S.piece < P.tiles:
            columns += (first * 64 + i * COLUMNS + tl.arange(0, COLUMNS)[None, :],)
    return columns


@triton.jit
def read_round(rows: tl.tensor, first: tl.tensor, P: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Those columns of float rows, with zeros past their end."""
    columns = round_columns(first, P, S)
    values: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        values += (tl.load(rows + columns[i], columns[i] < P.columns, 0.0),)
    return values


@triton.jit
def _add_round(
    sums: tl.tuple,
    raws: tl.tuple,
    raws_up: tl.tuple,
    values: tl.tuple,
    P: tl.constexpr,
    UP: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    y, y_up = sums
    for i in tl.static_range(len(raws)):
        inputs = band_inputs(values[i], y.shape[0], P)
        y = band_dot(raws[i], inputs, y, P, PTX)
        if UP is not None:
            if (UP.compact is None) != (P.compact is None):
                inputs = band_inputs(values[i], y.shape[0], UP)
            y_up = band_dot(raws_up[i], inputs, y_up, UP, PTX)
    return y, y_up


@triton.jit
def band_sums(
    band: tl.tensor,
    band_up: tl.tensor,
    raws: tl.tuple,
    raws_up: tl.tuple,
    rows: tl.tensor,
    made: tl.tuple,
    P: tl.constexpr,
    UP: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Each warp's share [warps, 16, T] of two bands times the inputs at `rows` [T, 1].

    The caller has fetched the first round. If it has `made` its inputs, that is the only one.
    """
    TILES: tl.constexpr = P.tiles
    ROUND: tl.constexpr = S.round
    WARPS: tl.constexpr = S.warps
    y = tl.zeros((WARPS, 16, rows.shape[0]), tl.float32)
    sums = y, y
    if S.looped:
        for at in range(0, TILES, ROUND):
            ahead = fetch_round(band, at + ROUND, P, S), fetch_round(band_up, at + ROUND, UP, S)
            sums = _add_round(sums, raws, raws_up, read_round(rows, at, P, S), P, UP, PTX)
            raws, raws_up = ahead
    else:
        for first in tl.static_range(0, TILES, ROUND):
            if first != 0:
                raws, raws_up = fetch_round(band, first, P, S), fetch_round(band_up, first, UP, S)
            values = made if len(made) != 0 else read_round(rows, first, P, S)
            sums = _add_round(sums, raws, raws_up, values, P, UP, PTX)
    return sums


@triton.jit
def both_sums(sums: tl.tuple, UP: tl.constexpr) -> tl.tuple:
    """The two bands' products [16, T], or with no UP the first one's twice."""
    if UP is None:
        y = tl.sum(sums[0], 0)
        both = y, y
    else:
        both = tl.split(tl.sum(tl.join(sums[0], sums[1]), 0))
    return both


@triton.jit
def stacked(sums: tl.tuple) -> tl.tuple:
    """Both bands' products as one [32, T], twice."""
    both = tl.permute(tl.sum(tl.join(sums[0], sums[1]), 0), 2, 0, 1)
    y = tl.reshape(both, 32, both.shape[2])
    return y, y
