// The layout of keys and values, and writing them. A page has each head's keys, then its values.
//
// Keys are a matrix (see layout.c) with a row for each token. Values are [dim / PANEL] panels in
// which an output is a place in the head and the depth runs over tokens. In float16 those are as
// in panel.c. Otherwise codes are signed, and a panel is HALF_PAGE steps, each with two sides:
// these fill the bit fields of a run of vectors of words, from the low bits up. In each lane, the
// low word has token `step` and the high word token HALF_PAGE + `step`, as `add_pairs` wants them.
// After the panels come float16 [dim / GROUP][scales, minimums][PAGE_TOKENS].
//
// A store that is read `by_token` has a record for each key, and then for each value: float16, or
// else the codes and then each group's scale and minimum. Byte i of a group of 4-bit codes has
// codes i and GROUP / 2 + i. A `pooled` store is float16 [dim][blocks of the page].
#define HALF_PAGE (PAGE_TOKENS / 2)

INLINE uint8_t *page_at(const Places *places, Session session, int64_t page) {
    int64_t owner = places->by_row ? session.index : session.slot;
    if (places->table)
        return places->data + places->table[owner * places->pages + page] * places->page_bytes;
    return places->data + owner * places->stride + page % places->pages * places->page_bytes;
}

INLINE int64_t head_bytes(const Pages *pages) { return pages->key_bytes + pages->value_bytes; }

INLINE uint8_t *keys_of(const Pages *pages, Session session, int64_t page, int64_t head) {
    return page_at(&pages->places, session, page) + head * head_bytes(pages);
}

// The oldest position that a query at `position` sees.
INLINE int64_t oldest_for(const Pages *pages, int64_t position) {
    return pages->window ? most(0, position - pages->window + 1) : 0;
}

INLINE int64_t value_panel_at(int64_t bits, int64_t panel) {
    return panel * PAGE_TOKENS * PANEL * bits / 8;
}

// The minimums are PAGE_TOKENS further on.
INLINE half *value_scales(const Pages *pages, const uint8_t *values, int64_t group) {
    return (half *)(values + value_panel_at(pages->value_bits, pages->dim / PANEL)) +
           group * 2 * PAGE_TOKENS;
}

