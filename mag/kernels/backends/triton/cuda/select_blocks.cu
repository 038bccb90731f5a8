// The indexer's choice for one row of a short step, as `choose_blocks` of `attention/indexer.py`.
//
// A radix select finds the bar that COUNT scores reach, 11 bits at a time. No score is negative,
// so their bits sort as they do. A warp reads adjacent scores, and so lists them in order.
#include "common.cuh"

template <class A> struct Selection {
    static constexpr int BINS = 2048, OWN = BINS / THREADS, INFINITE = 0x7F800000, AT_ONCE = 6;
    // Words of shared memory, behind the bins.
    static constexpr int TOTALS = BINS, DIGIT = TOTALS + 64, NEEDED = DIGIT + 1, BROKEN = DIGIT + 2;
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

    // Calls `body` with the lane's blocks and their scores' bits, which are -1 past the end.
    template <class Body> DEVICE void each(Body body) const {
        const int span = 32 * cdiv(whole, THREADS), begin = warp_index() * span;
        const int end = least(begin + span, whole);
        ROLLED for (int first = begin; first < end; first += 32 * AT_ONCE) {
            int bits[AT_ONCE];
            const int block = first + lane_index();
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                bits[i] = block + 32 * i < end ? as_word(scores[block + 32 * i]) & 0x7FFFFFFF : -1;
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                body(block + 32 * i, bits[i]);
        }
    }

    static DEVICE void publish(int which, int total) {
        if (lane_index() == 31) store_shared(at(TOTALS + 32 * which + thread_index() / 32), total);
    }
    static DEVICE int of_earlier_warps(int which) {
        const bool earlier = lane_index() < warp_index();
        return warp_total(earlier ? word(TOTALS + 32 * which + lane_index()) : 0);
    }

    // The bar's bits from KNOWN up are settled. This settles those from SHIFT up.
    template <int KNOWN, int SHIFT> DEVICE void narrow() {
        each([&](int, int bits) {
            if (bits >> KNOWN == bar >> KNOWN) count_shared(at(bits >> SHIFT & BINS - 1));
            if (KNOWN == 31 && bits >= INFINITE) store_shared(at(BROKEN), 1);
        });
        sync_block();
        const int highest = BINS - 1 - OWN * thread_index();
        int counts[OWN], own = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            own += counts[i] = word(highest - i);
            store_shared(at(highest - i), 0);
        }
        int above = own;
        UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
            const int earlier = from_lane(above, most(lane_index() - lanes, 0));
            if (lane_index() >= lanes) above += earlier;
        }
        publish(0, above);
        sync_block();
        above += of_earlier_warps(0) - own;
        UNROLL for (int i = 0; i < OWN; above += counts[i++])
            if (above < needed && needed <= above + counts[i])
                store_shared(at(DIGIT), highest - i), store_shared(at(NEEDED), needed - above);
        sync_block();
        bar |= word(DIGIT) << SHIFT, needed = word(NEEDED);
    }

    // All above the bar, and the first `needed` that are level with it.
    DEVICE void list(int *chosen) const {
        int above = 0, level = 0;
        each([&](int, int bits) { above += bits > bar, level += bits == bar; });
        publish(0, warp_total(above)), publish(1, warp_total(level));
        sync_block();
        above = of_earlier_warps(0), level = of_earlier_warps(1);
        const u32 earlier = (1u << lane_index()) - 1;
        each([&](int block, int bits) {
            const u32 aboves = ballot(bits > bar), levels = ballot(bits == bar);
            const int tied = level + count_bits(levels & earlier);
            if (bits > bar || (bits == bar && tied < needed))
                chosen[above + count_bits(aboves & earlier) + least(tied, needed)] = block;
            above += count_bits(aboves), level += count_bits(levels);
        });
    }
};

template <class A> DEVICE void run(const A &a) {
    using S = Selection<A>;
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
    if (row.whole > A::COUNT) row.template narrow<31, 20>();
    if (const bool broken = S::word(S::BROKEN); broken || row.whole <= A::COUNT) {
        for (int i = thread_index(); i < A::COUNT; i += THREADS)
            chosen[i] = broken ? A::NOT_FINITE : i < row.whole ? i : A::NOTHING;
        return;
    }
    row.template narrow<20, 9>();
    row.template narrow<9, 0>();
    row.list(chosen);
}
