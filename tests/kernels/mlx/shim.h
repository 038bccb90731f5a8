// As much of Metal as mag's kernels use, on a CPU. The threads of a threadgroup are coroutines,
// and each runs until it must wait for the others.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define device
#define threadgroup static

using uint = uint32_t;
using ushort = uint16_t;
using half = _Float16;
struct half2 { half x, y; };
struct uint3 { uint x, y, z; };
enum class mem_flags { mem_threadgroup };
namespace metal { using std::exp, std::max, std::min; }

template <typename To, typename From> To as_type(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

namespace shim {

constexpr uint LANES = 32, MOST_THREADS = 1024, STACK = 1 << 16;
struct Barrier { uint waiting, passes; };
struct Place { uint3 group, groups; uint simd, lane; };

static ucontext_t scheduler, contexts[MOST_THREADS];
static Barrier whole, simds[MOST_THREADS / LANES];
static float offered[2][MOST_THREADS];
static uint current, threads, running, progress;
static bool ended[MOST_THREADS];
static uint3 group, groups;
static void (*body)(void**, Place);
static void** arguments;

static void wait(Barrier& barrier, uint count) {
    uint pass = barrier.passes;
    progress++;
    if (++barrier.waiting == count) barrier = {0, pass + 1};
    while (barrier.passes == pass) swapcontext(&contexts[current], &scheduler);
}

template <typename Fold> float reduce(float value, Fold fold) {
    Barrier& barrier = simds[current / LANES];
    float* lanes = offered[barrier.passes % 2] + current / LANES * LANES;
    lanes[current % LANES] = value;
    wait(barrier, LANES);
    float result = lanes[0];
    for (uint i = 1; i < LANES; i++) result = fold(result, lanes[i]);
    return result;
}

static void start() {
    body(arguments, {group, groups, current / LANES, current % LANES});
    ended[current] = true, running--, progress++;
}

// False if some threads wait for others that never come.
static bool run_group() {
    static std::vector<char> stacks(MOST_THREADS * STACK);
    for (uint i = 0; i < threads; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = {&stacks[i * STACK], 0, STACK};
        contexts[i].uc_link = &scheduler;
        makecontext(&contexts[i], start, 0);
        ended[i] = false;
    }
    for (running = threads; running;) {
        uint before = progress;
        for (current = 0; current < threads; current++)
            if (!ended[current]) swapcontext(&scheduler, &contexts[current]);
        if (progress == before) return false;
    }
    return true;
}

static bool dispatch(decltype(body) kernel, void** buffers, uint3 count, uint size) {
    body = kernel, arguments = buffers, groups = count, threads = size;
    for (group.z = 0; group.z < count.z; group.z++)
        for (group.y = 0; group.y < count.y; group.y++)
            for (group.x = 0; group.x < count.x; group.x++)
                if (!run_group()) return false;
    return true;
}

}  // namespace shim

inline void threadgroup_barrier(mem_flags) { shim::wait(shim::whole, shim::threads); }
inline void simdgroup_barrier(mem_flags) {
    shim::wait(shim::simds[shim::current / shim::LANES], shim::LANES);
}
inline float simd_sum(float x) { return shim::reduce(x, [](float a, float b) { return a + b; }); }
inline float simd_max(float x) { return shim::reduce(x, fmaxf); }
