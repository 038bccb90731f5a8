// Products with matrices that are laid out for the GPU, so that experts in RAM are held once.
// `backends/triton/core/packing.py` describes the bands and tiles.
//
// A word there has its codes in pairs 16 bits apart. So inputs are rounded to 16 bits, with a
// scale for each tile, and are put in the order in which the words yield their pairs.
#define BAND 16
#define TILE 64

typedef enum { NARROW, BYTES, TABLED, RECORDS } TileForm;

INLINE TileForm tile_form(Layout layout) {
    if (layout.compact.size) return RECORDS;
    return layout.table_high ? TABLED : layout.bits == 8 ? BYTES : NARROW;
}

// A tile's columns of one input row.
typedef struct {
    _Alignas(64) int16_t pairs[2 * TILE];  // [step][16 lanes][2]; for RECORDS, [step][2 lanes][2]
    float totals[4];                       // of groups, as they meet the weights' offsets
    float scale, unused[11];               // a whole vector is read at `totals`
} TileInputs;

INLINE vf two_repeated(const void *p) {
    typedef uint64_t Twos __attribute__((vector_size(4 * LANES)));
    return (vf)((Twos){0} + READ(uint64_t, p));
}

INLINE vf pick_floats(const float *table, int first, vi places) {
    return (vf)pick_words((const uint32_t *)table, first, places);
}

// Two-level scales have the middle two of each four bytes the other way round.
#define AS_STORED(layout, n) ((layout).two_level ? (n) ^ (((n) ^ (n) >> 1) & 1) * 3 : (n))

INLINE int column_of(TileForm form, int pair, int member) {
    const int step = pair / 16, t = pair / 4 % 4;
    switch (form) {
    case NARROW: return 32 * (pair % 2) + 8 * step + 2 * t + member;
    case BYTES: return 16 * (pair % 4) + 8 * step + 2 * t + member;
    case TABLED: return 16 * (pair % 4) + 8 * member + 2 * t + step;
    default: return 32 * (pair % 2) + pair / 4 * 4 + pair / 2 % 2 + 2 * member;
    }
}

INLINE void order_pairs(TileForm form, const int32_t *codes, int16_t *pairs) {
    _Pragma("GCC unroll 128") for (int i = 0; i < (form == NARROW ? 2 : 1) * TILE; i++)
        pairs[i] = codes[column_of(form, i / 2, i % 2)];
}

static void round_tiles(const TiledMatrix *matrix, const float *x, TileInputs *out) {
    const Layout layout = layouts[matrix->layout];
    const int groups = TILE / layout.group, kinds = 1 + layout.has_minimum;
    for (int64_t first = 0; first < matrix->columns; first += TILE, out++) {
        vf some[TILE / LANES], tops = {0}, spoilt = {0}, sums[4] = {0};
        UNROLL for (int i = 0; i < TILE / LANES; i++) {
            const int64_t at = first + i * LANES;
            some[i] = at < matrix->columns ? load(x + at) : splat(0);
            tops = larger(tops, magnitude(some[i])), spoilt += taint(some[i]);
        }
        const float scale = largest(tops) / 32767, inverse = scale > 1e-35f ? 1 / scale : 0;
        int32_t codes[TILE];
        UNROLL for (int i = 0; i < TILE / LANES; i++) {
            const vi own = nearest(some[i] * inverse);
            memcpy(codes + i * LANES, &own, sizeof own);
            sums[i * LANES / 16] += to_floats(own);
        }
        out->scale = scale + total(spoilt);
        float of_group[4] = {0};
        UNROLL for (int i = 0; i < 4; i++) of_group[i * groups / 4] += total(sums[i]) * scale;
        switch (tile_form(layout)) {
        case NARROW: order_pairs(NARROW, codes, out->pairs); break;
        case BYTES: order_pairs(BYTES, codes, out->pairs); break;
        case TABLED: order_pairs(TABLED, codes, out->pairs); break;
        case RECORDS:
            order_pairs(RECORDS, codes, out->pairs);
            for (int i = 0; i < 4; i++) out->totals[i] = of_group[i % 2 * groups / 2 + i / 2];
            continue;
        }
        for (int i = 0; i < 4; i++) {
            const int number = AS_STORED(layout, i);
            const float own = of_group[(number >> layout.has_minimum) & (groups - 1)];
            out->totals[i] = number & (kinds - 1) ? own : -layout.zero * own;
        }
    }
}

