// Opening and closing a step, as `control.py` and `reference.sample` describe them.
#define NEGLIGIBLE 40  // a score this far below the best can neither win nor move a cut-off
#define RADIX_BITS 11
#define MAX_SETS 1024

static void run_PrepareBatch(Pool *pool, const PrepareBatch *op) {
    for (int64_t row = 0; row < op->rows; row++) {
        const int32_t *plan = op->plan + row * ROW_FIELDS;
        int32_t *batch = op->batch + row * ROW_FIELDS;
        batch[BATCH_SLOT] = plan[PLAN_SLOT], batch[BATCH_COUNT] = plan[PLAN_COUNT];
        for (int field = BATCH_FIRST; field < ROW_FIELDS; field++) batch[field] = plan[field];
        if (plan[PLAN_SLOT] < 0) continue;
        const int32_t *session = op->sessions + plan[PLAN_SLOT] * SESSION_FIELDS;
        if (session[SESSION_HALTED]) batch[BATCH_COUNT] = 0;
        batch[BATCH_START] = session[SESSION_LENGTH] + op->ahead;
    }
}

INLINE float setting(const int32_t *session, int field) { return READ(float, session + field); }

// Penalties, bias, mask and temperature. `seen` and `mask` may be null. Returns the best score,
// or NaN if a logit is not finite.
static float adjust(float *scores, const float *logits, int64_t count, const int32_t *session,
                    const int32_t *seen, const float *bias, const int32_t *mask) {
    float temperature = setting(session, SESSION_TEMPERATURE);
    float repetition = setting(session, SESSION_REPETITION);
    float presence = setting(session, SESSION_PRESENCE),
          frequency = setting(session, SESSION_FREQUENCY);
    vf top = splat(-INFINITY), taints = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vf x = load_some(logits + i, count - i);
        taints += taint(x);
        if (seen) {
            vi times = (vi)load_some((const float *)seen + i, count - i);
            x = choose(times > 0, choose(x > 0, x / repetition, x * repetition), x);
            x -= choose(times > 1, presence + to_floats(times >> 1) * frequency, splat(0));
            x += load_some(bias + i, count - i);
        }
        if (temperature) x /= temperature;
        vi allowed = (lane_numbers() < (int32_t)(count - i)) & (x == x);
        if (mask) allowed &= ((mask[i / 32] >> i % 32) >> lane_numbers() & 1) != 0;
        x = choose(allowed, x, splat(-INFINITY));
        top = larger(top, x);
        store_some(scores + i, x, count - i);
    }
    return largest(top) + total(taints);
}

// The tokens still in the running, in order, and their scores.
typedef struct {
    int32_t *tokens;
    float *scores, top;
    int64_t count;
} Field;

// A score that at least `k` tokens reach: the least of the best scores in k or more separate sets.
static float floor_of_best(const Field *field, int64_t k) {
    int64_t sets = ceil_div(k, LANES) * LANES;
    if (k <= 0 || sets > least(field->count, MAX_SETS)) return -INFINITY;
    vf best[MAX_SETS / LANES], lowest = splat(INFINITY);
    memcpy(best, field->scores, sets * sizeof(float));
    for (int64_t first = sets; first + sets <= field->count; first += sets)
        for (int64_t i = 0; i < sets / LANES; i++)
            best[i] = larger(best[i], load(field->scores + first + i * LANES));
    for (int64_t i = 0; i < sets / LANES; i++) lowest = smaller(lowest, best[i]);
    return -largest(-lowest);
}

// Narrows the whole vocabulary down to the tokens that reach `floor`.
static void gather(Field *field, float floor) {
    int64_t kept = 0, count = field->count;
    for (int64_t first = 0; first < count; first += LANES) {
        vi reached = load_some(field->scores + first, count - first) >= floor;
        if (!any_above(splat(0), to_floats(reached))) continue;
        for (int64_t token = first; token < least(count, first + LANES); token++) {
            field->tokens[kept] = token;
            field->scores[kept] = field->scores[token];
            kept += reached[token - first] & 1;
        }
    }
    field->count = kept;
}

// An integer that grows as the score falls.
INLINE uint32_t rank_of(float score) {
    score += 0.f;  // minus zero ranks with zero
    uint32_t bits = READ(uint32_t, &score);
    return bits >> 31 ? bits : ~bits & 0x7FFFFFFF;
}

