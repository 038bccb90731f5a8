// Takes the place of `ptx.cuh`, so that the CUDA C kernels run on a CPU. A thread is a coroutine.
//
// What is asynchronous happens as late as it may, and shared memory starts out as NaNs. So a
// missing wait gives a wrong result here too.
#pragma once
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define KERNEL(name, attributes)                                                                   \
    static Arguments arguments;                                                                    \
    static void kernel();                                                                          \
    extern "C" bool launch(const void *given, int x, int y, int size, int shared) {                \
        memcpy((void *)&arguments, given, sizeof arguments);                                       \
        return emulation::launch(kernel, x, y, THREADS, size, shared);                             \
    }                                                                                              \
    static void kernel()

namespace emulation {

constexpr int STACK = 1 << 16, MOST_PENDING = 1024;

struct Barrier {
    int arrived, phase;
};
struct Copy {
    int group;
    u32 to;
    const void *from;
};
struct Product {
    int group;
    float *sums;
    int columns;
    const Words<4> *a;
    u64 a_at, b_at;
    bool by_rows, adds;
};

struct Block {
    int x, y;
    char *shared;
    Barrier named[16], warps[32];
    Words<4> lanes[32][2][32];  // what a warp's lanes show each other, in two sets by turns
};

struct Thread {
    void *place[5];
    Block *block;
    int index, turn, cluster_phase, copy_groups, copy_count, product_groups, product_count;
    bool done;
    const Barrier *awaited;
    int awaited_phase;
    Copy copies[MOST_PENDING];
    Product products[64];
};

static Thread *self;
static Block blocks[8];
static Barrier cluster;
static int block_threads, cluster_blocks, shared_size;
static void *scheduler[5];
static void (*body)();

__attribute__((noinline)) static void jump(void **to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void swap(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}
static void await(const Barrier &barrier, int phase) {
    self->awaited = &barrier, self->awaited_phase = phase;
    if (barrier.phase == phase) swap(self->place, scheduler);
    self->awaited = nullptr;
}
static int arrive(Barrier &barrier, int expected) {
    const int phase = barrier.phase;
    if (++barrier.arrived == expected) barrier.arrived = 0, barrier.phase ^= 1;
    return phase;
}
static void sync(Barrier &barrier, int expected) { await(barrier, arrive(barrier, expected)); }

static const Words<4> *exchange(Words<4> own) {
    Words<4> *lanes = self->block->lanes[self->index / 32][self->turn ^= 1];
    lanes[self->index % 32] = own;
    sync(self->block->warps[self->index / 32], 32);
    return lanes;
}

static char *shared(u32 at, u32 size, Block *block = self->block) {
    if (at % size || at + size > u32(shared_size)) abort();
    return block->shared + at;
}

static void start() {
    swap(self->place, scheduler);
    for (;;) {
        body();
        self->done = true;
        swap(self->place, scheduler);
    }
}

// False if threads wait for each other for ever.
static bool launch(void (*kernel)(), int x, int y, int threads, int size, int shared_bytes) {
    body = kernel, block_threads = threads, cluster_blocks = size, shared_size = shared_bytes;
    const int count = threads * size;
    Thread *all = (Thread *)calloc(count, sizeof(Thread));
    char *stacks = (char *)malloc(count * STACK), *memory = (char *)malloc(size * shared_bytes);
    for (int i = 0; i < count; i++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks + i * STACK, context.uc_stack.ss_size = STACK;
        makecontext(&context, start, 0);
        self = all + i;
        if (!__builtin_setjmp(scheduler)) setcontext(&context);
    }
    int left = 0;
    for (int first = 0; first < x * y && !left; first += size) {
        memset(memory, 0xFF, size * shared_bytes);
        cluster = {};
        for (int i = 0; i < size; i++)
            blocks[i] = {(first + i) % x, first / x, memory + i * shared_bytes};
        for (int i = 0; i < count; i++) {
            Thread &t = all[i];
            t.block = blocks + i / threads, t.index = i % threads;
            t.done = t.turn = t.copy_count = t.product_count = 0;
        }
        left = count;
        // A warp runs as far as it can, so that a missing barrier lets it get ahead.
        for (bool moved = true; moved;) {
            moved = false;
            for (int warp = 0; warp < count; warp += 32)
                for (bool again = true; again;) {
                    again = false;
                    for (Thread *t = all + warp; t < all + warp + 32; t++)
                        if (!t->done && !(t->awaited && t->awaited->phase == t->awaited_phase)) {
                            self = t, moved = again = true;
                            swap(scheduler, t->place);
                            left -= t->done;
                        }
                }
        }
    }
    free(all), free(stacks), free(memory);
    return !left;
}

static float floats[1 << 16];
static const bool tabled = [] {
    for (u32 bits = 0; bits < 1 << 16; bits++)
        floats[bits] = __builtin_bit_cast(_Float16, (unsigned short)bits);
    return true;
}();
static u32 narrowed(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
static float member(u32 pair, int second) { return floats[pair >> 16 * second & 0xFFFF]; }

// Element (row, k) of the operand A, from the lanes' registers.
static float operand(const Words<4> *lanes, int row, int k) {
    return member(lanes[row % 8 * 4 + k % 8 / 2][k / 8 * 2 + row / 8], k % 2);
}

// Element (i, k) of a matrix with a swizzle of 128 bytes.
static float stored(u64 descriptor, int i, int k, bool by_rows) {
    if (descriptor >> 62 != 1) abort();
    const u32 leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    u32 at = (descriptor & 0x3FFF) << 4;
    at += by_rows ? i / 64 * leading + k / 8 * stride + k % 8 * 128 + i % 64 * 2
                  : i / 8 * stride + i % 8 * 128 + k * 2;
    return floats[*(unsigned short *)shared(at ^ (at >> 7 & 7) << 4, 2)];
}

static void multiply(const Product &p) {
    const int g = self->index % 32 / 4, t = self->index % 4;
    const Words<4> *lanes = p.a ? exchange(*p.a) : nullptr;
    float a[2][16];
    for (int r = 0; r < 2; r++)
        for (int k = 0; k < 16; k++)
            a[r][k] = lanes ? operand(lanes, g + 8 * r, k)
                            : stored(p.a_at, self->index % 128 / 32 * 16 + g + 8 * r, k, false);
    for (int n = 0; n < p.columns / 4; n++) {
        float *sums = p.sums + n / 2 * 4 + n % 2;
        if (!p.adds) sums[0] = sums[2] = 0;
        for (int k = 0; k < 16; k++) {
            const float b = stored(p.b_at, n / 2 * 8 + 2 * t + n % 2, k, p.by_rows);
            sums[0] += a[0][k] * b, sums[2] += a[1][k] * b;
        }
    }
}

// Does those of a queue whose group is before `end`.
template <class T, class Action> void finish(T *queue, int &count, int end, Action action) {
    int done = 0;
    while (done < count && queue[done].group < end) action(queue[done++]);
    memmove(queue, queue + done, (count -= done) * sizeof(T));
}

}  // namespace emulation

#define SELF emulation::self
DEVICE u32 shared_base() { return 0; }
DEVICE int thread_index() { return SELF->index; }
DEVICE int block_x() { return SELF->block->x; }
DEVICE int block_y() { return SELF->block->y; }

DEVICE float as_float(u32 x) { return __builtin_bit_cast(float, x); }
DEVICE u32 as_word(float x) { return __builtin_bit_cast(u32, x); }

DEVICE void sync_named(int name, int threads) {
    emulation::sync(SELF->block->named[name], threads);
}
DEVICE void sync_block() { sync_named(0, emulation::block_threads); }
DEVICE void sync_warp() { emulation::exchange({}); }
DEVICE u32 ballot(bool vote) {
    const Words<4> *lanes = emulation::exchange({vote});
    u32 votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= lanes[lane][0] << lane;
    return votes;
}
DEVICE float shuffle_xor(float x, int lanes) {
    return as_float(emulation::exchange({as_word(x)})[SELF->index % 32 ^ lanes][0]);
}
DEVICE int from_lane(int x, int lane) { return emulation::exchange({u32(x)})[lane][0]; }
DEVICE int warp_max(int x) {
    const Words<4> *lanes = emulation::exchange({u32(x)});
    for (int lane = 0; lane < 32; lane++) x = int(lanes[lane][0]) > x ? lanes[lane][0] : x;
    return x;
}
DEVICE int warp_total(int x) {
    const Words<4> *lanes = emulation::exchange({u32(x)});
    int total = 0;
    for (int i = 0; i < 32; i++) total += lanes[i][0];
    return total;
}
DEVICE void count_shared(u32 at) { ++*(u32 *)emulation::shared(at, 4); }
DEVICE int count_bits(u32 x) { return __builtin_popcount(x); }
DEVICE void cluster_arrive() {
    using namespace emulation;
    self->cluster_phase = arrive(cluster, block_threads * cluster_blocks);
}
DEVICE void cluster_wait() { emulation::await(emulation::cluster, SELF->cluster_phase); }
DEVICE void await_inputs() {}
DEVICE void launch_dependents() {}
template <int N> DEVICE void take_registers() {}
template <int N> DEVICE void give_registers() {}

// The arrivals that it expects are in the high half of `arrived`.
DEVICE emulation::Barrier &barrier_at(u32 at) {
    return *(emulation::Barrier *)emulation::shared(at, 8);
}
DEVICE void barrier_init(u32 at, int arrivals) { barrier_at(at) = {arrivals << 16, 0}; }
DEVICE void barrier_arrive(u32 at) {
    auto &barrier = barrier_at(at);
    if ((++barrier.arrived & 0xFFFF) == barrier.arrived >> 16)
        barrier.arrived &= ~0xFFFF, barrier.phase ^= 1;
}
DEVICE void barrier_wait(u32 at, int parity) { emulation::await(barrier_at(at), parity); }

DEVICE void copy_async(u32 to, const void *from, bool inside = true) {
    if (SELF->copy_count == emulation::MOST_PENDING || u64(from) % 16) abort();
    memset(emulation::shared(to, 16), 0xFF, 16);
    SELF->copies[SELF->copy_count++] = {SELF->copy_groups, to, inside ? from : nullptr};
}
DEVICE void copies_commit() { SELF->copy_groups++; }
template <int PENDING> DEVICE void copies_wait() {
    emulation::finish(SELF->copies, SELF->copy_count, SELF->copy_groups - PENDING, [](auto copy) {
        if (copy.from) memcpy(emulation::shared(copy.to, 16), copy.from, 16);
        else memset(emulation::shared(copy.to, 16), 0, 16);
    });
}
DEVICE void prefetch(const void *from, int bytes) {
    if ((u64(from) | bytes) % 16) abort();
}
DEVICE void publish_stores() {}
DEVICE void copy_bulk(u32 to, const void *from, int bytes, u32 barrier) {
    prefetch(from, bytes);
    memcpy(emulation::shared(to + bytes - 16, 16) + 16 - bytes, from, bytes);
    barrier_arrive(barrier);
}
template <class T> DEVICE const T *opaque(const T *at) { return at; }
template <int N> DEVICE Words<N> load_once(const void *from) {
    if (u64(from) % (4 * N)) abort();
    return *(const Words<N> *)from;
}

template <int N> DEVICE Words<N> load_shared(u32 at) {
    return *(Words<N> *)emulation::shared(at, 4 * N);
}
DEVICE void store_shared(u32 at, u32 w) { *(u32 *)emulation::shared(at, 4) = w; }
DEVICE void store_shared(u32 at, Words<4> w) { *(Words<4> *)emulation::shared(at, 16) = w; }
DEVICE Words<4> load_cluster(u32 at, int rank) {
    return *(Words<4> *)emulation::shared(at, 16, emulation::blocks + rank);
}
DEVICE Words<4> load_matrices(u32 row) {
    const Words<4> *rows = emulation::exchange(load_shared<4>(row));
    Words<4> w;
    for (int m = 0; m < 4; m++) w[m] = rows[8 * m + SELF->index % 32 / 4][SELF->index % 4];
    return w;
}
DEVICE void store_transposed(u32 row, Words<4> w) {
    const Words<4> *lanes = emulation::exchange(w);
    const int m = SELF->index % 32 / 8, column = SELF->index % 8;
    for (int g = 0; g < 8; g++)
        ((unsigned short *)emulation::shared(row, 16))[g] =
            lanes[4 * g + column / 2][m] >> column % 2 * 16;
}

DEVICE u32 pair_of(float low, float high) {
    return emulation::narrowed(low) | emulation::narrowed(high) << 16;
}
DEVICE u32 finite_pair(float low, float high) {
    auto finite = [](float x) { return x > 65504 ? 65504 : x < -65504 ? -65504 : x; };
    return pair_of(finite(low), finite(high));
}
DEVICE float widened(half x) { return emulation::floats[x.bits]; }
DEVICE u32 both_low(u32 x) { return (x & 0xFFFF) * 0x10001; }
DEVICE u32 both_high(u32 x) { return (x >> 16) * 0x10001; }
__attribute__((noinline)) static u32 scaled_pair(u32 x, u32 zero, u32 scale, u32 offset) {
    using emulation::member;
    auto one = [&](int i) {
        return (member(x, i) - member(zero, i)) * member(scale, i) + member(offset, i);
    };
    return pair_of(one(0), one(1));
}
DEVICE u32 times_pair(u32 x, u32 factor) { return scaled_pair(x, 0, factor, 0); }
DEVICE u32 merged(u32 x, u32 mask, u32 rest) { return (x & mask) | rest; }
DEVICE u32 pick_bytes(u32 a, u32 b, u32 places) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= ((u64(b) << 32 | a) >> (places >> 4 * i & 7) * 8 & 255) << 8 * i;
    return picked;
}
DEVICE float power_of_2(float x) { return __builtin_exp2f(x); }
DEVICE float log_2(float x) { return __builtin_log2f(x); }
DEVICE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }
DEVICE float inverse(float x) { return 1 / x; }

