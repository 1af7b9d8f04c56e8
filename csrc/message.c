/* Sends and receives over shared memory. Each ordered pair of ranks has a channel: a ring of packets.
 *
 *   OFFER   sender to receiver: the tag, the size and the dtype, and the data itself if that is small
 *   ACCEPT  receiver to sender: a receive has taken that offer, and whether it has flagged their dtypes
 *   DATA    sender to receiver: the next bytes of the oldest accepted message
 *
 * - A send ends only after its offer was accepted, however small it is. So a program that would deadlock
 *   with large messages also does with small ones.
 * - A reader always empties its channels, and keeps unmatched offers in its own memory. Data flows only to
 *   a receive that waits for it. So no message can be stuck behind one that nobody receives.
 * - Offers and receives are each matched oldest first, so messages with one tag keep their order.
 *
 * A message is copied into the ring once, and out of it once. An inline one that arrives before its receive
 * is copied once more. Everything here runs under `drive_lock`.
 */
#include <stdlib.h>
#include <string.h>

#include "comm.h"

/* The largest message that travels with its offer. The receiver may have to keep that much for each. */
#define MAX_INLINE_BYTES 8192
/* A ring holds at least so many packets, so that the writer fills one while the reader empties another. */
#define PACKETS_IN_RING 4
/* The bounds of `piece_bytes`. Each packet costs a few cache misses, and a large one delays its reader. */
#define MIN_PIECE_BYTES 16384
#define MAX_PIECE_BYTES 131072

/* PADDING fills the end of the ring, so that no packet wraps around. */
enum packet_type { PADDING, OFFER, ACCEPT, DATA };

typedef struct {
    uint32_t type : 7;
    uint32_t dtypes_differ : 1;
    uint32_t length : 24; /* This many bytes of data follow the packet. No ring is nearly as large. */
    origin origin;
    uint64_t id; /* That of the sender's call. */
    union {
        uint64_t bytes;      /* OFFER: the size of the whole message. */
        write_report report; /* DATA */
    };
    int64_t tag;
} packet;
_Static_assert(sizeof(packet) == CACHE_LINE / 2, "a tiny message shares one cache line with its packet");

/* A copy of an offer that no receive has taken yet. Its inline data follows it. */
struct offer {
    offer *next;
    int from;
    packet packet;
};

/* The room that a packet with so much data takes in a ring. */
static size_t packet_bytes(size_t length) { return whole_lines(sizeof(packet) + length); }

static size_t max_payload(const comm *comm) {
    return comm->segment.ring_bytes / PACKETS_IN_RING - sizeof(packet);
}

/* The data in one packet. The reader can begin only once the first is written, so a short message has
 * small ones. */
static size_t piece_bytes(const comm *comm, const op *send) {
    size_t quarter = whole_lines(send->message_bytes / 4);
    return smaller(smaller(larger(quarter, MIN_PIECE_BYTES), MAX_PIECE_BYTES), max_payload(comm));
}

static bool fits_inline(const comm *comm, size_t bytes) {
    return bytes <= smaller(MAX_INLINE_BYTES, max_payload(comm));
}

static packet *packet_at(const comm *comm, channel *channel, uint64_t position) {
    return (packet *)((char *)(channel + 1) + position % comm->segment.ring_bytes);
}

/* Writes a packet to the call's peer, with the next `header.length` bytes of the call's input. False if
 * there is no room yet. */
static bool post(comm *comm, op *op, packet header) {
    channel *channel = segment_channel(&comm->segment, comm->rank, op->peer);
    size_t ring = comm->segment.ring_bytes;
    size_t needed = packet_bytes(header.length);
    uint64_t head = LOAD(channel->head);
    size_t before_end = ring - head % ring;
    size_t padding = needed > before_end ? before_end : 0;
    uint64_t end = head + padding + needed;
    /* The reader keeps writing the tail, so fetching it is slow. An old value is only too cautious. */
    uint64_t *tail = &comm->peers[op->peer].known_tail;
    if (end - *tail > ring) *tail = LOAD(channel->tail);
    if (end - *tail > ring) return false;
    if (padding) {
        *packet_at(comm, channel, head) = (packet){PADDING, .length = (uint32_t)(padding - sizeof(packet))};
    }
    packet *packet = packet_at(comm, channel, head + padding);
    *packet = header;
    char *data = (char *)(packet + 1);
    if (header.type == DATA) {
        packet->report =
            stores_write(&comm->stores[op->peer], channel, &op->input, op->moved_bytes, header.length, data);
    } else {
        view_read(&op->input, op->moved_bytes, header.length, data);
    }
    STORE(channel->head, end); /* Last: it releases the packet to the reader. */
    segment_wake(&comm->segment, op->peer);
    comm_moved(comm, op);
    return true;
}

