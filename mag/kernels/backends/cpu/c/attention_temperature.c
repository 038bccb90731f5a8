// Queries scaled by their position.

typedef struct {
    Rows rows;
    float *out;
    const float *x;
    int64_t width, period;
    double beta;
} AttentionTemperature;

static void temperature_row(const void *context, int64_t row) {
    const AttentionTemperature *op = context;
    const Session session = owner_of(&op->rows, row);
    const int64_t position = session.start + row - session.first;
    const float factor = 1 + op->beta * log1pf(position / op->period);
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES)
        store_some(op->out + i, load_some(op->x + i, end - i) * factor, end - i);
}

static void run_AttentionTemperature(Pool *pool, const AttentionTemperature *op) {
    each_row(pool, op, op->width, temperature_row);
}
