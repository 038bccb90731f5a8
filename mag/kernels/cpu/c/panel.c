// The product in float32, which serves float weights, exact activations and attention.
//
// A panel is PANEL outputs side by side: each step of its depth holds one number for each. So
// every lane owns an output, inputs are broadcast, and no sum ever crosses lanes.
#define PANEL (2 * LANES)

typedef vf Sums[2];  // a panel's outputs for one input row

typedef enum { FLOATS, HALVES, BFLOATS } Format;

INLINE int step_bytes(Format format) { return format == FLOATS ? 4 * PANEL : 2 * PANEL; }

INLINE vf widen(Format format, const uint8_t *step, int side) {
    switch (format) {
    case FLOATS: return READ(vf, step + side * 4 * LANES);
    case HALVES: return from_f16(step + side * 2 * LANES);
    default: return from_bf16(step + side * 2 * LANES);
    }
}

// Steps of a panel, and the columns of the inputs that meet them. `ahead` is the distance in bytes
// to what should be fetched meanwhile.
typedef struct {
    const uint8_t *data;
    int64_t depth, column, ahead;
} Strip;

INLINE void tile(Format format, int rows, Strip strip, const float *const *inputs, Sums *sums,
                 bool add) {
    // With few rows, alternate steps use sums of their own, or each would wait for the last.
    const int chains = 4 * rows <= TILE_ROWS ? 2 : 1, bytes = step_bytes(format);
    const float *x[TILE_ROWS];
    Sums own[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = inputs[r] + strip.column;
    UNROLL for (int r = 0; r < rows * chains; r++)
        UNROLL for (int side = 0; side < 2; side++) own[r][side] = splat(0);
    if (add) {
        UNROLL for (int r = 0; r < rows; r++) own[r][0] = sums[r][0], own[r][1] = sums[r][1];
    }

#define STEP(at, chain)                                                                      \
    UNROLL for (int side = 0; side < 2; side++) {                                            \
        vf w = widen(format, strip.data + (at) * bytes, side);                               \
        UNROLL for (int r = 0; r < rows; r++) own[(chain) * rows + r][side] += w * x[r][at]; \
    }
    int64_t i = 0;
    for (; i + 2 <= strip.depth; i += 2) {
        if (rows < TILE_ROWS || format != FLOATS)
            fetch(strip.data + i * bytes + strip.ahead, 2 * bytes);
        STEP(i, 0)
        STEP(i + 1, chains - 1)
    }
    if (i < strip.depth) {
        STEP(i, 0)
    }
#undef STEP

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int side = 0; side < 2; side++) {
            if (chains == 2) own[r][side] += own[rows + r][side];
            sums[r][side] = own[r][side];
        }
}

INLINE void tiles(Format format, Strip strip, const float *const *x, int64_t rows, Sums *sums,
                  bool add) {
    int64_t r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
        tile(format, TILE_ROWS, strip, x + r, sums + r, add);
    if (TILE_ROWS > 4 && rows & 4) tile(format, 4, strip, x + r, sums + r, add), r += 4;
    if (rows & 2) tile(format, 2, strip, x + r, sums + r, add), r += 2;
    if (rows & 1) tile(format, 1, strip, x + r, sums + r, add);
}

// sums[r] = the strip times x[r], or with `add`, sums[r] plus that.
static void multiply_strip(Format format, const Strip *strip, const float *const *x, int64_t rows,
                           Sums *sums, bool add) {
    switch (format) {
    case FLOATS: tiles(FLOATS, *strip, x, rows, sums, add); break;
    case HALVES: tiles(HALVES, *strip, x, rows, sums, add); break;
    case BFLOATS: tiles(BFLOATS, *strip, x, rows, sums, add); break;
    }
}
