#include "trim.h"
#include "departure.h"
#include "objects.h"
#include "survey.h"
#include "truncation.h"

#define TRIM_INTERVAL (2 * SHM_SECOND)
#define TRIM_TICK (TRIM_INTERVAL / 8)
#define TRIMS_BEFORE_DROP 3

/* With no sign that it will pay, a thorough sweep waits this many times as long as the
 * last took. */
#define TRIM_REST_FACTOR 500
#define RECLAIM_REST_FACTOR 20

static bool is_reclaiming(const struct trim *trim)
{
    return trim->reclaim_begun != trim->reclaim_ended;
}

/* A client's word that it has closed is lost if the socket is full, or the broker new. Returns how
 * many tuples the container holds. */
static uint64_t review(struct container *container)
{
    struct member *member;
    TAILQ_FOREACH (member, &container->members, link)
        if (shm_load(&container->space.root->slots[shm_client_slot(member->id)].shut_down) ==
            member->id)
            member_shut_down(member);
    uint64_t tuples = 0;
    EACH_SAFELY (struct object, object, &container->catalog.objects) {
        tuples += shm_tuples_held(object->handle.shared);
        object_tidy(container, object);
        object_review(container, object);
    }
    return tuples;
}

/* A sweep that is not thorough can miss a run of idle blocks in a long list of busy ones. That is
 * likely after a collection, a fall in the number of tuples, or a spell of growth. */
static bool should_be_thorough(struct container *container, uint64_t tuples)
{
    struct trim *trim = &container->trim;
    bool is_growing = container->bytes_mapped > trim->bytes_mapped;
    uint64_t fall = trim->most_tuples - shm_min(tuples, trim->most_tuples);
    trim->much_is_idle |=
        fall > SHM_STRETCH + trim->most_tuples / 64 || (trim->has_grown && !is_growing);
    trim->has_grown = is_growing;
    trim->bytes_mapped = container->bytes_mapped;
    int64_t rest =
        trim->thorough_cost * (is_reclaiming(trim) ? RECLAIM_REST_FACTOR : TRIM_REST_FACTOR);
    bool thorough = trim->much_is_idle || shm_now() >= trim->thorough_ended_at + rest;
    trim->most_tuples = thorough ? tuples : shm_max(trim->most_tuples, tuples);
    trim->much_is_idle = false;
    return thorough;
}

static void begin(struct container *container)
{
    struct trim *trim = &container->trim;
    container_inspect_files(container);
    if (container_is_damaged(container))
        return;
    /* A reclaim may be cutting a trim short. */
    trim->much_is_idle |= trim->stage == TRIM_SWEEPING && trim->sweep.thorough;
    trim->sweep = (struct shm_sweep){.reach = is_reclaiming(trim) ? SHM_SWEEP_ALL : SHM_SWEEP_TRIM,
                                     .thorough = should_be_thorough(container, review(container))};
    trim->cost = 0;
    trim->stage = TRIM_SWEEPING;
}

/* A trim takes only a region from which nothing has been cut since the last trim saw it empty. */
static void choose_regions(struct container *container)
{
    struct region *region;
    TAILQ_FOREACH (region, &container->regions, link) {
        uint64_t allocations =
            shm_load(&container->space.root->regions[region->number % SHM_REGIONS].allocations);
        bool empty = region->number != SHM_ROOT_REGION &&
                     shm_region_is_empty(&container->space, region->number);
        bool stayed_empty = region->was_empty && allocations == region->allocations;
        region->to_retire = empty && (stayed_empty || is_reclaiming(&container->trim));
        region->was_empty = empty;
        region->allocations = allocations;
    }
}

