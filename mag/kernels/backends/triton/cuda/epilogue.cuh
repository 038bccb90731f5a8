// From a warp's sums to the outputs of a `GEMM`.
//
// Sum 4j + i of a band belongs to its weight row g + 8 * (i / 2), and to input row
// 8j + 2t + i % 2. The weight rows are the outputs' columns.
#pragma once
#include "formula.cuh"

template <class T, int N, bool GATED, class Gemm, class Rows> struct Epilogue {
    static constexpr int BANDS = GATED ? 1 : T::BANDS;  // of outputs
    // With few rows a step waits for each load, so those come before the product.
    static constexpr bool AHEAD = N <= 32;
    using Sums = float[T::BANDS][N / 2];
    const Gemm &gemm;
    const Rows &rows;
    const int count, first;  // of rows, and of columns
    using Own = Finisher<typename Gemm::EPILOGUE>;
    Own finishers[BANDS][AHEAD ? N / 2 : 1];

    DEVICE Epilogue(const Gemm &gemm, const Rows &rows, int count, int first)
        : gemm(gemm), rows(rows), count(count), first(first) {
        if constexpr (AHEAD)
            UNROLL for (int at = 0; at < N / 2; at++)
                UNROLL for (int band = 0; band < BANDS; band++)
                    finishers[band][at] = finisher(band, at);
    }

    DEVICE int row(int at) const { return at / 4 * 8 + lane_index() % 4 * 2 + at % 2; }
    DEVICE int column(int band, int at) const {
        return first + 16 * band + at % 4 / 2 * 8 + lane_index() / 4;
    }
    // Whether this block of the cluster writes rows 8j to 8j + 7 for this warp.
    DEVICE bool owns(int j) const {
        return (thread_index() / 32 + j * T::WARPS) % T::SPLIT == block_x() % T::SPLIT;
    }
    DEVICE bool real(int band, int at) const {
        return row(at) < count && column(band, at) < gemm.width && owns(at / 4);
    }
    // Grouped so that a row's address is worked out once.
    template <class Number> DEVICE Number *place(Number *all, int band, int at) const {
        return all + (i64(rows.output(row(at))) * gemm.width + column(0, 0)) +
               (16 * band + at % 4 / 2 * 8);
    }

    // What is the same along a row or a column is loaded once, since its conditions are the same.
    DEVICE Own finisher(int band, int at) const {
        Own own;
        const int within = least(column(band, at), gemm.width - 1);
        own.template load<true>(gemm, 0, rows.first_column + within, 0, true);
        each_operand<false>(gemm, [&]<class O>(const O &value) {
            if (O::PERIOD ? row(at) < count : real(band, at))
                own.registers[O::REGISTER] = widened(O::PERIOD ? value.at[rows.output(row(at))]
                                                               : *place(value.at, band, at));
        });
        return own;
    }

    // A batch's loads all come before its stores, and there are registers for no more.
    DEVICE void finish(Sums &sums) const {
        constexpr bool CHUNKED = T::WHOLE_CHUNKS && N > 8 && T::SPLIT == 1;
        constexpr int BATCH = N % 32 ? least(N, 16) : 32;
        if constexpr (T::SPLIT > 1) add_splits(sums);
        if constexpr (CHUNKED) sync_block();
        UNROLL for (int top = 0; top < N; top += BATCH) {
            UNROLL for (int at = top / 2; at < (top + BATCH) / 2; at++)
                UNROLL for (int band = 0; band < BANDS; band++)
                    sums[band][at] = output(sums, band, at);
            if constexpr (CHUNKED) store_chunks(sums, top, top + BATCH);
            else
                UNROLL for (int at = top / 2; at < (top + BATCH) / 2; at++)
                    UNROLL for (int band = 0; band < BANDS; band++)
                        if (real(band, at)) store(place(gemm.out, band, at), sums[band][at]);
        }
        if constexpr (T::SPLIT > 1) cluster_wait();  // others may still read this block's sums
    }

    DEVICE float output(const Sums &sums, int band, int at) const {
        Own own = AHEAD ? finishers[band][AHEAD ? at : 0] : finisher(band, at);
        return own.result(sums[band][at], sums[GATED][at]);
    }

    // In the order of the ranks, so that the result does not depend on which one adds.
    DEVICE void add_splits(Sums &sums) const {
        static_assert(N * T::BANDS * T::WARPS * 64 <= T::BYTES);
        auto at = [](int j, int band) {
            return shared_base() + ((j * T::BANDS + band) * 32 * T::WARPS + thread_index()) * 16;
        };
        sync_block();
        UNROLL for (int j = 0; j < N / 8; j++)
            UNROLL for (int band = 0; band < T::BANDS; band++) {
                const float *y = sums[band] + 4 * j;
                store_shared(at(j, band),
                             {as_word(y[0]), as_word(y[1]), as_word(y[2]), as_word(y[3])});
            }
        cluster_arrive();
        cluster_wait();
        UNROLL for (int j = 0; j < N / 8; j++)
            if (owns(j))
                UNROLL for (int band = 0; band < T::BANDS; band++)
                    UNROLL for (int rank = 0; rank < T::SPLIT; rank++) {
                        const Words<4> part = load_cluster(at(j, band), rank);
                        UNROLL for (int i = 0; i < 4; i++)
                            sums[band][4 * j + i] =
                                (rank ? sums[band][4 * j + i] : 0) + as_float(part[i]);
                    }
        cluster_arrive();
    }

    // Float16 outputs are transposed through shared memory, so that a lane stores 16 bytes.
    DEVICE void store_chunks(const Sums &sums, int begin, int end) const {
        constexpr int CHUNKS = 2 * BANDS, ROWS = 32 / CHUNKS, PITCH = 16 * CHUNKS + 16;
        static_assert(N % ROWS == 0 && T::WARPS * 1024 <= T::BYTES);
        const int lane = lane_index(), own = first + lane % CHUNKS * 8;
        const u32 buffer = shared_base() + thread_index() / 32 * 1024;
        UNROLL for (int top = begin; top < end; top += ROWS) {
            Words<4> matrices;
            UNROLL for (int m = 0; m < 4; m++) {
                const float *y = sums[m % CHUNKS / 2] + top / 2 + m / CHUNKS * 4 + m % 2 * 2;
                matrices[m] = pair_of(saturated(y[0]), saturated(y[1]));
            }
            const int m = lane / 8, i = top + lane / CHUNKS;
            store_transposed(buffer + (m / CHUNKS * 8 + lane % 8) * PITCH + m % CHUNKS * 16,
                             matrices);
            sync_warp();
            const Words<4> chunk =
                load_shared<4>(buffer + lane / CHUNKS * PITCH + lane % CHUNKS * 16);
            sync_warp();
            if (i < count && own < gemm.width)
                *(Words<4> *)(gemm.out + i64(rows.output(i)) * gemm.width + own) = chunk;
        }
    }
};
