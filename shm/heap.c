#include <shm/format.h>
#include <shm/heap.h>
#include <shm/txn.h>

/* A bin's blocks differ in size by up to a quarter. After this many that are too small, the search
 * moves on to the next bin. */
#define BIN_SEARCH_LIMIT 64

/* How many blocks ahead a walk prefetches. It guesses that they have the size of the
 * present one. */
#define WALK_LOOKAHEAD 16

/* A region's heap, with bounds that come from private memory. */
struct heap {
    struct shm_root *root;
    struct shm_region_header *header;
    struct shm_region_entry *entry;
    shm_ref start, end;
};

static uint64_t heap_offset(uint64_t header_bytes)
{
    return shm_round_up(header_bytes + SHM_PAYLOAD_OFFSET, SHM_UNIT) - SHM_PAYLOAD_OFFSET;
}

uint64_t shm_region_bytes_for(uint64_t units)
{
    return heap_offset(sizeof(struct shm_region_header)) + units * SHM_UNIT;
}

/* The region is mapped. */
static struct heap heap_of(const struct shm_space *space, uint32_t number)
{
    const struct shm_mapping *mapping = &space->mappings[number % SHM_REGIONS];
    uint64_t offset = heap_offset(number == SHM_ROOT_REGION ? shm_root_bytes(space->lane_count)
                                                            : sizeof(struct shm_region_header));
    return (struct heap){
        .root = space->root,
        .header = (struct shm_region_header *)mapping->base,
        .entry = &space->root->regions[number % SHM_REGIONS],
        .start = shm_ref_make(number, offset),
        .end = shm_ref_make(number, offset + (mapping->bytes - offset) / SHM_UNIT * SHM_UNIT),
    };
}

static struct shm_block *first_block(const struct heap *heap)
{
    return (struct shm_block *)((char *)heap->header + shm_ref_offset(heap->start));
}

/* Writes a header where no block begins yet, so nothing has to be undone. All but `self` is set. */
static void init_free_block(struct shm_block *block, uint64_t units, uint64_t units_before,
                            uint64_t place)
{
    shm_store(&block->self, 0);
    shm_store(&block->units, units);
    shm_store(&block->units_before, units_before);
    shm_store(&block->place, place);
    shm_store(&block->format, 0);
    shm_store(&block->owner, SHM_OWNER_HEAP);
    shm_store(&block->previous_free, 0);
    shm_store(&block->link, 0);
    shm_store(&block->more_cells, 0);
    atomic_store_explicit(&block->held, 0, memory_order_relaxed);
    for (int i = 0; i < SHM_INLINE_CELLS; i++)
        atomic_store_explicit(&block->cells[i], 0, memory_order_relaxed);
}

void shm_region_format(struct shm_space *space, uint32_t number, uint64_t instance, uint32_t place)
{
    struct heap heap = heap_of(space, number);
    uint64_t units = (heap.end - heap.start) / SHM_UNIT;
    init_free_block(first_block(&heap), units, 0, place);
    shm_store(&first_block(&heap)->self, heap.start);
    if (number == SHM_ROOT_REGION)
        shm_format_stamp(heap.root);
    shm_store(&heap.header->bins[shm_size_class(units)], heap.start);
    shm_store(&heap.header->self, shm_ref_make(number, offsetof(struct shm_region_header, self)));
    shm_store(&heap.header->instance, instance);
    shm_store(&heap.header->bytes, shm_space_find(space, number)->bytes);
    shm_store(&heap.header->version, SHM_LAYOUT_VERSION);
    shm_store(&heap.header->magic, SHM_MAGIC);
}