/* Takes the call off the list of pending ones, and ends it. */
static void finish(comm *comm, op *op, enum state state) {
    if (op->newer) {
        op->newer->older = op->older;
    } else {
        comm->messages = op->older;
    }
    if (op->older) op->older->newer = op->newer;
    comm_finish(comm, op, state);
}

static bool wants(const op *receive, int from, const packet *offer) {
    return receive->entry.call.tag == offer->tag && (receive->peer == from || receive->peer == NO_PEER);
}

/* Pairs a receive with an offer. A message that does not fit is a mismatch, and is never accepted. */
static void match(comm *comm, op *receive, int from, const packet *offer) {
    receive->peer = from;
    receive->message_id = offer->id;
    receive->message_bytes = offer->bytes;
    if (offer->bytes > receive->output.bytes) {
        entry_match(comm->ledger, &receive->entry, from, offer->bytes);
        entry_flag(comm->ledger, &receive->entry, FLAG_MISMATCH);
        comm->next_check_at = 0;
        return;
    }
    origin own = origin_of(&receive->entry.call, offer->bytes);
    if (dtypes_conflict(own, offer->origin)) {
        uint64_t conflict = mix_origin(mix_origin(mix(KIND_RECV, (uint64_t)from), own), offer->origin);
        comm_remember_conflict(comm, receive, conflict, FLAG_DTYPES_DIFFER);
    }
    view_write(&receive->output, 0, offer->length, (const char *)(offer + 1));
    receive->moved_bytes = offer->length;
    queue_push(&comm->peers[from].to_accept, receive);
}

/* Gives the offer to the oldest receive that wants it, or else keeps it. False if there is no memory. */
static bool on_offer(comm *comm, int from, const packet *packet) {
    op *before = NULL;
    for (op *op = comm->unmatched.first; op; op = op->next) {
        if (wants(op, from, packet)) {
            match(comm, queue_remove(&comm->unmatched, before), from, packet);
            return true;
        }
        before = op;
    }
    offer *kept = malloc(sizeof *kept + packet->length);
    if (!kept) return false;
    kept->next = NULL;
    kept->from = from;
    memcpy(&kept->packet, packet, sizeof *packet + packet->length);
    *comm->last_offer = kept;
    comm->last_offer = &kept->next;
    return true;
}

static void on_accept(comm *comm, int from, const packet *packet) {
    peer_queues *peer = &comm->peers[from];
    op *before = NULL;
    for (op *op = peer->offered.first; op->message_id != packet->id; op = op->next) {
        before = op;
    }
    op *send = queue_remove(&peer->offered, before);
    entry_match(comm->ledger, &send->entry, from, send->message_bytes);
    if (packet->dtypes_differ) {
        /* The receiver reports each conflict only once, so the call's own id will do to tell them apart. */
        comm_remember_conflict(comm, send, mix(KIND_SEND, packet->id), FLAG_DTYPES_DIFFER);
    }
    comm_moved(comm, send);
    if (fits_inline(comm, send->message_bytes)) {
        finish(comm, send, STATE_DONE);
    } else {
        queue_push(&peer->to_stream, send);
    }
}

/* Data needs no id, because both sides queue messages in the order in which they were accepted. */
static void on_data(comm *comm, int from, const packet *packet) {
    queue *receiving = &comm->peers[from].receiving;
    op *receive = receiving->first;
    channel *channel = segment_channel(&comm->segment, from, comm->rank);
    const char *data = (const char *)(packet + 1);
    uint64_t began = stores_begin_read(packet->report);
    view_fetch(&receive->output, receive->moved_bytes, packet->length, data, NO_SIDE_COPY);
    stores_end_read(&comm->stores[from], channel, packet->report, packet->length, began);
    receive->moved_bytes += packet->length;
    comm_moved(comm, receive);
    if (receive->moved_bytes == receive->message_bytes) {
        finish(comm, queue_remove(receiving, NULL), STATE_DONE);
    }
}

/* Handles the packets that have come from one rank. Returns whether there were any. */
static bool read_from(comm *comm, int from) {
    channel *channel = segment_channel(&comm->segment, from, comm->rank);
    uint64_t head = LOAD(channel->head);
    uint64_t tail = LOAD(channel->tail);
    bool moved = tail != head;
    while (tail != head) {
        const packet *packet = packet_at(comm, channel, tail);
        if (packet->type == ACCEPT) {
            on_accept(comm, from, packet);
        } else if (packet->type == DATA) {
            on_data(comm, from, packet);
        } else if (packet->type == OFFER && !on_offer(comm, from, packet)) {
            comm->out_of_memory = true; /* First: whoever sees the stop asks for its reason. */
            comm->stopped = true;
            break;
        }
        tail += packet_bytes(packet->length);
        STORE(channel->tail, tail); /* After the last use of the packet, which may now be overwritten. */
        segment_wake(&comm->segment, from); /* The writer may be waiting for room. */
    }
    return moved;
}

