// What the kernels of attention share: which keys a row sees, and what becomes of its sums.
// With SPLIT, several workgroups share a row's keys, and `combine` puts their parts together.
#define GROUP (HEADS / KV_HEADS)
#define UNSEEN -1e30  // the best score, before there is any

int oldest(Session session, int token) {
    return args.window > 0 ? max(session.start + token - args.window + 1, 0) : 0;
}

int newest(Session session, int token) {
    return session.start + (SIGHT == OWN ? token : SIGHT == STEP ? session.count - 1 : -1);
}

// This split's share of the pages from `first` up to `end`.
int2 share_of(int first, int end, int split) {
    int size = CEIL(end - first, args.splits);
    return int2(first + split * size, min(first + (split + 1) * size, end));
}

// `pair` counts (row, head). `softmax` is the best score, and the sum of the shares.
void finish(int pair, int column, float sum, float2 softmax) {
#if HAS_SINKS
    softmax.y += exp(args.sinks[pair % HEADS] - softmax.x);
#endif
    float y = sum / softmax.y;
#if HAS_GATE
    y *= sigmoid(float(args.gate[pair * VALUE_DIM + column]));
#endif
    put(args.y, pair * VALUE_DIM + column, y);
}

#if SPLIT
// A split whose shares sum to zero need not deliver its sums.
void deliver_softmax(int pair, int split, float2 softmax) {
    storeAligned<8>((float2*)args.softmaxes + pair * args.splits + split, softmax);
}
#endif

void deliver(int pair, int split, int column, float4 sums, float2 softmax) {
#if SPLIT
    store16(uint64_t(args.parts + (pair * args.splits + split) * VALUE_DIM + column), asuint(sums));
    if (column == 0) deliver_softmax(pair, split, softmax);
#else
    EACH(i, 4) finish(pair, column + i, sums[i], softmax);
#endif
}
