/* What collective.c and collective_data.c share. The first describes the protocol. */
#pragma once

#include "comm.h"

/* Some bytes of a view. */
typedef struct {
    size_t offset;
    size_t bytes;
} range;

static inline range block(const size_t *offsets, int rank) {
    return (range){offsets[rank], offsets[rank + 1] - offsets[rank]};
}

static inline range all_of(const view *view) { return (range){0, view->bytes}; }

static inline bool are_apart(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    return (uintptr_t)a + a_bytes <= (uintptr_t)b || (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

static inline bool reduces_in_place(const op *op) {
    return op->entry.call.kind == KIND_ALL_REDUCE || op->entry.call.kind == KIND_REDUCE;
}

/* Whether the input has a different block for each rank. */
static inline bool has_send_blocks(const op *op) { return op->send_offsets && op->send_offsets[0] == 0; }

static inline range sent_to(const op *op, int rank) {
    return has_send_blocks(op) ? block(op->send_offsets, rank) : all_of(op->source);
}

/* collective_data.c. `op->step` counts this call's steps, and `number` those of all the group's collectives.
 * Both need `drive_lock`. */

/* Copies this step's slices of the input to where the other ranks will read them. */
void collective_fill(const comm *, const op *, uint64_t number);
/* Writes this step's slices of the output, once all ranks have published the step. */
void collective_drain(const comm *, op *, uint64_t number);
