#include "comm.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "backoff.h"

#define SLEEP_INTERVAL (20 * MILLISECOND)

/* Waking the progress thread costs more than a small call, and is in vain if the caller waits at once. While
 * that is the program's habit, the thread is not woken: it dozes, and looks by itself. */
#define MAX_PROMPT_DELAY (100 * MICROSECOND)
#define MIN_PROMPT_WAITS 8
#define IDLE_POLL_INTERVAL (500 * MICROSECOND)

void comm_alarm(comm *comm) { eventfd_write(comm->alarm_fd, 1); }

/* These four need `books`. */

static bool waits_are_prompt(const comm *comm) { return comm->prompt_waits >= MIN_PROMPT_WAITS; }

/* Calls are pending, and no thread waits for one. */
static void leave_unattended(comm *comm) {
    if (!comm->idle_polling || !waits_are_prompt(comm)) pthread_cond_signal(&comm->needed);
    if (!comm->unattended_since) comm->unattended_since = clock_now();
    comm->was_unattended = true;
}

static void end_unattended(comm *comm, bool by_a_wait) {
    if (!comm->unattended_since) return;
    if (clock_now() - comm->unattended_since >= MAX_PROMPT_DELAY) comm->prompt_waits = 0;
    else comm->prompt_waits += by_a_wait;
    comm->unattended_since = 0;
}

static void add_driver(comm *comm) {
    end_unattended(comm, true);
    comm->drivers++;
}

void comm_moved(comm *comm, op *op) {
    op->moved_in_pass = comm->passes;
    op->alarmed = false;
    entry_moved(comm->ledger, &op->entry);
}

void comm_finish(comm *comm, op *op, enum state state) {
    if (state == STATE_DONE && !is_point_to_point(&op->entry.call)) STORE(comm->completed, op->entry.call.seq);
    entry_finish(comm->ledger, &op->entry, state);
    pthread_mutex_lock(&comm->state_lock);
    bool notify = LOAD(op->entry.flags) & FLAG_HAS_FUTURE;
    if (--comm->pending == 0) {
        STORE(comm->alarmed, false);
        end_unattended(comm, false);
    }
    STORE(op->state, state);
    pthread_mutex_unlock(&comm->state_lock);
    if (notify) eventfd_write(comm->completion_fd, 1);
    segment_wake(&comm->segment, comm->rank);
}

/* The newest collective's record stays in the ring: it tells how far this rank has come. */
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
        if (is_point_to_point(&op->entry.call)) message_add(comm, op);
        else queue_push(&comm->collectives, op);
        op = next;
    }
    return true;
}

static void fail_all(comm *comm) {
    pthread_mutex_lock(&comm->state_lock);
    STORE(comm->stopped, true);
    pthread_mutex_unlock(&comm->state_lock);
    take_inbox(comm);
    while (comm->collectives.first) comm_finish(comm, queue_remove(&comm->collectives, NULL), STATE_FAILED);
    message_fail_all(comm);
}

static bool lost_its_peer(const comm *comm, const op *op, uint64_t departed) {
    if (!is_point_to_point(&op->entry.call)) return departed != 0;
    if (op->peer != NO_PEER) return departed >> op->peer & 1;
    return __builtin_popcountll(departed) >= comm->segment.size - 1 && departed;
}

/* Writes down that a call is stuck, and wakes the watchdog when that first needs a verdict. */
static bool record_blocked(comm *comm, op *op, uint64_t now, uint64_t departed) {
    if (op->moved_in_pass == comm->passes) return false;
    bool is_awaited;
    uint64_t waited = entry_blocked(comm->ledger, &op->entry, now, &is_awaited);
    bool alarmed = (LOAD(op->entry.flags) & FLAG_MISMATCH) || waited >= op->entry.call.timeout ||
                   (is_awaited && lost_its_peer(comm, op, departed));
    if (alarmed && (!op->alarmed || departed != comm->departed_seen)) {
        STORE(comm->alarmed, true);
        comm_alarm(comm);
    }
    return op->alarmed = alarmed;
}

static void record_all_blocked(comm *comm, uint64_t now, uint64_t departed) {
    bool alarmed = comm->collectives.first && record_blocked(comm, comm->collectives.first, now, departed);
    for (op *op = comm->messages; op; op = op->older) alarmed |= record_blocked(comm, op, now, departed);
    STORE(comm->alarmed, alarmed);
    comm->departed_seen = departed;
    comm->next_check_at = now + SLEEP_INTERVAL / 2;
}

/* One look at every call that could move. Returns whether any did. */
static bool run_pass(comm *comm, bool before_sleep) {
    control *control = segment_control(&comm->segment);
    /* Read first: what was complete before a failure or a departure is then seen as complete. */
    bool failed = LOAD(control->verdict_owner);
    uint64_t departed = LOAD(control->departed), now = clock_now();
    comm->passes++;
    bool moved = take_inbox(comm);
    if (comm->collectives.first) moved |= collective_advance(comm, comm->collectives.first);
    if (comm->messages) moved |= message_advance(comm);
    if (LOAD(comm->stopped) || (failed && !moved)) {
        fail_all(comm);
        comm_alarm(comm);
    } else if (now >= comm->next_check_at || (before_sleep && departed)) {
        record_all_blocked(comm, now, departed);
    }
    return moved;
}

/* With no call to wait for, this is the progress thread, which gives way to any thread that has one. */
static bool satisfied(comm *comm, op *op) {
    return op ? LOAD(op->state) != STATE_PENDING : !LOAD(comm->pending) || LOAD(comm->drivers);
}

