// Flash attention over pages, in float32.
//
// An item is a block of queries that share a key head, against a run of pages. Few queries, as in
// decode, multiply the codes as stored, and take the scales in before or after. Many queries
// first expand each page to floats. Unwritten tokens may hold any bits: their scores are replaced,
// and their values never read.
#define PAGE_VECTORS (PAGE_TOKENS / LANES)
#define PAGE_PANELS (PAGE_TOKENS / PANEL)
#define FEW_QUERIES 8
#define SPLIT_PAGES 4  // fewer are not worth an item

typedef struct {
    int64_t count, dim;
    const float **queries;
    int64_t *ends;       // [query]: the first position that it may not see
    float *query_sums;   // [query][dim / GROUP]
    float *tops;         // [query]: the largest score so far
    vf *totals;          // [query]: the sum of shares so far, spread over lanes
    vf *offsets;         // [query][dim / GROUP]: likewise, of shares times the values' minimums
    Sums *scores;        // [PAGE_PANELS][query]
    vf *shares;          // [query][PAGE_VECTORS]
    const float **share_rows;
    Sums *outs;          // [dim / PANEL][query]
    Sums *floats;        // one panel of keys or values, expanded
} Flash;

INLINE void fetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line);
}

INLINE void expand_keys(const Flash *f, Format format, const uint8_t *keys, int64_t panel, int64_t ahead) {
    const uint8_t *step = keys + panel * f->dim * step_bytes(format);
    for (int64_t group = 0; group < f->dim / GROUP; group++) {
        const half *scales = scales_of(keys, 8, f->dim, group) + panel * PANEL;
        fetch(step + ahead, GROUP * step_bytes(format));
        for (int side = 0; side < 2; side++, scales += LANES) {
            vf scale = format == HALVES ? splat(1) : from_f16(scales);
            vf minimum = format == HALVES ? splat(0) : from_f16(scales + PAGE_TOKENS);
            for (int i = 0; i < GROUP; i++)
                f->floats[group * GROUP + i][side] = widen(format, step + i * step_bytes(format), side) * scale - minimum;
        }
        step += GROUP * step_bytes(format);
    }
}

static void score_page(const Flash *f, int64_t bits, const uint8_t *keys, int64_t tokens, int64_t ahead) {
    int64_t count = f->count, dim = f->dim, groups = dim / GROUP;
    for (int64_t panel = 0; panel * PANEL < tokens; panel++) {
        Sums *scores = f->scores + panel * count;
        const uint8_t *data = keys + panel * dim * PANEL * bits / 8;
        if (count > FEW_QUERIES) {
            if (bits == 16) expand_keys(f, HALVES, keys, panel, ahead);
            else expand_keys(f, BYTES, keys, panel, ahead);
            multiply_strip(FLOATS, &(Strip){(uint8_t *)f->floats, dim}, f->queries, count, scores, false);
        } else if (bits == 16) {
            multiply_strip(HALVES, &(Strip){data, dim, 0, ahead}, f->queries, count, scores, false);
        } else {
            for (int64_t group = 0; group < groups; group++) {
                Sums sums[FEW_QUERIES];
                Strip strip = {data + group * GROUP * PANEL, GROUP, group * GROUP, ahead};
                multiply_strip(BYTES, &strip, f->queries, count, sums, false);
                const half *scales = scales_of(keys, 8, dim, group) + panel * PANEL;
                for (int side = 0; side < 2; side++, scales += LANES) {
                    vf scale = from_f16(scales), minimum = from_f16(scales + PAGE_TOKENS);
                    for (int64_t q = 0; q < count; q++) {
                        vf part = sums[q][side] * scale - minimum * f->query_sums[q * groups + group];
                        scores[q][side] = group ? scores[q][side] + part : part;
                    }
                }
            }
        }
    }
}

// Turns a page's scores into shares, relative to the largest score so far.
static void soften(const Flash *f, int64_t first_position) {
    for (int64_t q = 0, count = f->count, groups = f->dim / GROUP; q < count; q++) {
        int32_t visible = least(f->ends[q] - first_position, PAGE_TOKENS);
        vf scores[PAGE_VECTORS], top = splat(-INFINITY), sum = {0};
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
            scores[i] = f->scores[i / 2 * count + q][i % 2];
            if (visible < PAGE_TOKENS)
                scores[i] = choose(lane_numbers() + i * LANES < visible, scores[i], splat(-INFINITY));
            top = larger(top, scores[i]);
        }
        if (any_above(top, splat(f->tops[q]))) {
            float highest = largest(top);
            vf fade = exponential(splat(f->tops[q] - highest));
            f->tops[q] = highest;
            f->totals[q] *= fade;
            for (int64_t group = 0; group < groups; group++) f->offsets[q * groups + group] *= fade;
            for (int64_t panel = 0; panel < f->dim / PANEL; panel++)
                for (int side = 0; side < 2; side++) f->outs[panel * count + q][side] *= fade;
        }
        top = splat(f->tops[q]);
        UNROLL for (int i = 0; i < PAGE_VECTORS; i++)
            sum += f->shares[q * PAGE_VECTORS + i] = exponential(scores[i] - top);
        f->totals[q] += sum;
    }
}

