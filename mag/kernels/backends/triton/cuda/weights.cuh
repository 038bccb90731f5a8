// A warp's band of weights, from global memory through shared memory to the tensor cores' operands.
// P is a `Packing`, and `core/packing.py` describes the layout. A stage holds STEP tiles.
#pragma once
#include "common.cuh"

using Operands = Words<4>[4];  // a tile's, for each 16 of its columns

template <class P, int STEP> struct QuantisedBand {
    static constexpr int LOW = 128 * P::LOW_BITS, HIGH = 128 * P::HIGH_BITS;  // bytes of a tile
    static constexpr int SCALES = 32 * P::SCALE_WORDS;
    static constexpr int HIGH_AT = STEP * LOW, SCALES_AT = HIGH_AT + STEP * HIGH;
    static constexpr int SUPER_AT = SCALES_AT + STEP * SCALES, BYTES = SUPER_AT + 64 * P::TWO_LEVEL;
    static constexpr int BITS = P::TABLED ? 8 : P::LOW_BITS + P::HIGH_BITS;
    // A row has one pair of scales for a tile, or one for each half of it.
    static constexpr int PAIRS = P::TWO_LEVEL ? P::SCALE_WORDS : P::SCALE_WORDS / 2;
    static_assert(PAIRS == 1 || PAIRS == 2);
    const char *data;

    // Past the matrix's last band comes that one again.
    DEVICE QuantisedBand(const int *matrix, int band, int rows)
        : data((const char *)(matrix + i64(least(band, (rows - 1) / 16)) * P::STRIDE)) {}

    DEVICE void prefetch_tiles(int, int) const {}

    // If RAGGED, tiles may lie past the band's end, and are then zeros.
    template <bool RAGGED> DEVICE void fetch(u32 stage, int first) const {
        const int own = 16 * lane_index();
        UNROLL for (int at = 0; at < HIGH_AT; at += 512)
            copy_async(stage + at + own, data + first * LOW + at + own,
                       !RAGGED || first + at / LOW < P::TILES);
        UNROLL for (int run = HIGH_AT; run < BYTES; run += 512) {
            const int at = run + own;
            const bool high = at < SCALES_AT, upper = P::TWO_LEVEL && at >= SUPER_AT;
            const int each = high ? HIGH : upper ? 64 : SCALES;
            const int within = at - (high ? HIGH_AT : upper ? SUPER_AT : SCALES_AT);
            const int part = 4 * (high ? P::HIGH_AT : upper ? P::SUPER_AT : P::SCALES_AT);
            if (at < BYTES)
                copy_async(stage + at, data + (part + within + (first >> 2 * upper) * each),
                           !RAGGED || first + within / each < P::TILES);
        }
    }

    static DEVICE void unpack(u32 stage, int tile, Operands &a) {
        const int lane = lane_index();
        u32 low[8], numbers[2 * PAIRS];
        UNROLL for (int run = 0; run < LOW / 512; run++) {
            Words<4> words = load_shared<4>(stage + tile * LOW + run * 512 + 16 * lane);
            UNROLL for (int i = 0; i < 4; i++)
                low[4 * run + i] = words[i];
        }
        look_up(low);
        Words<most(P::HIGH_BITS, 1)> high;
        if constexpr (HIGH > 0)
            high = load_shared<P::HIGH_BITS>(stage + HIGH_AT + tile * HIGH + lane * (HIGH / 32));
        auto stored = load_shared<P::SCALE_WORDS>(stage + SCALES_AT + tile * SCALES +
                                                  lane / 4 * (SCALES / 8));
        Words<2> upper;
        if constexpr (P::TWO_LEVEL) upper = load_shared<2>(stage + SUPER_AT + lane / 4 * 8);
        expand_scales(numbers, stored, upper);
        unrolled<16>([&](auto n) {
            constexpr int PAIR = decltype(n)::value, ROW = PAIR / 8, QUARTER = PAIR % 8 / 2;
            const auto [scale, offset] = scales_of<ROW, QUARTER>(numbers);
            a[QUARTER][PAIR % 2 * 2 + ROW] =
                decode<PAIR, BITS, P::ZERO>(low, high.words, scale, offset);
        });
    }

    // A tile's pairs of float16, for row g and then for row g + 8.
    static DEVICE void expand_scales(u32 *numbers, const Words<P::SCALE_WORDS> &stored,
                                     const Words<2> &upper) {
        unrolled<2 * PAIRS>([&](auto n) {
            constexpr int I = decltype(n)::value;
            if constexpr (P::TWO_LEVEL)
                numbers[I] = decode<I, 8, 128>(stored.words, nullptr, upper[I / PAIRS], 0);
            else numbers[I] = stored[I];
        });
    }

    struct Scales {
        u32 scale, offset;
    };  // each in both halves

    template <int ROW, int QUARTER> static DEVICE Scales scales_of(const u32 *numbers) {
        constexpr bool SECOND = PAIRS == 1 ? QUARTER >= 2 : !P::HAS_MINIMUM && QUARTER % 2;
        const u32 both = numbers[ROW * PAIRS + QUARTER / 2 % PAIRS];
        return {SECOND ? both_high(both) : both_low(both), P::HAS_MINIMUM ? both_high(both) : 0};
    }

    // Turns four words that index a table into eight of codes, as `look_up` of `core/halves.py`.
    static DEVICE void look_up(u32 (&low)[8]) {
        if constexpr (P::TABLED)
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 places = low[i] & 0x77777777,
                          sides = (low[i] >> 1 & 0x44444444) | 0x32103210;
                low[i] = entries(typename P::TABLE{}, places, sides);
                low[4 + i] = entries(typename P::TABLE{}, places >> 16, sides >> 16);
            }
    }

    template <int A, int B, int C, int D>
    static DEVICE u32 entries(Ints<A, B, C, D>, u32 places, u32 sides) {
        return pick_bytes(pick_bytes(A, B, places), pick_bytes(C, D, places), sides);
    }
};

