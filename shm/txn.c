#include <shm/alloc.h>
#include <shm/txn.h>

/* Odd, so that it reaches every lane, and not 1, which would move a thread onto the next client's
 * lane. */
#define LANE_STRIDE 27

/* A move leaves the thread's idle blocks behind, so it sits out a few collisions. More of them mean
 * that another thread has the same usual lane. */
#define COLLISIONS_BEFORE_MOVING 16

_Thread_local struct shm_thread_hints shm_thread_hints;

SLOW_PATH enum shm_status shm_lane_find(struct shm_op *op)
{
    const struct shm_space *space = op->space;
    if (++op->hints->collisions < COLLISIONS_BEFORE_MOVING &&
        shm_lock_spin(&op->lane->lock, space->client))
        return SHM_OK;
    op->hints->collisions = 0;
    for (uint32_t tried = 0; tried <= space->own_lane_mask; tried++) {
        op->hints->lane_shift += LANE_STRIDE;
        op->lane = shm_usual_lane(op);
        if (shm_lock_try(&op->lane->lock, space->client))
            return SHM_OK;
    }
    /* Another node's lane serves for this one update. */
    for (uint32_t i = 0; i < space->lane_count; i++) {
        op->lane = &space->root->lanes[i];
        if (shm_lock_try_once(&op->lane->lock, space->client))
            return SHM_OK;
    }
    return shm_busy(op, &op->lane->lock);
}

static void *step_field(const struct shm_space *space, uint64_t location, uint64_t width)
{
    shm_ref ref = location & ~(uint64_t)SHM_STEP_KIND_MASK;
    return ref % width == 0 ? shm_address(space, ref, width) : NULL;
}

SLOW_PATH bool shm_journal_settle(struct shm_space *space, struct shm_lane *lane)
{
    uint64_t count = shm_load_acquire(&lane->step_count);
    if (count > SHM_JOURNAL_STEPS)
        return false;

    /* A trigger is the last step, and only the holder of the update's lock can change it. */
    enum shm_step_kind to_apply = SHM_STEP_UNDO;
    uint64_t last = count > 0 ? shm_load(&lane->steps[count - 1].location) : 0;
    uint64_t kind = last & SHM_STEP_KIND_MASK;
    if (kind == SHM_STEP_TRIGGER || kind == SHM_STEP_WORD_TRIGGER) {
        bool wide = kind == SHM_STEP_WORD_TRIGGER;
        void *trigger = step_field(space, last, wide ? sizeof(shm_word) : sizeof(uint32_t));
        if (!trigger)
            return false;
        uint64_t now = wide ? shm_load_acquire(trigger) : atomic_load((_Atomic uint32_t *)trigger);
        if (now != shm_load(&lane->steps[count - 1].value))
            to_apply = SHM_STEP_DEFERRED;
    }

    while (count-- > 0) {
        uint64_t location = shm_load(&lane->steps[count].location);
        if ((location & SHM_STEP_KIND_MASK) != to_apply)
            continue;
        shm_word *word = step_field(space, location, sizeof(*word));
        if (!word)
            return false;
        shm_store_release(word, shm_load(&lane->steps[count].value));
        SHM_CRASH_POINT("journal.settling");
    }
    shm_store_release(&lane->step_count, 0);
    return true;
}

enum shm_status shm_txn_end(struct shm_op *op, enum shm_status status)
{
    if (op->step_count > 0) {
        if (RARELY(status != SHM_OK) && !shm_journal_settle(op->space, op->lane))
            status = shm_damaged(op);
        shm_txn_commit(op);
    }
    while (RARELY(op->release_count > 0)) {
        struct shm_block *block = op->to_release[--op->release_count];
        if (shm_load(&block->owner) == op->space->client)
            shm_block_release(block);
    }
    return status;
}
