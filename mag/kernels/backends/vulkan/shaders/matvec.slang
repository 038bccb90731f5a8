// A product for a few rows. A band's rows have SLICES threads each, which take blocks in turn.
//
//   DENSE       group.y counts runs of TOKENS rows, and group.z is a head with its own matrix
//   ROUTED_IN   group.y is a (token, rank) pair, which has its expert's matrices
//   ROUTED_OUT  group.y is a token. The hidden values of its experts are as one long row
#define TEAM (BAND * SLICES)  // threads of one band
#define TALL (THREADS / TEAM)
#define PARTS_OF_SUM CEIL(TEAM, SUBGROUP)
#define ITEMS (weight::DEPTH * (MODE == ROUTED_OUT ? ACTIVE : 1))
#define BANDS CEIL(HEIGHT, BAND)

groupshared float2 sums[TOKENS][PARTS_OF_SUM][TALL * BAND];

#if PROLOGUE
groupshared uint4 staged[TOKENS * ITEMS * 4];

// Each workgroup works the input out for itself. The first one also stores the other results.
void stage(int row, int token, bool stores) {
    prologue::Terms known = prologue::means(row, 0);
    SHARED_OUT(piece, ITEMS * 4) {
        float4 x[2];
        EACH(i, 8) {
            prologue::Terms terms = known;
            prologue::evaluate(row, 8 * piece + i, 0, 0, terms);
            x[i / 4][i % 4] = terms.results[0];
            if (stores) prologue::store(row, 8 * piece + i, terms);
        }
        staged[token * ITEMS * 4 + piece] = Eight(x[0], x[1]).halves();
    }
}
#endif

float times(Eight a, Eight b) { return dot(a.low, b.low) + dot(a.high, b.high); }

void run(int3 group) {
    int first = group.y * TOKENS, stack = group.z, x_row = first;
#if MODE != DENSE
    x_row = MODE == ROUTED_IN ? first / ACTIVE : first;
    if (!Row(x_row).real()) return;
    if (MODE == ROUTED_IN) stack = args.ids[first];
#endif
    weight::open();
#if GATED
    up::open();
#endif
#if PROLOGUE
    EACH(t, TOKENS) stage(min(first + t, args.rows - 1), t, group.x == 0 && args.stores != 0);
    sync();
#endif
    int own = thread() % BAND, slice = thread() % TEAM / BAND;
    int band = min(group.x * TALL + thread() / TEAM, BANDS - 1);
    float2 sum[TOKENS];
    EACH(t, TOKENS) sum[t] = 0;
#if UNROLLED
    [unroll]
#endif
    for (int turn = 0; turn < CEIL(ITEMS, SLICES); turn++) {
        int item = turn * SLICES + slice, block = item % weight::DEPTH;
        if (ITEMS % SLICES != 0 && item >= ITEMS) break;
        float share = 1;
#if MODE == ROUTED_OUT
        int pair = first * ACTIVE + item / weight::DEPTH;
        stack = args.ids[pair], share = args.shares[pair];
#endif
        let one = weight::Block(weight::band_at(stack * BANDS + band), block, own);
#if GATED
        let other = up::Block(up::band_at(stack * BANDS + band), block, own);
#endif
        EACH(t, TOKENS) {
            int row = TOKENS == 1 ? x_row : min(first + t, args.rows - 1);
            int at = row * args.x_width + args.x_first + group.z * args.x_head + item * 32;
            float2 product = 0;
#if ROUNDED
            Rounded x = Rounded(args.rounded, at / 32);
            product.x = one.times(x);
#if GATED
            product.y = other.times(x);
#endif
#else
            EACH(i, 4) {
#if PROLOGUE
                Eight x = Eight(staged[(t * ITEMS + item) * 4 + i]);
#else
                Eight x = eight(args.x, at + 8 * i);
#endif
                product.x += times(one.eight(i), x);
#if GATED
                product.y += times(other.eight(i), x);
#endif
            }
#endif
            sum[t] += product * share;
        }
    }
    EACH(t, TOKENS) {
        [ForceUnroll] for (int step = BAND; step < LEAST(TEAM, SUBGROUP); step *= 2)
            sum[t] += WaveShuffle(sum[t], lane() ^ step);
        if (thread() % LEAST(TEAM, SUBGROUP) < BAND)
            sums[t][thread() % TEAM / SUBGROUP][thread() / TEAM * BAND + own] = sum[t];
    }
    sync();
    SHARED_OUT(i, TOKENS * TALL * BAND) {
        int t = i / (TALL * BAND), place = i % (TALL * BAND);
        int row = first + t, column = group.x * TALL * BAND + place;
        if (column >= HEIGHT || row >= args.rows) continue;
        float2 total = 0;
        for (int part = 0; part < PARTS_OF_SUM; part++) total += sums[t][part][place];
#if HAS_BIAS
        for (int pair = row * ACTIVE; pair < (row + 1) * ACTIVE; pair++)
            total.x += args.shares[pair] * args.bias[args.ids[pair] * HEIGHT + column];
#endif
        float y =
            epilogue::of(row, column + (MODE == ROUTED_IN ? stack * HEIGHT : 0), total.x, total.y);
        put(args.y, row * args.y_width + args.y_first + group.z * args.y_head + column, y);
    }
}
