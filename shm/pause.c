#include <shm/pause.h>
#include <shm/waits.h>

/* Every update holds a lane, except the broker's retiring of a region, which holds that region's
 * lock. */
static struct shm_lock *update_lock(const struct shm_space *space, uint32_t index)
{
    if (index < space->lane_count)
        return &space->root->lanes[index].lock;
    index -= space->lane_count;
    return index < shm_region_limit(space->root) ? &space->root->regions[index].lock : NULL;
}

SLOW_PATH enum shm_status shm_pause_obey(struct shm_op *op)
{
    struct shm_root *root = op->space->root;
    shm_wait_for(op, &root->resumed, SHM_WAIT_LOCK);
    uint64_t ends = shm_load_acquire(&root->pause_ends);
    /* A time that is past, or too far ahead to be a lease, gives a difference above the lease. */
    bool running = ends - (uint64_t)shm_now() <= SHM_PAUSE_LEASE;
    if (!ends || (!running && shm_swap_if(&root->pause_ends, ends, 0)))
        return SHM_OK;
    op->retry_at = running ? (int64_t)ends : 0;
    return SHM_PAUSED;
}

enum shm_status shm_pause_begin(struct shm_op *op, struct shm_pause *pause)
{
    struct shm_root *root = op->space->root;
    /* Pausing the others again would not make a stopped holder move. */
    if (pause->obstacle && shm_lock_holder(pause->obstacle) == pause->obstacle_holder)
        return shm_busy(op, pause->obstacle);
    pause->obstacle = NULL;
    enum shm_status status = shm_pause_obey(op);
    if (status != SHM_OK)
        return status;

    int64_t now = shm_now();
    pause->wait = shm_wait_begin(op->space, SHM_WAIT_CHECK, 0, 0, now);
    if (!pause->wait)
        return shm_crowded(op, SHM_WAITS, "sleeping calls");
    /* Clears any stale sleepers flag. From now on, a set flag means that somebody waits for us. */
    shm_event_notify(&root->resumed);
    pause->ends = (uint64_t)(now + SHM_PAUSE_LEASE);
    if (!shm_swap_if(&root->pause_ends, 0, pause->ends)) {
        shm_wait_end(pause->wait);
        pause->wait = NULL;
        return shm_unfinished(op, 0);
    }
    SHM_CRASH_POINT("pause.begun");

    /* [pause] Whoever takes one of these locks after we have seen it free sees the pause. */
    struct shm_lock *lock;
    int64_t until = now + SHM_PAUSE_LEASE / 2;
    for (uint32_t index = 0; (lock = update_lock(op->space, index)); index++) {
        while ((pause->obstacle_holder = shm_lock_publish(lock))) {
            if (shm_now() >= until) {
                pause->obstacle = lock;
                shm_pause_end(op, pause);
                return shm_busy(op, lock);
            }
            shm_lock_sleep(lock, now, until);
        }
    }
    return SHM_OK;
}

bool shm_pause_renew(struct shm_op *op, struct shm_pause *pause)
{
    uint64_t ends = (uint64_t)(shm_now() + SHM_PAUSE_LEASE);
    bool held = shm_swap_if(&op->space->root->pause_ends, pause->ends, ends);
    pause->ends = held ? ends : pause->ends;
    return held;
}

bool shm_pause_end(struct shm_op *op, struct shm_pause *pause)
{
    if (!pause->wait)
        return false;
    bool held = shm_swap_if(&op->space->root->pause_ends, pause->ends, 0);
    SHM_CRASH_POINT("pause.ended");
    shm_event_notify(&op->space->root->resumed);
    shm_wait_end(pause->wait);
    pause->wait = NULL;
    return held;
}

void shm_pause_ask_for_turn(struct shm_root *root)
{
    atomic_fetch_or(&root->resumed.word, SHM_SLEEPS_FOR_ANY);
}

uint32_t shm_find_checker(struct shm_root *root)
{
    struct shm_waiter waiter;
    for (uint32_t cursor = 0; shm_waits_next(root, &cursor, &waiter);)
        if (waiter.reason == SHM_WAIT_CHECK)
            return waiter.client;
    return 0;
}

uint32_t shm_find_obstructor(const struct shm_space *space)
{
    uint32_t client = shm_find_checker(space->root);
    const struct shm_lock *lock;
    for (uint32_t index = 0; !client && (lock = update_lock(space, index)); index++)
        client = shm_lock_lasting_holder(lock);
    return client;
}
