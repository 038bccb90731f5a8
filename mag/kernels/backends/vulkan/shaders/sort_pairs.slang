// Lists the step's (token, rank) pairs by expert, in tiles of ROWS that are padded with -1.
// `experts` gets each tile's expert, or -1. A pair's place changes no result.
groupshared int counts[EXPERTS], starts[EXPERTS + 1];

int expert_of(int pair) { return Row(pair / args.active).real() ? args.ids[pair] : -1; }

void run(int3 group) {
    SHARED_OUT(e, EXPERTS) counts[e] = 0;
    sync();
    SHARED_OUT(pair, args.pairs) {
        int e = expert_of(pair);
        if (e >= 0) InterlockedAdd(counts[e], 1);
    }
    sync();
    if (thread() == 0) {
        int tiles = 0;
        for (int e = 0; e < EXPERTS; e++) starts[e] = tiles, tiles += CEIL(counts[e], ROWS);
        starts[EXPERTS] = tiles;
    }
    sync();
    SHARED_OUT(e, EXPERTS) {
        for (int tile = starts[e]; tile < starts[e + 1]; tile++) args.experts[tile] = e;
        for (int i = starts[e] * ROWS + counts[e]; i < starts[e + 1] * ROWS; i++)
            args.order[i] = -1;
        counts[e] = 0;
    }
    for (int tile = starts[EXPERTS] + thread(); tile < args.tiles; tile += THREADS)
        args.experts[tile] = -1;
    sync();
    SHARED_OUT(pair, args.pairs) {
        int e = expert_of(pair), place;
        if (e < 0) continue;
        InterlockedAdd(counts[e], 1, place);
        args.order[starts[e] * ROWS + place] = pair;
    }
}
