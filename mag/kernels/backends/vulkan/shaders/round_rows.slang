// Writes activations as `Rounded` blocks. What is not finite makes the scale so.
#include "rounded.slang"

void run(int3 group) {
    int block = group.x * THREADS + thread();
    if (block >= args.count) return;
    float4 x[8];
    uint top = 0;
    EACH(i, 4) {
        Eight some = eight(args.x, block * 32 + 8 * i);
        x[2 * i] = some.low, x[2 * i + 1] = some.high;
    }
    EACH(i, 32) top = max(top, asuint(x[i / 4][i % 4]) & 0x7FFFFFFF);
    float scale = asfloat(top) / 127, inverse = scale > 1e-30 ? 1 / scale : 0;
    uint4 codes[2];
    int2 sums = 0;
    EACH(i, 8) {
        int4 whole = int4(round(x[i] * inverse));
        uint4 bytes = uint4(whole) & 255;
        codes[i / 4][i % 4] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
        sums[i / 4] += whole.x + whole.y + whole.z + whole.w;
    }
    uint64_t at = args.rounded + block * ROUNDED_BYTES;
    store16(at, codes[0]), store16(at + 16, codes[1]);
    store16(at + 32, asuint(float4(scale, float2(sums) * scale, 0)));
}
