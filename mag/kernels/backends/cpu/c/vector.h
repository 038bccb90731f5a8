// The vector layer: all that differs between instruction sets. Arithmetic is the compiler's own.
//
// Each set gives LANES, TILE_ROWS (rows of a product whose sums fit the registers), loads that
// widen LANES numbers, and `dot`. Lane i of `codes[j]` holds columns 4j..4j+3 of row i, and `dot`
// sums `quads` of those against the same columns of `x`. Codes of 8 bits count from BYTE_ZERO.
// `gather_words` loads each lane's word of a table. A set may leave it to the form below.
// `look_up` replaces each byte, which is below 16, by that byte of a table.
// `add_pairs` adds each lane's two words times the two of `pair`; PAIR_ROWS is its TILE_ROWS.
// With PAIR_CHAINS, it is so slow to finish that few rows need two sums each.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(USE_AVX512)
#define LANES 16
#elif defined(USE_AVX2)
#define LANES 8
#else
#define LANES 4
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vw __attribute__((vector_size(4 * LANES)));  // two words to a lane
typedef uint16_t half;

#define READ(type, address)                    \
    ({                                         \
        type read_;                            \
        memcpy(&read_, address, sizeof read_); \
        read_;                                 \
    })

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf load(const float *p) { return READ(vf, p); }
INLINE void store(float *p, vf x) { memcpy(p, &x, sizeof x); }
INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

#if defined(USE_AVX512)
#include "vector_avx512.h"
#elif defined(USE_AVX2)
#include "vector_avx2.h"
#elif defined(USE_NEON)
#include "vector_neon.h"
#else
#include "vector_plain.h"
#endif

#ifndef GATHERS
INLINE vu gather_words(const uint32_t *table, vu places) {
    vu words;
    UNROLL for (int i = 0; i < LANES; i++) words[i] = table[places[i]];
    return words;
}
#endif

// `pick_words` gives `table[first + places]`, which all lie in one aligned run of 8 or LANES words,
// whichever is more. `add_products` adds each lane's two 16-bit numbers of `a` times those of `b`.
#ifndef PERMUTES
INLINE vu pick_words(const uint32_t *table, int first, vi places) {
    return gather_words(table + first, (vu)places);
}

INLINE vi add_products(vi sum, vu a, vu b) {
    return sum + ((vi)(a << 16) >> 16) * ((vi)(b << 16) >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
}
#endif

// `dot` for two sides of codes and up to DOT_ROWS rows. A set may give this in its place.
#ifndef DOT_ROWS
#define DOT_ROWS 1
INLINE void dots(int rows, const uint8_t *const codes[2], const int8_t *const *x, int quads,
                 int bits, vi sums[][2]) {
    UNROLL for (int side = 0; side < 2; side++)
        sums[0][side] = dot((const vu *)codes[side], x[0], quads, bits);
}
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Into the second cache, which can have many more lines on their way than the first.
INLINE void fetch(const void *start, int64_t bytes) {
    UNROLL for (int64_t line = 0; line < bytes; line += 64)
        __builtin_prefetch((const char *)start + line, 0, 2);
}

// For a row's ragged end: only the first `count` floats exist, if that is less than LANES.
INLINE vf load_some(const float *p, int64_t count) {
    if (count >= LANES) return load(p);
    float some[LANES] = {0};
    memcpy(some, p, count * sizeof(float));
    return load(some);
}

INLINE void store_some(float *p, vf x, int64_t count) {
    if (count >= LANES) {
        store(p, x);
    } else {
        float some[LANES];
        store(some, x);
        memcpy(p, some, count * sizeof(float));
    }
}

INLINE vi lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return READ(vi, numbers);
}

// Zero, or NaN where x is not finite. Comparing and rounding lose a NaN, and adding this keeps it.
INLINE vf taint(vf x) { return x * 0; }

INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }

// To the nearest integer, ties to even, for |x| < 2^22: the sum has no bits for a fraction.
INLINE vi nearest(vf x) { return (vi)(x + 0x1.8p23f) - 0x4B400000; }

// e^x = 2^n e^r with |r| <= ln(2) / 2. Relative error under 3e-7; exactly 0 below -87.7.
INLINE vf exponential(vf x) {
    x = smaller(splat(88), larger(splat(-88), x));
    vi n = nearest(x * 1.44269504f);
    vf whole = to_floats(n), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    vf series = r * (1.f / 720) + 1.f / 120;
    series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return series * (vf)((n + 127) << 23);
}

INLINE vf sigmoid(vf x) { return 1 / (1 + exponential(-x)); }
INLINE vf silu(vf x) { return x / (1 + exponential(-x)); }
