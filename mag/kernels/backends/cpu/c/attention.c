// Attention over pages. An item is a block of queries that share a key head, against a run of
// pages. Short steps have too few blocks for the threads, so they split the context into runs.
// Where it is cut depends on a query's position alone: a token gets the very same result in a
// step that verifies drafts as in a step of its own.
#define SPLIT_PAGES 4  // fewer are not worth an item

// Queries `first` to `end` of one session, for any one key head. They count through the heads that
// share it, and then through the tokens. They see `pages`, which are cut at multiples of `run`.
typedef struct {
    int32_t session, first, end, run;
    Range pages;
} Span;

typedef struct {
    const Attend *op;
    const Span *spans;
    int64_t sharing, splits;  // query heads to a key head, and the most runs that any span has
} AttendJob;

INLINE Range sight_of(const Attend *op, Session session, int64_t token) {
    int64_t end = op->sees_past ? 0 : op->sees_step ? session.count : token + 1;
    return (Range){oldest_for(&op->pages, session.start + token), session.start + end};
}

INLINE int32_t run_for(const Attend *op, int64_t position) {
    if (!op->partial) return INT32_MAX;
    int64_t seen = position + 1 - oldest_for(&op->pages, position), run = SPLIT_PAGES;
    while (op->splits * run * PAGE_TOKENS < seen) run *= 2;
    return run;
}

INLINE int64_t splits_of(Span span) {
    return (span.pages.end - 1) / span.run - span.pages.first / span.run + 1;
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
    return op->partial + (head * op->room + split) * (op->pages.dim + 2);
}

static void attend_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    const Pages *pages = &op->pages;
    int64_t split = item % job->splits, key_head = item / job->splits % pages->heads;
    Span span = job->spans[item / job->splits / pages->heads];
    Session session = session_of(&op->rows, span.session);
    int64_t splits = splits_of(span), count = span.end - span.first, dim = pages->dim;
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
        f.sights[q] = sight_of(op, session, (span.first + q) / job->sharing);
        f.tops[q] = -1e30f;
        f.totals[q] = splat(0);
    }

    int64_t cut = (span.pages.first / span.run + split) * span.run;
    int64_t first = most(span.pages.first, cut), end = least(span.pages.end, cut + span.run);
    for (int64_t page = first, length = f.sights[count - 1].end; page < end; page++) {
        const uint8_t *keys = keys_of(pages, session, page, key_head);
        int64_t position = page * PAGE_TOKENS, tokens = least(PAGE_TOKENS, length - position);
        const uint8_t *next = page + 1 < span.pages.end  // else the next item is often a new head
                                  ? keys_of(pages, session, page + 1, key_head)
                                  : keys_of(pages, session, span.pages.first, key_head + 1);
        int64_t ahead = next - keys;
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
    int64_t splits = splits_of(span), dim = op->pages.dim;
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

// Adds a session's spans, the longest first, and returns their new end.
static Span *list_spans(const Attend *op, Session session, int64_t sharing, Span *spans) {
    int64_t block = even_block(session.count * sharing, op->tiling.block);
    for (int64_t end = session.count * sharing, first; end > 0; end = first) {
        int32_t last = (end - 1) / sharing, run = run_for(op, session.start + last);
        first = most(0, end - block);
        while (run_for(op, session.start + first / sharing) != run) first++;
        Range pages = {sight_of(op, session, first / sharing).first / PAGE_TOKENS,
                       ceil_div(sight_of(op, session, last).end, PAGE_TOKENS)};
        *spans++ = (Span){session.index, first, end, run, pages};
    }
    return spans;
}

static void run_Attend(Pool *pool, const Attend *op) {
    int64_t sharing = op->heads / op->pages.heads;
    // A short step meets at most one change of `run`, which adds a span.
    Span spans[op->rows.sessions * (ceil_div(op->rows.tokens * sharing, op->tiling.block) + 1)];
    Span *end = spans;
    for (int64_t s = 0; s < op->rows.sessions; s++)
        end = list_spans(op, session_of(&op->rows, s), sharing, end);
    AttendJob job = {op, spans, sharing, 1};
    for (Span *span = spans; span < end; span++) job.splits = most(job.splits, splits_of(*span));
    int64_t whole = (end - spans) * op->pages.heads;
    parallel(pool, whole * job.splits, attend_item, &job);
    if (job.splits > 1) parallel(pool, whole, merge_item, &job);
}