/* Returns false if a signal handler ran. */
static bool sleep_until_woken(comm *comm, op *op, uint64_t duration, bool *moved) {
    doorbell *doorbell = segment_doorbell(&comm->segment, comm->rank);
    doorbell->sleepers++;
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t wakeups = atomic_load(&doorbell->wakeups);
    pthread_mutex_lock(&comm->drive_lock);
    *moved = run_pass(comm, true);
    pthread_mutex_unlock(&comm->drive_lock);
    bool quiet = *moved || satisfied(comm, op) || futex_sleep(&doorbell->wakeups, wakeups, duration);
    *moved |= atomic_load(&doorbell->wakeups) != wakeups;
    doorbell->sleepers--;
    return quiet;
}

static void drive(comm *comm, op *op, uint64_t until) {
    uint64_t idle_since = 0;
    while (!satisfied(comm, op)) {
        bool moved = false;
        if (pthread_mutex_trylock(&comm->drive_lock) == 0) {
            moved = run_pass(comm, false);
            pthread_mutex_unlock(&comm->drive_lock);
            if (satisfied(comm, op)) return;
        }
        uint64_t now = clock_now();
        if (now >= until) return;
        if (moved || !idle_since) idle_since = now;
        else if (backoff_step(now, now - idle_since, comm->is_crowded)) continue;
        else if (!sleep_until_woken(comm, op, smaller(SLEEP_INTERVAL, until - now), &moved)) return;
        else if (moved) idle_since = 0;
    }
}

void comm_drive(comm *comm, op *op, uint64_t until) {
    drive(comm, op, until);
    pthread_mutex_lock(&comm->state_lock);
    if (--comm->drivers == 0 && LOAD(comm->closing)) pthread_cond_signal(&comm->needed);
    else if (!LOAD(comm->drivers) && LOAD(comm->pending)) leave_unattended(comm);
    pthread_mutex_unlock(&comm->state_lock);
}

static void await_need(comm *comm) {
    comm->idle_polling = comm->was_unattended && waits_are_prompt(comm);
    comm->was_unattended = false;
    uint64_t until = clock_now() + IDLE_POLL_INTERVAL;
    struct timespec limit = {(time_t)(until / SECOND), (long)(until % SECOND)};
    if (comm->idle_polling) pthread_cond_timedwait(&comm->needed, &comm->state_lock, &limit);
    else pthread_cond_wait(&comm->needed, &comm->state_lock);
    comm->idle_polling = false;
}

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

static int start_progress_thread(comm *comm) {
    sigset_t all, before; /* Signals are for the program's own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&comm->progress_thread, NULL, progress_main, comm);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

int comm_open(comm *comm, int fd) {
    size_t bytes = segment_bytes(&comm->segment);
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return errno;
    madvise(base, bytes, MADV_DONTFORK);
    comm->segment.base = base;
    comm->last_offer = &comm->first_offer;
    comm->peers = calloc((size_t)comm->segment.size, sizeof *comm->peers);
    pthread_mutex_init(&comm->state_lock, NULL);
    pthread_mutex_init(&comm->drive_lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&comm->needed, &monotonic);
    int error = comm->peers ? start_progress_thread(comm) : ENOMEM;
    if (error) comm_unmap(comm);
    return error;
}

bool comm_submit(comm *comm, op *op, bool driving) {
    call *call = &op->entry.call;
    pthread_mutex_lock(&comm->state_lock);
    bool open = !LOAD(comm->stopped) && !LOAD(segment_control(&comm->segment)->verdict_owner);
    if (open) {
        call->group = comm->group;
        call->seq = is_point_to_point(call) ? ++comm->issued_messages : ++comm->issued;
        op->entry.status.waiters = driving;
        entry_begin(comm->ledger, &op->entry);
        if (!is_point_to_point(call)) hold_last(comm, op);
        STORE(op->state, STATE_PENDING);
        queue_push(&comm->inbox, op);
        STORE(comm->arrivals, 1);
        comm->pending++;
        if (driving) add_driver(comm);
        else if (!LOAD(comm->drivers)) leave_unattended(comm);
    }
    pthread_mutex_unlock(&comm->state_lock);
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

bool comm_watch(comm *comm, op *op, enum flag flag) {
    pthread_mutex_lock(&comm->state_lock);
    bool pending = LOAD(op->state) == STATE_PENDING;
    if (pending) {
        entry_flag(comm->ledger, &op->entry, flag);
        comm->prompt_waits = 0;
        if (comm->idle_polling) pthread_cond_signal(&comm->needed);
    }
    pthread_mutex_unlock(&comm->state_lock);
    return pending;
}

void comm_stop(comm *comm) {
    STORE(comm->stopped, true); /* A thread that keeps retaking `drive` sees this and lets go. */
    pthread_mutex_lock(&comm->drive_lock);
    /* A call that a peer finished before the verdict lacks only its last look here. */
    if (LOAD(segment_control(&comm->segment)->verdict_owner)) run_pass(comm, false);
    fail_all(comm);
    pthread_mutex_unlock(&comm->drive_lock);
}

/* After this no thread is inside the group's memory. */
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
    for (int i = 0; i < comm->conflict_count; i++) ledger_release(comm->ledger, comm->conflict_records[i]);
    munmap(comm->segment.base, segment_bytes(&comm->segment));
    free(comm->peers);
    comm->peers = NULL;
    comm->segment.base = NULL;
}

void comm_depart(comm *comm, int rank) {
    segment_control(&comm->segment)->departed |= 1ull << rank;
    segment_wake_all(&comm->segment);
}

/* The text is whole before the word that points to it is set, so a rank may die at any point of this. */
void comm_latch(comm *comm, const char *verdict, size_t bytes) {
    _Atomic uint32_t *verdict_owner = &segment_control(&comm->segment)->verdict_owner;
    uint32_t none = 0;
    if (LOAD(*verdict_owner)) return;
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
