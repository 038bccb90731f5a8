// Finds a cut-off by bisection over its bits, so that nothing is sorted and sums have one order.
interface Weighed {
    // This thread's weight at or above each of four keys.
    float4 reaching(uint4 keys);
}

// An integer that grows with the score.
uint key_of(float score) {
    uint bits = score == 0 ? 0 : asuint(score);
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

float score_of(uint key) { return asfloat(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key); }

// The highest key at or above which the workgroup's weights reach `goal`, or 0.
uint threshold<T: Weighed>(T items, float goal) {
    uint found = 0;
    for (int shift = 30; shift >= 0; shift -= 2) {
        bool3 enough = sum_all(items.reaching(found | uint4(1, 2, 3, 3) << shift)).xyz >= goal;
        found |= (enough.z ? 3u : enough.y ? 2u : enough.x ? 1u : 0u) << shift;
    }
    return found;
}

float4 at_least(float score, uint4 keys) {
    return select(uint4(key_of(score)) >= keys, float4(1), float4(0));
}
