// Decodes pages once for a long step, in which many tiles of queries read each of them.
#include "expanded.cuh"

// H is a `HeadLayout`. Tokens from `written` on may hold any bits.
template <class H> DEVICE void expand(char *to, const int *head, int written) {
    constexpr int CHUNKS = H::DIM / 8, TOKENS = THREADS / CHUNKS, TURNS = PAGE / TOKENS;
    using Codes = Words<H::BITS / 4>;
    const int chunk = thread_index() % CHUNKS, first = thread_index() / CHUNKS;
    Codes codes[TURNS];
    u32 scales[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int token = first + turn * TOKENS;
        codes[turn] = ((const Codes *)(head + token * H::CODE_STRIDE))[chunk];
        scales[turn] = head[H::SCALES_AT + token * H::SCALE_STRIDE + chunk / 4];
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int token = first + turn * TOKENS;
        *(Words<4> *)(to + chunk / 8 * BLOCK_BYTES + swizzled(token, chunk)) =
            decoded_chunk<0, H::BITS>(codes[turn].words, scales[turn], token < written);
    }
}

template <class A> DEVICE void run(const A &a) {
    using W = typename A::WORK;
    await_inputs();
    launch_dependents();
    Expanded<A> copy;
    for (int span = 0; span < A::SPANS; span++) {
        copy.move_to(a, span);
        const int slot = a.batch[span * A::BATCH::FIELDS + A::BATCH::SLOT];
        for (int page = block_x(); page < copy.count; page += a.stride) {
            const i64 number = a.page_table[slot * a.table_stride + page];
            const i64 from = number * a.page_stride + block_y() * A::HEAD_STRIDE;
            const int written = a.work[span * W::FIELDS + W::HIGH] - page * PAGE;
            char *to = copy.at(a, page, block_y());
            expand<typename A::KEYS>(to, a.keys + from, written);
            expand<typename A::VALUES>(to + copy.BYTES, a.values + from, written);
        }
    }
}
