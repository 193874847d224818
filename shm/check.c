#include "tally.h"

#include <shm/check.h>
#include <shm/heap.h>
#include <shm/holders.h>
#include <shm/pause.h>

#include <stdlib.h>
#include <string.h>

/* A step is about one block. */
#define SLICE_STEPS 8192
#define FEWEST_SLICE_STEPS 256
#define STEPS_FOR_AN_OBJECT 8
#define SHORTEST_REST SHM_MS

/* The heaps are counted first. Then each list and object has to account for its share. During a
 * pause clients may still release blocks, and the broker may collect, but neither changes a
 * structure. */
enum stage {
    BLOCKS, /* of a region, and then its bins */
    BINS,
    LISTS,
    OBJECTS,
    DONE
};

/* The state that is rolled back if a slice outlasts its pause. */
struct progress {
    bool begun;
    enum stage stage;
    uint32_t index; /* of the region, list or object */
    struct shm_walk walk;
    uint32_t bin;
    shm_ref next;       /* in the bin or list; 0 before it has been begun */
    uint64_t unvisited; /* in the list */
    uint64_t object_id;

    uint64_t free_blocks; /* of the region, and not yet found in a bin */
    uint64_t listed_blocks;
    uint64_t extensions, extensions_reached;
    struct shm_tally tally;
};

struct shm_check {
    struct progress now;
    struct shm_pause pause;
    int64_t slice_steps;
    struct shm_sums scratch[SHM_TALLY_SCRATCH];
    struct {
        uint64_t id, blocks;
    } contents[SHM_OBJECTS];
};

static bool expect(struct shm_check *check, bool holds, const char *what, shm_ref where)
{
    return shm_expect(&check->now.tally, holds, what, where);
}

static bool may_go_on(const struct shm_check *check)
{
    return check->now.tally.steps > 0 && !check->now.tally.finding.text[0];
}

static bool slot_is_taken(const struct shm_root *root, uint32_t slot)
{
    return shm_load_acquire(&root->slots[slot].id) != 0;
}

static void check_holders(struct shm_check *check, struct shm_block *block)
{
    const struct shm_root *root = check->now.tally.op->space->root;
    struct shm_cells run = shm_cells_first(block);
    do {
        for (uint32_t i = 0; i < run.count; i++) {
            /* Read again, in case the holder let go and left between the two loads. */
            uint16_t cell = atomic_load(&run.cells[i]);
            expect(check,
                   !cell || slot_is_taken(root, shm_client_slot(cell)) ||
                       atomic_load(&run.cells[i]) != cell,
                   "a block is held by a client that is gone", shm_block_ref(block));
        }
    } while (shm_cells_next(check->now.tally.op, &run));
    expect(check, check->now.tally.op->fault == SHM_OK, "a chain of cells is broken",
           shm_block_ref(block));
    check->now.extensions_reached += run.extensions;
}

static struct shm_object *listed_object(struct shm_op *op, uint64_t id)
{
    shm_ref ref = shm_load_acquire(&op->space->root->objects[id % SHM_OBJECTS]);
    struct shm_block *block =
        ref ? shm_block_spanning(op, ref, SHM_BODY_OFFSET + sizeof(struct shm_object)) : NULL;
    struct shm_object *object = block ? shm_block_body(block) : NULL;
    return object && shm_load(&object->id) == id ? object : NULL;
}

static struct shm_region_header *header_of(const struct shm_op *op, uint32_t number)
{
    return shm_address(op->space, shm_ref_make(number, 0), sizeof(struct shm_region_header));
}

static void check_free_block(struct shm_check *check, const struct shm_block *block)
{
    struct shm_op *op = check->now.tally.op;
    shm_ref ref = shm_block_ref(block), previous_ref = shm_load(&block->previous_free);
    uint64_t units_before = shm_load(&block->units_before);
    const struct shm_block *before =
        units_before ? shm_block_at(op, ref - units_before * SHM_UNIT) : NULL;
    expect(check, !before || shm_load(&before->owner) != SHM_OWNER_HEAP,
           "two free blocks were not merged", ref);

    const struct shm_block *previous = previous_ref ? shm_block_at(op, previous_ref) : NULL;
    const shm_word *bin =
        &header_of(op, check->now.walk.number)->bins[shm_size_class(shm_load(&block->units))];
    expect(check,
           previous_ref ? previous && shm_load(&previous->link) == ref : shm_load(bin) == ref,
           "a free block is in no bin", ref);
    check->now.free_blocks++;
}

