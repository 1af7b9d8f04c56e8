#include "ledger.h"

#include <string.h>

/* Records kept free. The more a call is needed, the deeper into them it may reach. */
#define RESERVE 128
/* A longer gap between two looks means that this process was not running, and does not count. */
#define MAX_CHECK_GAP (200 * MILLISECOND)
/* From here on a wait is worth the monitor's attention. */
#define STALL_DELAY (200 * MILLISECOND)
#define CHECK_SEED 0x68616e676c657373ull

static uint64_t checksum(const call *call) {
    uint64_t words[sizeof *call / 8], sum = CHECK_SEED;
    memcpy(words, call, sizeof words);
    for (size_t i = 0; i < sizeof words / 8; i++) sum += words[i];
    return sum;
}

static uint64_t note_change(ledger *ledger) {
    uint64_t now = clock_now();
    STORE(ledger->header->changed_at, now);
    atomic_thread_fence(memory_order_release);
    return now;
}

static void publish(entry *entry) {
    if (!entry->record) return;
    entry->record->status = entry->status;
    entry->record->flags = LOAD(entry->flags);
}

static bool claim(ledger *ledger, entry *entry, uint32_t reserve) {
    if (ledger->held + reserve >= ledger->capacity) return false;
    record *record;
    do {
        record = &ledger->ring[ledger->cursor];
        if (++ledger->cursor == ledger->capacity) ledger->cursor = 0;
    } while (record->holds);
    STORE(record->state, STATE_EMPTY);
    atomic_thread_fence(memory_order_release);
    entry->record = record;
    record->call = entry->call;
    record->check = checksum(&entry->call);
    record->holds = 1;
    publish(entry);
    STORE(record->state, STATE_PENDING);
    ledger->held++;
    return true;
}

static void claim_late(ledger *ledger, entry *entry, uint32_t reserve) {
    if (!entry->record && !entry->finished && claim(ledger, entry, reserve)) {
        note_change(ledger);
        ledger->header->unrecorded--;
    }
}

static void drop_hold(ledger *ledger, record *record) {
    if (--record->holds == 0) ledger->held--;
}

void ledger_init(ledger *ledger, void *mapping, uint32_t capacity) {
    *ledger = (typeof(*ledger)){
        .header = mapping, .ring = (record *)((char *)mapping + LEDGER_HEADER_BYTES), .capacity = capacity};
    pthread_mutex_init(&ledger->lock, NULL);
}

void ledger_release(ledger *ledger, record *record) {
    if (!record) return;
    pthread_mutex_lock(&ledger->lock);
    drop_hold(ledger, record);
    pthread_mutex_unlock(&ledger->lock);
}

void entry_begin(ledger *ledger, entry *entry) {
    pthread_mutex_lock(&ledger->lock);
    entry->call.id = ++ledger->next_id;
    entry->call.issued_at = note_change(ledger);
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
    if (record) record->holds++;
    pthread_mutex_unlock(&ledger->lock);
    return record;
}

void entry_flag(ledger *ledger, entry *entry, uint8_t flags) {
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
        *(timed ? &entry->status.timed_waiters : &entry->status.waiters) += change;
        claim_late(ledger, entry, timed ? RESERVE / 2 : 0);
        publish(entry);
    }
    pthread_mutex_unlock(&ledger->lock);
}

void entry_moved(ledger *ledger, entry *entry) {
    if (!entry->status.blocked_at) return; /* Only the thread that moves it writes this. */
    pthread_mutex_lock(&ledger->lock);
    entry->status.blocked_at = entry->status.waited = 0;
    publish(entry);
    pthread_mutex_unlock(&ledger->lock);
}

uint64_t entry_blocked(ledger *ledger, entry *entry, uint64_t now, bool *is_awaited) {
    pthread_mutex_lock(&ledger->lock);
    status *status = &entry->status;
    uint8_t flags = LOAD(entry->flags);
    /* A receive may be posted long before anyone needs it, so its clock runs only during a wait. */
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

void entry_finish(ledger *ledger, entry *entry, enum state state) {
    pthread_mutex_lock(&ledger->lock);
    entry->status.finished_at = note_change(ledger);
    entry->status.waiters = entry->status.timed_waiters = 0;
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
