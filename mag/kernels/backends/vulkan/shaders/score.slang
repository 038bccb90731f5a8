// Penalties, bias, mask and temperature. Each chunk gets its best score, or NaN if a logit is not
// finite.
#include "samples.slang"

float adjusted(Sample sample, int number, int token, float x) {
    if (sample.settings[SESSION_ADJUSTED] != 0) {
        int at = sample.session.slot * args.width + token, seen = args.seen[at];
        for (int i = 1; i <= sample.token; i++)
            seen += args.tokens[sample.session.first + i] == token ? 2 : 0;
        float repetition = sample.setting(SESSION_REPETITION);
        if (seen > 0) x = x > 0 ? x / repetition : x * repetition;
        if (seen > 1)
            x -= sample.setting(SESSION_PRESENCE) + (seen >> 1) * sample.setting(SESSION_FREQUENCY);
        x += args.bias[at];
    }
    if (sample.setting(SESSION_TEMPERATURE) != 0) x /= sample.setting(SESSION_TEMPERATURE);
    if (sample.plan(PLAN_MASKED) != 0 &&
        (args.masks[number * CEIL(args.width, 32) + token / 32] >> token % 32 & 1) == 0)
        return -INFINITY;
    return or_lowest(x);
}

void run(int3 group) {
    Sample sample = Sample(group.y);
    if (!sample.wanted()) return;
    Best best = Best();
    bool sound = true;
    for (int token = group.x * CHUNK + thread(); token < min((group.x + 1) * CHUNK, args.width);
         token += THREADS) {
        float logit = float(args.logits[sample.row * args.width + token]);
        float score = adjusted(sample, group.y, token, logit);
        args.scores[group.y * args.width + token] = score;
        best.meet(Best(score, token));
        sound = sound && is_finite(logit);
    }
    if (!sound) best = Best(INFINITY, -1);
    best = best.in_workgroup();
    if (thread() == 0)
        args.tops[group.y * CEIL(args.width, CHUNK) + group.x] = best.place < 0 ? NAN : best.score;
}