static void sweep(struct container *container)
{
    struct trim *trim = &container->trim;
    int64_t began = shm_now();
    struct shm_op op;
    container_op(container, &op);
    bool has_only_root =
        TAILQ_FIRST(&container->regions) == TAILQ_LAST(&container->regions, region_list);
    enum shm_status status =
        has_only_root && !is_reclaiming(trim) ? SHM_OK : shm_sweep(&op, &trim->sweep);
    while (status == SHM_UNFINISHED && !loop_slice_is_over(&container->broker->loop))
        status = shm_sweep(&op, &trim->sweep);
    trim->cost += shm_now() - began;
    if (status == SHM_UNFINISHED)
        return;
    /* The next makes up for what a check's pause or a held lock kept from this one. */
    bool whole = container_succeeded(container, status) && !trim->sweep.obstacle;
    if (trim->sweep.thorough) {
        trim->much_is_idle |= status == SHM_PAUSED || (!whole && trim->sweep.freed >= SHM_STRETCH);
        trim->thorough_ended_at = shm_now();
        trim->thorough_cost = trim->cost;
    }
    if (!container_is_damaged(container))
        choose_regions(container);
    trim->stage = TRIM_RETIRING;
}

/* False if the slice ended first. */
static bool retire(struct container *container)
{
    EACH_SAFELY (struct region, region, &container->regions) {
        if (!region->to_retire)
            continue;
        region->to_retire = false;
        if (!shm_region_is_empty(&container->space, region->number))
            continue;
        /* The broker points into an object's region, whatever a stray store says of its heap. */
        if (objects_lie_in(container, region))
            container_succeeded(container, SHM_DAMAGED);
        else if (shm_region_retire(&container->space, region->number))
            region_free(container, region, true);
        if (container_is_damaged(container) || loop_slice_is_over(&container->broker->loop))
            return false;
    }
    return true;
}

static void end(struct container *container)
{
    struct trim *trim = &container->trim;
    trim->stage = TRIM_IDLE;
    if (is_reclaiming(trim)) {
        trim->reclaim_ended = trim->reclaim_begun;
        return;
    }
    trim->times_unused = container_is_disposable(container) ? trim->times_unused + 1 : 0;
    /* Each wake looks at every container, so they share a few wakes instead of having one each. */
    trim->due_at = (shm_now() + TRIM_INTERVAL + TRIM_TICK / 2) / TRIM_TICK * TRIM_TICK;
}

static bool awaits_survey(const struct container *container)
{
    return survey_has_more_to_collect(container) &&
           container->survey.ended < container->trim.reclaim_asked && !container->damaged;
}

int64_t trim_due(const struct container *container)
{
    const struct trim *trim = &container->trim;
    if (trim->reclaim_asked > trim->reclaim_ended && !is_reclaiming(trim))
        return awaits_survey(container) ? container->survey.next_slice_at : 0;
    return trim->stage == TRIM_IDLE ? trim->due_at : 0;
}

void trim_run(struct container *container)
{
    struct trim *trim = &container->trim;
    if (trim->reclaim_asked > trim->reclaim_ended && !is_reclaiming(trim)) {
        if (awaits_survey(container) && !survey_reach(container, trim->reclaim_asked))
            return;
        trim->reclaim_begun = trim->reclaim_asked;
        begin(container);
    } else if (trim->stage == TRIM_IDLE) {
        if (shm_now() < trim->due_at)
            return;
        begin(container);
    }
    if (trim->stage == TRIM_SWEEPING && !container_is_damaged(container))
        sweep(container);
    if (container_is_damaged(container) || (trim->stage == TRIM_RETIRING && retire(container)))
        end(container);
}

bool trim_finds_lapsed(const struct container *container)
{
    const struct trim *trim = &container->trim;
    return (trim->times_unused >= TRIMS_BEFORE_DROP || trim->reclaim_asked > trim->reclaim_ended) &&
           container_is_disposable(container);
}

uint64_t reclaim_ask(struct broker *broker, struct container *only)
{
    uint64_t ticket = broker_ticket(broker);
    struct container *container;
    EACH_CONTAINER (container, broker)
        if ((!only || container == only) && !container->refusal)
            container->trim.reclaim_asked = ticket;
    return ticket;
}

bool reclaim_is_done(const struct broker *broker, const struct container *only, uint64_t ticket)
{
    const struct container *container;
    EACH_CONTAINER (container, broker)
        if ((!only || container == only) &&
            container->trim.reclaim_ended < shm_min(container->trim.reclaim_asked, ticket))
            return false;
    return TAILQ_EMPTY(&broker->discards);
}
