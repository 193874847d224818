/* Keeps a fast stream in batches. Each look at the other side of a queue costs both sides cache
 * misses, and a side that follows closely finds only a few tuples for each. */
#pragma once

#include "call.h"

#include <shm/tables.h>

/* Precedes a get from a queue, or a put, that is about to look at the other side. It may pause. */
void pace_look(const struct call *call, tstage_object *queue, bool producing);

static inline void pace_put(const struct call *call, tstage_object *queue)
{
    if (RARELY(shm_queue_put_will_look(&queue->handle)) && !call->started)
        pace_look(call, queue, true);
}

static inline void pace_get(const struct call *call, tstage_object *queue)
{
    if (shm_queue_get_will_look(&queue->handle) && !call->started)
        pace_look(call, queue, false);
}
