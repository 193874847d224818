/* Keeps a fast stream in batches. Polling the other side of a queue costs both sides a cache miss.
 * So after a poll that found only a few tuples, a side pauses to let a larger batch build up. */
#pragma once

#include "object.h"

#define LEAST_BATCH 4 /* fewer are requests and replies, or a slow stream, which never pause */

void pace_after_batch(const tstage_object *queue, int64_t timeout_ns, uint64_t batch);

/* Precedes a get from a queue, or a put, that is about to poll the other side. It may pause. */
static HOT_INLINE void pace_poll(tstage_object *queue, int64_t timeout_ns, bool producing)
{
    const struct shm_object *shared = queue->handle.shared;
    _Atomic uint64_t *at_last_poll = &queue->moved_at_last_poll[producing];
    uint64_t moved = shm_load(producing ? &shared->in.tuples : &shared->out.tuples);
    uint64_t batch = moved - atomic_load_explicit(at_last_poll, memory_order_relaxed);
    atomic_store_explicit(at_last_poll, moved, memory_order_relaxed);
    if (RARELY(batch >= LEAST_BATCH))
        pace_after_batch(queue, timeout_ns, batch);
}

/* Only a call's first attempt is paced. */
static inline void pace_put(tstage_object *queue, int64_t timeout_ns)
{
    if (RARELY(shm_queue_put_will_poll(&queue->handle)))
        pace_poll(queue, timeout_ns, true);
}

static inline void pace_get(tstage_object *queue, int64_t timeout_ns)
{
    if (shm_queue_get_will_poll(&queue->handle))
        pace_poll(queue, timeout_ns, false);
}
