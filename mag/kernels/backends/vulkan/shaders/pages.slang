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
    static uint64_t codes(uint64_t head, int i) { return head + (START + i * BITS / 8); }
    static uint64_t factors(uint64_t head, int i) {
        return codes(head, PAGE_TOKENS * DIM) + i / 32 * 4;
    }

    static float4 four(uint64_t head, int i) {
        if (BITS == 16) return halves_of(load8(codes(head, i)));
        float2 f = halves_of(load4(factors(head, i)));
        uint word =
            BITS == 8 ? load4(codes(head, i)) : load4(codes(head, i & ~7)) >> (i & 4) & 0x0F0F0F0F;
        return bytes_of(word) * f.x - f.y;
    }

    static Eight eight(uint64_t head, int i) {
        if (BITS == 16) return Eight(load16(codes(head, i)));
        float2 f = halves_of(load4(factors(head, i)));
        uint2 words;
        if (BITS == 8) words = load8(codes(head, i));
        else words = uint2(load4(codes(head, i))) >> uint2(0, 4) & 0x0F0F0F0F;
        return Eight(bytes_of(words.x) * f.x - f.y, bytes_of(words.y) * f.x - f.y);
    }

    static uint4 halves(uint64_t head, int i) {
        if (BITS == 16) return load16(codes(head, i));
        return eight(head, i).halves();
    }
}

typedef Side<KEY_BITS, 0> Keys;
typedef Side<VALUE_BITS, VALUES_AT> Values;  // of a latent cache, the keys again
