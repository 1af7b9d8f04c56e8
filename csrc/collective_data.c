/* Moves the data of a collective's step: into this rank's buffer, and out of the others' buffers.
 * collective.c describes the protocol and its terms. */
#include <string.h>

#include "collective.h"

/* How many bytes are reduced or gathered at a time. They are still in the cache when they are copied on. */
#define TILE 16384
/* The tile of a reduction between contiguous tensors. It is short, so that the processor overlaps the
 * reads of both halves with the side copy. */
#define SHORT_TILE 1024

/* One of the slices of that length into which the range is cut. Past the end, it is short or empty. */
static range slice(range whole, size_t index, size_t length) {
    size_t start = smaller(index * length, whole.bytes);
    return (range){whole.offset + start, smaller(length, whole.bytes - start)};
}

static bool is_slotted(const op *op) { return op->two_phase || has_send_blocks(op); }

static bool is_tiny(const op *op) {
    return reduces_in_place(op) && op->source->bytes <= sizeof((step *)0)->tiny;
}

/* Whether data flows one way between two ranks, so that stores.h chooses the kind of stores. Where it flows
 * both ways, swapping buffers is faster. With more ranks, a buffer may have several readers. */
static bool chooses_stores(const comm *comm, const op *op) {
    return comm->segment.size == 2 && op->entry.call.peer != NO_PEER && !op->two_phase && !is_tiny(op);
}

/* Where rank `from` puts what rank `to` will read in the step with that number. */
static char *payload(const comm *comm, const op *op, int from, int to, uint64_t number) {
    step *own = segment_step(&comm->segment, from, number);
    if (is_tiny(op)) return own->tiny;
    /* Each time that a buffer is used again, the writer and the reader swap memory, so that each fills what
     * it last read and still has in its cache. Between cores that share no cache, this more than doubles
     * the speed. A buffer with several readers cannot be swapped, so its writer is its own partner. */
    int size = comm->segment.size;
    bool slotted = is_slotted(op);
    bool swapped = number / 2 % 2;
    int partner = slotted ? to : size == 2 ? from ^ 1 : from;
    int owner = swapped ? partner : from;
    int guest = swapped ? from : partner;
    /* Slots count round the circle from the rank after the owner. The last one is the owner's own. */
    size_t slot = slotted ? (size_t)(guest - owner - 1 + (guest > owner ? 0 : size)) : 0;
    return (char *)(segment_step(&comm->segment, owner, number) + 1) + slot * op->chunk;
}

/* The part of a chunk that a rank reduces in a two-phase call. */
static range part(const comm *comm, const op *op, uint64_t chunk, int rank) {
    size_t size = (size_t)comm->segment.size;
    range whole = slice(all_of(op->source), chunk, op->chunk * size);
    return slice(whole, (size_t)rank, whole_lines(divide_up(whole.bytes, size)));
}

/* Copies a range of the input to where rank `to` will read it. */
static void fill_for(const comm *comm, const op *op, uint64_t number, int to, range in) {
    char *into = payload(comm, op, comm->rank, to, number);
    if (chooses_stores(comm, op)) {
        int other = comm->rank ^ 1;
        channel *channel = segment_channel(&comm->segment, comm->rank, other);
        segment_step(&comm->segment, comm->rank, number)->report =
            stores_write(&comm->stores[other], channel, op->source, in.offset, in.bytes, into);
    } else {
        view_read(op->source, in.offset, in.bytes, into);
    }
}

void collective_fill(const comm *comm, const op *op, uint64_t number) {
    int kind = op->entry.call.kind;
    if (is_slotted(op)) {
        for (int rank = 0; rank < comm->segment.size; rank++) {
            if (rank == comm->rank) continue;
            range in = op->two_phase ? part(comm, op, op->step, rank)
                                     : slice(sent_to(op, rank), op->step, op->chunk);
            fill_for(comm, op, number, rank, in);
        }
    } else if (comm->segment.size > 1) {
        /* Nobody reads the input of the root of a reduce or a gather. */
        bool is_unread = (kind == KIND_REDUCE || kind == KIND_GATHER) && op->entry.call.peer == comm->rank;
        range in = is_unread ? (range){0, 0} : slice(all_of(op->source), op->step, op->chunk);
        fill_for(comm, op, number, comm->rank, in);
    }
}

