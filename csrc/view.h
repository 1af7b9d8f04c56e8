/* A view presents any number of tensors, strided or not, as one run of bytes in logical order. */
#pragma once

#include "os.h"

typedef struct {
    size_t size, stride; /* The stride is in bytes. */
} dimension;

typedef struct {
    char *base;
    size_t start, bytes; /* Its place in the view. */
    /* A strided piece is made of contiguous runs, and begins `skip` bytes into their sequence. */
    size_t skip, run;
    int depth;
    dimension *dimensions; /* Outermost first; NULL if contiguous. */
} piece;

typedef struct {
    piece *pieces;
    size_t count, bytes;
    bool streams; /* Writes go past the caches. */
    piece only; /* Saves an allocation when there is one piece. */
} view;

#define MAX_DEPTH 64
#define MIN_UNCACHED_BYTES (16 << 20)

void view_wrap(view *, char *base, size_t bytes);
void view_free(view *);
/* Says that it is written without being read first, which for a large one has a faster way. */
void view_will_be_filled(view *);
/* The address of a range if it is contiguous, else NULL. */
char *view_flat(const view *, size_t offset, size_t bytes);
void view_read(const view *, size_t offset, size_t bytes, char *to);
void view_write(const view *, size_t offset, size_t bytes, const char *from);
/* Whether a piece of one may share memory with a piece of the other; a piece is not compared with itself. */
bool views_overlap(const view *, const view *);
