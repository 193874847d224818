/* Keeps a fast stream in batches. Polling the other side of a queue costs both sides a cache miss.
 * So after a poll that found only a few tuples, a side pauses to let a larger batch build up. */
#pragma once

#include "call.h"

#include <shm/tables.h>

/* Precedes a get from a queue, or a put, that is about to poll the other side. It may pause. */
void pace_poll(const struct call *call, tstage_object *object, bool producing);

static inline void pace_put(const struct call *call, tstage_object *queue)
{
    if (RARELY(shm_queue_put_will_poll(&queue->handle)) && !call->started)
        pace_poll(call, queue, true);
}

static inline void pace_get(const struct call *call, tstage_object *queue)
{
    if (shm_queue_get_will_poll(&queue->handle) && !call->started)
        pace_poll(call, queue, false);
}
