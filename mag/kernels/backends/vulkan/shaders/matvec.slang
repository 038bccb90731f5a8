// A product for a few rows. A band's rows have SLICES threads each, which take blocks in turn.
// The first block is on its way while the prologue runs. Unrolling the turns is slower.
//
//   DENSE       group.y counts runs of TOKENS rows, and group.z is a head with its own matrix
//   ROUTED_IN   group.y is a (token, rank) pair, which has its expert's matrices
//   ROUTED_OUT  group.y is a token. The hidden values of its experts are as one long row
//
// A token that is ALONE in its step is seldom padding, so nothing waits to learn that.
#define TEAM (BAND * SLICES)  // threads of one band
#define TALL (THREADS / TEAM)
#define PARTS_OF_SUM CEIL(TEAM, SUBGROUP)
#define ITEMS (weight::DEPTH * (MODE == ROUTED_OUT ? ACTIVE : 1))
#define BANDS CEIL(HEIGHT, BAND)

groupshared float2 sums[TOKENS][PARTS_OF_SUM][TALL * BAND];

#if PROLOGUE
groupshared uint staged[TOKENS * ITEMS * 16];  // pairs of halves

// Each workgroup works the input out for itself. The first one also stores the other results.
void stage(int row, int token, bool stores) {
    prologue::Terms known = prologue::means(row, 0);
    for (int first = 0; first < ITEMS * 16; first += 4 * THREADS) {
        prologue::Terms terms[4][2];
        EACH(i, 4) EACH(j, 2) {
            int pair = min(first + i * THREADS + thread(), ITEMS * 16 - 1);
            terms[i][j] = known;
            prologue::evaluate(row, 2 * pair + j, 0, 0, terms[i][j]);
        }
        EACH(i, 4) {
            int pair = first + i * THREADS + thread();
            if (pair < ITEMS * 16) {
                staged[token * ITEMS * 16 + pair] =
                    word_of(float2(terms[i][0].results[0], terms[i][1].results[0]));
                if (stores) EACH(j, 2) prologue::store(row, 2 * pair + j, terms[i][j]);
            }
        }
    }
}
#endif

float times(Eight a, Eight b) { return dot(a.low, b.low) + dot(a.high, b.high); }

// What a thread multiplies in one turn.
struct Turn {
    int item;
    float share;
    weight::Record one;
#if GATED
    up::Record other;
#endif

    __init(int3 group, int stack, bool real, int turn) {
        int band = min(group.x * TALL + thread() / TEAM, BANDS - 1);
        item = turn * SLICES + thread() % TEAM / BAND, share = 1;
        int held = ITEMS % SLICES != 0 ? min(item, ITEMS - 1) : item, block = held % weight::DEPTH;
#if MODE == ROUTED_OUT
        int pair = group.y * ACTIVE + held / weight::DEPTH;
        stack = select(real, args.ids[pair], 0), share = args.shares[pair];
#endif
        one = weight::Record(weight::band_at(stack * BANDS + band), block, thread() % BAND);
#if GATED
        other = up::Record(up::band_at(stack * BANDS + band), block, thread() % BAND);
#endif
    }

    [ForceInline] void add_to(inout float2 sum[TOKENS], int3 group, int x_row) {
        if (ITEMS % SLICES != 0 && item >= ITEMS) return;
        let weights = weight::Block(one);
#if GATED
        let ups = up::Block(other);
#endif
        EACH(t, TOKENS) {
            int row = TOKENS == 1 ? x_row : min(x_row + t, args.rows - 1);
            int at = row * args.x_width + args.x_first + group.z * args.x_head + item * 32;
            float2 product = 0;
#if ROUNDED
            Rounded x = Rounded(args.rounded, at / 32);
            product.x = weights.times(x);
#if GATED
            product.y = ups.times(x);
#endif
#else
            EACH(i, 4) {
#if PROLOGUE
                int n = (t * ITEMS + item) * 16 + 4 * i;
                Eight x = Eight(uint4(staged[n], staged[n + 1], staged[n + 2], staged[n + 3]));
#else
                Eight x = eight(args.x, at + 8 * i);
#endif
                product.x += times(weights.eight(i), x);
#if GATED
                product.y += times(ups.eight(i), x);
#endif
            }
#endif
            sum[t] += product * share;
        }
    }
}

void run(int3 group) {
    int first = group.y * TOKENS, stack = group.z, x_row = first, own = thread() % BAND;
    bool real = true;
#if MODE != DENSE
    x_row = MODE == ROUTED_IN ? first / ACTIVE : first;
    real = Row(x_row).real();
    if (ALONE == 0 && !real) return;
    if (MODE == ROUTED_IN) stack = select(real, args.ids[first], 0);
#endif
    Turn early = Turn(group, stack, real, 0);
    weight::open();
#if GATED
    up::open();
#endif
#if PROLOGUE
    EACH(t, TOKENS) stage(min(first + t, args.rows - 1), t, group.x == 0 && args.stores != 0);
    sync();
#endif
    float2 sum[TOKENS];
    EACH(t, TOKENS) sum[t] = 0;
    early.add_to(sum, group, x_row);
    for (int turn = 1; turn < CEIL(ITEMS, SLICES); turn++)
        Turn(group, stack, real, turn).add_to(sum, group, x_row);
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
        if (column >= HEIGHT || row >= args.rows || !real) continue;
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
