// Finding a step's real rows, and what many kernels do to a row.
#define GROUP 32              // columns that share a scale, in activations and in pages
#define ROW_ITEM_FLOATS 8192  // less than this is not worth handing to another thread

// GROUP activations rounded to 8 bits. The sums, of the rounded values, meet the weights' offsets.
typedef struct {
    int8_t codes[GROUP];
    float scale, sum, half_sums[2];
} Block;

typedef struct {
    int64_t index, slot, count, start, first;  // `first` is the row of its first token
} Session;

INLINE Session session_of(const Rows *rows, int64_t index) {
    const int32_t *fields = rows->batch + index * ROW_FIELDS;
    return (Session){index, fields[BATCH_SLOT], fields[BATCH_COUNT], fields[BATCH_START],
                     fields[BATCH_FIRST]};
}

// The session that a real row of tokens belongs to.
INLINE Session owner_of(const Rows *rows, int64_t row) {
    int64_t index = rows->packed ? rows->sessions - 1 : row / rows->tokens;
    while (session_of(rows, index).first > row) index--;
    return session_of(rows, index);
}

INLINE int64_t rows_at_most(const Rows *rows) {
    return rows->sessions * (rows->per_session ? 1 : rows->tokens);
}

// Lists the real rows, and returns their number.
static int64_t find_live(const Rows *rows, int32_t *live) {
    int64_t each = rows->per_session ? 1 : rows->tokens, count = 0;
    for (int64_t s = 0; s < rows->sessions; s++) {
        Session session = session_of(rows, s);
        for (int64_t i = 0; i < least(each, session.count); i++)
            live[count++] = rows->per_session ? s : session.first + i;
    }
    return count;
}

typedef void RowTask(const void *op, int64_t row);

typedef struct {
    RowTask *task;
    const void *op;
    const int32_t *live;
    int64_t count, each;
} RowJob;

static void run_rows(const void *context, int64_t item, int thread) {
    const RowJob *job = context;
    for (int64_t i = item * job->each; i < least(job->count, (item + 1) * job->each); i++)
        job->task(job->op, job->live[i]);
}

// `op` begins with its `Rows`. `width` measures a row's work.
static void each_row(Pool *pool, const void *op, int64_t width, RowTask *task) {
    int32_t live[rows_at_most(op)];
    int64_t count = find_live(op, live);
    int64_t each = most(ceil_div(ROW_ITEM_FLOATS, width), count / (2 * pool->threads));
    parallel(pool, ceil_div(count, each), run_rows, &(RowJob){task, op, live, count, each});
}

static float sum_of_squares(const float *x, int64_t width) {
    vf sum = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        vf some = load_some(x + i, width - i);
        sum += some * some;
    }
    return total(sum);
}

// `out` may be `x`.
static void normalise(float *out, const float *x, int64_t width, const RMSNorm *norm) {
    const int64_t run = norm->run;
    for (int64_t first = 0; first < width; first += run, x += run, out += run) {
        const float *weights = norm->weight + first % norm->width;
        float factor = 1 / sqrtf(sum_of_squares(x, run) / run + (float)norm->eps);
        for (int64_t i = 0; i < run; i += LANES) {
            vf weight = load_some(weights + i, run - i);
            store_some(out + i, load_some(x + i, run - i) * factor * weight, run - i);
        }
    }
}

#define BLOCK_BYTES sizeof(Block)

INLINE Block *blocks_of(const void *blocks, int64_t row, int64_t width) {
    return (Block *)((const char *)blocks + row * (width / GROUP) * BLOCK_BYTES);
}

// What one code is worth in a group.
INLINE float scale_for(const float *x) {
    vf tops = {0};
    UNROLL for (int i = 0; i < GROUP; i += LANES) tops = larger(tops, magnitude(load(x + i)));
    float top = largest(tops);
#ifdef WORD_BOUND
    vf sums = {0};
    UNROLL for (int i = 0; i < GROUP; i += LANES)
        sums = larger(sums, word_sums(magnitude(load(x + i))));
    float room = top / largest(sums) * (WORD_BOUND - 2);  // rounding adds at most 2
    if (room < 127) return top / (int)room;               // the largest stays exact
#endif
    return top * (1.f / 127);
}

// Rounds groups `from` to `to` of the row `x` into row `row` of `blocks`.
static void round_row(void *blocks, int64_t row, const float *x, int64_t width, int64_t from,
                      int64_t to) {
    Block *block = blocks_of(blocks, row, width) + from;
    x += from * GROUP;
    for (int64_t group = from; group < to; group++, x += GROUP, block++) {
        vf sums[2] = {0};
        float scale = scale_for(x), inverse = scale > 1e-30f ? 1 / scale : 0;
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vi codes = nearest(load(x + i) * inverse);
            store_bytes(block->codes + i, codes);
            sums[2 * i / GROUP] += to_floats(codes) + taint(load(x + i));
        }
        float first = total(sums[0]), second = total(sums[1]);
        block->scale = scale + (first + second) * 0;  // with their taint
        block->sum = (first + second) * scale;
        block->half_sums[0] = first * scale;
        block->half_sums[1] = second * scale;
    }
}
