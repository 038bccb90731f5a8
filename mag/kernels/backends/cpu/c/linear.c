// Embeddings, and the GEMMs of one input.

INLINE int64_t token_at(const Rows *rows, const int32_t *tokens, const int32_t *sessions,
                        int64_t row) {
    if (tokens[row] != PREVIOUS || !sessions) return tokens[row];
    return sessions[owner_of(rows, row).slot * SESSION_FIELDS + SESSION_TOKEN];
}

static void embed_row(const void *context, int64_t row) {
    const Embedding *op = context;
    int64_t token = token_at(&op->rows, op->tokens, op->sessions, row);
    token = most(0, least(token, op->table.rows - 1));
    const uint8_t *panel = panel_of(&op->table, 0, token / PANEL);
    float *out = op->out + row * op->table.columns, scale = op->scale;
    for (int64_t group = 0; group < op->table.columns / GROUP; group++) {
        Sums floats[GROUP];
        expand(&op->table, panel, group, floats);
        for (int i = 0; i < GROUP; i++)
            *out++ = floats[i][token % PANEL / LANES][token % LANES] * scale;
    }
}

static void run_Embedding(Pool *pool, const Embedding *op) {
    each_row(pool, op, 4 * op->table.columns, embed_row);
}

// Item `item` of `items` takes the units from `share(units, item, items)` to the next item's.
INLINE int64_t share(int64_t units, int64_t item, int64_t items) { return units * item / items; }

// The size of the fewest equal blocks, of at most `limit` rows, that cover `rows`.
INLINE int64_t even_block(int64_t rows, int64_t limit) {
    return rows <= limit ? rows : ceil_div(rows, ceil_div(rows, limit));
}

// sums = epilogue(weight x, up x), for one panel of each and the step's `rows`. `up` may have no
// data. `next` is as in `multiply`, after `weight`'s.
static void multiply_finished(const Matrix *weight, const Matrix *up, const Formula *epilogue,
                              int64_t expert, int64_t panel, const uint8_t *next, int64_t ahead,
                              const Inputs *x, const int32_t *rows, Sums *sums) {
    const uint8_t *data = panel_of(weight, expert, panel);
    const uint8_t *up_data = up->data ? panel_of(up, expert, panel) : NULL;
    Sums ups[MAX_BLOCK];
    multiply(weight, data, up_data ? up_data : next, ahead, x, sums);
    if (up_data) multiply(up, up_data, next ? next : data + weight->panel_bytes, ahead, x, ups);
    const int64_t first = expert * weight->rows;  // of the epilogue's columns
    if (epilogue->count > 2)
        evaluate_panels(epilogue, sums[0], ups[0], rows, x->count, first + panel * PANEL,
                        first + weight->rows);
}

typedef struct {
    const Linear *op;
    const int32_t *live;
    int64_t rows, panels, items;  // panels are counted through all the GEMMs
} LinearJob;

static void gemm_panel(const LinearJob *job, const GEMM *gemm, int64_t panel) {
    const Linear *op = job->op;
    const Matrix *weight = &gemm->weight, *up = &gemm->up;
    int64_t block = even_block(job->rows, op->tiling.block), ahead = op->tiling.ahead;
    bool closes = (panel + 1) * PANEL >= weight->rows && gemm + 1 < op->gemms + op->count;
    const uint8_t *next = closes ? gemm[1].weight.data : NULL;
    for (int64_t first = 0; first < job->rows; first += block) {
        Inputs inputs;
        Sums sums[MAX_BLOCK];
        inputs.count = 0;
        for (int64_t i = first; i < least(job->rows, first + block); i++)
            add_input(&inputs, op->x, op->blocks, job->live[i], weight->columns);
        const int32_t *rows = job->live + first;
        multiply_finished(weight, up, &gemm->epilogue, 0, panel, next, ahead, &inputs, rows, sums);
        for (int64_t r = 0; r < inputs.count; r++)
            for (int64_t side = 0, i = panel * PANEL; side < 2 && i < weight->rows;
                 side++, i += LANES)
                store_some(gemm->out + rows[r] * weight->rows + i, sums[r][side], weight->rows - i);
    }
}

static void linear_item(const void *context, int64_t item, int thread) {
    const LinearJob *job = context;
    int64_t first = share(job->panels, item, job->items),
            end = share(job->panels, item + 1, job->items);
    for (const GEMM *gemm = job->op->gemms; end > 0; gemm++) {
        int64_t panels = ceil_div(gemm->weight.rows, PANEL);
        for (int64_t panel = most(first, 0); panel < least(end, panels); panel++)
            gemm_panel(job, gemm, panel);
        first -= panels, end -= panels;
    }
}

static void run_Linear(Pool *pool, const Linear *op) {
    int32_t live[rows_at_most(&op->rows)];
    LinearJob job = {op, live, find_live(&op->rows, live)};
    for (int64_t i = 0; i < op->count; i++)
        job.panels += ceil_div(op->gemms[i].weight.rows, PANEL);
    job.items = least(job.panels, pool->threads * op->tiling.pieces);
    if (job.rows) parallel(pool, job.items, linear_item, &job);
}
