// A product with a matrix for each head.

typedef struct {
    Rows rows;
    float *out;
    const float *x;
    const void *blocks;
    Matrix weight;
    int64_t heads, passed;
} HeadLinear;

typedef struct {
    const HeadLinear *op;
    const int32_t *live;
    int64_t rows;
} HeadLinearJob;

static void head_linear_item(const void *context, int64_t head, int thread) {
    const HeadLinearJob *job = context;
    const HeadLinear *op = job->op;
    const int64_t from = op->passed + op->weight.columns, to = op->passed + op->weight.rows;
    for (int64_t first = 0; first < job->rows; first += MAX_BLOCK) {
        Inputs inputs;
        Sums sums[MAX_BLOCK];
        float *outs[MAX_BLOCK];
        inputs.count = 0;
        for (int64_t i = 0; i < least(MAX_BLOCK, job->rows - first); i++) {
            const int64_t at = job->live[first + i] * op->heads + head;
            const Block *blocks = op->blocks ? (const Block *)op->blocks + op->passed / GROUP : NULL;
            add_input(&inputs, op->x + op->passed, blocks, at, from);
            memcpy(op->out + at * to, op->x + at * from, op->passed * sizeof(float));
            outs[i] = op->out + at * to + op->passed;
        }
        for (int64_t panel = 0; panel < op->weight.rows / PANEL; panel++) {
            multiply(&op->weight, panel_of(&op->weight, head, panel), NULL, 4096, &inputs, sums);
            for (int64_t i = 0; i < inputs.count; i++)
                memcpy(outs[i] + panel * PANEL, sums[i], sizeof(Sums));
        }
    }
}

static void run_HeadLinear(Pool *pool, const HeadLinear *op) {
    int32_t live[rows_at_most(&op->rows)];
    HeadLinearJob job = {op, live, find_live(&op->rows, live)};
    if (job.rows) parallel(pool, op->heads, head_linear_item, &job);
}
