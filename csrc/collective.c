/* Collectives, as a series of steps. In each step a rank fills one of its two buffers, publishes
 * the step's number, waits until all ranks have, and drains what it needs from their buffers.
 *
 * - A rank that has published step s+1 has drained step s, so a buffer is free again two steps on.
 * - Step 0 carries the fingerprint, and nothing is drained until all of them agree.
 * - Step s reads range s of every input block before it writes range s of any output block, so an
 *   output block may be exactly an input block. Any other overlap works from a copy of the input.
 *
 * A "shared" buffer holds the same data for every reader; otherwise it has a slot for each other rank.
 * A two-phase all-reduce gives each rank one part of each chunk to reduce. Its slot for rank r holds
 * the input for r's part of chunk s, and one more slot holds its finished part of chunk s-1.
 */
#include <stdlib.h>
#include <string.h>

#include "comm.h"

/* Bytes reduced at a time where the result is copied on: it is still in cache then. */
#define TILE 16384
#define SHORT_TILE 2048

typedef struct {
    size_t offset, bytes;
} range;

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ull;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ull;
    return hash ^ hash >> 32;
}

static uint64_t pair_hash(int from, int to, size_t bytes) {
    return bytes ? mix(mix(1, (uint64_t)from << 8 | (uint64_t)to), bytes) : 0;
}

static range block(const size_t *offsets, int rank) {
    return (range){offsets[rank], offsets[rank + 1] - offsets[rank]};
}

static range slice(range whole, size_t index, size_t length) {
    size_t start = smaller(index * length, whole.bytes);
    return (range){whole.offset + start, smaller(length, whole.bytes - start)};
}

static range all_of(const view *view) { return (range){0, view->bytes}; }

static bool reduces_in_place(const op *op) {
    return op->entry.call.kind == KIND_ALL_REDUCE || op->entry.call.kind == KIND_REDUCE;
}

static bool has_slots(const op *op) { return op->send_offsets && op->send_offsets[0] == 0; }

static range sent_to(const op *op, int rank) {
    return has_slots(op) ? block(op->send_offsets, rank) : all_of(op->source);
}

static bool is_slotted(const op *op) { return op->two_phase || has_slots(op); }

/* Where rank `from` puts what `to` will read in that step. */
static char *payload(const comm *comm, const op *op, int from, int to, uint64_t number) {
    step *own = segment_step(&comm->segment, from, number);
    if (reduces_in_place(op) && op->source->bytes <= sizeof own->tiny) return own->tiny;
    /* Each pair of ranks trades places, so that each fills what it last read and still has in its cache.
     * Between cores that share no cache, this more than doubles the speed. */
    int size = comm->segment.size;
    bool slotted = is_slotted(op), traded = number / 2 % 2;
    int other = slotted ? to : size == 2 ? from ^ 1 : from, owner = traded ? other : from, guest = traded ? from : other;
    size_t slot = slotted ? (size_t)(guest - owner - 1 + (guest > owner ? 0 : size)) : 0;
    return (char *)(segment_step(&comm->segment, owner, number) + 1) + slot * op->chunk;
}

/* Planning, on the issuing thread. */

/* With `only` set, that rank has all the bytes. */
static bool set_offsets(size_t *offsets, int size, const size_t *sizes, size_t total, int only) {
    offsets[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        size_t even = only == NO_PEER ? total / (size_t)size : rank == only ? total : 0;
        offsets[rank + 1] = offsets[rank] + (sizes ? sizes[rank] : even);
    }
    return offsets[size] == total;
}

static bool overlap_is_safe(const comm *comm, const op *op) {
    if (reduces_in_place(op)) return !views_overlap(op->source, op->source);
    if (!views_overlap(op->source, op->target)) return true;
    for (int to = 0; to < comm->segment.size; to++) {
        range in = sent_to(op, to);
        uintptr_t a = (uintptr_t)view_flat(op->source, in.offset, in.bytes);
        for (int from = 0; from < comm->segment.size && in.bytes; from++) {
            range out = block(op->receive_offsets, from);
            uintptr_t b = (uintptr_t)view_flat(op->target, out.offset, out.bytes);
            if (out.bytes && (!a || !b || (a != b && a < b + out.bytes && b < a + in.bytes))) return false;
        }
    }
    return true;
}

