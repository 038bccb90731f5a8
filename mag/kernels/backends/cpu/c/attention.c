// Attention over pages. An item is a block of queries that share a key head, against a run of
// pages. Short steps have too few blocks for the threads, so they split the context into runs.
// Where it is cut depends on a query's position alone: a token gets the very same result in a
// step that verifies drafts as in a step of its own.
//
// Sessions with a common prefix are one item for a run that begins there, and read those pages
// as one block of queries. That changes no result either.
#define SPLIT_PAGES 4  // fewer are not worth an item

// Queries `first` to `end` of one session, for any one key head. They count through the heads that
// share it, and then through the tokens. They see `pages`, which are cut at multiples of `run`.
typedef struct {
    int32_t session, first, end, run;
    Range pages;
    int32_t shared, followers;  // pages that it reads with the spans beside it; so many come after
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
    int64_t row = session_of(&job->op->rows, span.session).first + query / job->sharing;
    return row * job->op->heads + key_head * job->sharing + query % job->sharing;
}

INLINE void store_head(const Attend *op, int64_t head, int64_t i, vf x) {
    int64_t at = head * op->pages.dim + i;
    if (op->gate) x *= sigmoid(load(op->gate + at));
    store(op->out + at, x);
}

// A head's sum of shares under the score `top`, with that of its sink.
INLINE float with_sink(const Attend *op, int64_t head, float top, float sum) {
    return op->sinks ? sum + expf(op->sinks[head % op->heads] - top) : sum;
}

// The sums of values, then the top score and the sum of shares.
INLINE float *partial_of(const Attend *op, int64_t head, int64_t split) {
    return op->partial + (head * op->room + split) * (op->pages.dim + 2);
}

// Adds a span's queries to a block, whose sums are still to be set.
static void add_queries(Flash *f, const AttendJob *job, Span span, int64_t key_head) {
    const Attend *op = job->op;
    for (int64_t query = span.first; query < span.end; query++) {
        int64_t q = f->queries.count;
        add_input(&f->queries, op->queries, op->blocks, head_of(job, span, key_head, query),
                  op->pages.dim);
        f->sights[q] = sight_of(op, session_of(&op->rows, span.session), query / job->sharing);
        f->tops[q] = -1e30f;
        f->totals[q] = splat(0);
    }
}

static void take_pages(Flash *f, const Attend *op, Span span, int64_t key_head, Range run) {
    const Pages *pages = &op->pages;
    Session session = session_of(&op->rows, span.session);
    int64_t length = f->sights[f->queries.count - 1].end;
    for (int64_t page = run.first; page < run.end; page++) {
        const uint8_t *keys = keys_of(pages, session, page, key_head);
        int64_t position = page * PAGE_TOKENS, tokens = least(PAGE_TOKENS, length - position);
        const uint8_t *next = page + 1 < span.pages.end  // else the next item is often a new head
                                  ? keys_of(pages, session, page + 1, key_head)
                                  : keys_of(pages, session, span.pages.first, key_head + 1);
        int64_t ahead = next - keys;
        take_page(f, &(Page){keys, keys + pages->key_bytes, position, tokens, ahead});
    }
}

