#include "pace.h"

#define GOOD_BATCH 64
#define PAUSE (2 * SHM_US)

SLOW_PATH void pace_after_batch(const tstage_object *queue, int64_t timeout_ns, uint64_t batch)
{
    /* A short queue cannot hold a batch, so a pause there would only stall the other side. */
    uint64_t capacity = queue->handle.definition.capacity;
    if (batch >= GOOD_BATCH || (capacity && capacity < 2 * GOOD_BATCH) || timeout_ns == 0 ||
        queue->client->spin_ns < PAUSE)
        return;
    for (int64_t until = shm_now() + PAUSE; shm_now() < until;)
        shm_pause();
}