void shm_region_publish(struct shm_space *space, uint32_t number, uint32_t place, uint32_t pools)
{
    struct heap heap = heap_of(space, number);
    uint32_t bin = shm_size_class((heap.end - heap.start) / SHM_UNIT);
    for (uint32_t i = 0; i < SHM_CLASSES / 64; i++)
        shm_store(&heap.entry->filled_bins[i], i == bin / 64 ? UINT64_C(1) << bin % 64 : 0);
    shm_store(&heap.entry->place, place);
    shm_store(&heap.entry->pools, pools);
    shm_store(&heap.entry->number, number);
    if (number % SHM_REGIONS >= shm_region_limit(heap.root))
        shm_store_release(&heap.root->region_limit, number % SHM_REGIONS + 1);
    SHM_CRASH_POINT("region.described");
    /* [region-live] release: publishes the entry and the heap to shm_live_region(). */
    shm_store_release(&heap.entry->live, 1);
    SHM_CRASH_POINT("region.published");
    shm_fetch_add(&heap.root->regions_added, 1);
}

bool shm_region_is_empty(const struct shm_space *space, uint32_t number)
{
    struct heap heap = heap_of(space, number);
    const struct shm_block *first = first_block(&heap);
    return shm_load(&first->owner) == SHM_OWNER_HEAP &&
           shm_load(&first->units) == (heap.end - heap.start) / SHM_UNIT;
}

bool shm_region_retire(struct shm_space *space, uint32_t number)
{
    struct shm_region_entry *entry = &space->root->regions[number % SHM_REGIONS];
    if (!shm_lock_try(&entry->lock, space->client))
        return false;
    bool unused = shm_region_is_empty(space, number) && !shm_find_checker(space->root);
    if (unused)
        shm_store_release(&entry->live, 0);
    SHM_CRASH_POINT("region.retired");
    shm_unlock(&entry->lock);
    return unused;
}

/* The block at `ref` and its size, if it lies wholly in this heap. NULL sets op->fault. */
static struct shm_block *heap_block(struct shm_op *op, const struct heap *heap, shm_ref ref,
                                    uint64_t *units)
{
    struct shm_block *block = ref >= heap->start && ref < heap->end ? shm_block_at(op, ref) : NULL;
    /* Acquire, for a survey that runs during a cut: the cut writes the next block's header before
     * it stores this block's new size. */
    *units = block ? shm_load_acquire(&block->units) : 0;
    if (*units > 0 && *units <= (heap->end - ref) / SHM_UNIT)
        return block;
    shm_damaged(op);
    return NULL;
}

static void set_bin(struct shm_op *op, const struct heap *heap, uint32_t bin, shm_ref first)
{
    shm_txn_set(op, &heap->header->self, &heap->header->bins[bin], first);
    shm_word *filled = &heap->entry->filled_bins[bin / 64];
    uint64_t bit = UINT64_C(1) << bin % 64;
    shm_txn_set(op, &heap->root->region.self, filled,
                first ? shm_load(filled) | bit : shm_load(filled) & ~bit);
}

/* Points the block at `ref`, if there is one, back at `previous`. */
static bool set_previous(struct shm_op *op, const struct heap *heap, shm_ref ref, shm_ref previous)
{
    uint64_t units;
    struct shm_block *block = ref ? heap_block(op, heap, ref, &units) : NULL;
    if (block)
        shm_txn_set(op, &block->self, &block->previous_free, previous);
    return block || !ref;
}

static bool bin_remove(struct shm_op *op, const struct heap *heap, const struct shm_block *block,
                       uint64_t units)
{
    shm_ref previous_ref = shm_load(&block->previous_free);
    shm_ref next = shm_load(&block->link);
    if (previous_ref) {
        uint64_t previous_units;
        struct shm_block *previous = heap_block(op, heap, previous_ref, &previous_units);
        if (!previous)
            return false;
        shm_txn_set(op, &previous->self, &previous->link, next);
    } else {
        set_bin(op, heap, shm_size_class(units), next);
    }
    return set_previous(op, heap, next, previous_ref);
}

