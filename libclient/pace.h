/* When a call looks at the other side of a table, which costs both sides a cache miss.
 *
 * After a poll that found only a few tuples, a queue's side pauses to let a larger batch build up.
 * A get that knows the table to be empty first watches its event for a moment: a look would take
 * away the very lines that the producer is about to write. All of this is only a matter of time,
 * so the object's notes are hints, which threads may overwrite. */
#pragma once

#include "object.h"

#define LEAST_BATCH 4 /* fewer are requests and replies, or a slow stream, which never pause */
#define NOT_EMPTY SHM_EVENT_SLEEPERS /* which no count is */

void pace_after_batch(const tstage_object *queue, int64_t timeout_ns, uint64_t batch);
/* Spins for a moment while the event's count is `seen`. Returns the new count, or NOT_EMPTY. */
uint32_t pace_await_tuple(const tstage_object *table, int64_t timeout_ns, uint32_t seen);

/* Precedes a look at the table, and returns the event's count. */
static HOT_INLINE uint32_t pace_watch(const tstage_object *table, int64_t timeout_ns)
{
    uint32_t count = shm_event_observe(&table->handle.shared->readable.event);
    return count == atomic_load_explicit(&table->empty_at, memory_order_relaxed)
               ? pace_await_tuple(table, timeout_ns, count)
               : count;
}

static HOT_INLINE void pace_note_empty_at(tstage_object *table, uint32_t count)
{
    atomic_store_explicit(&table->empty_at, count, memory_order_relaxed);
}

/* Precedes a get from a queue, or a put, that is about to poll the other side. False if it follows
 * a batch, and so may have paused. */
static HOT_INLINE bool pace_poll(tstage_object *queue, int64_t timeout_ns, bool producing)
{
    const struct shm_object *shared = queue->handle.shared;
    _Atomic uint64_t *at_last_poll = &queue->moved_at_last_poll[producing];
    uint64_t moved = shm_load(producing ? &shared->in.tuples : &shared->out.tuples);
    uint64_t batch = moved - atomic_load_explicit(at_last_poll, memory_order_relaxed);
    atomic_store_explicit(at_last_poll, moved, memory_order_relaxed);
    if (USUALLY(batch < LEAST_BATCH))
        return true;
    pace_after_batch(queue, timeout_ns, batch);
    return false;
}

/* Only a call's first attempt is paced. */
static inline void pace_put(tstage_object *queue, int64_t timeout_ns)
{
    if (RARELY(shm_queue_put_will_poll(&queue->handle)))
        pace_poll(queue, timeout_ns, true);
}

/* The queue's next poll comes when all that this one finds has been taken. */
static inline void pace_get(tstage_object *queue, int64_t timeout_ns)
{
    if (shm_queue_get_will_poll(&queue->handle) && pace_poll(queue, timeout_ns, false))
        pace_note_empty_at(queue, pace_watch(queue, timeout_ns));
}

/* For a later attempt, which has done its waiting. */
static inline void pace_get_again(tstage_object *queue)
{
    pace_note_empty_at(queue, shm_event_observe(&queue->handle.shared->readable.event));
}