// One group, exactly as `quantise` codes it.
INLINE void encode(const float *x, int64_t bits, vi codes[GROUP / LANES], half *scale,
                   half *minimum) {
    vf lows = load(x), highs = lows, taints = taint(lows);
    for (int i = LANES; i < GROUP; i += LANES) {
        lows = smaller(lows, load(x + i)), highs = larger(highs, load(x + i));
        taints += taint(load(x + i));
    }
    float below = largest(-lows), top = (1 << bits) - 1;
    *scale = to_half((largest(highs) + below) / top + total(taints));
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

INLINE int64_t key_bits(const Pages *pages) { return pages->keys.layout == HALVES ? 16 : 8; }

static void store_record(uint8_t *record, const float *x, int64_t dim, int64_t bits) {
    if (bits == 16) {
        for (int64_t i = 0; i < dim; i++) ((half *)record)[i] = to_half(x[i]);
        return;
    }
    half *factors = (half *)(record + dim * bits / 8);
    for (int64_t group = 0; group < dim / GROUP; group++, record += GROUP * bits / 8) {
        vi codes[GROUP / LANES];
        encode(x + group * GROUP, bits, codes, factors + 2 * group, factors + 2 * group + 1);
        for (int i = 0; i < GROUP / LANES * bits / 8; i++)
            store_bytes(record + i * LANES,
                        bits == 8 ? codes[i] : codes[i] | codes[GROUP / LANES / 2 + i] << 4);
    }
}

// `value` is null if the store holds none.
static void store_token(const Pages *pages, uint8_t *keys, int64_t token, const float *key,
                        const float *value) {
    uint8_t *values = keys + pages->key_bytes;
    if (pages->pooled) {
        half *column = (half *)keys + token / pages->pooled;
        for (int64_t i = 0; (token + 1) % pages->pooled == 0 && i < pages->dim; i++)
            column[i * (PAGE_TOKENS / pages->pooled)] = to_half(key[i]);
    } else if (pages->by_token) {
        store_record(keys + token * pages->key_bytes / PAGE_TOKENS, key, pages->dim,
                     key_bits(pages));
        if (value)
            store_record(values + token * pages->value_bytes / PAGE_TOKENS, value, pages->dim,
                         pages->value_bits);
    } else {
        store_key(pages, keys, token, key);
        store_value(pages, values, token, value);
    }
}

// `turn` has the cosines and then the sines.
static void rotate(const AppendKV *op, float *out, const float *x, const RMSNorm *norm,
                   const float *turn) {
    if (norm->weight) normalise(out, x, op->pages.dim, norm);
    else memcpy(out, x, op->pages.dim * sizeof(float));
    for (int64_t i = 0, n = op->pairs; i < n; i += LANES) {
        vf a = load_some(out + i, n - i), b = load_some(out + n + i, n - i);
        vf cosine = load_some(turn + i, n - i), sine = load_some(turn + n + i, n - i);
        store_some(out + i, a * cosine - b * sine, n - i);
        store_some(out + n + i, b * cosine + a * sine, n - i);
    }
}

static void rotate_row(const void *context, int64_t row) {
    const AppendKV *op = context;
    Session session = owner_of(&op->rows, row);
    int64_t position = session.start + row - session.first;
    int64_t dim = op->pages.dim, key_heads = op->k ? op->pages.heads : 0;
    if (op->k && op->pages.pooled) position -= position % op->pages.pooled;
    position += op->sessions[session.slot * SESSION_FIELDS + SESSION_SHIFT];
    float turn[dim];
    for (int64_t i = 0; i < op->pairs; i++) {
        float angle = op->positions ? op->positions[row * op->pairs + i] : position;
        angle *= op->frequencies[i];
        turn[i] = cosf(angle), turn[op->pairs + i] = sinf(angle);
    }
    for (int64_t head = row * op->heads; head < (row + 1) * op->heads; head++) {
        float *query = op->queries + head * dim;
        rotate(op, query, op->q + head * dim, &op->q_norm, turn);
        if (op->blocks) round_row(op->blocks, head, query, dim, 0, dim / GROUP);
    }
    for (int64_t head = row * key_heads; head < (row + 1) * key_heads; head++)
        rotate(op, op->keys + head * dim, op->k + head * dim, &op->k_norm, turn);
}

INLINE int64_t pages_touched(const Rows *rows) {
    return ceil_div(rows->tokens - 1, PAGE_TOKENS) + 1;
}

// Tokens share bytes, so an item is all that one head adds to one page.
static void store_item(const void *context, int64_t item, int thread) {
    const AppendKV *op = context;
    const Pages *pages = &op->pages;
    int64_t head = item % pages->heads, index = item / pages->heads / pages_touched(&op->rows);
    Session session = session_of(&op->rows, index);
    int64_t page = session.start / PAGE_TOKENS + item / pages->heads % pages_touched(&op->rows);
    int64_t end = least(session.start + session.count, (page + 1) * PAGE_TOKENS);
    for (int64_t position = most(session.start, page * PAGE_TOKENS); position < end; position++) {
        int64_t row = session.first + position - session.start;
        int64_t at = (row * pages->heads + head) * pages->dim;
        store_token(pages, keys_of(pages, session, page, head), position % PAGE_TOKENS,
                    op->keys + at, op->v ? op->v + at : NULL);
    }
}

// Copies one head's part of pages `first` to `end`.
static void copy_pages(const Pages *pages, const Places *to, const Places *from, Session session,
                       int64_t head, int64_t first, int64_t end) {
    for (int64_t page = first, bytes = head_bytes(pages); session.count && page < end; page++)
        memcpy(page_at(to, session, page) + head * bytes,
               page_at(from, session, page) + head * bytes, bytes);
}

static void stage_item(const void *context, int64_t item, int thread) {
    const AppendKV *op = context;
    const Pages *pages = &op->pages;
    Session session = session_of(&op->rows, item / pages->heads);
    copy_pages(pages, &pages->places, &op->lasting, session, item % pages->heads,
               oldest_for(pages, session.start) / PAGE_TOKENS,
               ceil_div(session.start, PAGE_TOKENS));
}

// The ring still has the pages that the step did not write.
static void save_item(const void *context, int64_t item, int thread) {
    const AppendKV *op = context;
    const Pages *pages = &op->pages;
    Session session = session_of(&op->rows, item / pages->heads);
    int64_t end = ceil_div(session.start + session.count, PAGE_TOKENS);
    copy_pages(pages, &op->lasting, &pages->places, session, item % pages->heads,
               most(session.start / PAGE_TOKENS, end - op->lasting.pages), end);
}

static void run_AppendKV(Pool *pool, const AppendKV *op) {
    each_row(pool, op, 2 * most(op->heads, op->pages.heads) * op->pages.dim, rotate_row);
    if (!op->k) return;
    int64_t heads = op->rows.sessions * op->pages.heads;
    if (op->lasting.data) parallel(pool, heads, stage_item, op);
    parallel(pool, heads * pages_touched(&op->rows), store_item, op);
    if (op->lasting.data) parallel(pool, heads, save_item, op);
}
