// Packed matrices: how they are laid out, and read back.
//
// A matrix is a run of panels of PANEL rows, padded with zeros, and a product reads a panel once
// from start to end. Float panels are as in panel.c. A quantised panel holds, for each GROUP
// columns and then each side (LANES rows):
//
//     codes      `bits` vectors. A lane has four columns of its row, as `dot` wants them. Below 8
//                bits, vector j < 4 has the low nibbles of quads j and j + 4, and the rest have
//                the higher bits of all eight quads
//     scales     [GROUP / group][LANES], float16, or int8 if two-level
//     minimums   likewise, if the layout has them
//
// Two-level layouts put float16 [scales, minimums][PANEL] before every SUPER_GROUP columns.
//
// In a compact layout, a side has a vector for each whole word of its rows' records, and then
// LANES bytes for each byte that is left.

// As in `ir/compact.py`. `factor` counts eighths.
typedef struct {
    int size, scales_at, scale_bits, times, plus, factor, indices, high_at, high_bits, signs_at,
        sign_bits;
} Compact;

typedef struct {
    int bits, span;  // of a code as it is stored, and as it is multiplied
    int group, zero;
    bool has_minimum, two_level;
    uint64_t table_low, table_high;  // if not 0, the 16 bytes that stored codes stand for
    Compact compact;
    const uint32_t *codebook;  // the one field that is not known while compiling
} Layout;

// The command line defines QUANTISED_LAYOUTS as X(number, the fields above) for each of them.
// Float layouts have the numbers of their `Format`.
#define X(number, ...) [number] = {__VA_ARGS__},
static const Layout layouts[] = {
    [FLOATS] = {32}, [HALVES] = {16}, [BFLOATS] = {16}, QUANTISED_LAYOUTS};
#undef X

INLINE int scale_bytes(Layout layout) { return layout.two_level ? LANES : 2 * LANES; }
INLINE int header_bytes(Layout layout) {
    return layout.two_level * (1 + layout.has_minimum) * 2 * PANEL;
}

INLINE int side_bytes(Layout layout) {
    if (layout.compact.size) return layout.compact.size * LANES;
    int scales = GROUP / layout.group * (1 + layout.has_minimum);
    return layout.bits * sizeof(vu) + scales * scale_bytes(layout);
}

INLINE int64_t header_at(Layout layout, int64_t group) {
    const int each = SUPER_GROUP / GROUP;
    return (uint64_t)group / each * (header_bytes(layout) + each * 2 * side_bytes(layout));
}

INLINE int64_t side_at(Layout layout, int64_t group, int side) {
    int64_t headers = (uint64_t)group / (SUPER_GROUP / GROUP) + 1;
    return headers * header_bytes(layout) + (2 * group + side) * side_bytes(layout);
}

INLINE uint8_t *panel_of(const Matrix *matrix, int64_t expert, int64_t panel) {
    return matrix->data + (expert * ceil_div(matrix->rows, PANEL) + panel) * matrix->panel_bytes;
}

// Where the bits above a quad's low nibble are: in which vector, and how far up in each byte.
INLINE int high_vector(Layout layout, int quad) { return 4 + quad * (layout.bits - 4) / 8; }
INLINE int high_shift(Layout layout, int quad) { return quad * (layout.bits - 4) % 8; }

// The stored code that counts as zero. Codes of 8 bits are moved to suit `dot`.
INLINE int zero_of(Layout layout) {
    return layout.span == 8 ? layout.zero - 128 + BYTE_ZERO : layout.zero;
}

// Of one side of one group: weight = code * scale - offset, with these for each part of the group.
typedef struct {
    vf scales[2], offsets[2];
} Factors;

// The upper level of one side's scales and minimums, if there is one.
INLINE void read_header(Layout layout, const uint8_t *header, int side, vf upper[2]) {
    UNROLL for (int kind = 0; kind < 2; kind++) {
        upper[kind] = splat(1);
        if (layout.two_level && kind <= layout.has_minimum)
            upper[kind] = from_f16(header + 2 * (kind * PANEL + side * LANES));
    }
}

// A field of each lane's record.
INLINE vu field_of(Compact c, const uint8_t *data, int at, int bits) {
    vu word = {0};
    if (at / 32 < c.size / 4) word = READ(vu, data + at / 32 * sizeof(vu));
    else {
        UNROLL for (int byte = at / 8; byte <= (at + bits - 1) / 8; byte++)
            word |= ((vu)from_i8(data + byte * LANES) & 255) << byte % 4 * 8;
    }
    return bits == 32 ? word : word >> at % 32 & ((1u << bits) - 1);
}

INLINE vu entry_of(Layout layout, const uint8_t *data, int number) {
    const Compact c = layout.compact;
    vu index = field_of(c, data, 8 * number, 8);
    if (c.high_bits) index |= field_of(c, data, c.high_at + number * c.high_bits, c.high_bits) << 8;
    return gather_words(layout.codebook, index);
}

