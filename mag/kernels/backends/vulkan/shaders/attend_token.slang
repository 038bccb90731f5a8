// Attention for one row and TEAM of a key head's query heads, over 64 keys at a time. Eight threads
// score two keys, and then each thread sums four columns of some of the values. THREADS is 256.
#include "attention.slang"
#include "pages.slang"
#define ACROSS (VALUE_DIM / 4)
#define SUBSETS (THREADS / ACROSS)
#define KEY_PIECES CEIL(DIM, 64)
#define VALUE_KEYS CEIL(PAGE_TOKENS, SUBSETS)

groupshared float4 queries[TEAM][2][DIM / 8];  // by halves of a piece, to spread over the banks
groupshared float4 sums[THREADS];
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

// By the first 64 threads: where the page's key of the thread's number is.
struct Place {
    uint64_t head;
    int token;

    __init(Row row, int number, int kv_head, int page) {
        head = 0, token = 0;
        if (thread() >= PAGE_TOKENS) return;
        int position = position_of(row, number, page * PAGE_TOKENS + thread());
        if (position < 0) return;
        head = page_at(row.session, position / PAGE_TOKENS) + kv_head * HEAD_BYTES;
        token = position % PAGE_TOKENS;
    }
}

// A thread's share of a page. All of it is asked for at once. What the row does not see is zero.
struct Held {
    uint4 keys[2][KEY_PIECES];
    uint3 values[VALUE_KEYS];

    __init(int value_column) {
        EACH(n, 2) {
            int key = thread() / 8 + 32 * n;
            uint64_t head = heads[key];
            EACH(i, KEY_PIECES) {
                int column = 64 * i + thread() % 8 * 8;
                keys[n][i] = 0;
                if (head != 0 && (DIM % 64 == 0 || column < DIM))
                    keys[n][i] = Keys.eight_coded(head, tokens[key] * DIM + column);
            }
        }
        EACH(i, VALUE_KEYS) {
            int key = value_key(i);
            values[i] = 0;
            if (key >= 0 && heads[key] != 0)
                values[i] = Values.four_coded(heads[key], tokens[key] * DIM + value_column);
        }
    }

    static int value_key(int i) {
        int subset = thread() / ACROSS, key = i * SUBSETS + subset;
        bool even = THREADS % ACROSS == 0 && PAGE_TOKENS % SUBSETS == 0;
        return even || (subset < SUBSETS && key < PAGE_TOKENS) ? key : -1;
    }

    void score() {
        float2 scores[TEAM];
        EACH(h, TEAM) scores[h] = 0;
        EACH(i, KEY_PIECES) {
            int piece = min(8 * i + thread() % 8, DIM / 8 - 1);
            Eight first = Keys.eight_of(keys[0][i]), second = Keys.eight_of(keys[1][i]);
            EACH(h, TEAM) {
                float4 low = queries[h][0][piece], high = queries[h][1][piece];
                EACH(j, 4) scores[h] += low[j] * float2(first.low[j], second.low[j]);
                EACH(j, 4) scores[h] += high[j] * float2(first.high[j], second.high[j]);
            }
        }
        float2 own = 0;
        EACH(h, TEAM) {
            float2 sum = sum_among<8>(float4(scores[h], 0, 0)).xy;
            if (thread() % 8 == h) own = sum;
        }
        if (thread() % 8 < TEAM) EACH(n, 2) {
            int key = thread() / 8 + 32 * n;
            shares[key][thread() % 8] = heads[key] != 0 ? own[n] * args.scale : -INFINITY;
        }
    }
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
#if SPLIT
    if (pages.x >= pages.y) {
        SHARED_OUT(h, TEAM) deliver_softmax(pair + h, group.x, float2(UNSEEN, start));
        return;
    }
#endif
    Place place = Place(row, number, first_head / GROUP, pages.x);
    IN_TURNS(turn, TEAM * DIM / 4) {
        int i = min(turn * THREADS + thread(), TEAM * DIM / 4 - 1);
        queries[i / (DIM / 4)][i % 2][i % (DIM / 4) / 2] =
            halves_of(load8(uint64_t(args.queries + pair * DIM + 4 * i)));
    }
    SHARED_OUT(h, TEAM) softmaxes[h] = float2(UNSEEN, start);
    float4 own[TEAM];
    EACH(h, TEAM) own[h] = 0;
    int column = thread() % ACROSS * 4;
    for (int page = pages.x; page < pages.y; page++) {
        if (thread() < PAGE_TOKENS) heads[thread()] = place.head, tokens[thread()] = place.token;
        sync();
        Held held = Held(DIM - VALUE_DIM + column);
        if (page + 1 < pages.y) place = Place(row, number, first_head / GROUP, page + 1);
        held.score();
        sync();
        soften();
        sync();
        EACH(h, TEAM) own[h] *= rescales[h];
        EACH(i, VALUE_KEYS) {
            int key = Held.value_key(i);
            float4 v = Values.four_of(held.values[i], column);
            if (key >= 0) EACH(h, TEAM) own[h] += shares[key][h] * v;
        }
    }
    EACH(h, TEAM) {
        sync();
        sums[thread()] = own[h];
        sync();
        if (thread() < ACROSS) {
            float4 sum = 0;
            for (int i = 0; i < SUBSETS; i++) sum += sums[i * ACROSS + thread()];
            deliver(pair + h, group.x, column, sum, softmaxes[h]);
        }
    }
}
