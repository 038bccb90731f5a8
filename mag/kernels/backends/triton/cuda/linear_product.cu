// All the GEMMs of a `Linear` in one launch.
#include "product.cuh"

struct AdjacentRows {
    static constexpr int first_column = 0;
    int first;
    DEVICE int input(int i) const { return first + i; }
    DEVICE int output(int i) const { return first + i; }
};

// Neighbouring clusters take the same weights, each for some rows.
template <class A> DEVICE void run(const A &a) {
    const int cluster = block_x() / A::SPLIT, top = cluster % a.turns * A::N;
    const int count = least((a.counted ? a.batch[A::BATCH::COUNT] : a.rows) - top, A::N);
    if (count > 0)
        with_gemm(a.parts, cluster / a.turns, [&](auto *part, const auto &gemm, int block) {
            using T = typename Pointee<decltype(part)>::Type::TILING;
            product<T, T::ROWS, true>(gemm, gemm.weight, gemm.up, a.x, block, AdjacentRows{top},
                                      count);
        });
    else if (block_x() == 0) await_inputs();  // or the next kernel could pass the one before
}
