// Flash attention over quantised pages, in the manner of FlashAttention-3. A block takes one item
// of `attention/work.py`: a tile of queries against a run of pages.
//
// Two warpgroups bring each page into shared memory: they decode it, unless `expand_pages.cu` has.
// The others take 64 queries each, and work out a page's softmax while the tensor cores multiply
// the page before by its values.
#include "expanded.cuh"

// Scores may pass the running top by so much, in powers of two, before the sums are scaled down.
constexpr float SLACK = 6;

constexpr int PRODUCERS = 256, PRODUCER_WARPS = PRODUCERS / 32;

// A producer's part of a page's keys or values. H is a `HeadLayout`. Eight neighbouring threads
// take a few tokens, each from another block, and so meet in no bank when they read or write.
template <class H> struct Codes {
    static constexpr int CHUNKS = 16 / H::BITS, BLOCKS = H::DIM / 64;  // chunks in a thread's run
    static constexpr int TOKENS = PRODUCERS / 8 / BLOCKS * CHUNKS, TURNS = cdiv(PAGE, TOKENS);
    u32 scales[TURNS];

    static DEVICE int token() {
        return (thread_index() / (8 * BLOCKS) * CHUNKS + thread_index() % 8 / (8 / CHUNKS)) % PAGE;
    }
    static DEVICE int chunk() {
        return (thread_index() / 8 + token() % CHUNKS) % BLOCKS * 8 +
               thread_index() % (8 / CHUNKS) * CHUNKS;
    }

    static DEVICE int scale_at(int turn) {
        return H::SCALES_AT + (token() + turn * TOKENS) * H::SCALE_STRIDE + chunk() / 4;
    }

    // Tokens from `written` on may hold any bits, and become zeros.
    DEVICE void expand(u32 stage, u32 head, int written) const {
        const u32 codes = head + 4 * token() * H::CODE_STRIDE + chunk() / CHUNKS * 16;
        Words<4> following = load_shared<4>(codes);
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const Words<4> run = following;
            if (turn + 1 < TURNS)
                following = load_shared<4>(codes + 4 * (turn + 1) * TOKENS * H::CODE_STRIDE);
            const bool real = token() < written - turn * TOKENS;
            unrolled<CHUNKS>([&](auto c) {
                constexpr int C = decltype(c)::value;
                const u32 at = chunk() / 8 * BLOCK_BYTES + swizzled(token(), chunk() + C);
                store_shared(stage + at + turn * TOKENS * 128,
                             decoded_chunk<C, H::BITS>(run.words, scales[turn], real));
            });
        }
    }
};

