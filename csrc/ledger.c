/* Writes the records of a rank's ledger. ledger.h has the invariants.
 *
 * The static functions need the ledger's lock.
 */
#include "ledger.h"

#include <string.h>

/* A new call leaves this many records free. The more the diagnosis needs a call's record, the fewer it must
 * leave: 3/4 of them for a flag, 1/2 for a timed wait, and none for a mismatch or a wait without limit. */
#define RESERVE 128
/* Of a gap between two checks of a blocked call, only this much counts as waiting. Checks are usually 20 ms
 * apart, so a longer gap means that this process was not running, which must not time its calls out. */
#define MAX_CHECK_GAP (200 * MILLISECOND)
/* A call that has been blocked this long moves `stalled_at`, which makes the monitor look at the job. */
#define STALL_DELAY (200 * MILLISECOND)
/* "hangless" in ASCII. With it, a record of zeros fails its checksum. */
#define CHECK_SEED 0x68616e676c657373ull

static uint64_t checksum(const call *call) {
    uint64_t words[sizeof *call / 8];
    uint64_t sum = CHECK_SEED;
    memcpy(words, call, sizeof words);
    for (size_t i = 0; i < sizeof words / 8; i++) {
        sum += words[i];
    }
    return sum;
}

/* Announces a change that is about to be made. Returns the time. */
static uint64_t note_change(ledger *ledger) {
    uint64_t now = clock_now();
    STORE(ledger->header->changed_at, now);
    atomic_thread_fence(memory_order_release); /* No reader may see the change without the new time. */
    return now;
}

/* Copies what can change from the entry to its record. */
static void publish(entry *entry) {
    if (!entry->record) return;
    entry->record->status = entry->status;
    entry->record->flags = LOAD(entry->flags);
}

/* Gives the entry the next record that is not held. False if fewer than `reserve` would be left. */
static bool claim(ledger *ledger, entry *entry, uint32_t reserve) {
    if (ledger->held + reserve >= ledger->capacity) return false;
    record *record;
    do {
        record = &ledger->ring[ledger->cursor];
        ledger->cursor++;
        if (ledger->cursor == ledger->capacity) ledger->cursor = 0;
    } while (record->holds);
    STORE(record->state, STATE_EMPTY);
    atomic_thread_fence(memory_order_release); /* No reader may see the new call with the old one's state. */
    entry->record = record;
    record->call = entry->call;
    record->check = checksum(&entry->call);
    record->holds = 1;
    publish(entry);
    STORE(record->state, STATE_PENDING);
    ledger->held++;
    return true;
}

/* Tries again for a pending call that got no record when it was issued. */
static void claim_late(ledger *ledger, entry *entry, uint32_t reserve) {
    if (!entry->record && !entry->finished && claim(ledger, entry, reserve)) {
        note_change(ledger);
        ledger->header->unrecorded--; /* Last, so that the call is always either counted or recorded. */
    }
}

static void drop_hold(ledger *ledger, record *record) {
    /* It is 0 only if the file was lost, and the ring replaced by zeros (guard.h). */
    if (record->holds == 0) return;
    record->holds--;
    if (record->holds == 0) ledger->held--;
}

void ledger_init(ledger *ledger, void *mapping, uint32_t capacity) {
    *ledger = (typeof(*ledger)){
        .header = mapping,
        .ring = (record *)((char *)mapping + LEDGER_HEADER_BYTES),
        .capacity = capacity,
    };
    pthread_mutex_init(&ledger->lock, NULL);
}

void ledger_release(ledger *ledger, record *record) {
    if (!record) return;
    pthread_mutex_lock(&ledger->lock);
    drop_hold(ledger, record);
    pthread_mutex_unlock(&ledger->lock);
}

void ledger_touch(ledger *ledger) {
    pthread_mutex_lock(&ledger->lock);
    note_change(ledger);
    pthread_mutex_unlock(&ledger->lock);
}

void entry_begin(ledger *ledger, entry *entry) {
    pthread_mutex_lock(&ledger->lock);
    entry->call.id = ++ledger->next_id;
    uint64_t now = note_change(ledger);
    if (!entry->call.issued_at) entry->call.issued_at = now;
    entry->status.matched = NO_PEER;
    if (!claim(ledger, entry, RESERVE)) ledger->header->unrecorded++;
    pthread_mutex_unlock(&ledger->lock);
}

