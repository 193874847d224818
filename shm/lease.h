/* The tuples that have left a queue's ring but not the queue. Each has a record, in a chain of
 * blocks that only grows, so a holder can keep its address.
 *
 * Moves:  free -> held -> free, under the `out` lock; held -> returned, by one store and no lock;
 *         returned -> held or free, under the lock.
 * Return: whoever makes that store then counts it in `returns`, and the broker does so for the
 * dead. A consumer that finds no returned record notes the count in `returns_seen`. So a plain get
 * compares two words of a line that it has anyway. */
#pragma once

#include "tally.h"

#include <shm/tables.h>

#define SHM_LEASE_FREE 0
#define SHM_LEASE_RETURNED 1

struct shm_lease_record {
    _Alignas(SHM_LINE) shm_word self;
    shm_word state; /* one of the two above, or its holder's id */
    shm_word next_free;
    shm_word tuple;
    shm_word serial; /* orders the records as their tuples were in the ring */
    shm_word attempt;
    shm_word since;
};

static inline bool shm_leases_may_be_returned(const struct shm_side *out)
{
    return RARELY(shm_load(&out->returns) != shm_load(&out->returns_seen));
}

/* The counters tell producers that there is room, so they move only after the update's trigger. The
 * first call notes their new values before it, and the second stores them. */
struct shm_counts {
    uint64_t tuples, bytes;
};

static inline struct shm_counts shm_defer_count_out(struct shm_op *op,
                                                    const struct shm_handle *queue, uint64_t bytes)
{
    struct shm_side *out = &queue->shared->out;
    struct shm_counts counts = {shm_load(&out->tuples) + 1, shm_load(&out->bytes) + bytes};
    shm_txn_defer(op, &queue->block->self, &out->tuples, counts.tuples);
    shm_txn_defer(op, &queue->block->self, &out->bytes, counts.bytes);
    return counts;
}

static inline void shm_count_out(const struct shm_handle *queue, struct shm_counts counts)
{
    shm_store_release(&queue->shared->out.tuples, counts.tuples);
    SHM_CRASH_POINT("queue.half-counted");
    shm_store_release(&queue->shared->out.bytes, counts.bytes);
}

/* After a tuple has left for good. In a finished queue, others may be waiting for its end. */
static inline void shm_notify_left(const struct shm_handle *queue)
{
    shm_notify_room(queue);
    if (RARELY(shm_load(&queue->shared->finished)))
        shm_notify(queue, &queue->shared->readable);
}

/* Adds free records, in a transaction of its own. The caller holds the `out` lock, or the `in` lock
 * of a queue that has never had a tuple. */
enum shm_status shm_leases_grow(struct shm_op *op, const struct shm_handle *queue);

/* The caller of these four holds the `out` lock. */

/* Finds the returned record at a position, oldest first. If there are too few, *found is NULL and
 * the position is made relative to the ring. */
enum shm_status shm_lease_find_returned(struct shm_op *op, const struct shm_handle *queue,
                                        uint64_t *position, struct shm_lease_record **found);
/* Finds the record that the next lease will use. It may make one, in a transaction of its own. */
enum shm_status shm_lease_find_free(struct shm_op *op, const struct shm_handle *queue,
                                    struct shm_lease *lease);
/* Makes the record ours. With a `tuple`, it is the free one, and leaves the free list. */
void shm_lease_hold(struct shm_op *op, struct shm_lease *lease, shm_ref tuple);
/* Frees the record and counts its tuple out of the queue, after the steps that give the tuple a new
 * owner. This has the transaction's trigger. */
enum shm_status shm_lease_end(struct shm_op *op, const struct shm_handle *queue,
                              struct shm_lease_record *record, uint64_t bytes);

/* A queue's operations of the same names (kind.h). */
void shm_leases_report(struct shm_op *op, const struct shm_handle *queue, struct shm_report *to);
void shm_leases_recover(struct shm_op *op, const struct shm_handle *queue, uint32_t client);
bool shm_leases_in_use(struct shm_op *op, const struct shm_handle *queue);
bool shm_leases_check(struct shm_tally *tally);
