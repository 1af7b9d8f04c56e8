/* One rank's end of a group: its calls, and the threads that move them.
 *
 * Every call is a state machine that never blocks. Whichever thread holds `drive` moves all of
 * them: a thread that waits for one, or else the group's progress thread. A finished call's
 * memory is never touched again.
 */
#pragma once

#include "ledger.h"
#include "reduce.h"
#include "segment.h"
#include "view.h"

typedef struct op {
    entry entry;
    _Atomic uint8_t state;
    bool alarmed, published;
    uint64_t moved_in_pass; /* The last look in which it moved. */
    struct op *next;   /* In the one queue that it is in. */
    struct op *older, *newer; /* Among the pending sends and receives. */

    view input, output;
    view *source, *target; /* What is read and written: usually the two above. */
    view spare;            /* A copy of an input that the output overlaps, or a sparse call's result. */

    /* Collectives. Offsets have one entry more than there are ranks. */
    size_t *send_offsets, *receive_offsets;
    fingerprint fingerprint;
    reduction loops;
    double weight, *weights;
    uint64_t balance, step, steps;
    size_t chunk;
    bool two_phase;

    /* Sends and receives. */
    int peer;
    uint64_t message_id;
    size_t message_bytes, moved_bytes;
} op;

typedef struct {
    op *first, *last;
} queue;

typedef struct offer offer;

typedef struct {
    queue to_offer, offered, to_stream; /* Sends, by how far they have come. */
    queue to_accept, receiving;         /* Matched receives. */
} peer_queues;

#define MAX_SITE_CONFLICTS 64

typedef struct {
    segment segment;
    int rank;
    uint32_t group;
    size_t one_phase_bytes;
    bool sites_must_agree, is_crowded;
    ledger *ledger;
    int alarm_fd, completion_fd;

    pthread_mutex_t state_lock; /* Held briefly, for the next group of fields. */
    pthread_cond_t needed;
    queue inbox;
    uint64_t issued, issued_messages;
    record *last_record;
    uint64_t unattended_since, prompt_waits;
    bool was_unattended, idle_polling;
    _Atomic unsigned pending, drivers, arrivals;
    _Atomic bool stopped, closing, alarmed, out_of_memory;

    pthread_mutex_t drive_lock; /* Held while calls are moved, for the rest. */
    queue collectives;
    _Atomic uint64_t completed;
    uint64_t steps_done, passes, next_check_at, departed_seen;
    record *conflict_records[MAX_SITE_CONFLICTS];
    uint64_t conflicts[MAX_SITE_CONFLICTS];
    int conflict_count;
    op *messages;
    queue unmatched;
    offer *first_offer, **last_offer;
    peer_queues *peers;

    pthread_t progress_thread;
} comm;

static inline void queue_push(queue *queue, op *op) {
    op->next = NULL;
    if (queue->first) queue->last->next = op;
    else queue->first = op;
    queue->last = op;
}

/* Removes the call after `before`, or the first if that is NULL. */
static inline op *queue_remove(queue *queue, op *before) {
    op **link = before ? &before->next : &queue->first, *op = *link;
    *link = op->next;
    if (queue->last == op) queue->last = before;
    return op;
}

/* comm.c. Functions that return int give 0 or an errno. */
int comm_open(comm *, int fd);
/* False if the group has failed. With `driving`, the caller goes on to `comm_drive`. */
bool comm_submit(comm *, op *, bool driving);
/* False if the call is over. Otherwise the caller goes on to `comm_drive`. */
bool comm_add_driver(comm *, op *);
/* The one wait: moves calls until this one is over, `until` has come, or a signal handler has run. */
void comm_drive(comm *, op *, uint64_t until);
/* Marks the call as polled, or as having a future, whose end is counted on `completion_fd`. False if it is over. */
bool comm_watch(comm *, op *, enum flag);
/* Fails every pending and later call of this rank. */
void comm_stop(comm *);
void comm_quiesce(comm *);
void comm_unmap(comm *);
void comm_depart(comm *, int rank);
void comm_latch(comm *, const char *verdict, size_t bytes);
const verdict_area *comm_verdict(const comm *);
void op_free(op *);

/* For the two protocols, with `drive` held. */
void comm_moved(comm *, op *);
void comm_finish(comm *, op *, enum state);
void comm_alarm(comm *);
void comm_hold_last(comm *, op *);

/* collective.c. Sizes are per rank, or NULL for an even split. */
int collective_plan(comm *, op *, const size_t *send_sizes, const size_t *receive_sizes);
bool collective_advance(comm *, op *);

/* message.c */
void message_add(comm *, op *);
bool message_advance(comm *);
void message_fail_all(comm *);
