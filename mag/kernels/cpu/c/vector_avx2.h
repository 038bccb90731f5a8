// AVX2 with FMA and F16C. See vector.h.
#include <immintrin.h>

#define TILE_ROWS 4
#define BYTE_ZERO 0

INLINE vf from_f16(const void *p) { return _mm256_cvtph_ps(READ(__m128i, p)); }
INLINE vf from_bf16(const void *p) {
    return (vf)((vu)_mm256_cvtepu16_epi32(READ(__m128i, p)) << 16);
}
INLINE vi from_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE half to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float from_half(half x) { return _cvtsh_ss(x); }

INLINE void store_bytes(void *p, vi x) {
    __m256i low = (__m256i)(x & 255);
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    _mm_storel_epi64(p, _mm_packus_epi16(words, words));
}

INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE bool any_above(vf a, vf b) { return _mm256_movemask_ps((vf)(a > b)); }

INLINE float largest(vf x) {
    x = larger(x, _mm256_permute2f128_ps(x, x, 1));
    x = larger(x, _mm256_permute_ps(x, 0x4E));
    return larger(x, _mm256_permute_ps(x, 0xB1))[0];
}

INLINE float total(vf x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, 0x4E);
    return x[0] + x[1];
}

INLINE vu look_up(uint64_t low, uint64_t high, vu codes) {
    return (vu)_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), (__m256i)codes);
}

INLINE vi dot(const vu *codes, const int8_t *x, int quads, int bits) {
    // Pairs of products are summed in 16 bits for as long as they cannot overflow.
    const int run = bits == 8 ? 1 : 128 >> bits;
    __m256i pairs = _mm256_setzero_si256();
    vi sum = {0};
    UNROLL for (int j = 0; j < quads; j++) {
        __m256i w = (__m256i)codes[j], quad = _mm256_set1_epi32(READ(int, x + 4 * j));
        if (bits == 8) {  // the instruction wants one side unsigned, so move the signs across
            quad = _mm256_sign_epi8(quad, w);
            w = _mm256_abs_epi8(w);
        }
        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, quad));
        if ((j + 1) % run == 0 || j + 1 == quads) {
            sum += (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            pairs = _mm256_setzero_si256();
        }
    }
    return sum;
}

#define PAIR_ROWS 4
typedef vi Pairs;

INLINE Pairs add_pairs(Pairs sum, vw words, int32_t pair) {
    return sum + (vi)_mm256_madd_epi16((__m256i)words, _mm256_set1_epi32(pair));
}

INLINE vf pairs_total(Pairs sum) { return to_floats(sum); }
