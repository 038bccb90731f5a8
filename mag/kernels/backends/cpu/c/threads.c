// The thread pool. The caller runs the launches in order, and shares out each one's items.
//
// Items are claimed one at a time, and the caller waits for items, never for threads. So a worker
// that has lost its core to another program holds up nothing but the item it has in hand.
#include <stdatomic.h>
#include <stdlib.h>

#include "vector.h"

#define STACK_BYTES (1 << 20)
#ifdef _WIN32
#include "threads_windows.h"
#else
#include "threads_posix.h"
#endif

#define SPIN_NS 30000    // covers the gap between two launches
#define YIELD_NS 500000  // covers the gap between two steps

typedef void Task(const void *context, int64_t item, int thread);

typedef struct {
    Condition changed;
    atomic_int sleepers;
} Bell;

typedef struct {
    _Alignas(64) _Atomic uint64_t tickets;  // items << 32 | the next one to claim
    Task *task;
    const void *context;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) atomic_bool closing, wakeful;  // the second keeps threads from going to sleep
    atomic_int numbered;
    int threads;  // with the caller, which is number 0
    Lock lock;
    Bell work, done;
    Thread *workers;
} Pool;

INLINE void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Denormals cost some x86 cores a hundred cycles each, and decaying state is full of them.
#if defined(__x86_64__)
INLINE void set_float_mode(uint32_t mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}
INLINE uint32_t flush_denormals(void) {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    set_float_mode(mode | 0x8040);
    return mode;
}
#else
INLINE void set_float_mode(uint32_t mode) { (void)mode; }
INLINE uint32_t flush_denormals(void) { return 0; }
#endif

INLINE bool unclaimed(uint64_t tickets) { return (uint32_t)tickets < tickets >> 32; }
static bool has_work(Pool *pool) { return unclaimed(pool->tickets) || pool->closing; }
static bool is_done(Pool *pool) { return !pool->unfinished; }

// Spin, then yield, then sleep.
INLINE void wait_until(Pool *pool, bool ready(Pool *), Bell *bell) {
    if (ready(pool)) return;
    const int64_t start = now_ns();
    for (int64_t waited = 0; waited < YIELD_NS || pool->wakeful; waited = now_ns() - start) {
        for (int i = 0; i < 32; i++, relax())
            if (ready(pool)) return;
        if (waited > SPIN_NS) yield_core();
    }
    acquire(&pool->lock);
    bell->sleepers++;
    while (!ready(pool)) sleep_on(&bell->changed, &pool->lock);
    bell->sleepers--;
    release(&pool->lock);
}

static void ring(Pool *pool, Bell *bell) {
    if (!bell->sleepers) return;
    acquire(&pool->lock);  // a sleeper is now either waiting or yet to look
    release(&pool->lock);
    wake_all(&bell->changed);
}

// `task` and `context` are read only with a valid ticket, which keeps them from changing.
static void take_items(Pool *pool, int thread) {
    int64_t finished = 0;
    for (uint64_t ticket; unclaimed(ticket = pool->tickets++); finished++)
        pool->task(pool->context, (uint32_t)ticket, thread);
    if (finished && !(pool->unfinished -= finished)) ring(pool, &pool->done);
}

static ThreadResult work(void *argument) {
    Pool *pool = argument;
    int thread = ++pool->numbered;
    flush_denormals();
    while (!pool->closing) {
        take_items(pool, thread);
        wait_until(pool, has_work, &pool->work);
    }
    return 0;
}

static void parallel(Pool *pool, int64_t items, Task *task, const void *context) {
    if (items < 2 || pool->threads == 1) {
        for (int64_t item = 0; item < items; item++) task(context, item, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->unfinished = items;
    pool->tickets = (uint64_t)items << 32;
    ring(pool, &pool->work);
    take_items(pool, 0);
    wait_until(pool, is_done, &pool->done);
}

// Has fewer threads than asked for if the system refuses some. Null if it is out of memory.
EXPORT Pool *mag_open(int threads) {
    Pool *pool = allocate_aligned(_Alignof(Pool), sizeof(Pool));
    Thread *workers = calloc(threads, sizeof(Thread));
    if (!pool || !workers) {
        free_aligned(pool);
        free(workers);
        return NULL;
    }
    *pool = (Pool){.threads = 1, .workers = workers};
    begin_lock(&pool->lock);
    begin_condition(&pool->work.changed);
    begin_condition(&pool->done.changed);
    while (pool->threads < threads && start_thread(&workers[pool->threads], work, pool))
        pool->threads++;
    return pool;
}

EXPORT void mag_close(Pool *pool) {
    pool->closing = true;
    ring(pool, &pool->work);
    for (int thread = 1; thread < pool->threads; thread++) join_thread(pool->workers[thread]);
    end_condition(&pool->work.changed);
    end_condition(&pool->done.changed);
    end_lock(&pool->lock);
    free(pool->workers);
    free_aligned(pool);
}
