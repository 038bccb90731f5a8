// Computes experts for a GPU, through the mailbox of `memory/expert_worker.py`.
//
// One thread polls, and is the caller of a pool of its own. The GPU may give up on a request and
// write the next one at any time. So a request is copied out, and each word's ticket is checked.
#define WAKEFUL_NS 5000000     // after a request, for which the pool's threads stay awake
#define ARRIVAL_NS 100000000   // for the rest of a request to follow its first word
#define NAP_NS 1000000000      // without a ticket, as behind a long prefill, before naps begin
#define HIDDEN_ROWS 32         // to a unit of work: whole bands, and whole panels
#define PIECES 4               // items of work to a thread

typedef struct {
    int64_t row, offset;  // of the expert's blob
    int32_t expert;
    float weight;
} Errand;

typedef struct {
    Pool *pool;
    const TiledExperts *layers;
    int64_t count;
    _Atomic uint64_t *mail;
    Thread thread;
    Lock lock;
    Condition changed;
    _Atomic uint32_t expected;
    atomic_bool closing;
    // The request in hand. Its errands are in order of their rows.
    const TiledExperts *op;
    uint32_t ticket;
    int64_t errand_count, items;
    Errand errands[MAIL_MOST_PAIRS];
    float *x, *hidden;                   // one row, and [errand][inner]
    TileInputs *x_tiles, *hidden_tiles;  // [row][weight, up][tile], and [errand][tile]
} Mailbox;

INLINE uint64_t read_word(const Mailbox *box, int64_t at) {
    return atomic_load_explicit(box->mail + at, memory_order_relaxed);
}

INLINE void write_word(const Mailbox *box, int64_t at, uint32_t content, memory_order order) {
    atomic_store_explicit(box->mail + at, (uint64_t)box->ticket << 32 | content, order);
}

// False if the words do not come, or the GPU has moved on.
static bool receive(const Mailbox *box, int64_t at, int64_t count, void *out) {
    for (int64_t start = 0;; relax()) {
        uint32_t wrong = 0;
        for (int64_t i = 0; i < count; i++) {
            const uint64_t word = read_word(box, at + i);
            ((uint32_t *)out)[i] = word, wrong |= word >> 32 ^ box->ticket;
        }
        if (!wrong) return true;
        if (!start) start = now_ns();
        if (read_word(box, MAIL_ASKED) >> 32 != box->ticket || now_ns() - start > ARRIVAL_NS)
            return false;
    }
}

INLINE TileInputs *x_tiles_of(const Mailbox *box, int64_t row, bool up) {
    const bool apart = up && box->op->up.layout != box->op->weight.layout;
    return box->x_tiles + (2 * row + apart) * ceil_div(box->op->weight.columns, TILE);
}

static bool receive_request(Mailbox *box, int64_t rows) {
    const TiledExperts *op = box->op;
    const int64_t pairs = rows * op->active, width = op->weight.columns;
    int32_t experts[MAIL_MOST_PAIRS];
    float weights[MAIL_MOST_PAIRS];
    if (rows > MAIL_MOST_ROWS || pairs > MAIL_MOST_PAIRS ||
        !receive(box, MAIL_EXPERTS, pairs, experts) || !receive(box, MAIL_WEIGHTS, pairs, weights))
        return false;
    box->errand_count = 0;
    for (int64_t pair = 0, last = -1; pair < pairs; pair++) {
        const int64_t row = pair / op->active, expert = experts[pair];
        if (expert < 0) continue;
        if (expert >= op->experts) return false;
        box->errands[box->errand_count++] =
            (Errand){row, expert * op->blob_bytes, expert, weights[pair]};
        if (row == last) continue;
        if (!receive(box, MAIL_ROWS + (last = row) * width, width, box->x)) return false;
        round_tiles(&op->weight, box->x, x_tiles_of(box, row, false));
        if (op->up.data && op->up.layout != op->weight.layout)
            round_tiles(&op->up, box->x, x_tiles_of(box, row, true));
    }
    return box->errand_count;
}

static void errand_hidden(const void *context, int64_t item, int thread) {
    const Mailbox *box = context;
    const TiledExperts *op = box->op;
    const int64_t inner = op->weight.rows, units = inner / HIDDEN_ROWS;
    const int64_t all = box->errand_count * units, end = share(all, item + 1, box->items);
    for (int64_t unit = share(all, item, box->items); unit < end; unit++) {
        const Errand *errand = box->errands + unit / units;
        const int64_t first = unit % units * HIDDEN_ROWS;
        vf sums[2][HIDDEN_ROWS / LANES] = {0};
        for (int64_t row = 0; row < HIDDEN_ROWS; row += BAND) {
            const int64_t band = (first + row) / BAND;
            const uint32_t *after = band_of(&op->weight, errand->offset, band + 1);
            const uint32_t *up = op->up.data ? band_of(&op->up, errand->offset, band) : NULL;
            multiply_band(&op->weight, band_of(&op->weight, errand->offset, band), up ? up : after,
                          x_tiles_of(box, errand->row, false), (float *)sums[0] + row);
            if (up)
                multiply_band(&op->up, up, after, x_tiles_of(box, errand->row, true),
                              (float *)sums[1] + row);
        }
        const int64_t column = errand->expert * inner;
        for (int64_t i = 0; op->activation.count > 2 && i < HIDDEN_ROWS / LANES; i += 2)
            evaluate_panels(&op->activation, sums[0] + i, sums[1] + i, NULL, 1,
                            column + first + i * LANES, column + inner);
        memcpy(box->hidden + unit * HIDDEN_ROWS, sums[0], sizeof sums[0]);
    }
}

