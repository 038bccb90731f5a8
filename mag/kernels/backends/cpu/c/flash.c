// One page's part in flash attention, for a block of queries that share a key head.
//
// Codes are multiplied as stored. A value's scale goes into the share that multiplies it, which is
// then rounded to 16 bits. Unwritten tokens may hold any bits: their scores are replaced, their
// codes meet shares of zero, and their floats are masked or never read.
#define PAGE_VECTORS (PAGE_TOKENS / LANES)
#define PAGE_PANELS (PAGE_TOKENS / PANEL)

typedef struct {
    int32_t first, end;
} Range;

typedef struct {
    const Pages *pages;
    float scale;
    Inputs queries;
    Range sights[MAX_BLOCK];  // the positions that a query sees
    float tops[MAX_BLOCK];    // its largest score so far
    vf totals[MAX_BLOCK];     // the sum of its shares so far, spread over lanes
    vf *offsets;              // [dim / GROUP][query]: likewise, of shares times the values' offsets
    Sums *outs;               // [dim / PANEL][query]
    Sums scores[PAGE_PANELS][MAX_BLOCK];
    vf shares[MAX_BLOCK][PAGE_VECTORS];
} Flash;

// The tokens of a page that are written, and the distance in bytes to the same head's next page.
typedef struct {
    const uint8_t *keys, *values;
    int64_t position, tokens, ahead;
} Page;

static void score(Flash *f, const Page *page) {
    const Matrix *keys = &f->pages->keys;
    for (int64_t panel = 0; panel * PANEL < page->tokens; panel++)
        multiply(keys, page->keys + panel * keys->panel_bytes, NULL, page->ahead, &f->queries,
                 f->scores[panel]);
}

// Turns scores into shares, relative to the largest score so far.
static void soften(Flash *f, const Page *page) {
    for (int64_t q = 0, count = f->queries.count, dim = f->pages->dim; q < count; q++) {
        int32_t first = f->sights[q].first - page->position;
        int32_t end = f->sights[q].end - page->position;
        vf scores[PAGE_VECTORS], top = splat(-INFINITY), sum = {0};
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
            scores[i] = f->scores[i / 2][q][i % 2] * f->scale;
            if (first > 0 || end < PAGE_TOKENS) {
                vi tokens = lane_numbers() + i * LANES;
                scores[i] = choose((tokens >= first) & (tokens < end), scores[i], splat(-INFINITY));
            }
            top = larger(top, scores[i]);
        }
        if (any_above(top, splat(f->tops[q]))) {
            float highest = largest(top);
            vf fade = exponential(splat(f->tops[q] - highest));
            f->tops[q] = highest;
            f->totals[q] *= fade;
            for (int64_t group = 0; group < dim / GROUP; group++)
                f->offsets[group * count + q] *= fade;
            for (int64_t panel = 0; panel < dim / PANEL; panel++)
                for (int side = 0; side < 2; side++) f->outs[panel * count + q][side] *= fade;
        }
        top = splat(f->tops[q]);
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++)
            sum += f->shares[q][i] = exponential(scores[i] - top);
        f->totals[q] += sum;
    }
}

static void mix_halves(Flash *f, const Page *page) {
    int64_t count = f->queries.count;
    const float *rows[MAX_BLOCK];
    for (int64_t q = 0; q < count; q++) rows[q] = (const float *)f->shares[q];
    for (int64_t panel = 0; panel < f->pages->dim / PANEL; panel++) {
        Strip strip = {page->values + value_panel_at(16, panel), page->tokens, 0, page->ahead};
        multiply_strip(HALVES, &strip, rows, count, f->outs + panel * count, true);
    }
}

// A query's rounded shares, paired like the codes, and what one unit of them is worth.
typedef struct {
    vi pairs[HALF_PAGE / LANES];
    float unit;
} Rounded;

