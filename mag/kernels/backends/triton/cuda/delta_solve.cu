// The part of the chunked delta rule that needs no state, with the convolution. A block takes one
// chunk of a key head, and has a warpgroup for each head that reads it.
#include "delta_chunks.cuh"

template <class A> struct Solve {
    using H = typename A::H;
    using B = typename A::BATCH;
    static constexpr int GROUP = H::COUNT / H::KEY_HEADS;
    static constexpr int RUN = 8;  // of channels, and of tokens, that a thread convolves
    const A &a;
    const int *entry;  // the session's row of `batch`
    int top, first, count;  // its first row, the chunk's first token, and its tokens

    // Shared memory has the keys and the queries, three blocks for each head, and then for each
    // head the tokens' log decays and strengths.
    static DEVICE u32 own(int block) {
        return shared_base() + KEY_HEAD_BYTES + (warp_index() / 4 * 3 + block) * BLOCK_BYTES;
    }
    static DEVICE u32 list(int which) {
        return shared_base() + KEY_HEAD_BYTES + GROUP * 3 * BLOCK_BYTES +
               (warp_index() / 4 * 2 + which) * 4 * CHUNK;
    }
    static DEVICE void sync() { sync_named(1 + warp_index() / 4, 128); }

    // Calls `emit(token, y)` with the thread's channels of each of its tokens. Padding gets zeros.
    template <class Emit> DEVICE void convolve(int channel, Emit emit) const {
        constexpr bool CONVOLVES = GIVEN(a.taps);
        constexpr int BACK = CONVOLVES ? A::TAPS - 1 : 0;
        const int earliest = first + thread_index() % 128 / 16 * RUN;
        const auto *inputs = a.qkv + i64(top) * H::WIDTH + channel;
        decltype(chunk_of(inputs)) loaded[BACK + RUN] = {};
        UNROLL for (int i = 0; i < BACK + RUN; i++)
            if (const int token = earliest + i - BACK; token >= 0 && token < count)
                loaded[i].load(inputs + token * H::WIDTH);
        float x[BACK + RUN][RUN], taps[RUN * (BACK + 1)];
        UNROLL for (int i = 0; i < BACK * RUN; i++) x[i / RUN][i % RUN] = loaded[i / RUN][i % RUN];
        if constexpr (CONVOLVES) {
            UNROLL for (int i = 0; i < RUN * A::TAPS; i++) taps[i] = a.taps[channel * A::TAPS + i];
            if (earliest == 0) {  // the only thread that reads these channels' ring also renews it
                float *ring = a.rings + i64(entry[B::SLOT]) * a.state_stride + channel;
                const int start = entry[B::START];
                UNROLL for (int i = 0; i < BACK; i++)
                    if (const int position = start + i - BACK; position >= 0)
                        UNROLL for (int c = 0; c < RUN; c++)
                            x[i][c] = ring[position % A::RING * H::WIDTH + c];
                ROLLED for (int token = most(count - A::RING, 0); token < count; token++) {
                    decltype(chunk_of(inputs)) latest;
                    latest.load(inputs + token * H::WIDTH);
                    UNROLL for (int c = 0; c < RUN; c++)
                        ring[(start + token) % A::RING * H::WIDTH + c] = latest[c];
                }
            }
        }
        UNROLL for (int i = 0; i < RUN; i++) {
            float y[RUN];
            UNROLL for (int c = 0; c < RUN; c++) {
                y[c] = x[i + BACK][c] = loaded[i + BACK][c];
                if constexpr (CONVOLVES) {
                    y[c] *= taps[c * A::TAPS + BACK];
                    UNROLL for (int tap = 0; tap < BACK; tap++)
                        y[c] += x[i + tap][c] * taps[c * A::TAPS + tap];
                    y[c] = earliest + i < count ? silu(y[c]) : 0;
                }
            }
            emit(earliest - first + i, y);
        }
    }

    // Parts 0 and 1 are the queries and the keys, which get unit length. Any other is values.
    DEVICE void prepare(int part, int head, char *of_keys, char *of_head) const {
        const int chunk = thread_index() % 16, at = part == 0 ? QUERIES_AT : KEYS_AT;
        const int source = part < 2 ? part * H::KEY_HEADS + block_x() : 2 * H::KEY_HEADS + head;
        char *to = part < 2 ? of_keys + at : of_head + VALUES_AT;
        convolve(source * DIM + RUN * chunk, [&](int token, const float *y) {
            float squares = 0;
            UNROLL for (int c = 0; c < RUN; c++) squares += y[c] * y[c];
            if (part < 2)
                UNROLL for (int lanes = 1; lanes < 16; lanes *= 2)
                    squares += shuffle_xor(squares, lanes);
            const float factor = part < 2 ? inverse_root(squares + 1e-6f) : 1 + 0 * squares;
            Words<4> halves;
            UNROLL for (int c = 0; c < RUN; c += 2)
                halves[c / 2] = finite_pair(y[c] * factor, y[c + 1] * factor);
            const u32 place = chunk / 8 * BLOCK_BYTES + swizzled(token, chunk);
            *(Words<4> *)(to + place) = halves;
            if (part < 2) store_shared(shared_base() + at + place, halves);
        });
    }

    // For one warp. The logarithms are to the base 2.
    DEVICE void sum_decays(int head, float *decays) const {
        const int lane = lane_index();
        float steps[2] = {};
        UNROLL for (int i = 0; i < 2; i++) {
            const int token = first + 2 * lane + i, at = (top + token) * H::COUNT + head;
            float strength = 0;
            if (token < count) {
                const float length = softplus(widened(a.alpha[at]) + a.bias[head]);
                steps[i] = 1.44269504f * a.decay[head] * length;
                strength = sigmoid(widened(a.beta[at]));
            }
            store_shared(list(1) + 8 * lane + 4 * i, as_word(strength));
        }
        float before = 0, whole = steps[0] + steps[1];
        UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
            const float other = shuffle_xor(whole, lanes);
            before += lane & lanes ? other : 0, whole += other;
        }
        UNROLL for (int i = 0; i < 2; i++) {
            before += steps[i];
            store_shared(list(0) + 8 * lane + 4 * i, as_word(before));
            decays[2 * lane + i] = power_of_2(before);
            decays[CHUNK + 2 * lane + i] = power_of_2(least(whole - before, 0.f));
        }
    }

    static DEVICE void times_keys(int at, float (&sums)[32]) {
        unrolled<DIM / 16>([&](auto k) {
            constexpr int K = decltype(k)::value, AT = K / 4 * (BLOCK_BYTES / 16) + K % 4 * 2;
            wgmma_shared<(K > 0)>(sums, descriptor(shared_base() + at) + AT,
                                  descriptor(shared_base() + KEYS_AT) + AT);
        });
    }

    // Leaves the solver and the scores in the head's first two blocks.
    DEVICE void solve() const {
        float inverse[32], other[32];
        wgmma_begin();
        times_keys(KEYS_AT, inverse);
        times_keys(QUERIES_AT, other);
        wgmma_commit();
        auto of_row = [](int which, int i) {
            return as_float(load_shared<1>(list(which) + 4 * row_of(i))[0]);
        };
        const float logs[] = {of_row(0, 0), of_row(0, 2)};
        const float strengths[] = {of_row(1, 0), of_row(1, 2)};
        wgmma_wait<0>();
        pin(inverse), pin(other);
        auto fade = [&](int i, float log) {
            const float fading = power_of_2(least(logs[i % 4 / 2] - log, 0.f));
            other[i] = row_of(i) >= column_of(i) ? other[i] * fading : 0;
            inverse[i] = row_of(i) > column_of(i) ? inverse[i] * fading * -strengths[i % 4 / 2] : 0;
        };
        by_column(list(0), [&](int i, float x, float y) { fade(i, x), fade(i + 1, y); });
        Left<4> left;
        left.set(other), left.store(own(1));
        left.set(inverse), left.store(own(0));  // -A

        // (I + A)^-1, by doubling the diagonal blocks that are solved.
        auto apart = [](int i) { return row_of(i) ^ column_of(i); };
        UNROLL for (int i = 0; i < 32; i++)
            inverse[i] = apart(i) == 0 ? 1 : apart(i) == 1 ? inverse[i] : 0;
        ROLLED for (int level = 1; level < 6; level++) {
            left.set(inverse), left.store(own(2));
            publish_stores();
            sync();
            UNROLL for (int i = 0; i < 32; i++) other[i] = 0;
            left.times<false>(own(0), other);
            wgmma_wait<0>();
            pin(other);
            UNROLL for (int i = 0; i < 32; i += 2) {
                const bool joins = apart(i) >> level == 1;
                left.set(i, joins ? other[i] : 0, joins ? other[i + 1] : 0);
            }
            left.times<false>(own(2), inverse);
            wgmma_wait<0>();
            pin(inverse);
            sync();
        }
        by_column(list(1), [&](int i, float x, float y) {
            left.set(i, inverse[i] * x, inverse[i + 1] * y);
        });
        left.store(own(0));
        sync();
    }
};

