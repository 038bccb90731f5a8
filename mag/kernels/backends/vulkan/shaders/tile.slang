// A workgroup's product of [ROWS, 64] and [64, 64] in float16, summed in float32: on cooperative
// matrices of FRAGMENT_M x FRAGMENT_N x FRAGMENT_K, or else in plain arithmetic.
//
// `arena` holds the left side and TILES right sides, as rows of 8 pieces of 8 halves. Between
// products, it holds one tile's sums.
#define SIDE 64
#define SUM_STRIDE 17

groupshared uint4 arena[MOST(9 * (ROWS + TILES * SIDE), SUM_STRIDE * ROWS)];

int left_at(int row, int piece) { return row * 9 + piece; }
float4 sum_at(int row, int four) { return asfloat(arena[row * SUM_STRIDE + four]); }

#if FRAGMENT_M
using namespace linalg;
typedef CoopMat<half, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_K, CoopMatMatrixUse.MatrixA> Left;
typedef CoopMat<half, MemoryScope.Subgroup, FRAGMENT_K, FRAGMENT_N, CoopMatMatrixUse.MatrixB> Right;
typedef CoopMat<float, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_N,
                CoopMatMatrixUse.MatrixAccumulator> Sums;
#define BY_ROW CoopMatMatrixLayout.RowMajor
#define DOWN (ROWS / FRAGMENT_M / (SUBGROUPS / SUBGROUPS_ACROSS))  // fragments of a subgroup
#define ACROSS (SIDE / FRAGMENT_N / SUBGROUPS_ACROSS)
#define FACTOR_PIECES (FRAGMENT_N / 4)

int right_at(int tile, int row, int piece) { return 9 * (ROWS + tile * SIDE + row) + piece; }
#else
#define DOWN (ROWS * 16 / THREADS)  // rows of a thread, which has 4 columns
#define FACTOR_PIECES 1

// Skewed so that threads, which are 4 rows apart, meet different banks.
int right_at(int tile, int row, int piece) {
    return 9 * (ROWS + tile * SIDE) + row * 8 + row / 4 + piece;
}
#endif

#if RESCALES
groupshared uint4 factors[ROWS * FACTOR_PIECES];

void set_factor(int row, float factor) {
    EACH(i, FACTOR_PIECES) factors[row * FACTOR_PIECES + i] = asuint(factor);
}
#endif

// In `add`, a row of the right side is a column of the result. In `add_by_depth` it is a step of
// the sum.
struct Tile {
#if FRAGMENT_M
    Sums sums[DOWN][ACROSS];

    __init() { EACH(i, DOWN) EACH(j, ACROSS) sums[i][j] = Sums(0.0); }

    static int row(int i) { return (subgroup() / SUBGROUPS_ACROSS * DOWN + i) * FRAGMENT_M; }
    static int column(int j) { return (subgroup() % SUBGROUPS_ACROSS * ACROSS + j) * FRAGMENT_N; }

    [mutating] void multiply(int depth, Right right[ACROSS]) {
        EACH(i, DOWN) {
            Left left = Left.Load<BY_ROW>(arena, left_at(row(i), depth / 8), 9);
            EACH(j, ACROSS) sums[i][j] = coopMatMulAdd<float, false>(left, right[j], sums[i][j]);
        }
    }

    [mutating] void add(int tile) {
        for (int depth = 0; depth < SIDE; depth += FRAGMENT_K) {
            Right right[ACROSS];
            EACH(j, ACROSS)
                right[j] = Right.Load<CoopMatMatrixLayout.ColumnMajor>(
                    arena, right_at(tile, column(j), depth / 8), 9);
            multiply(depth, right);
        }
    }

#if RESCALES
    [mutating] void add_by_depth() {
        EACH(i, DOWN) {
            Sums factor = Sums.Load<BY_ROW>(factors, row(i) * FACTOR_PIECES, FACTOR_PIECES);
            EACH(j, ACROSS) sums[i][j] = sums[i][j] * factor;
        }
        for (int depth = 0; depth < SIDE; depth += FRAGMENT_K) {
            Right right[ACROSS];
            EACH(j, ACROSS)
                right[j] = Right.Load<BY_ROW>(arena, right_at(0, depth, column(j) / 8), 9);
            multiply(depth, right);
        }
    }
#endif

    void store() {
        EACH(i, DOWN) EACH(j, ACROSS)
            sums[i][j].Store<BY_ROW>(arena, row(i) * SUM_STRIDE + column(j) / 4, SUM_STRIDE);
    }
#else
    float4 sums[DOWN];

    __init() { EACH(i, DOWN) sums[i] = 0; }

    static int row(int i) { return thread() / 16 + i * (THREADS / 16); }

    [mutating] void add(int tile) {
        for (int piece = 0; piece < 8; piece++) {
            Eight right[4];
            EACH(j, 4) right[j] = Eight(arena[right_at(tile, thread() % 16 * 4 + j, piece)]);
            EACH(i, DOWN) {
                Eight left = Eight(arena[left_at(row(i), piece)]);
                EACH(j, 4)
                    sums[i][j] += dot(left.low, right[j].low) + dot(left.high, right[j].high);
            }
        }
    }

#if RESCALES
    [mutating] void add_by_depth() {
        EACH(i, DOWN) sums[i] *= asfloat(factors[row(i)].x);
        for (int piece = 0; piece < 8; piece++) {
            float4 right[8];
            EACH(k, 8) {
                uint4 both = arena[right_at(0, 8 * piece + k, thread() % 16 / 2)];
                right[k] = halves_of(thread() % 2 == 0 ? both.xy : both.zw);
            }
            EACH(i, DOWN) {
                Eight left = Eight(arena[left_at(row(i), piece)]);
                EACH(k, 4) sums[i] += left.low[k] * right[k] + left.high[k] * right[4 + k];
            }
        }
    }
#endif

    void store() { EACH(i, DOWN) arena[row(i) * SUM_STRIDE + thread() % 16] = asuint(sums[i]); }
#endif

    // Makes the sums readable by `sum_at`, in place of the sides.
    void publish() {
        sync();
        store();
        sync();
    }
}
