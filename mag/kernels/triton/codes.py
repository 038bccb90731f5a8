"""Device code that reads packed rows (see `packing.py`), for weights and KV pages alike."""

import triton
import triton.language as tl


@triton.jit
def _load_runs(starts: tl.tensor, N: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """N elements from each of `starts` [R, U], as [R, U, N], or as [R, U] if N is 1.

    The load is flat so that neighbouring threads take neighbouring units. Given two axes, Triton
    may spread threads over rows instead, and then moves every result through shared memory.
    """
    R: tl.constexpr = starts.shape[0]
    U: tl.constexpr = starts.shape[1]
    flat = tl.multiple_of(tl.reshape(starts, R * U), ALIGNMENT)
    if N == 1:
        runs = tl.reshape(tl.load(flat), R, U)
    else:
        runs = tl.reshape(tl.load(flat[:, None] + tl.arange(0, N)[None, :]), R, U, N)
    return runs


@triton.jit
def fetch(codes: tl.tensor, rest: tl.tensor, unit: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Load units [1, U] of rows, undecoded. `codes` and `rest` [R, 1 or U] point at a row's
    codes and at its scales. Every load is of whole words, so that loops can prefetch it.
    """
    if P.quantised:
        WORDS: tl.constexpr = P.low_bits // 2
        low = _load_runs(codes + unit * WORDS, WORDS, 4 * WORDS)
        wide_scales: tl.constexpr = P.has_minimum and not P.two_level
        scales = _load_runs(rest + unit // (2 if wide_scales else 4), 1, 4)
        high, upper = scales, scales
        if P.high_bits != 0:
            high = _load_runs(codes + P.high_at + unit * P.high_bits // 2, 1, 4)
        if P.two_level:
            upper = _load_runs(rest + (P.super_at - P.scales_at) + unit // 16, 1, 4)
        raw = (low, high, scales, upper)
    else:
        raw = (_load_runs(codes + unit * 16, 16, 16),)
    return raw


@triton.jit
def fetch_rows(rows: tl.tensor, unit: tl.tensor, P: tl.constexpr) -> tl.tuple:
    return fetch(rows, rows + P.scales_at, unit, P)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _four(x: tl.tensor) -> tl.tuple:
    """The four slices of a last axis."""
    even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1], 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _decode(raw: tl.tuple, unit: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Each unit's low words, high word, scale and minimum, all [R, U]."""
    low, high, scales, upper = raw
    if P.low_bits == 8:
        words = _four(low)
    else:
        first, second = tl.split(low)
        words = (first, second)
    if P.high_bits == 1:
        high = high >> (unit % 2 * 8)
    if P.two_level and P.has_minimum:
        pair = scales >> (unit // 2 % 2 * 16)
        scale = (pair & 255).to(tl.float32) * _half(upper).to(tl.float32)
        minimum = ((pair >> 8) & 255).to(tl.float32) * _half(upper >> 16).to(tl.float32)
    elif P.two_level:
        signed = (scales >> (unit % 4 * 8)).to(tl.int8)
        scale = signed.to(tl.float32) * _half(upper).to(tl.float32)
        minimum = tl.zeros_like(scale)
    elif P.has_minimum:
        scale, minimum = _half(scales), _half(scales >> 16)
    else:
        scale = _half(scales >> (unit // 2 % 2 * 16))
        minimum = tl.zeros_like(scale)
    return words, high, scale, minimum


@triton.jit
def _times_code(
    total: tl.tensor, word: tl.tensor, x: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """total + code * x * 2**-85, for the code at bit AT.

    An integer below 2**24, read as a float32, is that integer times 2**-149. So a mask and a
    multiply-add do all the work, with no conversion and with activations left unrounded.
    """
    SHIFT: tl.constexpr = 8 if AT + BITS > 24 else 0
    code = (word >> SHIFT) & (((1 << BITS) - 1) << (AT - SHIFT))
    return total + code.to(tl.float32, bitcast=True) * (x * 2.0 ** (64 - AT + SHIFT))


@triton.jit
def _inputs(x: tl.tensor, gain: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """N inputs from each pointer [1, U], times their gains, and their sum of squares without."""
    step = tl.arange(0, N)[None, None, :]
    values = tl.load(x[:, :, None] + step, mask[:, :, None], 0.0).to(tl.float32)
    squares = tl.sum(values * values, 2)
    if gain is not None:
        values *= tl.load(gain[:, :, None] + step)
    return values, squares


@triton.jit
def unit_dots(
    raw: tl.tuple, unit: tl.tensor, x: tl.tensor, gain: tl.tensor, mask: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Each unit's dot product [R, U] with the 16 inputs at `x` [1, U], in float32, and the
    inputs' sums of squares. `gain` is None, or points at factors for the inputs.
    """
    if P.quantised:
        words, high, scale, minimum = _decode(raw, unit, P)
        PER_WORD: tl.constexpr = 32 // P.low_bits
        low_dot = tl.zeros(scale.shape, tl.float32)
        high_dot = tl.zeros(scale.shape, tl.float32)
        total = tl.zeros(x.shape, tl.float32)
        squares = tl.zeros(x.shape, tl.float32)
        for quarter in tl.static_range(4):
            if gain is None:
                values, part = _inputs(x + 4 * quarter, None, mask, 4)
            else:
                values, part = _inputs(x + 4 * quarter, gain + 4 * quarter, mask, 4)
            squares += part
            inputs = _four(values)
            for i in tl.static_range(4 * quarter, 4 * quarter + 4):
                total += inputs[i % 4]
                low_dot = _times_code(
                    low_dot,
                    words[i // PER_WORD],
                    inputs[i % 4],
                    i % PER_WORD // 2 * P.low_bits + i % 2 * 16,
                    P.low_bits,
                )
                if P.high_bits != 0:
                    high_dot = _times_code(
                        high_dot,
                        high,
                        inputs[i % 4],
                        i // 2 * P.high_bits + i % 2 * 16,
                        P.high_bits,
                    )
        if P.high_bits != 0:
            low_dot += 16.0 * high_dot
        if P.has_minimum:
            dots = low_dot * 2.0**85 * scale.to(tl.float32) - minimum.to(tl.float32) * total
        else:
            dots = (low_dot * 2.0**85 - P.zero * total) * scale.to(tl.float32)
    else:
        values, squares = _inputs(x, gain, mask, 16)
        dots = tl.sum(raw[0].to(tl.float32) * values, 2)
    return dots, squares


@triton.jit
def _pair(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, P: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Two weights from the codes in a word's halves. Bits 0x6400 + n are the float16 1024 + n."""
    biased = codes | 0x64006400
    if PTX:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 w, s, o; mov.b32 s, {$4, $4}; mov.b32 o, {$5, $5}; sub.f16x2 w, $2, $3;"
            " fma.rn.f16x2 w, w, s, o; mov.b32 {$0, $1}, w; }",
            "=h,=h,r,r,h,h",
            [biased, tl.full(biased.shape, (0x6400 + P.zero) * 0x10001, tl.int32), scale, offset],
            dtype=(tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
    else:
        first = (_half(biased) - (1024.0 + P.zero)) * scale + offset
        second = (_half(biased >> 16) - (1024.0 + P.zero)) * scale + offset
    return first, second


@triton.jit
def _interleave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _expand(raw: tl.tuple, unit: tl.tensor, P: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The weights as float16 [R, 16 U]."""
    words, high, scale, minimum = _decode(raw, unit, P)
    scale, offset = scale.to(tl.float16), -minimum.to(tl.float16)
    PAIRS: tl.constexpr = 16 // P.low_bits  # in a word
    LOW: tl.constexpr = ((1 << P.low_bits) - 1) * 0x10001
    HIGH: tl.constexpr = ((1 << P.high_bits) - 1) * 0x10001
    w = ()
    for i in tl.static_range(8):
        codes = (words[i // PAIRS] >> (i % PAIRS * P.low_bits)) & LOW
        if P.high_bits != 0:
            codes |= ((high >> (i * P.high_bits)) & HIGH) << 4
        w += _pair(codes, scale, offset, P, PTX)
    tile = _interleave(
        _interleave(w[0], w[4], w[8], w[12]),
        _interleave(w[1], w[5], w[9], w[13]),
        _interleave(w[2], w[6], w[10], w[14]),
        _interleave(w[3], w[7], w[11], w[15]),
    )
    return tl.reshape(tile, tile.shape[0], tile.shape[1] * 16)


@triton.jit
def read_tile(
    codes: tl.tensor,
    rest: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Columns `first` on of rows [R, 1], as float16 [R, WIDTH]. Past a row's end, any finite ones."""
    RAGGED: tl.constexpr = P.columns % WIDTH != 0
    if P.quantised:
        unit = first // 16 + tl.arange(0, WIDTH // 16)[None, :]
        if RAGGED:
            unit = tl.minimum(unit, P.units - 1)
        tile = _expand(fetch(codes, rest, unit, P), unit, P, PTX)
    else:
        column = first + tl.arange(0, WIDTH)[None, :]
        if RAGGED:
            tile = tl.load(codes + column, column < P.columns, 0.0).to(tl.float16)
        else:
            tile = tl.load(codes + column).to(tl.float16)
    return tile