// Works out a span's split from page `from` on. Before that, its queries were those from `at` on
// in the block `common`, if that is not null.
static void finish_split(const AttendJob *job, Span span, int64_t key_head, int64_t split,
                         const Flash *common, int64_t at, int64_t from) {
    const Attend *op = job->op;
    int64_t splits = splits_of(span), count = span.end - span.first, dim = op->pages.dim;
    Flash f;
    Sums outs[dim / PANEL * count];
    vf offsets[dim / GROUP * count];
    memset(outs, 0, sizeof outs);
    memset(offsets, 0, sizeof offsets);
    f.pages = &op->pages, f.scale = op->scale, f.outs = outs, f.offsets = offsets;
    f.queries.count = 0;
    add_queries(&f, job, span, key_head);
    if (common) carry_on(&f, common, at);
    int64_t cut = (span.pages.first / span.run + split) * span.run;
    Range run = {most(most(span.pages.first, cut), from), least(span.pages.end, cut + span.run)};
    take_pages(&f, op, span, key_head, run);

    for (int64_t q = 0; q < count; q++) {
        int64_t head = head_of(job, span, key_head, span.first + q);
        float sum = total(f.totals[q]), *partial = splits > 1 ? partial_of(op, head, split) : NULL;
        if (!partial) sum = with_sink(op, head, f.tops[q], sum);
        for (int64_t i = 0; i < dim; i += LANES) {
            vf x =
                outs[i / PANEL * count + q][i / LANES % 2] - total(offsets[i / GROUP * count + q]);
            if (partial) store(partial + i, x);
            else store_head(op, head, i, x / sum);
        }
        if (partial) partial[dim] = f.tops[q], partial[dim + 1] = sum;
    }
}

static void attend_item(const void *context, int64_t item, int thread) {
    const AttendJob *job = context;
    const Attend *op = job->op;
    int64_t split = item % job->splits, key_head = item / job->splits % op->pages.heads;
    const Span *span = job->spans + item / job->splits / op->pages.heads;
    if (split >= splits_of(*span)) return;
    if (split * span->run >= span->shared) return finish_split(job, *span, key_head, split, NULL, 0, 0);
    if (!span->followers) return;  // its leader's item has it

    Flash f;
    f.pages = &op->pages, f.scale = op->scale, f.queries.count = 0;
    for (int64_t i = 0; i <= span->followers; i++) add_queries(&f, job, span[i], key_head);
    Sums outs[op->pages.dim / PANEL * f.queries.count];
    vf offsets[op->pages.dim / GROUP * f.queries.count];
    f.outs = memset(outs, 0, sizeof outs), f.offsets = memset(offsets, 0, sizeof offsets);
    Range run = {split * span->run, least(span->shared, (split + 1) * span->run)};
    take_pages(&f, op, *span, key_head, run);
    for (int64_t i = 0, at = 0; i <= span->followers; at += span[i].end - span[i].first, i++)
        finish_split(job, span[i], key_head, split, &f, at, run.end);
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
        sum = with_sink(op, head, top, sum);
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

// Joins neighbouring spans of one group, while they are cut alike and fit in a block.
static void share_prefixes(const Attend *op, Span *spans, Span *end) {
    if (op->pages.window) return;
    for (Span *leader = spans, *span = spans + 1; span < end; span++) {
        const int32_t *fields = op->rows.batch + span->session * ROW_FIELDS;
        int64_t queries = 0;
        for (Span *each = leader; each <= span; each++) queries += each->end - each->first;
        if (fields[BATCH_SHARED] && span->session - fields[BATCH_BEHIND] <= leader->session &&
            span->run == leader->run && queries <= MAX_BLOCK) {
            leader->shared = span->shared = fields[BATCH_SHARED] / PAGE_TOKENS;
            leader->followers++;
        } else leader = span;
    }
}

static void run_Attend(Pool *pool, const Attend *op) {
    int64_t sharing = op->heads / op->pages.heads;
    // A short step meets at most one change of `run`, which adds a span.
    Span spans[op->rows.sessions * (ceil_div(op->rows.tokens * sharing, op->tiling.block) + 1)];
    Span *end = spans;
    for (int64_t s = 0; s < op->rows.sessions; s++)
        end = list_spans(op, session_of(&op->rows, s), sharing, end);
    share_prefixes(op, spans, end);
    AttendJob job = {op, spans, sharing, 1};
    for (Span *span = spans; span < end; span++) job.splits = most(job.splits, splits_of(*span));
    int64_t whole = (end - spans) * op->pages.heads;
    parallel(pool, whole * job.splits, attend_item, &job);
    if (job.splits > 1) parallel(pool, whole, merge_item, &job);
}
