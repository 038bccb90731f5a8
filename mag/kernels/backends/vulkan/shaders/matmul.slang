// A product for many rows. A workgroup has ROWS of them, and one or two tiles of columns: with
// GATED, the second is the up matrix's. Routed rows are the pairs that `sort_pairs` has listed.
#include "tile.slang"
#define BANDS CEIL(HEIGHT, BAND)
#define STRIPS (GATED != 0 ? 1 : TILES)
#define FOURS (ROWS * 16 / THREADS)
#define PIECES (ROWS * 8 / THREADS)
#define RECORDS CEIL(TILES * 2 * SIDE, THREADS)

// The row of the result, or -1.
int target(int row) {
#if MODE == DENSE
    return row < args.rows ? row : -1;
#else
    return args.order[row];
#endif
}

void finish(int3 group, int stack, int strip, int i, float4 products, float4 ups) {
    int row = target(group.y * ROWS + i / 16),
        first = (group.x * STRIPS + strip) * SIDE + i % 16 * 4;
    if (row < 0) return;
    EACH(j, 4) {
        int column = first + j;
        if (HEIGHT % (STRIPS * SIDE) == 0 || column < HEIGHT) {
#if MODE == ROUTED_OUT
            float y = products[j] * args.shares[row];
#else
            float y = epilogue::of(row, column + (MODE == ROUTED_IN ? stack * HEIGHT : 0),
                                   products[j], ups[j]);
#endif
            put(args.y, row * args.y_width + args.y_first + group.z * args.y_head + column, y);
        }
    }
}

// A thread's share of two blocks of depth. It is on its way while the two before are multiplied.
// Rows and columns past the edge repeat others, and their results are dropped.
struct Sides {
    uint4 x[PIECES];
    weight::Record ones[RECORDS];
#if UNLIKE  // the up matrix has another type
    up::Record others[RECORDS];
#endif

    static bool has(int tile) { return tile < (UNLIKE != 0 ? 1 : TILES); }

    [mutating] void load(int3 group, int stack, int starts[PIECES], int first) {
        int column = first * 32 + thread() % 8 * 8;
        EACH(n, PIECES) {
            x[n] = 0;
            if (weight::DEPTH % 2 == 0 || column < weight::DEPTH * 32)
                x[n] = halves(args.x, starts[n] + column);
        }
        EACH(n, RECORDS) {
            int i = n * THREADS + thread(), tile = i / (2 * SIDE);
            int own = (group.x * STRIPS + tile % STRIPS) * SIDE + i % SIDE;
            int band = stack * BANDS + min(own / BAND, BANDS - 1);
            int block = min(first + i / SIDE % 2, weight::DEPTH - 1);
            uint64_t at = weight::band_at(band);
#if GATED
            if (tile == 1) at = up::band_at(band);
#endif
#if UNLIKE
            if (tile == 1) others[n] = up::Record(at, block, i % BAND);
#endif
            if (has(tile)) ones[n] = weight::Record(at, block, i % BAND);
        }
    }

    void store() {
        EACH(n, PIECES) arena[left_at((n * THREADS + thread()) / 8, thread() % 8)] = x[n];
        EACH(n, RECORDS) {
            int i = n * THREADS + thread(), tile = i / (2 * SIDE);
            int at = right_at(tile, i % SIDE, i / SIDE % 2 * 4);
            if (has(tile)) {
                let found = weight::Block(ones[n]);
                EACH(j, 4) arena[at + j] = found.eight(j).halves();
#if UNLIKE
            } else {
                let found = up::Block(others[n]);
                EACH(j, 4) arena[at + j] = found.eight(j).halves();
#endif
            }
        }
    }
}

void run(int3 group) {
#if MODE == DENSE
    int stack = group.z;
    if (args.each == args.rows && !Row(group.y * ROWS).real()) return;
#else
    int stack = args.experts[group.y];
    if (stack < 0) return;
#endif
    weight::open();
#if GATED
    up::open();
#endif
    int starts[PIECES];
    EACH(n, PIECES) {
        int row = max(target(group.y * ROWS + (n * THREADS + thread()) / 8), 0);
        starts[n] = (MODE == ROUTED_IN ? row / ACTIVE : row) * args.x_width + args.x_first +
                    group.z * args.x_head;
    }
    Tile tiles[TILES];
    EACH(t, TILES) tiles[t] = Tile();
    Sides sides;
    sides.load(group, stack, starts, 0);
    for (int first = 0; first < weight::DEPTH; first += 2) {
        sync();
        sides.store();
        sync();
        if (first + 2 < weight::DEPTH) sides.load(group, stack, starts, first + 2);
        EACH(t, TILES) tiles[t].add(t);
    }
    float4 ups[FOURS];
    EACH(n, FOURS) ups[n] = 0;
#if GATED
    tiles[1].publish();
    EACH(n, FOURS) ups[n] = sum_at((n * THREADS + thread()) / 16, thread() % 16);
#endif
    EACH(strip, STRIPS) {
        tiles[strip].publish();
#if GATED
        [ForceUnroll]
#endif
        for (int n = 0; n < FOURS; n++) {
            int i = n * THREADS + thread();
            finish(group, stack, strip, i, sum_at(i / 16, i % 16), GATED != 0 ? ups[n] : 0);
        }
    }
}
