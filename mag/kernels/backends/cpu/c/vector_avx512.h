// AVX-512 with VNNI. See vector.h.
#include <immintrin.h>

#define TILE_ROWS 8
#define BYTE_ZERO 128

INLINE vf from_f16(const void *p) { return _mm512_cvtph_ps(READ(__m256i, p)); }
INLINE vi from_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(READ(__m128i, p)); }
INLINE half to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float from_half(half x) { return _cvtsh_ss(x); }

INLINE void store_bytes(void *p, vi x) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE float largest(vf x) { return _mm512_reduce_max_ps(x); }
INLINE float total(vf x) { return _mm512_reduce_add_ps(x); }
INLINE bool any_above(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

INLINE vu look_up(uint64_t low, uint64_t high, vu codes) {
    return (vu)_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), (__m512i)codes);
}

#define GATHERS
INLINE vu gather_words(const uint32_t *table, vu places) {
    return (vu)_mm512_i32gather_epi32((__m512i)places, table, 4);
}

#define PERMUTES
INLINE vu pick_words(const uint32_t *table, int first, vi places) {
    const __m512i run = READ(__m512i, table + (first & -16));
    return (vu)_mm512_permutexvar_epi32((__m512i)(places + first), run);
}

INLINE vi add_products(vi sum, vu a, vu b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

INLINE vi dot(const vu *codes, const int8_t *x, int quads, int bits) {
    (void)bits;
    __m512i sum = _mm512_setzero_si512();
    UNROLL for (int j = 0; j < quads; j++)
        sum = _mm512_dpbusd_epi32(sum, (__m512i)codes[j], _mm512_set1_epi32(READ(int, x + 4 * j)));
    return (vi)sum;
}

#define PAIR_ROWS 8
#define PAIR_CHAINS
typedef vi Pairs;

INLINE Pairs add_pairs(Pairs sum, vw words, int32_t pair) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)words, _mm512_set1_epi32(pair));
}

INLINE vf pairs_total(Pairs sum) { return to_floats(sum); }
