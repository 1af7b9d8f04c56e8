/* The layout of the memory that a group's ranks share, and how one rank wakes another.
 *
 *   segment:  control | one region for each rank
 *   region:   doorbell | step 0, buffer | step 1, buffer | a channel and ring to each rank | verdict
 *
 * - It starts as zeros, which is a valid state, so no rank has to initialise it.
 * - It holds no lock, so a rank that dies or is stopped cannot leave one held.
 * - A rank writes only its own region, except for the control block, other ranks' doorbells, the tails and
 *   choices of its inbound channels, and the buffers that two ranks swap (see `payload` in
 *   collective_data.c).
 */
#pragma once

#include "os.h"

/* Neighbouring cache lines are fetched in pairs, so words with different writers stay two lines apart. */
#define APART _Alignas(2 * CACHE_LINE)

typedef struct {
    /* One more than the rank whose verdict stands, or 0. It is set once, after that verdict is written. */
    APART _Atomic uint32_t verdict_owner;
    /* A bit for each rank that has left the group or died. */
    _Atomic uint64_t departed;
} control;

/* What a rank's threads sleep on.
 *
 * A sleeper counts itself, makes a full fence, and looks for news once more. A waker writes its news, makes
 * a full fence, and reads the count. So either the sleeper sees the news or the waker sees the sleeper, and
 * a rank with no sleeper costs no system call. */
typedef struct {
    APART _Atomic uint32_t wakeups; /* The futex word. Changing it also stops a thread about to sleep. */
    APART _Atomic uint32_t sleepers;
} doorbell;

/* What a rank tells the others of a tensor that is only copied. A difference gets a warning, and no more. */
typedef struct {
    uint32_t dtype : 8; /* 0 if it is not to be compared. */
    uint32_t site : 24; /* The rank's own number for the user's line. It tells a new conflict from an old. */
} origin;

/* What must be equal on all ranks of a collective. Up to `site` it is compared with memcmp, so it must have
 * no padding. A field that need not agree in some kind of call is 0 there. */
typedef struct {
    uint64_t count; /* In bytes. */
    uint64_t signature;
    uint8_t kind;
    uint8_t dtype;
    uint8_t reduce_op;
    uint8_t root;
    union {
        uint32_t site; /* Reductions: the hash of the user's line. It is compared only if neither is zero. */
        origin origin; /* Calls that only copy. */
    };
} fingerprint;

/* How a piece of data was written, which its reader is told. See stores.h. */
typedef struct {
    uint32_t duration; /* 0 if it was not timed. */
    bool streamed;
} write_report;

/* The header of a step buffer. It is one cache line, so that whoever sees `number` has fetched the
 * fingerprint and a tiny payload with it. */
typedef struct {
    APART _Atomic uint64_t number; /* Stored last: it releases the rest, and the buffer, to the readers. */
    fingerprint fingerprint;
    uint64_t steps; /* How many this rank needs for the call. All ranks take the largest number. */
    union {
        uint64_t balance; /* Copies: sums to zero over all ranks if the sizes agree pair by pair. */
        uint64_t bytes;   /* A sparse tensor: the size of this rank's entries. */
        double weight;    /* Reductions: this rank's factor. */
    };
    union {
        char tiny[16];       /* The input of a reduction that is no larger than this. */
        write_report report; /* See `chooses_stores` in collective_data.c. */
    };
} step;
_Static_assert(offsetof(step, tiny) + sizeof((step *)0)->tiny == CACHE_LINE, "a step is one cache line");

/* The header of a ring of packets with one writer and one reader. */
typedef struct {
    APART _Atomic uint64_t head; /* Bytes ever written. Storing it releases the packets to the reader. */
    APART _Atomic uint64_t tail; /* Bytes ever read. Storing it gives their room back to the writer. */
    /* The reader writes these two, for messages and for collectives. See stores.h. */
    APART _Atomic bool streams;
    _Atomic bool wants_trial;
} channel;

typedef struct {
    uint64_t bytes;
    char data[];
} verdict_area;

/* A process's own description of the mapping. The sizes are multiples of two cache lines. */
typedef struct {
    char *base;
    int size; /* The number of ranks. */
    size_t buffer_bytes;
    size_t ring_bytes;
    size_t verdict_bytes;
} segment;

/* Offsets within a region. */

static inline size_t segment_steps_end(const segment *s) {
    return sizeof(doorbell) + 2 * (sizeof(step) + s->buffer_bytes);
}
static inline size_t segment_channels_end(const segment *s) {
    return segment_steps_end(s) + (size_t)s->size * (sizeof(channel) + s->ring_bytes);
}

/* Offsets within the segment. */

static inline size_t segment_region_start(const segment *s, int rank) {
    return sizeof(control) + (size_t)rank * (segment_channels_end(s) + s->verdict_bytes);
}
static inline size_t segment_bytes(const segment *s) { return segment_region_start(s, s->size); }

/* Addresses. */

static inline char *segment_region(const segment *s, int rank) {
    return s->base + segment_region_start(s, rank);
}
static inline control *segment_control(const segment *s) { return (control *)s->base; }
static inline doorbell *segment_doorbell(const segment *s, int rank) {
    return (doorbell *)segment_region(s, rank);
}
static inline step *segment_step(const segment *s, int rank, uint64_t number) {
    return (step *)(segment_region(s, rank) + sizeof(doorbell) +
                    number % 2 * (sizeof(step) + s->buffer_bytes));
}
static inline channel *segment_channel(const segment *s, int from, int to) {
    return (channel *)(segment_region(s, from) + segment_steps_end(s) +
                       (size_t)to * (sizeof(channel) + s->ring_bytes));
}
static inline verdict_area *segment_verdict(const segment *s, int rank) {
    return (verdict_area *)(segment_region(s, rank) + segment_channels_end(s));
}

/* Wakes a rank's sleeping threads. The caller has made a full fence since it wrote the news. */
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
    for (int rank = 0; rank < s->size; rank++) {
        segment_wake_after_fence(s, rank);
    }
}
