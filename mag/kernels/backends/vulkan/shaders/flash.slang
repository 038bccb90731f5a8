// Attention for a tile of ROWS (token, head) pairs of one key head, over 64 keys at a time.
// `Source` says where the keys are, and which of them a token sees.
#include "attention.slang"
#include "tile.slang"
#define TEAM (THREADS / ROWS)  // threads of a row, in the softmax
#define PIECES (8 / TEAM)      // of 8 keys, for each of them
#define KEY_TILES CEIL(DIM, SIDE)
#define VALUE_TILES CEIL(VALUE_DIM, SIDE)
#define PAGE_TILES (KEY_TILES + VALUE_TILES)
#define AHEAD (PAGE_TILES % 4 == 0 && PAGE_TILES <= 8 ? 4 : 2 - PAGE_TILES % 2)
#define QUERY_TILES (KEY_TILES * ROWS <= THREADS / 2 ? KEY_TILES : 1)  // that stay in registers

// A thread's share of 64 columns of a page's keys or values, as they are stored. The tiles of a
// page are counted through its keys and then its values.
struct Coded {
    uint4 pieces[SIDE * 8 / THREADS];

    [ForceInline] __init(Source source, int tile) {
        bool key = tile < KEY_TILES;
        int column = (key ? tile : tile - KEY_TILES) * SIDE + thread() % 8 * 8;
        bool inside = key ? DIM % SIDE == 0 || column < DIM
                          : VALUE_DIM % SIDE == 0 || column < VALUE_DIM;
        EACH(n, SIDE * 8 / THREADS) {
            int i = n * (THREADS / 8) + thread() / 8;
            pieces[n] = 0;
            if (inside && source.holds(i)) {
                if (key) pieces[n] = source.key(i, column);
                else pieces[n] = source.value(i, column);
            }
        }
    }

    [ForceInline] void store(int tile) {
        EACH(n, SIDE * 8 / THREADS)
            arena[right_at(0, n * (THREADS / 8) + thread() / 8, thread() % 8)] =
                tile < KEY_TILES ? Source.key_of(pieces[n]) : Source.value_of(pieces[n]);
    }
}

// Puts a tile in the arena. AHEAD tiles are asked for together, since a thread that waits for one
// load may wait for all.
[ForceInline] void take(inout Coded coded[AHEAD], int tile, Source own, Source next, bool goes_on) {
    coded[tile % AHEAD].store(tile);
    if ((tile + 1) % AHEAD != 0) return;
    if (tile + 1 < PAGE_TILES) EACH(t, AHEAD) coded[t] = Coded(own, tile + 1 + t);
    if (tile + 1 == PAGE_TILES && goes_on) EACH(t, AHEAD) coded[t] = Coded(next, t);
}

// A thread's share of the tile's queries.
struct Queries {
    uint4 pieces[ROWS * 8 / THREADS];

    [ForceInline] __init(Session session, int kv_head, int first, int tile) {
        int column = tile * SIDE + thread() % 8 * 8;
        EACH(n, ROWS * 8 / THREADS) {
            int row = first + n * (THREADS / 8) + thread() / 8;
            pieces[n] = 0;
            if (row < session.count * GROUP && (DIM % SIDE == 0 || column < DIM))
                pieces[n] = halves(args.queries, pair_of(session, kv_head, row) * DIM + column);
        }
    }

    void store() {
        EACH(n, ROWS * 8 / THREADS)
            arena[left_at(n * (THREADS / 8) + thread() / 8, thread() % 8)] = pieces[n];
    }
}

void run(int3 group) {
    Session session = Session(group.z);
    int first = group.x * ROWS, count = session.count * GROUP;
    if (first >= count) return;
    int kv_head = group.y % KV_HEADS, split = group.y / KV_HEADS;
    Source source = Source(session, kv_head, first / GROUP, (min(first + ROWS, count) - 1) / GROUP);
    int own = thread() / TEAM, part = thread() % TEAM, token = min(first + own, count - 1) / GROUP;
    float2 softmax = float2(UNSEEN, 0);
    Tile sums[VALUE_TILES];
    EACH(t, VALUE_TILES) sums[t] = Tile();
    int2 pages = source.pages(split);
    bool goes_on = source.reaches(pages.x, pages.y);
#if SPLIT
    if (!goes_on) {
        if (part == 0 && first + own < count)
            deliver_softmax(pair_of(session, kv_head, first + own), split, softmax);
        return;
    }
#endif
    Queries queries[QUERY_TILES];
    EACH(t, QUERY_TILES) queries[t] = Queries(session, kv_head, first, t);
    Source next = source;
    Coded coded[AHEAD];
    if (goes_on) {
        next.turn_to(pages.x);
        EACH(t, AHEAD) coded[t] = Coded(next, t);
    }
    for (int page = pages.x; goes_on; page++) {
        source = next, goes_on = source.reaches(page + 1, pages.y);
        next.turn_to(goes_on ? page + 1 : page);
        Tile scores = Tile();
        EACH(t, KEY_TILES) {
            sync();
            queries[t % QUERY_TILES].store();
            if (QUERY_TILES < KEY_TILES)
                queries[0] = Queries(session, kv_head, first, (t + 1) % KEY_TILES);
            take(coded, t, source, next, goes_on);
            sync();
            scores.add(0);
        }
        scores.publish();

        float4 shares[2 * PIECES];
        float top = softmax.x, total = 0;
        EACH(i, 2 * PIECES) {
            int four = 2 * PIECES * part + i;
            shares[i] = sum_at(own, four) * args.scale;
            EACH(j, 4) {
                if (!source.sees(token, 4 * four + j)) shares[i][j] = -INFINITY;
                top = max(top, or_lowest(shares[i][j]));
            }
        }
        top = max_among<TEAM>(top);
        sync();
        EACH(i, PIECES) {
            uint4 rounded = Eight(exp(shares[2 * i] - top), exp(shares[2 * i + 1] - top)).halves();
            arena[left_at(own, PIECES * part + i)] = rounded;
            total += dot(Eight(rounded).low + Eight(rounded).high, float4(1));
        }
        float rescale = exp(softmax.x - top);
        softmax = float2(top, softmax.y * rescale + sum_among<TEAM>(total).x);
        if (part == 0) set_factor(own, rescale);

        EACH(t, VALUE_TILES) {
            if (t > 0) sync();
            take(coded, KEY_TILES + t, source, next, goes_on);
            sync();
            sums[t].add_by_depth();
        }
    }
    EACH(t, VALUE_TILES) {
        sums[t].publish();
        for (int four = part; four < 16; four += TEAM)
            if (first + own < count && t * SIDE + 4 * four < VALUE_DIM)
                deliver(pair_of(session, kv_head, first + own), split, t * SIDE + 4 * four,
                        sum_at(own, four), softmax);
    }
}

int pair_of(Session session, int kv_head, int row) {
    return (session.first + row / GROUP) * HEADS + kv_head * GROUP + row % GROUP;
}
