/* The writing side of a rank's ledger. docs/formats.md has the layout; record/ reads it.
 *
 * A record that is held is never overwritten, so a pending call outlives any number of later ones.
 * Every change of state moves `changed_at` first: a reader that takes the records and then
 * `changed_at` knows since when they have held.
 */
#pragma once

#include <pthread.h>

#include "os.h"

#define LEDGER_HEADER_BYTES 4096

enum kind {
    KIND_CREATE, KIND_BARRIER, KIND_BROADCAST, KIND_ALL_REDUCE, KIND_REDUCE, KIND_ALL_GATHER, KIND_GATHER,
    KIND_SCATTER, KIND_REDUCE_SCATTER, KIND_ALL_TO_ALL, KIND_SPARSE_ALL_REDUCE, KIND_SPLIT, KIND_SEND,
    KIND_RECV, KIND_COUNT
};
enum state { STATE_EMPTY, STATE_PENDING, STATE_DONE, STATE_FAILED };
enum flag { FLAG_MISMATCH = 1, FLAG_SITES_DIFFER = 2, FLAG_HAS_FUTURE = 4, FLAG_POLLED = 8, FLAG_ON_STREAM = 16, FLAG_STARTED = 32 };
#define NO_PEER (-1)

typedef struct {
    uint64_t id, seq, count, signature, issued_at, timeout;
    uint32_t group, site;
    uint8_t kind, dtype, reduce_op, itemsize;
    int32_t peer;
    int64_t tag;
} call;

typedef struct {
    uint64_t finished_at, blocked_at, waited, offered;
    int32_t matched;
    uint16_t waiters, timed_waiters;
} status;

typedef struct {
    call call;
    uint64_t check;
    status status;
    _Atomic uint8_t state;
    uint8_t holds, flags, unused[5];
} record;
_Static_assert(sizeof(record) == 128, "the ledger's format fixes this size");

typedef struct {
    char written_by_python[64];
    _Atomic uint64_t changed_at, stalled_at, unrecorded;
} ledger_header;

typedef struct {
    ledger_header *header;
    record *ring;
    uint32_t capacity, held, cursor;
    uint64_t next_id;
    pthread_mutex_t lock;
} ledger;

/* A call as its own process knows it. It has no record while the ring is full of held ones. */
typedef struct {
    call call;
    status status;
    _Atomic uint8_t flags;
    record *record;
    bool finished;
} entry;

void ledger_init(ledger *, void *mapping, uint32_t capacity);
void ledger_release(ledger *, record *);

void entry_begin(ledger *, entry *);
/* Claims a record from the reserve if the entry has none. */
void entry_insist(ledger *, entry *);
/* Keeps the entry's record until `ledger_release`. */
record *entry_hold(ledger *, entry *);
void entry_flag(ledger *, entry *, uint8_t flags);
void entry_match(ledger *, entry *, int32_t peer, uint64_t bytes);
void entry_add_waiter(ledger *, entry *, bool timed, int change);
void entry_moved(ledger *, entry *);
/* Notes a look begun at `now` that found it stuck. Returns the time waited. */
uint64_t entry_blocked(ledger *, entry *, uint64_t now, bool *is_awaited);
void entry_finish(ledger *, entry *, enum state);

static inline bool is_point_to_point(const call *call) {
    return call->kind == KIND_SEND || call->kind == KIND_RECV;
}
