// The instructions that the kernels use, for sm_90a. Nothing else holds assembly, so the tests
// can put an emulation in this file's place. An address in shared memory is a `u32`.
#pragma once
#define DEVICE __device__ __forceinline__
#define KERNEL(name, attributes)                                                                   \
    extern "C" __global__ attributes void name(const __grid_constant__ Arguments arguments)

extern __shared__ __align__(1024) char shared_memory[];

DEVICE u32 shared_base() { return __cvta_generic_to_shared(shared_memory); }
DEVICE int thread_index() {
    __builtin_assume(threadIdx.x < THREADS);
    return threadIdx.x;
}
DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }

// Threads and blocks

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE int from_lane(int x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE int warp_max(int x) { return __reduce_max_sync(~0u, x); }
DEVICE int warp_total(int x) { return __reduce_add_sync(~0u, x); }
DEVICE int count_bits(u32 x) { return __popc(x); }
DEVICE void sync_named(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
template <int N> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

DEVICE void barrier_init(u32 at, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u32 at) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at) : "memory");
}
DEVICE void barrier_wait(u32 at, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(at),
                 "r"(parity)
                 : "memory");
}

// Memory

// 16 bytes, or zeros unless `inside`. With a cache hint, ptxas 12 can make an illegal instruction.
DEVICE void copy_async(u32 to, const void *from, bool inside = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(inside ? 16 : 0));
}
DEVICE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void prefetch(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
// Between a thread's stores to shared memory and a `wgmma` that reads them.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Bytes that one thread asks for. They complete a barrier that expects one arrival.
DEVICE void copy_bulk(u32 to, const void *from, int bytes, u32 barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                 " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

// Constant offsets from this address then stay in the loads, and are not worked out ahead of a
// loop.
template <class T> DEVICE const T *opaque(const T *at) {
    asm("" : "+l"(at));
    __builtin_assume(__isGlobal(at));
    return at;
}

// Words that are read once, and so should not stay in the caches.
template <int N> DEVICE Words<N> load_once(const void *from) {
    constexpr u64 EVICT_FIRST = 0x12F0000000000000;  // the policy that `createpolicy` makes
    Words<N> w;
    if constexpr (N == 1)
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.b32 %0, [%1], %2;"
                     : "=r"(w[0])
                     : "l"(from), "l"(EVICT_FIRST));
    else if constexpr (N == 2)
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                     : "=r"(w[0]), "=r"(w[1])
                     : "l"(from), "l"(EVICT_FIRST));
    else
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "l"(from), "l"(EVICT_FIRST));
    return w;
}

template <int N> DEVICE Words<N> load_shared(u32 at) {
    Words<N> w;
    if constexpr (N == 1) asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w[0]) : "r"(at));
    else if constexpr (N == 2)
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(at));
    else
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "r"(at));
    return w;
}
DEVICE void store_shared(u32 at, u32 w) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(w));
}
DEVICE void store_shared(u32 at, Words<4> w) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3]));
}
DEVICE void count_shared(u32 at) { asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(at)); }
// From the shared memory of another block of the cluster.
DEVICE Words<4> load_cluster(u32 at, int rank) {
    Words<4> w;
    asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %4, %5;"
                 " ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [far]; }"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(at), "r"(rank));
    return w;
}
// Lanes 8m to 8m + 7 give the addresses of the rows of the 8 x 8 matrix m.
DEVICE Words<4> load_matrices(u32 row) {
    Words<4> w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row));
    return w;
}
DEVICE Words<4> load_transposed(u32 row) {
    Words<4> w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row));
    return w;
}
DEVICE void store_transposed(u32 row, Words<4> w) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Numbers. A pair of float16 is a `u32`.

