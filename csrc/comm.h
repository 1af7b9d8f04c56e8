/* The shared-memory communicator: one rank's end of a group, its calls, and the threads that move them.
 *
 * Read this file first, and then segment.h. collective.c and message.c are the two protocols, and comm.c
 * runs them. ledger.c records the calls, view.c, stores.c and reduce.c copy and add, and the files that
 * include bindings.h are the Python interface. Nothing else knows Python.
 *
 * - Every call is a state machine that never blocks. A *pass* advances each call as far as it can go.
 * - Whichever thread holds `drive_lock` makes passes for all calls. That is a *driver*, a thread that waits
 *   for a call, or else the group's progress thread. So calls move whether or not the GIL is free.
 * - Collectives run one at a time, in the order of issue. Sends and receives run beside them.
 * - Once a call's state is no longer pending, neither it nor its tensors are touched again.
 * - A call that cannot finish is not failed here. It wakes the watchdog, and stays pending until the group
 *   has a verdict or is stopped.
 *
 * Locks are taken in this order: `drive_lock`, `state_lock`, the ledger's lock.
 */
#pragma once

#include "ledger.h"
#include "reduce.h"
#include "segment.h"
#include "stores.h"
#include "view.h"

/* One call. From its issue to its end, all but `entry` and `state` belongs to the holder of `drive_lock`. */
typedef struct op {
    entry entry;
    _Atomic uint8_t state;  /* Storing its end releases the output to the thread that waits. */
    bool alarmed;           /* It has woken the watchdog, and has not moved since. */
    bool is_filled;         /* The last step has already filled the current one's buffer. */
    bool published;         /* This rank's data for the current step is out. */
    uint64_t moved_in_pass; /* The last pass in which it moved. */
    struct op *next;        /* In the one queue that it is in. */
    struct op *older;       /* These two link the pending sends and receives. */
    struct op *newer;

    view input;
    view output;
    view *source; /* What is read: `input`, or `spare`. */
    view *target; /* What is written: `output`, `input` for a reduction in place, `spare`, or nothing. */
    view spare;   /* A copy of an input that the output overlaps, or the result of a sparse call. */

    /* Collectives. The offsets bound each rank's block, so there is one more than there are ranks. Both
     * arrays are one allocation. The first send offset is SIZE_MAX if all ranks get the whole input. */
    size_t *send_offsets;
    size_t *receive_offsets;
    fingerprint fingerprint;
    reduction loops; /* All zeros unless the call reduces. */
    double weight;   /* This rank's factor. */
    double *weights; /* Every rank's, if the reduction has factors. */
    uint64_t balance;
    uint64_t step; /* The current one, from 0. */
    uint64_t steps;
    size_t chunk; /* How many bytes of a block or a part one step moves. */
    bool two_phase;

    /* Sends and receives. */
    int peer;            /* For a receive from any rank, NO_PEER until it is matched. */
    uint64_t message_id; /* The id of the sender's call. */
    size_t message_bytes;
    size_t moved_bytes;
} op;

/* Calls, oldest first. `last` means nothing while `first` is NULL. */
typedef struct {
    op *first;
    op *last;
} queue;

typedef struct offer offer;

/* The sends to one rank, and the matched receives from it, by how far they have come. */
typedef struct {
    queue to_offer;
    queue offered;
    queue to_stream;
    queue to_accept;
    queue receiving;
    uint64_t known_tail; /* That of the channel to this rank, when it was last read. */
} peer_queues;

/* A *conflict* is a call that goes ahead with a warning, although the ranks' lines or dtypes differ.
 * Each one that is remembered takes up a record of the ledger until the group is closed. */
#define MAX_CONFLICTS 64

typedef struct {
    /* Fixed once it is open. */
    segment segment;
    int rank;
    uint32_t group;
    size_t one_phase_bytes; /* A larger all-reduce takes two phases. */
    bool sites_must_agree;
    bool is_crowded; /* There are more ranks than cores. */
    ledger *ledger;
    int alarm_fd;      /* An eventfd that wakes the watchdog. */
    int completion_fd; /* An eventfd that is written when a call that has a future ends. */

    /* Guards the fields down to `closing`. It is held only briefly, so that issuing a call never waits for
     * a copy. The atomic fields are also read without it. */
    pthread_mutex_t state_lock;
    pthread_cond_t needed; /* The progress thread sleeps on this. */
    queue inbox;           /* Calls that have been issued, and that no pass has seen yet. */
    uint64_t issued;
    uint64_t issued_messages;
    record *last_record;       /* That of the newest collective. */
    uint64_t unattended_since; /* Since when calls have been pending with no driver, or 0. */
    bool was_unattended;       /* Calls have been left so since the progress thread last went to sleep. */
    bool idle_polling;         /* The progress thread sleeps with a timeout, and need not be woken. */
    _Atomic uint64_t prompt_waits; /* How many times in a row the program has then waited at once. */
    _Atomic unsigned pending;
    _Atomic unsigned drivers;
    _Atomic unsigned arrivals; /* Not 0 while the inbox has calls. It saves a pass from taking the lock. */
    _Atomic bool stopped;      /* Also set without the lock; see `fail_all`. */
    _Atomic bool closing;      /* The progress thread is to end. */
    _Atomic bool alarmed;      /* A pending call needs a verdict. */
    _Atomic bool out_of_memory;

    /* Held during a pass. Guards the fields down to `peers`, and this rank's use of the segment. */
    pthread_mutex_t drive_lock;
    queue collectives;
    _Atomic uint64_t completed; /* The `seq` of the last collective that succeeded. Read without the lock. */
    uint64_t steps_done;        /* Over all collectives, so it is the same count on every rank. */
    uint64_t passes;
    uint64_t next_check_at; /* When blocked calls are next recorded. */
    uint64_t departed_seen; /* The departed ranks at the last such check. */
    record *conflict_records[MAX_CONFLICTS];
    uint64_t conflicts[MAX_CONFLICTS]; /* A hash of the lines and dtypes of each. */
    int conflict_count;
    op *messages;       /* The newest pending send or receive. */
    queue unmatched;    /* Receives that wait for an offer. */
    offer *first_offer; /* Offers that wait for a receive, oldest first. */
    offer **last_offer; /* The link at the end of that list. */
    store_history *stores; /* For each rank. */
    peer_queues *peers;

    pthread_t progress_thread;
} comm;

