// All the GEMMs of a `Linear` for one, two or four rows, with its norm.
#include "dots.cuh"

// Stages the rows times their norm's factor and gains. A thread has the same chunks of each row.
template <class A, class In> struct Normaliser {
    static constexpr int R = A::ROWS, EACH = cdiv(In::CHUNKS, 32 * A::WARPS);
    Chunk<float> gains[EACH] = {};

    static DEVICE int chunk(int i) { return i * 32 * A::WARPS + thread_index(); }
    static DEVICE bool real(int i) {
        return 256 * A::WARPS * (i + 1) <= A::COLUMNS || 8 * chunk(i) < A::COLUMNS;
    }

    DEVICE Normaliser(const A &a) {
        if constexpr (GIVEN(a.gain))
            UNROLL for (int i = 0; i < EACH; i++)
                if (real(i)) gains[i].load(a.gain + 8 * chunk(i));
    }

    DEVICE void stage(const A &a) const {
        decltype(chunk_of(a.x)) x[R][EACH] = {};
        float squares[R] = {};
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int i = 0; i < EACH; i++)
                if (real(i)) x[r][i].load(a.x + r * A::COLUMNS + 8 * chunk(i));
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int j = 0; j < 8 * EACH; j++)
                squares[r] += x[r][j / 8][j % 8] * x[r][j / 8][j % 8];
        block_sums<A::WARPS>(squares, shared_base() + In::BYTES);
        UNROLL for (int r = 0; r < R; r++) {
            const float factor = inverse_root(squares[r] * (1.f / A::COLUMNS) + a.eps);
            UNROLL for (int i = 0; i < EACH; i++) {
                auto at = [&](int j) { return x[r][i][j] * factor * gains[i][j]; };
                Words<4> halves;
                UNROLL for (int j = 0; j < 4; j++)
                    halves[j] = finite_pair(at(2 * j), at(2 * j + 1));
                if (chunk(i) < In::CHUNKS) store_shared(In::at(r, chunk(i)), halves);
                if constexpr (GIVEN(a.normed))
                    if (block_x() == 0 && real(i))
                        ((Words<4> *)(a.normed + r * A::COLUMNS))[chunk(i)] = halves;
            }
        }
        sync_block();
    }
};

template <class Part, class A, class Gemm>
DEVICE void multiply(const A &a, const Gemm &gemm, int block) {
    using B = decltype(bands_of<A, typename Part::P, typename Part::UP, A::ROWS, Part::BANDS>(
        gemm.weight, gemm.up));
    const int column = B::column(block), at = B::row() * gemm.width + column;
    const bool writes = thread_index() < B::OUTPUTS && column < gemm.width;
    const Normaliser<A, typename B::In> normaliser(a);
    float bias = 0, up_bias = 0, base = 0, gate = 0;
    B::multiply(gemm.weight, gemm.up, gemm.width, block, [&] {
        if constexpr (GIVEN(gemm.bias))
            if (writes) bias = gemm.bias[column];
        if constexpr (GIVEN(gemm.up_bias))
            if (writes) up_bias = gemm.up_bias[column];
        await_inputs();
        launch_dependents();
        if constexpr (GIVEN(gemm.residual))
            if (writes) base = widened(gemm.residual[at]);
        if constexpr (GIVEN(gemm.gate))
            if (writes) gate = widened(gemm.gate[B::row()]);
        if constexpr (GIVEN(a.gain)) normaliser.stage(a);
        else
            B::In::template copy<A::WARPS>(a.x, [&](int row, int chunk) {
                return 8 * chunk < A::COLUMNS ? a.x + row * A::COLUMNS + 8 * chunk : nullptr;
            });
    });
    if (!writes) return;
    float result = Part::ACTIVATION::of(B::sum() + bias);
    if constexpr (B::GATED) result *= B::up_sum() + up_bias;
    if constexpr (GIVEN(gemm.gate)) result *= sigmoid(gate);
    store(gemm.out + at, base + result * gemm.scale);
}

template <class A> DEVICE void run(const A &a) {
    with_gemm(a.parts, block_x(), [&](auto *part, const auto &gemm, int block) {
        multiply<typename Pointee<decltype(part)>::Type>(a, gemm, block);
    });
}