static packet offer_of(const comm *comm, const op *send) {
    return (packet){
        OFFER,
        .length = fits_inline(comm, send->message_bytes) ? (uint32_t)send->message_bytes : 0,
        .origin = origin_of(&send->entry.call, send->message_bytes),
        .id = send->message_id,
        .bytes = send->message_bytes,
        .tag = send->entry.call.tag,
    };
}

static packet acceptance_by(const op *receive) {
    bool dtypes_differ = LOAD(receive->entry.flags) & FLAG_DTYPES_DIFFER;
    return (packet){ACCEPT, .dtypes_differ = dtypes_differ, .id = receive->message_id};
}

/* Posts what is due to one rank, as far as there is room. Returns whether anything was posted. */
static bool write_to(comm *comm, int to) {
    peer_queues *peer = &comm->peers[to];
    bool moved = false;
    op *op;
    while ((op = peer->to_accept.first) && post(comm, op, acceptance_by(op))) {
        queue_remove(&peer->to_accept, NULL);
        /* Recorded only now: until the sender can know of the match, both calls look as if about to match. */
        entry_match(comm->ledger, &op->entry, to, op->message_bytes);
        /* Only now does its record name the sender, which may have woken its own watchdog too early. */
        if (LOAD(op->entry.flags) & FLAG_DTYPES_DIFFER) comm_alarm(comm);
        if (op->moved_bytes == op->message_bytes) {
            finish(comm, op, STATE_DONE);
        } else {
            queue_push(&peer->receiving, op);
        }
        moved = true;
    }
    while ((op = peer->to_offer.first) && post(comm, op, offer_of(comm, op))) {
        queue_push(&peer->offered, queue_remove(&peer->to_offer, NULL));
        moved = true;
    }
    /* A pass writes a ringful at most, so that a long message does not hold up the other calls. It writes
     * that much so that the reader has work while this rank reads, or runs Python. */
    for (int packets = 0; packets < PACKETS_IN_RING && (op = peer->to_stream.first); packets++) {
        uint32_t length = (uint32_t)smaller(piece_bytes(comm, op), op->message_bytes - op->moved_bytes);
        if (!post(comm, op, (packet){DATA, .length = length})) break;
        op->moved_bytes += length;
        if (op->moved_bytes == op->message_bytes) {
            finish(comm, queue_remove(&peer->to_stream, NULL), STATE_DONE);
        }
        moved = true;
    }
    return moved;
}

void message_add(comm *comm, op *op) {
    op->older = comm->messages;
    if (op->older) op->older->newer = op;
    comm->messages = op;
    op->peer = op->entry.call.peer;
    if (op->entry.call.kind == KIND_SEND) {
        op->message_id = op->entry.call.id;
        op->message_bytes = op->input.bytes;
        queue_push(&comm->peers[op->peer].to_offer, op);
        return;
    }
    view_will_be_filled(&op->output);
    /* After a stop the call is about to fail, so no offer may be written into its tensor. */
    for (offer **link = &comm->first_offer; *link && !LOAD(comm->stopped); link = &(*link)->next) {
        offer *offer = *link;
        if (!wants(op, offer->from, &offer->packet)) continue;
        match(comm, op, offer->from, &offer->packet);
        *link = offer->next;
        if (!*link) comm->last_offer = link;
        free(offer);
        return;
    }
    queue_push(&comm->unmatched, op);
}

bool message_advance(comm *comm) {
    bool moved = false;
    for (int rank = 0; rank < comm->segment.size; rank++) {
        moved |= read_from(comm, rank);
        moved |= write_to(comm, rank);
    }
    return moved;
}

void message_fail_all(comm *comm) {
    /* The queues are emptied first, because a call may be freed as soon as it has failed. */
    memset(comm->peers, 0, (size_t)comm->segment.size * sizeof *comm->peers);
    comm->unmatched.first = NULL;
    while (comm->messages) {
        finish(comm, comm->messages, STATE_FAILED);
    }
    while (comm->first_offer) {
        offer *offer = comm->first_offer;
        comm->first_offer = offer->next;
        free(offer);
    }
    comm->last_offer = &comm->first_offer;
}