INLINE void mix_tile(int bits, int rows, const vw *panel, int64_t ahead, const Rounded *shares,
                     Sums *outs) {
#ifdef PAIR_CHAINS
    const int chains = 2 * rows <= PAIR_ROWS ? 2 : 1;
#else
    const int chains = 1;
#endif
    Pairs sums[PAIR_ROWS][2];
    UNROLL for (int r = 0; r < rows * chains; r++) sums[r][0] = sums[r][1] = (Pairs){0};
    for (int64_t first = 0; first < HALF_PAGE; first += 2, panel += bits / 4) {
        UNROLL for (int step = 0; step < 2; step++) {
            if (step * 2 * bits % 16 == 0) fetch((const char *)(panel + step) + ahead, 1);
            UNROLL for (int side = 0; side < 2; side++) {
                const int bit = (2 * step + side) * bits;
                vw codes = panel[bit / 16] << (16 - bits - bit % 16) >> (16 - bits);
                UNROLL for (int r = 0; r < rows; r++) {
                    Pairs *sum = &sums[step % chains * rows + r][side];
                    *sum = add_pairs(*sum, codes, ((const int32_t *)shares[r].pairs)[first + step]);
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int side = 0; side < 2; side++) {
#ifdef PAIR_CHAINS
            if (chains == 2) sums[r][side] += sums[rows + r][side];
#endif
            outs[r][side] += pairs_total(sums[r][side]) * shares[r].unit;
        }
}

INLINE void mix_panel(int bits, const vw *panel, int64_t ahead, const Rounded *shares, int64_t rows,
                      Sums *outs) {
    int64_t r = 0;
    for (; r + PAIR_ROWS <= rows; r += PAIR_ROWS)
        mix_tile(bits, PAIR_ROWS, panel, ahead, shares + r, outs + r);
    if (PAIR_ROWS > 4 && rows & 4) mix_tile(bits, 4, panel, ahead, shares + r, outs + r), r += 4;
    if (rows & 2) mix_tile(bits, 2, panel, ahead, shares + r, outs + r), r += 2;
    if (rows & 1) mix_tile(bits, 1, panel, ahead, shares + r, outs + r);
}

static void mix_codes(Flash *f, const Page *page) {
    const Pages *pages = f->pages;
    int64_t count = f->queries.count, groups = pages->dim / GROUP, bits = pages->value_bits;
    vf scales[groups][PAGE_VECTORS], offsets[groups][PAGE_VECTORS], widest[PAGE_VECTORS] = {0};
    for (int64_t group = 0; group < groups; group++) {
        const half *stored = value_scales(pages, page->values, group);
        fetch((const char *)stored + page->ahead, 2 * PAGE_TOKENS * sizeof(half));
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
            vi written = lane_numbers() + i * LANES < (int32_t)page->tokens;
            vf scale = (vf)((vi)from_f16(stored + i * LANES) & written);
            vf minimum = (vf)((vi)from_f16(stored + PAGE_TOKENS + i * LANES) & written);
            scales[group][i] = scale;
            offsets[group][i] = minimum - scale * (float)(1 << (bits - 1));
            widest[i] = larger(widest[i], scale);
        }
    }

    // The unit depends only on tokens that the query sees, so chunking does not change the
    // rounding.
    Rounded rounded[MAX_BLOCK];
    float inverses[MAX_BLOCK];
    for (int64_t q = 0; q < count; q++) {
        vf top = splat(1e-30f);
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++)
            top = larger(top, f->shares[q][i] * widest[i]);
        rounded[q].unit = largest(top) * (1.f / 32760);
        inverses[q] = 1 / rounded[q].unit;
    }
    for (int64_t group = 0; group < groups; group++) {
        for (int64_t q = 0; q < count; q++) {
            vf offset = {0};
            vu words[PAGE_VECTORS];  // in the low half of each, as in `nearest`
            UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
                offset += f->shares[q][i] * offsets[group][i];
                words[i] = (vu)(f->shares[q][i] * scales[group][i] * inverses[q] + 0x1.8p23f);
            }
            f->offsets[group * count + q] += offset;
            UNROLL for (int i = 0; i < PAGE_VECTORS / 2; i++)
                rounded[q].pairs[i] = (vi)((words[i] & 0xFFFF) | words[PAGE_VECTORS / 2 + i] << 16);
        }
        for (int64_t panel = group * GROUP / PANEL; panel < (group + 1) * GROUP / PANEL; panel++) {
            const vw *codes = (const vw *)(page->values + value_panel_at(bits, panel));
            if (bits == 4)
                mix_panel(4, codes, page->ahead, rounded, count, f->outs + panel * count);
            else mix_panel(8, codes, page->ahead, rounded, count, f->outs + panel * count);
        }
    }
}

// Takes over what another block has summed for the same queries, which are from `at` on there.
static void carry_on(Flash *f, const Flash *from, int64_t at) {
    int64_t count = f->queries.count, all = from->queries.count, dim = f->pages->dim;
    memcpy(f->tops, from->tops + at, count * sizeof(float));
    memcpy(f->totals, from->totals + at, count * sizeof(vf));
    for (int64_t group = 0; group < dim / GROUP; group++)
        memcpy(f->offsets + group * count, from->offsets + group * all + at, count * sizeof(vf));
    for (int64_t panel = 0; panel < dim / PANEL; panel++)
        memcpy(f->outs + panel * count, from->outs + panel * all + at, count * sizeof(Sums));
}

static void take_page(Flash *f, const Page *page) {
    score(f, page);
    soften(f, page);
    if (f->pages->value_bits == 16) mix_halves(f, page);
    else mix_codes(f, page);
}
