/* Runs a communicator: takes calls in, makes passes over them, waits, and fails them. See comm.h. */
#include "comm.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "backoff.h"

/* News ends a sleep at once. Without any, a thread wakes this often to record that its calls are still
 * blocked, which the monitor needs to prove a deadlock, and to check their timeouts. */
#define SLEEP_INTERVAL (20 * MILLISECOND)

/* Waking the progress thread costs more than a small call, and is in vain if the program waits at once for
 * an asynchronous call. A wait is prompt if it comes within MAX_PROMPT_DELAY. After MIN_PROMPT_WAITS of those
 * in a row, the thread is no longer woken. It polls instead, so a call that nobody waits for is delayed by
 * IDLE_POLL_INTERVAL at most. */
#define MAX_PROMPT_DELAY (100 * MICROSECOND)
#define MIN_PROMPT_WAITS 8
#define IDLE_POLL_INTERVAL (500 * MICROSECOND)

void comm_alarm(comm *comm) { eventfd_write(comm->alarm_fd, 1); }

/* Handing calls between drivers and the progress thread. These four need `state_lock`. */

static bool waits_are_prompt(const comm *comm) { return LOAD(comm->prompt_waits) >= MIN_PROMPT_WAITS; }

/* Leaves the pending calls to the progress thread, because no thread waits for one. */
static void leave_unattended(comm *comm) {
    if (!comm->idle_polling || !waits_are_prompt(comm)) pthread_cond_signal(&comm->needed);
    if (!comm->unattended_since) comm->unattended_since = clock_now();
    comm->was_unattended = true;
}

/* Notes that a driver has come or, without `by_a_wait`, that the last call has ended. */
static void end_unattended(comm *comm, bool by_a_wait) {
    if (!comm->unattended_since) return;
    if (clock_now() - comm->unattended_since >= MAX_PROMPT_DELAY) {
        comm->prompt_waits = 0;
    } else if (by_a_wait && !waits_are_prompt(comm)) {
        comm->prompt_waits++;
    }
    comm->unattended_since = 0;
}

static void add_driver(comm *comm) {
    end_unattended(comm, true);
    comm->drivers++;
}

/* Passes. Everything down to `run_pass` needs `drive_lock`, unless it says otherwise. */

void comm_moved(comm *comm, op *op) {
    op->moved_in_pass = comm->passes;
    op->alarmed = false;
    entry_moved(comm->ledger, &op->entry);
}

void comm_finish(comm *comm, op *op, enum state state) {
    if (state == STATE_DONE && !is_point_to_point(&op->entry.call)) {
        STORE(comm->completed, op->entry.call.seq);
    }
    entry_finish(comm->ledger, &op->entry, state);
    /* `comm_watch` takes this lock too, so a future is either seen here or told that the call is over. */
    pthread_mutex_lock(&comm->state_lock);
    bool has_future = LOAD(op->entry.flags) & FLAG_HAS_FUTURE;
    if (--comm->pending == 0) {
        STORE(comm->alarmed, false);
        end_unattended(comm, false);
    }
    STORE(op->state, state); /* The last use of the call: its owner may free it as soon as it sees this. */
    pthread_mutex_unlock(&comm->state_lock);
    if (has_future) eventfd_write(comm->completion_fd, 1);
    segment_wake(&comm->segment, comm->rank); /* Another thread of this rank may be asleep, waiting for it. */
}

/* The newest collective's record stays in the ledger, where it shows how far this rank has come.
 * This needs only `state_lock`. */
static void hold_last(comm *comm, op *op) {
    if (comm->last_record && comm->last_record->call.seq >= op->entry.call.seq) return;
    record *record = entry_hold(comm->ledger, &op->entry);
    if (!record) return;
    ledger_release(comm->ledger, comm->last_record);
    comm->last_record = record;
}

void comm_hold_last(comm *comm, op *op) {
    pthread_mutex_lock(&comm->state_lock);
    hold_last(comm, op);
    pthread_mutex_unlock(&comm->state_lock);
}

void comm_remember_conflict(comm *comm, op *op, uint64_t conflict, enum flag flag) {
    for (int i = 0; i < comm->conflict_count; i++) {
        if (comm->conflicts[i] == conflict) return;
    }
    if (comm->conflict_count == MAX_CONFLICTS) return;
    entry_flag(comm->ledger, &op->entry, flag);
    comm->conflicts[comm->conflict_count] = conflict;
    comm->conflict_records[comm->conflict_count++] = entry_hold(comm->ledger, &op->entry);
    comm_alarm(comm);
}

