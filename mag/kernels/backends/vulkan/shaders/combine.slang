// Puts together the splits of one row's head, for 32 of its columns.
#include "attention.slang"

groupshared float shares[MOST_SPLITS];
groupshared float4 sums[THREADS];

void run(int3 group) {
    if (!Row(group.z).real()) return;
    int pair = group.z * HEADS + group.y, first = pair * args.splits;
    Best best = Best(UNSEEN, 0);
    SHARED_OUT(i, args.splits) best.meet(Best(or_lowest(args.softmaxes[2 * (first + i)]), 0));
    float top = best.in_workgroup().score, total = 0;
    SHARED_OUT(i, args.splits) {
        shares[i] = exp(args.softmaxes[2 * (first + i)] - top);
        total += shares[i] * args.softmaxes[2 * (first + i) + 1];
    }
    total = sum_all(total);
    float4 sum = 0;
    for (int i = thread() / 8; i < args.splits; i += THREADS / 8)
        sum +=
            shares[i] * four(args.parts, (first + i) * VALUE_DIM + group.x * 32 + thread() % 8 * 4);
    sums[thread()] = sum;
    sync();
    if (thread() >= 32) return;
    float own = 0;
    for (int i = thread() / 4; i < THREADS; i += 8) own += sums[i][thread() % 4];
    finish(pair, group.x * 32 + thread(), own, float2(top, total));
}
