// A warp's share of a product with one to four rows: a *run* of 256 columns, all in registers.
//
// Decoding each weight would take longer than reading it. So codes go to the tensor cores as they
// are, read as subnormal float16, and each group's sum is scaled afterwards. Column n of the other
// operand holds the inputs of the run's group n. Lane (g, t) therefore loads 8 inputs of group g,
// and gets the sums and needs the scales of tile t alone.
#pragma once
#include "weights.cuh"

// A lane's inputs: columns 32g + 8j + 2t and the next, for j below 4.
struct RunInputs {
    float x[8];

    static DEVICE int column(int run) {
        return 256 * run + lane_index() / 4 * 32 + lane_index() % 4 * 2;
    }

    template <class T> DEVICE void load(const T *row, int run, int columns) {
        UNROLL for (int j = 0; j < 4; j++) {
            Words<sizeof(T) / 2> w = {};
            if (column(run) + 8 * j < columns)
                w = *(const decltype(w) *)(row + column(run) + 8 * j);
            widen<T>(w, x + 2 * j);
        }
    }

    template <class T, int N> static DEVICE void widen(Words<N> w, float *two) {
        UNROLL for (int i = 0; i < 2; i++)
            if constexpr (N == 2) two[i] = as_float(w[i]);
            else if constexpr (same<T, half>)
                two[i] = widened(half{(unsigned short)(w[0] >> 16 * i)});
            else two[i] = as_float(w[0] >> 16 * i << 16);
    }
};

template <class P> struct QuantisedRun {
    using Format = QuantisedBand<P, 1>;
    static constexpr int ROWS = 16, BITS = Format::BITS, SUMS = 2;
    static constexpr bool FINE = P::GROUP == 16, NIBBLES = BITS < 8;
    Words<4> codes[4][P::LOW_BITS / 4];
    Words<most(P::HIGH_BITS, 1)> high[4];
    Words<P::SCALE_WORDS> scales;
    Words<2> upper;

    // Past the band's end come its last tile's codes, which meet inputs of zero.
    DEVICE void load(const int *matrix, int band, int, int run) {
        const int *data = matrix + i64(band) * P::STRIDE, lane = lane_index();
        UNROLL for (int i = 0; i < 4; i++) {
            const int tile = P::TILES % 4 ? least(4 * run + i, P::TILES - 1) : 4 * run + i;
            UNROLL for (int h = 0; h < P::LOW_BITS / 4; h++)
                codes[i][h] = load_once<4>(data + tile * 32 * P::LOW_BITS + 128 * h + 4 * lane);
            if constexpr (P::HIGH_BITS > 0)
                high[i] =
                    load_once<P::HIGH_BITS>(data + P::HIGH_AT + (tile * 32 + lane) * P::HIGH_BITS);
        }
        const int own = least(4 * run + lane % 4, P::TILES - 1) * 8 + lane / 4;
        scales = load_once<P::SCALE_WORDS>(data + P::SCALES_AT + own * P::SCALE_WORDS);
        if constexpr (P::TWO_LEVEL)
            upper = load_once<2>(data + P::SUPER_AT + (run * 8 + lane / 4) * 2);
    }

    // Adds the lane's part of rows g and g + 8 to y[row of input].
    template <int R> DEVICE void add(float (&y)[R][SUMS], const RunInputs (&inputs)[R]) const {
        constexpr int HALVES = 1 + FINE;  // of a group of 32 that have their own scale
        constexpr u32 ONE = 0x3C003C00,
                      ODD = NIBBLES ? 0x4C004C00 : ONE;  // odd codes sit 4 bits up
        u32 b[R][4], numbers[2 * Format::PAIRS];
        float dots[R][HALVES][4], totals[R][HALVES][4] = {};
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int j = 0; j < 4; j++) {
                const float factor = NIBBLES && j % 2 ? 1.f / 16 : 1;
                b[r][j] = pair_of(inputs[r].x[2 * j] * factor, inputs[r].x[2 * j + 1] * factor);
            }
            UNROLL for (int k = 0; k < 2; k++)
                mma(totals[r][k % HALVES], {ONE, ONE, ODD, ODD}, b[r][2 * k], b[r][2 * k + 1]);
        }
        UNROLL for (int tile = 0; tile < 4; tile++) {
            u32 low[8];
            UNROLL for (int i = 0; i < P::LOW_BITS; i++)
                low[i] = codes[tile][i / 4][i % 4];
            Format::look_up(low);
            Operands a;
            unrolled<16>([&](auto n) {
                constexpr int PAIR = decltype(n)::value;
                a[PAIR % 8 / 2][PAIR % 2 * 2 + PAIR / 8] =
                    coded<PAIR, BITS>(low, high[tile].words, 0);
            });
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int group = 0; group < 2; group++) {
                    float sums[HALVES][4] = {};
                    UNROLL for (int k = 0; k < 2; k++)
                        mma(sums[k % HALVES], a[2 * group + k], b[r][2 * k], b[r][2 * k + 1]);
                    UNROLL for (int i = 0; i < 2 * HALVES; i++)
                        if (tile == 0 || tile == lane_index() % 4)
                            dots[r][i / 2][i % 2 * 2 + group] = sums[i / 2][i % 2 * 2 + group];
                }
        }
        Format::expand_scales(numbers, scales, upper);
        unrolled<4 * HALVES>([&](auto n) {
            constexpr int AT = decltype(n)::value % 4, HALF = decltype(n)::value / 4;
            const auto [scale, offset] =
                Format::template scales_of<AT / 2, AT % 2 * 2 + HALF>(numbers);
            const float step = widened(half{(unsigned short)scale});
            const float base = widened(half{(unsigned short)offset}) - P::ZERO * step;
            UNROLL for (int r = 0; r < R; r++)
                y[r][AT / 2] += dots[r][HALF][AT] * (step * 0x1p24f) + totals[r][HALF][AT] * base;
        });
    }

    // Hands each of the warp's sums to `write(weight row, sum)` in one lane.
    template <class Write> static DEVICE void reduce(const float (&y)[SUMS], Write write) {
        const int second = lane_index() & 1;
        float sum = (second ? y[1] : y[0]) + shuffle_xor(second ? y[0] : y[1], 1);
        sum += shuffle_xor(sum, 2);
        if (lane_index() % 4 < 2) write(lane_index() / 4 + 8 * second, sum);
    }
};

