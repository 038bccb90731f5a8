// Inputs that lie end to end in a session's row: telling them apart, rotating and pooling them.

typedef struct {
    Rows rows;
    int32_t *out_ids, *out_types, *out_positions;
    const int32_t *tokens;
} UnpackInputs;

static void run_UnpackInputs(Pool *pool, const UnpackInputs *op) {
    for (int64_t index = 0; index < op->rows.sessions; index++) {
        const Session session = session_of(&op->rows, index);
        for (int64_t row = session.first, start = row; row < session.first + session.count; row++) {
            const int32_t word = op->tokens[row];
            if (word & 1) start = row;
            op->out_ids[row] = word >> 2;
            op->out_types[row] = word >> 1 & 1;
            op->out_positions[row] = row - start;
        }
    }
}

typedef struct {
    Rows rows;
    float *out;
    const float *x, *frequencies;
    const int32_t *positions;
    int64_t width, pairs;
} PackedRotation;

static void rotate_packed_row(const void *context, int64_t row) {
    const PackedRotation *op = context;
    const int64_t pairs = op->pairs;
    float cosines[pairs], sines[pairs];
    for (int64_t i = 0; i < pairs; i++) {
        const float angle = op->positions[row] * op->frequencies[i];
        cosines[i] = cosf(angle), sines[i] = sinf(angle);
    }
    for (int64_t head = row * op->width; head < (row + 1) * op->width; head += 2 * pairs)
        for (int64_t i = 0; i < pairs; i += LANES) {
            const int64_t at = head + i, left = pairs - i;
            const vf a = load_some(op->x + at, left), b = load_some(op->x + at + pairs, left);
            const vf c = load_some(cosines + i, left), s = load_some(sines + i, left);
            store_some(op->out + at, a * c - b * s, left);
            store_some(op->out + at + pairs, b * c + a * s, left);
        }
}

static void run_PackedRotation(Pool *pool, const PackedRotation *op) {
    each_row(pool, op, op->width, rotate_packed_row);
}

typedef struct {
    Rows rows;
    float *out;
    const float *x;
    const int32_t *positions;
    int64_t width;
} MeanPooling;

static void pool_packed_row(const void *context, int64_t row) {
    const MeanPooling *op = context;
    const Session session = owner_of(&op->rows, row);
    const bool last = row + 1 == session.first + session.count || !op->positions[row + 1];
    const int64_t first = last ? most(session.first, row - op->positions[row]) : row;
    for (int64_t i = 0; i < op->width; i += LANES) {
        vf sum = {0};
        for (int64_t r = first; r <= row; r++)
            sum += load_some(op->x + r * op->width + i, op->width - i);
        store_some(op->out + row * op->width + i, sum / (float)(row + 1 - first), op->width - i);
    }
}

static void run_MeanPooling(Pool *pool, const MeanPooling *op) {
    each_row(pool, op, op->width, pool_packed_row);
}
