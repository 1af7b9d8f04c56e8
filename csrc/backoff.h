/* What a thread does in the first moments of a wait: it spins, then yields its core, and only then sleeps.
 *
 * Yielding is the quickest way to let a peer on the same core run. But a busy, unrelated program keeps the
 * core for a whole time slice, whereas a sleeper gets it back as soon as it is woken. So yielding is paused
 * for a while when yields are slow to return. And while yields let other threads run, a wait does not spin.
 */
#pragma once

#include "os.h"

/* Spins or yields once, in a wait that has lasted for `waited`. False if it is time to sleep instead.
 * With `crowded` there are more ranks than cores, and spinning would only hold up a peer. */
bool backoff_step(uint64_t now, uint64_t waited, bool crowded);
