#include <shm/heap.h>
#include <shm/holders.h>
#include <shm/sweep.h>
#include <shm/txn.h>

#define WARM_LIST_LENGTH 256
#define PROBE_STEPS 8
#define FEW_IDLE (SHM_STRETCH / 16)

/* Freeing a block changes 4 words of its own list and chain, 2 of each extension, and at most 20 of
 * the heap. */
SHM_TXN_FITS(4 + 2 * SHM_MAX_EXTENSIONS + 20, SHM_MAX_EXTENSIONS);

/* Returns an idle block, which follows `previous` in the list, to its heap. */
static enum shm_status unlist(struct shm_op *op, struct shm_class *list, struct shm_block *previous,
                              struct shm_block *block)
{
    const shm_word *root = &op->space->root->region.self;
    shm_txn_set(op, &previous->self, &previous->next, shm_load(&block->next));
    shm_txn_set(op, root, &list->next, shm_block_ref(previous));
    shm_txn_add(op, root, &list->count, (uint64_t)-1);

    struct shm_cells run = shm_cells_first(block);
    while (shm_cells_next(op, &run))
        shm_txn_dispose(op, run.block);
    if (op->fault != SHM_OK)
        return shm_fault(op);
    if (run.block != block) {
        /* An extension starts its next life with no chain of its own. */
        for (uint32_t i = 0; i < op->release_count; i++)
            shm_txn_set(op, &op->to_release[i]->self, &op->to_release[i]->more_cells, 0);
        shm_txn_set(op, &block->self, &block->more_cells, 0);
    }
    return shm_heap_free(op, block);
}

/* Reads hints, and without the lock, so that trimming never gets in a warm client's way. */
static bool needs_sweep(struct shm_class *list, enum shm_sweep_reach reach)
{
    uint64_t count = shm_load(&list->count);
    if (reach == SHM_SWEEP_LONG)
        return count > SHM_STRETCH;
    bool warm = shm_load(&list->warmth) != SHM_COLD;
    if (warm && reach == SHM_SWEEP_TRIM)
        shm_store(&list->warmth, SHM_COLD);
    return count > 0 && (!warm || reach == SHM_SWEEP_ALL || count > WARM_LIST_LENGTH);
}

/* Visits the next stretch of a list whose lane we hold. */
static enum shm_status sweep_stretch(struct shm_op *op, struct shm_class *list,
                                     struct shm_sweep *sweep)
{
    struct shm_block *previous = shm_block_at(op, shm_load(&list->next));
    if (!previous)
        return shm_fault(op);

    /* No block comes up twice in a sound list. Brent's method finds one that does. */
    const struct shm_block *landmark = NULL;
    const struct shm_region_entry *locked_out = NULL;
    for (uint64_t step = 1; step <= SHM_STRETCH && sweep->unvisited > 0; step++) {
        shm_ref ref = shm_load(&previous->next);
        struct shm_block *block = shm_block_at(op, ref);
        if (!block || block == landmark)
            return block ? shm_damaged(op) : shm_fault(op);
        if ((step & (step - 1)) == 0)
            landmark = block;

        struct shm_region_entry *entry =
            &op->space->root->regions[shm_ref_region(ref) % SHM_REGIONS];
        if (!shm_block_is_idle(op, block) || entry == locked_out) {
            previous = block;
        } else if (!shm_heap_lock(op, entry)) {
            sweep->obstacle = op->busy;
            locked_out = entry;
            previous = block;
        } else {
            sweep->let_go_of_extensions |= shm_load(&block->more_cells) != 0;
            enum shm_status status = shm_txn_end(op, unlist(op, list, previous, block));
            shm_unlock(&entry->lock);
            if (status != SHM_OK)
                return status;
            sweep->freed++;
        }
        sweep->visited++;
        sweep->unvisited--;
    }
    /* Any block of the list is a valid place to go on from, so this needs no journal. */
    if (shm_load(&list->count) > 0)
        shm_store(&list->next, shm_block_ref(previous));
    return SHM_OK;
}

/* Leaves sweep->unvisited at 0 when it is done with the list. */
static enum shm_status sweep_list(struct shm_op *op, struct shm_lane *lane, struct shm_class *list,
                                  struct shm_sweep *sweep)
{
    bool ours = lane == shm_usual_lane(op);
    if (!sweep->unvisited) {
        if (!needs_sweep(list,
                         ours && sweep->reach == SHM_SWEEP_SPARING ? SHM_SWEEP_ALL : sweep->reach))
            return SHM_OK;
        sweep->unvisited = UINT64_MAX;
    }
    if (!shm_lock_try(&lane->lock, op->space->client)) {
        sweep->obstacle = &lane->lock;
        sweep->unvisited = 0;
        return SHM_OK;
    }
    op->lane = lane;
    enum shm_status status = shm_lane_admit(op);
    if (status != SHM_OK)
        return status;