template <class A> struct Attention : Item<A> {
    using B = typename A::BATCH;
    using I = Item<A>;
    using I::a, I::own, I::session, I::kv_head, I::tile, I::splits, I::begin, I::end, I::pages;
    static constexpr int DIM = A::KEYS::DIM, BYTES = DIM / 64 * BLOCK_BYTES, BM = 64 * A::CONSUMERS;
    static constexpr int WINDOW = A::REACH::WINDOW;
    enum Kind { KEY, VALUE };

    // Shared memory holds the queries, two stages each of keys and of values, one page's codes, and
    // the barriers. The keys' scales are with their codes. There is no room for the values'.
    static constexpr int KEY_BYTES = A::KEYS::SIZE, VALUE_BYTES = 4 * A::VALUES::SCALES_AT;
    using Keys = Codes<typename A::KEYS>;
    using Values = Codes<typename A::VALUES>;
    static DEVICE u32 stage(Kind kind, int page) {
        return shared_base() + (A::CONSUMERS + 2 * kind + page % 2) * BYTES;
    }
    static DEVICE u32 codes(Kind kind) {
        return shared_base() + (A::CONSUMERS + 4) * BYTES + kind * KEY_BYTES;
    }
    static DEVICE u32 arrived(Kind kind) { return codes(VALUE) + VALUE_BYTES + 8 * kind; }
    static DEVICE u32 full(Kind kind, int page) {
        return arrived(KEY) + 16 + (2 * kind + page % 2) * 16;
    }
    static DEVICE u32 empty(Kind kind, int page) { return full(kind, page) + 8; }

    // Without the pages that none of its queries sees.
    DEVICE bool find_item() {
        if (!I::find()) return false;
        if constexpr (A::CAUSAL)
            end = least(end, own[B::START] + (tile * BM + BM - 1) / A::GROUP + 1);
        if constexpr (WINDOW > 0)
            begin = most(begin, (own[B::START] + tile * BM / A::GROUP - WINDOW + 1) / PAGE * PAGE);
        return true;
    }

    // Brings the item's pages that are expanded, a part with each warp. Returns their number.
    DEVICE int copy_expanded() const {
        if constexpr (!GIVEN(a.expanded)) return 0;
        else {
            constexpr int PART = BYTES / PRODUCER_WARPS;
            Expanded<A> copy;
            for (int span = 0; span <= session; span++) copy.move_to(a, span);
            const int count = least(most(copy.count - begin / PAGE, 0), pages());
            const int own = warp_index() * PART;
            if (lane_index() == 0)
                ROLLED for (int turn = 0; turn < 2 * count; turn++) {
                    const int page = turn / 2;
                    const Kind kind = Kind(turn % 2);
                    const char *from = copy.at(a, begin / PAGE + page, kv_head) + kind * BYTES;
                    barrier_wait(empty(kind, page), ~page >> 1 & 1);
                    copy_bulk(stage(kind, page) + own, from + own, PART, full(kind, page));
                }
            sync_warp();
            return count;
        }
    }

    DEVICE void produce() const {
        const int first = copy_expanded(), count = pages();
        if (first == count) return;
        auto fetch = [&](Kind kind, int number) {
            copy_bulk(codes(kind), (kind == KEY ? a.keys : a.values) + I::offset(number),
                      kind == KEY ? KEY_BYTES : VALUE_BYTES, arrived(kind));
        };
        int own = I::page_number(first), next = I::page_number(first + 1);
        // A stage is full once all producers are done with its codes, which can then be replaced.
        auto expand = [&](const auto &codec, Kind kind, int page, int written) {
            barrier_wait(empty(kind, page), ~page >> 1 & 1);
            codec.expand(stage(kind, page), codes(kind), written);
            publish_stores();
            sync_warp();
            if (lane_index() == 0) barrier_arrive(full(kind, page));
            if (thread_index() == 32 * kind && page + 1 < count) {
                barrier_wait(full(kind, page), page >> 1 & 1);
                fetch(kind, next);
            }
            sync_warp();
        };
        if (thread_index() == 0) fetch(KEY, own), fetch(VALUE, own);
        ROLLED for (int page = first; page < count; page++) {
            Keys keys;
            Values values;
            barrier_wait(arrived(KEY), (page - first) & 1);
            UNROLL for (int turn = 0; turn < Keys::TURNS; turn++)
                keys.scales[turn] = load_shared<1>(codes(KEY) + 4 * Keys::scale_at(turn))[0];
            expand(keys, KEY, page, PAGE);
            const int later = I::page_number(page + 2);
            UNROLL for (int turn = 0; turn < Values::TURNS; turn++)
                values.scales[turn] = a.values[I::offset(own) + Values::scale_at(turn)];
            barrier_wait(arrived(VALUE), (page - first) & 1);
            expand(values, VALUE, page, end - begin - page * PAGE);
            if (thread_index() == 64 && tile == 0)
                prefetch(a.keys + I::offset(later), 4 * A::HEAD_STRIDE);
            own = next, next = later;
        }
    }

    // A query's place among the step's heads, or -1 for padding. As `queries_of` of `flash.py`.
    DEVICE int head_of(int query) const {
        const int pair = tile * BM + query, token = pair / A::GROUP;
        bool real = token < own[B::COUNT];
        if constexpr (A::SHARED) {
            const int member = token / a.step_tokens;
            real = member < own[B::MEMBERS] &&
                   token % a.step_tokens < own[member * B::FIELDS + B::COUNT];
        }
        return real ? (own[B::FIRST] + token) * A::HEADS + kv_head * A::GROUP + pair % A::GROUP
                    : -1;
    }

    DEVICE void consume(int group) const {
        const int u = thread_index() % 128, count = pages();
        const int query = 64 * group + u / 32 * 16 + u % 32 / 4;  // this thread's, and the one 8 on
        const u32 queries = shared_base() + group * BYTES;
        {
            const int head = head_of(64 * group + u / 2);
            UNROLL for (int chunk = u % 2, i = 0; i < DIM / 16; i++, chunk += 2)
                copy_async(queries + chunk / 8 * BLOCK_BYTES + swizzled(u / 2, chunk),
                           a.queries + i64(most(head, 0)) * DIM + 8 * chunk, head >= 0);
            copies_commit();
            copies_wait<0>();
            publish_stores();
            sync_named(1 + group, 128);
        }
        float y[DIM / 2] = {}, scores[32], top[2] = {NEVER, NEVER}, total[2] = {}, kept[2];
        Words<4> shares[4];
        const int start = own[B::START] - begin, length = end - begin;  // counted from `begin`
        const int earliest = start + (tile * BM + 64 * group) / A::GROUP;
        const int clear = A::CAUSAL ? least(earliest + 1, length) : length;

        auto score = [&](int page) {
            wgmma_begin();
            unrolled<DIM / 16>([&](auto k) {
                constexpr int K = decltype(k)::value, AT = K / 4 * (BLOCK_BYTES / 16) + K % 4 * 2;
                wgmma_shared<(K > 0)>(scores, descriptor(queries) + AT,
                                      descriptor(stage(KEY, page)) + AT);
            });
            wgmma_commit();
        };
        auto mix = [&](int page) {
            constexpr int COLUMNS =
                least(DIM, 128);  // ptxas takes no more in a block of 512 threads
            const u64 values = descriptor(stage(VALUE, page), BLOCK_BYTES);
            wgmma_begin();
            UNROLL for (int k = 0; k < 4; k++)
                UNROLL for (int first = 0; first < DIM; first += COLUMNS)
                    wgmma<true>(*(float (*)[COLUMNS / 2])(y + first / 2), shares[k],
                                values + k * 128 + first / 64 * (BLOCK_BYTES / 16));
            wgmma_commit();
        };
        auto release = [&](Kind kind, int page) {
            if (u % 32 == 0) barrier_arrive(empty(kind, page));
        };
        // Scores become shares. True if the warp's sums must be scaled by `kept`.
        auto soften = [&](int page) {
            if (page * PAGE + PAGE > clear || (WINDOW > 0 && page * PAGE <= earliest + 64 - WINDOW))
                UNROLL for (int i = 0; i < 32; i++) {
                    const int position = page * PAGE + i / 4 * 8 + u % 4 * 2 + i % 2;
                    const int newest = start + (tile * BM + query + i % 4 / 2 * 8) / A::GROUP;
                    if (position >= length || (A::CAUSAL && position > newest) ||
                        (WINDOW > 0 && position <= newest - WINDOW))
                        scores[i] = as_float(0xFF800000);
                }
            float highest[2];
            UNROLL for (int r = 0; r < 2; r++) {
                float h = fmaxf(scores[2 * r], scores[2 * r + 1]);
                UNROLL for (int i = 4 + 2 * r; i < 32; i += 4)
                    h = fmaxf(h, fmaxf(scores[i], scores[i + 1]));
                highest[r] = h * a.scale;
            }
            const bool rises = ballot(highest[0] > top[0] + SLACK || highest[1] > top[1] + SLACK);
            if (rises)
                UNROLL for (int r = 0; r < 2; r++) {
                    float h = fmaxf(highest[r], shuffle_xor(highest[r], 1));
                    h = fmaxf(fmaxf(h, shuffle_xor(h, 2)), top[r]);
                    kept[r] = power_of_2(top[r] - h), top[r] = h, total[r] *= kept[r];
                }
            UNROLL for (int i = 0; i < 32; i++) {
                scores[i] = power_of_2(scores[i] * a.scale - top[i % 4 / 2]);
                total[i % 4 / 2] += scores[i];
            }
            return rises;
        };
        auto narrow = [&] {
            UNROLL for (int i = 0; i < 16; i++)
                shares[i / 4][i % 4] = pair_of(scores[2 * i], scores[2 * i + 1]);
            UNROLL for (int k = 0; k < 4; k++)
                pin(shares[k]);
        };

        if (count > 0) {
            barrier_wait(full(KEY, 0), 0);
            score(0);
            wgmma_wait<0>();
            pin(scores);
            release(KEY, 0);
            soften(0);
            narrow();
            barrier_wait(full(VALUE, 0), 0);
            ROLLED for (int page = 1; page < count; page++) {
                barrier_wait(full(KEY, page), page >> 1 & 1);
                pin(y);
                score(page);
                mix(page - 1);
                wgmma_wait<1>();
                pin(scores);
                release(KEY, page);
                const bool rises = soften(page);
                pin(scores);
                // Here, this loop also keeps ptxas from moving the softmax below the next wait.
                barrier_wait(full(VALUE, page), page >> 1 & 1);
                wgmma_wait<0>();
                pin(y);
                release(VALUE, page - 1);
                narrow();
                if (rises)
                    UNROLL for (int i = 0; i < DIM / 2; i++) y[i] *= kept[i % 4 / 2];
            }
            pin(y);
            mix(count - 1);
            wgmma_wait<0>();
            pin(y);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            float whole = total[r] + shuffle_xor(total[r], 1);
            whole += shuffle_xor(whole, 2);
            if (whole == 0) whole = 1;  // it saw nothing, and its top is NEVER
            store_query(y + 2 * r, inverse(whole), top[r] + log_2(whole), query + 8 * r);
        }
    }

    // The thread has columns 8j + 2t and 8j + 2t + 1, in y[4j] and y[4j + 1].
    DEVICE void store_query(const float *y, float factor, float log_sum, int query) const {
        const int head = head_of(query), t = lane_index() % 4;
        if (head < 0) return;
        if (A::SHARED || splits > 1 || (A::SHARING && own[B::SHARED] > 0)) {
            const i64 part = i64(block_x()) * BM + query;
            UNROLL for (int j = 0; j < DIM / 8; j++)
                ((Words<2> *)(a.parts + part * DIM))[4 * j + t] = {as_word(y[4 * j] * factor),
                                                                   as_word(y[4 * j + 1] * factor)};
            if (t == 0) a.log_sums[part] = log_sum;
        } else if constexpr (!A::SHARED) {
            if constexpr (GIVEN(a.sinks))
                factor *= sigmoid(0.69314718f * log_sum - a.sinks[head % A::HEADS]);
            UNROLL for (int first = 0; first < DIM / 8; first += 8) {
                const i64 at = i64(head) * DIM + 8 * first + 2 * t;
                float gated[16];
                UNROLL for (int i = 0; i < 16; i++) {
                    gated[i] = y[4 * (first + i / 2) + i % 2] * factor;
                    if constexpr (GIVEN(a.gate))
                        gated[i] *= sigmoid(widened(a.gate[at + i / 2 * 8 + i % 2]));
                }
                UNROLL for (int j = 0; j < 8; j++)
                    *(u32 *)(a.out + at + 8 * j) =
                        pair_of(saturated(gated[2 * j]), saturated(gated[2 * j + 1]));
            }
        }
    }
};

template <class A> DEVICE void run(const A &a) {
    using Kernel = Attention<A>;
    Kernel kernel{{a}};
    const bool busy = kernel.find_item();
    if (busy && thread_index() < 4) {
        const auto kind = typename Kernel::Kind(thread_index() / 2);
        barrier_init(Kernel::full(kind, thread_index()), PRODUCER_WARPS);
        if (thread_index() % 2) barrier_init(Kernel::arrived(kind), 1);
        barrier_init(Kernel::empty(kind, thread_index()), 4 * A::CONSUMERS);
        publish_stores();
    }
    if (!busy && block_x() > 0) return;
    sync_block();
    await_inputs();
    launch_dependents();
    if (!busy) return;
    const int group = warp_index() / 4;
    if (group < 2) {
        give_registers<48>();
        kernel.produce();
    } else {
        take_registers<208>();
        kernel.consume(group - 2);
    }
}
