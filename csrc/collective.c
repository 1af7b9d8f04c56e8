/* Collectives over shared memory, as a series of steps.
 *
 * In each step a rank *fills* one of its two buffers, *publishes* the step's number, waits until all ranks
 * have published it, and *drains* what it needs from their buffers.
 *
 * - A rank that has published step s+1 has drained step s, so a buffer is free again two steps on.
 * - Step 0 carries the fingerprint, and nothing is drained until all fingerprints agree.
 * - Step s reads slice s of every input block before it writes slice s of any output block, so an output
 *   block may be exactly an input block. Any other overlap works from a copy of the input.
 * - Reductions add in rank order, so every rank gets the same bits.
 *
 * A *block* is what one rank sends to one other. A buffer either holds the same data for every reader, or
 * it has a *slot* for each. With P ranks and a tensor of N bytes:
 *
 * - Calls that only copy, and reduce-scatter, move one slice of each block in a step. A rank reads just the
 *   bytes that are meant for it.
 * - In a one-phase all-reduce or reduce, each rank reads all inputs and reduces them: N(P-1) bytes.
 * - A two-phase one cuts each *chunk* of the tensor into P *parts*, and each rank reduces one. In step s, a
 *   rank's slot for rank r holds its input for r's part of chunk s, and one more slot holds its own finished
 *   part of chunk s-1. That takes one more step, but a rank reads only 2N(P-1)/P bytes.
 *
 * This file plans a call and takes its steps. collective_data.c fills and drains the buffers.
 *
 * What is compared here must match the table in record/_agreement.py. `collective_plan` and `plan_blocks`
 * put each kind's fields into the fingerprint and the balance, and `agree` compares them.
 */
#include <stdlib.h>
#include <string.h>

#include "collective.h"

/* The sender of a block adds this to its balance, and the receiver subtracts it. So all ranks' balances sum
 * to zero if their sizes agree pair by pair. */
static uint64_t pair_hash(int from, int to, size_t bytes) {
    return bytes ? mix(mix(1, (uint64_t)from << 8 | (uint64_t)to), bytes) : 0;
}

static bool only_copies(const op *op) {
    return !op->loops.fold && op->entry.call.kind != KIND_SPARSE_ALL_REDUCE;
}

/* Planning, on the issuing thread. */

/* Lays out blocks of the given sizes. Without sizes, rank `only` gets all the bytes, or all ranks get equal
 * shares if that is NO_PEER. False if the blocks do not add up to the total. */
static bool set_offsets(size_t *offsets, int size, const size_t *sizes, size_t total, int only) {
    offsets[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        size_t share = only == NO_PEER ? total / (size_t)size : rank == only ? total : 0;
        offsets[rank + 1] = offsets[rank] + (sizes ? sizes[rank] : share);
    }
    return offsets[size] == total;
}

/* Whether the call can work without a copy of its input: blocks are either apart or exactly the same. */
static bool overlap_is_safe(const comm *comm, const op *op) {
    if (reduces_in_place(op)) return !views_overlap(op->source, op->source);
    if (!views_overlap(op->source, op->target)) return true;
    for (int to = 0; to < comm->segment.size; to++) {
        range in = sent_to(op, to);
        const char *in_at = view_flat(op->source, in.offset, in.bytes);
        for (int from = 0; from < comm->segment.size && in.bytes; from++) {
            range out = block(op->receive_offsets, from);
            const char *out_at = view_flat(op->target, out.offset, out.bytes);
            if (out.bytes) {
                if (!in_at || !out_at) return false; /* A block that is not contiguous may lie anywhere. */
                if (in_at != out_at && !are_apart(in_at, in.bytes, out_at, out.bytes)) return false;
            }
        }
    }
    return true;
}

/* Plans any call but a reduction in place. */
static int plan_blocks(comm *comm, op *op, const size_t *send_sizes, const size_t *receive_sizes) {
    int size = comm->segment.size;
    int me = comm->rank;
    int root = op->entry.call.peer;
    int kind = op->entry.call.kind;
    op->send_offsets = malloc(2 * ((size_t)size + 1) * sizeof(size_t));
    if (!op->send_offsets) return ENOMEM;
    op->receive_offsets = op->send_offsets + size + 1;
    op->send_offsets[0] = SIZE_MAX; /* All ranks get the whole input, unless blocks are set next. */
    if (kind == KIND_SCATTER || kind == KIND_REDUCE_SCATTER || kind == KIND_ALL_TO_ALL) {
        if (!set_offsets(op->send_offsets, size, send_sizes, op->input.bytes, NO_PEER)) return EINVAL;
    }
    /* The rank whose block is the whole output, if there is one. */
    int only = kind == KIND_BROADCAST || kind == KIND_SCATTER ? root
               : kind == KIND_REDUCE_SCATTER                  ? me
                                                              : NO_PEER;
    if (!set_offsets(op->receive_offsets, size, receive_sizes, op->output.bytes, only)) return EINVAL;

    size_t longest = 0;
    for (int rank = 0; rank < size; rank++) {
        size_t sent = sent_to(op, rank).bytes;
        size_t received = block(op->receive_offsets, rank).bytes;
        longest = larger(longest, larger(sent, received));
        if (kind == KIND_ALL_GATHER || kind == KIND_REDUCE_SCATTER) {
            /* Every rank knows the sizes of all blocks, and they must be the same list. */
            op->entry.call.signature =
                mix(op->entry.call.signature + 1, kind == KIND_ALL_GATHER ? received : sent);
            if (rank == me && sent != received) return EINVAL;
        } else if (kind == KIND_GATHER || kind == KIND_SCATTER || kind == KIND_ALL_TO_ALL) {
            /* A rank knows only its own blocks, so sizes are compared pair by pair. */
            if (kind != KIND_GATHER || rank == root) op->balance += pair_hash(me, rank, sent);
            op->balance -= pair_hash(rank, me, received);
        }
    }
    view_will_be_filled(&op->output);
    if (kind == KIND_BROADCAST) op->fingerprint.count = longest;
    if (has_send_blocks(op)) op->chunk = op->chunk / larger((size_t)size - 1, 1) / CACHE_LINE * CACHE_LINE;
    op->steps = divide_up(longest, op->chunk);
    return 0;
}

