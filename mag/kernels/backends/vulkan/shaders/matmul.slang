// A product for many rows. A workgroup has ROWS of them, and one or two tiles of columns: with
// GATED, the second is the up matrix's. Routed rows are the pairs that `sort_pairs` has listed.
#include "tile.slang"
#define BANDS CEIL(HEIGHT, BAND)
#define STRIPS (GATED != 0 ? 1 : TILES)
#define FOURS (ROWS * 16 / THREADS)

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
    Tile tiles[TILES];
    EACH(t, TILES) tiles[t] = Tile();
    for (int first = 0; first < weight::DEPTH; first += 2) {
        sync();
        SHARED_OUT(i, ROWS * 8) {
            int row = target(group.y * ROWS + i / 8), column = first * 32 + i % 8 * 8;
            int at = (MODE == ROUTED_IN ? row / ACTIVE : row) * args.x_width + args.x_first;
            uint4 x = 0;
            if (row >= 0 && column < weight::DEPTH * 32)
                x = halves(args.x, at + group.z * args.x_head + column);
            arena[left_at(i / 8, i % 8)] = x;
        }
        SHARED_OUT(i, TILES * 2 * SIDE) {
            int own = i % SIDE, second = i / SIDE % 2, tile = i / (2 * SIDE),
                block = first + second;
            int band = ((group.x * STRIPS + tile % STRIPS) * SIDE + own) / BAND;
            int at = right_at(tile, own, 4 * second);
            if (band >= BANDS || block >= weight::DEPTH) {
                EACH(j, 4) arena[at + j] = 0;
#if GATED
            } else if (tile == 1) {
                let found = up::Block(up::band_at(stack * BANDS + band), block, own % BAND);
                EACH(j, 4) arena[at + j] = found.eight(j).halves();
#endif
            } else {
                let found = weight::Block(weight::band_at(stack * BANDS + band), block, own % BAND);
                EACH(j, 4) arena[at + j] = found.eight(j).halves();
            }
        }
        sync();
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