template <class A> DEVICE void run(const A &a) {
    using Kernel = Solve<A>;
    using H = typename A::H;
    int session = A::PACKED ? 0 : block_y() / cdiv(a.step_tokens, CHUNK);
    for (int later = 1; later < A::PACKED; later++)
        session += block_y() >= first_tile<CHUNK>(a, later);
    const int *entry = a.batch + session * A::BATCH::FIELDS;
    const int first = CHUNK * (block_y() - first_tile<CHUNK>(a, session));
    const Kernel kernel{a, entry, first_tile<1>(a, session), first, entry[A::BATCH::COUNT]};
    await_inputs();
    launch_dependents();
    if (first < 0 || first >= kernel.count) return;

    const int group = warp_index() / 4, source = block_x();
    const int head = H::TILED ? group * H::KEY_HEADS + source : source * Kernel::GROUP + group;
    char *of_keys = (char *)a.of_keys + i64(block_y() * H::KEY_HEADS + source) * KEY_HEAD_BYTES;
    char *of_head = (char *)a.of_heads + i64(block_y() * H::COUNT + head) * HEAD_BYTES;
    if (warp_index() % 4 == 3) kernel.sum_decays(head, (float *)(of_head + DECAYS_AT));
    ROLLED for (int part = group; part < 2 + Kernel::GROUP; part += Kernel::GROUP)
        kernel.prepare(part, head, of_keys, of_head);
    publish_stores();
    sync_block();
    kernel.solve();
    UNROLL for (int i = 0; i < 2 * BLOCK_BYTES; i += 16 * 128) {
        const int at = i + thread_index() % 128 * 16;
        *(Words<4> *)(of_head + SOLVER_AT + at) = load_shared<4>(Kernel::own(0) + at);
    }
}
