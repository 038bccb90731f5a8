// Attention for one row and TEAM of a key head's query heads, over 64 keys at a time. Four threads
// score a key, and then each thread sums four columns of some of the values. THREADS is 256.
#include "attention.slang"
#include "pages.slang"
#define ACROSS (VALUE_DIM / 4)
#define SUBSETS (THREADS / ACROSS)

groupshared float4 queries[TEAM][DIM / 4], sums[THREADS];
groupshared float shares[PAGE_TOKENS][TEAM], rescales[TEAM];
groupshared float2 softmaxes[TEAM];
groupshared uint64_t heads[PAGE_TOKENS];  // in each key's page; 0 if the row does not see it
groupshared int tokens[PAGE_TOKENS];

// The position of the row's key number `i`, or -1.
int position_of(Row row, int number, int i) {
    int own = newest(row.session, row.token);
#if HAS_CHOSEN
    int whole = (own + 1) / BLOCK, rank = i / BLOCK;
    if (rank > CHOSEN) return -1;
    int block = whole;
    if (rank < CHOSEN) block = args.chosen[number * CHOSEN + rank];
    int position = block * BLOCK + i % BLOCK;
    return (rank < CHOSEN ? block >= 0 && block < whole : position <= own) ? position : -1;
#else
    return i >= oldest(row.session, row.token) && i <= own ? i : -1;
#endif
}

void score(Row row, int number, int kv_head, int page) {
    int key = thread() / 4, position = position_of(row, number, page * PAGE_TOKENS + key);
    uint64_t head = 0;
    float scores[TEAM];
    EACH(h, TEAM) scores[h] = 0;
    if (position >= 0) {
        head = page_at(row.session, position / PAGE_TOKENS) + kv_head * HEAD_BYTES;
        for (int column = thread() % 4 * 8; column < DIM; column += 32) {
            Eight k = Keys.eight(head, position % PAGE_TOKENS * DIM + column);
            EACH(h, TEAM)
                scores[h] +=
                    dot(k.low, queries[h][column / 4]) + dot(k.high, queries[h][column / 4 + 1]);
        }
    }
    EACH(h, TEAM) {
        float sum = sum_among<4>(scores[h]).x;
        if (thread() % 4 == 0) shares[key][h] = position >= 0 ? sum * args.scale : -INFINITY;
    }
    if (thread() % 4 == 0) heads[key] = head, tokens[key] = position % PAGE_TOKENS;
}

void soften() {
    for (int h = subgroup(); h < TEAM; h += SUBGROUPS) {
        float2 before = softmaxes[h];
        float top = before.x, sum = 0;
        for (int key = lane(); key < PAGE_TOKENS; key += SUBGROUP)
            top = max(top, or_lowest(shares[key][h]));
        top = WaveActiveMax(top);
        for (int key = lane(); key < PAGE_TOKENS; key += SUBGROUP)
            sum += shares[key][h] = exp(shares[key][h] - top);
        sum = WaveActiveSum(sum);
        if (lane() == 0) {
            rescales[h] = exp(before.x - top);
            softmaxes[h] = float2(top, before.y * rescales[h] + sum);
        }
    }
}

void run(int3 group) {
    int number = group.z, first_head = group.y * TEAM, pair = number * HEADS + first_head;
    Row row = Row(number);
    if (!row.real()) return;
    float start = 0;
#if HAS_CHOSEN
    int2 pages = share_of(0, CEIL((CHOSEN + 1) * BLOCK, PAGE_TOKENS), group.x);
    if (args.chosen[number * CHOSEN] == NOT_FINITE) start = NAN;
#else
    int end = CEIL(newest(row.session, row.token) + 1, PAGE_TOKENS);
    int2 pages = share_of(oldest(row.session, row.token) / PAGE_TOKENS, end, group.x);
#endif
    SHARED_OUT(i, TEAM * DIM / 4)
        queries[i / (DIM / 4)][i % (DIM / 4)] =
            halves_of(load8(uint64_t(args.queries + pair * DIM + 4 * i)));
    SHARED_OUT(h, TEAM) softmaxes[h] = float2(UNSEEN, start);
    float4 own[TEAM];
    EACH(h, TEAM) own[h] = 0;
    int column = thread() % ACROSS * 4, subset = thread() / ACROSS;
    for (int page = pages.x; page < pages.y; page++) {
        sync();
        score(row, number, first_head / GROUP, page);
        sync();
        soften();
        sync();
        EACH(h, TEAM) own[h] *= rescales[h];
        for (int key = subset; key < PAGE_TOKENS && subset < SUBSETS; key += SUBSETS) {
            if (heads[key] == 0) continue;
            float4 v = Values.four(heads[key], tokens[key] * DIM + DIM - VALUE_DIM + column);
            EACH(h, TEAM) own[h] += shares[key][h] * v;
        }
    }
    EACH(h, TEAM) {
        sync();
        sums[thread()] = own[h];
        sync();
        if (subset == 0) {
            float4 sum = 0;
            for (int i = 0; i < SUBSETS; i++) sum += sums[i * ACROSS + thread()];
            deliver(pair + h, group.x, column, sum, softmaxes[h]);
        }
    }
}