/* For a short tile, compilers turn memcpy into a string instruction, which overlaps with nothing. */
static void copy_tile(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        memcpy(to + at, from + at, CACHE_LINE);
    }
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

static const double *weights_of(const op *op) {
    static const double unweighted[MAX_RANKS];
    return op->weights ? op->weights : unweighted;
}

/* Reduces contiguous inputs into `out`, and also into `shared` if that is not NULL. Makes the side copy. */
static void reduce_flat(const comm *comm, const op *op, const char *const *starts, size_t bytes, char *out,
                        char *shared, side_copy side) {
    const char *inputs[MAX_RANKS];
    size_t tiles = divide_up(bytes, SHORT_TILE);
    for (size_t turn = 0; turn < tiles; turn++) {
        size_t index = turn / 2 + (turn % 2 ? divide_up(tiles, 2) : 0); /* See MIN_HALVED_BYTES. */
        range tile = slice((range){0, bytes}, index, SHORT_TILE);
        for (int rank = 0; rank < comm->segment.size; rank++) {
            inputs[rank] = starts[rank] + tile.offset;
        }
        reduce(&op->loops, out + tile.offset, inputs, weights_of(op), comm->segment.size, tile.bytes);
        if (shared) copy_tile(shared + tile.offset, out + tile.offset, tile.bytes);
        range aside = slice((range){0, side.bytes}, index, SHORT_TILE);
        if (aside.bytes) copy_tile(side.to + aside.offset, side.from + aside.offset, aside.bytes);
    }
}

/* The next step's fill as a side copy of at most `limit` bytes, in a reduction of two ranks. Its buffer is
 * free, because both ranks have published this step. */
static side_copy next_fill(const comm *comm, const op *op, uint64_t number, size_t limit) {
    if (comm->segment.size != 2 || op->two_phase || chooses_stores(comm, op)) return NO_SIDE_COPY;
    int other = comm->rank ^ 1;
    range next = slice(sent_to(op, other), op->step + 1, op->chunk);
    const char *from = next.bytes <= limit ? view_flat(op->source, next.offset, next.bytes) : NULL;
    if (!from) return NO_SIDE_COPY;
    return (side_copy){payload(comm, op, comm->rank, other, number + 1), from, next.bytes};
}

/* Reduces this rank's range `in` with what the others have published for it. The result goes to offset `out`
 * of the target, if there is one, and also to `shared`, if that is not NULL. */
static void drain_reduction(const comm *comm, op *op, uint64_t number, range in, size_t out, char *shared) {
    _Alignas(CACHE_LINE) char gathered[TILE]; /* For an input that is not contiguous. */
    _Alignas(CACHE_LINE) char result[TILE];   /* For an output that is not. */
    const char *inputs[MAX_RANKS];
    bool is_flat =
        op->target && view_flat(op->source, in.offset, in.bytes) && view_flat(op->target, out, in.bytes);
    size_t tile = is_flat ? in.bytes : TILE;
    side_copy side = is_flat ? next_fill(comm, op, number, in.bytes) : NO_SIDE_COPY;
    op->is_filled = side.bytes != 0;
    for (size_t at = 0; at < in.bytes; at += tile) {
        size_t bytes = smaller(tile, in.bytes - at);
        for (int rank = 0; rank < comm->segment.size; rank++) {
            inputs[rank] = payload(comm, op, rank, comm->rank, number) + at;
        }
        const char **own = &inputs[comm->rank];
        *own = view_flat(op->source, in.offset + at, bytes);
        if (!*own) {
            view_read(op->source, in.offset + at, bytes, gathered);
            *own = gathered;
        }
        char *direct = op->target ? view_flat(op->target, out + at, bytes) : NULL;
        reduce_flat(comm, op, inputs, bytes, direct ? direct : result, shared ? shared + at : NULL, side);
        if (op->target && !direct) view_write(op->target, out + at, bytes, result);
    }
}

/* Collects the others' finished parts of the last chunk, and reduces this rank's part of the current one.
 * That goes straight into the next step's buffer, which is free because all ranks have published this step.
 */