int collective_plan(comm *comm, op *op, const size_t *send_sizes, const size_t *receive_sizes) {
    call *call = &op->entry.call;
    size_t size = (size_t)comm->segment.size;
    /* Half steps stay in the cache, and a root's writes overlap sooner with the reads. Two ranks gain more
     * from that than from fewer steps, unless each only copies the other's block. */
    bool trades_blocks = call->kind == KIND_ALL_GATHER || call->kind == KIND_ALL_TO_ALL;
    op->chunk = comm->segment.buffer_bytes / (size == 2 && !trades_blocks ? 2 : 1);
    if (reduces_in_place(op)) {
        op->target = call->kind == KIND_ALL_REDUCE || call->peer == comm->rank ? &op->input : NULL;
        op->fingerprint.count = op->input.bytes;
        op->two_phase = op->input.bytes > larger(comm->one_phase_bytes, CACHE_LINE);
        if (op->two_phase) op->chunk = op->chunk / size / CACHE_LINE * CACHE_LINE;
        op->steps = divide_up(op->input.bytes, op->two_phase ? op->chunk * size : op->chunk) + op->two_phase;
    } else {
        int error = plan_blocks(comm, op, send_sizes, receive_sizes);
        if (error) return error;
    }
    if (reduces_in_place(op) || call->kind == KIND_REDUCE_SCATTER) {
        if (!reduction_for(&op->loops, call->dtype, call->reduce_op)) return EINVAL;
        if (op->loops.weigh) {
            op->weights = malloc(size * sizeof(double));
            if (!op->weights) return ENOMEM;
        }
    }
    /* The dtype must agree only where values are added. */
    if (only_copies(op)) {
        op->fingerprint.origin = origin_of(call, op->input.bytes + op->output.bytes);
    } else {
        op->fingerprint.dtype = call->dtype;
        op->fingerprint.reduce_op = call->reduce_op;
    }
    op->fingerprint.kind = call->kind;
    op->fingerprint.root = (uint8_t)call->peer;
    op->fingerprint.signature = call->signature;
    if (!overlap_is_safe(comm, op)) {
        /* It is filled only when the call's turn comes, since an earlier call may still write the input. */
        char *copy = malloc(op->input.bytes);
        if (!copy) return ENOMEM;
        view_wrap(&op->spare, copy, op->input.bytes);
        op->source = &op->spare;
    }
    return 0;
}

/* Agreeing, in step 0. */

/* Writes what the other ranks need to know of this call into the step's header. */
static void describe(const op *op, step *step) {
    step->fingerprint = op->fingerprint;
    step->steps = op->steps;
    if (op->loops.fold) {
        step->weight = op->weight;
    } else if (op->entry.call.kind == KIND_SPARSE_ALL_REDUCE) {
        step->bytes = op->source->bytes;
    } else {
        step->balance = op->balance;
    }
}

/* Marks the call as a mismatch, which never moves again. Always returns false, for `agree` to pass on. */
static bool refuse(comm *comm, op *op, uint8_t flags) {
    entry_flag(comm->ledger, &op->entry, FLAG_MISMATCH | flags);
    /* These two make this very pass find it blocked, and so wake the watchdog. */
    comm->next_check_at = 0;
    op->moved_in_pass = 0;
    return false;
}

/* Remembers a copy in which ranks have passed different dtypes. All ranks have published the step. */
static void remember_dtypes(comm *comm, op *op, uint64_t number) {
    int root = op->entry.call.peer;
    /* The other ranks exchange bytes only with the root, so if any dtype fits that, all is well. */
    if (root != NO_PEER && !segment_step(&comm->segment, root, number)->fingerprint.origin.dtype) return;
    uint64_t conflict = op->entry.call.kind;
    for (int rank = 0; rank < comm->segment.size; rank++) {
        conflict = mix_origin(conflict, segment_step(&comm->segment, rank, number)->fingerprint.origin);
    }
    comm_remember_conflict(comm, op, conflict, FLAG_DTYPES_DIFFER);
}

