"""Device code that reads tiles of a `Compact` layout.

A tile has 32 records, in the order (h, g, i): row g + 8h, and its columns from 32i on. Lane 4g + t
expands columns 16t to 16t + 15 of rows g and g + 8, which is half a record of each.
"""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.halves import decode, load_runs, look_up, sixteen


@triton.jit
def _part(words: tl.tensor, place: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each lane's own byte or half, from words that lanes share."""
    word = load_runs(words + place // (32 // BITS), 1)
    shift = tl.reshape(tl.broadcast_to(place % (32 // BITS) * BITS, words.shape), word.shape)
    return word >> shift & (1 << BITS) - 1


@triton.jit
def _fetch_row(tiles: tl.tensor, uppers: tl.tensor, H: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The words of a lane's record in row g + 8H, and then its upper scales."""
    SIZE: tl.constexpr = P.compact.size
    lane = tl.arange(0, 32)[None, None, :]
    record, row = 16 * H + lane // 2, 8 * H + lane // 4
    raw: tl.tuple = ()
    for i in tl.static_range(SIZE // 4):
        raw += (load_runs(tiles + 32 * i + record, 1),)
    if SIZE % 4 != 0:
        rest = tl.zeros(raw[0].shape, tl.int32)
        if SIZE % 4 >= 2:
            rest = _part(tiles + SIZE // 4 * 32, record, 16)
        if SIZE % 2 != 0:
            rest |= _part(tiles + (SIZE - 1) * 8, record, 8) << (SIZE % 4 - 1) * 8
        raw += (rest,)
    raw += (load_runs(uppers + row, 1) if P.has_minimum else _part(uppers, row, 16),)
    return raw


@triton.jit
def fetch_records(band: tl.tensor, tile: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """As `fetch`: a pointer to the codebook if there is one, and then each row's words."""
    every = 0 * tl.arange(0, 32)[None, None, :]
    tiles = band + tile * (8 * P.compact.size) + every
    uppers = band + P.super_at + tile // 4 * (16 if P.has_minimum else 8) + every
    last = band + (P.stride - 2) + 0 * tile + every
    codebook = tl.reshape(last, last.numel)
    if P.compact.indices != 0:
        low, high = load_runs(last, 1), load_runs(last + 1, 1)
        address = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
        codebook += (address - codebook.to(tl.int64)) >> 2
    return codebook, _fetch_row(tiles, uppers, 0, P), _fetch_row(tiles, uppers, 1, P)


@triton.jit
def _field(words: tl.tuple, AT: tl.constexpr, later: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """That which is so many bits `later` than AT, in the same word."""
    return words[AT // 32] >> AT % 32 + later & (1 << BITS) - 1


@triton.jit
def _entry(
    codebook: tl.tensor, words: tl.tuple, half: tl.tensor, NUMBER: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """By its number in the half of the record."""
    if C.indices == 4:
        index = _field(words, 8 * NUMBER, 16 * half, 8)
    else:
        index = tl.where(half == 0, words[0], words[1]) >> 8 * NUMBER & 255
    if C.high_bits != 0:
        later = half * (C.indices // 2 * C.high_bits)
        index |= _field(words, C.high_at + NUMBER * C.high_bits, later, C.high_bits) << 8
    return tl.load(codebook + index)


@triton.jit
def _run(
    codebook: tl.tensor, words: tl.tuple, half: tl.tensor, RUN: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The word of its eight codes."""
    if C.indices == 0:
        word = tl.where(half == 0, words[0], words[1]) >> 2 * RUN & 0x33333333
    elif C.indices == 4:
        word = _entry(codebook, words, half, RUN, C)
    else:
        word = _entry(codebook, words, half, 2 * RUN, C)
        word |= _entry(codebook, words, half, 2 * RUN + 1, C) << 4
    if C.sign_bits >= 28:
        signs = words[C.signs_at // 32]
        if C.sign_bits == 28:
            signs &= 0x0FFFFFFF
            parity = signs ^ signs << 16
            parity ^= parity << 8
            signs |= (parity ^ parity << 4) >> 28 << 28
        word |= (signs >> 2 * half + RUN & 0x11111111) << 3
    elif C.sign_bits != 0:
        word |= _field(words, C.signs_at, (2 * half + RUN) % C.sign_bits, 1) * 0x11111111 << 3
    return word


@triton.jit
def _factors(words: tl.tuple, half: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The scale and the offset."""
    C: tl.constexpr = P.compact
    EACH: tl.constexpr = 32 // P.group
    upper, later = words[len(words) - 1], half % EACH * C.scale_bits
    lower = _field(words, C.scales_at, later, C.scale_bits) * C.times + C.plus
    scale = upper.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * C.factor * lower
    offset = tl.zeros(scale.shape, tl.float32)
    if P.has_minimum:
        minimum = (upper >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        offset -= minimum * _field(words, C.scales_at + EACH * C.scale_bits, later, C.scale_bits)
    return scale.to(tl.float16), offset.to(tl.float16)


@triton.jit
def _row(codebook: tl.tensor, words: tl.tuple, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    TABLE: tl.constexpr = P.table
    C: tl.constexpr = P.compact  # Triton 3.6 passes on no bare object
    half = tl.arange(0, codebook.shape[0]) % 2
    scale, offset = _factors(words, half, P)
    w = ()
    for run in tl.static_range(2):
        codes = look_up(_run(codebook, words, half, run, C), TABLE, PTX)
        for pair in tl.static_range(4):  # the second and third are the other way round in `codes`
            w += decode(codes, codes, pair // 2 + pair % 2 * 2, 8, 128, (scale, scale), offset, PTX)
    return sixteen(w)


@triton.jit
def unpack_records(raw: tl.tuple, B: tl.constexpr, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """As `unpack`."""
    C: tl.constexpr = raw[0].shape[0] // (32 * B)
    w = tl.join(_row(raw[0], raw[1], P, PTX), _row(raw[0], raw[2], P, PTX))
    w = tl.reshape(w, C, B, 8, 64, 2)  # tile, band, g, column, h
    return tl.reshape(tl.permute(w, 1, 4, 2, 0, 3), B, 16, 64 * C)
