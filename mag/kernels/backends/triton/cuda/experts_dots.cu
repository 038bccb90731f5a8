// One of the two products of routed experts, for a few tokens. Each token reads its own experts.
//
// In the first, a block takes one band for one (token, rank) pair. In the second, a token's experts
// side by side make one long band, so their sum needs no further pass.
#include "dots.cuh"

template <class A> DEVICE void hidden_rows(const A &a) {
    constexpr int RUNS = cdiv(A::P::TILES, 4), ROUND = A::WARPS * A::DEPTH;
    constexpr bool GATED = GIVEN(a.up);
    using Run = QuantisedRun<typename A::P>;
    using Sums = WarpSums<A::WARPS>;
    await_inputs();
    launch_dependents();  // so that the second product may read the routing as soon as it starts
    const int band = block_x(), pair = block_y(), expert = a.ids[pair], warp = warp_index();
    if (expert < 0) return;
    float y[2][1][2] = {};
    ROLLED for (int first = 0; first < RUNS; first += ROUND) {
        Run runs[A::DEPTH];
        QuantisedRun<typename A::UP> ups[A::DEPTH];
        RunInputs inputs[A::DEPTH][1];
        UNROLL for (int i = 0; i < A::DEPTH; i++) {
            const int run = first + warp * A::DEPTH + i,
                      own = RUNS % ROUND ? least(run, RUNS - 1) : run;
            runs[i].load(expert_at<typename A::P>(a, a.weight, expert), band, 0, own);
            if constexpr (GATED)
                ups[i].load(expert_at<typename A::UP>(a, a.up, expert), band, 0, own);
            inputs[i][0].load(a.x + pair / A::ACTIVE * A::P::COLUMNS, run, A::P::COLUMNS);
        }
        UNROLL for (int i = 0; i < A::DEPTH; i++) {
            runs[i].add(y[0], inputs[i]);
            if constexpr (GATED) ups[i].add(y[1], inputs[i]);
        }
    }
    UNROLL for (int side = 0; side <= GATED; side++)
        Run::reduce(y[side][0], [&](int i, float sum) { Sums::put(16 * side + i, sum); });
    sync_block();
    const int i = thread_index(), column = 16 * band + i;
    if (i < 16 && column < a.width)
        store(a.out + pair * a.width + column,
              A::ACTIVATION::of(Sums::total(i)) * (GATED ? Sums::total(16 + i) : 1));
}

template <class A> DEVICE void summed_rows(const A &a) {
    constexpr int EACH = cdiv(A::P::TILES, 4), RUNS = A::ACTIVE * EACH, ROUND = A::WARPS * A::DEPTH;
    using Run = QuantisedRun<typename A::P>;
    using Sums = WarpSums<A::WARPS>;
    const int band = block_x(), row = block_y(), warp = warp_index(),
              column = 16 * band + thread_index();
    const bool writes = thread_index() < 16 && column < a.width;
    float y[1][2] = {}, base = 0;
    ROLLED for (int first = 0; first < RUNS; first += ROUND) {
        Run runs[A::DEPTH];
        RunInputs inputs[A::DEPTH][1];
        int experts[A::DEPTH];
        float shares[A::DEPTH];
        auto run = [&](int i) { return first + warp * A::DEPTH + i; };
        auto pair = [&](int i) { return row * A::ACTIVE + least(run(i) / EACH, A::ACTIVE - 1); };
        UNROLL for (int i = 0; i < A::DEPTH; i++)
            experts[i] = a.ids[pair(i)], shares[i] = a.weights[pair(i)];
        if (experts[0] < 0) return await_inputs();  // padding, for all of the row's pairs
        UNROLL for (int i = 0; i < A::DEPTH; i++)
            runs[i].load(expert_at<typename A::P>(a, a.weight, experts[i]), band, 0, run(i) % EACH);
        if (first == 0) {
            await_inputs();
            launch_dependents();
            if constexpr (GIVEN(a.residual))
                if (writes) base = widened(a.residual[row * a.width + column]);
        }
        UNROLL for (int i = 0; i < A::DEPTH; i++)
            inputs[i][0].load(a.x + pair(i) * A::P::COLUMNS, run(i) % EACH,
                              run(i) < RUNS ? A::P::COLUMNS : 0);
        UNROLL for (int i = 0; i < A::DEPTH; i++) {
            float own[1][2] = {};
            runs[i].add(own, inputs[i]);
            y[0][0] += own[0][0] * shares[i], y[0][1] += own[0][1] * shares[i];
        }
    }
    Run::reduce(y[0], Sums::put);
    sync_block();
    if (writes) store(a.out + row * a.width + column, base + Sums::total(thread_index()) * a.scale);
}

template <class A> DEVICE void run(const A &a) {
    if constexpr (A::FIRST) hidden_rows(a);
    else summed_rows(a);
}
