// Products with one, two or four rows. A warp takes a *run* of a band at a time: 256 columns, all
// in registers. It asks for its first runs before the inputs exist.
//
// Decoding each weight would take longer than reading it. So codes go to the tensor cores as they
// are, read as subnormal float16, and each group's sum is scaled afterwards. The other operand's
// eight columns hold a *set* of inputs: 4 / R tiles of each of the R rows, a group of 32 to a
// column. Lane (g, t) therefore gets the sums of one row and one tile of each set.
#pragma once
#include "weights.cuh"

// The inputs, as float16 at the start of shared memory. A *chunk* is 8 of them.
template <int R, int RUNS> struct Staged {
    static constexpr int CHUNKS = 32 * RUNS, BYTES = R * CHUNKS * 16, SPAN = 4 / R;

    static DEVICE u32 at(int row, int chunk) {
        return shared_base() + (row * CHUNKS + (chunk ^ ((chunk >> 3) + row * SPAN & 3))) * 16;
    }

    // `source(row, chunk)` is null past a row's end.
    template <int WARPS, class Source> static DEVICE void copy(const half *any, Source source) {
        UNROLL for (int i = 0; i < R * cdiv(RUNS, WARPS); i++)
            if (const int chunk = i / R * 32 * WARPS + thread_index(); chunk < CHUNKS) {
                const half *from = source(i % R, chunk);
                copy_async(at(i % R, chunk), from ? from : any, from);
            }
        copies_commit();
        copies_wait<0>();
        sync_block();
    }

    static DEVICE Words<4> operand(int run, int set) {
        const int n = lane_index() % 8, group = 2 * SPAN * set + n % (2 * SPAN);
        return load_matrices(at(n / (2 * SPAN), 4 * group + lane_index() / 8) + 512 * run);
    }
};

// Each run's sum for each output, behind the inputs.
template <class In, int RUNS> struct RunSums {
    static constexpr int PITCH = (cdiv(RUNS, 4) | 1) * 16;

    static DEVICE u32 at(int place) { return shared_base() + In::BYTES + place * PITCH; }
    static DEVICE void put(int place, int run, float sum) {
        store_shared(at(place) + 4 * run, as_word(sum));
    }
    static DEVICE float total(int place) { return shared_sum<RUNS>(at(place)); }
};

