// A block's share of a product: some bands of weights times up to N rows of input.
//
// Weights and inputs stream through a ring of stages in shared memory. Each warp decodes its own
// one or two bands into registers, and all warps share the inputs. A cluster of blocks may split
// the columns, and then adds its sums through shared memory.
//
// T is a `Tiling` of `gemm/tiling.py`. `Rows` gives the `input(i)` and `output(i)` of row i.
#pragma once
#include "epilogue.cuh"
#include "weights.cuh"

// The inputs' part of a stage: for each tile, T::ROWS swizzled rows.
template <class T, int N> struct Inputs {
    static constexpr int CHUNKS = 8 * T::STEP, ROWS = 32 * T::WARPS / CHUNKS, TURNS = cdiv(N, ROWS);
    static constexpr int TILE = T::ROWS * 128, BYTES = T::STEP * TILE;
    const half *x;
    int starts[TURNS];  // negative for a row that does not exist

    template <class Rows> DEVICE Inputs(const half *all, const Rows &rows, int count) : x(all) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int row = turn * ROWS + thread_index() / CHUNKS;
            starts[turn] = row < count ? rows.input(row) * T::P::COLUMNS : -1;
        }
    }

    template <bool RAGGED> DEVICE void fetch(u32 stage, int first) const {
        const int chunk = thread_index() % CHUNKS, column = 64 * first + 8 * chunk;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const u32 at = swizzled(turn * ROWS + thread_index() / CHUNKS, chunk);
            if (starts[turn] >= 0)
                copy_async(stage + chunk / 8 * TILE + at, x + column + starts[turn],
                           !RAGGED || column < T::P::COLUMNS);
        }
    }
};

// For few rows `mma` is quicker than `wgmma`, and needs no waits.
template <int N>
DEVICE void multiply_few(float (&sums)[N / 2], const Operands &a, const Words<4> *b) {
    UNROLL for (int k = 0; k < 4; k++)
        UNROLL for (int j = 0; j < N / 8; j++)
            mma(sums + 4 * j, a[k], b[2 * j + k / 2][k % 2 * 2], b[2 * j + k / 2][k % 2 * 2 + 1]);
}

template <int N> DEVICE void multiply_many(float (&sums)[N / 2], Operands &a, u32 inputs) {
    UNROLL for (int k = 0; k < 4; k++)
        pin(a[k]);
    wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++)
        wgmma<false>(sums, a[k], descriptor(inputs) + 2 * k);
    wgmma_commit();
}

// If EARLY, the weights are asked for before the kernel's inputs are ready.
template <class T, int N, bool EARLY, class Gemm, class Rows, class Weight, class Up>
DEVICE void product(const Gemm &gemm, Weight weight, Up up, const half *x, int block,
                    const Rows &rows, int count) {
    constexpr bool GATED = GIVEN(up), MANY = N > 16;
    constexpr int STEPS = cdiv(cdiv(T::P::TILES, T::STEP), T::SPLIT);
    constexpr bool RAGGED = STEPS * T::STEP * T::SPLIT * 64 != T::P::COLUMNS;
    // A `wgmma` may still read the stage before the current one.
    constexpr int AHEAD = T::STAGES >= STEPS ? STEPS : T::STAGES - 1 - MANY;
    const int warp = warp_index(), rank = block_x() % T::SPLIT, first = rank * STEPS * T::STEP;
    const int band = (block * T::WARPS + warp) * (GATED ? 1 : T::BANDS);
    const auto lower = band_of<typename T::P, T::STEP>(weight, band, gemm.width);
    const auto upper = [&] {
        if constexpr (GATED) return band_of<typename T::UP, T::STEP>(up, band, gemm.width);
        else return band_of<typename T::P, T::STEP>(weight, band + 1, gemm.width);
    }();
    using In = Inputs<T, N>;
    constexpr int SECOND = decltype(lower)::BYTES;
    constexpr int WARP_BYTES = SECOND + (T::BANDS - 1) * decltype(upper)::BYTES;
    static_assert(T::STAGES * (In::BYTES + T::WARPS * WARP_BYTES) <= T::BYTES);
    const u32 ring = shared_base(), own = ring + T::STAGES * (In::BYTES + warp * WARP_BYTES);
    const In inputs(x, rows, count);

    auto fetch_weights = [&](int step, int slot) {
        lower.template fetch<RAGGED>(own + slot * WARP_BYTES, first + step * T::STEP);
        if constexpr (T::BANDS == 2)
            upper.template fetch<RAGGED>(own + slot * WARP_BYTES + SECOND, first + step * T::STEP);
    };
    auto fetch_inputs = [&](int step, int slot) {
        inputs.template fetch<RAGGED>(ring + slot * In::BYTES, first + step * T::STEP);
    };
    lower.prefetch_tiles(first, STEPS * T::STEP);
    if constexpr (EARLY) {
        for (int step = 0; step < AHEAD; step++) fetch_weights(step, step);
        await_inputs();
        launch_dependents();
    }
    for (int step = 0; step < AHEAD; step++) {
        if constexpr (!EARLY) fetch_weights(step, step);
        fetch_inputs(step, step);
        copies_commit();
    }
    Epilogue<T, N, GATED, Gemm, Rows> epilogue(gemm, rows, count, 16 * band);

    float sums[T::BANDS][N / 2] = {};
    Operands a[2];
    ROLLED for (int step = 0, slot = 0; step < STEPS; step++) {
        copies_wait<AHEAD - 1>();
        sync_block();
        if (step + AHEAD < STEPS) {
            const int free = slot + AHEAD - (slot + AHEAD < T::STAGES ? 0 : T::STAGES);
            fetch_weights(step + AHEAD, free);
            fetch_inputs(step + AHEAD, free);
        }
        copies_commit();
        UNROLL for (int tile = 0; tile < T::STEP; tile++) {
            const u32 columns = ring + slot * In::BYTES + tile * In::TILE;
            Words<4> b[MANY ? 1 : N / 4];
            if constexpr (!MANY)
                UNROLL for (int i = 0; i < N / 4; i++)
                    b[i] = load_matrices(columns + i / 2 * 1024 +
                                         swizzled(lane_index() % 8, i % 2 * 4 + lane_index() / 8));
            UNROLL for (int side = 0; side < T::BANDS; side++) {
                // One set of operands is decoded while the tensor cores read the other.
                Operands &operands = a[(tile * T::BANDS + side) % 2];
                if constexpr (MANY) wgmma_wait<1 - T::STEP * T::BANDS % 2>();
                if (side == 0) lower.unpack(own + slot * WARP_BYTES, tile, operands);
                else upper.unpack(own + slot * WARP_BYTES + SECOND, tile, operands);
                if constexpr (MANY) multiply_many<N>(sums[side], operands, columns);
                else multiply_few<N>(sums[side], operands, b);
            }
        }
        slot = slot + 1 == T::STAGES ? 0 : slot + 1;
    }
    if constexpr (MANY) {
        wgmma_wait<0>();
        UNROLL for (int side = 0; side < T::BANDS; side++)
            pin(sums[side]);
    }
    epilogue.finish(sums);
}

// With the first of the sizes that holds `count` rows.
template <class T, bool EARLY, int N, int... Larger, class... Rest>
DEVICE void sized_product(Ints<N, Larger...>, int count, const Rest &...rest) {
    if (sizeof...(Larger) == 0 || count <= N) product<T, N, EARLY>(rest..., count);
    else if constexpr (sizeof...(Larger) > 0)
        sized_product<T, EARLY>(Ints<Larger...>{}, count, rest...);
}
