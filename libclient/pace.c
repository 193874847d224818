#include "pace.h"

#define LEAST_BATCH 4 /* fewer are requests and replies, or a slow stream, which never pause */
#define GOOD_BATCH 64
#define PAUSE (2 * SHM_US)

SLOW_PATH void pace_poll(const struct call *call, tstage_object *object, bool producing)
{
    const struct shm_handle *queue = &object->handle;
    _Atomic uint64_t *at_last_poll = &object->moved_at_last_poll[producing];
    uint64_t moved = shm_load(producing ? &queue->shared->in.tuples : &queue->shared->out.tuples);
    uint64_t batch = moved - atomic_load_explicit(at_last_poll, memory_order_relaxed);
    atomic_store_explicit(at_last_poll, moved, memory_order_relaxed);

    /* A short queue cannot hold a batch, so a pause there would only stall the other side. */
    uint64_t capacity = queue->definition.capacity;
    if (batch < LEAST_BATCH || batch >= GOOD_BATCH || (capacity && capacity < 2 * GOOD_BATCH) ||
        call->timeout_ns == 0 || call->client->spin_ns < PAUSE)
        return;
    for (int64_t until = shm_now() + PAUSE; shm_now() < until;)
        shm_pause();
}
