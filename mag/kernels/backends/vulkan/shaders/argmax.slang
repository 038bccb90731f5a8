// The best of a row's logits plus bonuses; with AMONG, of so many of its largest logits.
float bonus_at(int row, int token) {
#if HAS_BONUS
    return float(args.bonus[row * args.width + token]);
#else
    return 0;
#endif
}

// Of this thread's tokens, the best that comes after `last`.
Best own_after(int row, Best last) {
    Best best = Best();
    SHARED_OUT(token, args.width) {
        float logit = or_lowest(float(args.logits[row * args.width + token]));
        Best own = Best(AMONG != 0 ? logit : or_lowest(logit + bonus_at(row, token)), token);
        if (last.beats(own)) best.meet(own);
    }
    return best;
}

void run(int3 group) {
    int row = group.x;
    if (!Row(row).real()) return;
    Best own = own_after(row, Best(INFINITY, -1)), winner = Best();
    for (int rank = 0; rank < min(MOST(AMONG, 1), args.width); rank++) {
        Best next = own.in_workgroup();
        if (rank + 1 < AMONG && next.place == own.place) own = own_after(row, next);
        if (AMONG != 0) next.score = or_lowest(next.score + bonus_at(row, next.place));
        winner.meet(next);
    }
    if (thread() == 0) args.y[row] = winner.place;
}
