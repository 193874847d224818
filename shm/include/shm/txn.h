/* Transactions: how an update of several words survives a death between any two of them.
 *
 * The updater holds a lane, and the locks that guard the words. Before each store it notes the old
 * value in the lane's journal. The commit is the store that empties the journal; until then the
 * broker undoes the steps of a dead updater, and only afterwards frees its locks.
 *
 * A queue's other side and a cache's readers take no lock of ours, so a store that they see cannot
 * be undone. Such an update names that store as its trigger. Once the trigger has changed, the
 * update counts as committed, and recovery makes its deferred stores instead of undoing the others.
 *
 * Death takes no executed store back, so the order of the stores is all that matters. */
#pragma once

#include <shm/pause.h>

/* In the low bits of a step's location. */
enum shm_step_kind {
    SHM_STEP_UNDO = 0,
    SHM_STEP_TRIGGER = 1,
    SHM_STEP_DEFERRED = 2,
    SHM_STEP_WORD_TRIGGER = 3, /* the other trigger has 32 bits */
    SHM_STEP_KIND_MASK = 3,
};

/* Nothing checks the journal's length during an update, so each file proves its longest with this.
 * `releases` counts the blocks that the update takes or disposes of. */
#define SHM_TXN_FITS(steps, releases)                                                              \
    _Static_assert((steps) <= SHM_JOURNAL_STEPS && (releases) <= SHM_MAX_TO_RELEASE,               \
                   "an update outgrows its journal")

static inline struct shm_lane *shm_usual_lane(const struct shm_op *op)
{
    const struct shm_space *space = op->space;
    return &space->own_lanes[(space->client + op->hints->lane_shift) & space->own_lane_mask];
}

/* Takes a lane after the usual one was found taken. It may become the thread's usual one. */
enum shm_status shm_lane_find(struct shm_op *op);

static HOT_INLINE void shm_lane_leave(struct shm_op *op)
{
    shm_unlock(&op->lane->lock);
}

/* Follows the taking of op->lane's lock, and gives that back unless updates may be made. */
static HOT_INLINE enum shm_status shm_lane_admit(struct shm_op *op)
{
    /* [pause] The lane's lock shows us a pause that has begun. Acquire: a checker's reads come
     * before our stores. */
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

/* Takes the thread's usual lane, unless that is busy or updates may not be made. */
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

/* Undoes, or past its trigger completes, what the lane's journal holds. Safe to repeat, and to
 * run on a journal that is garbage, for which it returns false. */
bool shm_journal_settle(struct shm_space *space, struct shm_lane *lane);

/* Frees a block with the commit. An undo must find it untouched, so it is first made ours, and let
 * go of only by shm_txn_end(), or by the broker if we die. */
static inline void shm_txn_dispose(struct shm_op *op, struct shm_block *block)
{
    shm_txn_set(op, &block->self, &block->owner, op->space->client);
    op->to_release[op->release_count++] = block;
}

/* Commits for SHM_OK and undoes for any other status, which it returns. Locks stay held. */
enum shm_status shm_txn_end(struct shm_op *op, enum shm_status status);