template <class P, int R> struct QuantisedRun {
    using Format = QuantisedBand<P, 1>;
    static constexpr int ROWS = 16, BITS = Format::BITS, SPAN = 4 / R;
    static constexpr bool FINE = P::GROUP == 16, NIBBLES = BITS < 8;
    Words<4> codes[4][P::LOW_BITS / 4];
    Words<most(P::HIGH_BITS, 1)> high[4];
    Words<P::SCALE_WORDS> scales[R];
    Words<2> upper;

    // Past the band's end come the run's first tile's codes, which meet inputs of zero.
    DEVICE void load(const int *matrix, int band, int rows, int run) {
        const int *data = matrix + i64(least(band, (rows - 1) / 16)) * P::STRIDE;
        const int lane = lane_index();
        auto tile = [&](int i) {
            return P::TILES % 4 == 0 || i < P::TILES % 4 || 4 * run + i < P::TILES ? i : 0;
        };
        const int *low = opaque(data + (128 * run * P::LOW_BITS + 4 * lane));
        const int *rest = opaque(data + (P::HIGH_AT + (128 * run + lane) * P::HIGH_BITS));
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int h = 0; h < P::LOW_BITS / 4; h++)
                codes[i][h] = load_once<4>(low + tile(i) * 32 * P::LOW_BITS + 128 * h);
            if constexpr (P::HIGH_BITS > 0)
                high[i] = load_once<P::HIGH_BITS>(rest + tile(i) * 32 * P::HIGH_BITS);
        }
        UNROLL for (int set = 0; set < R; set++) {
            const int own = (4 * run + tile(set * SPAN + lane % SPAN)) * 8 + lane / 4;
            scales[set] = load_once<P::SCALE_WORDS>(data + (P::SCALES_AT + own * P::SCALE_WORDS));
        }
        if constexpr (P::TWO_LEVEL)
            upper = load_once<2>(data + P::SUPER_AT + (run * 8 + lane / 4) * 2);
    }

    // Hands each sum to `write(ROWS * row of input + row of weights, sum)` in one lane.
    template <class In, class Write> DEVICE void multiply(int run, Write write) const {
        const int lane = lane_index(), t = lane % 4;
        float y[2] = {};
        UNROLL for (int set = 0; set < R; set++)
            add_set(y, set, In::operand(run, set));
        if constexpr (R == 4) {
            write(16 * t + lane / 4, y[0]);
            write(16 * t + lane / 4 + 8, y[1]);
        } else {
            float sum = (t % 2 ? y[1] : y[0]) + shuffle_xor(t % 2 ? y[0] : y[1], 1);
            if constexpr (R == 1) sum += shuffle_xor(sum, 2);
            if (t < 2 * R) write(8 * t + lane / 4, sum);
        }
    }

    // The lane's part of rows g and g + 8.
    DEVICE void add_set(float (&y)[2], int set, Words<4> b) const {
        constexpr int HALVES = 1 + FINE;  // of a group of 32 that have their own scale
        constexpr u32 ONE = 0x3C003C00, SIXTEEN = 0x4C004C00, SIXTEENTH = 0x2C002C00;
        constexpr u32 ODD = NIBBLES ? SIXTEEN : ONE;  // odd codes sit 4 bits up
        if constexpr (NIBBLES)
            b[1] = times_pair(b[1], SIXTEENTH), b[3] = times_pair(b[3], SIXTEENTH);
        float dots[HALVES][4], totals[HALVES][4] = {};
        UNROLL for (int k = 0; k < 2; k++)
            mma(totals[k % HALVES], {ONE, ONE, ODD, ODD}, b[2 * k], b[2 * k + 1]);
        UNROLL for (int own = 0; own < SPAN; own++) {
            const int tile = set * SPAN + own;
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
            UNROLL for (int group = 0; group < 2; group++) {
                float sums[HALVES][4] = {};
                UNROLL for (int k = 0; k < 2; k++)
                    mma(sums[k % HALVES], a[2 * group + k], b[2 * k], b[2 * k + 1]);
                UNROLL for (int i = 0; i < 2 * HALVES; i++)
                    if (own == 0 || own == lane_index() % SPAN)
                        dots[i / 2][i % 2 * 2 + group] = sums[i / 2][i % 2 * 2 + group];
            }
        }
        u32 numbers[2 * Format::PAIRS];
        Format::expand_scales(numbers, scales[set], upper);
        unrolled<4 * HALVES>([&](auto n) {
            constexpr int AT = decltype(n)::value % 4, HALF = decltype(n)::value / 4;
            const auto [scale, offset] =
                Format::template scales_of<AT / 2, AT % 2 * 2 + HALF>(numbers);
            const float total = totals[HALF][AT % 2];
            float dot = dots[HALF][AT] * 0x1p24f;
            if constexpr (P::ZERO != 0) dot -= P::ZERO * total;
            y[AT / 2] += dot * widened(half{(unsigned short)scale});
            if constexpr (P::HAS_MINIMUM)
                y[AT / 2] += total * widened(half{(unsigned short)offset});
        });
    }
};

// Four rows of floats, multiplied in float32. A lane has a chunk of each.
template <class P, int R, class T> struct FloatRun {
    static constexpr int ROWS = 4;
    Chunk<T> weights[ROWS];

    DEVICE void load(const T *matrix, int band, int rows, int run) {
        const int column = least(256 * run + 8 * lane_index(), P::COLUMNS - 8);
        UNROLL for (int i = 0; i < ROWS; i++)
            weights[i].load_once(matrix + i64(least(ROWS * band + i, rows - 1)) * P::COLUMNS +
                                 column);
    }

    template <class In, class Write> DEVICE void multiply(int run, Write write) const {
        float y[ROWS * R] = {};
        UNROLL for (int r = 0; r < R; r++) {
            const Chunk<half> x{{load_shared<4>(In::at(r, lane_index()) + 512 * run)}};
            UNROLL for (int i = 0; i < 8 * ROWS; i++)
                y[ROWS * r + i % ROWS] += weights[i % ROWS][i / ROWS] * x[i / ROWS];
        }
        const float sum = warp_sums(y);
        if (lane_index() < ROWS * R) write(lane_index(), sum);
    }
};

