// A row's best blocks, in rising order. The earlier block wins a tie.
#include "threshold.slang"

groupshared int2 before[THREADS];

struct Scores: Weighed {
    float* all;
    int count;

    float4 reaching(uint4 keys) {
        float4 sum = 0;
        SHARED_OUT(block, count) sum += at_least(all[block], keys);
        return sum;
    }
}

void run(int3 group) {
    int number = args.first + group.x;
    Row row = Row(number);
    if (!row.real()) return;
    int* chosen = args.y + number * args.count;
    Scores scores = {args.scores + group.x * args.room, (row.position() + 1) / POOLED};
    if (scores.count <= args.count) {
        SHARED_OUT(i, args.count) chosen[i] = i < scores.count ? i : NOTHING;
        return;
    }
    float broken = 0;
    SHARED_OUT(block, scores.count) broken += is_finite(scores.all[block]) ? 0 : 1;
    if (sum_all(broken) > 0) {
        SHARED_OUT(i, args.count) chosen[i] = NOT_FINITE;
        return;
    }
    uint cut = threshold(scores, args.count);
    int share = CEIL(scores.count, THREADS), first = thread() * share,
        end = min(first + share, scores.count);
    int2 own = 0, earlier = 0;  // blocks above the cut, and at it
    for (int block = first; block < end; block++) {
        uint key = key_of(scores.all[block]);
        own += int2(key > cut ? 1 : 0, key == cut ? 1 : 0);
    }
    before[thread()] = own;
    int ties = args.count - int(sum_all(float(own.x)));
    for (int i = 0; i < thread(); i++) earlier += before[i];
    for (int block = first; block < end; block++) {
        uint key = key_of(scores.all[block]);
        if (key > cut || (key == cut && earlier.y < ties))
            chosen[earlier.x + min(earlier.y, ties)] = block;
        earlier += int2(key > cut ? 1 : 0, key == cut ? 1 : 0);
    }
}
