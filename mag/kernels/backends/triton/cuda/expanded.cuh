// The float16 copy of some pages, which `expand_pages.cu` writes and `attend_pages.cu` reads.
//
// For each page and KV head it has the keys and then the values, just as the tensor cores read them
// from shared memory: in blocks of 64 columns, each with a swizzled row a token.
#pragma once
#include "work.cuh"

// A span's pages in the copy. Spans take turns at its room, each with its pages from the first.
template <class A> struct Expanded {
    using W = typename A::WORK;
    static constexpr int BYTES = A::KEYS::DIM / 64 * BLOCK_BYTES;  // of keys, or of values
    int first = 0, count = 0;

    // From the span before. With few tiles of queries, decoding a page for each of them is quicker.
    DEVICE void move_to(const A &a, int span) {
        const int *own = a.work + span * W::FIELDS;
        const bool pays = own[W::END] > own[W::FIRST] && own[W::TILES] >= A::LEAST_TILES;
        first += count;
        count = pays ? least(cdiv(own[W::HIGH], PAGE), a.room - first) : 0;
    }

    DEVICE char *at(const A &a, int page, int kv_head) const {
        const i64 item = (first + page) * (A::HEADS / A::GROUP) + kv_head;
        return (char *)a.expanded + item * 2 * BYTES;
    }
};

// Eight numbers of a head: chunk C of the codes, with the word that has their scale and minimum.
template <int C, int BITS> DEVICE Words<4> decoded_chunk(const u32 *codes, u32 scales, bool real) {
    const u32 both = real ? scales ^ 0x80000000 : 0;  // the codes of no token become zeros
    Words<4> halves;
    unrolled<4>([&](auto i) {
        constexpr int I = decltype(i)::value;
        halves[I] = decode<4 * C + I, BITS, 0>(codes, nullptr, both_low(both), both_high(both));
    });
    return halves;
}
