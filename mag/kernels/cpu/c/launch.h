// What Python hands to the kernels. `records.py` reads the structs from this file, so they keep
// to pointers, int64_t, double and earlier structs. A pointer to something optional may be null.
//
// The compiler's command line defines the constants of `control.py`, such as BATCH_COUNT.
#pragma once
#include <stdint.h>

// The rows of a step: `tokens` to a session, or one if `per_session`. `batch` says which are real.
typedef struct {
    const int32_t *batch;
    int64_t sessions, tokens, per_session, tentative;
} Rows;

// Tunable: items of work to a thread, rows to a pass (MAX_BLOCK at most), bytes to prefetch ahead.
typedef struct {
    int64_t pieces, block, ahead;
} Tiling;

// A packed matrix, or a stack of them. `rounded`: it multiplies activations rounded to 8 bits.
typedef struct {
    uint8_t *data;
    int64_t layout, rows, columns, panel_bytes, rounded;
} Matrix;

typedef struct {
    const float *weight;
    int64_t width;
    double eps;
} Scaling;

// `Planes` of `count` rows, which go to the matrix's rows from `first`, the start of a panel.
typedef struct {
    Matrix matrix;
    const uint8_t *codes, *scales, *minimums, *super_scales, *super_minimums;
    int64_t first, count;
} Pack;

typedef struct {
    const int32_t *plan, *sessions;
    int32_t *batch;
    int64_t rows, ahead;
} Begin;

typedef struct {
    Rows rows;
    float *out;
    Matrix table;
    const int32_t *tokens, *sessions;
    double scale;
} Embed;

// Readies the input of products: normalises it into `out`, rounds it into `blocks`, or both.
typedef struct {
    Rows rows;
    float *out;
    void *blocks;
    const float *x;
    Scaling scaling;
    int64_t width;
} Prepare;

typedef struct {
    Rows rows;
    float *out;
    const float *gate, *up;
    int64_t width;
} Swiglu;

typedef struct {
    Rows rows;
    float *out;
    const float *residual, *x, *gate;
    int64_t width;
    double scale;
} Add;

typedef struct {
    Rows rows;
    float *out;
    const float *x;
    int64_t width;
} Last;

typedef struct {
    float *out;
    Matrix weight, up;
    const float *residual, *gate;
    double scale;
} Product;

typedef struct {
    Rows rows;
    Tiling tiling;
    const float *x;
    const void *blocks;
    const Product *products;
    int64_t count;
} Linear;

typedef struct {
    Rows rows;
    int32_t *ids;
    float *weights;
    const float *logits;
    int64_t experts, active;
} Route;

// `order`, `hidden` and `hidden_blocks` are temporary, with a row for each choice of an expert.
typedef struct {
    Rows rows;
    Tiling tiling;
    float *out;
    const float *x, *weights, *residual;
    const void *blocks;
    const int32_t *ids;
    Matrix gate, up, down;
    int64_t experts, active;
    double scale;
    int32_t *order;
    float *hidden;
    void *hidden_blocks;
} Experts;

// One attention op's part of the pages. `table` has `table_width` page numbers to a slot, and
// `keys` describes one head's keys in any page.
typedef struct {
    uint8_t *data;
    const int32_t *table;
    Matrix keys;
    int64_t table_width, page_bytes, heads, dim, value_bits, key_bytes, value_bytes;
} Pages;

// Normalises and rotates q and k into `queries` (rounded too, if there are `blocks`) and the
// temporary `keys`, and then stores keys and values.
typedef struct {
    Rows rows;
    Pages pages;
    float *queries, *keys;
    void *blocks;
    const float *q, *k, *v, *frequencies;
    Scaling q_scaling, k_scaling;
    int64_t heads, pairs;
} Append;

// `partial` is temporary, [rows, heads, splits, dim + 2].
typedef struct {
    Rows rows;
    Tiling tiling;
    Pages pages;
    float *out, *partial;
    const float *queries, *gate;
    const void *blocks;
    int64_t heads, splits;
    double scale;
} Attend;

typedef struct {
    Rows rows;
    float *out, *state;
    const float *x, *weight;
    int64_t width, taps, state_floats;
} Conv;

typedef struct {
    Rows rows;
    float *out, *state;
    const float *qkv, *z, *alpha, *beta, *decay, *bias;
    Scaling scaling;
    int64_t heads, key_heads, key_dim, value_dim, tiled, state_floats;
} Delta;

// Temporary: `scores` and `candidates`, each [sessions, vocabulary].
typedef struct {
    Rows rows;
    const float *logits, *bias;
    const int32_t *plan, *tokens, *masks;
    int32_t *batch, *sessions, *seen, *drawn, *candidates;
    float *scores;
    int64_t vocabulary;
} Sample;

// `kernel` is the place of the record's type among those that `mag_kernels` names.
typedef struct {
    int64_t kernel;
    const void *record;
} Launch;
