// Puts together the splits of one row's head, for 32 of its columns. Each has a thread.
#include "attention.slang"

groupshared float shares[THREADS];
groupshared bool delivered[THREADS];
groupshared float4 sums[THREADS];

void run(int3 group) {
    if (!Row(group.z).real()) return;
    int pair = group.z * HEADS + group.y, first = pair * args.splits;
    float2 softmax = float2(UNSEEN, 0);
    if (thread() < args.splits) softmax = ((float2*)args.softmaxes)[first + thread()];
    float top = Best(max(or_lowest(softmax.x), UNSEEN), 0).in_workgroup().score;
    float share = exp(softmax.x - top);
    shares[thread()] = share, delivered[thread()] = asuint(softmax.y) != 0;
    float total = sum_all(share * softmax.y);
    float4 parts[8], sum = 0;
    EACH(n, 8) {
        int i = n * THREADS / 8 + thread() / 8, column = group.x * 32 + thread() % 8 * 4;
        parts[n] = 0;
        if (delivered[i]) parts[n] = four(args.parts, (first + i) * VALUE_DIM + column);
    }
    EACH(n, 8) sum += shares[n * THREADS / 8 + thread() / 8] * parts[n];
    sums[thread()] = sum;
    sync();
    if (thread() >= 32) return;
    float own = 0;
    [unroll] for (int i = 0; i < THREADS; i += 8) own += sums[i + thread() / 4][thread() % 4];
    finish(pair, group.x * 32 + thread(), own, float2(top, total));
}