/* Hands newly issued calls to their protocols. Returns whether there were any. */
static bool take_inbox(comm *comm) {
    if (!LOAD(comm->arrivals)) return false;
    pthread_mutex_lock(&comm->state_lock);
    op *op = comm->inbox.first;
    comm->inbox.first = NULL;
    STORE(comm->arrivals, 0);
    pthread_mutex_unlock(&comm->state_lock);
    while (op) {
        struct op *next = op->next;
        op->moved_in_pass = comm->passes;
        if (is_point_to_point(&op->entry.call)) {
            message_add(comm, op);
        } else {
            queue_push(&comm->collectives, op);
        }
        op = next;
    }
    return true;
}

static void fail_all(comm *comm) {
    /* Under the lock, even if it is set already. Then each `comm_submit` has either put its call in the
     * inbox by now, or will see the flag. */
    pthread_mutex_lock(&comm->state_lock);
    STORE(comm->stopped, true);
    pthread_mutex_unlock(&comm->state_lock);
    take_inbox(comm);
    while (comm->collectives.first) {
        comm_finish(comm, queue_remove(&comm->collectives, NULL), STATE_FAILED);
    }
    message_fail_all(comm);
}

/* Whether a rank that the call depends on has departed. A receive from any rank needs just one to stay. */
static bool lost_its_peer(const comm *comm, const op *op, uint64_t departed) {
    if (!is_point_to_point(&op->entry.call)) return departed != 0;
    if (op->peer != NO_PEER) return departed >> op->peer & 1;
    return __builtin_popcountll(departed) >= comm->segment.size - 1 && departed;
}

/* Records that a call is blocked, unless it has moved in this pass. Returns whether it needs a verdict.
 * It wakes the watchdog when that is first so, and again when another rank departs. */
static bool record_blocked(comm *comm, op *op, uint64_t now, uint64_t departed) {
    if (op->moved_in_pass == comm->passes) return false;
    bool is_awaited;
    uint64_t waited = entry_blocked(comm->ledger, &op->entry, now, &is_awaited);
    bool needs_verdict = (LOAD(op->entry.flags) & FLAG_MISMATCH) || waited >= op->entry.call.timeout ||
                         (is_awaited && lost_its_peer(comm, op, departed));
    if (needs_verdict && (!op->alarmed || departed != comm->departed_seen)) {
        STORE(comm->alarmed, true); /* First: the watchdog reads it when it wakes. */
        comm_alarm(comm);
    }
    op->alarmed = needs_verdict;
    return needs_verdict;
}

/* Checks the oldest collective, since later ones have had no turn yet, and all sends and receives. */
static void record_all_blocked(comm *comm, uint64_t now, uint64_t departed) {
    bool alarmed = comm->collectives.first && record_blocked(comm, comm->collectives.first, now, departed);
    for (op *op = comm->messages; op; op = op->older) {
        alarmed |= record_blocked(comm, op, now, departed);
    }
    STORE(comm->alarmed, alarmed);
    comm->departed_seen = departed;
    comm->next_check_at = now + SLEEP_INTERVAL / 2; /* So that a check is due after every full sleep. */
}

/* Advances every call that can move. Returns whether any did. */
static bool run_pass(comm *comm, bool before_sleep) {
    control *control = segment_control(&comm->segment);
    /* These are read before the calls are tried. Whatever a peer did before it failed or departed is then
     * visible, and a call that stays blocked was still blocked at `now`. */
    bool failed = LOAD(control->verdict_owner);
    uint64_t departed = LOAD(control->departed);
    uint64_t now = clock_now();
    comm->passes++;
    bool moved = take_inbox(comm);
    if (comm->collectives.first) moved |= collective_advance(comm, comm->collectives.first);
    if (comm->messages) moved |= message_advance(comm);
    /* After a verdict, calls fail only once nothing moves: those that the peers have finished end well. */
    if (LOAD(comm->stopped) || (failed && !moved)) {
        fail_all(comm);
        comm_alarm(comm);
    } else if (now >= comm->next_check_at || (before_sleep && departed)) {
        record_all_blocked(comm, now, departed);
    }
    return moved;
}

/* Waiting. `op` is the call that a driver waits for, or NULL on the progress thread. */

/* Whether the thread can stop driving. The progress thread gives way to any driver. */
static bool satisfied(comm *comm, op *op) {
    return op ? LOAD(op->state) != STATE_PENDING : !LOAD(comm->pending) || LOAD(comm->drivers);
}

/* Makes a last pass and, if that moves nothing, sleeps on the doorbell. segment.h says why no wake-up is
 * lost. Sets whether there was any news, and returns false if a signal handler ran. */
static bool sleep_until_woken(comm *comm, op *op, uint64_t duration, bool *moved) {
    doorbell *doorbell = segment_doorbell(&comm->segment, comm->rank);
    doorbell->sleepers++;
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t wakeups = atomic_load(&doorbell->wakeups); /* Before the pass: later news changes it. */
    pthread_mutex_lock(&comm->drive_lock);
    *moved = run_pass(comm, true);
    pthread_mutex_unlock(&comm->drive_lock);
    bool no_signal = *moved || satisfied(comm, op) || futex_sleep(&doorbell->wakeups, wakeups, duration);
    *moved |= atomic_load(&doorbell->wakeups) != wakeups;
    doorbell->sleepers--;
    return no_signal;
}

