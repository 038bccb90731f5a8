// What the thread pool needs of Windows. The calls are declared here, since <windows.h> would take
// thousands of names from the kernels, which are all in one translation unit with this.
#include <malloc.h>
#include <process.h>

#define EXPORT __declspec(dllexport)
#define IMPORT __declspec(dllimport)
#define FOR_EVER 0xFFFFFFFF
#define ONLY_RESERVE_STACK 0x10000  // STACK_SIZE_PARAM_IS_A_RESERVATION

typedef void *Thread;
typedef unsigned ThreadResult;
typedef struct { void *state; } Lock;       // SRWLOCK
typedef struct { void *state; } Condition;  // CONDITION_VARIABLE

IMPORT void AcquireSRWLockExclusive(Lock *);
IMPORT void ReleaseSRWLockExclusive(Lock *);
IMPORT int SleepConditionVariableSRW(Condition *, Lock *, uint32_t milliseconds, uint32_t flags);
IMPORT void WakeAllConditionVariable(Condition *);
IMPORT int SwitchToThread(void);
IMPORT void Sleep(uint32_t milliseconds);
IMPORT int QueryPerformanceCounter(int64_t *);
IMPORT int QueryPerformanceFrequency(int64_t *);
IMPORT uint32_t WaitForSingleObject(void *, uint32_t milliseconds);
IMPORT int CloseHandle(void *);

INLINE void begin_lock(Lock *lock) { lock->state = NULL; }
INLINE void end_lock(Lock *lock) { (void)lock; }
INLINE void acquire(Lock *lock) { AcquireSRWLockExclusive(lock); }
INLINE void release(Lock *lock) { ReleaseSRWLockExclusive(lock); }

INLINE void begin_condition(Condition *condition) { condition->state = NULL; }
INLINE void end_condition(Condition *condition) { (void)condition; }
INLINE void sleep_on(Condition *condition, Lock *lock) {
    SleepConditionVariableSRW(condition, lock, FOR_EVER, 0);
}
INLINE void wake_all(Condition *condition) { WakeAllConditionVariable(condition); }

INLINE void *allocate_aligned(size_t to, size_t size) { return _aligned_malloc(size, to); }
INLINE void free_aligned(void *memory) { _aligned_free(memory); }

INLINE void yield_core(void) { SwitchToThread(); }
INLINE void nap(void) { Sleep(1); }

static int64_t now_ns(void) {
    int64_t ticks, a_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&a_second);
    return ticks / a_second * 1000000000 + ticks % a_second * 1000000000 / a_second;
}

static bool start_thread(Thread *thread, ThreadResult run(void *), void *argument) {
    *thread = (Thread)_beginthreadex(NULL, STACK_BYTES, run, argument, ONLY_RESERVE_STACK, NULL);
    return *thread;
}

static void join_thread(Thread thread) {
    WaitForSingleObject(thread, FOR_EVER);
    CloseHandle(thread);
}
