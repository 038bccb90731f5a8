// AVX2 with FMA and F16C. See vector.h.
#include <immintrin.h>

#define TILE_ROWS 4
#define BYTE_ZERO 0

INLINE vf from_f16(const void *p) { return _mm256_cvtph_ps(READ(__m128i, p)); }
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

#define GATHERS
INLINE vu gather_words(const uint32_t *table, vu places) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)places, 4);
}

#define PERMUTES
INLINE vu pick_words(const uint32_t *table, int first, vi places) {
    const __m256i run = READ(__m256i, table + (first & -8));
    return (vu)_mm256_permutevar8x32_epi32(run, (__m256i)(places + first));
}

INLINE vi add_products(vi sum, vu a, vu b) {
    return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// Widening a sum of products takes the multiplier, so it stays in 16 bits for as long as it cannot
// overflow. That is twice as long if the four activations that meet in a word over two quads add up
// to at most WORD_BOUND in magnitude, which rounding sees to. `word_sums` adds up each such four.
#define WORD_BOUND 255

INLINE vf word_sums(vf x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    return x + _mm256_permute_ps(x, 0xB1);
}

// Codes do not stay in 16 registers, so each that is loaded meets several rows.
#define DOT_ROWS 4

// Compilers would otherwise regroup a long sum, and run out of registers for its terms.
#define IN_ORDER(sum) __asm__("" : "+x"(sum))

INLINE __m256i quad_products(__m256i codes, const int8_t *x, int bits) {
    __m256i quad = _mm256_set1_epi32(READ(int, x));
    if (bits < 8) return _mm256_maddubs_epi16(codes, quad);
    // The instruction wants one side unsigned, so move the signs across.
    return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(quad, codes));
}

INLINE void dots(int rows, const uint8_t *const codes[2], const int8_t *const *x, int quads,
                 int bits, vi sums[][2]) {
    const int run = bits == 8 ? 2 : 256 >> bits, stride = bits == 8 ? 2 : 1;
    __m256i words[DOT_ROWS][2];
    UNROLL for (int j = 0; j < quads; j += stride)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int side = 0; side < 2; side++) {
                __m256i *sum = &words[r][side];
                UNROLL for (int i = j; i < j + stride; i++) {
                    __m256i w = READ(__m256i, codes[side] + i * sizeof(vu));
                    __m256i more = quad_products(w, x[r] + 4 * i, bits);
                    *sum = i % run ? _mm256_add_epi16(*sum, more) : more;
                }
                IN_ORDER(*sum);
                if ((j + stride) % run && j + stride < quads) continue;
                vi widened = (vi)_mm256_madd_epi16(*sum, _mm256_set1_epi16(1));
                sums[r][side] = j < run ? widened : sums[r][side] + widened;
                IN_ORDER(sums[r][side]);
            }
}

#define PAIR_ROWS 4
typedef vi Pairs;

INLINE Pairs add_pairs(Pairs sum, vw words, int32_t pair) {
    return sum + (vi)_mm256_madd_epi16((__m256i)words, _mm256_set1_epi32(pair));
}

INLINE vf pairs_total(Pairs sum) { return to_floats(sum); }
