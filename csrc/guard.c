/* The SIGBUS handler of guard.h. */
#include "guard.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The handler may walk the list at any time, so an entry is reused and never freed. */
typedef struct guarded {
    char *_Atomic start; /* NULL while the entry is unused. Stored last: it releases the other fields. */
    size_t bytes;
    unsigned fork_depth; /* A forked child may have something else at the address. */
    struct guarded *next;
} guarded;

static guarded *_Atomic first;
static struct sigaction previous;

static bool replace_mapping_at(const char *address) {
    for (guarded *entry = LOAD(first); entry; entry = entry->next) {
        char *start = LOAD(entry->start);
        if (start && entry->fork_depth == fork_depth && address >= start && address < start + entry->bytes) {
            int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            return mmap(start, entry->bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
        }
    }
    return false;
}

static void on_sigbus(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    if (info->si_code != BUS_ADRERR || !replace_mapping_at(info->si_addr)) {
        sigaction(SIGBUS, &previous, NULL);
        /* A fault comes again by itself when the handler returns. A signal that was sent does not. */
        if (info->si_code <= 0 || info->si_code == BUS_MCEERR_AO) raise(SIGBUS);
    }
    errno = saved_errno;
}

bool guard_add(void *mapping, size_t bytes) {
    guarded *entry = LOAD(first);
    bool is_first = !entry;
    while (entry && LOAD(entry->start)) entry = entry->next;
    if (!entry) {
        entry = calloc(1, sizeof *entry);
        if (!entry) return false;
        entry->next = LOAD(first);
        STORE(first, entry);
    }
    entry->bytes = bytes;
    entry->fork_depth = fork_depth;
    STORE(entry->start, (char *)mapping);
    if (is_first) {
        struct sigaction action = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_ONSTACK};
        sigaction(SIGBUS, &action, &previous);
    }
    return true;
}

void guard_remove(void *mapping) {
    for (guarded *entry = LOAD(first); entry; entry = entry->next) {
        if (LOAD(entry->start) == mapping) STORE(entry->start, NULL);
    }
}