static inline void queue_push(queue *queue, op *op) {
    op->next = NULL;
    if (queue->first) {
        queue->last->next = op;
    } else {
        queue->first = op;
    }
    queue->last = op;
}

/* Removes and returns the call after `before`, or the first if that is NULL. */
static inline op *queue_remove(queue *queue, op *before) {
    op **link = before ? &before->next : &queue->first;
    op *op = *link;
    *link = op->next;
    if (queue->last == op) queue->last = before;
    return op;
}

/* Adds a value to a 64-bit hash. engines/multihost/_headers.py has the same function. */
static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ull;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ull;
    return hash ^ hash >> 32;
}

/* The origin of a call that copies so many bytes. uint8 stands for raw bytes, which fit any dtype. */
static inline origin origin_of(const call *call, size_t bytes) {
    return (origin){bytes && call->dtype != DTYPE_U8 ? call->dtype : 0, call->site & 0xffffff};
}

static inline bool dtypes_conflict(origin a, origin b) { return a.dtype != b.dtype && a.dtype && b.dtype; }

static inline uint64_t mix_origin(uint64_t hash, origin origin) {
    return mix(hash, (uint64_t)origin.site << 8 | origin.dtype);
}

/* comm.c, for the bindings. The caller holds none of the locks. A result of type int is 0 or an errno. */

/* Maps the segment and starts the progress thread. The caller has filled in the fixed fields. */
int comm_open(comm *, int fd);
/* Numbers, records and queues a call. False if the group has failed. With `driving`, the caller is now a
 * driver and must go on to `comm_drive`. The caller has set the call's `waiters`. */
bool comm_submit(comm *, op *, bool driving);
/* False if the call is over. Otherwise the caller is now a driver and must go on to `comm_drive`. */
bool comm_add_driver(comm *, op *);
/* Notes that the program waits for a call that is already over. */
void comm_note_late_wait(comm *, const op *);
/* The one wait: moves calls until this one is over, `until` has come, or a signal handler has run.
 * Afterwards the caller is no longer a driver. */
void comm_drive(comm *, op *, uint64_t until);
/* Marks the call with FLAG_POLLED or FLAG_HAS_FUTURE. False if it is over. */
bool comm_watch(comm *, op *, enum flag);
/* Fails every pending and later call of this rank. */
void comm_stop(comm *);
/* Stops the communicator, and waits until its drivers have left and its progress thread has ended. */
void comm_quiesce(comm *);
/* Frees what `comm_open` made. No thread may be using it any more. */
void comm_unmap(comm *);
/* Tells all ranks that this one has left the group or died. */
void comm_depart(comm *, int rank);
/* Fails the group on all ranks with this verdict, unless another came first. */
void comm_latch(comm *, const char *verdict, size_t bytes);
/* The verdict that came first, or NULL. */
const verdict_area *comm_verdict(const comm *);
/* Frees what a call has allocated. It may be called more than once. */
void op_free(op *);

/* comm.c, for the two protocols. The caller holds `drive_lock`. */

/* Notes that the call has advanced in this pass. */
void comm_moved(comm *, op *);
/* Ends a call that is in no queue any more. Its owner may free it at once, so do not touch it afterwards. */
void comm_finish(comm *, op *, enum state);
/* Wakes the watchdog. */
void comm_alarm(comm *);
/* Flags the first call with this conflict, and keeps its record for the monitor to warn about. */
void comm_remember_conflict(comm *, op *, uint64_t conflict, enum flag);
/* Keeps this collective's record in the ledger, if it is the newest one to have a record. */
void comm_hold_last(comm *, op *);

/* collective.c */

/* Works out a call's steps, on the issuing thread. Sizes are for each rank, or NULL for an even split. */
int collective_plan(comm *, op *, const size_t *send_sizes, const size_t *receive_sizes);
/* Takes the oldest collective up to one step further. Returns whether it moved. Needs `drive_lock`. */
bool collective_advance(comm *, op *);

/* message.c. The caller holds `drive_lock`. */

void message_add(comm *, op *);
/* Reads and writes the packets of all channels. Returns whether there were any. */
bool message_advance(comm *);
void message_fail_all(comm *);
