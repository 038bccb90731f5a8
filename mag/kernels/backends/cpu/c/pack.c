// Writes a `QuantizedTensor`'s rows into the panels of layout.c.

INLINE void pack_codes(Layout layout, const uint8_t *codes, uint8_t *lane) {
    uint32_t words[GROUP / 4] = {0};
    UNROLL for (int quad = 0; quad < GROUP / 4; quad++) {
        uint32_t four = READ(uint32_t, codes + 4 * quad);
        if (layout.bits == 8) {
            words[quad] = BYTE_ZERO ? four : four ^ 0x80808080;
            continue;
        }
        words[quad % 4] |= (four & 0x0F0F0F0F) << (quad & 4);
        if (layout.bits > 4)
            words[high_vector(layout, quad)] |= (four >> 4 & 0x03030303)
                                                << high_shift(layout, quad);
    }
    UNROLL for (int i = 0; i < layout.bits; i++) memcpy(lane + i * sizeof(vu), &words[i], 4);
}

INLINE void pack_record(int size, const uint8_t *record, uint8_t *side, int lane) {
    UNROLL for (int at = 0; at + 4 <= size; at += 4)
        memcpy(side + at * LANES + 4 * lane, record + at, 4);
    UNROLL for (int at = size / 4 * 4; at < size; at++) side[at * LANES + lane] = record[at];
}

INLINE void pack_quantised(Layout layout, const Pack *op, int64_t row, uint8_t *panel, int place) {
    const int parts = GROUP / layout.group, size = scale_bytes(layout) / LANES,
              lane = place % LANES;
    const uint8_t *lower[] = {op->scales, op->minimums},
                  *upper[] = {op->super_scales, op->super_minimums};
    for (int64_t group = 0; group < op->matrix.columns / GROUP; group++) {
        int64_t first = row * op->matrix.columns + group * GROUP;
        uint8_t *data = panel + side_at(layout, group, place / LANES);
        const int record = layout.compact.size;
        if (record) pack_record(record, op->codes + first / GROUP * record, data, lane);
        else pack_codes(layout, op->codes + first, data + 4 * lane);
        data += layout.bits * sizeof(vu) + lane * size;
        for (int kind = 0; kind <= layout.has_minimum; kind++) {
            for (int part = 0; !record && part < parts; part++, data += scale_bytes(layout))
                memcpy(data, lower[kind] + (first / layout.group + part) * size, size);
            if (layout.two_level && first % SUPER_GROUP == 0) {
                uint8_t *header = panel + header_at(layout, group);
                memcpy(header + 2 * (kind * PANEL + place), upper[kind] + first / SUPER_GROUP * 2,
                       2);
            }
        }
    }
}

INLINE void pack_floats(int size, const Pack *op, int64_t row, uint8_t *panel, int place) {
    const uint8_t *source = op->codes + row * op->matrix.columns * size;
    for (int64_t i = 0; i < op->matrix.columns; i++)
        memcpy(panel + (i * PANEL + place) * size, source + i * size, size);
}

// Row `row` of the tensor becomes row `place` of the panel.
static void pack_row(const Pack *op, int64_t row, uint8_t *panel, int place) {
    switch (op->matrix.layout) {
#define X(number, ...) \
    case number: pack_quantised((Layout){__VA_ARGS__}, op, row, panel, place); break;
        QUANTISED_LAYOUTS
#undef X
    case FLOATS: pack_floats(4, op, row, panel, place); break;
    case HALVES: pack_floats(2, op, row, panel, place); break;
    case BFLOATS: pack_floats(2, op, row, panel, place % LANES * 2 + place / LANES); break;
    }
}

static void pack_panel(const void *context, int64_t item, int thread) {
    const Pack *op = context;
    uint8_t *panel = panel_of(&op->matrix, 0, op->first / PANEL + item);
    int64_t rows = least(PANEL, op->count - item * PANEL);
    if (rows < PANEL) memset(panel, 0, op->matrix.panel_bytes);
    for (int place = 0; place < rows; place++) pack_row(op, item * PANEL + place, panel, place);
}

static void run_Pack(Pool *pool, const Pack *op) {
    parallel(pool, ceil_div(op->count, PANEL), pack_panel, op);
}
