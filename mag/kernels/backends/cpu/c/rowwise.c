// The ops that work on one row at a time.

static void formula_row(const void *context, int64_t row) {
    const RowWise *op = context;
    if (op->formula.result_count) evaluate_row(&op->formula, op->outs, row, op->width);
    if (op->blocks)
        round_row(op->blocks, row, op->x + row * op->width, op->width, 0, op->width / GROUP);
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

static void run_RowWise(Pool *pool, const RowWise *op) {
    each_row(pool, op, op->width, formula_row);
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
