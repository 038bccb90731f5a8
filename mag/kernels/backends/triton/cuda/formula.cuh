// What the code that `core/cuda_source.py` generates from a formula calls, and its operands.
//
// F is such code. An operand has its pointer `at`, its REGISTER, its PERIOD, whether it is a
// WEIGHT, and the further `operands`.
#pragma once
#include "common.cuh"

namespace functions {
DEVICE float add(float x, float y) { return x + y; }
DEVICE float subtract(float x, float y) { return x - y; }
DEVICE float multiply(float x, float y) { return x * y; }
DEVICE float divide(float x, float y) { return x / y; }
DEVICE float maximum(float x, float y) { return x > y || x != x ? x : y; }
DEVICE float minimum(float x, float y) { return x < y || x != x ? x : y; }
DEVICE float exp(float x, float) { return power_of_2(1.44269504f * x); }
DEVICE float sigmoid(float x, float) { return ::sigmoid(x); }
DEVICE float rsqrt(float x, float) { return inverse_root(x); }
}  // namespace functions

// Calls `body` with each weight, or else each value, of something that has `operands`.
template <bool WEIGHTS, class Owner, class Body>
DEVICE void each_operand(const Owner &o, Body body) {
    if constexpr (GIVEN(o.operands)) {
        if constexpr (decltype(o.operands)::WEIGHT == WEIGHTS) body(o.operands);
        each_operand<WEIGHTS>(o.operands, body);
    }
}

// An epilogue's operands for one output.
template <class F> struct Finisher {
    float registers[F::OPERANDS] = {};

    template <bool WEIGHTS, class Owner>
    DEVICE void load(const Owner &owner, int row, int column, int width, bool real) {
        each_operand<WEIGHTS>(owner, [&]<class O>(const O &operand) {
            const i64 at = O::PERIOD == 1 ? row * !WEIGHTS
                           : O::PERIOD    ? column % most(O::PERIOD, 1)
                                          : i64(row * !WEIGHTS) * width + column;
            if (real) registers[O::REGISTER] = widened(operand.at[at]);
        });
    }

    DEVICE float result(float product, float up = 0) {
        float y;
        registers[0] = product, registers[1] = up;
        F::of(registers, &y, Nothing{});
        return y;
    }
};