__attribute__((noinline)) static void mma(float *sums, const Words<4> &a, u32 b0, u32 b1) {
    using namespace emulation;
    const int g = self->index % 32 / 4, t = self->index % 4;
    float rows[2][16];
    const Words<4> *lanes = exchange(a);
    for (int i = 0; i < 32; i++) rows[i / 16][i % 16] = operand(lanes, g + i / 16 * 8, i % 16);
    lanes = exchange({b0, b1});
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            sums[i] +=
                rows[i / 2][k] * member(lanes[(2 * t + i % 2) * 4 + k % 8 / 2][k / 8], k % 2);
}
DEVICE u32 transposed(u32 x) {
    const Words<4> *lanes = emulation::exchange({x});
    const int g = SELF->index % 32 / 4, t = SELF->index % 4;
    auto own = [&](int row) { return lanes[4 * row + g / 2][0] >> g % 2 * 16 & 0xFFFF; };
    return own(2 * t) | own(2 * t + 1) << 16;
}
DEVICE Words<4> load_transposed(u32 row) {
    Words<4> w = load_matrices(row);
    for (int m = 0; m < 4; m++) w[m] = transposed(w[m]);
    return w;
}
DEVICE void wgmma_begin() {}
DEVICE void wgmma_commit() { SELF->product_groups++; }
template <int PENDING> DEVICE void wgmma_wait() {
    emulation::finish(SELF->products, SELF->product_count, SELF->product_groups - PENDING,
                      emulation::multiply);
    sync_warp();
}
template <class T> DEVICE void pin(T &) {}
template <bool BY_ROWS, int SUMS> DEVICE void wgmma(float (&d)[SUMS], const Words<4> &a, u64 b) {
    SELF->products[SELF->product_count++] = {
        SELF->product_groups, d, 2 * SUMS, &a, 0, b, BY_ROWS, true};
}
template <bool ADDS> DEVICE void wgmma_shared(float (&d)[32], u64 a, u64 b) {
    SELF->products[SELF->product_count++] = {
        SELF->product_groups, d, 64, nullptr, a, b, false, ADDS};
}
