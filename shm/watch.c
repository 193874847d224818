#include <shm/waits.h>
#include <shm/watch.h>

void shm_watch(struct shm_wait *wait, struct shm_signal *signal)
{
    atomic_store(&wait->is_watch, 1);
    SHM_CRASH_POINT("watch.marked");
    uint64_t watched;
    do
        watched = shm_load(&signal->watched);
    while (!shm_swap_if(&signal->watched, watched, (watched + 1) | 1));
    /* [watch] Either a notifier sees `watched`, or this load sees its count, and so its change. */
    (void)atomic_load(&signal->event.word);
}

SLOW_PATH void shm_ring_watchers(const struct shm_handle *object, struct shm_signal *signal)
{
    uint64_t watched = shm_load_in_order(&signal->watched);
    uint32_t last_rung = 0;
    struct shm_waiter waiter;
    for (uint32_t cursor = 0; shm_waits_next(object->root, &cursor, &waiter);) {
        if (waiter.object != object->id || shm_signal_for(object, waiter.reason) != signal ||
            !atomic_load(&waiter.wait->is_watch) || waiter.client == last_rung || !waiter.client)
            continue;
        SHM_CRASH_POINT("watch.ringing");
        shm_event_notify(shm_bell(object->root, waiter.client));
        last_rung = waiter.client;
    }
    if (!last_rung && watched & 1)
        shm_swap_if(&signal->watched, watched, watched + 1);
}