    uint64_t freed_before = sweep->freed;
    sweep->unvisited = shm_min(sweep->unvisited, shm_load(&list->count));
    status = sweep->unvisited ? sweep_stretch(op, list, sweep) : SHM_OK;
    if (!ours && sweep->freed > freed_before && shm_load(&list->warmth) == SHM_WARM)
        shm_store(&list->warmth, SHM_SWEPT_WHILE_WARM);
    shm_lane_leave(op);
    if (status == SHM_OK && !sweep->thorough && sweep->freed - freed_before < FEW_IDLE)
        sweep->unvisited = 0;
    return status;
}

enum shm_status shm_sweep(struct shm_op *op, struct shm_sweep *sweep)
{
    for (uint64_t until = sweep->visited + SHM_STRETCH;
         sweep->list < op->space->lane_count * SHM_CLASSES;) {
        struct shm_lane *lane = &op->space->root->lanes[sweep->list / SHM_CLASSES];
        if (!shm_load(&lane->ever_used)) {
            sweep->list = (sweep->list / SHM_CLASSES + 1) * SHM_CLASSES;
            continue;
        }
        enum shm_status status =
            sweep_list(op, lane, &lane->classes[sweep->list % SHM_CLASSES], sweep);
        if (status != SHM_OK)
            return status;
        sweep->list += sweep->unvisited == 0;
        /* Two rounds visit no block more than twice, unless a count is garbage. */
        if (sweep->visited >= until)
            return sweep->visited > 2 * shm_space_units(op->space) ? SHM_OK : shm_unfinished(op, 0);
    }
    /* The extensions of freed blocks are idle now, and may be in lists that we have passed. A trim
     * leaves them to the next, since it has just made every list cold. */
    if (!sweep->let_go_of_extensions || sweep->is_second_round || sweep->reach == SHM_SWEEP_TRIM)
        return SHM_OK;
    sweep->is_second_round = true;
    sweep->list = 0;
    return shm_unfinished(op, 0);
}

struct probe {
    bool has_long_list[SHM_CLASSES];
    bool met_busy, met_idle_of_long_list;
};

static uint32_t likely_class(const struct shm_block *block)
{
    switch (shm_block_kind(block)) {
    case SHM_BLOCK_OBJECT:
    case SHM_BLOCK_RING:
    case SHM_BLOCK_LEASES:
        return SHM_LASTING_CLASS;
    case SHM_BLOCK_SLAB:
    case SHM_BLOCK_DIRECTORY:
    case SHM_BLOCK_SHARD:
        return SHM_CACHE_CLASS;
    default:
        return shm_size_class(shm_load(&block->units));
    }
}

static void probe_block(struct shm_op *op, struct shm_block *block, void *context)
{
    struct probe *probe = context;
    if (shm_load(&block->owner) == SHM_OWNER_HEAP)
        return;
    probe->met_busy |= !shm_block_is_idle(op, block);
    probe->met_idle_of_long_list |= probe->has_long_list[likely_class(block)];
}

bool shm_thorough_sweep_may_pay(struct shm_op *op)
{
    const struct shm_root *root = op->space->root;
    struct probe probe = {0};
    bool any_long_list = false;
    for (const struct shm_lane *lane = root->lanes; lane < root->lanes + op->space->lane_count;
         lane++)
        for (uint32_t i = 0; i < SHM_CLASSES && shm_load(&lane->ever_used); i++)
            if (shm_load(&lane->classes[i].count) > SHM_STRETCH)
                any_long_list = probe.has_long_list[i] = true;

    for (uint32_t index = SHM_ROOT_REGION + 1; any_long_list && index < shm_region_limit(root);
         index++) {
        struct shm_walk walk = {
            .number = shm_live_region(root, index), .visit = probe_block, .context = &probe};
        if (!shm_space_find(op->space, walk.number))
            continue;
        probe.met_busy = probe.met_idle_of_long_list = false;
        for (int steps = 0; steps < SHM_STRETCH && !probe.met_busy; steps += PROBE_STEPS)
            if (shm_heap_walk(op, &walk, PROBE_STEPS) != SHM_UNFINISHED)
                break;
        if (!probe.met_busy && probe.met_idle_of_long_list)
            return true;
    }
    return false;
}
