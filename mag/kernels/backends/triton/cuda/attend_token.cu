// Attention for one token a session over quantised pages. Bound by bandwidth.
//
// A block takes a page at a time, in registers, and each warp 64 of its columns. The warps add up
// their parts of the scores, and each then has its own columns of the result. The first page is
// asked for before the queries exist, unless it is the one that the step writes to.
// A warp can wait only for all of its loads at once, so later pages come by way of the L2 cache.
#include "work.cuh"

// A warp's keys. Lane (g, t) has columns 16t to 16t + 15 of the tokens 8i + g.
template <class H> struct Keys {
    static constexpr int WORDS = H::BITS / 2;
    Words<WORDS> codes[8];
    u32 scales[8];

    DEVICE void load(const int *head) {
        const int g = lane_index() / 4, run = thread_index() / 32 * 4 + lane_index() % 4;
        const int *own = opaque(head + (g * H::CODE_STRIDE + run * WORDS));
        const int *scale = opaque(head + (H::SCALES_AT + g * H::SCALE_STRIDE + run / 2));
        UNROLL for (int i = 0; i < 8; i++)
            codes[i] = load_once<WORDS>(own + 8 * i * H::CODE_STRIDE);
        UNROLL for (int i = 0; i < 8; i++)
            scales[i] = scale[8 * i * H::SCALE_STRIDE];
    }

    template <int PAIR> DEVICE u32 pair(int i) const {
        const u32 both = scales[i] ^ 0x80000000;
        return decode<PAIR, H::BITS, 0>(codes[i].words, nullptr, both_low(both), both_high(both));
    }
};

// A warp's values. Lane (g, t) has columns 8g to 8g + 7 of the tokens 8i + 2t and 8i + 2t + 1. Four
// lanes need the same scales, and each has those for two i.
template <class H> struct Values {
    static constexpr int WORDS = H::BITS / 4;
    Words<WORDS> codes[16];
    u32 scales[4];

    static DEVICE int token(int n) { return n / 2 * 8 + n % 2; }  // less 2t
    static DEVICE int scaled_token(int n) {
        return lane_index() / 4 % 4 * 16 + lane_index() % 4 * 2 + token(n);
    }

    DEVICE void load(const int *head) {
        const int run = thread_index() / 4;
        const int *own = opaque(head + (lane_index() % 4 * 2 * H::CODE_STRIDE + run * WORDS));
        const int *scale =
            opaque(head + (H::SCALES_AT + scaled_token(0) * H::SCALE_STRIDE + run / 4));
        UNROLL for (int n = 0; n < 16; n++)
            codes[n] = load_once<WORDS>(own + token(n) * H::CODE_STRIDE);
        UNROLL for (int n = 0; n < 4; n++)
            scales[n] = scale[token(n) * H::SCALE_STRIDE];
    }

    // For each J, the operand for the tokens 16K to 16K + 15, with columns 8g + 2J and the next for
    // rows. Tokens from `written` on may hold any bits, and become zeros.
    template <int K> DEVICE void operands(Words<4> (&a)[4], int written) const {
        UNROLL for (int i = 0; i < 2; i++) {
            auto both = [&](int n) {
                return scaled_token(n) < written ? scales[n] ^ 0x80000000 : 0;
            };
            auto shared = [&](u32 halves) -> u32 {
                const u32 own = pick_bytes(both(2 * i), both(2 * i + 1), halves);
                return from_lane(own, lane_index() & 19 | 4 * K);
            };
            const u32 scale = shared(0x5410), offset = shared(0x7632);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                u32 words[WORDS];
                UNROLL for (int w = 0; w < WORDS; w++)
                    words[w] = pick_bytes(codes[4 * K + 2 * i][w], codes[4 * K + 2 * i + 1][w],
                                          odd ? 0x7632 : 0x5410);
                unrolled<4>([&](auto j) {
                    constexpr int J = decltype(j)::value;
                    a[J][2 * i + odd] = decode<J, H::BITS, 0>(words, nullptr, scale, offset);
                });
            }
        }
    }
};