INLINE void unpack_records(Layout layout, const uint8_t *data, vu out[GROUP / 4]) {
    const Compact c = layout.compact;
    vu signs = c.sign_bits ? field_of(c, data, c.signs_at, c.sign_bits) : (vu){0};
    if (c.sign_bits == 28) {
        vu parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs |= (parity ^ parity << 4) & 0xF0000000;
    }
    UNROLL for (int run = 0; run < 4; run++) {
        vu codes;
        if (!c.indices) codes = field_of(c, data, run / 2 * 32, 32) >> run % 2 * 2 & 0x33333333;
        else if (c.indices == 4) codes = entry_of(layout, data, run);
        else codes = entry_of(layout, data, 2 * run) | entry_of(layout, data, 2 * run + 1) << 4;
        if (c.sign_bits >= 28) codes |= signs << (3 - run) & 0x88888888;
        else if (c.sign_bits) codes |= -(signs >> run % c.sign_bits & 1) & 0x88888888;
        UNROLL for (int i = 0; i < 2; i++) {
            const vu quad = codes >> 4 * i & 0x0F0F0F0F;
            out[2 * run + i] =
                layout.table_high ? look_up(layout.table_low, layout.table_high, quad) : quad;
        }
    }
}

INLINE void unpack_codes(Layout layout, const uint8_t *data, vu out[GROUP / 4]) {
    if (layout.compact.size) return unpack_records(layout, data, out);
    UNROLL for (int quad = 0; quad < GROUP / 4; quad++) {
        if (layout.bits == 8) {
            out[quad] = READ(vu, data + quad * sizeof(vu));
            continue;
        }
        vu codes = READ(vu, data + quad % 4 * sizeof(vu)) >> (quad & 4) & 0x0F0F0F0F;
        if (layout.bits > 4) {
            vu high = READ(vu, data + high_vector(layout, quad) * sizeof(vu));
            int shift = high_shift(layout, quad);
            high = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
            codes |= high & (layout.bits == 5 ? 0x10101010 : 0x30303030);
        }
        if (layout.table_high) {
            const uint64_t signs = layout.span == 8 && !BYTE_ZERO ? 0x8080808080808080 : 0;
            codes = look_up(layout.table_low ^ signs, layout.table_high ^ signs, codes);
        }
        out[quad] = codes;
    }
}

INLINE void unpack_factors(Layout layout, const uint8_t *data, const vf upper[2], Factors *out) {
    const uint8_t *lower = data + layout.bits * sizeof(vu);
    const int parts = GROUP / layout.group;
    UNROLL for (int part = 0; part < parts; part++) {
        vf factors[2];  // the scale and the minimum
        UNROLL for (int kind = 0; kind <= layout.has_minimum; kind++) {
            const uint8_t *at = lower + (kind * parts + part) * scale_bytes(layout);
            const Compact c = layout.compact;
            if (c.size) {
                const int own = c.scales_at + (kind * parts + part) * c.scale_bits;
                const vf field = to_floats((vi)field_of(c, data, own, c.scale_bits));
                factors[kind] = (field * (c.times * c.factor / 8.f) + c.plus * c.factor / 8.f) * upper[kind];
                continue;
            }
            factors[kind] = layout.two_level ? to_floats(from_i8(at)) * upper[kind] : from_f16(at);
        }
        out->scales[part] = factors[0];
        out->offsets[part] = layout.has_minimum ? factors[1] : factors[0] * (float)zero_of(layout);
        if (layout.has_minimum && zero_of(layout))
            out->offsets[part] += factors[0] * (float)zero_of(layout);
    }
}

INLINE void expand_as(Layout layout, const uint8_t *panel, int64_t group, Sums *out) {
    for (int side = 0; side < 2; side++) {
        const uint8_t *data = panel + side_at(layout, group, side);
        vu quads[GROUP / 4];
        Factors w;
        vf upper[2];
        read_header(layout, panel + header_at(layout, group), side, upper);
        unpack_codes(layout, data, quads);
        unpack_factors(layout, data, upper, &w);
        for (int quad = 0; quad < GROUP / 4; quad++) {
            int part = 4 * quad / layout.group;
            UNROLL for (int byte = 0; byte < 4; byte++) {
                vu top = quads[quad] << (24 - 8 * byte);
                vi codes = layout.span == 8 && !BYTE_ZERO ? (vi)top >> 24 : (vi)(top >> 24);
                out[4 * quad + byte][side] = to_floats(codes) * w.scales[part] - w.offsets[part];
            }
        }
    }
}

// One group of a panel, as FLOATS.
static void expand(const Matrix *matrix, const uint8_t *panel, int64_t group, Sums out[GROUP]) {
    switch (matrix->layout) {
#define X(number, ...) \
    case number: expand_as((Layout){__VA_ARGS__, matrix->codebook}, panel, group, out); return;
        QUANTISED_LAYOUTS
#undef X
    }
    for (int i = 0; i < GROUP; i++) {
        const uint8_t *step = panel + (group * GROUP + i) * step_bytes(matrix->layout);
        for (int side = 0; side < 2; side++) out[i][side] = widen(matrix->layout, step, side);
    }
}