/* Makes passes for as long as calls move. When none does, it backs off, and in the end sleeps. */
static void drive(comm *comm, op *op, uint64_t until) {
    uint64_t idle_since = 0;
    while (!satisfied(comm, op)) {
        bool moved = false;
        /* A thread that has the lock moves this call too, so there is no need to queue behind it. */
        if (pthread_mutex_trylock(&comm->drive_lock) == 0) {
            moved = run_pass(comm, false);
            pthread_mutex_unlock(&comm->drive_lock);
            if (satisfied(comm, op)) return;
        }
        uint64_t now = clock_now();
        if (now >= until) return;
        if (moved || !idle_since) {
            idle_since = now;
        } else if (backoff_step(now, now - idle_since, comm->is_crowded)) {
            continue;
        } else if (!sleep_until_woken(comm, op, smaller(SLEEP_INTERVAL, until - now), &moved)) {
            return;
        } else if (moved) {
            idle_since = 0;
        }
    }
}

void comm_drive(comm *comm, op *op, uint64_t until) {
    drive(comm, op, until);
    pthread_mutex_lock(&comm->state_lock);
    if (--comm->drivers == 0 && LOAD(comm->closing)) {
        pthread_cond_signal(&comm->needed); /* The progress thread ends only after the last driver. */
    } else if (!LOAD(comm->drivers) && LOAD(comm->pending)) {
        leave_unattended(comm);
    }
    /* This driver may have made no pass, and the thread that takes over may be asleep on the doorbell. It is
     * rung under the lock, without which the segment could be unmapped by now. */
    if (LOAD(comm->arrivals)) segment_wake(&comm->segment, comm->rank);
    pthread_mutex_unlock(&comm->state_lock);
}

/* The progress thread's sleep, with `state_lock` held. It polls only while calls keep coming. */
static void await_need(comm *comm) {
    comm->idle_polling = comm->was_unattended && waits_are_prompt(comm);
    comm->was_unattended = false;
    uint64_t until = clock_now() + IDLE_POLL_INTERVAL;
    struct timespec limit = {(time_t)(until / SECOND), (long)(until % SECOND)};
    if (comm->idle_polling) {
        pthread_cond_timedwait(&comm->needed, &comm->state_lock, &limit);
    } else {
        pthread_cond_wait(&comm->needed, &comm->state_lock);
    }
    comm->idle_polling = false;
}

/* The progress thread moves calls while no thread waits for one. It outlives all drivers, so that joining
 * it shows that they have left. */
static void *progress_main(void *argument) {
    comm *comm = argument;
    pthread_setname_np(pthread_self(), "hangless-shm");
    pthread_mutex_lock(&comm->state_lock);
    while (!LOAD(comm->closing) || LOAD(comm->drivers)) {
        if (satisfied(comm, NULL)) {
            await_need(comm);
            continue;
        }
        pthread_mutex_unlock(&comm->state_lock);
        drive(comm, NULL, NEVER);
        pthread_mutex_lock(&comm->state_lock);
    }
    pthread_mutex_unlock(&comm->state_lock);
    return NULL;
}

/* The thread starts with all signals blocked, so that they go to the program's own threads. */
static int start_progress_thread(comm *comm) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* A fault in the ledger's mapping must reach guard.c. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&comm->progress_thread, NULL, progress_main, comm);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

/* The interface of the bindings. */

int comm_open(comm *comm, int fd) {
    size_t bytes = segment_bytes(&comm->segment);
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return errno;
    madvise(base, bytes, MADV_DONTFORK); /* A forked child must neither keep nor write this memory. */
    comm->segment.base = base;
    comm->last_offer = &comm->first_offer;
    comm->peers = calloc((size_t)comm->segment.size, sizeof *comm->peers);
    comm->stores = calloc((size_t)comm->segment.size, sizeof *comm->stores);
    pthread_mutex_init(&comm->state_lock, NULL);
    pthread_mutex_init(&comm->drive_lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&comm->needed, &monotonic);
    int error = comm->peers && comm->stores ? start_progress_thread(comm) : ENOMEM;
    if (error) comm_unmap(comm);
    return error;
}