static int plan_blocks(comm *comm, op *op, const size_t *send_sizes, const size_t *receive_sizes) {
    int size = comm->segment.size, me = comm->rank, root = op->entry.call.peer, kind = op->entry.call.kind;
    op->send_offsets = malloc(2 * ((size_t)size + 1) * sizeof(size_t));
    if (!op->send_offsets) return ENOMEM;
    op->receive_offsets = op->send_offsets + size + 1;
    op->send_offsets[0] = SIZE_MAX; /* A shared buffer, unless set below. */
    if (kind == KIND_SCATTER || kind == KIND_REDUCE_SCATTER || kind == KIND_ALL_TO_ALL) {
        if (!set_offsets(op->send_offsets, size, send_sizes, op->input.bytes, NO_PEER)) return EINVAL;
    }
    int only = kind == KIND_BROADCAST || kind == KIND_SCATTER ? root : kind == KIND_REDUCE_SCATTER ? me : NO_PEER;
    if (!set_offsets(op->receive_offsets, size, receive_sizes, op->output.bytes, only)) return EINVAL;

    size_t longest = 0;
    for (int rank = 0; rank < size; rank++) {
        size_t sent = sent_to(op, rank).bytes, received = block(op->receive_offsets, rank).bytes;
        longest = larger(longest, larger(sent, received));
        if (kind == KIND_ALL_GATHER || kind == KIND_REDUCE_SCATTER) {
            op->entry.call.signature = mix(op->entry.call.signature + 1, kind == KIND_ALL_GATHER ? received : sent);
            if (rank == me && sent != received) return EINVAL;
        } else if (kind == KIND_GATHER || kind == KIND_SCATTER || kind == KIND_ALL_TO_ALL) {
            if (kind != KIND_GATHER || rank == root) op->balance += pair_hash(me, rank, sent);
            op->balance -= pair_hash(rank, me, received);
        }
    }
    view_will_be_filled(&op->output);
    if (kind == KIND_BROADCAST) op->fingerprint.count = longest;
    if (has_slots(op)) op->chunk = op->chunk / larger((size_t)size - 1, 1) / CACHE_LINE * CACHE_LINE;
    op->steps = divide_up(longest, op->chunk);
    return 0;
}

int collective_plan(comm *comm, op *op, const size_t *send_sizes, const size_t *receive_sizes) {
    call *call = &op->entry.call;
    size_t size = (size_t)comm->segment.size;
    op->chunk = comm->segment.buffer_bytes;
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
        if (op->loops.weigh && !(op->weights = malloc(size * sizeof(double)))) return ENOMEM;
    }
    if (op->loops.fold || call->kind == KIND_SPARSE_ALL_REDUCE) {
        op->fingerprint.dtype = call->dtype;
        op->fingerprint.reduce_op = call->reduce_op;
    }
    op->fingerprint.kind = call->kind;
    op->fingerprint.root = (uint8_t)call->peer;
    op->fingerprint.signature = call->signature;
    if (!overlap_is_safe(comm, op)) {
        char *copy = malloc(op->input.bytes);
        if (!copy) return ENOMEM;
        view_wrap(&op->spare, copy, op->input.bytes);
        op->source = &op->spare;
    }
    return 0;
}

/* Moving data. */

static range part(const comm *comm, const op *op, uint64_t chunk, int rank) {
    size_t size = (size_t)comm->segment.size;
    range whole = slice(all_of(op->source), chunk, op->chunk * size);
    return slice(whole, (size_t)rank, whole_lines(divide_up(whole.bytes, size)));
}

static void fill(const comm *comm, const op *op, uint64_t number) {
    int kind = op->entry.call.kind;
    if (is_slotted(op)) {
        for (int rank = 0; rank < comm->segment.size; rank++) {
            if (rank == comm->rank) continue;
            range in = op->two_phase ? part(comm, op, op->step, rank) : slice(sent_to(op, rank), op->step, op->chunk);
            view_read(op->source, in.offset, in.bytes, payload(comm, op, comm->rank, rank, number));
        }
    } else if (comm->segment.size > 1 &&
               !((kind == KIND_REDUCE || kind == KIND_GATHER) && op->entry.call.peer == comm->rank)) {
        range in = slice(all_of(op->source), op->step, op->chunk);
        view_read(op->source, in.offset, in.bytes, payload(comm, op, comm->rank, comm->rank, number));
    }
}

