// What the thread pool needs of Linux and macOS. threads_windows.h has the same names.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define EXPORT

typedef pthread_t Thread;
typedef void *ThreadResult;
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;

INLINE void begin_lock(Lock *lock) { pthread_mutex_init(lock, NULL); }
INLINE void end_lock(Lock *lock) { pthread_mutex_destroy(lock); }
INLINE void acquire(Lock *lock) { pthread_mutex_lock(lock); }
INLINE void release(Lock *lock) { pthread_mutex_unlock(lock); }

INLINE void begin_condition(Condition *condition) { pthread_cond_init(condition, NULL); }
INLINE void end_condition(Condition *condition) { pthread_cond_destroy(condition); }
INLINE void sleep_on(Condition *condition, Lock *lock) { pthread_cond_wait(condition, lock); }
INLINE void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

INLINE void *allocate_aligned(size_t to, size_t size) { return aligned_alloc(to, size); }
INLINE void free_aligned(void *memory) { free(memory); }

INLINE void yield_core(void) { sched_yield(); }
INLINE void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); }

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static bool start_thread(Thread *thread, ThreadResult run(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = !pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

INLINE void join_thread(Thread thread) { pthread_join(thread, NULL); }