bool comm_submit(comm *comm, op *op, bool driving) {
    call *call = &op->entry.call;
    pthread_mutex_lock(&comm->state_lock); /* Calls enter the inbox in the order of their numbers. */
    bool open = !LOAD(comm->stopped) && !LOAD(segment_control(&comm->segment)->verdict_owner);
    if (open) {
        call->group = comm->group;
        call->seq = is_point_to_point(call) ? ++comm->issued_messages : ++comm->issued;
        entry_begin(comm->ledger, &op->entry);
        if (!is_point_to_point(call)) hold_last(comm, op);
        STORE(op->state, STATE_PENDING);
        queue_push(&comm->inbox, op);
        STORE(comm->arrivals, 1);
        comm->pending++;
        if (driving) {
            add_driver(comm);
        } else if (!LOAD(comm->drivers)) {
            leave_unattended(comm);
        }
    }
    pthread_mutex_unlock(&comm->state_lock);
    /* The thread that is to move the call may be asleep on the doorbell, waiting for an earlier one. */
    if (open && !driving) segment_wake(&comm->segment, comm->rank);
    return open;
}

bool comm_add_driver(comm *comm, op *op) {
    pthread_mutex_lock(&comm->state_lock);
    bool pending = LOAD(op->state) == STATE_PENDING;
    if (pending) add_driver(comm);
    pthread_mutex_unlock(&comm->state_lock);
    return pending;
}

/* A progress thread that is woken may take the program's core, and end the call before the wait begins. If
 * such waits did not count, it would be woken for every call from then on. */
void comm_note_late_wait(comm *comm, const op *op) {
    if (waits_are_prompt(comm) || clock_now() - op->entry.call.issued_at >= MAX_PROMPT_DELAY) return;
    pthread_mutex_lock(&comm->state_lock);
    comm->prompt_waits++;
    pthread_mutex_unlock(&comm->state_lock);
}

bool comm_watch(comm *comm, op *op, enum flag flag) {
    pthread_mutex_lock(&comm->state_lock);
    bool pending = LOAD(op->state) == STATE_PENDING;
    if (pending) {
        entry_flag(comm->ledger, &op->entry, flag);
        /* The program wants this call done without driving it, so the progress thread must not be late. */
        comm->prompt_waits = 0;
        if (comm->idle_polling) pthread_cond_signal(&comm->needed);
    }
    pthread_mutex_unlock(&comm->state_lock);
    return pending;
}

void comm_stop(comm *comm) {
    STORE(comm->stopped, true); /* First: a thread that keeps retaking the lock sees this and lets go. */
    pthread_mutex_lock(&comm->drive_lock);
    /* A call that a peer finished before the verdict may lack only one more pass here. */
    if (LOAD(segment_control(&comm->segment)->verdict_owner)) run_pass(comm, false);
    fail_all(comm);
    pthread_mutex_unlock(&comm->drive_lock);
}

void comm_quiesce(comm *comm) {
    comm_stop(comm);
    pthread_mutex_lock(&comm->state_lock);
    STORE(comm->closing, true);
    pthread_cond_broadcast(&comm->needed);
    pthread_mutex_unlock(&comm->state_lock);
    pthread_join(comm->progress_thread, NULL);
}

void comm_unmap(comm *comm) {
    ledger_release(comm->ledger, comm->last_record);
    for (int i = 0; i < comm->conflict_count; i++) {
        ledger_release(comm->ledger, comm->conflict_records[i]);
    }
    munmap(comm->segment.base, segment_bytes(&comm->segment));
    free(comm->peers);
    free(comm->stores);
    comm->peers = NULL;
    comm->stores = NULL;
    comm->segment.base = NULL;
}

void comm_depart(comm *comm, int rank) {
    segment_control(&comm->segment)->departed |= 1ull << rank;
    segment_wake_all(&comm->segment);
}

/* Each rank writes its verdict in its own area, and then competes to be the owner. The text is whole before
 * anything points to it, so a rank may die at any point of this. */
void comm_latch(comm *comm, const char *verdict, size_t bytes) {
    _Atomic uint32_t *verdict_owner = &segment_control(&comm->segment)->verdict_owner;
    uint32_t none = 0;
    if (LOAD(*verdict_owner)) return; /* If that is this rank, others may be reading its area. */
    verdict_area *area = segment_verdict(&comm->segment, comm->rank);
    area->bytes = bytes;
    memcpy(area->data, verdict, bytes);
    atomic_compare_exchange_strong(verdict_owner, &none, (uint32_t)comm->rank + 1);
    segment_wake_all(&comm->segment);
}

const verdict_area *comm_verdict(const comm *comm) {
    uint32_t verdict_owner = LOAD(segment_control(&comm->segment)->verdict_owner);
    return verdict_owner ? segment_verdict(&comm->segment, (int)verdict_owner - 1) : NULL;
}

void op_free(op *op) {
    if (op->spare.count) free(op->spare.only.base);
    op->spare.count = 0;
    view_free(&op->input);
    view_free(&op->output);
    free(op->send_offsets);
    free(op->weights);
    op->send_offsets = NULL;
    op->weights = NULL;
}
