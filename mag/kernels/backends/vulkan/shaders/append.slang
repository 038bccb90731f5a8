// Normalises and rotates one head of a row. Queries go to scratch, and keys and values to a page.
#include "pages.slang"

groupshared float numbers[DIM];

void load<T: __BuiltinFloatingPointType>(T* x, int first) {
    SHARED_OUT(i, DIM) numbers[i] = x[first + i].toFloat();
}

void normalise(float* weight, float eps) {
    float sum = 0;
    SHARED_OUT(i, DIM) sum += numbers[i] * numbers[i];
    float scale = rsqrt(sum_all(sum) / DIM + eps);
    SHARED_OUT(i, DIM) numbers[i] *= scale * weight[i];
}

void rotate(Row row, int number, int block) {
    sync();
#if HAS_FREQUENCIES
    int shift = args.sessions[row.session.slot * SESSION_FIELDS + SESSION_SHIFT];
    SHARED_OUT(i, args.pairs) {
#if HAS_POSITIONS
        float position = args.positions[number * args.pairs + i];
#else
        float position = float(row.position() / block * block + shift);
#endif
        float2 by = turn(position * args.frequencies[i]);
        float a = numbers[i], b = numbers[args.pairs + i];
        numbers[i] = a * by.x - b * by.y, numbers[args.pairs + i] = b * by.x + a * by.y;
    }
    sync();
#endif
}

float4 four_at(int i) { return float4(numbers[i], numbers[i + 1], numbers[i + 2], numbers[i + 3]); }
uint4 halves_at(int i) { return Eight(four_at(i), four_at(i + 4)).halves(); }

// A finite half. Drivers take a conversion to half and back for one that changes nothing.
float from_bits(uint bits) {
    uint exponent = bits >> 10 & 31, digits = bits & 1023 | (exponent != 0 ? 1024 : 0);
    return float(digits) * asfloat(bits >> 15 << 31 | max(exponent, 1) + 102 << 23);
}

// Exactly as `quantise` codes it. A thread has 8 numbers, and 4 threads have a group.
void store<let BITS: int, let START: int>(uint64_t head, int token) {
    typedef Side<BITS, START> Own;
    for (int first = 0; first < DIM; first += 8 * THREADS) {
        int own = first + 8 * thread(), i = min(own, DIM - 8), at = token * DIM + i;
        if (BITS == 16) {
            if (own < DIM) store16(Own.codes(head, at), halves_at(i));
            continue;
        }
        float below = -INFINITY, above = -INFINITY, top = float((1 << BITS) - 1), taint = 0;
        EACH(j, 8) {
            float x = numbers[i + j];
            below = max(below, -x), above = max(above, x), taint = is_finite(x) ? taint : NAN;
        }
        below = max_among<4>(below), above = max_among<4>(above);
        uint factors = word_of(float2((above + below) / top + sum_among<4>(taint).x, below));
        float2 f = float2(from_bits(factors & 0xFFFF), from_bits(factors >> 16));
        uint2 words;
        EACH(j, 2) {
            uint4 c = uint4(clamp(nearest((four_at(i + 4 * j) + f.y) / max(f.x, 1e-30)), 0, top));
            words[j] = c.x | c.y << 8 | c.z << 16 | c.w << 24;
        }
        if (own >= DIM) continue;
        if (BITS == 8) storeAligned<8>((uint2*)Own.codes(head, at), words);
        else *(uint*)Own.codes(head, at) = words.x | words.y << 4;
        if (i % 32 == 0) *(uint*)Own.factors(head, at) = factors;
    }
}

float4 nearest(float4 x) { return spirv_asm { result:$$float4 = OpExtInst glsl450 RoundEven $x }; }

void run(int3 group) {
    Row row = Row(group.y);
    if (!row.real()) return;
    int number = group.y, head = group.x;
#if HAS_Q
    if (head < args.heads) {
        int first = (number * args.heads + head) * DIM;
        load(args.q, first);
#if HAS_Q_NORM
        normalise(args.q_norm, args.q_eps);
#endif
        rotate(row, number, 1);
        SHARED_OUT(i, DIM / 8) store16(uint64_t(args.queries + first + 8 * i), halves_at(8 * i));
        return;
    }
    head -= args.heads;
#endif
#if HAS_K
    int token = row.position() % PAGE_TOKENS, first = (number * KV_HEADS + head % KV_HEADS) * DIM;
    uint64_t at = page_at(row.session, row.position() / PAGE_TOKENS) + head % KV_HEADS * HEAD_BYTES;
#if HAS_V
    if (head >= KV_HEADS) {
        load(args.v, first);
        sync();
        store<VALUE_BITS, VALUES_AT>(at, token);
        return;
    }
#endif
    if ((token + 1) % POOLED != 0) return;
    load(args.k, first);
#if HAS_K_NORM
    normalise(args.k_norm, args.k_eps);
#endif
    rotate(row, number, POOLED);
    store<KEY_BITS, 0>(at, token / POOLED);
#endif
}
