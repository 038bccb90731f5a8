// Runs products in every layout, and attention in every page type, on seeded numbers, and prints
// a line of results for each. It needs no Python, so it runs under an emulator.
#include <stdio.h>

#include "library.c"

enum { TOKENS = 79, WIDTH = 256, OUTPUTS = 21, HEADS = 4, DIM = 64, WINDOW = 70 };
enum { PAGE_BYTES = 1 << 16 };

static Pool *pool;
static const int32_t batch[ROW_FIELDS] = {[BATCH_COUNT] = TOKENS};
static const Rows rows = {batch, 1, TOKENS};
static const Tiling tiling = {.pieces = 2, .block = 39, .ahead = 1024};
static float x[TOKENS * WIDTH], out[TOKENS * WIDTH];
static _Alignas(64) uint8_t memory[2 * PAGE_BYTES], blocks[TOKENS * WIDTH / GROUP * BLOCK_BYTES];

#define RUN(kind, ...) mag_run(pool, &(Launch){KERNEL_##kind, &(kind){__VA_ARGS__}}, 1)

static uint32_t random_bits(void) {
    static uint32_t count;
    return mix(++count);
}

static float uniform(void) { return (int32_t)random_bits() * 0x1p-31f; }

static void print(const char *name, int variant, int rounded, int count) {
    printf("%s-%d-%d", name, variant, rounded);
    for (int i = 0; i < count; i++) printf(" %.7g", out[i]);
    puts("");
}

static Matrix matrix_of(int number, uint8_t *data, int height, int columns, bool rounded) {
    Layout layout = layouts[number];
    int64_t bytes = columns * PANEL * layout.bits / 8;
    if (layout.group) bytes = side_at(layout, columns / GROUP - 1, 2);
    return (Matrix){data, number, height, columns, bytes, rounded && layout.group};
}

static void product(int number, bool rounded) {
    static uint8_t codes[OUTPUTS * WIDTH * 4], bytes[OUTPUTS * WIDTH];
    static half halves[OUTPUTS * WIDTH];
    Layout layout = layouts[number];
    for (int i = 0; i < OUTPUTS * WIDTH; i++) {
        float value = uniform();
        halves[i] = to_half(value);
        bytes[i] = random_bits();
        if (layout.group) codes[i] = random_bits() % (1 << layout.bits);
        else if (number == FLOATS) memcpy(codes + 4 * i, &value, 4);
        else memcpy(codes + 2 * i, number == HALVES ? (void *)&halves[i] : (char *)&value + 2, 2);
    }
    const uint8_t *upper = (uint8_t *)halves, *lower = layout.two_level ? bytes : upper;
    Matrix weight = matrix_of(number, memory, OUTPUTS, WIDTH, rounded);
    RUN(Pack, weight, codes, lower, lower + 512, upper, upper + 512, 0, OUTPUTS);
    RUN(RowWise, rows, .blocks = blocks, .x = x, .width = WIDTH);
    RUN(Linear, rows, tiling, x, blocks, &(GEMM){out, weight}, 1);
    print("product", number, rounded, TOKENS * OUTPUTS);
}

static int byte_keys(void) {
    int number = 0;
    while (layouts[number].bits != 8 || !layouts[number].has_minimum) number++;
    return number;
}

static void attention(int value_bits, bool rounded) {
    static float queries[TOKENS * HEADS * DIM], keys[TOKENS * DIM];
    static const int32_t table[] = {1, 0};
    int key_layout = value_bits == 16 ? HALVES : byte_keys();
    Matrix matrix = matrix_of(key_layout, NULL, PAGE_TOKENS, DIM, rounded);
    Places places = {memory, table, 2, PAGE_BYTES};
    Pages pages = {places, matrix, 1, DIM, WINDOW, value_bits, PAGE_BYTES / 2, PAGE_BYTES / 2};
    memset(memory, 0xFF, sizeof memory);
    RUN(AppendKV, rows, pages, {0}, queries, keys, blocks, x, x + 1, x + 2, .heads = HEADS);
    RUN(Attend, rows, tiling, pages, out, NULL, queries, x, blocks, HEADS, .scale = 0.5);
    print("attention", value_bits, rounded, TOKENS * HEADS * DIM);
}

int main(void) {
    pool = mag_open(3);
    for (int i = 0; i < TOKENS * WIDTH; i++) x[i] = uniform();
    for (int rounded = 0; rounded < 2; rounded++) {
        for (int number = 0; number < sizeof layouts / sizeof *layouts; number++)
            product(number, rounded);
        for (int bits = 4; bits <= 16; bits *= 2) attention(bits, rounded);
    }
    mag_close(pool);
}
