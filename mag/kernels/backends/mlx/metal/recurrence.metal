// The delta rule, or without DELTA the selective scan, token by token with the state in registers:
//
//   state = state * decay;  write = strength * (value - state @ key if DELTA, else value)
//   state = state + outer(write, key);  out = state @ query
//
//   queries, keys       [sessions, tokens, KEY_HEADS, KEY_DIM]
//   values, out         [sessions, tokens, HEADS, VALUE_DIM]
//   decays, strengths   [sessions, tokens, HEADS]
//   state, out_state    [sessions, HEADS, VALUE_DIM, KEY_DIM]
//
// A SIMD group holds ROWS rows of a head's state, and a lane every 32nd column of them.

constexpr int COLUMNS = KEY_DIM / 32;

const uint lane = thread_index_in_simdgroup;
const int first_row = (threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * ROWS;
const int head = threadgroup_position_in_grid.y;
const int session = threadgroup_position_in_grid.z;
const int tokens = values_shape[1];
const size_t origin = (size_t(session * HEADS + head) * VALUE_DIM + first_row) * KEY_DIM + lane;

float held[ROWS][COLUMNS];
for (int r = 0; r < ROWS; r++)
    for (int c = 0; c < COLUMNS; c++) held[r][c] = state[origin + r * KEY_DIM + 32 * c];

for (int token = session * tokens; token < (session + 1) * tokens; token++) {
    const int key_at = (token * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_DIM + lane;
    const int value_at = (token * HEADS + head) * VALUE_DIM + first_row;
    const float decay = decays[token * HEADS + head];
    const float strength = strengths[token * HEADS + head];
    float key[COLUMNS], query[COLUMNS];
    for (int c = 0; c < COLUMNS; c++) {
        key[c] = keys[key_at + 32 * c];
        query[c] = queries[key_at + 32 * c];
    }
    for (int r = 0; r < ROWS; r++) {
        float recalled = 0.0f, answer = 0.0f;
        for (int c = 0; c < COLUMNS; c++) {
            held[r][c] *= decay;
            recalled += held[r][c] * key[c];
        }
        const float change = strength * (values[value_at + r] - (DELTA ? simd_sum(recalled) : 0.0f));
        for (int c = 0; c < COLUMNS; c++) {
            held[r][c] += change * key[c];
            answer += held[r][c] * query[c];
        }
        answer = simd_sum(answer);
        if (lane == 0) out[value_at + r] = answer;
    }
}

for (int r = 0; r < ROWS; r++)
    for (int c = 0; c < COLUMNS; c++) out_state[origin + r * KEY_DIM + 32 * c] = held[r][c];