/* Reduces this rank's range `in` with what the others have put out for it. */
static void drain_reduction(const comm *comm, const op *op, uint64_t number, range in, size_t out, char *shared) {
    static const double unweighted[MAX_RANKS];
    _Alignas(CACHE_LINE) char gathered[TILE], result[TILE];
    const char *inputs[MAX_RANKS];
    /* The next step's input is fetched from memory meanwhile, a little at a time. */
    range next = slice(all_of(op->source), op->step + 1, op->chunk);
    const char *ahead = op->source->bytes >= MIN_UNCACHED_BYTES && !is_slotted(op) ? view_flat(op->source, next.offset, next.bytes) : NULL;
    size_t tile = ahead ? SHORT_TILE : TILE;
    for (size_t at = 0; at < in.bytes; at += tile) {
        size_t bytes = smaller(tile, in.bytes - at);
        for (size_t i = at; ahead && i < smaller(at + bytes, next.bytes); i += CACHE_LINE) __builtin_prefetch(ahead + i);
        for (int rank = 0; rank < comm->segment.size; rank++) inputs[rank] = payload(comm, op, rank, comm->rank, number) + at;
        if (!(inputs[comm->rank] = view_flat(op->source, in.offset + at, bytes))) {
            view_read(op->source, in.offset + at, bytes, gathered);
            inputs[comm->rank] = gathered;
        }
        char *direct = op->target ? view_flat(op->target, out + at, bytes) : NULL;
        char *into = direct ? direct : result;
        reduce(&op->loops, into, inputs, op->weights ? op->weights : unweighted, comm->segment.size, bytes);
        if (shared) memcpy(shared + at, into, bytes);
        if (op->target && !direct) view_write(op->target, out + at, bytes, result);
    }
}

static void drain_two_phase(const comm *comm, const op *op, uint64_t number) {
    for (int rank = 0; rank < comm->segment.size && op->step > 0 && op->target; rank++) {
        if (rank == comm->rank) continue;
        range out = part(comm, op, op->step - 1, rank);
        view_write(op->target, out.offset, out.bytes, payload(comm, op, rank, rank, number));
    }
    range mine = part(comm, op, op->step, comm->rank);
    drain_reduction(comm, op, number, mine, mine.offset, payload(comm, op, comm->rank, comm->rank, number + 1));
}

static void copy_own_block(const comm *comm, const op *op) {
    range in = slice(sent_to(op, comm->rank), op->step, op->chunk);
    range out = slice(block(op->receive_offsets, comm->rank), op->step, op->chunk);
    const char *flat = view_flat(op->source, in.offset, out.bytes);
    if (flat) {
        if (flat != view_flat(op->target, out.offset, out.bytes)) view_write(op->target, out.offset, out.bytes, flat);
        return;
    }
    char tile[TILE];
    for (size_t at = 0; at < out.bytes; at += TILE) {
        view_read(op->source, in.offset + at, smaller(TILE, out.bytes - at), tile);
        view_write(op->target, out.offset + at, smaller(TILE, out.bytes - at), tile);
    }
}

static void drain(const comm *comm, const op *op, uint64_t number) {
    if (op->two_phase) {
        drain_two_phase(comm, op, number);
    } else if (op->loops.fold) {
        range in = slice(sent_to(op, comm->rank), op->step, op->chunk);
        if (op->target) drain_reduction(comm, op, number, in, op->step * op->chunk, NULL);
    } else {
        copy_own_block(comm, op); /* First: another rank's block may land on its input. */
        for (int rank = 0; rank < comm->segment.size; rank++) {
            range out = slice(block(op->receive_offsets, rank), op->step, op->chunk);
            if (rank != comm->rank) view_write(op->target, out.offset, out.bytes, payload(comm, op, rank, comm->rank, number));
        }
    }
}

/* Agreeing, in step 0. */

