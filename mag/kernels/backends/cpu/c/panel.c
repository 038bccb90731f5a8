// The product in float32, which serves float weights, exact activations and attention.
//
// A panel is PANEL outputs side by side: each step of its depth holds one number for each. So
// every lane owns an output, inputs are broadcast, and no sum ever crosses lanes. In bfloat16,
// a lane has its numbers of both sides, the first side's in the low half.
#define PANEL (2 * LANES)

typedef vf Sums[2];  // a panel's outputs for one input row

typedef enum { FLOATS, HALVES, BFLOATS } Format;

INLINE int step_bytes(Format format) { return format == FLOATS ? 4 * PANEL : 2 * PANEL; }

INLINE vf widen(Format format, const uint8_t *step, int side) {
    switch (format) {
    case FLOATS: return READ(vf, step + side * 4 * LANES);
    case HALVES: return from_f16(step + side * 2 * LANES);
    default: return (vf)(side ? READ(vu, step) & 0xFFFF0000 : READ(vu, step) << 16);
    }
}

// Steps of a panel, and the columns of the inputs that meet them. `ahead` is the distance in bytes
// to what should be fetched meanwhile.
typedef struct {
    const uint8_t *data;
    int64_t depth, column, ahead;
} Strip;

// own[r] += step `at` of the strip, times its column of x[r].
INLINE void add_step(Format format, int rows, Strip strip, int64_t at, const float *const *x,
                     Sums *own) {
    UNROLL for (int side = 0; side < 2; side++) {
        vf w = widen(format, strip.data + at * step_bytes(format), side);
        UNROLL for (int r = 0; r < rows; r++) own[r][side] += w * x[r][at];
    }
}

// Even and odd steps are summed apart: with few rows, each step would else wait for the last.
// Many rows take a pass for each, so that a row's result does not depend on how many there are.
INLINE void tile(Format format, int rows, Strip strip, const float *const *inputs, Sums *sums,
                 bool add) {
    const bool together = 4 * rows <= TILE_ROWS;
    const int bytes = step_bytes(format);
    const float *x[TILE_ROWS];
    Sums even[TILE_ROWS], odd[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = inputs[r] + strip.column;
        UNROLL for (int side = 0; side < 2; side++) even[r][side] = odd[r][side] = splat(0);
    }
    if (add) {
        UNROLL for (int r = 0; r < rows; r++) even[r][0] = sums[r][0], even[r][1] = sums[r][1];
    }

    int64_t i = 0;
    for (; i + 2 <= strip.depth; i += 2) {
        if (rows < TILE_ROWS || format != FLOATS)
            fetch(strip.data + i * bytes + strip.ahead, 2 * bytes);
        add_step(format, rows, strip, i, x, even);
        if (together) add_step(format, rows, strip, i + 1, x, odd);
    }
    if (i < strip.depth) add_step(format, rows, strip, i, x, even);
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = even[r][0], sums[r][1] = even[r][1];
    for (i = 1; !together && i < strip.depth; i += 2) add_step(format, rows, strip, i, x, odd);
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] += odd[r][0], sums[r][1] += odd[r][1];
}

INLINE void tiles(Format format, Strip strip, const float *const *x, int64_t rows, Sums *sums,
                  bool add) {
    int64_t r = 0;
    for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
        tile(format, TILE_ROWS, strip, x + r, sums + r, add);
    if (TILE_ROWS > 4 && rows & 4) tile(format, 4, strip, x + r, sums + r, add), r += 4;
    switch (rows - r) {
    case 3: tile(format, 3, strip, x + r, sums + r, add); break;
    case 2: tile(format, 2, strip, x + r, sums + r, add); break;
    case 1: tile(format, 1, strip, x + r, sums + r, add); break;
    }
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
