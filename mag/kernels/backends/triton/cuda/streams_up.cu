// The second half of `gemm/hyper_connection.py`. A block takes the same band of `up` in each
// stream, a run to a warp, and so can take the mean of the gated streams.
#include "dots.cuh"
#include "formula.cuh"

// One of ROWS results of the first half, from each stream's part of it.
template <class A, class F, int ROWS> DEVICE float finished(const float *parts, int row) {
    float sum = 0;
    UNROLL for (int stream = 0; stream < A::COUNT; stream++)
        sum += parts[stream * ROWS + row];
    return Finisher<F>{}.result(sum);
}

template <class A> DEVICE void run(const A &a) {
    constexpr int RUNS = cdiv(A::RANK, 256);
    using In = Staged<1, RUNS>;
    using Sums = RunSums<In, RUNS>;
    auto run = run_of<typename A::UP, 1>(a.up);
    constexpr int ROWS = run.ROWS, EVERY = A::COUNT * A::WIDTH;
    const int warp = warp_index(), own = thread_index(), column = block_x() * ROWS + own;
    run.load(a.up, warp / RUNS * (A::WIDTH / ROWS) + block_x(), EVERY, warp % RUNS);
    await_inputs();
    launch_dependents();
    Finisher<typename A::EPILOGUE> gates[A::COUNT];
    UNROLL for (int stream = 0; stream < A::COUNT; stream++)
        gates[stream].template load<false>(a, 0, stream * A::WIDTH + column, EVERY, own < ROWS);
    UNROLL for (int first = 0; first < 128 * RUNS; first += THREADS)
        if (const int pair = first + own; pair < 128 * RUNS) {
            float low[2] = {};
            if (2 * pair < A::RANK)
                UNROLL for (int i = 0; i < 2; i++)
                    low[i] = finished<A, typename A::LOW, A::RANK>(a.low_parts, 2 * pair + i);
            store_shared(In::at(0, pair / 4) + pair % 4 * 4, finite_pair(low[0], low[1]));
        }
    sync_block();
    run.template multiply<In>(warp % RUNS, [&](int at, float y) {
        Sums::put(warp / RUNS * ROWS + at, warp % RUNS, y);
    });
    sync_block();
    if (own < ROWS) {
        float total = 0;
        UNROLL for (int stream = 0; stream < A::COUNT; stream++)
            total += gates[stream].result(Sums::total(stream * ROWS + own));
        store(a.out + column, total * (1.f / A::COUNT));
    }
    if constexpr (GIVEN(a.shares))
        if (const int stream = THREADS - 1 - own; block_x() == 0 && stream < A::COUNT)
            a.shares[stream] = finished<A, typename A::SHARE, A::COUNT>(a.share_parts, stream);
}