// A few rows of floats, multiplied in float32.
template <class P, class T> struct FloatRun {
    static constexpr int ROWS = 4, SUMS = ROWS;
    Words<sizeof(T) / 2> weights[ROWS][4];

    DEVICE void load(const T *matrix, int band, int rows, int run) {
        UNROLL for (int i = 0; i < 4 * ROWS; i++) {
            const int column = least(RunInputs::column(run) + i % 4 * 8, P::COLUMNS - 2);
            const T *row = matrix + i64(least(ROWS * band + i / 4, rows - 1)) * P::COLUMNS;
            weights[i / 4][i % 4] = load_once<sizeof(T) / 2>(row + column);
        }
    }

    template <int R> DEVICE void add(float (&y)[R][SUMS], const RunInputs (&inputs)[R]) const {
        UNROLL for (int i = 0; i < 4 * ROWS; i++) {
            float w[2];
            RunInputs::widen<T>(weights[i / 4][i % 4], w);
            UNROLL for (int r = 0; r < R; r++)
                y[r][i / 4] += w[0] * inputs[r].x[i % 4 * 2] + w[1] * inputs[r].x[i % 4 * 2 + 1];
        }
    }

    template <class Write> static DEVICE void reduce(const float (&y)[SUMS], Write write) {
        const bool odd = lane_index() & 1, upper = lane_index() & 2;
        const float a = (odd ? y[1] : y[0]) + shuffle_xor(odd ? y[0] : y[1], 1);
        const float b = (odd ? y[3] : y[2]) + shuffle_xor(odd ? y[2] : y[3], 1);
        float sum = (upper ? b : a) + shuffle_xor(upper ? a : b, 2);
        UNROLL for (int lanes = 4; lanes < 32; lanes *= 2)
            sum += shuffle_xor(sum, lanes);
        if (lane_index() < 4) write(lane_index(), sum);
    }
};

template <class P, class T> DEVICE auto run_of(const T *) {
    if constexpr (same<T, int>) return QuantisedRun<P>{};
    else return FloatRun<P, T>{};
}

// The warps' sums meet in shared memory, as [place][warp].
template <int WARPS> struct WarpSums {
    static constexpr int PITCH = cdiv(WARPS, 4) * 16;
    static DEVICE void put(int place, float sum) {
        store_shared(shared_base() + place * PITCH + thread_index() / 32 * 4, as_word(sum));
    }
    static DEVICE float total(int place) {
        float sum = 0;
        UNROLL for (int first = 0; first < WARPS; first += 4) {
            const Words<4> four = load_shared<4>(shared_base() + place * PITCH + 4 * first);
            UNROLL for (int i = 0; i < least(4, WARPS - first); i++)
                sum += as_float(four[i]);
        }
        return sum;
    }
};
