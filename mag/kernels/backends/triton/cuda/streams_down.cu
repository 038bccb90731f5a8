// The first half of `gemm/hyper_connection.py`. A block adds to one stream and normalises it, a
// chunk to a thread. It then multiplies that by one band of `down`, or of `inject`.
#include "dots.cuh"

template <class A> using Stream = Staged<1, A::WIDTH / 256>;

template <class A> DEVICE void stage_stream(const A &a) {
    const int stream = block_y(), column = 8 * thread_index(), at = stream * A::WIDTH + column;
    Chunk<float> gains, before;
    decltype(chunk_of(a.x)) x;
    gains.load(a.gains + at);
    await_inputs();
    launch_dependents();
    before.load(a.streams + at), x.load(a.x + column);
    const float share = a.shares[stream];
    float y[8], squares = 0;
    UNROLL for (int i = 0; i < 8; i++)
        y[i] = before[i] + share * x[i], squares += y[i] * y[i];
    squares = warp_sum(squares);
    const u32 sums = shared_base() + Stream<A>::BYTES;
    if (lane_index() == 0) store_shared(sums + thread_index() / 32 * 4, as_word(squares));
    sync_block();
    const float factor = inverse_root(shared_sum<THREADS / 32>(sums) * (1.f / A::WIDTH) + a.eps);
    Words<4> normed, after[2];
    UNROLL for (int i = 0; i < 8; i += 2) {
        normed[i / 2] = finite_pair(y[i] * factor * gains[i], y[i + 1] * factor * gains[i + 1]);
        after[i / 4][i % 4] = as_word(y[i]), after[i / 4][i % 4 + 1] = as_word(y[i + 1]);
    }
    store_shared(Stream<A>::at(0, thread_index()), normed);
    if (block_x() == 0) {
        *(Words<4> *)(a.normed + at) = normed;
        ((Words<4> *)(a.added + at))[0] = after[0], ((Words<4> *)(a.added + at))[1] = after[1];
    }
    sync_block();
}

template <class P, class A, class Weight>
DEVICE void multiply(const A &a, Weight weight, int rows, int band, float *parts) {
    constexpr int RUNS = A::WIDTH / 256;
    using Sums = RunSums<Stream<A>, RUNS>;
    const int warp = warp_index();
    auto run = run_of<P, 1>(weight);
    run.load(weight, band, rows, block_y() * RUNS + warp);
    stage_stream(a);
    run.template multiply<Stream<A>>(warp, [&](int at, float y) { Sums::put(at, warp, y); });
    sync_block();
    if (const int row = band * run.ROWS + thread_index(); thread_index() < run.ROWS && row < rows)
        parts[block_y() * rows + row] = Sums::total(thread_index());
}

template <class A> DEVICE void run(const A &a) {
    if (block_x() < a.bands) multiply<typename A::DOWN>(a, a.down, A::RANK, block_x(), a.low_parts);
    else if constexpr (GIVEN(a.inject))
        multiply<typename A::INJECT>(a, a.inject, A::COUNT, block_x() - a.bands, a.share_parts);
}
