// The layout of keys and values, and writing them. A page has each head's keys, then its values.
//
// Keys are a matrix (see matrix.c) with a row for each token. Values are [dim / PANEL] panels in
// which an output is a place in the head and the depth runs over tokens. In float16 those are as
// in panel.c. Otherwise codes are signed, and a panel is HALF_PAGE steps, each with two sides:
// these fill the bit fields of a run of vectors of words, from the low bits up. In each lane, the
// low word has token `step` and the high word token HALF_PAGE + `step`, as `add_pairs` wants them.
// After the panels come float16 [dim / GROUP][scales, minimums][PAGE_TOKENS].
#define HALF_PAGE (PAGE_TOKENS / 2)

INLINE uint8_t *keys_of(const Pages *pages, int64_t slot, int64_t page, int64_t head) {
    int64_t item = pages->table[slot * pages->table_width + page];
    return pages->data + item * pages->page_bytes + head * (pages->key_bytes + pages->value_bytes);
}

INLINE int64_t value_panel_at(int64_t bits, int64_t panel) {
    return panel * PAGE_TOKENS * PANEL * bits / 8;
}

// The minimums are PAGE_TOKENS further on.
INLINE half *value_scales(const Pages *pages, const uint8_t *values, int64_t group) {
    return (half *)(values + value_panel_at(pages->value_bits, pages->dim / PANEL)) +
           group * 2 * PAGE_TOKENS;
}

// One group, exactly as `planes.quantise` codes it.
INLINE void encode(const float *x, int64_t bits, vi codes[GROUP / LANES], half *scale,
                   half *minimum) {
    vf lows = load(x), highs = lows;
    for (int i = LANES; i < GROUP; i += LANES)
        lows = smaller(lows, load(x + i)), highs = larger(highs, load(x + i));
    float below = largest(-lows), top = (1 << bits) - 1;
    *scale = to_half((largest(highs) + below) / top);
    *minimum = to_half(below);
    float step = from_half(*scale), lift = from_half(*minimum);
    for (int i = 0; i < GROUP / LANES; i++) {
        vf steps = (load(x + i * LANES) + lift) / (step > 1e-30f ? step : 1e-30f);
        codes[i] = nearest(smaller(splat(top), larger(splat(0), steps)));
    }
}

static void store_key(const Pages *pages, uint8_t *keys, int64_t token, const float *x) {
    int64_t dim = pages->dim;
    half halves[dim], scales[dim / GROUP], minimums[dim / GROUP];
    uint8_t bytes[dim];
    Pack row = {pages->keys, bytes, (uint8_t *)scales, (uint8_t *)minimums};
    if (pages->keys.layout == HALVES) {
        for (int64_t i = 0; i < dim; i++) halves[i] = to_half(x[i]);
        row.codes = (uint8_t *)halves;
    } else {
        for (int64_t group = 0; group < dim / GROUP; group++) {
            vi codes[GROUP / LANES];
            encode(x + group * GROUP, 8, codes, scales + group, minimums + group);
            for (int i = 0; i < GROUP / LANES; i++)
                store_bytes(bytes + group * GROUP + i * LANES, codes[i]);
        }
    }
    pack_row(&row, 0, keys + token / PANEL * pages->keys.panel_bytes, token % PANEL);
}

static void store_value(const Pages *pages, uint8_t *values, int64_t token, const float *x) {
    int64_t bits = pages->value_bits;
    if (bits == 16) {
        for (int64_t panel = 0; panel < pages->dim / PANEL; panel++) {
            half *step = (half *)(values + value_panel_at(bits, panel)) + token * PANEL;
            for (int i = 0; i < PANEL; i++) step[i] = to_half(x[panel * PANEL + i]);
        }
        return;
    }
    uint32_t first_bit = token % HALF_PAGE * 2 * bits, mask = (1 << bits) - 1,
             sign = 1 << (bits - 1);
    for (int64_t group = 0; group < pages->dim / GROUP; group++) {
        vi codes[GROUP / LANES];
        half *scale = value_scales(pages, values, group) + token;
        encode(x + group * GROUP, bits, codes, scale, scale + PAGE_TOKENS);
        for (int i = 0; i < GROUP / LANES; i++) {
            vu *words = (vu *)(values + value_panel_at(bits, group * GROUP / PANEL + i / 2)) +
                        first_bit / 16;
            uint32_t shift = token / HALF_PAGE * 16 + first_bit % 16 + i % 2 * bits;
            *words = (*words & ~(mask << shift)) | ((vu)codes[i] ^ sign) << shift;
        }
    }
}

// `turn` has the cosines and then the sines.
static void rotate(const Append *op, float *out, const float *x, const Scaling *scaling,
                   const float *turn) {
    if (scaling->weight) normalise(out, x, scaling);
    else memcpy(out, x, op->pages.dim * sizeof(float));
    for (int64_t i = 0, n = op->pairs; i < n; i += LANES) {
        vf a = load_some(out + i, n - i), b = load_some(out + n + i, n - i);
        vf cosine = load_some(turn + i, n - i), sine = load_some(turn + n + i, n - i);
        store_some(out + i, a * cosine - b * sine, n - i);
        store_some(out + n + i, b * cosine + a * sine, n - i);
    }
}

static void rotate_row(const void *context, int64_t row) {
    const Append *op = context;
    int64_t position = session_of(&op->rows, row / op->rows.tokens).start + row % op->rows.tokens;
    int64_t dim = op->pages.dim, width = op->heads * dim, key_width = op->pages.heads * dim;
    float turn[dim];
    for (int64_t i = 0; i < op->pairs; i++) {
        float angle = position * op->frequencies[i];
        turn[i] = cosf(angle), turn[op->pairs + i] = sinf(angle);
    }
    for (int64_t at = row * width; at < (row + 1) * width; at += dim)
        rotate(op, op->queries + at, op->q + at, &op->q_scaling, turn);
    for (int64_t at = row * key_width; at < (row + 1) * key_width; at += dim)
        rotate(op, op->keys + at, op->k + at, &op->k_scaling, turn);
    if (op->blocks)
        round_to_blocks((Block *)op->blocks + row * width / GROUP, op->queries + row * width,
                        width);
}

INLINE int64_t pages_touched(const Rows *rows) {
    return ceil_div(rows->tokens - 1, PAGE_TOKENS) + 1;
}

// Tokens share bytes, so an item is all that one head adds to one page.
static void store_item(const void *context, int64_t item, int thread) {
    const Append *op = context;
    const Pages *pages = &op->pages;
    int64_t head = item % pages->heads, index = item / pages->heads / pages_touched(&op->rows);
    Session session = session_of(&op->rows, index);
    int64_t page = session.start / PAGE_TOKENS + item / pages->heads % pages_touched(&op->rows);
    int64_t end = least(session.start + session.count, (page + 1) * PAGE_TOKENS);
    for (int64_t position = most(session.start, page * PAGE_TOKENS); position < end; position++) {
        int64_t row = index * op->rows.tokens + position - session.start;
        int64_t at = (row * pages->heads + head) * pages->dim;
        uint8_t *keys = keys_of(pages, session.slot, page, head);
        store_key(pages, keys, position % PAGE_TOKENS, op->keys + at);
        store_value(pages, keys + pages->key_bytes, position % PAGE_TOKENS, op->v + at);
    }
}

static void run_Append(Pool *pool, const Append *op) {
    each_row(pool, op, 2 * op->heads * op->pages.dim, rotate_row);
    parallel(pool, op->rows.sessions * pages_touched(&op->rows) * op->pages.heads, store_item, op);
}
