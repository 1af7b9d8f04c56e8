/* Chooses how a rank writes data that one other rank will read: through the caches, or past them.
 *
 * - Between cores that share a cache, ordinary stores are faster.
 * - Between cores that do not, fetching a line from the other's cache can take three times as long as
 *   fetching it from memory. Streaming stores, which go straight to memory, are then faster.
 *
 * Which case holds changes as ranks move between cores, and a virtual machine is not told. So it is measured.
 * The writer times each large *piece*, and sends that time with it. The reader adds its own time, and keeps
 * the choice in their channel. Now and then the writer makes a *trial*: it writes one piece the other way.
 *
 * The choice changes only the speed. Everything here runs under `drive_lock`.
 */
#pragma once

#include "segment.h"
#include "view.h"

/* What one rank remembers of the pieces that it has exchanged with another. */
typedef struct {
    unsigned since_trial; /* As the writer: how many pieces it has written since the last trial. */
    unsigned trials_won;  /* As the reader: how many trials in a row were faster. */
    /* As the reader: what the last piece that was no trial took for each KiB, or 0. Small pieces cost more,
     * so there is one figure for each power of two of the size. */
    uint32_t usual_costs[64];
} store_history;

/* Copies a range of the view to shared memory, for the channel's reader. */
write_report stores_write(store_history *, channel *, const view *, size_t offset, size_t bytes, char *to);
/* Call these two around the reading of a piece. */
static inline uint64_t stores_begin_read(write_report report) { return report.duration ? clock_now() : 0; }
void stores_end_read(store_history *, channel *, write_report, size_t bytes, uint64_t began);
