/* A region's heap: blocks laid end to end, with the free ones merged and listed by size class. */
#pragma once

#include <shm/op.h>

/* No size falls in class 0, so a lane uses that list for the blocks of SHM_POOL_LASTING. */
#define SHM_LASTING_CLASS 0
/* No block is large enough for the last class, so a lane uses that list for the blocks of
 * SHM_POOL_CACHE. They stay in use for long, and would slow the search for an idle block in any
 * list that they shared. */
#define SHM_CACHE_CLASS (SHM_CLASSES - 1)

/* Four classes for each doubling. */
static inline uint32_t shm_size_class(uint64_t units)
{
    if (units < 8)
        return (uint32_t)units;
    uint32_t power = 63 - (uint32_t)__builtin_clzll(units);
    uint64_t size_class = 4 * ((uint64_t)power - 1) + (units >> (power - 2) & 3);
    return (uint32_t)shm_min(size_class, SHM_CLASSES - 1);
}

/* The size of a region, other than the root's, whose heap has this many units. */
uint64_t shm_region_bytes_for(uint64_t units);

/* For the broker: lays out a zeroed region that it has added to its space, and shows it to
 * clients. The root's own region comes first. */
void shm_region_format(struct shm_space *space, uint32_t number, uint64_t instance, uint32_t place);
void shm_region_publish(struct shm_space *space, uint32_t number, uint32_t place, uint32_t pools);
bool shm_region_is_empty(const struct shm_space *space, uint32_t number);
/* Withdraws the region if it is empty, unlocked and not being checked. Nobody touches its pages
 * afterwards. */
bool shm_region_retire(struct shm_space *space, uint32_t number);

/* Takes a region's lock for one cut or free. False sets op->busy. */
bool shm_heap_lock(struct shm_op *op, struct shm_region_entry *entry);

/* A cut splits a new block off a free one, and makes it ours; with no room, *out is NULL. Both
 * functions are steps of the caller's transaction, which must end before it unlocks the region. */
enum shm_status shm_heap_cut(struct shm_op *op, uint32_t number, uint64_t units,
                             struct shm_block **out);
enum shm_status shm_heap_free(struct shm_op *op, struct shm_block *block);

/* Whether the region's bins suggest room. Reads without the lock, so it is only a hint. */
bool shm_heap_may_fit(const struct shm_region_entry *entry, uint64_t units);

/* A walk through a mapped region in order of address, a few blocks at a time. The heap may change
 * between calls, and a block that lasts throughout is still visited exactly once. */
struct shm_walk {
    uint32_t number;
    void (*visit)(struct shm_op *op, struct shm_block *block, void *context);
    void *context;
    shm_ref next, visited_below; /* both start at 0 */
};

/* Goes on for `steps` blocks, and returns SHM_UNFINISHED until the end. It is safe on a heap that
 * is changing, but may then wrongly report damage. */
enum shm_status shm_heap_walk(struct shm_op *op, struct shm_walk *walk, uint64_t steps);

/* For the broker: walks one stretch, and keeps any new cut or free from beginning meanwhile. It
 * does not wait for one that is under way, whose process may be stopped. That is safe: at every
 * step of a single cut or free, each block's size still leads to the next block, and only a later
 * cut could overwrite a header. SHM_BUSY: that update moved while we read; call again. */
enum shm_status shm_heap_survey(struct shm_op *op, struct shm_walk *walk);
