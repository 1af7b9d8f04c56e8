/* How a thread passes the first moments of a wait, before it sleeps.
 *
 * Offering the core is the quickest way to let a peer run. But a busy stranger keeps it for a whole time
 * slice, whereas a sleeper gets it back when woken. So offers stop for a while when they come back late.
 */
#pragma once

#include "os.h"

/* Passes a moment of a wait that is `waited` old at `now`. False if it is time to sleep instead.
 * With `crowded`, there are more ranks than cores, and spinning would only hold up a peer. */
bool backoff_step(uint64_t now, uint64_t waited, bool crowded);