static void check_block(struct shm_op *op, struct shm_block *block, void *context)
{
    struct shm_check *check = context;
    shm_ref ref = shm_block_ref(block);
    uint64_t owner = shm_load_acquire(&block->owner);
    if (owner == SHM_OWNER_HEAP) {
        check_free_block(check, block);
        return;
    }
    const struct shm_block *next = shm_block_at(op, shm_load(&block->next));
    expect(check, next && shm_load(&next->owner) != SHM_OWNER_HEAP, "a lane's list is broken", ref);
    check->now.listed_blocks++;
    check->now.extensions += owner == SHM_OWNER_BLOCK;
    if (owner == SHM_OWNER_BLOCK)
        return;

    check_holders(check, block);
    uint64_t tag = owner & SHM_OWNER_TAG, id = owner & SHM_OBJECT_ID_MASK;
    /* An object stays listed until its blocks have been collected. */
    bool known =
        tag ? (tag == SHM_OWNER_CONTENTS || tag == SHM_OWNER_OBJECT) && listed_object(op, id)
            : !owner || shm_client_is_known(op->space->root, (uint32_t)owner);
    expect(check, known || shm_load(&block->owner) != owner, "a block's owner is gone", ref);
    if (tag == SHM_OWNER_CONTENTS && known) {
        check->contents[id % SHM_OBJECTS].id = id;
        check->contents[id % SHM_OBJECTS].blocks++;
    }
}

/* Each of these four does some of its stage, and moves on when that is done. */

static void check_blocks(struct shm_check *check)
{
    struct progress *now = &check->now;
    struct shm_op *op = now->tally.op;
    if (now->index >= shm_region_limit(op->space->root)) {
        now->stage = LISTS;
        now->index = 0;
        return;
    }
    /* A region that the broker adds during a pause is not mapped here, and stays empty. */
    uint32_t number = shm_live_region(op->space->root, now->index);
    const struct shm_region_header *header = header_of(op, number);
    shm_ref start = shm_ref_make(number, 0);
    if (!header) {
        now->index++;
        return;
    }
    if (now->walk.number != number) {
        now->walk = (struct shm_walk){.number = number, .visit = check_block, .context = check};
        now->free_blocks = now->bin = 0;
    }
    expect(check,
           shm_load(&header->magic) == SHM_MAGIC &&
               shm_load(&header->self) == start + offsetof(struct shm_region_header, self),
           "a region's header is overwritten", start);
    uint64_t counted = now->free_blocks + now->listed_blocks;
    enum shm_status status = shm_heap_walk(op, &now->walk, (uint64_t)now->tally.steps);
    expect(check, status != SHM_DAMAGED, "a region's blocks do not lie end to end", start);
    now->tally.steps =
        status == SHM_OK
            ? now->tally.steps - (int64_t)(now->free_blocks + now->listed_blocks - counted)
            : 0;
    now->stage = status == SHM_OK ? BINS : BLOCKS;
}

static void check_bins(struct shm_check *check)
{
    struct progress *now = &check->now;
    struct shm_op *op = now->tally.op;
    shm_ref start = shm_ref_make(now->walk.number, 0);
    if (now->tally.disturbed || now->bin == SHM_CLASSES) {
        expect(check, now->tally.disturbed || now->free_blocks == 0, "a free block is in no bin",
               start);
        now->stage = BLOCKS;
        now->index++;
        now->next = 0;
        return;
    }
    if (!now->next) {
        uint64_t filled =
            shm_load(&op->space->root->regions[now->index].filled_bins[now->bin / 64]);
        now->next = shm_load(&header_of(op, now->walk.number)->bins[now->bin]);
        expect(check, (filled >> now->bin % 64 & 1) == (now->next != 0),
               "a bin disagrees with its summary", start);
    }
    for (; now->next && may_go_on(check); now->tally.steps--) {
        const struct shm_block *block = shm_block_at(op, now->next);
        if (expect(check,
                   block && now->free_blocks-- > 0 && shm_load(&block->owner) == SHM_OWNER_HEAP &&
                       shm_size_class(shm_load(&block->units)) == now->bin,
                   "a bin lists a block that does not belong there", now->next))
            now->next = shm_load(&block->link);
    }
    now->bin += !now->next;
}

static void check_lists(struct shm_check *check)
{
    struct progress *now = &check->now;
    shm_ref root = shm_ref_make(SHM_ROOT_REGION, 0);
    const struct shm_lane *lanes = now->tally.op->space->root->lanes;
    uint32_t lane_count = now->tally.op->space->lane_count;
    for (; now->index < lane_count * SHM_CLASSES && !now->tally.disturbed; now->index++) {
        const struct shm_class *list =
            &lanes[now->index / SHM_CLASSES].classes[now->index % SHM_CLASSES];
        shm_ref first = shm_load(&list->next);
        if (!now->unvisited) {
            now->next = first;
            now->unvisited = shm_load(&list->count);
        }
        for (; now->unvisited > 0; now->unvisited--, now->tally.steps--) {
            const struct shm_block *block = shm_block_at(now->tally.op, now->next);
            if (!may_go_on(check) ||
                !expect(check,
                        block && now->listed_blocks-- > 0 &&
                            (shm_load(&block->next) == first) == (now->unvisited == 1),
                        "a lane's list is broken", now->next))
                return;
            now->next = shm_load(&block->next);
        }
    }
    for (uint32_t i = 0; i < lane_count; i++)
        expect(check, shm_load(&lanes[i].step_count) == 0, "an update was left unfinished", root);
    if (!now->tally.disturbed) {
        expect(check, now->listed_blocks == 0, "a block is in no lane's list", root);
        expect(check, now->extensions == now->extensions_reached,
               "an extension belongs to no block", root);
    }
    now->stage = OBJECTS;
    now->index = 0;
}