DEVICE float as_float(u32 x) { return __uint_as_float(x); }
DEVICE u32 as_word(float x) { return __float_as_uint(x); }
DEVICE u32 pair_of(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
// An infinity becomes the largest number too.
DEVICE u32 finite_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
DEVICE float widened(half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE u32 both_low(u32 x) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(x));
    return x;
}
DEVICE u32 both_high(u32 x) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(x));
    return x;
}
// (x - zero) * scale + offset
DEVICE u32 scaled_pair(u32 x, u32 zero, u32 scale, u32 offset) {
    asm("sub.f16x2 %0, %0, %1; fma.rn.f16x2 %0, %0, %2, %3;"
        : "+&r"(x)
        : "r"(zero), "r"(scale), "r"(offset));
    return x;
}
DEVICE u32 times_pair(u32 x, u32 factor) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(x) : "r"(factor));
    return x;
}
// x & mask | rest. Left alone, ptxas makes that two instructions.
DEVICE u32 merged(u32 x, u32 mask, u32 rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(rest));
    return x;
}
DEVICE u32 pick_bytes(u32 a, u32 b, u32 places) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(places));
    return a;
}
DEVICE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float log_2(float x) { return __log2f(x); }
DEVICE float inverse_root(float x) { return rsqrtf(x); }
DEVICE float inverse(float x) { return __fdividef(1, x); }

// Tensor cores. Sums are [8 columns][4] as in `mma`: rows g and g + 8, columns 2t and 2t + 1.

DEVICE void mma(float *sums, const Words<4> &a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
// Of an 8 x 8 matrix, in which lane (g, t) has columns 2t and 2t + 1 of row g.
DEVICE u32 transposed(u32 x) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
    return x;
}
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of these registers past a `wgmma` or a wait.
template <int N> DEVICE void pin(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}
DEVICE void pin(Words<4> &a) {
    UNROLL for (int i = 0; i < 4; i++)
        asm volatile("" : "+r"(a[i])::"memory");
}

// A `wgmma` names each of its N / 2 sums. These lists grow by the sums of 16 columns.
#define SUMS(i)                                                                                    \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),    \
        "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_16 SUMS(0)
#define SUMS_32 SUMS_16, SUMS(8)
#define SUMS_48 SUMS_32, SUMS(16)
#define SUMS_64 SUMS_48, SUMS(24)
#define SUMS_96 SUMS_64, SUMS(32), SUMS(40)
#define SUMS_128 SUMS_96, SUMS(48), SUMS(56)
#define SUMS_160 SUMS_128, SUMS(64), SUMS(72)
#define SUMS_256 SUMS_160, SUMS(80), SUMS(88), SUMS(96), SUMS(104), SUMS(112), SUMS(120)
#define TEN(t)                                                                                     \
    ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FIRST_30 FIRST_10 TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_80 FIRST_60 TEN(6) TEN(7)

// sums += a [64, 16] times the matrix `b` [16, N], which is stored by its columns unless BY_ROWS.
#define WGMMA(N, names, operands, by_rows)                                                         \
    template <bool BY_ROWS> DEVICE void wgmma(float (&d)[N / 2], const Words<4> &a, u64 b) {       \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" names              \
                     "}, " operands ", 1, 1, 1, " by_rows ";"                                      \
                     : SUMS_##N                                                                    \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(BY_ROWS)));     \
    }
WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12", "%13")
WGMMA(32, FIRST_10 ",%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20", "%21")
WGMMA(48, FIRST_10 TEN(1) ",%20,%21,%22,%23", "{%24,%25,%26,%27}, %28", "%29")
WGMMA(64, FIRST_30 ",%30,%31", "{%32,%33,%34,%35}, %36", "%37")
WGMMA(96, FIRST_30 ",%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47",
      "{%48,%49,%50,%51}, %52", "%53")
WGMMA(128, FIRST_60 ",%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", "%69")
WGMMA(160, FIRST_80, "{%80,%81,%82,%83}, %84", "%85")
WGMMA(256, FIRST_80 TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127",
      "{%128,%129,%130,%131}, %132", "%133")

// The same with `a` in shared memory. Unless ADDS, it replaces the sums.
template <bool ADDS> DEVICE void wgmma_shared(float (&d)[32], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_30 ",%30,%31},"
                 " %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS_64
                 : "l"(a), "l"(b), "n"(int(ADDS)));
}
