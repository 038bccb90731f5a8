// The layout of keys and values, and writing them.
//
// A page has, for each head, its keys and then its values, both as panels (see panel.c):
//
//     keys     [PAGE_TOKENS / PANEL][dim][PANEL]    an output is a token's score
//     values   [dim / PANEL][PAGE_TOKENS][PANEL]    an output is a place in the head
//
// Codes are followed by float16 [dim / GROUP][scales, minimums][PAGE_TOKENS].

INLINE Format page_format(int64_t bits) { return bits == 16 ? HALVES : bits == 8 ? BYTES : NIBBLES; }

INLINE uint8_t *keys_of(const Pages *pages, int64_t slot, int64_t page, int64_t head) {
    int64_t item = pages->table[slot * pages->table_width + page];
    return pages->data + item * pages->page_bytes + head * (pages->key_bytes + pages->value_bytes);
}

// The minimums are PAGE_TOKENS further on.
INLINE half *scales_of(const uint8_t *codes, int64_t bits, int64_t dim, int64_t group) {
    return (half *)(codes + PAGE_TOKENS * dim * bits / 8) + group * 2 * PAGE_TOKENS;
}

// One group, exactly as `planes.quantise` codes it.
static void encode(const float *x, int64_t bits, uint8_t codes[GROUP], half *scale) {
    vf lows = load(x), highs = lows;
    for (int i = LANES; i < GROUP; i += LANES)
        lows = smaller(lows, load(x + i)), highs = larger(highs, load(x + i));
    float minimum = largest(-lows), top = (1 << bits) - 1;
    scale[0] = to_half((largest(highs) + minimum) / top);
    scale[PAGE_TOKENS] = to_half(minimum);
    float step = from_half(scale[0]);
    for (int i = 0; i < GROUP; i += LANES) {
        vf steps = (load(x + i) + from_half(scale[PAGE_TOKENS])) / (step > 1e-30f ? step : 1e-30f);
        store_bytes(codes + i, nearest(smaller(splat(top), larger(splat(0), steps))));
    }
}

static void store_key(const Pages *pages, uint8_t *keys, int64_t token, const float *x) {
    int64_t dim = pages->dim, first = token / PANEL * dim * PANEL + token % PANEL;
    if (pages->key_bits == 16) {
        for (int64_t i = 0; i < dim; i++) ((half *)keys)[first + i * PANEL] = to_half(x[i]);
        return;
    }
    for (int64_t at = 0; at < dim; at += GROUP) {
        uint8_t codes[GROUP];
        encode(x + at, 8, codes, scales_of(keys, 8, dim, at / GROUP) + token);
        for (int i = 0; i < GROUP; i++) keys[first + (at + i) * PANEL] = codes[i];
    }
}

static void store_value(const Pages *pages, uint8_t *values, int64_t token, const float *x) {
    int64_t dim = pages->dim, bits = pages->value_bits;
    for (int64_t at = 0; at < dim; at += GROUP) {
        uint8_t codes[GROUP];
        if (bits < 16) encode(x + at, bits, codes, scales_of(values, bits, dim, at / GROUP) + token);
        for (int i = 0; i < GROUP; i += PANEL) {
            uint8_t *step = values + ((at + i) * PAGE_TOKENS + token * PANEL) * bits / 8;
            if (bits == 16) for (int j = 0; j < PANEL; j++) ((half *)step)[j] = to_half(x[at + i + j]);
            else if (bits == 8) memcpy(step, codes + i, PANEL);
            else store_bytes(step, from_u8(codes + i) | from_u8(codes + i + LANES) << 4);
        }
    }
}

// `turn` has the cosines and then the sines.
static void rotate(const Append *op, float *out, const float *x, const Scaling *scaling, const float *turn) {
    if (scaling->weight) normalise(out, x, scaling);
    else memcpy(out, x, op->pages.dim * sizeof(float));
    for (int64_t i = 0, n = op->pairs; i < n; i += LANES) {
        vf a = load_some(out + i, n - i), b = load_some(out + n + i, n - i);
        vf cosine = load_some(turn + i, n - i), sine = load_some(turn + n + i, n - i);
        store_some(out + i, a * cosine - b * sine, n - i);
        store_some(out + n + i, b * cosine + a * sine, n - i);
    }
}

static void append_row(const void *context, int64_t row) {
    const Append *op = context;
    const Pages *pages = &op->pages;
    Session session = session_of(&op->rows, row / op->rows.tokens);
    int64_t position = session.start + row % op->rows.tokens, dim = pages->dim;
    float turn[dim], key[dim];
    for (int64_t i = 0; i < op->pairs; i++) {
        float angle = position * op->frequencies[i];
        turn[i] = cosf(angle), turn[op->pairs + i] = sinf(angle);
    }
    for (int64_t head = 0; head < op->heads; head++) {
        int64_t at = (row * op->heads + head) * dim;
        float *query = op->queries + at;
        rotate(op, query, op->q + at, &op->q_scaling, turn);
        for (int64_t i = 0; i < dim; i += LANES) store(query + i, load(query + i) * (float)op->scale);
    }
    for (int64_t head = 0; head < pages->heads; head++) {
        int64_t at = (row * pages->heads + head) * dim;
        uint8_t *keys = keys_of(pages, session.slot, position / PAGE_TOKENS, head);
        rotate(op, key, op->k + at, &op->k_scaling, turn);
        store_key(pages, keys, position % PAGE_TOKENS, key);
        store_value(pages, keys + pages->key_bytes, position % PAGE_TOKENS, op->v + at);
    }
}

static void run_Append(Pool *pool, const Append *op) {
    each_row(pool, op, 4 * op->heads * op->pages.dim, append_row);
}
