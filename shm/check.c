#include "tally.h"

#include <shm/check.h>
#include <shm/heap.h>
#include <shm/holders.h>

#include <stdlib.h>

#define FROZEN_LOCKS (SHM_LANES + SHM_REGIONS)

static struct shm_lock *frozen_lock(struct shm_root *root, uint32_t index)
{
    return index < SHM_LANES ? &root->lanes[index].lock : &root->regions[index - SHM_LANES].lock;
}

enum shm_status shm_freeze(struct shm_op *op, uint32_t *held)
{
    for (; *held < FROZEN_LOCKS; ++*held) {
        struct shm_lock *lock = frozen_lock(op->space->root, *held);
        if (!shm_lock_try(lock, op->space->client))
            return shm_busy(op, lock);
    }
    return SHM_OK;
}

void shm_thaw(struct shm_op *op, uint32_t held)
{
    while (held > 0)
        shm_unlock(frozen_lock(op->space->root, --held));
}

/* The heaps are counted first; then each list and object has to account for its share. Clients may
 * still release blocks, and the broker may still collect, but neither changes a structure. */
struct census {
    struct shm_op *op;
    struct shm_text *finding;
    uint64_t free_blocks; /* in the region being walked */
    bool after_free;
    uint64_t listed_blocks;
    uint64_t extensions;
    uint64_t extensions_reached;
    uint64_t contents[SHM_OBJECTS];
};

static bool expect(struct census *census, bool holds, const char *what, shm_ref where)
{
    return shm_expect(&(struct shm_tally){.finding = census->finding}, holds, what, where);
}

static bool slot_is_taken(const struct shm_root *root, uint32_t slot)
{
    return shm_load_acquire(&root->slots[slot].id) != 0;
}

static void check_holders(struct census *census, struct shm_block *block)
{
    const struct shm_root *root = census->op->space->root;
    struct shm_cells run = shm_cells_first(block);
    do {
        for (uint32_t i = 0; i < run.count; i++) {
            /* Read again, in case the holder let go and left between the two loads. */
            uint16_t cell = atomic_load(&run.cells[i]);
            expect(census,
                   !cell || slot_is_taken(root, shm_client_slot(cell)) ||
                       atomic_load(&run.cells[i]) != cell,
                   "a block is held by a client that is gone", shm_block_ref(block));
        }
    } while (shm_cells_next(census->op, &run));
    expect(census, census->op->fault == SHM_OK, "a chain of cells is broken", shm_block_ref(block));
    census->extensions_reached += run.extensions;
}

static struct shm_object *listed_object(struct shm_op *op, uint64_t id)
{
    shm_ref ref = shm_load_acquire(&op->space->root->objects[id % SHM_OBJECTS]);
    struct shm_block *block =
        ref ? shm_block_spanning(op, ref, SHM_BODY_OFFSET + sizeof(struct shm_object)) : NULL;
    struct shm_object *object = block ? shm_block_body(block) : NULL;
    return object && shm_load(&object->id) == id ? object : NULL;
}

static void count_block(struct shm_op *op, struct shm_block *block, void *context)
{
    struct census *census = context;
    shm_ref ref = shm_block_ref(block);
    uint64_t owner = shm_load_acquire(&block->owner);
    uint64_t tag = owner & SHM_OWNER_TAG;
    bool is_free = owner == SHM_OWNER_HEAP;
    expect(census, !(is_free && census->after_free), "two free blocks were not merged", ref);
    census->after_free = is_free;
    census->free_blocks += is_free;
    census->listed_blocks += !is_free;
    census->extensions += owner == SHM_OWNER_BLOCK;
    if (is_free || owner == SHM_OWNER_BLOCK)
        return;

    check_holders(census, block);
    uint64_t id = owner & SHM_OBJECT_ID_MASK;
    if (tag == SHM_OWNER_CONTENTS && listed_object(op, id))
        census->contents[id % SHM_OBJECTS]++;
    /* An object stays listed until its blocks have been collected. */
    bool known =
        tag ? (tag == SHM_OWNER_CONTENTS || tag == SHM_OWNER_OBJECT) && listed_object(op, id)
            : !owner || shm_client_is_known(op->space->root, owner & ~SHM_OWNER_TAKEN);
    expect(census, known || shm_load(&block->owner) != owner, "a block's owner is gone", ref);
}