// `factors` has the scales and then the minimums.
INLINE void expand_values(const Flash *f, Format format, Strip strip, const float *factors) {
    fetch(strip.data + strip.ahead, PAGE_TOKENS * step_bytes(format));
    for (int64_t token = 0; token < strip.depth; token++)
        UNROLL for (int side = 0; side < 2; side++) {
            vf x = widen(format, strip.data + token * step_bytes(format), side);
            f->floats[token][side] = format == HALVES ? x : x * factors[token] - factors[PAGE_TOKENS + token];
        }
}

static void mix_page(const Flash *f, int64_t bits, const uint8_t *values, int64_t tokens, int64_t ahead) {
    int64_t count = f->count, groups = f->dim / GROUP;
    Format format = page_format(bits);
    for (int64_t group = 0; group < groups; group++) {
        vf factors[2][PAGE_VECTORS], scaled[FEW_QUERIES][PAGE_VECTORS];
        const float *scaled_rows[FEW_QUERIES], *const *rows = f->share_rows;
        if (bits < 16) {
            const half *scales = scales_of(values, bits, f->dim, group);
            UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
                vi written = lane_numbers() + i * LANES < (int32_t)tokens;
                UNROLL for (int kind = 0; kind < 2; kind++)
                    factors[kind][i] = (vf)((vi)from_f16(scales + kind * PAGE_TOKENS + i * LANES) & written);
            }
        }
        if (bits < 16 && count <= FEW_QUERIES) {
            for (int64_t q = 0; q < count; q++) {
                vf offset = f->offsets[q * groups + group];
                UNROLL for (int i = 0; i < PAGE_VECTORS; i++) {
                    scaled[q][i] = f->shares[q * PAGE_VECTORS + i] * factors[0][i];
                    offset += f->shares[q * PAGE_VECTORS + i] * factors[1][i];
                }
                f->offsets[q * groups + group] = offset;
                scaled_rows[q] = (const float *)scaled[q];
            }
            rows = scaled_rows;
        }
        for (int64_t panel = group * GROUP / PANEL; panel < (group + 1) * GROUP / PANEL; panel++) {
            Strip strip = {values + panel * PAGE_TOKENS * step_bytes(format), tokens, 0, ahead};
            Sums *outs = f->outs + panel * count;
            if (count <= FEW_QUERIES) {
                multiply_strip(format, &strip, rows, count, outs, true);
                continue;
            }
            if (format == HALVES) expand_values(f, HALVES, strip, NULL);
            else if (format == BYTES) expand_values(f, BYTES, strip, (const float *)factors);
            else expand_values(f, NIBBLES, strip, (const float *)factors);
            multiply_strip(FLOATS, &(Strip){(uint8_t *)f->floats, tokens}, rows, count, outs, true);
        }
    }
}

// Lays a `Flash` out in a thread's `work`, and clears its sums. `lower.py` sizes the room.
static Flash open_flash(float *work, int64_t count, int64_t dim) {
    Flash f = {count, dim};
    int64_t groups = dim / GROUP;
    f.outs = (Sums *)work;
    f.totals = (vf *)(f.outs + count * dim / PANEL);
    f.offsets = f.totals + count;
    f.shares = f.offsets + count * groups;
    f.scores = (Sums *)(f.shares + count * PAGE_VECTORS);
    f.floats = f.scores + count * PAGE_PANELS;
    f.queries = (const float **)(f.floats + most(dim, PAGE_TOKENS));
    f.share_rows = f.queries + count;
    f.ends = (int64_t *)(f.share_rows + count);
    f.tops = (float *)(f.ends + count);
    f.query_sums = f.tops + count;
    memset(work, 0, (char *)f.shares - (char *)work);
    for (int64_t q = 0; q < count; q++) {
        f.tops[q] = -1e30f;
        f.share_rows[q] = (const float *)(f.shares + q * PAGE_VECTORS);
    }
    return f;
}

// Tokens `first` to `end` of one session's step.
typedef struct {
    int32_t session, first, end;
} Span;

typedef struct {
    const Attend *op;
    const Span *spans;
    int64_t splits;  // the most that any span has
} AttendJob;

INLINE int64_t splits_for(const AttendJob *job, int64_t tokens) {
    return most(1, least(job->splits, tokens / (SPLIT_PAGES * PAGE_TOKENS)));
}

// `head` counts through all rows.
INLINE void store_head(const Attend *op, int64_t head, int64_t i, vf x) {
    int64_t at = head * op->pages.dim + i;
    store(op->out + at, op->gate ? x * sigmoid(load(op->gate + at)) : x);
}

