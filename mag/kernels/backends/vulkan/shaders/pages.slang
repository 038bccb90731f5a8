// A layer's part of a page has each head's keys and then its values. A side is its tokens' codes,
// and then a scale and a minimum for each 32 of them. In 4 bits, byte i of a word has codes i and
// 4 + i. In 16, it is plain halves. A pooled cache has a row for each block of tokens.
uint64_t page_at(Session session, int page) {
#if HAS_TABLE
    int64_t number = args.table[session.slot * args.page_count + page];
    return args.pages + uint64_t(number * args.page_bytes);
#else
    uint64_t own =
        args.by_row != 0 ? uint64_t(session.index) * args.stride : args.slot_offsets[session.slot];
    return args.pages + own + uint64_t(page % args.page_count) * args.page_bytes;
#endif
}

// Where a head's keys or values are in a page. `i` counts numbers from the first token's first.
struct Side<let BITS: int, let START: int> {
    static uint64_t codes(uint64_t head, int i) { return head + (START + uint(i) * BITS / 8); }
    static uint64_t factors(uint64_t head, int i) {
        return codes(head, PAGE_TOKENS * DIM) + uint(i) / 32 * 4;
    }

    // Four or eight numbers as they are stored: codes in x and y, and their factors in z.
    static uint3 four_coded(uint64_t head, int i) {
        if (BITS == 16) return uint3(load8(codes(head, i)), 0);
        return uint3(load4(codes(head, BITS == 8 ? i : i & ~7)), 0, load4(factors(head, i)));
    }

    static uint4 eight_coded(uint64_t head, int i) {
        if (BITS == 16) return load16(codes(head, i));
        uint2 words = BITS == 8 ? load8(codes(head, i)) : uint2(load4(codes(head, i)), 0);
        return uint4(words, load4(factors(head, i)), 0);
    }

    static float4 four_of(uint3 coded, int i) {
        if (BITS == 16) return halves_of(coded.xy);
        float2 f = halves_of(coded.z);
        return bytes_of(BITS == 8 ? coded.x : coded.x >> (i & 4) & 0x0F0F0F0F) * f.x - f.y;
    }

    static Eight eight_of(uint4 coded) {
        if (BITS == 16) return Eight(coded);
        float2 f = halves_of(coded.z);
        uint2 words = BITS == 8 ? coded.xy : coded.xx >> uint2(0, 4) & 0x0F0F0F0F;
        return Eight(bytes_of(words.x) * f.x - f.y, bytes_of(words.y) * f.x - f.y);
    }

    static Eight eight(uint64_t head, int i) { return eight_of(eight_coded(head, i)); }

    static uint4 halves_of_eight(uint4 coded) {
        return BITS == 16 ? coded : eight_of(coded).halves();
    }
}

typedef Side<KEY_BITS, 0> Keys;
typedef Side<VALUE_BITS, VALUES_AT> Values;  // of a latent cache, the keys again
