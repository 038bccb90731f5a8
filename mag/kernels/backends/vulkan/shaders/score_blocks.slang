// The indexer's score of each whole block up to a row, where it has more than it may choose.
#include "pages.slang"

groupshared float4 queries[HEADS][DIM / 4];

void run(int3 group) {
    int number = args.first + group.y;
    Row row = Row(number);
    int whole = (row.position() + 1) / POOLED;
    if (!row.real() || whole <= args.count || group.x * THREADS >= whole) return;
    SHARED_OUT(i, HEADS * DIM / 4)
        queries[i / (DIM / 4)][i % (DIM / 4)] =
            halves_of(load8(uint64_t(args.queries + number * HEADS * DIM + 4 * i)));
    sync();
    for (int block = group.x * THREADS + thread(); block < whole; block += args.spread * THREADS) {
        uint64_t head = page_at(row.session, block * POOLED / PAGE_TOKENS);
        float scores[HEADS], score = 0;
        EACH(h, HEADS) scores[h] = 0;
        for (int column = 0; column < DIM; column += 8) {
            Eight k = Keys.eight(head, block % (PAGE_TOKENS / POOLED) * DIM + column);
            EACH(h, HEADS)
                scores[h] +=
                    dot(k.low, queries[h][column / 4]) + dot(k.high, queries[h][column / 4 + 1]);
        }
        EACH(h, HEADS) score += maximum(scores[h], 0);
        args.scores[group.y * args.room + block] = score;
    }
}
