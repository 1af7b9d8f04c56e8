/* Spinning and yielding before a sleep. backoff.h describes it. */
#include "backoff.h"

#include <sched.h>

/* A wait spins this long before it yields: enough for a peer that is running to come through Python to its
 * next call. A yield is a system call, which would delay the answer. */
#define SPIN_TIMEOUT (8 * MICROSECOND)
/* While yielding is paused it spins longer, since the next stage is then a sleep, which costs more. */
#define PAUSED_SPIN_TIMEOUT (25 * MICROSECOND)
/* A wait that has lasted this long sleeps. Being woken then adds little to it. */
#define YIELD_TIMEOUT (150 * MICROSECOND)
/* A yield that takes this long has let another thread run, perhaps the very peer that is awaited. */
#define MAX_IDLE_YIELD (3 * MICROSECOND)
/* While the core is shared, one wait in so long a time sleeps at once. */
#define MOVE_INTERVAL (500 * MICROSECOND)
/* A yield that takes this long has given a time slice away, and starts a pause. */
#define MAX_QUICK_YIELD (700 * MICROSECOND)
/* One slow yield may be chance, so the first pause is short. A pause is four times the last one, up to the
 * limit, if fewer than MIN_QUICK_YIELDS quick yields came between the two. */
#define MIN_PAUSE MILLISECOND
#define MAX_PAUSE (256 * MILLISECOND)
#define MIN_QUICK_YIELDS 16

/* These are shared by the whole process, with no lock. A race at worst misjudges one pause. */
static _Atomic uint64_t pause_ends;
static _Atomic uint64_t pause_length;
static _Atomic uint64_t next_move_at;
static _Atomic uint64_t quick_yields; /* In a row. */
static _Atomic bool is_core_shared;   /* The last yield let another thread run, which a spin would hold up. */

static void yield_core(uint64_t now) {
    sched_yield();
    uint64_t back = clock_now();
    STORE(is_core_shared, back - now >= MAX_IDLE_YIELD);
    uint64_t quick = LOAD(quick_yields);
    STORE(quick_yields, back - now < MAX_QUICK_YIELD ? quick + 1 : 0);
    if (back - now < MAX_QUICK_YIELD) return;
    uint64_t length = quick < MIN_QUICK_YIELDS ? smaller(4 * LOAD(pause_length), MAX_PAUSE) : 0;
    STORE(pause_length, larger(length, MIN_PAUSE));
    STORE(pause_ends, back + LOAD(pause_length));
}

bool backoff_step(uint64_t now, uint64_t waited, bool crowded) {
    /* Two ranks that yield to each other can stay on one core for many milliseconds while another is idle.
     * The kernel moves a sleeper to an idle core as it wakes it. */
    if (!crowded && LOAD(is_core_shared) && now >= LOAD(next_move_at)) {
        STORE(next_move_at, now + MOVE_INTERVAL);
        return false;
    }
    bool may_yield = now >= LOAD(pause_ends);
    uint64_t spin_timeout = !may_yield ? PAUSED_SPIN_TIMEOUT : LOAD(is_core_shared) ? 0 : SPIN_TIMEOUT;
    if (!crowded && waited < spin_timeout) {
        cpu_relax();
    } else if (may_yield && waited < YIELD_TIMEOUT) {
        yield_core(now);
    } else {
        return false;
    }
    return true;
}
