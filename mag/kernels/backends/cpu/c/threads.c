// The thread pool. The caller runs the launches in order, and shares out each one's items.
//
// Items are claimed one at a time, and the caller waits for items, never for threads. So a worker
// that has lost its core to another program holds up nothing but the item it has in hand.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "vector.h"

#define SPIN_NS 30000    // covers the gap between two launches
#define YIELD_NS 500000  // covers the gap between two steps
#define STACK_BYTES (1 << 20)

typedef void Task(const void *context, int64_t item, int thread);

typedef struct {
    pthread_cond_t changed;
    atomic_int sleepers;
} Bell;

typedef struct {
    _Alignas(64) _Atomic uint64_t tickets;  // items << 32 | the next one to claim
    Task *task;
    const void *context;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) atomic_bool closing;
    atomic_int numbered;
    int threads;  // with the caller, which is number 0
    pthread_mutex_t lock;
    Bell work, done;
    pthread_t *workers;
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

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

INLINE bool unclaimed(uint64_t tickets) { return (uint32_t)tickets < tickets >> 32; }
static bool has_work(Pool *pool) { return unclaimed(pool->tickets) || pool->closing; }
static bool is_done(Pool *pool) { return !pool->unfinished; }

// Spin, then yield, then sleep.
INLINE void wait_until(Pool *pool, bool ready(Pool *), Bell *bell) {
    if (ready(pool)) return;
    for (int64_t start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 32; i++, relax())
            if (ready(pool)) return;
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    bell->sleepers++;
    while (!ready(pool)) pthread_cond_wait(&bell->changed, &pool->lock);
    bell->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void ring(Pool *pool, Bell *bell) {
    if (!bell->sleepers) return;
    pthread_mutex_lock(&pool->lock);  // a sleeper is now either waiting or yet to look
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&bell->changed);
}

// `task` and `context` are read only with a valid ticket, which keeps them from changing.
static void take_items(Pool *pool, int thread) {
    int64_t finished = 0;
    for (uint64_t ticket; unclaimed(ticket = pool->tickets++); finished++)
        pool->task(pool->context, (uint32_t)ticket, thread);
    if (finished && !(pool->unfinished -= finished)) ring(pool, &pool->done);
}

static void *work(void *argument) {
    Pool *pool = argument;
    int thread = ++pool->numbered;
    flush_denormals();
    while (!pool->closing) {
        take_items(pool, thread);
        wait_until(pool, has_work, &pool->work);
    }
    return NULL;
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
Pool *mag_open(int threads) {
    Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
    pthread_t *workers = calloc(threads, sizeof(pthread_t));
    if (!pool || !workers) {
        free(pool);
        free(workers);
        return NULL;
    }
    *pool = (Pool){.threads = 1, .workers = workers};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work.changed, NULL);
    pthread_cond_init(&pool->done.changed, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->threads < threads &&
           !pthread_create(&workers[pool->threads], &attributes, work, pool))
        pool->threads++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return pool;
}

void mag_close(Pool *pool) {
    pool->closing = true;
    ring(pool, &pool->work);
    for (int thread = 1; thread < pool->threads; thread++)
        pthread_join(pool->workers[thread], NULL);
    pthread_cond_destroy(&pool->work.changed);
    pthread_cond_destroy(&pool->done.changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool->workers);
    free(pool);
}
