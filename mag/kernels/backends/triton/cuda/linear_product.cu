// All the GEMMs of a `Linear` in one launch. A part is the GEMMs that run the same code.
#include "product.cuh"

struct AdjacentRows {
    int first;
    DEVICE int input(int i) const { return first + i; }
    DEVICE int output(int i) const { return first + i; }
};

template <class Part> DEVICE void run_part(const Part &part, const half *x, int block, int top, int count) {
    using T = typename Part::TILING;
    if (block < part.gemms[Part::COUNT - 1].end) {
        int own = 0;
        UNROLL for (int i = 1; i < Part::COUNT; i++) own += block >= part.gemms[i - 1].end;
        const auto &gemm = part.gemms[own];
        product<T, T::ROWS, true>(gemm, gemm.weight, gemm.up, x, block - gemm.begin, AdjacentRows{top}, count);
    } else if constexpr (GIVEN(part.following)) run_part(part.following, x, block, top, count);
}

// Neighbouring clusters take the same weights, each for some rows.
template <class A> DEVICE void run(const A &a) {
    const int cluster = block_x() / A::SPLIT, top = cluster % a.turns * A::N;
    const int rows = a.counted ? a.batch[A::BATCH::COUNT] : a.rows;
    if (top < rows) run_part(a.parts, a.x, cluster / a.turns, top, least(rows - top, A::N));
    else if (block_x() == 0) await_inputs();  // or the next kernel could pass the one before
}
