// Attention over a store that is read by token: sparse attention, and latent attention.
//
// An item is one row's queries that share a key head, against a share of the row's tokens. The
// queries are panels with a lane for each head, so a softmax crosses no lanes.
#define TAKEN 32  // tokens at a time

// Without `chosen`, a row sees all tokens up to itself. `latent` is as of a `KVCache`. With several
// `splits`, the temporary `partial` is [rows, heads, splits, value_dim + 2].
typedef struct {
    Rows rows;
    Pages pages;
    float *out, *partial;
    const float *queries, *gate;
    const int32_t *chosen;
    int64_t heads, count, block, latent, value_dim, splits;
    double scale;
} AttendTokens;

typedef struct {
    const AttendTokens *op;
    const int32_t *live;
} TokensJob;

// A record's numbers from `first` on. Each PANEL of them goes `stride` floats after the last.
static void read_record(const uint8_t *record, int64_t dim, int64_t bits, int64_t first, float *out,
                        int64_t stride) {
    const half *factors = (const half *)(record + dim * bits / 8);
    for (int64_t at = first; at < dim; at += GROUP) {
        const float scale = bits == 16 ? 0 : from_half(factors[at / GROUP * 2]);
        const float minimum = bits == 16 ? 0 : from_half(factors[at / GROUP * 2 + 1]);
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vf x;
            if (bits == 16) x = from_f16(record + 2 * (at + i));
            else if (bits == 8) x = to_floats(from_i8(record + at + i) & 255) * scale - minimum;
            else {
                const vi codes = from_i8(record + at / 2 + i % (GROUP / 2)) >> i / (GROUP / 2) * 4;
                x = to_floats(codes & 15) * scale - minimum;
            }
            store(out + (at - first + i) / PANEL * stride + i % PANEL, x);
        }
    }
}

// The position of the token that is number `i` among those that a row may see, or -1.
INLINE int64_t position_at(const AttendTokens *op, int64_t row, int64_t own, int64_t i) {
    if (!op->chosen) return i;
    const int64_t whole = (own + 1) / op->block, entry = i / op->block;
    const int64_t block = entry < op->count ? op->chosen[row * op->count + entry] : whole;
    if (entry < op->count && (block < 0 || block >= whole)) return -1;
    return block * op->block + i % op->block <= own ? block * op->block + i % op->block : -1;
}

// The running softmax of `heads` queries. `outs` is [value_dim / PANEL][heads].
typedef struct {
    const AttendTokens *op;
    int64_t heads;
    Sums *queries, *tops, *totals, *outs;
} Softmax;

// `records` are those of the tokens' keys, and `values` of their values.
static void take_tokens(const Softmax *s, const uint8_t **records, const uint8_t **values,
                        int64_t count) {
    const AttendTokens *op = s->op;
    const int64_t dim = op->pages.dim, bits = key_bits(&op->pages);
    float numbers[TAKEN * dim], shares[s->heads][TAKEN];
    const float *rows[most(TAKEN, s->heads)];
    for (int64_t t = 0; t < count; t++) {
        read_record(records[t], dim, bits, 0, numbers + t * dim, PANEL);
        rows[t] = numbers + t * dim;
    }
    for (int64_t panel = 0; panel * PANEL < s->heads; panel++) {
        Sums scores[TAKEN], fades;
        multiply_strip(FLOATS, &(Strip){(uint8_t *)(s->queries + panel * dim), dim}, rows, count,
                       scores, false);
        for (int side = 0; side < 2; side++) {
            vf top = s->tops[panel][side], sum = {0};
            for (int64_t t = 0; t < count; t++) top = larger(top, scores[t][side]);
            for (int64_t t = 0; t < count; t++)
                sum += scores[t][side] = exponential(scores[t][side] - top) + taint(scores[t][side]);
            fades[side] = exponential(s->tops[panel][side] - top);
            s->totals[panel][side] = s->totals[panel][side] * fades[side] + sum;
            s->tops[panel][side] = top;
        }
        for (int64_t i = 0, head = panel * PANEL; i < PANEL && head < s->heads; i++, head++) {
            const float fade = fades[i / LANES][i % LANES];
            for (int64_t t = 0; t < count; t++) shares[head][t] = scores[t][i / LANES][i % LANES];
            for (int64_t at = head; fade != 1 && at < op->value_dim / PANEL * s->heads; at += s->heads)
                s->outs[at][0] *= fade, s->outs[at][1] *= fade;
        }
    }
    for (int64_t t = 0; t < count; t++)
        read_record(values[t], dim, op->latent ? bits : op->pages.value_bits, dim - op->value_dim,
                    numbers + t * PANEL, TAKEN * PANEL);
    for (int64_t head = 0; head < s->heads; head++) rows[head] = shares[head];
    for (int64_t panel = 0; panel < op->value_dim / PANEL; panel++)
        multiply_strip(FLOATS, &(Strip){(uint8_t *)(numbers + panel * TAKEN * PANEL), count}, rows,
                       s->heads, s->outs + panel * s->heads, true);
}

