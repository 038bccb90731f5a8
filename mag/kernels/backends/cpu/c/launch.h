// What Python hands to the kernels. `records.py` reads the structs from this file, so they keep
// to pointers, int64_t, double and earlier structs. A pointer to something optional may be null.
//
// The compiler's command line defines the constants of `control.py`, such as BATCH_COUNT, and the
// numbers of an expression's functions, such as FUNCTION_ADD.
#pragma once
#include <stdint.h>

// The rows of a step: `tokens` to a session, or one if `per_session`. `batch` says which are real.
// If `packed`, the sessions have `tokens` rows between them.
typedef struct {
    const int32_t *batch;
    int64_t sessions, tokens, per_session, verify, packed;
} Rows;

// Tunable: items of work to a thread, rows to a pass (MAX_BLOCK at most), bytes to prefetch ahead.
typedef struct {
    int64_t pieces, block, ahead;
} Tiling;

// A packed matrix, or a stack of them. `rounded`: it multiplies activations rounded to 8 bits.
typedef struct {
    uint8_t *data;
    int64_t layout, rows, columns, panel_bytes, rounded;
    const uint32_t *codebook;
} Matrix;

typedef struct {
    const float *weight;
    int64_t width, run;
    double eps;
} RMSNorm;

// What fills a register of a `Formula`. `data` is null for the result of a `function` of the
// registers `first` and `second`, and for a `number`. It repeats along a row with its `period`,
// unless that is 0. A `uniform` register has one number for all of a run's columns.
typedef struct {
    const float *data;
    int64_t row_stride, period, function, first, second, uniform;
    double number;
} Register;

// As `Code` of `ir/ops/formula.py`, for `count` registers. The first two are not listed.
typedef struct {
    const Register *registers;
    const int64_t *results;
    int64_t count, result_count, run;
} Formula;

// A `QuantizedTensor` of `count` rows, for the matrix's rows from `first`, the start of a panel.
typedef struct {
    Matrix matrix;
    const uint8_t *codes, *scales, *minimums, *super_scales, *super_minimums;
    int64_t first, count;
} Pack;

typedef struct {
    const int32_t *plan, *sessions;
    int32_t *batch;
    int64_t rows, ahead;
} PrepareBatch;

// `sessions` is null where `tokens` cannot hold PREVIOUS.
typedef struct {
    Rows rows;
    float *out;
    Matrix table;
    const int32_t *tokens, *sessions;
    double scale;
} Embedding;

// Writes each result of a formula, if it has any. Then rounds `x` into `blocks`, if there are any.
typedef struct {
    Rows rows;
    Formula formula;
    float **outs;
    void *blocks;
    const float *x;
    int64_t width;
} RowWise;

typedef struct {
    Rows rows;
    float *out;
    const float *x, *base, *change;
    int64_t width, taps, groups;
} DynamicConv;

// `count` columns of each row. The pointers are to the first of them.
typedef struct {
    Rows rows;
    float *out;
    const float *x;
    int64_t out_width, width, count;
} Copy;

// A negative `row` stands for each session's last.
typedef struct {
    Rows rows;
    float *out;
    const float *x;
    int64_t width, row;
} GatherRow;

typedef struct {
    float *out;
    Matrix weight, up;
    Formula epilogue;
} GEMM;

typedef struct {
    Rows rows;
    Tiling tiling;
    const float *x;
    const void *blocks;
    const GEMM *gemms;
    int64_t count;
} Linear;

typedef struct {
    Rows rows;
    int32_t *ids;
    float *weights;
    const float *logits, *bias, *gains;
    int64_t experts, active, sigmoid;
    double scale, eps;
} TopKRouter;

typedef struct {
    Rows rows;
    int32_t *out;
    const float *logits, *bonus;
    int64_t width, among;
} Argmax;

// `weight`, `up` and `activation` make `hidden`, as in a `GEMM`. That, `order` and
// `hidden_blocks` are temporary, with a row for each choice of an expert.
typedef struct {
    Rows rows;
    Tiling tiling;
    float *out;
    const float *x, *weights, *bias;
    const void *blocks;
    const int32_t *ids;
    Matrix weight, up, down;
    Formula activation, epilogue;
    int64_t experts, active;
    int32_t *order;
    float *hidden;
    void *hidden_blocks;
} Experts;

// A quantised stack as the GPU has it; see tiles.c. Offsets count words.
typedef struct {
    const uint8_t *data;
    const uint32_t *codebook;
    int64_t layout, rows, columns, stride, high_at, scales_at, super_at;
} TiledMatrix;

// As `Experts`. Each expert's matrices are `blob_bytes` after the last one's.
typedef struct {
    TiledMatrix weight, up, down;
    Formula activation;
    int64_t experts, active, blob_bytes;
} TiledExperts;

// Where a store's pages are. With a `table`, that has the numbers of `pages` pages for each slot.
// Without, each slot (or row of the step) has a ring of so many, `stride` bytes after the last.
typedef struct {
    uint8_t *data;
    const int32_t *table;
    int64_t pages, page_bytes, stride, by_row;
} Places;

// A store. `keys` describes one head's keys in any page.
typedef struct {
    Places places;
    Matrix keys;
    int64_t heads, dim, window, value_bits, key_bytes, value_bytes, by_token, pooled;
} Pages;

// Normalises and rotates q and k into `queries` (rounded too, if there are `blocks`) and the
// temporary `keys`, and then stores keys and values. Any of q, k and v may be missing.
// If `pages` are a stage, `lasting` is the ring that they are filled from and saved to.
typedef struct {
    Rows rows;
    Pages pages;
    Places lasting;
    float *queries, *keys;
    void *blocks;
    const float *q, *k, *v, *frequencies, *positions;
    const int32_t *sessions;
    RMSNorm q_norm, k_norm;
    int64_t heads, pairs;
} AppendKV;

// A context is cut into about `splits` parts at most, and never more than `room`, if there is the
// temporary `partial`, [rows, heads, room, dim + 2].
typedef struct {
    Rows rows;
    Tiling tiling;
    Pages pages;
    float *out, *partial;
    const float *queries, *gate, *sinks;
    const void *blocks;
    int64_t heads, splits, room, sees_step, sees_past;
    double scale;
} Attend;

typedef struct {
    Rows rows;
    float *out, *state;
    const float *x, *weight, *bias, *gate;
    int64_t width, taps, dilation, silu, state_floats;
} ShortConv;

typedef struct {
    Rows rows;
    float *out, *state;
    const float *qkv, *z, *alpha, *beta, *decay, *bias;
    RMSNorm norm;
    int64_t heads, key_heads, key_dim, value_dim, tiled, sigmoid_gate, state_floats;
} GatedDeltaRule;

typedef struct {
    Rows rows;
    float *out, *state;
    const float *xbc, *z, *step, *decay, *bias, *skip;
    int64_t heads, groups, state_dim, head_dim, state_floats;
} SelectiveScan;

// Temporary: `scores` and `candidates`, each [sessions, vocabulary].
typedef struct {
    Rows rows;
    const float *logits, *bias;
    const int32_t *plan, *tokens, *masks;
    int32_t *batch, *sessions, *seen, *sampled, *candidates;
    float *scores;
    int64_t vocabulary;
} Sample;

// `kernel` is the place of the record's type among those that `mag_kernels` names.
typedef struct {
    int64_t kernel;
    const void *record;
} Launch;
