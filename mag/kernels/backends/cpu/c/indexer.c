// Scores a session's blocks of tokens for each row, and chooses the `count` best.
#define SCORED_PAGES 32  // to an item

// `queries` are rotated, and are rounded in place. The temporary `scores` has `capacity` numbers
// for each of `together` rows, which take their turn.
typedef struct {
    Rows rows;
    Pages pages;
    int32_t *out;
    float *queries, *scores;
    int64_t heads, count, capacity, together;
} Indexer;

typedef struct {
    const Indexer *op;
    const int32_t *live;
    int64_t runs;  // of pages, for the deepest row
} IndexerJob;

INLINE int64_t whole_blocks(const Indexer *op, int64_t row) {
    const Session session = owner_of(&op->rows, row);
    return (session.start + row - session.first + 1) / op->pages.pooled;
}

// Of LANES blocks, whose keys' numbers are `stride` apart.
INLINE vf score_blocks(const float *queries, int64_t heads, int64_t dim, const half *keys,
                       int64_t stride) {
    vf score = {0};
    for (int64_t first = 0; first < heads; first += 4) {
        const float *q[4];
        vf sums[4][2] = {0};
        UNROLL for (int h = 0; h < 4; h++) q[h] = queries + least(first + h, heads - 1) * dim;
        for (int64_t i = 0; i < dim; i += 2)
            UNROLL for (int j = 0; j < 2; j++) {
                const vf key = from_f16(keys + (i + j) * stride);
                UNROLL for (int h = 0; h < 4; h++) sums[h][j] += key * q[h][i + j];
            }
        for (int h = 0; h < least(4, heads - first); h++) {
            const vf sum = sums[h][0] + sums[h][1];
            score += larger(sum, splat(0)) + taint(sum);
        }
    }
    return score;
}

static void score_item(const void *context, int64_t item, int thread) {
    const IndexerJob *job = context;
    const Indexer *op = job->op;
    const int64_t row = job->live[item / job->runs], blocks = whole_blocks(op, row);
    const int64_t dim = op->pages.dim, each = PAGE_TOKENS / op->pages.pooled;
    const int64_t first = item % job->runs * SCORED_PAGES * each;
    const Session session = owner_of(&op->rows, row);
    if (blocks <= op->count) return;
    for (int64_t at = first; at < least(blocks, first + SCORED_PAGES * each); at += LANES) {
        const half *keys = (half *)keys_of(&op->pages, session, at / each, 0) + at % each;
        store(op->scores + item / job->runs * op->capacity + at,
              score_blocks(op->queries + row * op->heads * dim, op->heads, dim, keys, each));
    }
}

// A radix select. No score is negative, so their bits sort as they do.
static void select_item(const void *context, int64_t item, int thread) {
    const IndexerJob *job = context;
    const Indexer *op = job->op;
    const int64_t row = job->live[item], blocks = whole_blocks(op, row);
    const float *scores = op->scores + item * op->capacity;
    int32_t *out = op->out + row * op->count;
    if (blocks <= op->count) {
        for (int64_t i = 0; i < op->count; i++) out[i] = i < blocks ? i : NOTHING;
        return;
    }
    uint32_t bar = 0, known = 0, highest = 0;
    int64_t tied = op->count;  // still to be chosen among those that begin as the bar does
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t counts[256] = {0}, digit = 255;
        for (int64_t i = 0; i < blocks; i++) {
            const uint32_t bits = READ(uint32_t, scores + i) & 0x7FFFFFFF;
            if ((bits & known) == bar) counts[bits >> shift & 255]++;
            if (bits > highest) highest = bits;
        }
        while (counts[digit] < tied) tied -= counts[digit--];
        bar |= (uint32_t)digit << shift, known |= 255u << shift;
    }
    for (int64_t i = 0; i < blocks; i++) {
        const uint32_t bits = READ(uint32_t, scores + i) & 0x7FFFFFFF;
        if (bits > bar || (bits == bar && tied-- > 0))
            *out++ = highest >= 0x7F800000 ? NOT_FINITE : i;
    }
}

static void round_queries_row(const void *context, int64_t row) {
    const Indexer *op = context;
    const int64_t width = op->heads * op->pages.dim;
    for (float *q = op->queries + row * width, *end = q + width; q < end; q++)
        *q = from_half(to_half(*q));
}

static void run_Indexer(Pool *pool, const Indexer *op) {
    int32_t live[rows_at_most(&op->rows)];
    const int64_t rows = find_live(&op->rows, live);
    each_row(pool, op, op->heads * op->pages.dim, round_queries_row);
    for (int64_t first = 0; first < rows; first += op->together) {
        const int64_t count = least(op->together, rows - first);
        int64_t blocks = 0;
        for (int64_t i = 0; i < count; i++) blocks = most(blocks, whole_blocks(op, live[first + i]));
        IndexerJob job = {op, live + first,
                          ceil_div(blocks * op->pages.pooled, SCORED_PAGES * PAGE_TOKENS)};
        if (blocks > op->count) parallel(pool, count * job.runs, score_item, &job);
        parallel(pool, count, select_item, &job);
    }
}
