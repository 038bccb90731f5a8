// Reading and writing the `count` residual streams of hyper-connections, each of `width`.

typedef struct {
    Rows rows;
    float *out;
    const float *streams;
    int64_t width, count;
} MixStreams;

typedef struct {
    Rows rows;
    float *out, *out_normed;
    const float *streams, *x, *shares;
    RMSNorm norm;
    int64_t width, count;
} AddToStreams;

static void mix_streams_row(const void *context, int64_t row) {
    const MixStreams *op = context;
    const float *streams = op->streams + row * op->count * op->width;
    for (int64_t i = 0; i < op->width; i += LANES) {
        vf sum = {0};
        for (int64_t s = 0; s < op->count; s++) sum += load(streams + s * op->width + i);
        store(op->out + row * op->width + i, sum / (float)op->count);
    }
}

static void add_to_streams_row(const void *context, int64_t row) {
    const AddToStreams *op = context;
    const int64_t width = op->width, all = op->count * width;
    for (int64_t s = row * op->count; s < (row + 1) * op->count; s++)
        for (int64_t i = 0; i < width; i += LANES) {
            const vf added = op->shares[s] * load(op->x + row * width + i);
            store(op->out + s * width + i, load(op->streams + s * width + i) + added);
        }
    if (op->out_normed) normalise(op->out_normed + row * all, op->out + row * all, all, &op->norm);
}

static void run_MixStreams(Pool *pool, const MixStreams *op) {
    each_row(pool, op, op->count * op->width, mix_streams_row);
}

static void run_AddToStreams(Pool *pool, const AddToStreams *op) {
    each_row(pool, op, op->count * op->width, add_to_streams_row);
}
