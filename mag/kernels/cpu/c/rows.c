// Finding a step's real rows, and the ops that work on one row at a time.
#define GROUP 32              // columns that share a scale, in activations and in pages
#define ROW_ITEM_FLOATS 8192  // less than this is not worth handing to another thread

// GROUP activations rounded to 8 bits. The sums, of the rounded values, meet the weights' offsets.
typedef struct {
    int8_t codes[GROUP];
    float scale, sum, half_sums[2];
} Block;

typedef struct {
    int64_t slot, count, start;
} Session;

INLINE Session session_of(const Rows *rows, int64_t index) {
    const int32_t *fields = rows->batch + index * ROW_FIELDS;
    return (Session){fields[BATCH_SLOT], fields[BATCH_COUNT], fields[BATCH_START]};
}

INLINE int64_t rows_at_most(const Rows *rows) {
    return rows->sessions * (rows->per_session ? 1 : rows->tokens);
}

// Lists the real rows, and returns their number.
static int64_t find_live(const Rows *rows, int32_t *live) {
    int64_t each = rows->per_session ? 1 : rows->tokens, count = 0;
    for (int64_t s = 0; s < rows->sessions; s++)
        for (int64_t i = 0; i < least(each, session_of(rows, s).count); i++)
            live[count++] = s * each + i;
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

// One run of `scaling->width`. `out` may be `x`.
static void normalise(float *out, const float *x, const Scaling *scaling) {
    int64_t width = scaling->width;
    float factor = 1 / sqrtf(sum_of_squares(x, width) / width + (float)scaling->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        vf weight = load_some(scaling->weight + i, width - i);
        store_some(out + i, load_some(x + i, width - i) * factor * weight, width - i);
    }
}

static void round_to_blocks(Block *block, const float *x, int64_t width) {
    for (const float *end = x + width; x < end; x += GROUP, block++) {
        vf top = {0}, sums[2] = {0};
        UNROLL for (int i = 0; i < GROUP; i += LANES) top = larger(top, magnitude(load(x + i)));
        float scale = largest(top) * (1.f / 127), inverse = scale > 1e-30f ? 1 / scale : 0;
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            vi codes = nearest(load(x + i) * inverse);
            store_bytes(block->codes + i, codes);
            sums[2 * i / GROUP] += to_floats(codes);
        }
        float first = total(sums[0]), second = total(sums[1]);
        block->scale = scale;
        block->sum = (first + second) * scale;
        block->half_sums[0] = first * scale;
        block->half_sums[1] = second * scale;
    }
}

INLINE float gated(float scale, const float *gate, int64_t row) {
    return gate ? scale * sigmoid(splat(gate[row]))[0] : scale;
}

static void prepare_row(const void *context, int64_t row) {
    const Prepare *op = context;
    const float *x = op->x + row * op->width;
    if (op->out) {
        float *out = op->out + row * op->width;
        for (int64_t i = 0; i < op->width; i += op->scaling.width)
            normalise(out + i, x + i, &op->scaling);
        x = out;
    }
    if (op->blocks) round_to_blocks((Block *)op->blocks + row * op->width / GROUP, x, op->width);
}

static void swiglu_row(const void *context, int64_t row) {
    const Swiglu *op = context;
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vf gate = load_some(op->gate + i, end - i);
        store_some(op->out + i, silu(gate) * load_some(op->up + i, end - i), end - i);
    }
}

static void add_row(const void *context, int64_t row) {
    const Add *op = context;
    float scale = gated(op->scale, op->gate, row);
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vf x = load_some(op->x + i, end - i);
        store_some(op->out + i, load_some(op->residual + i, end - i) + x * scale, end - i);
    }
}

static void last_row(const void *context, int64_t row) {
    const Last *op = context;
    int64_t source = row;
    if (op->rows.per_session) source = row * op->rows.tokens + session_of(&op->rows, row).count - 1;
    memcpy(op->out + row * op->width, op->x + source * op->width, op->width * sizeof(float));
}

static void route_row(const void *context, int64_t row) {
    const Route *op = context;
    const float *logits = op->logits + row * op->experts;
    int32_t *ids = op->ids + row * op->active;
    float *best = op->weights + row * op->active;
    for (int64_t expert = 0; expert < op->experts; expert++) {  // an insertion sort of the best
        int64_t at = least(expert, op->active);
        for (; at > 0 && logits[expert] > best[at - 1]; at--)
            if (at < op->active) best[at] = best[at - 1], ids[at] = ids[at - 1];
        if (at < op->active) best[at] = logits[expert], ids[at] = expert;
    }
    float top = best[0], sum = 0;
    for (int64_t i = 0; i < op->active; i++) sum += best[i] = expf(best[i] - top);
    for (int64_t i = 0; i < op->active; i++) best[i] /= sum;
}

static void run_Prepare(Pool *pool, const Prepare *op) {
    each_row(pool, op, op->width, prepare_row);
}
static void run_Swiglu(Pool *pool, const Swiglu *op) { each_row(pool, op, op->width, swiglu_row); }
static void run_Add(Pool *pool, const Add *op) { each_row(pool, op, op->width, add_row); }
static void run_Last(Pool *pool, const Last *op) { each_row(pool, op, op->width, last_row); }
static void run_Route(Pool *pool, const Route *op) {
    each_row(pool, op, 16 * op->experts, route_row);
}