// Adds the products of LANES of the 16 words that a tile has for g, with their inputs. A NARROW
// word has 32 columns of a row, in one or two parts. Other words give 16 columns of row g + 8h.
INLINE vi add_words(Layout layout, const uint32_t *low, const uint32_t *high, int g, int first,
                    int h, int part, const TileInputs *x, vi sum) {
    const int at = 16 * g + first;
    const vi lane = lane_numbers();
    const int16_t *pairs = x->pairs + 2 * first;
    vu words = READ(vu, low + at + (tile_form(layout) == BYTES ? 128 * h : 0));
    if (tile_form(layout) == NARROW) {
        const int more = layout.bits - 4, steps = layout.group / 8;
        vu above = {0};
        if (more == 1) above = pick_words(high, at / 4, lane >> 2) >> (vu)((lane & 3) * 4);
        if (more == 2) above = pick_words(high, at / 2, lane >> 1) >> (vu)((lane & 1) * 8);
        UNROLL for (int step = part * steps; step < (part + 1) * steps; step++) {
            vu codes = words >> 4 * step & 0x000F000F;
            const int up = 4 - more * step;
            if (more) codes |= (up < 0 ? above >> -up : above << up) & (more * 2 - 1) * 0x00100010;
            sum = add_products(sum, codes, READ(vu, pairs + 32 * step));
        }
        return sum;
    }
    if (tile_form(layout) == TABLED) {
        words = h ? (words >> 16 & 0x0F0F) | (words >> 4 & 0x0F0F0000)
                  : (words & 0x0F0F) | (words << 12 & 0x0F0F0000);
        words = look_up(layout.table_low, layout.table_high, words);
    }
    sum = add_products(sum, words & 0x00FF00FF, READ(vu, pairs));
    return add_products(sum, words >> 8 & 0x00FF00FF, READ(vu, pairs + 32));
}

// `next` is the band to be read after this one.
INLINE void multiply_planes(Layout layout, const TiledMatrix *m, const uint32_t *band,
                            const uint32_t *next, const TileInputs *x, float out[BAND]) {
    const bool narrow = tile_form(layout) == NARROW;
    const int kinds = 1 + layout.has_minimum, groups = TILE / layout.group;
    const int each = groups * kinds, vectors = BAND * each / LANES;  // a row's scales and minimums
    const int64_t tiles = ceil_div(m->columns, TILE), ahead = m->stride / tiles;
    const vi lane = lane_numbers();
    vf sums[BAND], offsets[TILE / LANES] = {0}, upper[TILE / LANES] = {0};
    for (int i = 0; i < BAND; i += 1 + narrow) sums[i] = splat(0);
    for (int64_t tile = 0; tile < tiles; tile++, x++) {
        fetch(next + tile * ahead, 128 * layout.bits + 128);
        if (layout.two_level && tile % 4 == 0) {
            const half *halves = (const half *)(band + m->super_at + 4 * tile);
            const vi number = AS_STORED(layout, lane), own = number / each * 2 + number % kinds;
            float both[2 * BAND];
            UNROLL for (int i = 0; i < 2 * BAND; i += LANES) store(both + i, from_f16(halves + i));
            UNROLL for (int i = 0; i < vectors; i++)
                upper[i] = pick_floats(both, i * LANES * 2 / each, own);
        }
        const uint8_t *lower = (const uint8_t *)(band + m->scales_at);
        const vf totals = pick_floats(x->totals, 0, lane & 3);
        float numbers[TILE];
        UNROLL for (int i = 0; i < vectors; i++) {
            const int64_t at = tile * BAND * each + i * LANES;
            const vf own = layout.two_level ? to_floats(from_i8(lower + at) ^ -128) * upper[i]
                                            : from_f16(lower + 2 * at);
            offsets[i] += own * totals;
            store(numbers + i * LANES, own * x->scale);
        }
        const uint32_t *low = band + tile * (layout.bits == 8 ? 256 : 128);
        const uint32_t *high = band + m->high_at + tile * 32 * (layout.bits - 4);
        _Pragma("GCC unroll 2") for (int g = 0; g < 8; g++)
            UNROLL for (int h = 0; h < 2 - narrow; h++)
                UNROLL for (int part = 0; part < (narrow ? groups / 2 : 1); part++) {
                    vi whole = {0};
                    UNROLL for (int i = 0; i < 16; i += LANES)
                        whole = add_words(layout, low, high, g, i, h, part, x, whole);
                    const vi group = (lane & 3) * groups / (narrow ? 2 : 4) + h * groups + part;
                    const vi scale = AS_STORED(layout, group * kinds);
                    sums[2 * g + h] += to_floats(whole) * pick_floats(numbers, 2 * g * each, scale);
                }
    }
    const float *offset = (const float *)offsets;
    for (int g = 0; g < 8; g++)
        UNROLL for (int h = 0; h < 2; h++) {
            const vf own = sums[2 * g + h * !narrow];
            float sum = total(narrow ? choose((lane >> 1 & 1) == h, own, splat(0)) : own);
            UNROLL for (int i = h * each; i < (h + 1) * each; i++)
                sum += offset[2 * g * each + AS_STORED(layout, i)];
            out[g + 8 * h] = sum;
        }
}