INLINE float *partial_of(const Attend *op, int64_t head, int64_t split) {
    return op->partial + (head * op->splits + split) * (op->pages.dim + 2);
}

static void attend_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    const Pages *pages = &op->pages;
    int64_t split = item % job->splits, kv_head = item / job->splits % pages->heads;
    Span span = job->spans[item / job->splits / pages->heads];
    Session session = session_of(&op->rows, span.session);
    int64_t splits = splits_for(job, session.start);
    if (split >= splits) return;

    int64_t dim = pages->dim, groups = dim / GROUP, sharing = op->heads / pages->heads;
    Flash f = open_flash(op->work + thread * op->work_floats, (span.end - span.first) * sharing, dim);
    for (int64_t q = 0; q < f.count; q++) {
        int64_t token = span.first + q / sharing, row = span.session * op->rows.tokens + token;
        f.queries[q] = op->queries + (row * op->heads + kv_head * sharing + q % sharing) * dim;
        f.ends[q] = session.start + token + 1;
        for (int64_t group = 0; f.count <= FEW_QUERIES && group < groups; group++) {
            vf sum = {0};
            for (int i = 0; i < GROUP; i += LANES) sum += load(f.queries[q] + group * GROUP + i);
            f.query_sums[q * groups + group] = total(sum);
        }
    }

    int64_t length = session.start + span.end, all = ceil_div(length, PAGE_TOKENS);
    for (int64_t page = share(all, split, splits), end = share(all, split + 1, splits); page < end; page++) {
        const uint8_t *keys = keys_of(pages, session.slot, page, kv_head), *values = keys + pages->key_bytes;
        int64_t ahead = keys_of(pages, session.slot, least(page + 1, end - 1), kv_head) - keys;
        int64_t tokens = least(PAGE_TOKENS, length - page * PAGE_TOKENS);
        int64_t factor_bytes = pages->key_bits < 16 ? groups * 2 * PAGE_TOKENS * sizeof(half) : 0;
        score_page(&f, pages->key_bits, keys, tokens, ahead);
        fetch(values + ahead - factor_bytes, factor_bytes);
        soften(&f, page * PAGE_TOKENS);
        mix_page(&f, pages->value_bits, values, tokens, ahead);
        fetch(values + pages->value_bytes + ahead - factor_bytes, factor_bytes);
    }

    for (int64_t q = 0; q < f.count; q++) {
        int64_t head = (f.queries[q] - op->queries) / dim;
        float sum = total(f.totals[q]), *partial = splits > 1 ? partial_of(op, head, split) : NULL;
        for (int64_t i = 0; i < dim; i += LANES) {
            vf x = f.outs[i / PANEL * f.count + q][i / LANES % 2] - total(f.offsets[q * groups + i / GROUP]);
            if (partial) store(partial + i, x);
            else store_head(op, head, i, x / sum);
        }
        if (partial) partial[dim] = f.tops[q], partial[dim + 1] = sum;
    }
}

static void merge_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    Span span = job->spans[item];
    int64_t splits = splits_for(job, session_of(&op->rows, span.session).start), dim = op->pages.dim;
    int64_t row = span.session * op->rows.tokens;
    if (splits == 1) return;
    for (int64_t head = (row + span.first) * op->heads; head < (row + span.end) * op->heads; head++) {
        float top = -INFINITY, sum = 0, fades[splits];
        for (int64_t s = 0; s < splits; s++) top = fmaxf(top, partial_of(op, head, s)[dim]);
        for (int64_t s = 0; s < splits; s++) {
            fades[s] = expf(partial_of(op, head, s)[dim] - top);
            sum += fades[s] * partial_of(op, head, s)[dim + 1];
        }
        for (int64_t i = 0; i < dim; i += LANES) {
            vf x = {0};
            for (int64_t s = 0; s < splits; s++) x += load(partial_of(op, head, s) + i) * fades[s];
            store_head(op, head, i, x / sum);
        }
    }
}

static void run_Attend(Pool *pool, const Attend *op) {
    int64_t each = most(1, op->tiling.block * op->pages.heads / op->heads), count = 0, longest = 0;
    Span spans[op->rows.sessions * ceil_div(op->rows.tokens, each)];
    for (int64_t s = 0; s < op->rows.sessions; s++) {
        Session session = session_of(&op->rows, s);
        for (int64_t i = ceil_div(session.count, each) - 1; i >= 0; i--) {  // the longest first
            spans[count++] = (Span){s, i * each, least(session.count, (i + 1) * each)};
            longest = most(longest, session.start);
        }
    }
    if (!count) return;
    int64_t whole = count * op->pages.heads;
    AttendJob job = {op, spans, least(op->splits, ceil_div(pool->threads * op->tiling.pieces, whole))};
    job.splits = splits_for(&job, longest);
    parallel(pool, whole * job.splits, attend_item, &job);
    if (job.splits > 1) parallel(pool, count, merge_item, &job);
}
