// Attention for a tile of ROWS (token, head) pairs of one key head, over 64 keys at a time.
// `Source` says where the keys are, and which of them a token sees.
#include "attention.slang"
#include "tile.slang"
#define TEAM (THREADS / ROWS)  // threads of a row, in the softmax
#define PIECES (8 / TEAM)      // of 8 keys, for each of them
#define VALUE_TILES CEIL(VALUE_DIM, SIDE)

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
    for (int page = pages.x; source.reaches(page, pages.y); page++) {
        source.turn_to(page);
        Tile scores = Tile();
        for (int depth = 0; depth < DIM; depth += SIDE) {
            sync();
            SHARED_OUT(i, ROWS * 8) {
                int row = first + i / 8, column = depth + i % 8 * 8;
                uint4 q = 0;
                if (row < count && column < DIM)
                    q = halves(args.queries, pair_of(session, kv_head, row) * DIM + column);
                arena[left_at(i / 8, i % 8)] = q;
            }
            SHARED_OUT(i, SIDE * 8) {
                int column = depth + i % 8 * 8;
                uint4 k = 0;
                if (source.holds(i / 8) && column < DIM) k = source.key(i / 8, column);
                arena[right_at(0, i / 8, i % 8)] = k;
            }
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
            SHARED_OUT(i, SIDE * 8) {
                int column = t * SIDE + i % 8 * 8;
                uint4 v = 0;
                if (source.holds(i / 8) && column < VALUE_DIM) v = source.value(i / 8, column);
                arena[right_at(0, i / 8, i % 8)] = v;
            }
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
