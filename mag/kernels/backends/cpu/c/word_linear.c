// Float matrices times many rows, with both rounded to integers of 13 bits. An x86 core multiplies
// twice as many of those as floats, and they are 32 times as fine as 8 bits.
//
// A panel is rounded anew in each step, which costs about as much as a dozen rows.
#define WORD_RUN 128    // columns that share a scale
#define WORD_TOP 4095   // WORD_RUN products of two such numbers just fit in 32 bits

// Temporary: `words`, int16 as `x`, and `scales`, one for each run of each row.
typedef struct {
    Rows rows;
    const float *x;
    void *words;
    float *scales;
    const GEMM *gemms;
    int64_t count, width;
} WordLinear;

typedef struct {
    const WordLinear *op;
    const int32_t *live;
    int64_t rows;
} WordJob;

typedef int16_t RowWords __attribute__((vector_size(2 * LANES)));
typedef vw PanelWords[2];  // two adjacent columns of each of a panel's rows

INLINE vf inverse_of(vf scale) { return choose(scale > 1e-30f, 1 / scale, splat(0)); }

static void round_to_words(const void *context, int64_t row) {
    const WordLinear *op = context;
    const float *x = op->x + row * op->width;
    int16_t *words = (int16_t *)op->words + row * op->width;
    float *scale = op->scales + row * ceil_div(op->width, WORD_RUN);
    for (int64_t first = 0; first < op->width; first += WORD_RUN, scale++) {
        const int64_t end = least(first + WORD_RUN, op->width);
        vf tops = {0}, taints = {0};
        for (int64_t i = first; i < end; i += LANES)
            tops = larger(tops, magnitude(load(x + i))), taints += taint(load(x + i));
        *scale = largest(tops) / WORD_TOP + total(taints);
        const vf inverse = inverse_of(splat(*scale));
        for (int64_t i = first; i < end; i += LANES) {
            const RowWords some = __builtin_convertvector(nearest(load(x + i) * inverse), RowWords);
            memcpy(words + i, &some, sizeof some);
        }
    }
}

INLINE void round_panel(Format format, const uint8_t *panel, int64_t width, PanelWords *words,
                        Sums *scales) {
    for (int64_t first = 0; first < width; first += WORD_RUN, scales++)
        UNROLL for (int side = 0; side < 2; side++) {
            const int64_t end = least(first + WORD_RUN, width), bytes = step_bytes(format);
            vf tops[2] = {0}, taints[2] = {0};
            for (int64_t i = first; i < end; i += 2)
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    const vf w = widen(format, panel + (i + odd) * bytes, side);
                    tops[odd] = larger(tops[odd], magnitude(w)), taints[odd] += taint(w);
                }
            (*scales)[side] = larger(tops[0], tops[1]) / WORD_TOP + taints[0] + taints[1];
            const vf inverse = inverse_of((*scales)[side]);
            for (int64_t i = first; i < end; i += 2) {
                const vu low = (vu)nearest(widen(format, panel + i * bytes, side) * inverse);
                const vu high = (vu)nearest(widen(format, panel + (i + 1) * bytes, side) * inverse);
                words[i / 2][side] = (vw)((low & 0xFFFF) | high << 16);
            }
        }
}

// sums[r] += the run of the panel from column `first`, times that of the step's row `live[r]`.
INLINE void add_word_tile(int rows, const WordLinear *op, const int32_t *live, int64_t first,
                          const PanelWords *words, const Sums scales, Sums *sums) {
    const int64_t runs = ceil_div(op->width, WORD_RUN), end = least(first + WORD_RUN, op->width);
    const int16_t *x[PAIR_ROWS];
    Pairs own[PAIR_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = (const int16_t *)op->words + live[r] * op->width;
        own[r][0] = own[r][1] = (Pairs){0};
    }
    for (int64_t i = first; i < end; i += 2)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int side = 0; side < 2; side++)
                own[r][side] = add_pairs(own[r][side], words[i / 2][side], READ(int32_t, x[r] + i));
    UNROLL for (int r = 0; r < rows; r++) {
        const float scale = op->scales[live[r] * runs + first / WORD_RUN];
        UNROLL for (int side = 0; side < 2; side++)
            sums[r][side] += pairs_total(own[r][side]) * (scales[side] * scale);
    }
}

static void word_panel(const void *context, int64_t panel, int thread) {
    const WordJob *job = context;
    const WordLinear *op = job->op;
    const GEMM *gemm = op->gemms;
    while (panel * PANEL >= gemm->weight.rows) panel -= ceil_div(gemm++->weight.rows, PANEL);
    const int64_t width = op->width, outputs = gemm->weight.rows, column = panel * PANEL;
    const uint8_t *data = panel_of(&gemm->weight, 0, panel);
    PanelWords words[width / 2];
    Sums scales[ceil_div(width, WORD_RUN)], sums[MAX_BLOCK];
    switch (gemm->weight.layout) {
    case FLOATS: round_panel(FLOATS, data, width, words, scales); break;
    case HALVES: round_panel(HALVES, data, width, words, scales); break;
    default: round_panel(BFLOATS, data, width, words, scales);
    }

    for (int64_t done = 0; done < job->rows; done += MAX_BLOCK) {
        const int64_t count = least(MAX_BLOCK, job->rows - done);
        const int32_t *live = job->live + done;
        memset(sums, 0, count * sizeof(Sums));
        for (int64_t first = 0; first < width; first += WORD_RUN) {
            const vf *own = scales[first / WORD_RUN];
            int64_t r = 0;
            for (; r + PAIR_ROWS <= count; r += PAIR_ROWS)
                add_word_tile(PAIR_ROWS, op, live + r, first, words, own, sums + r);
            for (; r + 2 <= count; r += 2)
                add_word_tile(2, op, live + r, first, words, own, sums + r);
            if (r < count) add_word_tile(1, op, live + r, first, words, own, sums + r);
        }
        if (gemm->epilogue.count > 2)
            evaluate_panels(&gemm->epilogue, sums[0], sums[0], live, count, column, outputs);
        for (int64_t r = 0; r < count; r++)
            for (int64_t side = 0, i = column; side < 2 && i < outputs; side++, i += LANES)
                store_some(gemm->out + live[r] * outputs + i, sums[r][side], outputs - i);
    }
}

static void run_WordLinear(Pool *pool, const WordLinear *op) {
    int32_t live[rows_at_most(&op->rows)];
    const WordJob job = {op, live, find_live(&op->rows, live)};
    int64_t panels = 0;
    for (int64_t i = 0; i < op->count; i++) panels += ceil_div(op->gemms[i].weight.rows, PANEL);
    if (!job.rows) return;
    each_row(pool, op, op->width, round_to_words);
    parallel(pool, panels, word_panel, &job);
}
