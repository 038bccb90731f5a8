// The step's tokens as numbers.

typedef struct {
    Rows rows;
    float *out;
    const int32_t *tokens, *sessions;
    int64_t width, origin;
} TokenIds;

static void token_ids_row(const void *context, int64_t row) {
    const TokenIds *op = context;
    const int64_t token = token_at(&op->rows, op->tokens, op->sessions, row);
    for (int64_t i = 0; i < op->width; i++) op->out[row * op->width + i] = token - op->origin;
}

static void run_TokenIds(Pool *pool, const TokenIds *op) {
    each_row(pool, op, op->width, token_ids_row);
}
