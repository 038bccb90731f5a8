// A warp chooses a row's experts, as `rows/routing.py` does. A lane ends with the one of its rank.
#pragma once
#include "common.cuh"

template <class A, class Route>
DEVICE void choose_experts(const A &a, const Route &route, int row) {
    constexpr int RUNS = cdiv(Route::EXPERTS, 32), HIGHEST = 0x7FFFFFFF, LOWEST = -HIGHEST - 1;
    const int lane = lane_index();
    const bool real =
        row % route.tokens < a.batch[row / route.tokens * A::BATCH::FIELDS + A::BATCH::COUNT];
    auto expert = [&](int run) { return least(32 * run + lane, Route::EXPERTS - 1); };
    auto score = [&](int of) {
        const float logit = widened(route.logits[row * Route::EXPERTS + of]);
        return Route::SIGMOID ? sigmoid(logit) : logit;
    };
    float biases[RUNS] = {};
    if constexpr (GIVEN(route.bias))
        UNROLL for (int run = 0; run < RUNS; run++) biases[run] = route.bias[expert(run)];
    await_inputs();
    launch_dependents();
    int keys[RUNS], chosen = 0;  // they sort as the scores do, with a NaN on top
    UNROLL for (int run = 0; run < RUNS; run++) {
        const float x = score(expert(run)) + biases[run];
        const int bits = as_word(x), key = x == x ? bits ^ (bits >> 31 & HIGHEST) : HIGHEST;
        keys[run] = 32 * run + lane < Route::EXPERTS ? key : LOWEST;
    }
    ROLLED for (int rank = 0; rank < Route::ACTIVE; rank++) {
        int own = keys[0], owner = lane;
        UNROLL for (int run = 1; run < RUNS; run++)
            if (keys[run] > own) own = keys[run], owner = 32 * run + lane;
        const int top = warp_max(own), winner = -warp_max(own == top ? -owner : LOWEST);
        if (lane == rank) chosen = winner;
        UNROLL for (int run = 0; run < RUNS; run++)
            if (32 * run + lane == winner) keys[run] = LOWEST;
    }
    float share = score(chosen), factor = route.scale;
    if constexpr (GIVEN(route.gains)) factor *= route.gains[chosen];
    if constexpr (!Route::SIGMOID)
        share = power_of_2(1.44269504f * (share - as_float(first_lane(as_word(share)))));
    const float total = warp_sum(lane < Route::ACTIVE ? share : 0) + route.eps;
    if (lane < Route::ACTIVE) {
        route.ids[row * Route::ACTIVE + lane] = real ? chosen : -1;
        route.weights[row * Route::ACTIVE + lane] = share / total * factor;
    }
}
