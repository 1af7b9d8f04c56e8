/* Times four ways for two processes to exchange 1 MiB, with no torch and no Python in between.
 *
 * Two of them copy twice, through a ring in shared memory, as hangless does. The other two copy once.
 * Each is timed on data that never changes, as in `hangless bench`, and on data that has just been written.
 * The second case includes the time of that writing.
 *
 * `make bench-copies` builds and runs it. It needs two cores, and a kernel that lets a child read its parent.
 */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "view.h"

#define MESSAGE_BYTES (1 << 20)
#define PIECE_BYTES (128 << 10)
#define PIECES (MESSAGE_BYTES / PIECE_BYTES)
#define PIECES_IN_RING 4
#define ROUNDS 1500
#define EXCHANGES_IN_ROUND 8
/* The processes spin while they wait, so one whose peer was killed must end by itself. */
#define TIME_LIMIT_SECONDS 300

typedef enum { ORDINARY, STREAMING, READV, VMSPLICE, WAYS } way;
static const char *const WAY_NAMES[WAYS] = {
    "two copies, ordinary stores",
    "two copies, streaming stores",
    "one copy, process_vm_readv",
    "one copy, vmsplice",
};

/* What one process sends to the other. The counts are of all pieces so far. */
typedef struct {
    _Alignas(128) _Atomic size_t sent;
    _Alignas(128) _Atomic size_t received;
    _Alignas(4096) char ring[PIECES_IN_RING][PIECE_BYTES];
    int pipe[2];
} direction;

static direction *outgoing, *incoming;
static pid_t peer;
/* A fork leaves these at the same addresses in both processes. */
static _Alignas(4096) char source[MESSAGE_BYTES], target[MESSAGE_BYTES];
/* By round, way and whether the data was fresh, the microseconds of one exchange. */
static double times[ROUNDS][WAYS][2];

/* Ends the peer too, which would spin for ever. */
static void give_up(void) {
    if (peer) kill(peer, SIGTERM);
    exit(1);
}

static void check(bool has_worked, const char *what) {
    if (has_worked) return;
    perror(what);
    give_up();
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void send_piece(way way, size_t piece) {
    struct iovec from = {source + piece % PIECES * PIECE_BYTES, PIECE_BYTES};
    char *slot = outgoing->ring[piece % PIECES_IN_RING];
    if (way == ORDINARY) memcpy(slot, from.iov_base, PIECE_BYTES);
    if (way == STREAMING) copy_streaming(slot, from.iov_base, PIECE_BYTES);
    if (way == VMSPLICE) check(vmsplice(outgoing->pipe[1], &from, 1, 0) == PIECE_BYTES, "vmsplice");
    outgoing->sent = piece + 1;
}

static void receive_piece(way way, size_t piece) {
    size_t offset = piece % PIECES * PIECE_BYTES;
    struct iovec to = {target + offset, PIECE_BYTES}, from = {source + offset, PIECE_BYTES};
    if (way == READV) {
        check(process_vm_readv(peer, &to, 1, &from, 1, 0) == PIECE_BYTES, "process_vm_readv");
    } else if (way == VMSPLICE) {
        check(read(incoming->pipe[0], to.iov_base, PIECE_BYTES) == PIECE_BYTES, "read");
    } else {
        memcpy(to.iov_base, incoming->ring[piece % PIECES_IN_RING], PIECE_BYTES);
    }
    incoming->received = piece + 1;
}

/* Returns once both messages have arrived, since a single copy reads the source until then. */
static void exchange(way way) {
    size_t sent = outgoing->sent, received = sent, end = sent + PIECES;
    while (received < end || outgoing->received < end) {
        if (sent < end && sent < outgoing->received + PIECES_IN_RING) send_piece(way, sent++);
        if (received < end && received < incoming->sent) receive_piece(way, received++);
    }
}

/* The time of one exchange. Both processes send the same bytes, so the target must equal the source. */
static double time_round(way way, bool is_fresh) {
    static int fill;
    memset(source, ++fill, MESSAGE_BYTES);
    exchange(way);
    exchange(way);
    double began = microseconds();
    for (int count = 0; count < EXCHANGES_IN_ROUND; count++) {
        if (is_fresh) memset(source, ++fill, MESSAGE_BYTES);
        exchange(way);
    }
    double each = (microseconds() - began) / EXCHANGES_IN_ROUND;
    if (memcmp(source, target, MESSAGE_BYTES)) {
        fprintf(stderr, "%s: the wrong bytes arrived\n", WAY_NAMES[way]);
        give_up();
    }
    return each;
}

static int compare_times(const void *first, const void *second) {
    double difference = *(const double *)first - *(const double *)second;
    return (difference > 0) - (difference < 0);
}

/* Prints the medians of the rounds in which these stores were the faster kind.
 * Ordinary stores win while the two cores share a cache. A hypervisor can move the cores at any time. */
static void print_medians(way faster_stores) {
    int rounds[ROUNDS], count = 0;
    for (int round = 0; round < ROUNDS; round++) {
        bool streaming_won = times[round][STREAMING][false] < times[round][ORDINARY][false];
        if (streaming_won == (faster_stores == STREAMING)) rounds[count++] = round;
    }
    const char *kind = faster_stores == STREAMING ? "Streaming" : "Ordinary";
    printf("%s stores were faster in %d rounds\n", kind, count);
    for (way way = 0; way < WAYS && count; way++) {
        printf("  %-30s", WAY_NAMES[way]);
        for (int is_fresh = 0; is_fresh < 2; is_fresh++) {
            double sorted[ROUNDS];
            for (int at = 0; at < count; at++) sorted[at] = times[rounds[at]][way][is_fresh];
            qsort(sorted, count, sizeof *sorted, compare_times);
            printf(" %5.0f us on %s data", sorted[count / 2], is_fresh ? "fresh" : "unchanged");
        }
        printf("\n");
    }
}

/* Binds this process to one of the cores that it may use, counted from 0. */
static void bind_to_core(int place) {
    cpu_set_t cores;
    check(!sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &cores) && place--) CPU_CLR(core, &cores);
    }
    check(!sched_setaffinity(0, sizeof cores, &cores), "binding to two cores");
}

int main(void) {
    direction *both = mmap(NULL, 2 * sizeof *both, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check(both != MAP_FAILED, "mmap");
    for (int side = 0; side < 2; side++) {
        check(!pipe(both[side].pipe), "pipe");
        check(fcntl(both[side].pipe[0], F_SETPIPE_SZ, sizeof both->ring) > 0, "enlarging a pipe");
    }
    pid_t child = fork();
    check(child >= 0, "fork");
    if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(TIME_LIMIT_SECONDS);
    peer = child ? child : getppid();
    int side = child ? 0 : 1;
    outgoing = &both[side];
    incoming = &both[1 - side];
    bind_to_core(side);

    for (int round = 0; round < ROUNDS; round++) {
        for (way way = 0; way < WAYS; way++) {
            times[round][way][false] = time_round(way, false);
            times[round][way][true] = time_round(way, true);
        }
    }
    if (!child) return 0;
    int status;
    if (wait(&status) != child || status) return 1;
    print_medians(ORDINARY);
    print_medians(STREAMING);
}
