// A panel of a packed matrix, times input rows.
#define MAX_BLOCK 64  // input rows to one pass over a panel

// What to prefetch while a panel is read: `distance` bytes on, where the panel's `end` is followed
// by the `next` one to be read. Hardware prefetchers neither look so far nor follow the jumps.
typedef struct {
    int64_t distance;
    const uint8_t *end, *next;
} Ahead;

INLINE int64_t distance_at(Ahead ahead, const uint8_t *data) {
    return ahead.distance + (data + ahead.distance < ahead.end ? 0 : ahead.next - ahead.end);
}

// sums += both sides of a group, times a block.
INLINE void add_group(Layout layout, const Unpacked w[2], const Block *block, Sums sums) {
    const int parts = GROUP / layout.group, quads = layout.group / 4;
    Sums sum = {sums[0], sums[1]};
    UNROLL for (int side = 0; side < 2; side++) {
        vf scaled = {0};
        UNROLL for (int part = 0; part < parts; part++) {
            const int8_t *codes = block->codes + part * layout.group;
            vf whole = to_floats(dot(w[side].codes + part * quads, codes, quads, layout.span));
            scaled = part ? scaled + whole * w[side].scales[part] : whole * w[side].scales[0];
            if (layout.has_minimum || zero_of(layout))
                sum[side] -=
                    w[side].offsets[part] * (parts == 1 ? block->sum : block->half_sums[part]);
        }
        sum[side] += scaled * block->scale;
    }
    sums[0] = sum[0], sums[1] = sum[1];
}

// A group is unpacked once, into registers, and then meets every row.
INLINE void multiply_blocks_as(Layout layout, const uint8_t *data, int64_t groups, Ahead ahead,
                               const Block *const *x, int64_t rows, Sums *restrict sums) {
    const int64_t run = layout.two_level ? SUPER_GROUP / GROUP : groups;
    for (int64_t r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (vf){0};
    for (int64_t first = 0; first < groups; first += run) {
        vf upper[2][2];
        UNROLL for (int side = 0; side < 2; side++) read_header(layout, data, side, upper[side]);
        fetch(data + distance_at(ahead, data), header_bytes(layout));
        data += header_bytes(layout);
        for (int64_t group = first; group < first + run; group++) {
            Unpacked w[2];
            fetch(data + distance_at(ahead, data), 2 * side_bytes(layout));
            UNROLL for (int side = 0; side < 2; side++, data += side_bytes(layout))
                unpack(layout, data, upper[side], &w[side]);
            for (int64_t r = 0; r < rows; r++) add_group(layout, w, x[r] + group, sums[r]);
        }
    }
}

INLINE void multiply_blocks(Layout layout, const uint8_t *panel, int64_t groups, Ahead ahead,
                            const Block *const *x, int64_t rows, Sums *sums) {
    if (rows > 1) {
        multiply_blocks_as(layout, panel, groups, ahead, x, rows, sums);
        return;
    }
    Sums own;  // stays in registers
    multiply_blocks_as(layout, panel, groups, ahead, x, 1, &own);
    sums[0][0] = own[0], sums[0][1] = own[1];
}

// Input rows, wherever they lie, in both forms.
typedef struct {
    int64_t count;
    const float *floats[MAX_BLOCK];
    const Block *blocks[MAX_BLOCK];
} Inputs;

INLINE void add_input(Inputs *inputs, const float *x, const void *blocks, int64_t row,
                      int64_t width) {
    inputs->floats[inputs->count] = x + row * width;
    inputs->blocks[inputs->count++] = blocks ? blocks_of(blocks, row, width) : NULL;
}

// sums[r] = the panel times input r. `next` is the panel to be read after it; null if adjacent.
static void multiply(const Matrix *matrix, const uint8_t *panel, const uint8_t *next,
                     int64_t distance, const Inputs *x, Sums *sums) {
    const uint8_t *end = panel + matrix->panel_bytes;
    Ahead ahead = {distance, end, next ? next : end};
    int64_t groups = matrix->columns / GROUP;
    if (matrix->rounded) {
        switch (matrix->layout) {
#define X(number, ...)                                                                           \
    case number:                                                                                 \
        multiply_blocks((Layout){__VA_ARGS__}, panel, groups, ahead, x->blocks, x->count, sums); \
        break;
            QUANTISED_LAYOUTS
#undef X
        }
    } else if (!layouts[matrix->layout].group) {
        const int64_t depth = 4 * GROUP;  // stays in the first cache while the rows take turns
        for (int64_t column = 0; column < matrix->columns; column += depth) {
            const uint8_t *data = panel + column * step_bytes(matrix->layout);
            Strip strip = {data, least(depth, matrix->columns - column), column,
                           distance_at(ahead, data)};
            multiply_strip(matrix->layout, &strip, x->floats, x->count, sums, column > 0);
        }
    } else {
        Sums floats[GROUP];
        for (int64_t group = 0, bytes = matrix->panel_bytes / groups; group < groups; group++) {
            const uint8_t *data = panel + group * bytes;
            fetch(data + distance_at(ahead, data), bytes);
            expand(matrix, panel, group, floats);
            Strip strip = {(const uint8_t *)floats, GROUP, group * GROUP, 0};
            multiply_strip(FLOATS, &strip, x->floats, x->count, sums, group > 0);
        }
    }
}
