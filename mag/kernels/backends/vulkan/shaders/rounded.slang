// 32 activations in 8 bits, for integer dot products.
#define ROUNDED_BYTES 48

struct Rounded {
    uint4 codes[2];
    float scale;
    float2 sums;  // of each 16 activations, as they were rounded

    __init(uint64_t blocks, int index) {
        uint64_t at = blocks + index * ROUNDED_BYTES;
        float4 factors = asfloat(load16(at + 32));
        codes = {load16(at), load16(at + 16)}, scale = factors.x, sums = factors.yz;
    }
}
