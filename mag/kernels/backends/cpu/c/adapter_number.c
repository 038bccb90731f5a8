// Which LoRA adapter each row's session has.

typedef struct {
    Rows rows;
    float *out;
    const int32_t *sessions;
} AdapterNumber;

static void adapter_number_row(const void *context, int64_t row) {
    const AdapterNumber *op = context;
    op->out[row] = op->sessions[owner_of(&op->rows, row).slot * SESSION_FIELDS + SESSION_ADAPTER];
}

static void run_AdapterNumber(Pool *pool, const AdapterNumber *op) {
    each_row(pool, op, 1, adapter_number_row);
}
