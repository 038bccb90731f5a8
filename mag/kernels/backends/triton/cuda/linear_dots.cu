// All the GEMMs of a `Linear` for one to four rows, with its norm. Bound by latency.
//
// A block takes one band, whose runs its warps share, and asks for it before its inputs exist.
#include "dots.cuh"

template <class A> struct Linear {
    static constexpr int R = A::ROWS, RUNS = cdiv(A::COLUMNS, 256), ROUND = A::WARPS * A::DEPTH;
    using Sums = WarpSums<A::WARPS>;
    const A &a;

    DEVICE float norm_factor(int r) const {
        return inverse_root(Sums::total(32 * R + r) / A::COLUMNS + a.eps);
    }

    template <class Part, class Gemm> DEVICE void multiply(const Gemm &gemm, int band) const {
        constexpr bool GATED = GIVEN(gemm.up), NORMED = GIVEN(a.gain);
        using Run = decltype(run_of<typename Part::P>(gemm.weight));
        const int warp = warp_index(), r = thread_index() / Run::ROWS;
        const int column = band * Run::ROWS + thread_index() % Run::ROWS;
        const bool writes = r < R && column < gemm.width;
        float y[1 + GATED][R][Run::SUMS] = {}, squares[R] = {}, bias = 0, up_bias = 0, base = 0,
                    gate = 0;

        ROLLED for (int first = 0; first < RUNS; first += ROUND) {
            Run runs[A::DEPTH];
            auto ups = [&] {
                if constexpr (GATED)
                    return Array<decltype(run_of<typename Part::UP>(gemm.up)), A::DEPTH>{};
                else return Nothing{};
            }();
            RunInputs gains[A::DEPTH], inputs[A::DEPTH][R];
            UNROLL for (int i = 0; i < A::DEPTH; i++) {
                const int run = first + warp * A::DEPTH + i,
                          own = RUNS % ROUND ? least(run, RUNS - 1) : run;
                runs[i].load(gemm.weight, band, gemm.width, own);
                if constexpr (GATED) ups.items[i].load(gemm.up, band, gemm.width, own);
                if constexpr (NORMED) gains[i].load(a.gain, run, A::COLUMNS);
            }
            if (first == 0) {
                if constexpr (GIVEN(gemm.bias))
                    if (writes) bias = gemm.bias[column];
                if constexpr (GIVEN(gemm.up_bias))
                    if (writes) up_bias = gemm.up_bias[column];
                await_inputs();
                launch_dependents();
                if constexpr (GIVEN(gemm.residual))
                    if (writes) base = widened(gemm.residual[r * gemm.width + column]);
                if constexpr (GIVEN(gemm.gate))
                    if (writes) gate = widened(gemm.gate[r]);
            }
            UNROLL for (int i = 0; i < A::DEPTH * R; i++)
                inputs[i / R][i % R].load(a.x + i % R * A::COLUMNS, first + warp * A::DEPTH + i / R,
                                          A::COLUMNS);

            // The norm's factor waits for all warps, and so comes last. Until then each warp
            // scales by its own, which keeps its inputs within float16.
            float sizes[R];
            if constexpr (NORMED)
                UNROLL for (int row = 0; row < R; row++) {
                    float own = 0;
                    UNROLL for (int i = 0; i < 8 * A::DEPTH; i++)
                        own += inputs[i / 8][row].x[i % 8] * inputs[i / 8][row].x[i % 8];
                    squares[row] += own = warp_sum(own);
                    const float factor = inverse_root(own / (256 * A::DEPTH) + 1e-30f);
                    UNROLL for (int i = 0; i < 8 * A::DEPTH; i++)
                        inputs[i / 8][row].x[i % 8] *= gains[i / 8].x[i % 8] * factor;
                    sizes[row] = inverse(factor);
                }
            float own[1 + GATED][R][Run::SUMS] = {};
            UNROLL for (int i = 0; i < A::DEPTH; i++) {
                runs[i].add(own[0], inputs[i]);
                if constexpr (GATED) ups.items[i].add(own[1], inputs[i]);
            }
            UNROLL for (int side = 0; side <= GATED; side++)
                UNROLL for (int i = 0; i < R * Run::SUMS; i++)
                    y[side][i % R][i / R] += own[side][i % R][i / R] * (NORMED ? sizes[i % R] : 1);
        }

        UNROLL for (int row = 0; row < R; row++) {
            UNROLL for (int side = 0; side <= GATED; side++)
                Run::reduce(y[side][row], [&](int i, float sum) {
                    Sums::put((side * R + row) * Run::ROWS + i, sum);
                });
            if (NORMED && lane_index() == 0) Sums::put(32 * R + row, squares[row]);
        }
        sync_block();
        if (!writes) return;
        const float factor = NORMED ? norm_factor(r) : 1;
        float result = Part::ACTIVATION::of(Sums::total(thread_index()) * factor + bias);
        if constexpr (GATED)
            result *= Sums::total(R * Run::ROWS + thread_index()) * factor + up_bias;
        if constexpr (GIVEN(gemm.gate)) result *= sigmoid(gate);
        store(gemm.out + r * gemm.width + column, base + result * gemm.scale);
    }

    // For another op that reads the normalised rows.
    DEVICE void write_normed(int r) const {
        constexpr int EACH = cdiv(A::COLUMNS, 32 * A::WARPS);
        float x[EACH], gains[EACH], squares = 0;
        auto column = [](int i) { return i * 32 * A::WARPS + thread_index(); };
        UNROLL for (int i = 0; i < EACH; i++)
            gains[i] = column(i) < A::COLUMNS ? a.gain[column(i)] : 0;
        await_inputs();
        launch_dependents();
        UNROLL for (int i = 0; i < EACH; i++) {
            x[i] = column(i) < A::COLUMNS ? widened(a.x[r * A::COLUMNS + column(i)]) : 0;
            squares += x[i] * x[i];
        }
        squares = warp_sum(squares);
        if (lane_index() == 0) Sums::put(32 * R, squares);
        sync_block();
        UNROLL for (int i = 0; i < EACH; i++)
            if (column(i) < A::COLUMNS)
                store(a.normed + r * A::COLUMNS + column(i), x[i] * gains[i] * norm_factor(0));
    }
};

template <class A> DEVICE void run(const A &a) {
    const Linear<A> linear{a};
    if constexpr (GIVEN(a.normed))
        if (block_x() < A::ROWS) return linear.write_normed(block_x());
    with_gemm(a.parts, block_x() - A::ROWS * GIVEN(a.normed),
              [&](auto *part, const auto &gemm, int band) {
                  linear.template multiply<typename Pointee<decltype(part)>::Type>(gemm, band);
              });
}