/* Puts a free block of this size in its bin, and updates `units_before` in the next block. */
static bool bin_insert(struct shm_op *op, const struct heap *heap, struct shm_block *block,
                       shm_ref ref, uint64_t units)
{
    uint32_t bin = shm_size_class(units);
    shm_ref first = shm_load(&heap->header->bins[bin]);
    shm_txn_set(op, &block->self, &block->units, units);
    shm_txn_set(op, &block->self, &block->previous_free, 0);
    shm_txn_set(op, &block->self, &block->link, first);
    set_bin(op, heap, bin, ref);
    if (!set_previous(op, heap, first, ref))
        return false;

    shm_ref after_ref = ref + units * SHM_UNIT;
    if (after_ref == heap->end)
        return true;
    uint64_t after_units;
    struct shm_block *after = heap_block(op, heap, after_ref, &after_units);
    if (after)
        shm_txn_set(op, &after->self, &after->units_before, units);
    return after != NULL;
}

/* The first filled bin at or after `bin`, or SHM_CLASSES. */
static uint32_t next_filled_bin(const struct shm_region_entry *entry, uint32_t bin)
{
    for (; bin < SHM_CLASSES; bin = (bin / 64 + 1) * 64) {
        uint64_t filled = shm_load(&entry->filled_bins[bin / 64]) >> bin % 64;
        if (filled)
            return bin + (uint32_t)__builtin_ctzll(filled);
    }
    return SHM_CLASSES;
}

bool shm_heap_may_fit(const struct shm_region_entry *entry, uint64_t units)
{
    return next_filled_bin(entry, shm_size_class(units)) < SHM_CLASSES;
}

static enum shm_status split(struct shm_op *op, const struct heap *heap, struct shm_block *block,
                             uint64_t units, uint64_t wanted)
{
    if (shm_load(&block->owner) != SHM_OWNER_HEAP || !bin_remove(op, heap, block, units))
        return shm_damaged(op);
    if (units > wanted) {
        struct shm_block *rest = (struct shm_block *)((char *)block + wanted * SHM_UNIT);
        shm_ref rest_ref = shm_block_ref(block) + wanted * SHM_UNIT;
        init_free_block(rest, units - wanted, wanted, shm_load(&block->place));
        shm_txn_set(op, &block->self, &rest->self, rest_ref);
        shm_txn_set(op, &block->self, &block->units, wanted);
        if (!bin_insert(op, heap, rest, rest_ref, units - wanted))
            return shm_damaged(op);
    }
    shm_txn_set(op, &block->self, &block->owner, op->space->client);
    shm_store(&heap->entry->allocations, shm_load(&heap->entry->allocations) + 1);
    return SHM_OK;
}

enum shm_status shm_heap_cut(struct shm_op *op, uint32_t number, uint64_t units,
                             struct shm_block **out)
{
    struct heap heap = heap_of(op->space, number);
    *out = NULL;
    for (uint32_t bin = next_filled_bin(heap.entry, shm_size_class(units)); bin < SHM_CLASSES;
         bin = next_filled_bin(heap.entry, bin + 1)) {
        shm_ref ref = shm_load(&heap.header->bins[bin]);
        for (int visited = 0; ref && visited < BIN_SEARCH_LIMIT; visited++) {
            uint64_t found;
            struct shm_block *block = heap_block(op, &heap, ref, &found);
            if (!block)
                return shm_fault(op);
            if (found >= units) {
                *out = block;
                return split(op, &heap, block, found, units);
            }
            ref = shm_load(&block->link);
        }
    }
    return SHM_OK;
}

enum shm_status shm_heap_free(struct shm_op *op, struct shm_block *block)
{
    shm_ref ref = shm_block_ref(block);
    if (!shm_space_find(op->space, shm_ref_region(ref)))
        return shm_damaged(op);
    struct heap heap = heap_of(op->space, shm_ref_region(ref));
    uint64_t units, other_units;
    if (heap_block(op, &heap, ref, &units) != block)
        return shm_damaged(op);
    shm_txn_set(op, &block->self, &block->owner, SHM_OWNER_HEAP);

