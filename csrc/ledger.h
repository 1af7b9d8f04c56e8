/* The writing side of a rank's ledger: a mapped file with a ring of records, one for each call.
 *
 * record/_layout.py has the same layout and codes, and record/_reader.py reads the file from other
 * processes, with no lock. So these hold at every moment, even if the rank is killed or stopped:
 *
 * - A record that is held is never overwritten. A pending call holds its own, so it outlives any number of
 *   later calls.
 * - A record is marked empty while it is rewritten, and has a checksum, so a reader can skip a torn one.
 * - Every change of state moves `changed_at` first. A reader that takes the records and then `changed_at`
 *   knows since when they have been true. That a call is still blocked, or has moved, is no such change.
 */
#pragma once

#include <pthread.h>

#include "os.h"

#define LEDGER_HEADER_BYTES 4096
/* The offset of the word that says where the notes are. */
#define LEDGER_NOTES_WORD 24

/* The values of these three enums are part of the ledger's format. */
enum kind {
    KIND_CREATE,
    KIND_BARRIER,
    KIND_BROADCAST,
    KIND_ALL_REDUCE,
    KIND_REDUCE,
    KIND_ALL_GATHER,
    KIND_GATHER,
    KIND_SCATTER,
    KIND_REDUCE_SCATTER,
    KIND_ALL_TO_ALL,
    KIND_SPARSE_ALL_REDUCE,
    KIND_SPLIT,
    KIND_SEND,
    KIND_RECV,
    KIND_COUNT
};
enum state { STATE_EMPTY, STATE_PENDING, STATE_DONE, STATE_FAILED };
enum flag {
    FLAG_MISMATCH = 1,     /* It disagrees with another rank's call. */
    FLAG_SITES_DIFFER = 2, /* The ranks have made it from different lines. */
    FLAG_HAS_FUTURE = 4,   /* A future is to be completed when it ends. */
    FLAG_POLLED = 8,       /* The program has asked whether it is done. */
    FLAG_ON_STREAM = 16,   /* It is enqueued on a CUDA stream... */
    FLAG_STARTED = 32,     /* ...and that stream has reached it. */

    FLAG_DTYPES_DIFFER = 64,  /* It only copies, and the ranks have passed different dtypes. */
    FLAG_LINE_ON_REQUEST = 128 /* It has no site, but its rank can look that up. */
};
#define NO_PEER (-1)

/* The part of a record that is fixed when the call is issued. */
typedef struct {
    uint64_t id;        /* Unique among the rank's calls. */
    uint64_t seq;       /* Its number in the group. Collectives are counted apart from sends and receives. */
    uint64_t count;     /* In elements. */
    uint64_t signature; /* A hash of whatever else must be equal on all ranks. */
    uint64_t issued_at;
    uint64_t timeout;
    uint32_t group;
    uint32_t site; /* The number of the user's line. */
    uint8_t kind;
    uint8_t dtype;
    uint8_t reduce_op;
    uint8_t itemsize;
    int32_t peer; /* The root of a collective, the other rank of a send or receive, or NO_PEER. */
    int64_t tag;
} call;

/* The part of a record that changes while the call is pending. */
typedef struct {
    uint64_t finished_at;
    uint64_t blocked_at;    /* When it was last seen blocked, or 0 if it has moved since. */
    uint64_t waited;        /* For how long it has been blocked. */
    uint64_t offered;       /* The size of the message that it was matched with. */
    int32_t matched;        /* The rank that it was matched with, or NO_PEER. */
    uint16_t waiters;       /* Threads that wait for it without a timeout of their own. */
    uint16_t timed_waiters; /* Threads that wait for it with one, and CUDA streams that wait for it. */
} status;

typedef struct {
    call call;
    uint64_t check; /* The checksum of `call`. */
    status status;
    _Atomic uint8_t state; /* Stored last: it releases the other fields to a reader. */
    uint8_t holds;
    uint8_t flags;
    uint8_t unused[5];
} record;
_Static_assert(sizeof(record) == 128, "the ledger's format fixes this size");

typedef struct {
    char written_by_python[64];
    _Atomic uint64_t changed_at;
    _Atomic uint64_t stalled_at; /* When a call that has been blocked for long was last seen. */
    _Atomic uint64_t unrecorded; /* How many pending calls have no record. */
} ledger_header;

typedef struct {
    ledger_header *header;
    record *ring;
    uint32_t capacity;
    uint32_t held;   /* How many records are held. */
    uint32_t cursor; /* Where the search for a free record begins. */
    uint64_t next_id;
    /* Guards the fields above, and all entries and records, which the threads of all groups write.
     * No other lock is taken while it is held. */
    pthread_mutex_t lock;
} ledger;

/* A call as its own process knows it. It is copied to its record whenever it changes. */
typedef struct {
    call call;
    status status;
    _Atomic uint8_t flags; /* Atomic because it is also read without the lock. */
    record *record;        /* NULL once it has finished, and while the ring is too full to give it one. */
    bool finished;
} entry;

/* Each of the following but the first takes the ledger's lock. */

void ledger_init(ledger *, void *mapping, uint32_t capacity);
/* Undoes an `entry_hold`. The record may be NULL. */
void ledger_release(ledger *, record *);

/* Moves `changed_at`, for calls that have no record yet. */
void ledger_touch(ledger *);

/* Gives the entry an id and, unless the ring is nearly full, a record. It keeps an `issued_at` that is set. */
void entry_begin(ledger *, entry *);
/* Gets an entry that has no record one from the reserve. */
void entry_insist(ledger *, entry *);
/* Keeps the entry's record from being overwritten until `ledger_release`. NULL if it has none. */
record *entry_hold(ledger *, entry *);
void entry_flag(ledger *, entry *, uint8_t flags);
/* Records that a send or receive has been matched with a message of that size. */
void entry_match(ledger *, entry *, int32_t peer, uint64_t bytes);
void entry_add_waiter(ledger *, entry *, bool timed, int change);
/* Records that the call has advanced, which restarts its timeout. */
void entry_moved(ledger *, entry *);
/* Records that a check which began at `now` has found the call blocked. Returns for how long it has been,
 * and sets whether the program has shown that it needs the call done. */
uint64_t entry_blocked(ledger *, entry *, uint64_t now, bool *is_awaited);
/* Like `entry_blocked`, for a caller that keeps the time itself. */
void entry_set_blocked(ledger *, entry *, uint64_t now, uint64_t waited);
/* Records the call's end, and drops its own hold. STATE_EMPTY takes the record back.
 * It keeps a `finished_at` that is set. */
void entry_finish(ledger *, entry *, enum state);

static inline bool is_point_to_point(const call *call) {
    return call->kind == KIND_SEND || call->kind == KIND_RECV;
}