static void check_region(struct census *census, uint32_t number)
{
    struct shm_op *op = census->op;
    shm_ref start = shm_ref_make(number, 0);
    const struct shm_region_header *header = shm_address(op->space, start, sizeof(*header));
    const struct shm_region_entry *entry = &op->space->root->regions[number % SHM_REGIONS];
    census->free_blocks = 0;
    census->after_free = false;
    expect(census,
           shm_load(&header->magic) == SHM_MAGIC &&
               shm_load(&header->self) == start + offsetof(struct shm_region_header, self),
           "a region's header is overwritten", start);
    if (!expect(census, shm_heap_walk(op, number, count_block, census) == SHM_OK,
                "a region's blocks do not lie end to end", start))
        return;

    for (uint32_t bin = 0; bin < SHM_CLASSES; bin++) {
        shm_ref previous = 0;
        shm_ref ref = shm_load(&header->bins[bin]);
        expect(census, (shm_load(&entry->filled_bins[bin / 64]) >> bin % 64 & 1) == (ref != 0),
               "a bin disagrees with its summary", start);
        while (ref) {
            const struct shm_block *block = shm_block_at(op, ref);
            if (!expect(census,
                        block && census->free_blocks-- > 0 &&
                            shm_load(&block->owner) == SHM_OWNER_HEAP &&
                            shm_load(&block->previous_free) == previous &&
                            shm_size_class(shm_load(&block->units)) == bin,
                        "a bin lists a block that does not belong there", ref))
                return;
            previous = ref;
            ref = shm_load(&block->link);
        }
    }
    expect(census, census->free_blocks == 0, "a free block is in no bin", start);
}

static void check_lanes(struct census *census)
{
    shm_ref root = shm_ref_make(SHM_ROOT_REGION, 0);
    for (uint32_t i = 0; i < SHM_LANES; i++) {
        const struct shm_lane *lane = &census->op->space->root->lanes[i];
        expect(census, shm_load(&lane->step_count) == 0, "an update was left unfinished", root);
        for (uint32_t size_class = 0; size_class < SHM_CLASSES; size_class++) {
            shm_ref first = shm_load(&lane->classes[size_class].next);
            shm_ref ref = first;
            for (uint64_t left = shm_load(&lane->classes[size_class].count); left > 0; left--) {
                const struct shm_block *block = shm_block_at(census->op, ref);
                if (!expect(census,
                            block && census->listed_blocks-- > 0 &&
                                shm_load(&block->owner) != SHM_OWNER_HEAP &&
                                (shm_load(&block->next) == first) == (left == 1),
                            "a lane's list is broken", ref))
                    return;
                ref = shm_load(&block->next);
            }
        }
    }
    expect(census, census->listed_blocks == 0, "a block is in no lane's list", root);
    expect(census, census->extensions == census->extensions_reached,
           "an extension belongs to no block", root);
}

static enum shm_status check_object(struct census *census, shm_ref ref)
{
    struct shm_handle object;
    if (!expect(census, shm_handle_load(census->op, ref, &object) == SHM_OK,
                "an object is malformed", ref))
        return SHM_OK;
    struct shm_tally tally = {.op = census->op,
                              .finding = census->finding,
                              .object = &object,
                              .blocks_owned = census->contents[object.id % SHM_OBJECTS]};
    object.kind->check(&tally);
    if (tally.lacked_memory)
        return SHM_NO_MEMORY;
    expect(census,
           tally.tuples == shm_tuples_held(object.shared) &&
               tally.bytes == shm_bytes_held(object.shared),
           "its counters disagree with its contents", ref);
    expect(census, tally.blocks == census->contents[object.id % SHM_OBJECTS],
           "it owns a block that it does not refer to", ref);

    /* The contents of a destroyed object are collected in no order. */
    if (shm_is_destroyed(&object))
        census->finding->text[0] = '\0';
    else if (census->finding->text[0])
        shm_text_add(census->finding, ", in %s '%s'", object.kind->name, object.definition.name);
    return SHM_OK;
}

enum shm_status shm_check(struct shm_op *op, struct shm_text *finding)
{
    struct shm_root *root = op->space->root;
    *finding = (struct shm_text){""};
    for (uint32_t index = 0; index < shm_region_limit(root); index++) {
        op->missing = shm_live_region(root, index);
        if (op->missing && !shm_space_find(op->space, op->missing))
            return SHM_UNMAPPED;
    }
    struct census *census = calloc(1, sizeof(*census));
    if (!census)
        return SHM_NO_MEMORY;
    census->op = op;
    census->finding = finding;

    /* A region that the broker adds meanwhile is not mapped here, and stays empty until we thaw. */
    for (uint32_t index = 0; index < shm_region_limit(root); index++)
        if (shm_space_find(op->space, shm_live_region(root, index)))
            check_region(census, shm_live_region(root, index));
    check_lanes(census);
    enum shm_status status = SHM_OK;
    for (uint32_t i = 0; i < SHM_OBJECTS && status == SHM_OK && !finding->text[0]; i++) {
        shm_ref ref = shm_load_acquire(&root->objects[i]);
        if (ref)
            status = check_object(census, ref);
    }
    expect(census, !shm_load(&root->damaged), "an earlier operation found it damaged",
           shm_ref_make(SHM_ROOT_REGION, 0));
    free(census);
    return status == SHM_OK && finding->text[0] ? shm_damaged(op) : status;
}
