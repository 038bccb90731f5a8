// Attention over pages. An item is a block of queries that share a key head, against a run of
// pages. When blocks are too few for the threads, as in decode, their context is split.
#define SPLIT_PAGES 4  // fewer are not worth an item

// Queries `first` to `end` of one session, for any one key head. They count through the heads that
// share it, and then through the tokens.
typedef struct {
    int32_t session, first, end;
} Span;

typedef struct {
    const Attend *op;
    const Span *spans;
    int64_t sharing, splits;  // query heads to a key head, and the most parts that any span has
} AttendJob;

INLINE int64_t splits_for(const AttendJob *job, int64_t tokens) {
    return most(1, least(job->splits, tokens / (SPLIT_PAGES * PAGE_TOKENS)));
}

// A query's place in [rows, heads].
INLINE int64_t head_of(const AttendJob *job, Span span, int64_t key_head, int64_t query) {
    int64_t row = span.session * job->op->rows.tokens + query / job->sharing;
    return row * job->op->heads + key_head * job->sharing + query % job->sharing;
}

INLINE void store_head(const Attend *op, int64_t head, int64_t i, vf x) {
    int64_t at = head * op->pages.dim + i;
    if (op->gate) x *= sigmoid(load(op->gate + at));
    store(op->out + at, x);
}

// The sums of values, then the top score and the sum of shares.
INLINE float *partial_of(const Attend *op, int64_t head, int64_t split) {
    return op->partial + (head * op->splits + split) * (op->pages.dim + 2);
}

static void attend_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    const Pages *pages = &op->pages;
    int64_t split = item % job->splits, key_head = item / job->splits % pages->heads;
    Span span = job->spans[item / job->splits / pages->heads];
    Session session = session_of(&op->rows, span.session);
    int64_t splits = splits_for(job, session.start), count = span.end - span.first,
            dim = pages->dim;
    if (split >= splits) return;

    Flash f;
    Sums outs[dim / PANEL * count];
    vf offsets[dim / GROUP * count];
    memset(outs, 0, sizeof outs);
    memset(offsets, 0, sizeof offsets);
    f.pages = pages, f.scale = op->scale, f.outs = outs, f.offsets = offsets, f.queries.count = 0;
    for (int64_t q = 0; q < count; q++) {
        add_input(&f.queries, op->queries, op->blocks, head_of(job, span, key_head, span.first + q),
                  dim);
        f.ends[q] = session.start + (span.first + q) / job->sharing + 1;
        f.tops[q] = -1e30f;
        f.totals[q] = splat(0);
    }

    int64_t length = f.ends[count - 1], all = ceil_div(length, PAGE_TOKENS);
    for (int64_t page = share(all, split, splits), end = share(all, split + 1, splits); page < end;
         page++) {
        const uint8_t *keys = keys_of(pages, session.slot, page, key_head);
        int64_t position = page * PAGE_TOKENS, tokens = least(PAGE_TOKENS, length - position);
        int64_t ahead =
            pages->key_bytes + pages->value_bytes;  // the next item is often the next head
        if (page + 1 < end) ahead = keys_of(pages, session.slot, page + 1, key_head) - keys;
        else if (splits == 1) ahead += keys_of(pages, session.slot, 0, key_head) - keys;
        take_page(&f, &(Page){keys, keys + pages->key_bytes, position, tokens, ahead});
    }

    for (int64_t q = 0; q < count; q++) {
        int64_t head = head_of(job, span, key_head, span.first + q);
        float sum = total(f.totals[q]), *partial = splits > 1 ? partial_of(op, head, split) : NULL;
        for (int64_t i = 0; i < dim; i += LANES) {
            vf x =
                outs[i / PANEL * count + q][i / LANES % 2] - total(offsets[i / GROUP * count + q]);
            if (partial) store(partial + i, x);
            else store_head(op, head, i, x / sum);
        }
        if (partial) partial[dim] = f.tops[q], partial[dim + 1] = sum;
    }
}

static void merge_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    Span span = job->spans[item / op->pages.heads];
    int64_t splits = splits_for(job, session_of(&op->rows, span.session).start),
            dim = op->pages.dim;
    for (int64_t query = span.first; splits > 1 && query < span.end; query++) {
        int64_t head = head_of(job, span, item % op->pages.heads, query);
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
    int64_t sharing = op->heads / op->pages.heads, block = op->tiling.block, count = 0, longest = 0;
    Span spans[op->rows.sessions * ceil_div(op->rows.tokens * sharing, block)];
    for (int64_t s = 0; s < op->rows.sessions; s++) {
        Session session = session_of(&op->rows, s);
        for (int64_t i = ceil_div(session.count * sharing, block) - 1; i >= 0;
             i--) {  // longest first
            spans[count++] = (Span){s, i * block, least(session.count * sharing, (i + 1) * block)};
            longest = most(longest, session.start);
        }
    }
    if (!count) return;
    int64_t whole = count * op->pages.heads,
            wanted = ceil_div(pool->threads * op->tiling.pieces, whole);
    AttendJob job = {op, spans, sharing, least(op->splits, wanted)};
    job.splits = splits_for(&job, longest);
    parallel(pool, whole * job.splits, attend_item, &job);
    if (job.splits > 1) parallel(pool, whole, merge_item, &job);
}
