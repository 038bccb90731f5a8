// The indexer's choice for one row of a short step, as `choose_blocks` of `attention/indexer.py`.
//
// A radix select finds the bar that COUNT scores reach, 11 bits at a time. No score is negative,
// so their bits sort as they do. One processor does all of it, so instructions are what counts.
#include "common.cuh"

template <class A> struct Selection {
    static constexpr int BINS = 2048, OWN = BINS / THREADS, FIRST_INFINITE = 0x7F8;
    // Words of shared memory, behind the bins.
    enum { TOTALS = BINS, DIGIT = TOTALS + 64, NEEDED, AGREEING, BROKEN };
    const float *scores;
    int whole, bar = 0, needed = A::COUNT;  // of the scores that agree with `bar` so far

    static DEVICE u32 at(int word) { return shared_base() + 4 * word; }
    static DEVICE int word(int which) { return load_shared<1>(at(which))[0]; }
    static DEVICE void clear() {
        UNROLL for (int i = 0; i < OWN; i++)
            store_shared(at(i * THREADS + thread_index()), 0);
        store_shared(at(BROKEN), 0);
        sync_block();
    }

    // Calls `body` with the first of four blocks, and their scores. A warp's blocks are adjacent.
    // Those past the end score 0, and are never chosen, since the earlier block wins a tie.
    template <class Body> DEVICE void each(Body body) const {
        const int span = 128 * cdiv(whole, 4 * THREADS), begin = warp_index() * span;
        const int end = least(begin + span, whole), last = (whole - 1) / 4;
        auto load = [&](int at) { return ((const Words<4> *)scores)[least(at / 4, last)]; };
        Words<4> next = load(begin + 4 * lane_index());
        ROLLED for (int first = begin; first < end; first += 128) {
            const int block = first + 4 * lane_index();
            Words<4> four = next;
            next = load(block + 128);
            if (first + 128 > end)
                UNROLL for (int i = 0; i < 4; i++) four[i] = block + i < end ? four[i] : 0;
            body(block, four);
        }
    }

    static DEVICE int up_to_own_lane(int x) {
        UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
            const int earlier = from_lane(x, lane_index() - lanes & 31);
            if (lane_index() >= lanes) x += earlier;
        }
        return x;
    }
    static DEVICE void publish(int which, int total) {
        if (lane_index() == 31) store_shared(at(TOTALS + 32 * which + thread_index() / 32), total);
    }
    static DEVICE int of_earlier_warps(int which) {
        const bool earlier = lane_index() < thread_index() / 32;
        return warp_total(earlier ? word(TOTALS + 32 * which + lane_index()) : 0);
    }

    // The bar's bits in SETTLED are known. This finds the 11 from SHIFT up. It is true if all that
    // then agree with the bar are needed.
    template <u32 SETTLED, int SHIFT> DEVICE bool narrow() {
        each([&](int, Words<4> four) {
            UNROLL for (int i = 0; i < 4; i++)
                if (!((four[i] ^ bar) & SETTLED)) count_shared(at(four[i] >> SHIFT & BINS - 1));
        });
        sync_block();
        const int highest = BINS - 1 - OWN * thread_index();
        int counts[OWN], own = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            own += counts[i] = word(highest - i);
            store_shared(at(highest - i), 0);
        }
        if (!SETTLED && own && highest >= FIRST_INFINITE) store_shared(at(BROKEN), 1);
        int above = up_to_own_lane(own);
        publish(0, above);
        sync_block();
        above += of_earlier_warps(0) - own;
        if (above < needed && needed <= above + own)
            UNROLL for (int i = 0; i < OWN; above += counts[i++])
                if (above < needed) {
                    store_shared(at(DIGIT), highest - i), store_shared(at(NEEDED), needed - above);
                    store_shared(at(AGREEING), counts[i]);
                }
        sync_block();
        bar |= word(DIGIT) << SHIFT, needed = word(NEEDED);
        return needed == word(AGREEING);
    }

    // All above the bar, and the first `needed` that are level with it.
    DEVICE void list(int *chosen) const {
        auto over = [&](u32 bits) { return as_float(bits) > as_float(bar); };
        auto tied = [&](u32 bits) { return as_float(bits) == as_float(bar); };
        int above = 0, level = 0;
        each([&](int, Words<4> four) {
            UNROLL for (int i = 0; i < 4; i++) above += over(four[i]), level += tied(four[i]);
        });
        publish(0, warp_total(above)), publish(1, warp_total(level));
        sync_block();
        above = of_earlier_warps(0), level = of_earlier_warps(1);
        each([&](int block, Words<4> four) {
            int own = 0;  // both counts, 8 bits each
            UNROLL for (int i = 0; i < 4; i++) own += over(four[i]) + 256 * tied(four[i]);
            const int both = up_to_own_lane(own), all = from_lane(both, 31);
            int ties = level + (both - own >> 8);
            int *to = chosen + above + (both - own & 255) + least(ties, needed);
            UNROLL for (int i = 0; i < 4; i++)
                if (over(four[i]) || (tied(four[i]) && ties++ < needed)) *to++ = block + i;
            above += all & 255, level += all >> 8;
        });
    }
};

template <class A> DEVICE void run(const A &a) {
    using S = Selection<A>;
    static_assert((S::BINS - S::FIRST_INFINITE) % S::OWN == 0);
    const int tiles = cdiv(a.tokens, A::BT), tile = a.skipped + block_x() / A::KEPT;
    const int session = tile / tiles, token = tile % tiles * A::BT + block_x() % A::KEPT;
    const int *own = a.batch + session * A::BATCH::FIELDS;
    const bool real = token < own[A::BATCH::COUNT];
    S row{a.scores + block_x() * a.capacity, (own[A::BATCH::START] + token + 1) / A::SIZE};
    S::clear();
    await_inputs();
    launch_dependents();
    if (!real) return;
    int *chosen = a.out + (session * a.tokens + token) * A::COUNT;
    if (row.whole > A::COUNT) row.template narrow<0, 20>();
    if (const bool broken = S::word(S::BROKEN); broken || row.whole <= A::COUNT) {
        for (int i = thread_index(); i < A::COUNT; i += THREADS)
            chosen[i] = broken ? A::NOT_FINITE : i < row.whole ? i : A::NOTHING;
        return;
    }
    if (!row.template narrow<0x7FF00000, 9>()) row.template narrow<0x7FFFFE00, 0>();
    row.list(chosen);
}
