/* What every file uses of the system: the clock, the futex, atomics and a little arithmetic.
 *
 * Times and durations are nanoseconds of the monotonic clock throughout.
 */
#pragma once

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MICROSECOND 1000ull
#define MILLISECOND 1000000ull
#define SECOND 1000000000ull
#define NEVER UINT64_MAX
#define CACHE_LINE 64

/* An acquiring load and a releasing store: whoever loads a value also sees all that was written before it
 * was stored. They do not keep a store ahead of a later load. Where that matters there is a full fence.
 * A plain assignment, `++` or `|=` on an _Atomic is sequentially consistent. */
#define LOAD(x) atomic_load_explicit(&(x), memory_order_acquire)
#define STORE(x, value) atomic_store_explicit(&(x), value, memory_order_release)

/* How many forks lie behind this process. An object that was opened at a lower depth belongs to the parent:
 * its mappings and threads do not exist here, and its locks may be held for good. */
extern unsigned fork_depth;

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

/* Rounds up to a whole number of cache lines. */
static inline uint64_t whole_lines(uint64_t bytes) { return divide_up(bytes, CACHE_LINE) * CACHE_LINE; }

static inline uint64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Tells the processor that this thread is spinning. */
static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

/* Sleeps for up to `duration` if the word still has the expected value. False if a signal handler ran. */
static inline bool futex_sleep(_Atomic uint32_t *word, uint32_t expected, uint64_t duration) {
    struct timespec limit = {(time_t)(duration / SECOND), (long)(duration % SECOND)};
    return syscall(SYS_futex, word, FUTEX_WAIT, expected, &limit, NULL, 0) == 0 || errno != EINTR;
}

/* Wakes every thread, of any process, that sleeps on the word. */
static inline void futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
