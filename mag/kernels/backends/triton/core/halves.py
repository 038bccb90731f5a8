"""Device code that turns packed codes into float16, two at a time."""

import triton
import triton.language as tl


@triton.jit
def load_runs(starts: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """1, 2 or 4 words from each of `starts`, as [entries] or [entries, N].

    A flat load has neighbouring threads take neighbouring entries. Given several axes, Triton
    picks one by itself, and may then have to move every result through shared memory.
    """
    flat = tl.multiple_of(tl.reshape(starts, starts.numel), 4 * N)
    return tl.load(flat) if N == 1 else tl.load(flat[:, None] + tl.arange(0, N)[None, :])


@triton.jit
def words_of(runs: tl.tensor) -> tl.tuple:
    """The columns of what `load_runs` gave."""
    if len(runs.shape) == 1:
        words = (runs,)
    elif runs.shape[1] == 2:
        a, b = tl.split(runs)
        words = (a, b)  # type: ignore[assignment]
    else:
        even, odd = tl.split(tl.reshape(runs, runs.shape[0], 2, 2))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        words = (a, b, c, d)  # type: ignore[assignment]
    return words


@triton.jit
def halves_of(word: tl.tensor) -> tl.tuple:
    low, high = word.to(tl.int16), (word >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def _merge(word: tl.tensor, MASK: tl.constexpr, rest: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """word & MASK | rest, with MASK in each half. Left alone, ptxas makes that two instructions."""
    mask = tl.full(word.shape, MASK * 0x10001, tl.int32)
    if PTX:
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [word, mask, rest], tl.int32, True, 1
        )
    else:
        merged = word & mask | rest
    return merged


@triton.jit
def look_up(word: tl.tensor, TABLE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Each of a word's eight nibbles as that byte of the four words of TABLE, in two words.

    `prmt` picks four of eight bytes. Each half of the table takes one, and a third chooses.
    """
    table: tl.tuple = ()
    for i in tl.static_range(4):
        table += (tl.full(word.shape, TABLE[i], tl.int32),)
    places, sides = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
    found: tl.tuple = ()
    for half in tl.static_range(2):
        lower = _pick_bytes(table[0], table[1], places >> 16 * half, PTX)
        upper = _pick_bytes(table[2], table[3], places >> 16 * half, PTX)
        found += (_pick_bytes(lower, upper, sides >> 16 * half, PTX),)
    return found


@triton.jit
def _pick_bytes(a: tl.tensor, b: tl.tensor, places: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The bytes of (a, b) that the four lowest nibbles of `places` name, each below 8."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, places], tl.int32, True, 1
        )
    else:
        both = b.to(tl.int64) << 32 | a.to(tl.uint32).to(tl.int64)
        picked = tl.full(a.shape, 0, tl.int32)
        for i in tl.static_range(4):
            picked |= (both >> (places >> 4 * i & 7) * 8 & 255).to(tl.int32) << 8 * i
    return picked


@triton.jit
def decode(
    low: tl.tuple,
    high: tl.tuple,
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    scales: tl.tuple,
    offset: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tuple:
    """(code - ZERO) * scale + offset for one pair of codes, from the words of their bit planes.

    Nothing is converted: the bits 0x6400 + n are the float16 1024 + n, and for a code that sits
    four bits up, 0x5400 + 16 n are 64 + n.
    """
    LOW: tl.constexpr = 8 if BITS == 8 else 4
    HIGH: tl.constexpr = BITS - LOW
    AT: tl.constexpr = PAIR * LOW % 8
    BASE: tl.constexpr = 0x6400 - AT * 0x400
    word = low[PAIR * LOW // 16] >> (PAIR * LOW % 16 - AT)
    base = tl.full(word.shape, BASE * 0x10001, tl.int32)
    biased = _merge(word, ((1 << LOW) - 1) << AT, base, PTX)
    if HIGH != 0:
        SHIFT: tl.constexpr = PAIR * HIGH % 16 - AT - LOW
        word = high[PAIR * HIGH // 16]
        word = word >> SHIFT if SHIFT >= 0 else word << -SHIFT
        biased = _merge(word, ((1 << HIGH) - 1) << (AT + LOW), biased, PTX)
    if PTX:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 w, s, o; mov.b32 s, {$4, $5}; mov.b32 o, {$6, $6}; sub.f16x2 w, $2, $3;"
            " fma.rn.f16x2 w, w, s, o; mov.b32 {$0, $1}, w; }",
            "=h,=h,r,r,h,h,h",
            [biased, base + (ZERO << AT) * 0x10001, scales[0], scales[1], offset],
            dtype=(tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
    else:
        first, second = halves_of(biased)
        first = (first - ((1024 >> AT) + ZERO)) * scales[0] + offset
        second = (second - ((1024 >> AT) + ZERO)) * scales[1] + offset
    return first, second


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def sixteen(w: tl.tuple) -> tl.tensor:
    """Sixteen flat tensors side by side, as [entries, 2, 2, 2, 2]. No data moves."""
    return _four(
        _four(w[0], w[4], w[8], w[12]),
        _four(w[1], w[5], w[9], w[13]),
        _four(w[2], w[6], w[10], w[14]),
        _four(w[3], w[7], w[11], w[15]),
    )
