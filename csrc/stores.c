/* Chooses between ordinary and streaming stores. stores.h describes how. */
#include "stores.h"

#include <string.h>

/* A smaller piece is neither streamed nor timed. Its time is mostly latency, which streaming adds to. */
#define MIN_TIMED_BYTES 8192
/* One piece in so many is a trial, which may take three times as long. It is a prime, so that a program which
 * repeats a few calls has trials in each of them. */
#define TRIAL_INTERVAL 127
/* After a trial has won, the next comes this soon. */
#define SHORT_TRIAL_INTERVAL 5
/* An interrupt can spoil one comparison, so the choice changes only after this many in a row. */
#define TRIALS_TO_WIN 3

write_report stores_write(store_history *history, channel *channel, const view *view, size_t offset,
                          size_t bytes, char *to) {
    const char *flat = CAN_STREAM && bytes >= MIN_TIMED_BYTES ? view_flat(view, offset, bytes) : NULL;
    if (!flat) {
        view_read(view, offset, bytes, to);
        return (write_report){0};
    }
    unsigned interval = LOAD(channel->wants_trial) ? SHORT_TRIAL_INTERVAL : TRIAL_INTERVAL;
    bool is_trial = ++history->since_trial >= interval;
    if (is_trial) history->since_trial = 0;
    bool streams = LOAD(channel->streams) != is_trial;
    uint64_t began = clock_now();
    if (streams) {
        copy_streaming(to, flat, bytes);
    } else {
        memcpy(to, flat, bytes);
    }
    return (write_report){(uint32_t)smaller(clock_now() - began, UINT32_MAX), streams};
}

void stores_end_read(store_history *history, channel *channel, write_report report, size_t bytes,
                     uint64_t began) {
    if (!report.duration || !bytes) return;
    uint64_t cost = smaller((report.duration + clock_now() - began) * 1024 / bytes, UINT32_MAX);
    uint32_t *usual = &history->usual_costs[__builtin_clzll(bytes)];
    if (report.streamed == LOAD(channel->streams)) {
        *usual = (uint32_t)cost;
        return;
    }
    if (!*usual) return;
    /* A trial must win by an eighth, or the choice would flip to and fro where the two are level. */
    history->trials_won = cost < *usual - *usual / 8 ? history->trials_won + 1 : 0;
    if (history->trials_won == TRIALS_TO_WIN) {
        history->trials_won = 0;
        /* Pieces of the old kind are still on their way. With no usual costs, they do not count as trials. */
        memset(history->usual_costs, 0, sizeof history->usual_costs);
        STORE(channel->streams, report.streamed);
    }
    STORE(channel->wants_trial, history->trials_won > 0);
}
