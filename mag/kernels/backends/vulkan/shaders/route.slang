// Chooses a row's experts, with one subgroup. A logit that is not finite spoils the weights.
#define OWN CEIL(EXPERTS, SUBGROUP)

groupshared Best chosen[ACTIVE];

float score_of(int row, int expert) {
    float logit = float(args.logits[row * EXPERTS + expert]);
    return SIGMOID != 0 ? sigmoid(logit) : logit;
}

void run(int3 group) {
    int row = group.x;
    if (!Row(row).real()) return;
    float ranked[OWN];
    bool sound = true;
    [unroll] for (int i = 0; i < OWN; i++) {
        int expert = min(i * SUBGROUP + lane(), EXPERTS - 1);
        ranked[i] = score_of(row, expert);
#if HAS_BIAS
        ranked[i] += args.bias[expert];
#endif
        ranked[i] = or_lowest(ranked[i]);
        sound = sound && is_finite(float(args.logits[row * EXPERTS + expert]));
    }
    Best last = Best(INFINITY, -1);
    for (int rank = 0; rank < ACTIVE; rank++) {
        Best best = Best();
        [unroll] for (int i = 0; i < OWN; i++) {
            Best own = Best(ranked[i], i * SUBGROUP + lane());
            if (own.place < EXPERTS && last.beats(own)) best.meet(own);
        }
        last = best.in_subgroup();
        if (lane() == 0) chosen[rank] = last;
    }
    sync();
    float sum = 0;
    SHARED_OUT(rank, ACTIVE) sum += share(row, rank);
    sum = WaveActiveSum(sound ? sum : NAN) + args.eps;
    SHARED_OUT(rank, ACTIVE) {
        float weight = share(row, rank) / sum * args.scale;
#if HAS_GAINS
        weight *= args.gains[chosen[rank].place];
#endif
        args.ids[row * ACTIVE + rank] = chosen[rank].place;
        args.shares[row * ACTIVE + rank] = weight;
    }
}

float share(int row, int rank) {
    return SIGMOID != 0 ? score_of(row, chosen[rank].place)
                        : exp(chosen[rank].score - chosen[0].score);
}