// Scores and results are as an `mma` leaves them, with a head to a column: a lane has the heads 2t
// and 2t + 1 of each of the N tiles of eight.
template <class A> struct Attention : Item<A> {
    static constexpr int DIM = A::KEYS::DIM, WARPS = DIM / 64, N = cdiv(A::GROUP, 8);
    using Scores = float[N][4][4];
    Keys<typename A::KEYS> keys;
    Values<typename A::VALUES> values;
    Chunk<half> queries[N][2];
    float y[N][4][4], tops[N][2], totals[N][2];

    DEVICE void begin_sums() {
        const A &a = this->a;
        UNROLL for (int n = 0; n < N; n++) {
            const int head = least(8 * n + lane_index() / 4, A::GROUP - 1);
            const int row = this->session * A::HEADS + this->kv_head * A::GROUP + head;
            UNROLL for (int i = 0; i < 2; i++) {
                queries[n][i].load(a.queries + row * DIM + thread_index() / 32 * 64 +
                                   lane_index() % 4 * 16 + 8 * i);
                tops[n][i] = NEVER, totals[n][i] = 0;
            }
            UNROLL for (int i = 0; i < 16; i++)
                y[n][i / 4][i % 4] = 0;
        }
    }

    DEVICE void score(Scores &scores) const {
        unrolled<16>([&](auto i) {
            constexpr int M = decltype(i)::value % 4, K = decltype(i)::value / 4;
            const Words<4> tile = {
                keys.template pair<2 * K>(2 * M), keys.template pair<2 * K>(2 * M + 1),
                keys.template pair<2 * K + 1>(2 * M), keys.template pair<2 * K + 1>(2 * M + 1)};
            UNROLL for (int n = 0; n < N; n++) {
                const Words<4> &q = queries[n][K / 2].parts[0];
                mma(scores[n][M], tile, q[K % 2 * 2], q[K % 2 * 2 + 1]);
            }
        });
    }

    DEVICE void add_parts(Scores &scores) const {
        auto at = [](int warp, int i) {
            return shared_base() + ((warp * 4 * N + i) * 32 + lane_index()) * 16;
        };
        sync_block();
        UNROLL for (int i = 0; i < 4 * N; i++) {
            const float *s = scores[i / 4][i % 4];
            store_shared(at(thread_index() / 32, i),
                         {as_word(s[0]), as_word(s[1]), as_word(s[2]), as_word(s[3])});
        }
        sync_block();
        UNROLL for (int warp = 0; warp < WARPS; warp++)
            UNROLL for (int i = 0; i < 4 * N; i++) {
                const Words<4> part = load_shared<4>(at(warp, i));
                UNROLL for (int j = 0; j < 4; j++) {
                    float &sum = scores[i / 4][i % 4][j];
                    sum = warp ? sum + as_float(part[j]) : as_float(part[j]);
                }
            }
    }

    // The page's tokens are visible from `low` on and before `high`.
    DEVICE void absorb(Scores &scores, int low, int high) {
        u32 shares[N][8];
        auto visible = [&](int i) {
            const int g = lane_index() / 4;
            return 8 * i < high - g && (!A::REACH::WINDOW || 8 * i >= low - g);
        };
        UNROLL for (int n = 0; n < N; n++) {
            auto at = [&](int i, int head) -> float & {
                return scores[n][i / 2][i % 2 * 2 + head];
            };
            UNROLL for (int head = 0; head < 2; head++) {
                float top = tops[n][head];
                UNROLL for (int i = 0; i < 8; i++) {
                    at(i, head) = visible(i) ? at(i, head) * this->a.scale : 2 * NEVER;
                    top = fmaxf(top, at(i, head));
                }
                UNROLL for (int lanes = 4; lanes < 32; lanes *= 2)
                    top = fmaxf(top, shuffle_xor(top, lanes));
                const float kept = power_of_2(tops[n][head] - top);
                tops[n][head] = top, totals[n][head] *= kept;
                UNROLL for (int i = 0; i < 8; i++) {
                    totals[n][head] += at(i, head) = power_of_2(at(i, head) - top);
                    y[n][i / 2][i % 2 * 2 + head] *= kept;
                }
            }
            UNROLL for (int i = 0; i < 8; i++)
                shares[n][i] = transposed(pair_of(at(i, 0), at(i, 1)));
        }
        unrolled<4>([&](auto k) {
            constexpr int K = decltype(k)::value;
            Words<4> tiles[4];
            values.template operands<K>(tiles, high);
            UNROLL for (int i = 0; i < 4 * N; i++)
                mma(y[i / 4][i % 4], tiles[i % 4], shares[i / 4][2 * K], shares[i / 4][2 * K + 1]);
        });
    }

    DEVICE void write() {
        const A &a = this->a;
        UNROLL for (int i = 0; i < 2 * N; i++) {
            const int n = i / 2, odd = i % 2, head = 8 * n + lane_index() % 4 * 2 + odd;
            float total = totals[n][odd];
            UNROLL for (int lanes = 4; lanes < 32; lanes *= 2)
                total += shuffle_xor(total, lanes);
            const int part = block_x() * 8 * N + head;
            Words<4> columns[2];
            UNROLL for (int j = 0; j < 8; j++)
                columns[j / 4][j % 4] = as_word(y[n][j / 2][j % 2 * 2 + odd] * inverse(total));
            if (head < A::GROUP) {
                Words<4> *out = (Words<4> *)(a.parts + i64(part) * DIM) + thread_index() / 4 * 2;
                out[0] = columns[0], out[1] = columns[1];
                if (thread_index() < 4) a.log_sums[part] = tops[n][odd] + log_2(total);
            }
        }
    }

    DEVICE void attend() {
        const A &a = this->a;
        const int start = this->own[A::BATCH::START], pages = this->pages();
        const bool settled = !A::REACH::STAGED && this->begin + PAGE <= start;
        // A lane has the number of one of 32 pages, of which the current one is among the first 16.
        int numbers = this->page_number(lane_index());
        auto offset = [&](int i) { return this->offset(from_lane(numbers, i)); };
        auto ask_for = [&](int page, int i) {
            const i64 at = offset(i);
            if (thread_index() == 0 && page < pages) prefetch(a.keys + at, 4 * A::HEAD_STRIDE);
        };
        if (!settled) await_inputs();
        keys.load(a.keys + offset(0)), values.load(a.values + offset(0));
        await_inputs();
        launch_dependents();
        begin_sums();
        UNROLL for (int page = 1; page < A::AHEAD; page++)
            ask_for(page, page);
        ROLLED for (int page = 0; page < pages; page++) {
            const int first = this->begin + page * PAGE, i = page % 16;
            const i64 next = offset(i + 1);
            ask_for(page + A::AHEAD, i + A::AHEAD);
            Scores scores = {};
            score(scores);
            if (i == 15) numbers = this->page_number(page + 1 + lane_index());
            if (page + 1 < pages) keys.load(a.keys + next);
            if constexpr (WARPS > 1) add_parts(scores);
            absorb(scores, start - A::REACH::WINDOW + 1 - first, this->end - first);
            if (page + 1 < pages) values.load(a.values + next);
        }
        write();
    }
};

template <class A> DEVICE void run(const A &a) {
    Attention<A> attention{{a}};
    if (attention.find()) attention.attend();
    else if (block_x() == 0) await_inputs();
}