static void drain_two_phase(const comm *comm, op *op, uint64_t number) {
    for (int rank = 0; rank < comm->segment.size && op->step > 0 && op->target; rank++) {
        if (rank == comm->rank) continue;
        range out = part(comm, op, op->step - 1, rank);
        view_fetch(op->target, out.offset, out.bytes, payload(comm, op, rank, rank, number), NO_SIDE_COPY);
    }
    range mine = part(comm, op, op->step, comm->rank);
    drain_reduction(comm, op, number, mine, mine.offset,
                    payload(comm, op, comm->rank, comm->rank, number + 1));
}

/* Copies this step's slice of the block that the rank sends to itself, which needs no shared memory. */
static void copy_own_block(const comm *comm, const op *op) {
    range in = slice(sent_to(op, comm->rank), op->step, op->chunk);
    range out = slice(block(op->receive_offsets, comm->rank), op->step, op->chunk);
    const char *flat = view_flat(op->source, in.offset, out.bytes);
    if (flat) {
        bool is_in_place = flat == view_flat(op->target, out.offset, out.bytes);
        if (!is_in_place) view_write(op->target, out.offset, out.bytes, flat);
        return;
    }
    char tile[TILE];
    for (size_t at = 0; at < out.bytes; at += TILE) {
        view_read(op->source, in.offset + at, smaller(TILE, out.bytes - at), tile);
        view_write(op->target, out.offset + at, smaller(TILE, out.bytes - at), tile);
    }
}

/* `copy_own_block` as a side copy of the read into `beside`, or none if it cannot be one. */
static side_copy own_block_beside(const comm *comm, const op *op, range beside) {
    range in = slice(sent_to(op, comm->rank), op->step, op->chunk);
    range out = slice(block(op->receive_offsets, comm->rank), op->step, op->chunk);
    side_copy side = {
        .to = view_flat(op->target, out.offset, out.bytes),
        .from = view_flat(op->source, in.offset, out.bytes),
        .bytes = out.bytes,
    };
    const char *fetched = view_flat(op->target, beside.offset, beside.bytes);
    if (!side.to || !side.from || !fetched || side.from == side.to) return NO_SIDE_COPY;
    if (op->target->streams) return NO_SIDE_COPY;
    /* The other block may land on this one's input, or on its output if a tensor was passed twice. */
    bool is_apart = are_apart(side.from, side.bytes, fetched, beside.bytes) &&
                    are_apart(side.to, side.bytes, fetched, beside.bytes);
    return is_apart ? side : NO_SIDE_COPY;
}

/* Copies all ranks' slices to the output. Returns how many bytes the next rank's has. */
static size_t drain_copies(const comm *comm, const op *op, uint64_t number) {
    int size = comm->segment.size;
    range first = slice(block(op->receive_offsets, (comm->rank + 1) % size), op->step, op->chunk);
    side_copy side = size > 1 ? own_block_beside(comm, op, first) : NO_SIDE_COPY;
    if (!side.bytes) copy_own_block(comm, op); /* First: another rank's block may land on its input. */
    for (int distance = 1; distance < size; distance++) {
        int rank = (comm->rank + distance) % size;
        range out = slice(block(op->receive_offsets, rank), op->step, op->chunk);
        const char *from = payload(comm, op, rank, comm->rank, number);
        view_fetch(op->target, out.offset, out.bytes, from, distance == 1 ? side : NO_SIDE_COPY);
    }
    return first.bytes;
}

/* Returns how many bytes it has read from the other rank, if there are two. */
static size_t drain_one_phase(const comm *comm, op *op, uint64_t number) {
    if (!op->loops.fold) return drain_copies(comm, op, number);
    if (!op->target) return 0;
    range in = slice(sent_to(op, comm->rank), op->step, op->chunk);
    drain_reduction(comm, op, number, in, op->step * op->chunk, NULL);
    return in.bytes;
}

void collective_drain(const comm *comm, op *op, uint64_t number) {
    if (op->two_phase) {
        drain_two_phase(comm, op, number);
        return;
    }
    if (!chooses_stores(comm, op)) {
        drain_one_phase(comm, op, number);
        return;
    }
    int other = comm->rank ^ 1;
    write_report report = segment_step(&comm->segment, other, number)->report;
    uint64_t began = stores_begin_read(report);
    size_t bytes = drain_one_phase(comm, op, number);
    channel *channel = segment_channel(&comm->segment, other, comm->rank);
    stores_end_read(&comm->stores[other], channel, report, bytes, began);
}