// Keeps the fewest best tokens, and their ties, whose weights reach `goal`: a number of tokens,
// or with `by_share` a share of the probability. A radix selection, so nothing is sorted.
static void keep_best(Field *field, bool by_share, double goal) {
    uint32_t cut = 0, known = 0;  // the last kept rank, and which of its bits are found
    for (int shift = 32 - RADIX_BITS; ~known; shift = most(0, shift - RADIX_BITS)) {
        const uint32_t digits = (1 << RADIX_BITS) - 1;
        double weights[1 << RADIX_BITS] = {0}, all = 0;
        for (int64_t i = 0; i < field->count; i++) {
            uint32_t rank = rank_of(field->scores[i]);
            if ((rank & known) != cut) continue;
            double weight = by_share ? expf(field->scores[i] - field->top) : 1;
            weights[rank >> shift & digits] += weight;
            all += weight;
        }
        if (by_share && !known) goal *= all;
        uint32_t last = 0;
        double before = 0;
        for (uint32_t digit = 0; digit <= digits; digit++) {
            if (!weights[digit]) continue;
            goal -= before;
            before = weights[last = digit];
            if (before >= goal) break;
        }
        cut |= last << shift;
        known |= digits << shift;
    }
    int64_t kept = 0;
    for (int64_t i = 0; i < field->count; i++) {
        field->tokens[kept] = field->tokens[i];
        field->scores[kept] = field->scores[i];
        kept += rank_of(field->scores[i]) <= cut;
    }
    field->count = kept;
}

INLINE uint32_t mix(uint32_t h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
}

static int32_t sample(Field field, const int32_t *session) {
    if (!setting(session, SESSION_TEMPERATURE) || isinf(field.top)) {
        gather(&field, field.top);
        return field.tokens[0];
    }
    gather(&field, fmaxf(field.top - NEGLIGIBLE, floor_of_best(&field, session[SESSION_TOP_K])));
    if (session[SESSION_TOP_K] > 0 && session[SESSION_TOP_K] < field.count)
        keep_best(&field, false, session[SESSION_TOP_K]);
    if (setting(session, SESSION_TOP_P) < 1)
        keep_best(&field, true, setting(session, SESSION_TOP_P));

    uint32_t seed = mix(session[SESSION_SEED_LOW] ^ mix(session[SESSION_SEED_HIGH]));
    uint32_t key = mix(seed + session[SESSION_LENGTH]);
    float best = -INFINITY, min_p = setting(session, SESSION_MIN_P);
    int32_t winner = 0;
    for (int64_t i = 0; i < field.count; i++) {
        uint32_t bits = mix(mix(field.tokens[i] + 0x9E3779B9) ^ key);
        // The noise is under -log(1 - u), which u's leading ones bound: few tokens need logarithms.
        if (field.scores[i] + 0.7f * (__builtin_clz(~bits | 1) + 2) < best) continue;
        if (expf(field.scores[i] - field.top) < min_p) continue;
        float score = field.scores[i] - logf(-logf(((bits >> 9) + 0.5f) * 0x1p-23f));
        if (score > best) best = score, winner = field.tokens[i];
    }
    return winner;
}

// Makes sample `number` for a session, from a row of the logits, and says whether it may go on.
static bool advance(const Sample *op, int64_t index, int64_t number, int64_t row) {
    int64_t count = op->vocabulary, slot = session_of(&op->rows, index).slot;
    int32_t *session = op->sessions + slot * SESSION_FIELDS;
    int32_t *seen = session[SESSION_ADJUSTED] ? op->seen + slot * count : NULL;
    bool masked = op->plan[index * ROW_FIELDS + PLAN_MASKED];
    const int32_t *mask = masked ? op->masks + number * ceil_div(count, 32) : NULL;
    Field field = {op->candidates + index * count, op->scores + index * count, .count = count};
    field.top = adjust(field.scores, op->logits + row * count, count, session, seen,
                       op->bias + slot * count, mask);
    if (isnan(field.top)) {
        op->sampled[number] = NOT_FINITE;
        session[SESSION_HALTED] = true;
        return false;
    }
    int32_t token = op->sampled[number] = session[SESSION_TOKEN] = sample(field, session);

    if (seen) seen[token] += 2;
    bool halts = session[SESSION_LENGTH] >= session[SESSION_LIMIT];
    for (int i = 0; i < MAX_STOPS; i++) halts |= session[SESSION_STOPS + i] == token;
    session[SESSION_HALTED] = halts;
    return !halts;
}

static void sample_item(const void *context, int64_t index, int thread) {
    const Sample *op = context;
    Session batch = session_of(&op->rows, index);
    int64_t first = batch.first, samples = op->rows.verify ? op->rows.tokens : 1;
    for (int64_t i = 0; i < samples; i++) op->sampled[index * samples + i] = NOTHING;
    if (!batch.count) return;
    int32_t *length = op->sessions + batch.slot * SESSION_FIELDS + SESSION_LENGTH;
    bool wanted = op->plan[index * ROW_FIELDS + PLAN_SAMPLE];
    if (!wanted || !op->rows.verify) {
        *length += batch.count;
        int64_t last = op->rows.per_session ? index : first + batch.count - 1;
        if (wanted) advance(op, index, index, last);
        return;
    }
    int64_t row = first;
    for (bool going = true; going; row++) {
        ++*length;
        going = advance(op, index, row, row) && row + 1 < first + batch.count &&
                op->sampled[row] == op->tokens[row + 1];
    }
    op->batch[index * ROW_FIELDS + BATCH_COUNT] = row - first;
}

static void run_Sample(Pool *pool, const Sample *op) {
    parallel(pool, op->rows.sessions, sample_item, op);
}
