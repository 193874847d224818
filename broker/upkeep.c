#include "upkeep.h"
#include "departure.h"
#include "objects.h"
#include "removal.h"
#include "truncation.h"

#include <shm/alloc.h>
#include <shm/heap.h>
#include <shm/recovery.h>

#include <time.h>

#define COLLECTION_REST_FACTOR 4
#define FIRST_RETRY (2 * SHM_MS)
#define LAST_RETRY SHM_SECOND
#define TRIM_INTERVAL (2 * SHM_SECOND)
#define TRIM_TICK (TRIM_INTERVAL / 8)
#define TRIM_REST_FACTOR 500
#define TRIMS_BEFORE_DROP 3

static bool owner_is_gone(void *context, uint64_t owner)
{
    const struct object *object = catalog_by_id(context, owner & SHM_OBJECT_ID_MASK);
    return !object ||
           ((owner & SHM_OWNER_TAG) == SHM_OWNER_CONTENTS && object->state >= OBJECT_QUIET);
}

/* False if a held lock kept an object from being readied. */
static bool ready_objects(struct container *container, struct shm_op *op)
{
    bool all = true;
    struct object *object;
    TAILQ_FOREACH (object, &container->catalog.objects, link) {
        if (object->state == OBJECT_DESTROYED && shm_object_is_quiet(&object->handle, SHM_BROKER))
            object->state = OBJECT_QUIET;
        if (object->state == OBJECT_NAMED && object->handle.kind->tidy)
            all &= container_succeeded(container, object->handle.kind->tidy(op, &object->handle));
        all &= object->state != OBJECT_DESTROYED;
    }
    return all;
}

static bool collect_regions(struct container *container, struct shm_op *op)
{
    struct shm_collector collector = {&container->dead_slots, owner_is_gone, &container->catalog};
    bool all = true;
    const struct region *region;
    TAILQ_FOREACH (region, &container->regions, link)
        all &= container_succeeded(container, shm_collect(op, region->number, &collector));
    shm_event_force(&container->space.root->released);
    if (!all)
        return false;

    SHM_CRASH_POINT("upkeep.collected");
    for (uint32_t slot = 0; slot < SHM_SLOTS; slot++)
        if (shm_set_has(&container->dead_slots, slot))
            member_vacate_slot(container, slot);
    EACH_SAFELY (struct object, object, &container->catalog.objects) {
        if (object->state == OBJECT_QUIET) {
            object->state = OBJECT_EMPTIED;
            object_review(container, object);
        }
    }
    return true;
}

bool upkeep_collect(struct container *container)
{
    if (container->collect_at == SHM_NEVER)
        return false;
    container->collect_at = SHM_NEVER;
    if (container_is_damaged(container))
        return false;

    int64_t began = shm_now();
    struct shm_op op;
    container_op(container, &op);
    bool complete = ready_objects(container, &op);
    complete &= collect_regions(container, &op);
    int64_t now = shm_now();
    container->collect_not_before = now + (now - began) * COLLECTION_REST_FACTOR;

    /* A lock that stays held is a stopped client's, which may stay stopped for days. */
    container->collect_retry =
        complete ? 0 : shm_earlier(2 * container->collect_retry + FIRST_RETRY, LAST_RETRY);
    if (!complete)
        container->collect_at = container->collect_not_before + container->collect_retry;
    return complete;
}

/* With `patiently`, a region goes only if nothing has been cut from it since it was last seen
 * empty. */
static void retire_empty_regions(struct container *container, bool patiently)
{
    EACH_SAFELY (struct region, region, &container->regions) {
        const struct shm_region_entry *entry =
            &container->space.root->regions[region->number % SHM_REGIONS];
        bool empty = region->number != SHM_ROOT_REGION &&
                     shm_region_is_empty(&container->space, region->number);
        uint64_t mark = empty ? shm_load(&entry->allocations) + 1 : 0;
        bool stayed_empty = mark == region->allocations_when_seen_empty;
        region->allocations_when_seen_empty = mark;
        if (!empty || (patiently && !stayed_empty))
            continue;
        /* The broker points into an object's region, whatever a stray store says of its heap. */
        if (objects_lie_in(container, region))
            container_succeeded(container, SHM_DAMAGED);
        else if (shm_region_retire(&container->space, region->number))
            region_free(container, region, true);
    }
}

static void sweep(struct container *container, enum shm_sweep_reach reach)
{
    struct shm_op op;
    struct shm_sweep result;
    container_op(container, &op);
    container_succeeded(container, shm_sweep(&op, reach, &result));
}

void upkeep_reclaim(struct container *container)
{
    upkeep_collect(container);
    /* The second sweep takes the extensions that the first let go of. */
    for (int pass = 0; pass < 2 && !container_is_damaged(container); pass++)
        sweep(container, SHM_SWEEP_ALL);
    if (!container_is_damaged(container))
        retire_empty_regions(container, false);
}

static int64_t cpu_time(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * SHM_SECOND + used.tv_nsec;
}

/* Only the walk's own work lengthens the rest. Being preempted, or freeing gigabytes once, would
 * put the next trim off for minutes. */
static void trim(struct container *container)
{
    int64_t began = cpu_time();
    container_inspect_files(container);
    if (!container_is_damaged(container)) {
        /* A client's word that it has closed is lost if the socket is full, or the broker new. */
        struct member *member;
        TAILQ_FOREACH (member, &container->members, link)
            if (shm_load(&container->space.root->slots[shm_client_slot(member->id)].shut_down) ==
                member->id)
                member_shut_down(member);
        objects_review(container);
        struct shm_op op;
        container_op(container, &op);
        ready_objects(container, &op);
        if (TAILQ_FIRST(&container->regions) != TAILQ_LAST(&container->regions, region_list))
            sweep(container, SHM_SWEEP_TRIM);
    }
    int64_t rest = TRIM_INTERVAL + (cpu_time() - began) * TRIM_REST_FACTOR;
    if (!container_is_damaged(container))
        retire_empty_regions(container, true);
    container->unused_trims = container_is_disposable(container) ? container->unused_trims + 1 : 0;
    /* Each wake looks at every container, so they share a few wakes instead of having one each. */
    container->trim_at = (shm_now() + rest + TRIM_TICK / 2) / TRIM_TICK * TRIM_TICK;
}

int64_t upkeep_run(struct broker *broker)
{
    int64_t now = shm_now();
    int64_t next = SHM_NEVER;
    EACH_SAFELY (struct container, container, &broker->containers) {
        if (container->refusal)
            continue;
        if (now >= container->collect_at)
            upkeep_collect(container);
        if (now >= container->trim_at)
            trim(container);
        bool lapsed = container->unused_trims >= TRIMS_BEFORE_DROP;
        if (container->entry.removed ? TAILQ_EMPTY(&container->members) : lapsed)
            container_free(container, true);
        else
            next = shm_earlier(next, shm_earlier(container->collect_at, container->trim_at));
    }
    return next;
}
