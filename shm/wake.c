/* Which of an object's sleepers are woken. */
#include <shm/object.h>
#include <shm/waits.h>

/* False if no call waits for any key. */
static bool wake_for_key(const struct shm_handle *object, struct shm_event *event, int64_t key)
{
    bool found_any = false;
    struct shm_waiter waiter;
    for (uint32_t cursor = 0; shm_waits_next(object->root, &cursor, &waiter);) {
        if (waiter.object != object->id || waiter.reason != SHM_WAIT_KEY)
            continue;
        /* A mutex's late store can make a call look like a watch, so that never spares a wake. */
        if (waiter.key == (uint64_t)key)
            shm_event_wake_key(event, waiter.key);
        found_any |= !atomic_load(&waiter.wait->is_watch);
        if (found_any && waiter.key == (uint64_t)key)
            break;
    }
    return found_any;
}

/* Only a wake of all sleepers may clear the flags. So if a flag is set but no sleeper of its sort
 * is left, we wake all, and later hand-offs make no system call. */
SLOW_PATH void shm_wake_for_one(const struct shm_handle *object, struct shm_signal *signal,
                                uint32_t sleepers, int64_t key)
{
    struct shm_event *event = &signal->event;
    if (sleepers & SHM_SLEEPS_FOR_ANY ||
        (sleepers & SHM_SLEEPS_FOR_KEY && !wake_for_key(object, event, key)) ||
        (sleepers & SHM_SLEEPS_IN_TURN && !shm_event_wake_next(event)))
        shm_event_wake(event);
}

void shm_object_wake_all(const struct shm_handle *object)
{
    struct shm_signal *signals[] = {&object->shared->readable, &object->shared->writable};
    for (int i = 0; i < 2; i++) {
        shm_event_force(&signals[i]->event);
        shm_notify_watchers(object, signals[i]);
    }
}

void shm_object_repeat_wakes(const struct shm_handle *object, uint32_t last_seen[2])
{
    struct shm_event *events[] = {&object->shared->readable.event, &object->shared->writable.event};
    for (int i = 0; i < 2; i++) {
        uint32_t count = shm_event_observe(events[i]);
        if (count == last_seen[i])
            continue;
        last_seen[i] = count;
        uint64_t held = shm_tuples_held(object->shared);
        if (shm_event_sleepers(events[i]) & SHM_SLEEPS_IN_TURN &&
            (i == 0 ? held > 0 : held < object->definition.capacity))
            shm_event_wake(events[i]);
    }
}
