// Choosing the largest of a row: experts, and a drafter's tokens.

INLINE vf score_at(const float *x, const float *bonus, int64_t i, int64_t width) {
    vf score = load_some(x + i, width - i);
    if (bonus) score += load_some(bonus + i, width - i);
    return choose(score == score, score, splat(-INFINITY));
}

// The places of the `count` largest of x + bonus, best first. The lower place wins a tie, and NaN
// counts as minus infinity. `bonus` may be null.
static void find_best(int32_t *places, int64_t count, const float *x, const float *bonus,
                      int64_t width) {
    float best[count];
    for (int64_t first = 0; first < width; first += LANES) {
        vf scores = score_at(x, bonus, first, width);
        if (first >= count && !any_above(scores, splat(best[count - 1]))) continue;
        for (int64_t place = first; place < least(width, first + LANES); place++) {
            float score = scores[place - first];
            int64_t at = least(place, count);
            for (; at > 0 && score > best[at - 1]; at--)
                if (at < count) best[at] = best[at - 1], places[at] = places[at - 1];
            if (at < count) best[at] = score, places[at] = place;
        }
    }
}

static void route_row(const void *context, int64_t row) {
    const TopKRouter *op = context;
    const int64_t experts = op->experts;
    const float *scores = op->logits + row * experts;
    int32_t *ids = op->ids + row * op->active;
    float *weights = op->weights + row * op->active, squashed[experts];
    vf taints = {0};
    for (int64_t i = 0; i < experts; i += LANES)
        taints += taint(load_some(scores + i, experts - i));
    float sum = op->eps + total(taints);
    if (op->sigmoid) {
        for (int64_t i = 0; i < experts; i += LANES)
            store_some(squashed + i, sigmoid(load_some(scores + i, experts - i)), experts - i);
        scores = squashed;
    }
    find_best(ids, op->active, scores, op->bias, experts);
    for (int64_t i = 0; i < op->active; i++)
        sum += weights[i] = op->sigmoid ? scores[ids[i]] : expf(scores[ids[i]] - scores[ids[0]]);
    for (int64_t i = 0; i < op->active; i++)
        weights[i] = weights[i] / sum * (float)op->scale * (op->gains ? op->gains[ids[i]] : 1);
}

static void pick_row(const void *context, int64_t row) {
    const Argmax *op = context;
    const float *logits = op->logits + row * op->width;
    const float *bonus = op->bonus ? op->bonus + row * op->width : NULL;
    int32_t *winner = op->out + row;
    if (!op->among || !bonus) {
        find_best(winner, 1, logits, bonus, op->width);
        return;
    }
    int64_t count = least(op->among, op->width);
    int32_t places[count];
    find_best(places, count, logits, NULL, op->width);
    float best = -INFINITY;
    *winner = places[0];
    for (int32_t *place = places; place < places + count; place++) {
        float score = logits[*place] + bonus[*place];
        if (score > best || (score == best && *place < *winner)) best = score, *winner = *place;
    }
}

static void run_TopKRouter(Pool *pool, const TopKRouter *op) {
    each_row(pool, op, 16 * op->experts, route_row);
}

static void run_Argmax(Pool *pool, const Argmax *op) { each_row(pool, op, op->width, pick_row); }
