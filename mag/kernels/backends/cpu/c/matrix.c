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

// All that a layout still means once a group is unpacked.
typedef struct {
    int span, parts;
    bool has_offset;
} Form;

INLINE Form form_of(Layout layout) {
    return (Form){layout.span, GROUP / layout.group, layout.has_minimum || zero_of(layout)};
}

// Both sides of an unpacked group.
typedef struct {
    const uint8_t *codes[2];
    Factors factors[2];
} Unpacked;

// sums[r] += the group times its block of row r.
INLINE void add_tile(Form form, int rows, const Unpacked *w, const Block *const *x, int64_t group,
                     Sums *restrict sums) {
    const int quads = GROUP / 4 / form.parts;
    Sums scaled[DOT_ROWS];
    UNROLL for (int part = 0; part < form.parts; part++) {
        const int at = part * quads * sizeof(vu);
        const uint8_t *codes[] = {w->codes[0] + at, w->codes[1] + at};
        const int8_t *columns[DOT_ROWS];
        vi whole[DOT_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) columns[r] = x[r][group].codes + 4 * part * quads;
        dots(rows, codes, columns, quads, form.span, whole);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int side = 0; side < 2; side++) {
                vf more = to_floats(whole[r][side]) * w->factors[side].scales[part];
                scaled[r][side] = part ? scaled[r][side] + more : more;
            }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const Block *block = x[r] + group;
        const float *totals = form.parts == 1 ? &block->sum : block->half_sums;
        Sums sum = {sums[r][0], sums[r][1]};
        UNROLL for (int side = 0; side < 2; side++) {
            UNROLL for (int part = 0; part < form.parts * form.has_offset; part++)
                sum[side] -= w->factors[side].offsets[part] * totals[part];
            sum[side] += scaled[r][side] * block->scale;
        }
        sums[r][0] = sum[0], sums[r][1] = sum[1];
    }
}

#if DOT_ROWS > 1
// Each tile loads the codes itself. A compiler that saw them repeat would copy them to its stack.
INLINE const Unpacked *afresh(const Unpacked *w) {
    __asm__ volatile("" : "+r"(w));
    return w;
}

INLINE void add_tiles_as(Form form, const Unpacked *w, const Block *const *x, int64_t group,
                         int64_t rows, Sums *sums) {
    int64_t r = 0;
    for (; r + DOT_ROWS <= rows; r += DOT_ROWS)
        add_tile(form, DOT_ROWS, afresh(w), x + r, group, sums + r);
    if (rows & 2) add_tile(form, 2, afresh(w), x + r, group, sums + r), r += 2;
    if (rows & 1) add_tile(form, 1, afresh(w), x + r, group, sums + r);
}

// Layouts share this code. A case serves narrower spans too. Only codes of 8 bits lack offsets.
__attribute__((noinline)) static void add_tiles(Form form, const Unpacked *w, const Block *const *x,
                                                int64_t group, int64_t rows, Sums *sums) {
    if (!form.has_offset) add_tiles_as((Form){8, 1, false}, w, x, group, rows, sums);
    else if (form.span == 8) add_tiles_as((Form){8, 1, true}, w, x, group, rows, sums);
    else if (form.span == 7 && form.parts == 2)
        add_tiles_as((Form){7, 2, true}, w, x, group, rows, sums);
    else if (form.span == 7) add_tiles_as((Form){7, 1, true}, w, x, group, rows, sums);
    else if (form.parts == 2) add_tiles_as((Form){6, 2, true}, w, x, group, rows, sums);
    else if (form.span == 6) add_tiles_as((Form){6, 1, true}, w, x, group, rows, sums);
    else add_tiles_as((Form){5, 1, true}, w, x, group, rows, sums);
}
#else
INLINE void add_tiles(Form form, const Unpacked *w, const Block *const *x, int64_t group,
                      int64_t rows, Sums *sums) {
    for (int64_t r = 0; r < rows; r++) add_tile(form, 1, w, x + r, group, sums + r);
}
#endif

// A group is unpacked once, and then meets every row. `alone`: there is one row.
INLINE void multiply_blocks_as(Layout layout, bool alone, const uint8_t *data, int64_t groups,
                               Ahead ahead, const Block *const *x, int64_t rows,
                               Sums *restrict sums) {
    const int64_t run = layout.two_level ? SUPER_GROUP / GROUP : groups;
    for (int64_t r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (vf){0};
    for (int64_t first = 0; first < groups; first += run) {
        vf upper[2][2];
        UNROLL for (int side = 0; side < 2; side++) read_header(layout, data, side, upper[side]);
        fetch(data + distance_at(ahead, data), header_bytes(layout));
        data += header_bytes(layout);
        for (int64_t group = first; group < first + run; group++) {
            const bool in_place = DOT_ROWS > 1 && layout.bits == 8;
            vu codes[2][GROUP / 4];
            Unpacked w;
            fetch(data + distance_at(ahead, data), 2 * side_bytes(layout));
            UNROLL for (int side = 0; side < 2; side++, data += side_bytes(layout)) {
                if (!in_place) unpack_codes(layout, data, codes[side]);
                w.codes[side] = in_place ? data : (const uint8_t *)codes[side];
                unpack_factors(layout, data, upper[side], &w.factors[side]);
            }
            if (alone) add_tile(form_of(layout), 1, &w, x, group, sums);
            else add_tiles(form_of(layout), &w, x, group, rows, sums);
        }
    }
}

INLINE void multiply_blocks(Layout layout, const uint8_t *panel, int64_t groups, Ahead ahead,
                            const Block *const *x, int64_t rows, Sums *sums) {
    if (rows > 1) {
        multiply_blocks_as(layout, false, panel, groups, ahead, x, rows, sums);
        return;
    }
    Sums own;  // stays in registers
    multiply_blocks_as(layout, true, panel, groups, ahead, x, 1, &own);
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
        multiply_blocks((Layout){__VA_ARGS__, matrix->codebook}, panel, groups, ahead,           \
                        x->blocks, x->count, sums);                                              \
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