static void describe(const op *op, step *step) {
    step->fingerprint = op->fingerprint;
    step->steps = op->steps;
    if (op->loops.fold) step->weight = op->weight;
    else if (op->entry.call.kind == KIND_SPARSE_ALL_REDUCE) step->bytes = op->source->bytes;
    else step->balance = op->balance;
}

static bool refuse(comm *comm, op *op, uint8_t flags) {
    entry_flag(comm->ledger, &op->entry, FLAG_MISMATCH | flags);
    comm->next_check_at = 0;
    op->moved_in_pass = 0;
    return false;
}

/* Keeps the record of the first call at each combination of lines, for the monitor to warn about. */
static void remember_conflict(comm *comm, op *op, uint64_t conflict) {
    for (int i = 0; i < comm->conflict_count; i++) {
        if (comm->conflicts[i] == conflict) return;
    }
    if (comm->conflict_count == MAX_SITE_CONFLICTS) return;
    entry_flag(comm->ledger, &op->entry, FLAG_SITES_DIFFER);
    comm->conflicts[comm->conflict_count] = conflict;
    comm->conflict_records[comm->conflict_count++] = entry_hold(comm->ledger, &op->entry);
    comm_alarm(comm);
}

/* Whether all ranks have come with the same call. Those that are here are compared without the rest. */
static bool agree(comm *comm, op *op, uint64_t number) {
    bool all_here = true, sites_differ = false;
    uint64_t balance = 0, steps = 1, sites = 0;
    uint32_t site = 0;
    for (int rank = 0; rank < comm->segment.size; rank++) {
        step *step = segment_step(&comm->segment, rank, number);
        if (LOAD(step->number) != number) {
            all_here = false;
            continue;
        }
        const fingerprint *theirs = &step->fingerprint;
        if (memcmp(theirs, &op->fingerprint, offsetof(fingerprint, site))) return refuse(comm, op, 0);
        if (theirs->site) {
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
    if (balance && !op->loops.fold && op->entry.call.kind != KIND_SPARSE_ALL_REDUCE) return refuse(comm, op, 0);
    if (sites_differ) remember_conflict(comm, op, sites);
    op->steps = steps;
    return true;
}

static bool make_room_for_sparse(comm *comm, op *op, uint64_t number) {
    size_t *offsets = op->receive_offsets;
    for (int rank = 0; rank < comm->segment.size; rank++) {
        offsets[rank + 1] = offsets[rank] + segment_step(&comm->segment, rank, number)->bytes;
    }
    char *room = malloc(offsets[comm->segment.size] + 1);
    if (!room) return false;
    view_wrap(&op->spare, room, offsets[comm->segment.size]);
    op->target = &op->spare;
    return true;
}

static bool all_published(const comm *comm, uint64_t number) {
    for (int rank = 0; rank < comm->segment.size; rank++) {
        if (LOAD(segment_step(&comm->segment, rank, number)->number) != number) return false;
    }
    return true;
}

static void publish(comm *comm, op *op, uint64_t number) {
    step *step = segment_step(&comm->segment, comm->rank, number);
    if (op->step == 0) {
        entry_insist(comm->ledger, &op->entry);
        comm_hold_last(comm, op);
        if (op->source == &op->spare) view_read(&op->input, 0, op->input.bytes, op->spare.only.base);
    }
    fill(comm, op, number);
    if (op->step == 0) describe(op, step);
    STORE(step->number, number);
    atomic_thread_fence(memory_order_seq_cst);
    /* Only the last to come wakes the others. If two come at once, the fence lets one see both. */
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
    if (op->step == 0 && op->entry.call.kind == KIND_SPARSE_ALL_REDUCE && !make_room_for_sparse(comm, op, number)) {
        comm->stopped = comm->out_of_memory = true;
        return true;
    }
    drain(comm, op, number);
    comm->steps_done = number;
    op->published = false;
    comm_moved(comm, op);
    if (++op->step == op->steps) {
        queue_remove(&comm->collectives, NULL);
        /* The next one has had no look yet, so it is not known to be stuck. */
        if (comm->collectives.first) comm->collectives.first->moved_in_pass = comm->passes;
        comm_finish(comm, op, STATE_DONE);
    }
    return true;
}