INLINE void store_result(const AttendTokens *op, int64_t head, int64_t i, vf x) {
    const int64_t at = head * op->value_dim + i;
    if (op->chosen && op->chosen[head / op->heads * op->count] == NOT_FINITE) x = splat(NAN);
    store(op->out + at, op->gate ? x * sigmoid(load(op->gate + at)) : x);
}

// The sums of values, then the top score and the sum of shares.
INLINE float *split_of(const AttendTokens *op, int64_t head, int64_t split) {
    return op->partial + (head * op->splits + split) * (op->value_dim + 2);
}

static void tokens_item(const void *context, int64_t item, int thread) {
    const TokensJob *job = context;
    const AttendTokens *op = job->op;
    const Pages *pages = &op->pages;
    const int64_t split = item % op->splits, key_head = item / op->splits % pages->heads;
    const int64_t row = job->live[item / op->splits / pages->heads], dim = pages->dim;
    const int64_t heads = op->heads / pages->heads, panels = ceil_div(heads, PANEL);
    const int64_t first_head = row * op->heads + key_head * heads;
    const Session session = owner_of(&op->rows, row);
    const int64_t own = session.start + row - session.first;

    Sums queries[panels * dim], tops[panels], totals[panels], outs[op->value_dim / PANEL * heads];
    memset(queries, 0, sizeof queries), memset(totals, 0, sizeof totals);
    memset(outs, 0, sizeof outs);
    for (int64_t panel = 0; panel < panels; panel++) tops[panel][0] = tops[panel][1] = splat(-1e30f);
    for (int64_t h = 0; h < heads; h++)
        for (int64_t i = 0; i < dim; i++)
            queries[h / PANEL * dim + i][h % PANEL / LANES][h % LANES] =
                op->queries[(first_head + h) * dim + i] * (float)op->scale;

    const Softmax softmax = {op, heads, queries, tops, totals, outs};
    const uint8_t *keys[TAKEN], *values[TAKEN];
    const int64_t key_size = pages->key_bytes / PAGE_TOKENS;
    const int64_t value_size = pages->value_bytes / PAGE_TOKENS;
    const int64_t runs = ceil_div(op->chosen ? (op->count + 1) * op->block : own + 1, TAKEN);
    const int64_t end = least(share(runs, split + 1, op->splits) * TAKEN,
                              op->chosen ? (op->count + 1) * op->block : own + 1);
    for (int64_t i = share(runs, split, op->splits) * TAKEN, count = 0; i < end; i++) {
        const int64_t position = position_at(op, row, own, i), token = position % PAGE_TOKENS;
        if (position >= 0) {
            const uint8_t *page = keys_of(pages, session, position / PAGE_TOKENS, key_head);
            keys[count] = page + token * key_size;
            values[count] = op->latent ? keys[count] : page + pages->key_bytes + token * value_size;
            fetch(keys[count], key_size), fetch(values[count], value_size);
            count++;
        }
        if (count == TAKEN || (count && i + 1 == end))
            take_tokens(&softmax, keys, values, count), count = 0;
    }

    for (int64_t h = 0; h < heads; h++) {
        const float sum = totals[h / PANEL][h % PANEL / LANES][h % LANES];
        float *partial = op->splits > 1 ? split_of(op, first_head + h, split) : NULL;
        for (int64_t i = 0; i < op->value_dim; i += LANES) {
            const vf x = outs[i / PANEL * heads + h][i / LANES % 2];
            if (partial) store(partial + i, x);
            else store_result(op, first_head + h, i, x / sum);
        }
        if (!partial) continue;
        partial[op->value_dim] = tops[h / PANEL][h % PANEL / LANES][h % LANES];
        partial[op->value_dim + 1] = sum;
    }
}

static void join_splits_row(const void *context, int64_t row) {
    const AttendTokens *op = context;
    const int64_t dim = op->value_dim;
    for (int64_t head = row * op->heads; head < (row + 1) * op->heads; head++) {
        float top = -INFINITY, sum = 0, fades[op->splits];
        for (int64_t s = 0; s < op->splits; s++) top = fmaxf(top, split_of(op, head, s)[dim]);
        for (int64_t s = 0; s < op->splits; s++) {
            fades[s] = expf(split_of(op, head, s)[dim] - top);
            sum += fades[s] * split_of(op, head, s)[dim + 1];
        }
        for (int64_t i = 0; i < dim; i += LANES) {
            vf x = {0};
            for (int64_t s = 0; s < op->splits; s++) x += load(split_of(op, head, s) + i) * fades[s];
            store_result(op, head, i, x / sum);
        }
    }
}

static void run_AttendTokens(Pool *pool, const AttendTokens *op) {
    int32_t live[rows_at_most(&op->rows)];
    const int64_t items = find_live(&op->rows, live) * op->pages.heads * op->splits;
    parallel(pool, items, tokens_item, &(TokensJob){op, live});
    if (op->splits > 1) each_row(pool, op, op->heads * op->splits * op->value_dim, join_splits_row);
}
