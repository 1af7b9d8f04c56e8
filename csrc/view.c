/* Copies between views and flat memory. view.h says what a view is. */
#include "view.h"

#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

/* A shorter write goes through the caches even in a view that streams. It would not repay the fence. */
#define MIN_STREAM_BYTES 4096

/* An ordinary store first fetches the line that it overwrites, which is wasted on an output that will be
 * evicted before anyone reads it. */
void view_will_be_filled(view *view) { view->streams = view->bytes >= MIN_UNCACHED_BYTES; }

void view_wrap(view *view, char *base, size_t bytes) {
    view->only = (piece){.base = base, .bytes = bytes};
    view->pieces = &view->only;
    view->count = 1;
    view->bytes = bytes;
}

bool view_make_room(view *view, size_t count) {
    view->pieces = count <= 1 ? &view->only : calloc(count, sizeof(piece));
    view->count = view->pieces ? count : 0;
    return view->pieces != NULL;
}

void view_free(view *view) {
    for (size_t i = 0; i < view->count; i++) {
        free(view->pieces[i].dimensions);
    }
    if (view->pieces != &view->only) free(view->pieces);
    view->pieces = NULL;
    view->count = 0;
}

/* The piece that holds this offset. It is the last to start at or before it, and so never an empty one. */
static const piece *piece_at(const view *view, size_t offset) {
    size_t low = 0;
    size_t high = view->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (view->pieces[middle].start <= offset) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return &view->pieces[low];
}

char *view_flat(const view *view, size_t offset, size_t bytes) {
    if (!bytes) return NULL;
    const piece *piece = piece_at(view, offset);
    if (piece->dimensions || offset + bytes > piece->start + piece->bytes) return NULL;
    return piece->base + (offset - piece->start);
}

/* Copies to the tensor if `writing`, and otherwise from it. So do the other `move` functions. */
static inline void move(char *tensor, char *flat, size_t bytes, bool writing) {
    char *to = writing ? tensor : flat;
    char *from = writing ? flat : tensor;
    /* A strided tensor's run is often one element. With a constant size, memcpy is no function call. */
    switch (bytes) {
    case 2:
        memcpy(to, from, 2);
        break;
    case 4:
        memcpy(to, from, 4);
        break;
    case 8:
        memcpy(to, from, 8);
        break;
    default:
        memcpy(to, from, bytes);
    }
}

void copy_streaming(char *to, const char *from, size_t bytes) {
#if defined(__x86_64__)
    size_t at = smaller(-(uintptr_t)to % CACHE_LINE, bytes); /* Where the whole cache lines begin. */
    size_t end = at + (bytes - at) / CACHE_LINE * CACHE_LINE;
    memcpy(to, from, at);
    for (; at < end; at += 16) {
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    }
    _mm_sfence(); /* Without it, a later releasing store would not release these stores. */
    to += end;
    from += end;
    bytes -= end;
#endif
    memcpy(to, from, bytes);
}

static void move_strided(const piece *piece, size_t offset, size_t bytes, char *flat, bool writing) {
    size_t index[MAX_DEPTH]; /* The current run's index in each dimension. */
    size_t position = 0;     /* Its distance from the base. */
    size_t runs = (piece->skip + offset) / piece->run;
    size_t within = (piece->skip + offset) % piece->run;
    for (int d = piece->depth - 1; d >= 0; d--) {
        index[d] = runs % piece->dimensions[d].size;
        runs /= piece->dimensions[d].size;
        position += index[d] * piece->dimensions[d].stride;
    }
    while (bytes) {
        size_t length = smaller(piece->run - within, bytes);
        move(piece->base + position + within, flat, length, writing);
        flat += length;
        bytes -= length;
        within = 0;
        /* On to the next run, like an odometer. */
        for (int d = piece->depth - 1; d >= 0; d--) {
            const dimension *dimension = &piece->dimensions[d];
            position += dimension->stride;
            index[d]++;
            if (index[d] < dimension->size) break;
            position -= dimension->size * dimension->stride;
            index[d] = 0;
        }
    }
}

static void move_range(const view *view, size_t offset, size_t bytes, char *flat, bool writing) {
    while (bytes) {
        const piece *piece = piece_at(view, offset);
        size_t within = offset - piece->start;
        size_t length = smaller(piece->bytes - within, bytes);
        if (piece->dimensions) {
            move_strided(piece, within, length, flat, writing);
        } else if (writing && view->streams && length >= MIN_STREAM_BYTES) {
            copy_streaming(piece->base + within, flat, length);
        } else {
            move(piece->base + within, flat, length, writing);
        }
        offset += length;
        flat += length;
        bytes -= length;
    }
}

void view_read(const view *view, size_t offset, size_t bytes, char *to) {
    move_range(view, offset, bytes, to, false);
}

void view_write(const view *view, size_t offset, size_t bytes, const char *from) {
    move_range(view, offset, bytes, (char *)from, true);
}

void view_fetch(const view *view, size_t offset, size_t bytes, const char *from, side_copy side) {
    char *to = bytes >= MIN_HALVED_BYTES && !view->streams ? view_flat(view, offset, bytes) : NULL;
    size_t half = to ? bytes / 2 / CACHE_LINE * CACHE_LINE : 0;
    size_t side_done = 0;
    for (size_t at = 0; at < half; at += CACHE_LINE) {
        memcpy(to + at, from + at, CACHE_LINE);
        memcpy(to + half + at, from + half + at, CACHE_LINE);
        if (side_done + 2 * CACHE_LINE <= side.bytes) {
            memcpy(side.to + side_done, side.from + side_done, 2 * CACHE_LINE);
            side_done += 2 * CACHE_LINE;
        }
    }
    view_write(view, offset + 2 * half, bytes - 2 * half, from + 2 * half);
    if (side_done < side.bytes) memcpy(side.to + side_done, side.from + side_done, side.bytes - side_done);
}

/* The address after the last byte that the piece can reach. For a strided one, that of its whole tensor. */
static uintptr_t piece_end(const piece *piece) {
    uintptr_t end = (uintptr_t)piece->base + (piece->dimensions ? piece->run : piece->bytes);
    for (int d = 0; d < piece->depth; d++) {
        end += (piece->dimensions[d].size - 1) * piece->dimensions[d].stride;
    }
    return end;
}

bool views_overlap(const view *first, const view *second) {
    for (size_t k = 0; k < first->count; k++) {
        const piece *a = &first->pieces[k];
        uintptr_t end = piece_end(a);
        for (size_t i = 0; i < second->count; i++) {
            const piece *b = &second->pieces[i];
            if (a != b && a->bytes && b->bytes) {
                if ((uintptr_t)b->base < end && (uintptr_t)a->base < piece_end(b)) return true;
            }
        }
    }
    return false;
}
