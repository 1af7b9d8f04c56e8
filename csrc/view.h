/* A view presents any number of tensors, strided or not, as one sequence of bytes in logical order.
 *
 * The protocols copy ranges of it to and from flat memory, so no tensor has to be made contiguous first.
 * A view does not own the tensors' memory.
 */
#pragma once

#include "os.h"

typedef struct {
    size_t size;
    size_t stride; /* In bytes. */
} dimension;

/* A range of one tensor's bytes. */
typedef struct {
    char *base;
    size_t start; /* Its offset in the view. */
    size_t bytes;
    /* A strided tensor is a sequence of contiguous runs of `run` bytes each, which the dimensions arrange.
     * The piece begins `skip` bytes into that sequence. */
    size_t skip;
    size_t run;
    int depth;             /* The number of dimensions. */
    dimension *dimensions; /* Outermost first, or NULL if the piece is contiguous. */
} piece;

typedef struct {
    piece *pieces;
    size_t count;
    size_t bytes;
    bool streams; /* Writes bypass the caches. */
    piece only;   /* Saves an allocation when there is one piece. So a view must not be moved. */
} view;

/* A copy within this core's caches. Made bit by bit during a read from another core, it takes almost no time
 * of its own. It shares no memory with what the read writes. */
typedef struct {
    char *to;
    const char *from;
    size_t bytes;
} side_copy;
#define NO_SIDE_COPY ((side_copy){0})

#define MAX_DEPTH 64
/* A tensor of this size is taken not to fit in the caches. */
#define MIN_UNCACHED_BYTES (64 << 20)

/* Reading what another core has written is bound by latency, and the processor prefetches only so far ahead
 * of each place that is read. So at least this many bytes are read in two halves at once. */
#define MIN_HALVED_BYTES 8192

#if defined(__x86_64__)
#define CAN_STREAM true
#else
#define CAN_STREAM false
#endif

/* A copy whose stores bypass the caches, if CAN_STREAM. */
void copy_streaming(char *to, const char *from, size_t bytes);

/* Makes it a view of contiguous memory. */
void view_wrap(view *, char *base, size_t bytes);
/* Gives a view that is all zeros so many empty pieces. False if there is no memory. */
bool view_make_room(view *, size_t count);
void view_free(view *);
/* Says that the view will be written without being read first, for which a large one has a faster way. */
void view_will_be_filled(view *);
/* The address of a range, or NULL if that is empty or not contiguous. */
char *view_flat(const view *, size_t offset, size_t bytes);
void view_read(const view *, size_t offset, size_t bytes, char *to);
void view_write(const view *, size_t offset, size_t bytes, const char *from);
/* Like `view_write`, for bytes that another core has written. It also makes the side copy. */
void view_fetch(const view *, size_t offset, size_t bytes, const char *from, side_copy);
/* Whether a piece of one may share memory with a piece of the other. Only their bounds are compared, and no
 * piece is compared with itself. */
bool views_overlap(const view *, const view *);
