// Runs a `Formula`, one instruction at a time over a batch of vectors. So a new expression needs no
// compiler, and choosing an instruction costs little beside its work.
#define BATCH 16

// Vector i is at `columns[i]` of `rows[i]`, in rows of `width`. Past their end it holds anything.
typedef struct {
    int64_t count, width, rows[BATCH], columns[BATCH];
    bool one_row;
} Batch;

typedef vf Vectors[BATCH];

INLINE vf operand_at(const Register *r, int64_t row, int64_t column, int64_t width) {
    const float *data = r->data + row * r->row_stride;
    if (!r->period) return column < width ? load_some(data + column, width - column) : splat(0);
    if (r->period == 1) return splat(*data);
    if (column % r->period + LANES <= r->period) return load(data + column % r->period);
    vf some;
    for (int i = 0; i < LANES; i++) some[i] = data[(column + i) % r->period];
    return some;
}

// Fills the registers from the third to `end`. Those of means are the caller's, and like the other
// uniform ones of a row, only their first vector is used.
static void evaluate(const Formula *f, const Batch *batch, Vectors *registers, int64_t end) {
    for (int64_t at = 2; at < end; at++) {
        const Register *r = f->registers + at - 2;
        const int64_t count = batch->one_row && r->uniform ? 1 : batch->count;
#define STRIDE(of) (!batch->one_row || of < 2 || !f->registers[of - 2].uniform)
        const int64_t x_stride = STRIDE(r->first), y_stride = STRIDE(r->second);
#define EACH(function, result)                                                                  \
    case FUNCTION_##function:                                                                   \
        for (int64_t i = 0; i < count; i++) {                                                   \
            const vf x = registers[r->first][i * x_stride], y = registers[r->second][i * y_stride]; \
            registers[at][i] = ((void)x, (void)y, result);                                      \
        }                                                                                       \
        break;
        switch (r->function) {
            EACH(OPERAND, operand_at(r, r->row_stride ? batch->rows[i] : 0, batch->columns[i],
                                     batch->width))
            EACH(NUMBER, splat(r->number))
            EACH(ADD, x + y)
            EACH(SUBTRACT, x - y)
            EACH(MULTIPLY, x * y)
            EACH(DIVIDE, x / y)
            EACH(MAXIMUM, choose((x > y) | (x != x), x, y))
            EACH(MINIMUM, choose((x < y) | (x != x), x, y))
            EACH(EXP, exponential(x))
            EACH(SIGMOID, sigmoid(x))
        case FUNCTION_RSQRT:
            for (int64_t i = 0; i < count; i++) {
                const vf x = registers[r->first][i * x_stride];
                if (r->uniform) registers[at][i] = splat(1 / sqrtf(x[0]));
                else
                    for (int lane = 0; lane < LANES; lane++)
                        registers[at][i][lane] = 1 / sqrtf(x[lane]);
            }
        }
    }
}

// The next of a row's columns from `first` to `end`.
INLINE void take_columns(Batch *batch, int64_t row, int64_t first, int64_t end) {
    batch->count = least(ceil_div(end - first, LANES), BATCH);
    batch->width = end, batch->one_row = true;
    for (int64_t i = 0; i < batch->count; i++)
        batch->rows[i] = row, batch->columns[i] = first + i * LANES;
}

INLINE void store_columns(float *row, const Batch *batch, const vf *vectors, int64_t stride) {
    for (int64_t i = 0; i < batch->count; i++)
        store_some(row + batch->columns[i], vectors[i * stride], batch->width - batch->columns[i]);
}

// Each mean takes a pass over its run, and the results one more.
static void evaluate_row(const Formula *f, float *const *outs, int64_t row, int64_t width) {
    const int64_t run = f->run ? f->run : width;
    Vectors registers[f->count];
    Batch own, *batch = &own;
    for (int64_t start = 0; start < width; start += run) {
        for (int64_t at = 2; at < f->count; at++) {
            if (f->registers[at - 2].function != FUNCTION_MEAN) continue;
            const int64_t of = f->registers[at - 2].first;
            vf sums[2] = {0};
            for (int64_t first = start; first < start + run; first += BATCH * LANES) {
                take_columns(batch, row, first, start + run);
                evaluate(f, batch, registers, of + 1);
                for (int64_t i = 0; i < batch->count; i++) {
                    const vi real = lane_numbers() < (int32_t)(batch->width - batch->columns[i]);
                    sums[i & 1] += choose(real, registers[of][i * STRIDE(of)], splat(0));
                }
            }
            registers[at][0] = splat(total(sums[0] + sums[1]) / run);
        }
        for (int64_t first = start; first < start + run; first += BATCH * LANES) {
            take_columns(batch, row, first, start + run);
            evaluate(f, batch, registers, f->count);
            for (int64_t i = 0; i < f->result_count; i++) {
                const int64_t at = f->results[i];
                store_columns(outs[i] + row * width, batch, registers[at], STRIDE(at));
            }
        }
    }
}

// An epilogue in place, on some columns of a row of products.
static void evaluate_span(const Formula *f, float *products, int64_t row, int64_t width,
                          int64_t first, int64_t end) {
    Vectors registers[f->count];
    Batch own, *batch = &own;
    for (float *out = products + row * width; first < end; first += BATCH * LANES) {
        take_columns(batch, row, first, end);
        for (int64_t i = 0; i < batch->count; i++)
            registers[0][i] = load_some(out + batch->columns[i], end - batch->columns[i]);
        evaluate(f, batch, registers, f->count);
        store_columns(out, batch, registers[*f->results], STRIDE(*f->results));
    }
}

// Likewise on two vectors from `column` on, for each of `count` rows. `rows` may be null if the
// formula reads no value.
static void evaluate_panels(const Formula *f, vf *sums, const vf *ups, const int32_t *rows,
                            int64_t count, int64_t column, int64_t width) {
    Vectors registers[f->count];
    Batch batch;
    batch.width = width, batch.one_row = false;
    for (int64_t first = 0; first < 2 * count; first += BATCH) {
        batch.count = least(2 * count - first, BATCH);
        for (int64_t i = 0; i < batch.count; i++) {
            batch.rows[i] = rows ? rows[(first + i) / 2] : 0;
            batch.columns[i] = column + i % 2 * LANES;
            registers[0][i] = sums[first + i], registers[1][i] = ups[first + i];
        }
        evaluate(f, &batch, registers, f->count);
        for (int64_t i = 0; i < batch.count; i++) sums[first + i] = registers[*f->results][i];
    }
}

#undef STRIDE
#undef EACH
#undef BATCH
