// Stages the first result of a product's prologue. A thread has the same chunks of each row, and
// holds their operands in registers. Each mean takes a pass over those, and the results one more.
#pragma once
#include "formula.cuh"

template <class A, class In> struct Prologue {
    using F = typename A::PROLOGUE;
    static constexpr int R = A::ROWS, EACH = cdiv(In::CHUNKS, 32 * A::WARPS);
    static constexpr bool GROUPED = F::RUN < A::COLUMNS;  // in runs of whole warps
    float registers[R][EACH][8][F::OPERANDS] = {}, means[R][EACH][F::MEANS + 1] = {};

    static DEVICE int chunk(int i) { return i * 32 * A::WARPS + thread_index(); }
    static DEVICE bool real(int i) {
        return 256 * A::WARPS * (i + 1) <= A::COLUMNS || 8 * chunk(i) < A::COLUMNS;
    }

    template <bool WEIGHTS> DEVICE void load(const A &a) {
        each_operand<WEIGHTS>(a, [&]<class O>(const O &operand) {
            UNROLL for (int i = 0; i < R * EACH; i++) {
                const int r = i / EACH, column = 8 * chunk(i % EACH);
                decltype(chunk_of(operand.at)) eight = {};
                if (O::PERIOD != 1 && real(i % EACH))
                    eight.load(operand.at + (O::PERIOD ? column % most(O::PERIOD, 1)
                                                       : r * !WEIGHTS * A::COLUMNS + column));
                UNROLL for (int j = 0; j < 8; j++)
                    registers[r][i % EACH][j][O::REGISTER] =
                        O::PERIOD == 1 ? widened(operand.at[r * !WEIGHTS]) : eight[j];
            }
        });
    }

    // The warps' sums meet behind the inputs, in two places by turns.
    template <int MEAN> DEVICE void find_mean() {
        constexpr int GROUPS = GROUPED ? EACH : 1, SLOTS = cdiv(GROUPS * A::WARPS, 4) * 4;
        constexpr int TOGETHER = GROUPED ? F::RUN / 256 : A::WARPS;
        const u32 at = shared_base() + In::BYTES + MEAN % 2 * R * SLOTS * 4;
        float sums[GROUPS][R] = {}, unused[F::RESULTS];
        UNROLL for (int n = 0; n < R * EACH * 8; n++) {
            const int r = n % R, i = n / R / 8;
            F::of(registers[r][i][n / R % 8], unused, [&](int mean, float x) {
                if (mean == MEAN && real(i)) sums[i % GROUPS][r] += x;
                return means[r][i][mean];
            });
        }
        UNROLL for (int i = 0; i < GROUPS; i++) {
            const float sum = warp_sums(sums[i]);
            if (lane_index() < R)
                store_shared(at + (lane_index() * SLOTS + chunk(i) / 32) * 4, as_word(sum));
        }
        sync_block();
        UNROLL for (int n = 0; n < R * EACH; n++) {
            const int r = n / EACH, i = n % EACH;
            float sum = 0;
            if constexpr (GROUPED) {
                const int first = real(i) ? chunk(i) / 32 / TOGETHER * TOGETHER : 0;
                UNROLL for (int j = 0; j < TOGETHER; j++)
                    sum += as_float(load_shared<1>(at + (r * SLOTS + first + j) * 4)[0]);
            } else if (i == 0) sum = shared_sum<TOGETHER>(at + r * SLOTS * 4);
            means[r][i][MEAN] = GROUPED || i == 0 ? sum * (1.f / F::RUN) : means[r][0][MEAN];
        }
    }

    using Results = float[8][F::RESULTS];
    static DEVICE Words<4> halves(const Results &results, int which) {
        Words<4> pairs;
        UNROLL for (int j = 0; j < 4; j++)
            pairs[j] = finite_pair(results[2 * j][which], results[2 * j + 1][which]);
        return pairs;
    }
    static DEVICE void keep(half *to, const Results &results, int which) {
        *(Words<4> *)to = halves(results, which);
    }
    static DEVICE void keep(float *to, const Results &results, int which) {
        Words<4> parts[2];
        UNROLL for (int j = 0; j < 8; j++)
            parts[j / 4][j % 4] = as_word(results[j][which]);
        ((Words<4> *)to)[0] = parts[0], ((Words<4> *)to)[1] = parts[1];
    }

    // The first block also writes the results that other ops read.
    DEVICE void stage(const A &a) {
        load<false>(a);
        unrolled<F::MEANS>([&](auto mean) { find_mean<decltype(mean)::value>(); });
        UNROLL for (int n = 0; n < R * EACH; n++) {
            const int r = n / EACH, i = n % EACH;
            Results results;
            UNROLL for (int j = 0; j < 8; j++)
                F::of(registers[r][i][j], results[j],
                      [&](int at, float) { return means[r][i][at]; });
            if (chunk(i) < In::CHUNKS)
                store_shared(In::at(r, chunk(i)), real(i) ? halves(results, 0) : Words<4>{});
            if constexpr (GIVEN(a.kept))
                if (block_x() == A::FIRST && real(i))
                    each_operand<false>(a.kept, [&]<class O>(const O &out) {
                        keep(out.at + r * A::COLUMNS + 8 * chunk(i), results, O::REGISTER);
                    });
        }
        sync_block();
    }
};
