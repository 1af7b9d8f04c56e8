/* Sends pieces through csrc/stores.c with a clock that the test moves. See test_choice_of_stores.py. */
#include "stores.h"

#define PIECE_BYTES 8192

static uint64_t now;
static channel shared;
static store_history writer;
static store_history reader;

/* The test compiles everything with this in the place of `clock_gettime`. Each reading takes 1 ns. */
int fake_clock(clockid_t clock, struct timespec *time) {
    now++;
    *time = (struct timespec){(time_t)(now / SECOND), (long)(now % SECOND)};
    return 0;
}

/* Sends one piece, whose reading takes so many nanoseconds. Returns whether it was streamed. */
int send_piece(int if_cached, int if_streamed) {
    static char from[PIECE_BYTES];
    static char to[PIECE_BYTES];
    view view = {0};
    view_wrap(&view, from, PIECE_BYTES);
    write_report report = stores_write(&writer, &shared, &view, 0, PIECE_BYTES, to);
    uint64_t began = stores_begin_read(report);
    now += report.streamed ? if_streamed : if_cached;
    stores_end_read(&reader, &shared, report, PIECE_BYTES, began);
    return report.streamed;
}