template <class P, int R, class T> DEVICE auto run_of(const T *) {
    if constexpr (same<T, int>) return QuantisedRun<P, R>{};
    else return FloatRun<P, R, T>{};
}
template <class P, int R> DEVICE Nothing run_of(Nothing) { return {}; }

// Deals a block's units out to its warps, each of which holds DEPTH of them at a time.
template <class A, int UNITS, class Unit, class Load, class Ready, class Use>
DEVICE void stream(Load load, Ready ready, Use use) {
    constexpr int HELD = least(A::DEPTH, cdiv(UNITS, A::WARPS)), ROUND = HELD * A::WARPS;
    const int warp = warp_index();
    Unit held[HELD];
    UNROLL for (int i = 0; i < HELD; i++)
        load(held[i], least(i * A::WARPS + warp, UNITS - 1));
    ready();
    auto round = [&](int first) {
        UNROLL for (int i = 0; i < HELD; i++) {
            const int unit = first + i * A::WARPS + warp,
                      tested = UNITS % A::WARPS ? unit : unit - warp;
            if (UNITS % ROUND == 0 || tested < UNITS) use(held[i], unit);
            if (ROUND < UNITS && tested + ROUND < UNITS) load(held[i], unit + ROUND);
        }
    };
    if constexpr (UNITS <= 2 * ROUND) {
        round(0);
        if constexpr (UNITS > ROUND) round(ROUND);
    } else
        ROLLED for (int first = 0; first < UNITS; first += ROUND) round(first);
    sync_block();
}

// BANDS bands of a matrix, and of an up matrix if there is one, times the staged inputs.
template <class A, class P, class UP, int R, int BANDS, class Weight, class Up> struct Bands {
    static constexpr int RUNS = cdiv(P::COLUMNS, 256);
    using In = Staged<R, RUNS>;
    using Sums = RunSums<In, RUNS>;
    struct Unit {
        decltype(run_of<P, R>(Weight{})) run;
        decltype(run_of<UP, R>(Up{})) up;
    };
    static constexpr bool GATED = !same<Up, Nothing>;
    static constexpr int ROWS = decltype(Unit::run)::ROWS, EACH = ROWS * R, OUTPUTS = BANDS * EACH;

    // A thread has one output at most.
    static_assert(OUTPUTS <= 32 * A::WARPS);
    static DEVICE int row() { return thread_index() % EACH / ROWS; }
    static DEVICE int column(int block) {
        return (block * BANDS + thread_index() / EACH) * ROWS + thread_index() % ROWS;
    }
    static DEVICE float sum() { return Sums::total(thread_index()); }
    static DEVICE float up_sum() { return GATED ? Sums::total(OUTPUTS + thread_index()) : 0; }

    // `ready` stages the inputs.
    template <class Ready>
    static DEVICE void multiply(Weight weight, Up up, int rows, int block, Ready ready) {
        auto load = [&](Unit &unit, u32 i) {
            unit.run.load(weight, block * BANDS + i / RUNS, rows, i % RUNS);
            if constexpr (GATED) unit.up.load(up, block * BANDS + i / RUNS, rows, i % RUNS);
        };
        stream<A, BANDS * RUNS, Unit>(load, ready, [&](const Unit &unit, u32 i) {
            auto into = [&](int first) {
                return
                    [=](int at, float y) { Sums::put(first + i / RUNS * EACH + at, i % RUNS, y); };
            };
            unit.run.template multiply<In>(i % RUNS, into(0));
            if constexpr (GATED) unit.up.template multiply<In>(i % RUNS, into(OUTPUTS));
        });
    }
};

template <class A, class P, class UP, int R, int BANDS, class Weight, class Up>
DEVICE Bands<A, P, UP, R, BANDS, Weight, Up> bands_of(Weight, Up) {
    return {};
}
