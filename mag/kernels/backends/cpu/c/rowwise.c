// The ops that work on one row at a time.

static void prepare_row(const void *context, int64_t row) {
    const Prepare *op = context;
    const float *x = op->x + row * op->width;
    if (op->out) {
        normalise(op->out + row * op->width, x, op->width, &op->norm);
        x = op->out + row * op->width;
    }
    if (op->blocks) round_row(op->blocks, row, x, op->width, 0, op->width / GROUP);
}

static void activate_row(const void *context, int64_t row) {
    const ActAndMul *op = context;
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vf y = activated(op->activation, load_some(op->x + i, end - i));
        store_some(op->out + i, op->up ? y * load_some(op->up + i, end - i) : y, end - i);
    }
}

static void softcap_row(const void *context, int64_t row) {
    const Softcap *op = context;
    const float limit = op->limit, steepness = 2 / limit;
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vf grown = exponential(load_some(op->x + i, end - i) * steepness);
        store_some(op->out + i, limit - 2 * limit / (grown + 1), end - i);
    }
}

static void add_row(const void *context, int64_t row) {
    const ResidualAdd *op = context;
    const int64_t width = op->width;
    const float *x = op->x + row * width, *residual = op->residual + row * width;
    float *out = op->out + row * width;
    float scale = gated(op->scale, op->gate, row), gain = op->gain ? *op->gain : 1;
    if (op->norm.weight) {
        normalise(out, x, width, &op->norm);
        x = out;
    }
    for (int64_t i = 0; i < width; i += LANES) {
        vf sum = load_some(residual + i, width - i) + load_some(x + i, width - i) * scale;
        store_some(out + i, sum * gain, width - i);
    }
}

static void blend_row(const void *context, int64_t row) {
    const DynamicConv *op = context;
    const int64_t width = op->width, each = width / op->groups;
    const int64_t taps = least(op->taps, row % op->rows.tokens + 1);
    const float *change = op->change + row * op->taps * op->groups;
    for (int64_t group = 0; group < op->groups; group++)
        for (int64_t i = group * each, end = i + each; i < end; i += LANES) {
            vf sum = {0};
            for (int64_t t = 0; t < taps; t++) {
                vf tap = load_some(op->base + t * width + i, end - i);
                tap += change[t * op->groups + group];
                sum += tap * load_some(op->x + (row - t) * width + i, end - i);
            }
            store_some(op->out + row * width + i, sum, end - i);
        }
}

static void copy_row(const void *context, int64_t row) {
    const Copy *op = context;
    memcpy(op->out + row * op->out_width, op->x + row * op->width, op->count * sizeof(float));
}

static void last_row(const void *context, int64_t row) {
    const GatherRow *op = context;
    int64_t index = op->rows.per_session ? row : row / op->rows.tokens, source = row;
    Session session = session_of(&op->rows, index);
    if (op->row >= 0) source = session.first + op->row;
    else if (op->rows.per_session) source = session.first + session.count - 1;
    memcpy(op->out + row * op->width, op->x + source * op->width, op->width * sizeof(float));
}

static void run_Prepare(Pool *pool, const Prepare *op) {
    each_row(pool, op, op->width, prepare_row);
}

static void run_ActAndMul(Pool *pool, const ActAndMul *op) {
    each_row(pool, op, op->width, activate_row);
}

static void run_Softcap(Pool *pool, const Softcap *op) {
    each_row(pool, op, op->width, softcap_row);
}

static void run_ResidualAdd(Pool *pool, const ResidualAdd *op) {
    each_row(pool, op, op->width, add_row);
}

static void run_DynamicConv(Pool *pool, const DynamicConv *op) {
    each_row(pool, op, op->width, blend_row);
}

static void run_Copy(Pool *pool, const Copy *op) {
    each_row(pool, op, op->width, copy_row);
}

static void run_GatherRow(Pool *pool, const GatherRow *op) {
    each_row(pool, op, op->width, last_row);
}
