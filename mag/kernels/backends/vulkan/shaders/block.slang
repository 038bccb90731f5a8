// Reads one matrix, as `packing.py` lays it out. It is included in that matrix's namespace.

#if TABLE
groupshared uint table[16];

uint looked_up(uint codes) {
    return table[codes & 15] | table[codes >> 8 & 15] << 8 | table[codes >> 16 & 15] << 16 |
           table[codes >> 24] << 24;
}
#endif

// Before any `load`, by the whole workgroup.
void open() {
#if TABLE
    SHARED_OUT(i, 16) table[i] = uint((i < 8 ? TABLE_LOW : TABLE_HIGH) >> i % 8 * 8) & 255;
    sync();
#endif
}

// The address of a band, counted over all the matrices of a stack.
uint64_t band_at(int band) {
#if PART_BANDS
    return PARTS[band / PART_BANDS] + BASE + uint64_t(band % PART_BANDS) * BAND_BYTES;
#else
    return BASE + uint64_t(band) * BAND_BYTES;
#endif
}

// A block as it lies in memory. Loading one does not wait for its words.
struct Record {
    uint words[CEIL(RECORD, 4)];
    uint uppers;  // of two levels, the scale and the minimum of its super-group

    __init(uint64_t band, int block, int row) {
        const int PLANE = BAND * BLOCKS;
        int index = block * BAND + row;
        EACH(plane, RECORD / 16) {
            uint4 some = load16(band + (plane * PLANE + index) * 16);
            EACH(i, 4) words[4 * plane + i] = some[i];
        }
#if RECORD & 8
        uint2 two = load8(band + (RECORD / 16 * 16 * PLANE + index * 8));
        words[RECORD / 16 * 4] = two.x, words[RECORD / 16 * 4 + 1] = two.y;
#endif
#if RECORD & 4
        words[RECORD / 8 * 2] = load4(band + (RECORD / 8 * 8 * PLANE + index * 4));
#endif
#if RECORD & 3
        uint rest = 0;
#if RECORD & 2
        rest = uint(*(uint16_t*)(band + (RECORD / 4 * 4 * PLANE + index * 2)));
#endif
#if RECORD & 1
        uint last = load4(band + (RECORD / 2 * 2 * PLANE + (index & ~3))) >> (index & 3) * 8;
        rest |= (last & 255) << (RECORD & 2) * 8;
#endif
        words[RECORD / 4] = rest;
#endif
        uppers = 0;
#if TWO_LEVEL
        uint64_t at = band + RECORD * PLANE + (block / 8 * BAND + row) * (2 + 2 * HAS_MINIMUM);
        uppers = HAS_MINIMUM != 0 ? load4(at) : uint(*(uint16_t*)at);
#endif
    }

    [ForceInline] uint field(int at, int bits) {
        return words[at / 32] >> at % 32 & (1u << bits) - 1;
    }
#if COMPACT
    // Eight codes of 4 bits, as `ir/compact.py` describes.
    [ForceInline] uint nibbles(int run) {
#if INDICES == 8
        uint codes = entry(2 * run) | entry(2 * run + 1) << 4;
#elif INDICES
        uint codes = entry(run);
#else
        uint codes = words[run / 2] >> run % 2 * 2 & 0x33333333;
#endif
#if SIGN_BITS == 32
        codes |= (words[SIGNS_AT / 32] >> run & 0x11111111) << 3;
#elif SIGN_BITS == 28
        uint signs = words[SIGNS_AT / 32] >> run & 0x01111111;
        codes |= signs << 3 | countbits(signs) << 31;
#elif SIGN_BITS
        codes |= field(SIGNS_AT + run % SIGN_BITS, 1) * 0x88888888;
#endif
        return codes;
    }

#if INDICES
    [ForceInline] uint entry(int i) {
        return uint(CODEBOOK[field(8 * i, 8) | field(HIGH_AT + i * HIGH_BITS, HIGH_BITS) << 8]);
    }
#endif

    // Its scales, and after them its minimums.
    [ForceInline] float factor(int i) {
        int number = int(field(SCALES_AT + i * SCALE_BITS, SCALE_BITS));
        return i < GROUPS ? float(number * TIMES + PLUS) * FACTOR : float(number);
    }
#elif GROUPS
    [ForceInline] uint nibbles(int run) { return words[run]; }

    [ForceInline] float factor(int i) {
#if TWO_LEVEL
        return float(int(field(32 * BITS + 8 * i, 8) << 24) >> 24);
#else
        return halves_of(field(32 * BITS + 16 * i, 16)).x;
#endif
    }
#endif
}

// 32 weights of a row.
struct Block {
#if GROUPS
    uint codes[8];  // a byte each. weight = code * scale - offset, with a pair for 16 weights
    float2 scales, offsets;

    __init(Record record) {
        EACH(i, 8) {
#if BITS == 8
            codes[i] = record.words[i];
#else
            codes[i] = record.nibbles(i / 2) >> i % 2 * 4 & 0x0F0F0F0F;
#endif
#if BITS == 5
            codes[i] |= (record.words[4] >> i & 0x01010101) << 4;
#elif BITS == 6
            codes[i] |= (record.words[4 + i / 4] >> i % 4 * 2 & 0x03030303) << 4;
#endif
#if TABLE
            codes[i] = looked_up(codes[i]);
#endif
        }
        float2 upper = TWO_LEVEL != 0 ? halves_of(record.uppers) : 1;
        scales = float2(record.factor(0), record.factor(GROUPS - 1)) * upper.x;
#if HAS_MINIMUM
        offsets = float2(record.factor(GROUPS), record.factor(2 * GROUPS - 1)) * upper.y;
#else
        offsets = scales * ZERO;
#endif
    }

    [ForceInline] float4 four(int i) { return bytes_of(codes[i]) * scales[i / 4] - offsets[i / 4]; }

#if ROUNDED
    float times(Rounded x) {
        const bool WIDE = BITS == 8 || TABLE != 0;  // its codes pass 127
        int2 sums = 0;
        EACH(i, 8) {
            uint own = WIDE ? codes[i] ^ 0x80808080 : codes[i];
            sums[i / 4] = dot4add_i8packed(own, x.codes[i / 4][i % 4], sums[i / 4]);
        }
        return dot(float2(sums), scales) * x.scale -
               dot(WIDE ? offsets - 128 * scales : offsets, x.sums);
    }
#endif
#else
    Record record;

    __init(Record own) { record = own; }

    [ForceInline] float4 four(int i) {
#if BITS == 32
        let w = record.words;
        return asfloat(uint4(w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]));
#else
        uint2 w = uint2(record.words[2 * i], record.words[2 * i + 1]);
#if BFLOAT
        return asfloat(uint4(w.x << 16, w.x & 0xFFFF0000, w.y << 16, w.y & 0xFFFF0000));
#else
        return halves_of(w);
#endif
#endif
    }
#endif

    [ForceInline] Eight eight(int i) { return Eight(four(2 * i), four(2 * i + 1)); }
}
