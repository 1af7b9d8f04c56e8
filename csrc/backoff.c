#include "backoff.h"

#include <sched.h>

#define SPIN (2 * MICROSECOND)
#define SPIN_WITHOUT_OFFERS (25 * MICROSECOND)
#define OFFER (150 * MICROSECOND)
#define LATE (700 * MICROSECOND)
/* One late return may be chance. The pause grows only if the next offers come back late too. */
#define SHORTEST_PAUSE MILLISECOND
#define LONGEST_PAUSE (256 * MILLISECOND)
#define AGAIN_WITHIN 16

/* For the whole process. Threads may race for these, which at worst misjudges one pause. */
static _Atomic uint64_t pause_ends, pause_length, timely_offers;

static void offer_core(uint64_t now) {
    sched_yield();
    uint64_t back = clock_now(), timely = LOAD(timely_offers);
    STORE(timely_offers, back - now < LATE ? timely + 1 : 0);
    if (back - now < LATE) return;
    uint64_t length = timely < AGAIN_WITHIN ? smaller(4 * LOAD(pause_length), LONGEST_PAUSE) : 0;
    STORE(pause_length, larger(length, SHORTEST_PAUSE));
    STORE(pause_ends, back + LOAD(pause_length));
}

bool linger(uint64_t now, uint64_t waited, bool crowded) {
    bool offers = now >= LOAD(pause_ends);
    if (!crowded && waited < (offers ? SPIN : SPIN_WITHOUT_OFFERS)) cpu_relax();
    else if (offers && waited < OFFER) offer_core(now);
    else return false;
    return true;
}
