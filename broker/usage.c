#include "usage.h"
#include "objects.h"
#include "truncation.h"
#include "upkeep.h"

#include <shm/heap.h>
#include <shm/holders.h>

#include <string.h>

#define TOP_HOLDERS 3

static void count_block(struct shm_op *op, struct shm_block *block, void *context)
{
    struct usage *usage = context;
    uint64_t owner = shm_load(&block->owner);
    if (owner == SHM_OWNER_HEAP || shm_block_kind(block) != SHM_BLOCK_TENSOR ||
        shm_block_is_idle(op, block))
        return;
    uint64_t bytes = shm_min(shm_load(&block->nbytes), SHM_MAX_TENSOR_BYTES);
    usage->total += bytes;
    if (owner & SHM_OWNER_TAG) {
        usage->by_object[owner % SHM_OBJECTS] += bytes;
        return;
    }
    /* A tensor that only views or readers keep counts for one of them. */
    for (int i = 0; i < SHM_INLINE_CELLS && !owner; i++)
        owner = atomic_load_explicit(&block->cells[i], memory_order_relaxed);
    usage->by_slot[shm_client_slot(owner)] += bytes;
}

const struct usage *usage_measure(struct container *container)
{
    static struct usage usage;
    memset(&usage, 0, sizeof(usage));
    container_inspect_files(container);
    if (container_is_damaged(container))
        return &usage;
    objects_review(container);
    upkeep_collect(container);

    struct shm_op op;
    container_op(container, &op);
    const struct region *region;
    TAILQ_FOREACH (region, &container->regions, link) {
        /* Without the lock a walk that ends early proves nothing, but what it saw still counts. */
        struct shm_lock *lock = &container->space.root->regions[region->number % SHM_REGIONS].lock;
        bool locked = shm_lock_try(lock, SHM_BROKER);
        enum shm_status status = shm_heap_walk(&op, region->number, count_block, &usage);
        if (locked) {
            shm_unlock(lock);
            container_succeeded(container, status);
        }
    }
    return &usage;
}

struct holder {
    uint64_t bytes;
    const struct member *member;
    const struct object *object;
};

static void rank(struct holder top[TOP_HOLDERS], struct holder candidate)
{
    for (int i = 0; i < TOP_HOLDERS; i++) {
        if (candidate.bytes > top[i].bytes) {
            struct holder displaced = top[i];
            top[i] = candidate;
            candidate = displaced;
        }
    }
}

struct shm_text usage_top_holders(struct container *container, const struct usage *usage)
{
    struct holder top[TOP_HOLDERS] = {{0}};
    const struct member *member;
    const struct object *object;
    TAILQ_FOREACH (member, &container->members, link)
        rank(top, (struct holder){usage->by_slot[shm_client_slot(member->id)], member, NULL});
    TAILQ_FOREACH (object, &container->catalog.objects, link)
        rank(top, (struct holder){usage->by_object[object->handle.id % SHM_OBJECTS], NULL, object});

    struct shm_text text = {""};
    for (int i = 0; i < TOP_HOLDERS && top[i].bytes > 0; i++) {
        shm_text_add(&text, "%s %s by ", i ? "," : ":", shm_bytes_text(top[i].bytes).text);
        if (top[i].member)
            shm_text_add(&text, "pid %d (%s)", top[i].member->pid, top[i].member->command);
        else
            shm_text_add(&text, "%s '%s'", top[i].object->handle.kind->name,
                         top[i].object->handle.definition.name);
    }
    return text;
}
