// One query token attends to records where they lie: in the pool's pages, or in the step's tail.
//
//   queries     [sessions, tokens, QUERY_HEADS, DIM], scaled
//   pool        [rows, KV_HEADS, words]
//   places      [sessions, pages]
//   tail        [sessions, rows, KV_HEADS, words]
//   bounds      [sessions, tokens, 3]: where the pool's positions end, the tail's begin, and all end
//   out_sums    [sessions, tokens, QUERY_HEADS, parts, DIM], and out_tops and out_totals without DIM
//
// A SIMD group makes one part: SPAN positions for HEADS query heads of one key head. It takes 32
// positions at a time. A lane scores one of them, and then sums its own columns of all their values.

constexpr int KEY_WORDS = side_words<KEY_BITS, DIM>();
constexpr int WORDS = KEY_WORDS + side_words<VALUE_BITS, DIM>();
constexpr int COLUMNS = DIM / 32;

const uint lane = thread_index_in_simdgroup;
const uint simd_index = simdgroup_index_in_threadgroup;
const int parts = threadgroups_per_grid.x * SIMDS;
const int part = threadgroup_position_in_grid.x * SIMDS + simd_index;
const int first_head = threadgroup_position_in_grid.y * HEADS;
const int kv_head = first_head / (QUERY_HEADS / KV_HEADS);
const int row = threadgroup_position_in_grid.z;
const int session = row / queries_shape[1];
const int stored = bounds[3 * row];
const int tail_row = session * tail_shape[1] - bounds[3 * row + 1];
const int stop = metal::min(bounds[3 * row + 2], (part + 1) * SPAN);

threadgroup float query[HEADS * DIM];
threadgroup float shares[SIMDS * HEADS * 32];
for (int i = simd_index * 32 + lane; i < HEADS * DIM; i += SIMDS * 32)
    query[i] = queries[(row * QUERY_HEADS + first_head) * DIM + i];
threadgroup_barrier(mem_flags::mem_threadgroup);

float tops[HEADS], totals[HEADS], sums[HEADS][COLUMNS];
for (int h = 0; h < HEADS; h++) {
    tops[h] = -1e30f;
    totals[h] = 0.0f;
    for (int c = 0; c < COLUMNS; c++) sums[h][c] = 0.0f;
}

for (int first = part * SPAN; first < stop; first += 32) {
    const int count = metal::min(32, stop - first);
    // The 32 positions lie in one page, which is mapped if any of them is stored.
    const int pool_row = places[session * places_shape[1] + first / PAGE] * PAGE - first / PAGE * PAGE;

    const int own = first + metal::min(int(lane), count - 1);
    const device uint* key = own < stored
        ? pool + (size_t(pool_row + own) * KV_HEADS + kv_head) * WORDS
        : tail + (size_t(tail_row + own) * KV_HEADS + kv_head) * WORDS;
    float scores[HEADS];
    for (int h = 0; h < HEADS; h++) scores[h] = 0.0f;
    for (uint group = 0; group < DIM / 32; group++) {
#pragma unroll
        for (uint i = 0; i < 32; i++) {
            const float number = side_number<KEY_BITS, DIM>(key, 32 * group + i);
            for (int h = 0; h < HEADS; h++) scores[h] += number * query[h * DIM + 32 * group + i];
        }
    }

    for (int h = 0; h < HEADS; h++) {
        const float top = metal::max(tops[h], simd_max(scores[h]));
        const float fade = metal::exp(tops[h] - top);
        const float share = int(lane) < count ? metal::exp(scores[h] - top) : 0.0f;
        shares[(simd_index * HEADS + h) * 32 + lane] = share;
        tops[h] = top;
        totals[h] = totals[h] * fade + share;
        for (int c = 0; c < COLUMNS; c++) sums[h][c] *= fade;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);

    for (int i = 0; i < count; i++) {
        const int position = first + i;
        const device uint* record = position < stored
            ? pool + (size_t(pool_row + position) * KV_HEADS + kv_head) * WORDS
            : tail + (size_t(tail_row + position) * KV_HEADS + kv_head) * WORDS;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            const float number = side_number<VALUE_BITS, DIM>(record + KEY_WORDS, lane * COLUMNS + c);
            for (int h = 0; h < HEADS; h++)
                sums[h][c] += number * shares[(simd_index * HEADS + h) * 32 + i];
        }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

for (int h = 0; h < HEADS; h++) {
    const size_t at = size_t(row * QUERY_HEADS + first_head + h) * parts + part;
    const float total = simd_sum(totals[h]);
    for (int c = 0; c < COLUMNS; c++) out_sums[at * DIM + lane * COLUMNS + c] = sums[h][c];
    if (lane == 0) {
        out_tops[at] = tops[h];
        out_totals[at] = total;
    }
}
