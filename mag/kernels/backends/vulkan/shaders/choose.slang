// Picks one sample from its scores, as `reference.sample` does.
#include "samples.slang"
#include "threshold.slang"
#define NEGLIGIBLE 40  // a score this far below the best can neither win nor move a cut-off

groupshared float tops[CHUNKS];

struct ChunkTops: Weighed {
    float4 reaching(uint4 keys) {
        float4 count = 0;
        SHARED_OUT(chunk, CHUNKS) count += at_least(tops[chunk], keys);
        return count;
    }
}

// This thread's tokens that are still in the running.
struct Field: Weighed {
    uint2* listed;  // token and score, THREADS apart
    int count;
    float top;
    bool by_share;

    float score(int i) { return asfloat(listed[i * THREADS].y); }

    float4 reaching(uint4 keys) {
        float4 sum = 0;
        for (int i = 0; i < count; i++)
            sum += at_least(score(i), keys) * (by_share ? exp(score(i) - top) : 1);
        return sum;
    }
}

uint mix(uint h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
}

int chosen(Sample sample, int number, float top) {
    bool greedy = sample.setting(SESSION_TEMPERATURE) == 0 || !is_finite(top);
    int k = greedy ? 0 : sample.settings[SESSION_TOP_K];
    float p = greedy ? 1 : sample.setting(SESSION_TOP_P);
    float counted = greedy ? top : top - NEGLIGIBLE;
    if (k > 0 && k <= CHUNKS) counted = max(counted, score_of(threshold(ChunkTops(), k)));
    // All the tokens below this have less than 1 - p of the probability together.
    float least = k == 0 && p < 1 ? max(counted, top + log((1 - p) / args.width) - 1) : counted;

    Field field = {(uint2*)args.listed + number * CHUNKS * CHUNK + thread(), 0, top, false};
    float total = 0;
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (tops[chunk] < counted) continue;
        EACH(i, CHUNK / THREADS) {
            int token = chunk * CHUNK + i * THREADS + thread();
            float score = args.scores[number * args.width + min(token, args.width - 1)];
            if (token < args.width && score >= counted) {
                total += exp(score - top);
                if (score >= least)
                    field.listed[THREADS * field.count++] = uint2(token, asuint(score));
            }
        }
    }
    uint cut = k > 0 ? threshold(field, k) : 0;
    if (p < 1) {
        field.by_share = true;
        total = sum_all(k > 0 ? field.reaching(cut).x : total);
        cut = max(cut, min(threshold(field, p * total), key_of(top)));
    }

    int position = sample.settings[SESSION_LENGTH] +
                   (args.verifies != 0 ? sample.token + 1 : sample.session.count);
    uint seed = mix(sample.settings[SESSION_SEED_LOW] ^ mix(sample.settings[SESSION_SEED_HIGH]));
    uint key = mix(seed + position);
    Best best = Best();
    for (int i = 0; i < field.count; i++) {
        uint token = field.listed[i * THREADS].x;
        float score = field.score(i);
        if (!greedy) {
            if (key_of(score) < cut || exp(score - top) < sample.setting(SESSION_MIN_P)) continue;
            float chance = (float(mix(mix(token + 0x9E3779B9) ^ key) >> 9) + 0.5) / 8388608;
            score -= log(chance < 0.5 ? -log(chance) : -log1p(chance - 1));
        }
        best.meet(Best(score, token));
    }
    return min(best.in_workgroup().place, args.width - 1);
}

void run(int3 group) {
    Sample sample = Sample(group.x);
    if (!sample.wanted()) return;
    Best best = Best();
    SHARED_OUT(chunk, CHUNKS) {
        float top = tops[chunk] = args.tops[group.x * CHUNKS + chunk];
        best.meet(is_nan(top) ? Best(INFINITY, -1) : Best(top, chunk));
    }
    best = best.in_workgroup();
    int token = NOT_FINITE;
    if (best.place >= 0) token = chosen(sample, group.x, best.score);
    if (thread() == 0) args.sampled[group.x] = token;
}
