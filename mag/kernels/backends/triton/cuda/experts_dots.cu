// One of the two products of routed experts, for a few tokens. Each token reads its own experts.
//
// In the first, a block takes some bands for one (token, rank) pair. In the second, a token's
// experts side by side make long bands, so their sum needs no further pass.
#include "dots.cuh"
#include "formula.cuh"

template <class A> DEVICE void hidden_rows(const A &a) {
    using P = typename A::P;
    using UP = typename A::UP;
    using B = decltype(bands_of<A, P, UP, 1, A::BANDS>(a.weight, a.up));
    await_inputs();
    launch_dependents();  // so that the second product may read the routing as soon as it starts
    const int pair = block_y(), expert = a.ids[pair], column = B::column(block_x());
    if (expert < 0) return;
    const bool writes = thread_index() < B::OUTPUTS && column < a.width;
    Finisher<typename A::EPILOGUE> finisher;
    finisher.template load<true>(a, 0, expert * a.width + column, 0, writes);
    B::multiply(expert_at<P>(a, a.weight, expert), expert_at<UP>(a, a.up, expert), a.width,
                block_x(), [&] {
                    const half *x = a.x + pair / A::ACTIVE * P::COLUMNS;
                    B::In::template copy<A::WARPS>(x, [&](int, int chunk) {
                        return 8 * chunk < P::COLUMNS ? x + 8 * chunk : nullptr;
                    });
                });
    if (writes) store(a.out + pair * a.width + column, finisher.result(B::sum(), B::up_sum()));
}

template <class A> DEVICE void summed_rows(const A &a) {
    using P = typename A::P;
    constexpr int EACH = cdiv(P::TILES, 4), RUNS = A::ACTIVE * EACH;
    using Run = QuantisedRun<P, 1>;
    using In = Staged<1, RUNS>;
    using Sums = RunSums<In, RUNS>;
    const int row = block_y(), band = block_x() * A::BANDS, column = 16 * band + thread_index();
    const bool writes = thread_index() < 16 * A::BANDS && column < a.width;
    const int pair = row * A::ACTIVE + least(lane_index(), A::ACTIVE - 1), expert = a.ids[pair];
    const u32 share = as_word(a.weights[pair]);
    if (first_lane(expert) < 0) return await_inputs();  // padding, for all of the row's pairs
    Finisher<typename A::EPILOGUE> finisher;
    [[maybe_unused]] float bias = 0;
    if constexpr (GIVEN(a.bias))
        UNROLL for (int rank = 0; rank < A::ACTIVE; rank++) {
            const int own = from_lane(expert, rank);
            const float factor = as_float(from_lane(share, rank));
            if (writes) bias += factor * a.bias[own * a.width + column];
        }
    auto load = [&](Run &run, u32 i) {
        const int own = from_lane(expert, i % RUNS / EACH);
        run.load(expert_at<P>(a, a.weight, own), band + i / RUNS, a.width, i % EACH);
    };
    auto ready = [&] {
        await_inputs();
        launch_dependents();
        finisher.template load<false>(a, row, column, a.width, writes);
        const half *x = a.x + row * A::ACTIVE * P::COLUMNS;
        In::template copy<A::WARPS>(x, [&](int, u32 chunk) {
            const int rank = chunk / (32 * EACH), at = chunk % (32 * EACH) * 8;
            return at < P::COLUMNS ? x + rank * P::COLUMNS + at : nullptr;
        });
    };
    stream<A, A::BANDS * RUNS, Run>(load, ready, [&](const Run &run, u32 i) {
        const float factor = as_float(from_lane(share, i % RUNS / EACH));
        run.template multiply<In>(i % RUNS, [&](int at, float y) {
            Sums::put(i / RUNS * 16 + at, i % RUNS, y * factor);
        });
    });
    if (!writes) return;
    float total = Sums::total(thread_index());
    if constexpr (GIVEN(a.bias)) total += bias;
    store(a.out + row * a.width + column, finisher.result(total));
}

template <class A> DEVICE void run(const A &a) {
    if constexpr (A::FIRST) hidden_rows(a);
    else summed_rows(a);
}
