#include "backoff.h"

#include <sched.h>

#define SPIN_TIMEOUT (2 * MICROSECOND)
#define PAUSED_SPIN_TIMEOUT (25 * MICROSECOND)
#define YIELD_TIMEOUT (150 * MICROSECOND)
#define MAX_QUICK_YIELD (700 * MICROSECOND)
/* One late return may be chance. The pause grows only if the next offers come back late too. */
#define MIN_PAUSE MILLISECOND
#define MAX_PAUSE (256 * MILLISECOND)
#define MIN_QUICK_YIELDS 16

/* For the whole process. Threads may race for these, which at worst misjudges one pause. */
static _Atomic uint64_t pause_ends, pause_length, quick_yields;

static void yield_core(uint64_t now) {
    sched_yield();
    uint64_t back = clock_now(), timely = LOAD(quick_yields);
    STORE(quick_yields, back - now < MAX_QUICK_YIELD ? timely + 1 : 0);
    if (back - now < MAX_QUICK_YIELD) return;
    uint64_t length = timely < MIN_QUICK_YIELDS ? smaller(4 * LOAD(pause_length), MAX_PAUSE) : 0;
    STORE(pause_length, larger(length, MIN_PAUSE));
    STORE(pause_ends, back + LOAD(pause_length));
}

bool backoff_step(uint64_t now, uint64_t waited, bool crowded) {
    bool may_yield = now >= LOAD(pause_ends);
    if (!crowded && waited < (may_yield ? SPIN_TIMEOUT : PAUSED_SPIN_TIMEOUT)) cpu_relax();
    else if (may_yield && waited < YIELD_TIMEOUT) yield_core(now);
    else return false;
    return true;
}