void entry_insist(ledger *ledger, entry *entry) {
    pthread_mutex_lock(&ledger->lock);
    claim_late(ledger, entry, 0);
    pthread_mutex_unlock(&ledger->lock);
}

record *entry_hold(ledger *ledger, entry *entry) {
    pthread_mutex_lock(&ledger->lock);
    record *record = entry->record;
    if (record && record->holds++ == 0) ledger->held++; /* It can be 0 for the reason in `drop_hold`. */
    pthread_mutex_unlock(&ledger->lock);
    return record;
}

void entry_flag(ledger *ledger, entry *entry, uint8_t flags) {
    /* Setting a flag again is no change, so a rank that polls in a loop does not look as if it moved. */
    if ((LOAD(entry->flags) & flags) == flags) return;
    pthread_mutex_lock(&ledger->lock);
    note_change(ledger);
    entry->flags |= flags;
    claim_late(ledger, entry, flags & FLAG_MISMATCH ? 0 : RESERVE * 3 / 4);
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
}

void entry_match(ledger *ledger, entry *entry, int32_t peer, uint64_t bytes) {
    pthread_mutex_lock(&ledger->lock);
    note_change(ledger);
    entry->status.matched = peer;
    entry->status.offered = bytes;
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
}

void entry_add_waiter(ledger *ledger, entry *entry, bool timed, int change) {
    pthread_mutex_lock(&ledger->lock);
    if (!entry->finished) {
        note_change(ledger);
        uint16_t *count = timed ? &entry->status.timed_waiters : &entry->status.waiters;
        *count += change;
        claim_late(ledger, entry, timed ? RESERVE / 2 : 0);
        publish(entry);
    }
    pthread_mutex_unlock(&ledger->lock);
}

void entry_moved(ledger *ledger, entry *entry) {
    /* The usual case needs no lock: this field is written only under `drive_lock`, or with the GIL. */
    if (!entry->status.blocked_at) return;
    pthread_mutex_lock(&ledger->lock);
    entry->status.waited = 0;
    entry->status.blocked_at = 0;
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
}

uint64_t entry_blocked(ledger *ledger, entry *entry, uint64_t now, bool *is_awaited) {
    pthread_mutex_lock(&ledger->lock);
    status *status = &entry->status;
    uint8_t flags = LOAD(entry->flags);
    /* A receive may be posted long before anyone needs it. So the timeout of a send or a receive runs only
     * while a thread without a timeout of its own, a future or a stream waits for it. */
    bool clock_runs = !is_point_to_point(&entry->call) || status->waiters || (flags & FLAG_HAS_FUTURE) ||
                      ((flags & FLAG_ON_STREAM) && status->timed_waiters);
    *is_awaited = clock_runs || status->timed_waiters || (flags & FLAG_POLLED);
    if (clock_runs && status->blocked_at) status->waited += smaller(now - status->blocked_at, MAX_CHECK_GAP);
    status->blocked_at = now;
    uint64_t waited = status->waited;
    if (waited >= STALL_DELAY) STORE(ledger->header->stalled_at, now);
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
    return waited;
}

void entry_set_blocked(ledger *ledger, entry *entry, uint64_t now, uint64_t waited) {
    pthread_mutex_lock(&ledger->lock);
    entry->status.waited = waited;
    entry->status.blocked_at = now;
    if (waited >= STALL_DELAY) STORE(ledger->header->stalled_at, now);
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
}

void entry_finish(ledger *ledger, entry *entry, enum state state) {
    pthread_mutex_lock(&ledger->lock);
    uint64_t now = note_change(ledger);
    if (!entry->status.finished_at) entry->status.finished_at = now;
    entry->status.timed_waiters = 0;
    entry->status.waiters = 0;
    entry->finished = true;
    if (entry->record) {
        publish(entry);
        STORE(entry->record->state, state);
        drop_hold(ledger, entry->record);
        entry->record = NULL;
    } else {
        ledger->header->unrecorded--;
    }
    pthread_mutex_unlock(&ledger->lock);
}
