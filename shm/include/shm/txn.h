/* Transactions: how an update of several words survives a death between any two of them.
 *
 * The updater holds a lane, and the locks that guard the words. Before each store it notes the old
 * value in the lane's journal. The commit is the store that empties the journal; until then the
 * broker undoes the steps of a dead updater, and only afterwards frees its locks.
 *
 * The other side of a queue or a feed, and a cache's readers, do not take the updater's lock. So a
 * store that they can see cannot be undone. Such an update names that store as its trigger. Once
 * the trigger has changed, the update counts as committed, and recovery makes its deferred stores
 * instead of undoing the others.
 *
 * A store that has been executed survives the death of its process, so only the order of the stores
 * matters. */
#pragma once

#include <shm/pause.h>

/* In the low bits of a step's location. */
enum shm_step_kind {
    SHM_STEP_UNDO = 0,
    SHM_STEP_TRIGGER = 1,
    SHM_STEP_DEFERRED = 2,
    SHM_STEP_WORD_TRIGGER = 3, /* a trigger of 64 bits; SHM_STEP_TRIGGER has 32 */
    SHM_STEP_KIND_MASK = 3,
};

/* Nothing checks the journal's length during an update, so each file uses this to prove that its
 * longest update fits. `releases` counts the blocks that the update takes or disposes of. */
#define SHM_TXN_FITS(steps, releases)                                                              \
    _Static_assert((steps) <= SHM_JOURNAL_STEPS && (releases) <= SHM_MAX_TO_RELEASE,               \
                   "an update outgrows its journal")

static inline struct shm_lane *shm_usual_lane(const struct shm_op *op)
{
    const struct shm_space *space = op->space;
    return &space->own_lanes[(space->client + op->hints->lane_shift) & space->own_lane_mask];
}

/* Takes a lane after the usual one was found busy. The new one may become the thread's usual
 * lane. */
enum shm_status shm_lane_find(struct shm_op *op);

static HOT_INLINE void shm_lane_leave(struct shm_op *op)
{
    shm_unlock(&op->lane->lock);
}

/* Call this after locking op->lane. If a check has paused updates, it unlocks the lane again. */
static HOT_INLINE enum shm_status shm_lane_admit(struct shm_op *op)
{
    /* [pause] Having taken the lane's lock, we see any pause that has begun. Acquire: a checker's
     * reads come before our stores. */
    if (USUALLY(!shm_load_acquire(&op->space->root->pause_ends)) || shm_pause_obey(op) == SHM_OK)
        return SHM_OK;
    shm_lane_leave(op);
    return SHM_PAUSED;
}

static HOT_INLINE enum shm_status shm_lane_enter(struct shm_op *op)
{
    op->lane = shm_usual_lane(op);
    if (RARELY(!shm_lock_try_once(&op->lane->lock, op->space->client)) &&
        shm_lane_find(op) != SHM_OK)
        return SHM_BUSY;
    SHM_CRASH_POINT("lane.entered");
    return shm_lane_admit(op);
}

/* Takes the thread's usual lane. Fails if that is busy, or the container is paused or damaged. */
static HOT_INLINE bool shm_lane_enter_at_once(struct shm_op *op)
{
    const struct shm_root *root = op->space->root;
    op->lane = shm_usual_lane(op);
    OPAQUE(op->lane);
    if (RARELY(!shm_lock_try_once(&op->lane->lock, op->space->client))) {
        op->hints->collisions++;
        return false;
    }
    SHM_CRASH_POINT("lane.entered");
    /* [pause] as in shm_lane_admit(). */
    if (USUALLY(!(shm_load_acquire(&root->pause_ends) | shm_load(&root->damaged))))
        return true;
    shm_lane_leave(op);
    return false;
}

/* An `anchor` is the `self` of the block or region header in which `field` lies. */
static HOT_INLINE void shm_txn_note(struct shm_op *op, const shm_word *anchor,
                                    const volatile void *field, enum shm_step_kind kind,
                                    uint64_t value)
{
    struct shm_lane *lane = op->lane;
    uint64_t count = op->step_count++;
    uint64_t distance = (uintptr_t)field - (uintptr_t)anchor;
    shm_store(&lane->steps[count].location, shm_load(anchor) + distance + kind);
    shm_store(&lane->steps[count].value, value);
    /* [journal] release: a step is whole before it counts. */
    shm_store_release(&lane->step_count, count + 1);
    SHM_CRASH_POINT("txn.noted");
}

static HOT_INLINE void shm_txn_set(struct shm_op *op, const shm_word *anchor, shm_word *word,
                                   uint64_t value)
{
    shm_txn_note(op, anchor, word, SHM_STEP_UNDO, shm_load(word));
    /* [journal] release: a step counts before its store is made. */
    shm_store_release(word, value);
    SHM_CRASH_POINT("txn.stored");
}

static HOT_INLINE void shm_txn_add(struct shm_op *op, const shm_word *anchor, shm_word *word,
                                   uint64_t amount)
{
    if (amount != 0)
        shm_txn_set(op, anchor, word, shm_load(word) + amount);
}

/* The caller changes `trigger` next, makes the stores that it has deferred, and commits. */
static HOT_INLINE void shm_txn_trigger(struct shm_op *op, const shm_word *anchor,
                                       const volatile void *trigger)
{
    uint32_t before =
        atomic_load_explicit((const volatile _Atomic uint32_t *)trigger, memory_order_relaxed);
    shm_txn_note(op, anchor, trigger, SHM_STEP_TRIGGER, before);
}

static HOT_INLINE void shm_txn_defer(struct shm_op *op, const shm_word *anchor,
                                     const shm_word *word, uint64_t value)
{
    shm_txn_note(op, anchor, word, SHM_STEP_DEFERRED, value);
}

/* Changes a word as the trigger. The caller then makes its deferred stores, and commits. */
static HOT_INLINE void shm_txn_publish(struct shm_op *op, const shm_word *anchor, shm_word *word,
                                       uint64_t value)
{
    shm_txn_note(op, anchor, word, SHM_STEP_WORD_TRIGGER, shm_load(word));
    /* [journal] release: as in shm_txn_set(). It also shows readers all that the value leads to. */
    shm_store_release(word, value);
    SHM_CRASH_POINT("txn.published");
}

static HOT_INLINE void shm_txn_commit(struct shm_op *op)
{
    op->step_count = 0;
    /* [journal] release: every store is made before the journal forgets it. */
    shm_store_release(&op->lane->step_count, 0);
    SHM_CRASH_POINT("txn.committed");
}

/* Undoes the update in the lane's journal, or completes it if its trigger has changed. It is safe
 * to repeat. It is also safe on a journal that is garbage, and then returns false. */
bool shm_journal_settle(struct shm_space *space, struct shm_lane *lane);

/* Frees a block when the transaction commits. An undo must find the block untouched, so this step
 * only makes it ours. shm_txn_end() releases it, or the broker does if we die. */
static inline void shm_txn_dispose(struct shm_op *op, struct shm_block *block)
{
    shm_txn_set(op, &block->self, &block->owner, op->space->client);
    op->to_release[op->release_count++] = block;
}

/* Commits for SHM_OK and undoes for any other status, which it returns. Locks stay held. */
enum shm_status shm_txn_end(struct shm_op *op, enum shm_status status);
