// One of the two products of routed experts. A block takes some bands of one expert, for up to N of
// the (token, rank) pairs that chose it. So an expert is read once, however many tokens chose it.
#include "product.cuh"

// The block's pairs are listed behind the ring.
template <class A> struct PairRows {
    int first_column;  // of the expert's, in the epilogue's weights
    static DEVICE u32 at(int i) { return shared_base() + A::TILING::BYTES + 4 * i; }
    DEVICE int output(int i) const { return load_shared<1>(at(i))[0]; }
    DEVICE int input(int i) const { return output(i) / A::SHARE; }
};

struct Work {
    int expert, count;
};

// Few pairs need no sorting. The block of an expert's first pair takes it and the next N - 1, and
// the blocks of those have nothing to do.
template <class A> DEVICE Work find_pairs(const A &a) {
    constexpr int N = A::TILING::ROWS, RUNS = cdiv(A::PAIRS, 32);
    const int lane = lane_index(), own = block_y(), expert = a.ids[own];
    int ids[RUNS], before = 0, count = 0;
    UNROLL for (int run = 0; run < RUNS; run++)
        ids[run] = 32 * run + lane < A::PAIRS ? a.ids[32 * run + lane] : -1;
    UNROLL for (int run = 0; run < RUNS; run++) {
        const int pair = 32 * run + lane;
        const bool later = ids[run] == expert && pair >= own;
        const u32 found = ballot(later);
        const int place = count + count_bits(found & ((1u << lane) - 1));
        if (later && place < N) store_shared(PairRows<A>::at(place), pair);
        before += count_bits(ballot(ids[run] == expert && pair < own));
        count += count_bits(found);
    }
    return {expert, expert < 0 || before % N ? 0 : least(count, N)};
}

// From the tables of `moe/grouped.py`.
template <class A> DEVICE Work listed_pairs(const A &a) {
    const Words<4> tile = ((const Words<4> *)a.tiles)[block_y()];
    const int expert = tile[0], count = least(int(tile[2]), A::TILING::ROWS);
    for (int i = thread_index(); i < count; i += 32 * A::TILING::WARPS)
        store_shared(PairRows<A>::at(i), a.lists[expert * a.rows + tile[1] + i]);
    return {expert, count};
}

// The first product waits for the routing. The second starts after that wait, and so is EARLY.
template <class A> DEVICE void run(const A &a) {
    using T = typename A::TILING;
    if constexpr (!A::EARLY) {
        await_inputs();
        launch_dependents();
    }
    Work work;
    if constexpr (GIVEN(a.tiles)) work = listed_pairs(a);
    else if (warp_index() == 0) work = find_pairs(a);
    if constexpr (!GIVEN(a.tiles)) {
        const u32 found = PairRows<A>::at(T::ROWS);
        if (thread_index() == 0) store_shared(found, Words<4>{u32(work.expert), u32(work.count)});
        sync_block();
        work = {int(load_shared<2>(found)[0]), int(load_shared<2>(found)[1])};
    } else sync_block();
    if (work.count > 0) {
        sized_product<T, A::EARLY>(typename A::SIZES{}, work.count, a.gemm,
                                   expert_at<typename T::P>(a, a.weight, work.expert),
                                   expert_at<typename T::UP>(a, a.up, work.expert), a.x,
                                   block_x() / T::SPLIT, PairRows<A>{work.expert * a.gemm.width});
    } else if (block_x() + block_y() == 0) await_inputs();  // see `linear_product.cu`
}
