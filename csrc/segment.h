/* The memory that a group's ranks share. It starts as zeros.
 *
 *   control | one region per rank
 *   region:   bell | step 0, buffer | step 1, buffer | a channel to each rank | verdict
 *
 * A rank writes only its own region, except for other ranks' bells, the tails of its inbound channels,
 * and the buffers that two ranks trade.
 */
#pragma once

#include "os.h"

/* Neighbouring cache lines are fetched in pairs, so words with different writers stay two apart. */
#define APART _Alignas(2 * CACHE_LINE)

typedef struct {
    APART _Atomic uint32_t verdict_owner; /* One more than the rank whose verdict stands; set once. */
    _Atomic uint64_t departed;     /* Ranks that have left the group or died. */
} control;

typedef struct {
    APART _Atomic uint32_t wakeups, sleepers;
} doorbell;

/* What must be equal on all ranks. */
typedef struct {
    uint64_t count, signature;
    uint8_t kind, dtype, reduce_op, root;
    uint32_t site; /* Compared only if neither is zero. */
} fingerprint;

/* One cache line: whoever sees `number` has the fingerprint and a tiny payload with it. */
typedef struct {
    APART _Atomic uint64_t number;
    fingerprint fingerprint;
    uint64_t steps;
    union {
        uint64_t balance; /* Copies: sums to zero over all ranks if the sizes agree pair by pair. */
        uint64_t bytes;   /* A sparse tensor: the size of this rank's part. */
        double weight;    /* Reductions: this rank's factor. */
    };
    char tiny[16];
} step;
_Static_assert(offsetof(step, tiny) + sizeof((step *)0)->tiny == CACHE_LINE, "a step is one cache line");

typedef struct {
    APART _Atomic uint64_t head; /* Bytes written, ever. */
    APART _Atomic uint64_t tail; /* Bytes read, ever. */
} channel;

typedef struct {
    uint64_t bytes;
    char data[];
} verdict_area;

typedef struct {
    char *base;
    int size;
    size_t buffer_bytes, ring_bytes, verdict_bytes; /* Multiples of two cache lines. */
} segment;

static inline size_t segment_steps_end(const segment *s) {
    return sizeof(doorbell) + 2 * (sizeof(step) + s->buffer_bytes);
}
static inline size_t segment_channels_end(const segment *s) {
    return segment_steps_end(s) + (size_t)s->size * (sizeof(channel) + s->ring_bytes);
}
static inline size_t segment_region_start(const segment *s, int rank) {
    return sizeof(control) + (size_t)rank * (segment_channels_end(s) + s->verdict_bytes);
}
static inline size_t segment_bytes(const segment *s) { return segment_region_start(s, s->size); }

static inline char *segment_region(const segment *s, int rank) { return s->base + segment_region_start(s, rank); }
static inline control *segment_control(const segment *s) { return (control *)s->base; }
static inline doorbell *segment_doorbell(const segment *s, int rank) { return (doorbell *)segment_region(s, rank); }
static inline step *segment_step(const segment *s, int rank, uint64_t number) {
    return (step *)(segment_region(s, rank) + sizeof(doorbell) + number % 2 * (sizeof(step) + s->buffer_bytes));
}
static inline channel *segment_channel(const segment *s, int from, int to) {
    return (channel *)(segment_region(s, from) + segment_steps_end(s) + (size_t)to * (sizeof(channel) + s->ring_bytes));
}
static inline verdict_area *segment_verdict(const segment *s, int rank) {
    return (verdict_area *)(segment_region(s, rank) + segment_channels_end(s));
}

/* Wakes a rank's sleeping threads. A full fence must stand between this and the news. */
static inline void segment_wake_after_fence(const segment *s, int rank) {
    doorbell *doorbell = segment_doorbell(s, rank);
    if (atomic_load(&doorbell->sleepers)) {
        doorbell->wakeups++;
        futex_wake(&doorbell->wakeups);
    }
}
static inline void segment_wake(const segment *s, int rank) {
    atomic_thread_fence(memory_order_seq_cst);
    segment_wake_after_fence(s, rank);
}
static inline void segment_wake_all(const segment *s) {
    atomic_thread_fence(memory_order_seq_cst);
    for (int rank = 0; rank < s->size; rank++) segment_wake_after_fence(s, rank);
}