/* False if the steps ran out first. */
static bool check_object(struct shm_check *check, const struct shm_handle *object)
{
    struct shm_tally *tally = &check->now.tally;
    if (check->now.object_id != object->id) {
        check->now.object_id = object->id;
        tally->part = tally->position = 0;
        tally->sums = (struct shm_sums){0};
    }
    tally->object = object;
    bool done = object->kind->check(tally);
    tally->object = NULL;
    /* An object that is being refilled faster than we read it would never end. */
    done |= tally->sums.blocks > tally->most_blocks;
    if (done && !tally->disturbed) {
        uint64_t index = object->id % SHM_OBJECTS;
        expect(check,
               tally->sums.tuples == shm_tuples_held(object->shared) &&
                   tally->sums.bytes == shm_bytes_held(object->shared),
               "its counters disagree with its contents", object->ref);
        expect(check,
               tally->sums.blocks ==
                   (check->contents[index].id == object->id ? check->contents[index].blocks : 0),
               "it owns a block that it does not refer to", object->ref);
    }

    /* The contents of a destroyed object are collected in no order. The fence keeps our reads of
     * their owners ahead of this test. */
    atomic_thread_fence(memory_order_acquire);
    if (shm_is_destroyed(object)) {
        tally->finding.text[0] = '\0';
        return true;
    }
    if (tally->finding.text[0])
        shm_text_add(&tally->finding, ", in %s '%s'", object->kind->name, object->definition.name);
    return done;
}

static void check_objects(struct shm_check *check)
{
    struct progress *now = &check->now;
    const struct shm_root *root = now->tally.op->space->root;
    for (; now->index < SHM_OBJECTS; now->index++) {
        shm_ref ref = shm_load_acquire(&root->objects[now->index]);
        struct shm_handle object;
        if (!ref)
            continue;
        if (!may_go_on(check) ||
            !expect(check, shm_handle_load(now->tally.op, ref, &object) == SHM_OK,
                    "an object is malformed", ref) ||
            !check_object(check, &object))
            return;
        now->tally.steps -= STEPS_FOR_AN_OBJECT;
        now->object_id = UINT64_MAX;
    }
    expect(check, !shm_load(&root->damaged), "an earlier operation found it damaged",
           shm_ref_make(SHM_ROOT_REGION, 0));
    now->stage = DONE;
}

static void check_slice(struct shm_op *op, struct shm_check *check)
{
    static void (*const stages[])(struct shm_check *) = {check_blocks, check_bins, check_lists,
                                                         check_objects};
    struct shm_tally *tally = &check->now.tally;
    check->now.begun = true;
    tally->op = op;
    tally->steps = check->slice_steps;
    tally->scratch = check->scratch;
    tally->most_blocks = shm_space_units(op->space);
    while (check->now.stage != DONE && may_go_on(check))
        stages[check->now.stage](check);
}

struct shm_check *shm_check_new(void)
{
    struct shm_check *check = calloc(1, sizeof(*check));
    if (check)
        check->slice_steps = SLICE_STEPS;
    return check;
}

void shm_check_free(struct shm_op *op, struct shm_check *check)
{
    shm_pause_end(op, &check->pause);
    free(check);
}

static enum shm_status pause_with_all_mapped(struct shm_op *op, struct shm_check *check)
{
    check->now.tally.disturbed = check->now.begun;
    enum shm_status status = shm_pause_begin(op, &check->pause);
    for (uint32_t index = 0; status == SHM_OK && index < shm_region_limit(op->space->root);
         index++) {
        op->missing = shm_live_region(op->space->root, index);
        if (op->missing && !shm_space_find(op->space, op->missing))
            status = SHM_UNMAPPED;
    }
    if (status != SHM_OK)
        shm_pause_end(op, &check->pause);
    return status;
}

enum shm_status shm_check_some(struct shm_op *op, struct shm_check *check, struct shm_text *finding)
{
    int64_t began = shm_now();
    enum shm_status status = check->pause.wait ? SHM_OK : pause_with_all_mapped(op, check);
    if (status != SHM_OK)
        return status;
    struct progress before = check->now;
    check_slice(op, check);

    bool over = check->now.stage == DONE || check->now.tally.finding.text[0];
    if (!over && !shm_event_sleepers(&op->space->root->resumed) &&
        shm_pause_renew(op, &check->pause))
        return shm_unfinished(op, 0);
    if (!shm_pause_end(op, &check->pause)) {
        check->now = before;
        if (!before.begun)
            memset(check->contents, 0, sizeof(check->contents));
        check->slice_steps = (int64_t)shm_max((uint64_t)check->slice_steps / 2, FEWEST_SLICE_STEPS);
    } else if (over) {
        *finding = check->now.tally.finding;
        return finding->text[0] ? shm_damaged(op) : SHM_OK;
    }
    /* Let the other clients run for at least as long as this slice took. */
    int64_t now = shm_now();
    return shm_unfinished(op, now + SHORTEST_REST + shm_earlier(now - began, SHM_PAUSE_LEASE));
}