// Plain rows of float32, float16 or bfloat16, which become float16.
template <class P, int STEP, class T> struct FloatBand {
    static constexpr int SIZE = sizeof(T), ROW = 64 * SIZE, BYTES = STEP * 16 * ROW;
    const T *data;
    int rows;  // of the band that exist

    DEVICE FloatBand(const T *matrix, int band, int all)
        : data(matrix + i64(least(16 * band, all - 1)) * P::COLUMNS), rows(all - 16 * band) {}

    // A stage holds few columns of floats, so a ring of them would not hide the wait for DRAM.
    DEVICE void prefetch_tiles(int first, int count) const {
        const int columns = least(64 * count, P::COLUMNS - 64 * first);
        if (lane_index() < least(rows, 16) && columns > 0)
            prefetch(data + lane_index() * P::COLUMNS + 64 * first, columns * SIZE);
    }

    static DEVICE u32 place(int row, int chunk) {
        return row * ROW + (chunk ^ (SIZE == 4 ? 2 * (row & 3) : row & 7)) * 16;
    }

    template <bool> DEVICE void fetch(u32 stage, int first) const {
        constexpr int CHUNKS = ROW / 16;
        const int chunk = lane_index() % CHUNKS;
        UNROLL for (int tile = 0; tile < STEP; tile++)
            UNROLL for (int top = 0; top < 16; top += 32 / CHUNKS) {
                const int row = top + lane_index() / CHUNKS;
                const int column = 64 * (first + tile) + chunk * (16 / SIZE);
                if (row < rows)
                    copy_async(stage + tile * 16 * ROW + place(row, chunk),
                               data + (row * P::COLUMNS + column), column < P::COLUMNS);
            }
    }

    static DEVICE void unpack(u32 stage, int tile, Operands &a) {
        UNROLL for (int pair = 0; pair < 16; pair++) {
            const int byte = (pair % 8 * 8 + lane_index() % 4 * 2) * SIZE;
            const u32 at = stage + tile * 16 * ROW + byte % 16;
            auto w = load_shared<SIZE / 2>(at + place(pair / 8 * 8 + lane_index() / 4, byte / 16));
            u32 &operand = a[pair % 8 / 2][pair % 2 * 2 + pair / 8];
            if constexpr (SIZE == 4) operand = pair_of(as_float(w[0]), as_float(w[1]));
            else if constexpr (same<T, half>) operand = w[0];
            else operand = pair_of(as_float(w[0] << 16), as_float(w[0] & 0xFFFF0000));
        }
    }
};

template <class P, int STEP, class T> DEVICE auto band_of(const T *matrix, int band, int rows) {
    if constexpr (same<T, int>) return QuantisedBand<P, STEP>(matrix, band, rows);
    else return FloatBand<P, STEP, T>(matrix, band, rows);
}

// As `expert_at` of `moe/direct.py`.
template <class P, class A, class Stack>
DEVICE auto expert_at(const A &a, Stack stack, int expert) {
    if constexpr (!GIVEN(stack)) return stack;
    else if constexpr (GIVEN(a.places)) return stack + a.places[expert] * 64;
    else return stack + i64(expert) * cdiv(a.width, 16) * P::STRIDE;
}

// Calls `body` with the part, the GEMM and the place in it of a block. See `gemm/parts.py`.
template <class Part, class Body> DEVICE void with_gemm(const Part &part, int block, Body body) {
    if (block < part.gemms[Part::COUNT - 1].end) {
        int own = 0;
        UNROLL for (int i = 1; i < Part::COUNT; i++)
            own += block >= part.gemms[i - 1].end;
        body(&part, part.gemms[own], block - part.gemms[own].begin);
    } else if constexpr (GIVEN(part.following)) with_gemm(part.following, block, body);
}
