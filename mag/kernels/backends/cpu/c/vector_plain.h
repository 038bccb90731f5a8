// Any little-endian CPU: the compiler uses what vector instructions it may. See vector.h.
#define TILE_ROWS 4
#define BYTE_ZERO 0

#define WIDEN(type, p)                                                                     \
    ((vi){READ(type, p), READ(type, (const type *)p + 1), READ(type, (const type *)p + 2), \
          READ(type, (const type *)p + 3)})

INLINE vi from_i8(const void *p) { return WIDEN(int8_t, p); }

INLINE vf from_f16(const void *p) {
    vi bits = WIDEN(half, p), size = bits & 0x7FFF;
    vi normal = ((size << 13) + (112 << 23)) | ((size >= 0x7C00) & 0x7F800000);
    vf unsigned_value = choose(size < 0x400, to_floats(size) * 0x1p-24f, (vf)normal);
    return (vf)((vu)unsigned_value | (vu)(bits & 0x8000) << 16);
}

INLINE float from_half(half x) { return from_f16((half[LANES]){x})[0]; }

INLINE half to_half(float x) {
    uint32_t bits = READ(uint32_t, &x), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (isnan(x)) return sign | 0x7E00;
    if (fabsf(x) >= 65520) return sign | 0x7C00;
    if (fabsf(x) < 0x1p-14f) return sign | (half)rintf(fabsf(x) * 0x1p24f);
    return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;  // ties to even
}

INLINE void store_bytes(void *p, vi x) {
    for (int i = 0; i < LANES; i++) ((uint8_t *)p)[i] = x[i];
}

INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE float total(vf x) { return (x[0] + x[2]) + (x[1] + x[3]); }

INLINE float largest(vf x) {
    x = larger(x, (vf){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE bool any_above(vf a, vf b) {
    vi above = a > b;
    return above[0] | above[1] | above[2] | above[3];
}

__attribute__((noinline)) static vu look_up(uint64_t low, uint64_t high, vu codes) {
    const uint64_t table[] = {low, high};
    uint8_t *bytes = (uint8_t *)&codes;
    for (size_t i = 0; i < sizeof codes; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return codes;
}

INLINE vi dot(const vu *codes, const int8_t *x, int quads, int bits) {
    // Products in 16 bits, which nearly every vector unit has; two of them cannot overflow.
    (void)bits;
    vi sum = {0};
    UNROLL for (int j = 0; j < quads; j++) {
        vu quad = (vu){0} + READ(uint32_t, x + 4 * j);
        vw even = ((vw)(codes[j] << 8) >> 8) * ((vw)(quad << 8) >> 8);
        vu pairs = (vu)(even + ((vw)codes[j] >> 8) * ((vw)quad >> 8));
        sum += ((vi)(pairs << 16) >> 16) + ((vi)pairs >> 16);
    }
    return sum;
}

#define PAIR_ROWS 4
typedef vf Pairs;

INLINE Pairs add_pairs(Pairs sum, vw words, int32_t pair) {
    vf low = to_floats((vi)((vu)words << 16) >> 16), high = to_floats((vi)words >> 16);
    return sum + (low * (float)(int16_t)pair + high * (float)(pair >> 16));
}

INLINE vf pairs_total(Pairs sum) { return sum; }
