// Types and small functions for every kernel. `core/cuda_source.py` declares a kernel's
// `Arguments`.
#pragma once
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct half {
    unsigned short bits;
};
struct bfloat {
    unsigned short bits;
};

template <int N> struct alignas(4 * N) Words {
    u32 words[N];
    u32 &operator[](int i) { return words[i]; }
    u32 operator[](int i) const { return words[i]; }
};

#include "ptx.cuh"

template <int... Values> struct Ints {};
template <int N> struct Int {
    static constexpr int value = N;
};
template <class T, int N> struct Array {
    T items[N];
};
template <class T> struct Pointee;
template <class T> struct Pointee<const T *> {
    using Type = T;
};
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// The type of an argument that is None.
struct Nothing {};
#define GIVEN(argument) (!same<const decltype(argument), const Nothing>)

// Calls `body` with Int<0> to Int<N - 1>.
template <int N, class Body> DEVICE void unrolled(Body body) {
    if constexpr (N > 0) {
        unrolled<N - 1>(body);
        body(Int<N - 1>{});
    }
}

DEVICE constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }
template <class T> DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T most(T a, T b) { return a > b ? a : b; }

DEVICE int lane_index() { return thread_index() & 31; }
DEVICE int first_lane(int x) { return from_lane(x, 0); }
DEVICE int warp_index() { return first_lane(thread_index() >> 5); }  // known to be uniform

DEVICE float warp_sum(float x) {
    UNROLL for (int lanes = 16; lanes; lanes /= 2)
        x += shuffle_xor(x, lanes);
    return x;
}

// The warp's sum of y[i], in the lanes whose number modulo N is i.
template <int N> DEVICE float warp_sums(float (&y)[N]) {
    unrolled<5>([&](auto n) {
        constexpr int LANES = 1 << decltype(n)::value;
        const bool upper = lane_index() & LANES;
        if constexpr (LANES >= N) y[0] += shuffle_xor(y[0], LANES);
        else
            UNROLL for (int i = 0; i < N; i += 2 * LANES)
                y[i] =
                    (upper ? y[i + LANES] : y[i]) + shuffle_xor(upper ? y[i] : y[i + LANES], LANES);
    });
    return y[0];
}

// Of N floats in shared memory, with room for a multiple of four.
template <int N> DEVICE float shared_sum(u32 at) {
    float sums[4] = {};
    UNROLL for (int first = 0; first < N; first += 4) {
        const Words<4> four = load_shared<4>(at + 4 * first);
        UNROLL for (int i = 0; i < least(4, N - first); i++)
            sums[i] = first ? sums[i] + as_float(four[i]) : as_float(four[i]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Eight numbers as they are stored.
template <class T> struct Chunk {
    Words<4> parts[sizeof(T) / 2];

    DEVICE void load(const T *from) {
        UNROLL for (int i = 0; i < sizeof(T) / 2; i++)
            parts[i] = ((const Words<4> *)from)[i];
    }
    DEVICE void load_once(const T *from) {
        UNROLL for (int i = 0; i < sizeof(T) / 2; i++)
            parts[i] = ::load_once<4>((const Words<4> *)from + i);
    }
    DEVICE float operator[](int i) const {
        if constexpr (same<T, float>) return as_float(parts[i / 4][i % 4]);
        else if constexpr (same<T, half>)
            return widened(half{(unsigned short)(parts[0][i / 2] >> i % 2 * 16)});
        else return as_float(parts[0][i / 2] >> i % 2 * 16 << 16);
    }
};
template <class T> DEVICE Chunk<T> chunk_of(const T *);

DEVICE float widened(float x) { return x; }
DEVICE float sigmoid(float x) {
    return inverse(1 + power_of_2(-1.44269504f * (x < -80 ? -80 : x)));
}

DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float softplus(float x) {
    const float small = power_of_2(-1.44269504f * fmaxf(x, -x));
    return fmaxf(x, 0) +
           (small < 1e-2f ? small * (1 - 0.5f * small) : 0.693147181f * log_2(1 + small));
}

// For float16, with no overflow. A NaN or an infinity becomes NaN, for the sampler to see.
DEVICE float saturated(float x) { return fminf(fmaxf(x, -65504.f), 65504.f) + x * 0.f; }
DEVICE void store(float *to, float x) { *to = x; }
DEVICE void store(half *to, float x) { to->bits = pair_of(saturated(x), 0); }

// The tensor cores read shared memory in rows of 128 bytes. Each row's chunks of 16 bytes are
// swizzled by its number, and row 0 is at a multiple of 1024.
DEVICE u32 swizzled(int row, int chunk) { return row * 128 + ((chunk ^ row) & 7) * 16; }
constexpr int BLOCK_BYTES = 64 * 128;  // of 64 such rows

// What `wgmma` takes for such a matrix. One that is read by its rows may go on `further` bytes
// ahead with the next 64 columns. Adding 1 to the result moves it on by 16 bytes.
DEVICE u64 descriptor(u32 at, u32 further = 16) {
    return u64(1u << 30 | 1024 >> 4) << 32 | (further >> 4 << 16 | (at & 0x3FFFF) >> 4);
}

constexpr u32 BOTH = 0x10001;

// One pair of codes from the words of their bit planes, in the low bits of `base`'s two halves.
// Of 4 to 6 bits, every odd pair sits four bits up.
template <int PAIR, int BITS> DEVICE u32 coded(const u32 *low, const u32 *high, u32 base) {
    constexpr int LOW = BITS == 8 ? 8 : 4, HIGH = BITS - LOW, AT = PAIR * LOW % 8;
    const u32 word = low[PAIR * LOW / 16];
    if constexpr (BITS == 8) return pick_bytes(word, base, PAIR % 2 ? 0x5351 : 0x5250);
    const u32 codes = merged(word >> (PAIR * LOW % 16 - AT), (15 << AT) * BOTH, base);
    if constexpr (HIGH == 0) return codes;
    else {
        constexpr int SHIFT = PAIR * HIGH % 16 - AT - LOW;
        const u32 moved = high[PAIR * HIGH / 16] >> most(SHIFT, 0) << most(-SHIFT, 0);
        return merged(moved, (((1 << HIGH) - 1) << (AT + LOW)) * BOTH, codes);
    }
}

// (code - ZERO) * scale + offset for that pair. It is `decode` of `core/halves.py`.
template <int PAIR, int BITS, int ZERO>
DEVICE u32 decode(const u32 *low, const u32 *high, u32 scale, u32 offset) {
    constexpr int AT = BITS == 8 ? 0 : PAIR % 2 * 4;
    constexpr u32 BASE = (0x6400 - AT * 0x400) * BOTH;
    return scaled_pair(coded<PAIR, BITS>(low, high, BASE), BASE + (ZERO << AT) * BOTH, scale,
                       offset);
}
