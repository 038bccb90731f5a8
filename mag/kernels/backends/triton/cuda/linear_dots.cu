// All the GEMMs of a `Linear` for one, two or four rows, with its prologue and its routing.
#include "dots.cuh"
#include "prologue.cuh"
#include "route.cuh"

template <class Part, class A, class Gemm>
DEVICE void multiply(const A &a, const Gemm &gemm, int block) {
    using B = decltype(bands_of<A, typename Part::P, typename Part::UP, A::ROWS, Part::BANDS>(
        gemm.weight, gemm.up));
    const int column = B::column(block);
    const bool writes = thread_index() < B::OUTPUTS && column < gemm.width;
    Finisher<typename Gemm::EPILOGUE> finisher;
    auto await = [&] {
        finisher.template load<true>(gemm, 0, column, gemm.width, writes);
        await_inputs();
        launch_dependents();
        finisher.template load<false>(gemm, B::row(), column, gemm.width, writes);
    };
    B::multiply(gemm.weight, gemm.up, gemm.width, block, [&] {
        if constexpr (GIVEN(a.x)) {
            await();
            B::In::template copy<A::WARPS>(a.x, [&](int row, int chunk) {
                return 8 * chunk < A::COLUMNS ? a.x + row * A::COLUMNS + 8 * chunk : nullptr;
            });
        } else {
            Prologue<A, typename B::In> prologue;
            prologue.template load<true>(a);
            await();
            prologue.stage(a);
        }
    });
    if (writes)
        store(gemm.out + B::row() * gemm.width + column, finisher.result(B::sum(), B::up_sum()));
}

// The blocks before FIRST route.
template <class A> DEVICE void run(const A &a) {
    if constexpr (GIVEN(a.route))
        if (block_x() < A::FIRST) {
            if (warp_index() == 0) choose_experts(a, a.route, block_x());
            return;
        }
    with_gemm(a.parts, block_x() - A::FIRST, [&](auto *part, const auto &gemm, int block) {
        multiply<typename Pointee<decltype(part)>::Type>(a, gemm, block);
    });
}