    struct shm_block *merged[2] = {NULL, NULL};
    if (ref + units * SHM_UNIT < heap.end) {
        struct shm_block *after = heap_block(op, &heap, ref + units * SHM_UNIT, &other_units);
        if (!after)
            return shm_fault(op);
        if (shm_load(&after->owner) == SHM_OWNER_HEAP) {
            if (!bin_remove(op, &heap, after, other_units))
                return shm_fault(op);
            merged[0] = after;
            units += other_units;
        }
    }
    if (ref > heap.start) {
        shm_ref before_ref = ref - shm_load(&block->units_before) * SHM_UNIT;
        struct shm_block *before = heap_block(op, &heap, before_ref, &other_units);
        if (!before || before_ref + other_units * SHM_UNIT != ref)
            return shm_damaged(op);
        if (shm_load(&before->owner) == SHM_OWNER_HEAP) {
            if (!bin_remove(op, &heap, before, other_units))
                return shm_fault(op);
            merged[1] = block;
            block = before;
            ref = before_ref;
            units += other_units;
        }
    }
    if (!bin_insert(op, &heap, block, ref, units))
        return shm_fault(op);
    for (int i = 0; i < 2; i++)
        if (merged[i])
            shm_txn_set(op, &block->self, &merged[i]->self, 0);
    return SHM_OK;
}

bool shm_heap_lock(struct shm_op *op, struct shm_region_entry *entry)
{
    struct shm_lock *obstacle = &entry->lock;
    if (shm_lock_try(&entry->lock, op->space->client)) {
        /* [survey] Both sides read the other's lock by a read-modify-write, so at least one of us
         * and shm_heap_survey() sees the other. */
        obstacle = &entry->survey_lock;
        if (!shm_lock_publish(obstacle))
            return true;
        shm_unlock(&entry->lock);
    }
    op->busy = obstacle;
    return false;
}

/* Unless `at_rest`, one cut or free may be under way, so blocks may disagree with
 * their neighbours. */
static enum shm_status walk_heap(struct shm_op *op, struct shm_walk *walk, uint64_t steps,
                                 bool at_rest)
{
    struct heap heap = heap_of(op->space, walk->number);
    uint64_t units;
    /* If a merge has swallowed the block at which we stopped, we find our place again. */
    if (!heap_block(op, &heap, walk->next, &units))
        walk->next = heap.start;
    struct shm_block *block = heap_block(op, &heap, walk->next, &units);
    if (block && walk->next == heap.start && shm_load(&block->units_before) != 0)
        return shm_damaged(op);

    for (; block && steps > 0; steps--) {
        shm_will_read((char *)block + WALK_LOOKAHEAD * units * SHM_UNIT);
        shm_will_read((char *)&block->owner + WALK_LOOKAHEAD * units * SHM_UNIT);
        bool is_new = walk->next >= walk->visited_below;
        walk->next += units * SHM_UNIT;
        walk->visited_below = shm_max(walk->visited_below, walk->next);
        if (is_new)
            walk->visit(op, block, walk->context);
        if (walk->next == heap.end)
            return SHM_OK;
        uint64_t units_before = units;
        block = heap_block(op, &heap, walk->next, &units);
        if (block && at_rest && shm_load(&block->units_before) != units_before)
            return shm_damaged(op);
    }
    if (block)
        return shm_unfinished(op, 0);
    return at_rest ? SHM_DAMAGED : shm_busy(op, &heap.entry->lock);
}

enum shm_status shm_heap_walk(struct shm_op *op, struct shm_walk *walk, uint64_t steps)
{
    return walk_heap(op, walk, steps, true);
}

enum shm_status shm_heap_survey(struct shm_op *op, struct shm_walk *walk)
{
    struct shm_region_entry *entry = &op->space->root->regions[walk->number % SHM_REGIONS];
    atomic_fetch_or(&entry->survey_lock.word, op->space->client);
    SHM_CRASH_POINT("survey.locked");
    /* [survey] Whoever takes the heap's lock after its present holder sees ours, and backs off. */
    bool at_rest = !shm_lock_publish(&entry->lock) || shm_lock_lasting_holder(&entry->lock) == 0;
    enum shm_status status = walk_heap(op, walk, SHM_STRETCH, at_rest);
    shm_unlock(&entry->survey_lock);
    return status;
}
