// 64-bit NEON, with the dot product extension where there is one. See vector.h.
#include <arm_neon.h>

#define TILE_ROWS 8
#define BYTE_ZERO 0

INLINE vf from_f16(const void *p) { return (vf)vcvt_f32_f16(READ(float16x4_t, p)); }
INLINE half to_half(float x) {
    __fp16 rounded = x;
    return READ(half, &rounded);
}
INLINE float from_half(half x) { return READ(__fp16, &x); }

INLINE vi from_i8(const void *p) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(READ(uint32_t, p)))));
}

INLINE void store_bytes(void *p, vi x) {
    int16x4_t words = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(p, &bytes, LANES);
}

INLINE vf larger(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf smaller(vf a, vf b) { return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float largest(vf x) { return vmaxvq_f32((float32x4_t)x); }
INLINE float total(vf x) { return vaddvq_f32((float32x4_t)x); }
INLINE bool any_above(vf a, vf b) { return vmaxvq_u32((uint32x4_t)(a > b)); }

INLINE vu look_up(uint64_t low, uint64_t high, vu codes) {
    return (vu)vqtbl1q_u8(vcombine_u8(vcreate_u8(low), vcreate_u8(high)), (uint8x16_t)codes);
}

INLINE vi dot(const vu *codes, const int8_t *x, int quads, int bits) {
    (void)bits;
#ifdef __ARM_FEATURE_DOTPROD
    int32x4_t sum = vdupq_n_s32(0);
    UNROLL for (int j = 0; j < quads; j += 4) {
        int8x16_t columns = vld1q_s8(x + 4 * j);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[j], columns, 0);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[j + 1], columns, 1);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[j + 2], columns, 2);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[j + 3], columns, 3);
    }
    return (vi)sum;
#else
    int32x4_t low = vdupq_n_s32(0), high = low;  // two lanes to a row
    UNROLL for (int j = 0; j < quads; j++) {
        int8x16_t w = (int8x16_t)codes[j], quad = (int8x16_t)vdupq_n_s32(READ(int32_t, x + 4 * j));
        low = vpadalq_s16(low, vmull_s8(vget_low_s8(w), vget_low_s8(quad)));
        high = vpadalq_s16(high, vmull_high_s8(w, quad));
    }
    return (vi)vpaddq_s32(low, high);
#endif
}

#define PAIR_ROWS 4
typedef struct {
    int32x4_t low, high;  // two lanes to an output
} Pairs;

INLINE Pairs add_pairs(Pairs sum, vw words, int32_t pair) {
    int16x8_t w = (int16x8_t)words, x = (int16x8_t)vdupq_n_s32(pair);
    sum.low = vmlal_s16(sum.low, vget_low_s16(w), vget_low_s16(x));
    sum.high = vmlal_high_s16(sum.high, w, x);
    return sum;
}

INLINE vf pairs_total(Pairs sum) { return to_floats((vi)vpaddq_s32(sum.low, sum.high)); }
