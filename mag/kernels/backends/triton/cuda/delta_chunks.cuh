// What `delta_solve.cu` leaves for `delta_scan.cu`. `ssm/delta_hopper.py` has the maths.
//
// A block is a float16 matrix of 64 by 64 with swizzled rows, as the tensor cores read it. Its rows
// are a chunk's tokens. Keys, queries and values take two blocks each.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 64, DIM = 128;
// For each chunk and key head.
constexpr int KEYS_AT = 0, QUERIES_AT = 2 * BLOCK_BYTES, KEY_HEAD_BYTES = 4 * BLOCK_BYTES;
// For each chunk and head. The decays are float32: to each token, and from it to the chunk's end.
constexpr int SOLVER_AT = 0, SCORES_AT = BLOCK_BYTES, DECAYS_AT = 2 * BLOCK_BYTES;
constexpr int VALUES_AT = DECAYS_AT + 8 * CHUNK, HEAD_BYTES = VALUES_AT + 2 * BLOCK_BYTES;

// As `first_tile` of `core/common.py`.
template <int TILE, class A> DEVICE int first_tile(const A &a, int session) {
    if constexpr (A::PACKED == 0) return session * cdiv(a.step_tokens, TILE);
    return a.batch[session * A::BATCH::FIELDS + A::BATCH::FIRST] / TILE + session * (TILE > 1);
}

// Of a warpgroup's sums, a thread has these rows and columns.
DEVICE int row_of(int i) { return thread_index() / 32 % 4 * 16 + lane_index() / 4 + i / 2 % 2 * 8; }
DEVICE int column_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// Calls `body(i, x, y)` for each even i, with the floats at `list` for the columns of i and i + 1.
template <class Body> DEVICE void by_column(u32 list, Body body) {
    UNROLL for (int i = 0; i < 32; i += 4) {
        const Words<2> two = load_shared<2>(list + 4 * column_of(i));
        body(i, as_float(two[0]), as_float(two[1]));
        body(i + 2, as_float(two[0]), as_float(two[1]));
    }
}

// A matrix of 16 K columns in registers, as a product's left operand.
template <int K> struct Left {
    Words<4> parts[K];

    DEVICE void set(int i, float x, float y) { parts[i / 8][i / 2 % 4] = pair_of(x, y); }
    DEVICE void set(const float (&sums)[8 * K]) {
        UNROLL for (int i = 0; i < 8 * K; i += 2) set(i, sums[i], sums[i + 1]);
    }
    DEVICE void store(u32 block) const {
        UNROLL for (int i = 0; i < 8 * K; i += 2)
            store_shared(block + swizzled(row_of(i), i / 4) + lane_index() % 4 * 4,
                         parts[i / 8][i / 2 % 4]);
    }

    // Starts to add it times the blocks at `right`, or times their transpose.
    template <bool TRANSPOSE, int N> DEVICE void times(u32 right, float (&sums)[N]) {
        UNROLL for (int k = 0; k < K; k++) pin(parts[k]);
        pin(sums);
        wgmma_begin();
        UNROLL for (int k = 0; k < K; k++)
            if constexpr (TRANSPOSE)
                wgmma<false>(sums, parts[k], descriptor(right + k / 4 * BLOCK_BYTES) + k % 4 * 2);
            else wgmma<true>(sums, parts[k], descriptor(right, BLOCK_BYTES) + k * 128);
        wgmma_commit();
    }
};
