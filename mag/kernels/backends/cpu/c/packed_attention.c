// Block-diagonal attention. Each lane owns a query, so keys and values are read where they lie,
// and a softmax never crosses lanes.
#define PACKED_KEYS 64  // to one step of the running softmax

typedef struct {
    Rows rows;
    float *out;
    const float *q, *k, *v;
    const int32_t *positions;
    int64_t heads, kv_heads, head_dim, causal;
    double scale;
} PackedAttention;

// The queries from row `first` on, PANEL at most, of the input in rows `start` to `end`.
typedef struct {
    int32_t start, first, end;
} QueryTile;

typedef struct {
    const PackedAttention *op;
    const QueryTile *tiles;
    int64_t count;
} PackedJob;

// sums[r] += panel[i] * x[r * row_stride + i * stride], over the panel's `depth`.
INLINE void add_strided(int rows, const Sums *panel, int64_t depth, const float *x,
                        int64_t row_stride, int64_t stride, Sums *sums) {
    Sums own[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) own[r][0] = sums[r][0], own[r][1] = sums[r][1];
    for (int64_t i = 0; i < depth; i++, x += stride)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int side = 0; side < 2; side++)
                own[r][side] += panel[i][side] * x[r * row_stride];
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = own[r][0], sums[r][1] = own[r][1];
}

INLINE void add_strided_rows(int64_t rows, const Sums *panel, int64_t depth, const float *x,
                             int64_t row_stride, int64_t stride, Sums *sums) {
    int64_t r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
        add_strided(TILE_ROWS, panel, depth, x + r * row_stride, row_stride, stride, sums + r);
    for (; r + 2 <= rows; r += 2)
        add_strided(2, panel, depth, x + r * row_stride, row_stride, stride, sums + r);
    if (r < rows) add_strided(1, panel, depth, x + r * row_stride, row_stride, stride, sums + r);
}

static void attend_packed_tile(const void *context, int64_t item, int thread) {
    const PackedJob *job = context;
    const PackedAttention *op = job->op;
    const QueryTile tile = job->tiles[item % job->count];
    const int64_t dim = op->head_dim, width = op->heads * dim, kv_width = op->kv_heads * dim;
    const int64_t head = item / job->count, column = head / (op->heads / op->kv_heads) * dim;
    const int64_t count = least(PANEL, tile.end - tile.first), at = tile.first * width + head * dim;
    const int64_t end = op->causal ? tile.first + count : tile.end;
    const float scale = op->scale;

    Sums queries[dim], results[dim], shares[PACKED_KEYS];
    Sums top = {splat(-3e38f), splat(-3e38f)}, sum = {0};
    memset(queries, 0, sizeof queries);
    memset(results, 0, sizeof results);
    for (int64_t i = 0; i < count; i++)
        for (int64_t d = 0; d < dim; d++)
            ((float *)queries)[d * PANEL + i] = op->q[at + i * width + d] * scale;

    for (int64_t first = tile.start; first < end; first += PACKED_KEYS) {
        const int64_t keys = least(PACKED_KEYS, end - first), from = first * kv_width + column;
        memset(shares, 0, keys * sizeof(Sums));
        add_strided_rows(keys, queries, dim, op->k + from, kv_width, 1, shares);
        for (int side = 0; side < 2; side++) {
            const vi own = lane_numbers() + (int32_t)(tile.first + side * LANES - first);
            for (int64_t j = most(0, tile.first - first); op->causal && j < keys; j++)
                shares[j][side] = choose(own < (int32_t)j, splat(-INFINITY), shares[j][side]);
            vf new_top = top[side];
            for (int64_t j = 0; j < keys; j++) new_top = larger(new_top, shares[j][side]);
            const vf kept = exponential(top[side] - new_top);
            top[side] = new_top, sum[side] *= kept;
            for (int64_t j = 0; j < keys; j++)
                sum[side] += shares[j][side] = exponential(shares[j][side] - new_top);
            for (int64_t d = 0; d < dim; d++) results[d][side] *= kept;
        }
        add_strided_rows(dim, shares, keys, op->v + from, 1, kv_width, results);
    }

    const Sums inverse = {1 / sum[0], 1 / sum[1]};
    for (int64_t d = 0; d < dim; d++) results[d][0] *= inverse[0], results[d][1] *= inverse[1];
    for (int64_t i = 0; i < count; i++)
        for (int64_t d = 0; d < dim; d++)
            op->out[at + i * width + d] = ((float *)results)[d * PANEL + i];
}

static void run_PackedAttention(Pool *pool, const PackedAttention *op) {
    QueryTile tiles[rows_at_most(&op->rows)];
    int64_t count = 0;
    for (int64_t index = 0; index < op->rows.sessions; index++) {
        const Session session = session_of(&op->rows, index);
        const int32_t stop = session.first + session.count;
        for (int32_t start = session.first, end = start; start < stop; start = end) {
            while (++end < stop && op->positions[end]) continue;
            for (int32_t first = start; first < end; first += PANEL)
                tiles[count++] = (QueryTile){start, first, end};
        }
    }
    parallel(pool, count * op->heads, attend_packed_tile, &(PackedJob){op, tiles, count});
}