/* Whether all ranks have come with the same call. Those that are here are compared at once, so that a
 * mismatch does not wait for a rank that never comes. */
static bool agree(comm *comm, op *op, uint64_t number) {
    bool all_here = true;
    bool is_copy = only_copies(op);
    bool sites_differ = false;
    bool dtypes_differ = false;
    uint64_t balance = 0;
    uint64_t steps = 1;
    uint64_t sites = 0; /* A hash of all ranks' lines. */
    uint32_t site = 0;  /* The last rank's line that is to be compared. */
    origin typed = {0}; /* Likewise, the last dtype. */
    for (int rank = 0; rank < comm->segment.size; rank++) {
        step *step = segment_step(&comm->segment, rank, number);
        if (LOAD(step->number) != number) {
            all_here = false;
            continue;
        }
        const fingerprint *theirs = &step->fingerprint;
        if (memcmp(theirs, &op->fingerprint, offsetof(fingerprint, site))) return refuse(comm, op, 0);
        if (is_copy) {
            dtypes_differ |= dtypes_conflict(typed, theirs->origin);
            if (theirs->origin.dtype) typed = theirs->origin;
        } else if (theirs->site) {
            sites_differ |= site && site != theirs->site;
            site = theirs->site;
            sites = mix(sites + (uint64_t)rank, site);
        }
        balance += step->balance;
        steps = larger(steps, step->steps);
        if (op->weights) op->weights[rank] = step->weight;
    }
    if (sites_differ && comm->sites_must_agree) return refuse(comm, op, FLAG_SITES_DIFFER);
    if (!all_here) return false;
    /* Reductions and sparse calls keep something else in the balance's field. */
    if (balance && is_copy) return refuse(comm, op, 0);
    if (sites_differ) comm_remember_conflict(comm, op, sites, FLAG_SITES_DIFFER);
    if (dtypes_differ) remember_dtypes(comm, op, number);
    op->steps = steps;
    return true;
}

/* A sparse call is an all-gather whose sizes only step 0 tells. False if there is no memory for its result.
 */
static bool make_room_for_sparse(comm *comm, op *op, uint64_t number) {
    size_t *offsets = op->receive_offsets;
    for (int rank = 0; rank < comm->segment.size; rank++) {
        offsets[rank + 1] = offsets[rank] + segment_step(&comm->segment, rank, number)->bytes;
    }
    char *room = malloc(offsets[comm->segment.size] + 1); /* malloc(0) may return NULL. */
    if (!room) return false;
    view_wrap(&op->spare, room, offsets[comm->segment.size]);
    op->target = &op->spare;
    return true;
}

/* Taking a step. */

static bool all_published(const comm *comm, uint64_t number) {
    for (int rank = 0; rank < comm->segment.size; rank++) {
        if (LOAD(segment_step(&comm->segment, rank, number)->number) != number) return false;
    }
    return true;
}

static void publish(comm *comm, op *op, uint64_t number) {
    step *step = segment_step(&comm->segment, comm->rank, number);
    if (op->step == 0) {
        /* The diagnosis needs the running call's record, however full the ledger is. */
        entry_insist(comm->ledger, &op->entry);
        comm_hold_last(comm, op);
        if (op->source == &op->spare) view_read(&op->input, 0, op->input.bytes, op->spare.only.base);
    }
    if (!op->is_filled) collective_fill(comm, op, number);
    if (op->step == 0) describe(op, step);
    STORE(step->number, number); /* Last: it releases the buffer and the header to the other ranks. */
    /* Only the last rank to come wakes the others. Without the fence, two that come at once could each miss
     * the other's number, and nobody would be woken. */
    atomic_thread_fence(memory_order_seq_cst);
    if (all_published(comm, number)) segment_wake_all(&comm->segment);
    op->published = true;
    comm_moved(comm, op);
}

bool collective_advance(comm *comm, op *op) {
    uint64_t number = comm->steps_done + 1;
    bool moved = !op->published;
    if (moved) publish(comm, op, number);
    if (LOAD(op->entry.flags) & FLAG_MISMATCH) return false;
    if (op->step == 0 ? !agree(comm, op, number) : !all_published(comm, number)) return moved;
    if (op->step == 0 && op->entry.call.kind == KIND_SPARSE_ALL_REDUCE &&
        !make_room_for_sparse(comm, op, number)) {
        comm->out_of_memory = true; /* First: whoever sees the stop asks for its reason. */
        comm->stopped = true;
        return true;
    }
    collective_drain(comm, op, number);
    comm->steps_done = number;
    op->published = false;
    comm_moved(comm, op);
    op->step++;
    if (op->step == op->steps) {
        queue_remove(&comm->collectives, NULL);
        /* The next one has had no turn yet, so this pass must not record it as blocked. */
        if (comm->collectives.first) comm->collectives.first->moved_in_pass = comm->passes;
        comm_finish(comm, op, STATE_DONE);
    }
    return true;
}