static void errand_rounding(const void *context, int64_t item, int thread) {
    const Mailbox *box = context;
    const TiledMatrix *down = &box->op->down;
    round_tiles(down, box->hidden + item * down->columns,
                box->hidden_tiles + item * ceil_div(down->columns, TILE));
}

// An item owns some outputs of every row and adds the experts in order, so no sum is shared.
static void errand_down(const void *context, int64_t item, int thread) {
    const Mailbox *box = context;
    const TiledMatrix *down = &box->op->down;
    const int64_t width = down->rows, from = share(width / BAND, item, box->items);
    const int64_t count = share(width / BAND, item + 1, box->items) - from;
    float sums[count * BAND];
    for (int64_t i = 0; i < box->errand_count; i++) {
        const Errand *errand = box->errands + i;
        const Errand *later = i + 1 < box->errand_count ? errand + 1 : NULL;
        if (!i || errand[-1].row != errand->row) memset(sums, 0, sizeof sums);
        for (int64_t band = 0; band < count; band++) {
            const uint32_t *own = band_of(down, errand->offset, from + band);
            const bool jumps = later && band + 1 == count;
            const uint32_t *next = jumps ? band_of(down, later->offset, from) : own + down->stride;
            float y[BAND];
            multiply_band(down, own, next, box->hidden_tiles + i * ceil_div(down->columns, TILE), y);
            for (int j = 0; j < BAND; j++) sums[band * BAND + j] += y[j] * errand->weight;
        }
        if (later && later->row == errand->row) continue;
        const int64_t at = MAIL_ROWS + (MAIL_MOST_ROWS + errand->row) * width + from * BAND;
        for (int64_t j = 0; j < count * BAND; j++)
            write_word(box, at + j, READ(uint32_t, sums + j), memory_order_relaxed);
    }
}

static void answer(Mailbox *box, int64_t layer, int64_t rows) {
    if (layer >= box->count) return;
    box->op = box->layers + layer;
    if (!receive_request(box, rows)) return;
    const int64_t wanted = box->pool->threads * PIECES;
    box->items = least(box->errand_count * box->op->weight.rows / HIDDEN_ROWS, wanted);
    parallel(box->pool, box->items, errand_hidden, box);
    parallel(box->pool, box->errand_count, errand_rounding, box);
    box->items = least(box->op->down.rows / BAND, wanted);
    parallel(box->pool, box->items, errand_down, box);
    write_word(box, MAIL_ANSWERED, 0, memory_order_release);
}

INLINE bool expects(const Mailbox *box) { return box->expected > box->ticket; }

static void poll_mailbox(Mailbox *box) {
    for (int64_t last = now_ns(), worked = 0; !box->closing && expects(box); relax()) {
        const uint64_t asked = read_word(box, MAIL_ASKED);
        if (asked >> 32 != box->ticket) {
            box->ticket = asked >> 32;
            if (asked & 0xFFFF) {
                box->pool->wakeful = true;
                answer(box, asked >> 16 & 0xFFFF, asked & 0xFFFF);
                worked = now_ns();
            }
            last = now_ns();
        }
        const int64_t now = now_ns();
        if (now - worked > WAKEFUL_NS && box->pool->wakeful) box->pool->wakeful = false;
        if (now - last > NAP_NS) nap();
        else if (now - last > SPIN_NS) yield_core();
    }
    box->pool->wakeful = false;
}

static ThreadResult serve_mailbox(void *argument) {
    Mailbox *box = argument;
    flush_denormals();
    while (!box->closing) {
        poll_mailbox(box);
        acquire(&box->lock);
        while (!box->closing && !expects(box)) sleep_on(&box->changed, &box->lock);
        release(&box->lock);
    }
    return 0;
}

static void free_mailbox(Mailbox *box) {
    if (box->pool) mag_close(box->pool);
    end_condition(&box->changed);
    end_lock(&box->lock);
    free(box->x), free(box->hidden);
    free_aligned(box->x_tiles), free_aligned(box->hidden_tiles);
    free(box);
}

// Null if memory or a thread is refused.
EXPORT Mailbox *mag_open_mailbox(const TiledExperts *layers, int64_t count, void *mail,
                                 int threads) {
    Mailbox *box = calloc(1, sizeof(Mailbox));
    if (!box) return NULL;
    int64_t width = 0, inner = 0, pairs = 0;
    for (const TiledExperts *op = layers; op < layers + count; op++) {
        width = most(width, op->weight.columns), inner = most(inner, op->weight.rows);
        pairs = most(pairs, least(op->active * MAIL_MOST_ROWS, MAIL_MOST_PAIRS));
    }
    const size_t each = sizeof(TileInputs), to = _Alignof(TileInputs);
    box->layers = layers, box->count = count, box->mail = mail;
    box->x = calloc(width, sizeof(float));
    box->hidden = calloc(pairs * inner, sizeof(float));
    box->x_tiles = allocate_aligned(to, 2 * MAIL_MOST_ROWS * ceil_div(width, TILE) * each);
    box->hidden_tiles = allocate_aligned(to, pairs * ceil_div(inner, TILE) * each);
    box->pool = mag_open(threads);
    begin_lock(&box->lock);
    begin_condition(&box->changed);
    if (box->x && box->hidden && box->x_tiles && box->hidden_tiles && box->pool &&
        start_thread(&box->thread, serve_mailbox, box))
        return box;
    free_mailbox(box);
    return NULL;
}

EXPORT void mag_expect(Mailbox *box, uint32_t ticket) {
    acquire(&box->lock);
    box->expected = ticket;
    release(&box->lock);
    wake_all(&box->changed);
}

EXPORT void mag_close_mailbox(Mailbox *box) {
    box->closing = true;
    mag_expect(box, 0);
    join_thread(box->thread);
    free_mailbox(box);
}

#undef BAND
#undef TILE
#undef PIECES