// A lane has a record. Those of a vector are made to look like a side of layout.c.
INLINE void multiply_records(Layout layout, const TiledMatrix *m, const uint32_t *band,
                             const uint32_t *next, const TileInputs *x, float out[BAND]) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    const int size = layout.compact.size, kinds = 1 + layout.has_minimum;
    const int parts = GROUP / layout.group;
    const int64_t tiles = ceil_div(m->columns, TILE), ahead = m->stride / tiles;
    layout.compact.size = (size + 3) / 4 * 4;
    vf sums[2 * BAND / LANES] = {0};
    float uppers[2 * BAND] = {0};
    for (int64_t tile = 0; tile < tiles; tile++, x++) {
        fetch(next + tile * ahead, 32 * size + 32);
        for (int i = 0; tile % 4 == 0 && i < BAND * kinds; i += LANES)
            store(uppers + i, from_f16((const half *)(band + m->super_at + 2 * tile * kinds) + i));
        const uint8_t *records = (const uint8_t *)(band + tile * 8 * size);
        _Pragma("GCC unroll 1") for (int first = 0; first < 2 * BAND; first += LANES) {
            vu side[4] = {0}, quads[GROUP / 4];
            UNROLL for (int i = 0; i < size / 4; i++)
                side[i] = READ(vu, records + 128 * i + 4 * first);
            const uint8_t *rest = records + size / 4 * 128;
            const int two = size & 2;
            if (two) side[size / 4] = __builtin_convertvector(READ(Halves, rest + 2 * first), vu);
            if (size & 1) side[size / 4] |= ((vu)from_i8(rest + 32 * two + first) & 255) << 8 * two;
            vf upper[2] = {0};
            UNROLL for (int kind = 0; kind < kinds; kind++)
                upper[kind] = pick_floats(uppers, first / 2 * kinds,
                                          (lane_numbers() >> 1) * kinds + kind);
            Factors w;
            unpack_records(layout, (const uint8_t *)side, quads);
            unpack_factors(layout, (const uint8_t *)side, upper, &w);
            UNROLL for (int part = 0; part < parts; part++) {
                vi whole[2] = {0};
                UNROLL for (int step = 16 * part / parts; step < 16 * (part + 1) / parts; step++)
                    whole[step % 2] = add_products(whole[step % 2],
                                                   quads[step / 2] >> step % 2 * 8 & 0x00FF00FF,
                                                   (vu)two_repeated(x->pairs + 4 * step));
                sums[first / LANES] += to_floats(whole[0] + whole[1]) * w.scales[part] * x->scale -
                                       w.offsets[part] * two_repeated(x->totals + 2 * part);
            }
        }
    }
    const float *halves = (const float *)sums;
    for (int row = 0; row < BAND; row++) out[row] = halves[2 * row] + halves[2 * row + 1];
}

INLINE const uint32_t *band_of(const TiledMatrix *matrix, int64_t offset, int64_t band) {
    return (const uint32_t *)(matrix->data + offset) + band * matrix->stride;
}

INLINE void multiply_band_as(Layout layout, const TiledMatrix *matrix, const uint32_t *band,
                             const uint32_t *next, const TileInputs *x, float out[BAND]) {
    if (layout.compact.size) multiply_records(layout, matrix, band, next, x, out);
    else multiply_planes(layout, matrix, band, next, x, out);
}

static void multiply_band(const TiledMatrix *matrix, const uint32_t *band, const uint32_t *next,
                          const TileInputs *x, float out[BAND]) {
    switch (matrix->layout) {
#define X(number, ...)                                                                         \
    case number:                                                                               \
        multiply_band_as((Layout){__VA_ARGS__, matrix->codebook}, matrix, band, next, x, out); \
        break;
        QUANTISED_LAYOUTS
#undef X
    }
}

#undef AS_STORED
