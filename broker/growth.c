#include "growth.h"
#include "gpu.h"
#include "host.h"
#include "log.h"
#include "removal.h"
#include "upkeep.h"
#include "usage.h"

#include <shm/heap.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define GRANULE (2 * MIB)
#define LARGEST_STEP (1024 * MIB)
#define SMALLEST_LARGE_STEP (8 * MIB)

/* In the order in which they are tried. A roomy region spares later requests; a tight one is
 * what this request needs. */
enum attempt {
    HUGETLB_ROOMY,
    HUGETLB_TIGHT,
    SHARED_ROOMY,
    SHARED_TIGHT,
    EXHAUSTED
};

struct job {
    struct task task; /* unused for a root */
    struct container *container;
    uint64_t regions_seen;
    uint64_t units; /* 0 for a root */
    uint32_t place;
    uint32_t pool;
    enum attempt attempt;
    bool reclaimed;
    struct shm_text obstacle; /* why the latest attempt failed */
    struct region *region;
};

static uint64_t room_under(uint64_t limit, uint64_t used)
{
    return limit > used ? limit - used : 0;
}

static uint64_t quota_room(const struct container *container)
{
    return container->entry.terms.quota
               ? room_under(container->entry.terms.quota, container->bytes_mapped)
               : UINT64_MAX;
}

static uint64_t room_for(const struct container *container)
{
    return shm_min(quota_room(container), room_under(container->broker->options.max_memory,
                                                     container->broker->bytes_mapped));
}

static uint64_t tight_bytes(const struct job *job, uint64_t granule)
{
    return shm_round_up(job->units ? shm_region_bytes_for(job->units) : sizeof(struct shm_root),
                        granule);
}

/* A quarter of what the pool has already, in whole blocks of the size that is wanted now. */
static uint64_t roomy_bytes(const struct job *job, uint64_t granule)
{
    uint64_t pool_bytes = 0;
    const struct region *region;
    TAILQ_FOREACH (region, &job->container->regions, link)
        if (region->pools & job->pool && region->place == job->place)
            pool_bytes += region->bytes;
    uint64_t step = shm_max(pool_bytes / 4, job->pool == SHM_POOL_LARGE ? SMALLEST_LARGE_STEP : 0);
    step = shm_min(shm_min(step, LARGEST_STEP), room_for(job->container) / 2);
    uint64_t blocks = job->units ? step / (job->units * SHM_UNIT) : 0;
    return blocks > 1 ? shm_round_up(shm_region_bytes_for(blocks * job->units), granule)
                      : tight_bytes(job, granule);
}

static uint32_t unused_number(const struct container *container)
{
    for (uint32_t index = SHM_ROOT_REGION; index < SHM_REGIONS; index++) {
        uint32_t last = container->last_number[index];
        uint32_t number = last ? last + SHM_REGIONS : index;
        if (!atomic_load(&container->space.mappings[index].number) &&
            number <= SHM_MAX_REGION_NUMBER)
            return number;
    }
    return 0;
}

bool growth_may_use(const struct broker *broker, bool hugetlb)
{
    if (broker->options.store)
        return hugetlb == broker->store.is_hugetlb;
    return broker->options.pages != (hugetlb ? PAGES_NORMAL : PAGES_HUGE);
}

static struct shm_text *new_obstacle(struct job *job)
{
    job->obstacle.text[0] = '\0';
    return &job->obstacle;
}

static bool within_limits(struct job *job, uint64_t bytes)
{
    const struct container *container = job->container;
    struct shm_text by_others = {""};
    if (container->broker->bytes_mapped > container->bytes_mapped)
        shm_text_add(
            &by_others, " (%s of it by other containers)",
            shm_bytes_text(container->broker->bytes_mapped - container->bytes_mapped).text);
    if (bytes > quota_room(container) && !job->units)
        shm_text_add(new_obstacle(job), "it needs %s and its quota is %s; give it a larger quota",
                     shm_bytes_text(bytes).text, shm_bytes_text(container->entry.terms.quota).text);
    else if (bytes > quota_room(container))
        shm_text_add(new_obstacle(job),
                     "its quota is %s, of which %s is mapped; release tensors, or create it with a "
                     "larger quota",
                     shm_bytes_text(container->entry.terms.quota).text,
                     shm_bytes_text(container->bytes_mapped).text);
    else if (bytes > room_for(container))
        shm_text_add(new_obstacle(job),
                     "the broker's --max-memory is %s (%" PRIu64
                     " bytes), of which %s is mapped%s; release tensors, or raise it",
                     shm_bytes_text(container->broker->options.max_memory).text,
                     container->broker->options.max_memory,
                     shm_bytes_text(container->broker->bytes_mapped).text, by_others.text);
    else if (!unused_number(container))
        shm_text_add(new_obstacle(job),
                     "it has %d regions, which is the most it can; release tensors",
                     SHM_REGIONS - 1);
    else
        return true;
    return false;
}

/* Past a cgroup's limit, populating does not fail: it gets somebody killed. */
static bool within_headroom(struct job *job, uint64_t bytes)
{
    const char *limited_by;
    uint64_t headroom = host_headroom(shm_place_node(job->place), &limited_by);
    if (bytes > headroom)
        shm_text_add(new_obstacle(job), "%s has only %s to spare; free some memory there",
                     limited_by, shm_bytes_text(headroom).text);
    return bytes <= headroom;
}

static void explain_failure(struct job *job, bool hugetlb, uint64_t bytes, int cause)
{
    struct shm_text *obstacle = new_obstacle(job);
    uint64_t page = job->container->broker->options.huge_page_size;
    int node = shm_place_node(job->place);
    uint64_t free_pages = host_free_huge_pages(page, node);
    bool no_pages = cause == ENOMEM || cause == EFAULT || cause == ENOSPC || cause == EXDEV;
    if (hugetlb && no_pages && free_pages < bytes / page)
        shm_text_add(obstacle,
                     "it needs %" PRIu64 " hugetlb pages of %s and %" PRIu64
                     " are free; reserve more with `%s`",
                     bytes / page, shm_bytes_text(page).text, free_pages,
                     host_reserve_command(page, node, bytes / page - free_pages).text);
    else if (cause == EXDEV)
        shm_text_add(obstacle,
                     "its pages did not land on node %d; if seccomp denies mbind, give the broker "
                     "CAP_SYS_NICE",
                     node);
    else if (hugetlb && no_pages)
        shm_text_add(obstacle,
                     "%" PRIu64 " hugetlb pages are free but the broker may not have them; raise "
                     "the hugetlb limit of its cgroup or mount, or widen its cpuset",
                     free_pages);
    else if (no_pages && job->container->broker->options.store)
        shm_text_add(obstacle, "the --hugetlbfs folder is full; mount it with a larger size");
    else
        shm_text_add(obstacle, "the kernel refused a region of %s: %s", shm_bytes_text(bytes).text,
                     strerror(cause));
}

/* Each kind of disappointment is said once. */
static void notice_pages(const struct job *job)
{
    static bool said_normal, said_fallback;
    const struct region *region = job->region;
    if (job->container->broker->options.pages != PAGES_AUTO || region->kind == PAGE_HUGETLB ||
        region->on_gpu)
        return;
    if (region->kind == PAGE_NORMAL && !said_normal) {
        said_normal = true;
        note(
            "using %s pages, since no huge ones are on offer; `tstage doctor` says how to get them",
            shm_bytes_text(region->page_size).text);
    } else if (!said_fallback && job->obstacle.text[0] &&
               host_free_huge_pages(job->container->broker->options.huge_page_size,
                                    DEVICE_NO_NODE) > 0) {
        said_fallback = true;
        note("not using hugetlb pages for a region: %s", job->obstacle.text);
    }
}

static void abandon_region(struct job *job)
{
    if (job->region)
        region_free(job->container, job->region, true);
    job->region = NULL;
}

static void try_to_begin_on_gpu(struct job *job)
{
    struct region_plan plan = {
        .number = unused_number(job->container),
        .place = job->place,
        .pools = SHM_POOL_ANY,
        .bytes =
            gpu_model_bytes(job->container, job->place, job->units, job->attempt == SHARED_ROOMY),
    };
    if (job->attempt < SHARED_ROOMY || !within_limits(job, plan.bytes))
        return;
    int cause = region_begin(job->container, &plan, &job->region);
    if (cause)
        explain_failure(job, false, plan.bytes, cause);
    else if (!gpu_back_region(job->container, job->region, new_obstacle(job)))
        abandon_region(job);
}

static void try_to_begin(struct job *job)
{
    bool hugetlb = job->attempt <= HUGETLB_TIGHT;
    bool roomy = job->attempt == HUGETLB_ROOMY || job->attempt == SHARED_ROOMY;
    uint64_t granule = hugetlb ? job->container->broker->options.huge_page_size : GRANULE;
    struct region_plan plan = {
        .number = unused_number(job->container),
        .place = job->place,
        .pools = granule > GRANULE ? SHM_POOL_ANY : job->pool,
        .hugetlb = hugetlb,
        .bytes = roomy ? roomy_bytes(job, granule) : tight_bytes(job, granule),
    };
    if (!growth_may_use(job->container->broker, hugetlb) ||
        (roomy && plan.bytes == tight_bytes(job, granule)) || !within_limits(job, plan.bytes) ||
        !(hugetlb || within_headroom(job, plan.bytes)))
        return;
    /* Reservations know nothing of nodes, so this would fail only after clearing every free page.
     */
    bool doomed =
        hugetlb && host_node_lacks_huge_pages(granule, shm_place_node(job->place), plan.bytes);
    int cause = doomed ? ENOMEM : region_begin(job->container, &plan, &job->region);
    if (cause)
        explain_failure(job, hugetlb, plan.bytes, cause);
}

/* Takes back what is only cached: from this container, and from all unless its quota is the limit.
 */
static void reclaim(const struct job *job)
{
    uint64_t bytes = tight_bytes(job, GRANULE);
    if (bytes > job->container->broker->options.max_memory)
        return;
    if (job->units)
        upkeep_reclaim(job->container);
    if (bytes > quota_room(job->container))
        return;
    EACH_SAFELY (struct container, other, &job->container->broker->containers) {
        if (other == job->container || other->refusal)
            continue;
        if (container_is_disposable(other))
            container_free(other, true);
        else
            upkeep_reclaim(other);
    }
}

static int refuse_job(const struct job *job, struct answer *answer)
{
    struct container *container = job->container;
    if (!job->units)
        return refuse(answer, TSTAGE_RESOURCE_EXHAUSTED,
                      "there is no memory for container '%s': %s", container->entry.terms.name,
                      job->obstacle.text);
    uint64_t quota = container->entry.terms.quota ? container->entry.terms.quota : UINT64_MAX;
    answer->reply.never_fits =
        tight_bytes(job, GRANULE) + region_find(container, SHM_ROOT_REGION)->bytes >
        shm_min(quota, container->broker->options.max_memory);
    uint64_t bytes = tight_bytes(job, GRANULE);
    if (shm_place_is_gpu(job->place)) {
        bytes = gpu_model_bytes(container, job->place, job->units, false) * SHM_GPU_SCALE;
        answer->reply.never_fits = !gpu_could_hold(container, job->place, job->units);
    }
    const struct usage *usage = usage_measure(container);
    return refuse(answer, TSTAGE_RESOURCE_EXHAUSTED,
                  "container '%s' cannot grow by %s: %s. It has %s in use%s",
                  container->entry.terms.name, shm_bytes_text(bytes).text, job->obstacle.text,
                  shm_bytes_text(usage->total).text, usage_top_holders(container, usage).text);
}

/* True when the job is over, with its outcome in `answer`. */
static bool advance(struct job *job, struct answer *answer)
{
    while (!job->region) {
        if (job->attempt == EXHAUSTED) {
            if (job->reclaimed)
                return refuse_job(job, answer) != TSTAGE_OK;
            reclaim(job);
            job->reclaimed = true;
            job->attempt = HUGETLB_ROOMY;
        }
        (shm_place_is_gpu(job->place) ? try_to_begin_on_gpu : try_to_begin)(job);
        job->attempt++;
    }

    struct region *region = job->region;
    bool hugetlb = region->kind == PAGE_HUGETLB;
    if (region->filled > 0 && !hugetlb && !within_headroom(job, region->bytes - region->filled)) {
        abandon_region(job);
        return false;
    }
    int cause = region_fill_some(job->container, region);
    if (!cause && region->filled < region->bytes)
        return false;
    if (!cause) {
        job->container->last_number[region->number % SHM_REGIONS] = region->number;
        cause = region_commit(job->container, region);
    }
    if (cause) {
        uint64_t bytes = region->bytes;
        abandon_region(job);
        explain_failure(job, hugetlb, bytes, cause);
        return false;
    }
    notice_pages(job);
    job->region = NULL;
    return true;
}

int growth_create_root(struct container *container, struct answer *answer)
{
    struct job job = {.container = container,
                      .place = container->entry.terms.place,
                      .pool = SHM_POOL_LASTING | SHM_POOL_SMALL};
    while (!advance(&job, answer))
        container->last_number[SHM_ROOT_REGION] = 0;
    return answer->reply.status;
}

static void end_job(struct task *task)
{
    struct job *job = (struct job *)task;
    abandon_region(job);
    free(job);
}

int growth_request(struct member *member, const struct shm_request *request, struct answer *answer)
{
    uint32_t pool = request->pool;
    if (request->units == 0 || request->units > 2 * SHM_MAX_TENSOR_BYTES / SHM_UNIT ||
        (pool != SHM_POOL_LASTING && pool != SHM_POOL_SMALL && pool != SHM_POOL_LARGE))
        return refuse(answer, TSTAGE_INVALID_ARGUMENT, "the broker cannot make such a region");
    /* A client asks one thing at a time, so it has given up on any earlier request. */
    struct tasks *tasks = &member->container->broker->tasks;
    tasks_cancel(tasks, member->connection);
    struct job *job = malloc(sizeof(*job));
    if (!job)
        return refuse(answer, TSTAGE_RESOURCE_EXHAUSTED, "the broker is out of memory");
    *job = (struct job){
        .container = member->container,
        .task = {member->connection, request->serial, end_job},
        .regions_seen = request->regions_seen,
        .units = request->units,
        .place = request->place,
        .pool = pool,
    };
    TAILQ_INSERT_TAIL(tasks, &job->task, link);
    answer->postponed = true;
    return TSTAGE_OK;
}

/* Whether memory has turned up since the client looked, so that it should look again. */
static bool is_overtaken(const struct job *job)
{
    return !job->region && job->attempt == HUGETLB_ROOMY &&
           (shm_load(&job->container->space.root->regions_added) != job->regions_seen ||
            upkeep_collect(job->container));
}

bool growth_step(struct broker *broker)
{
    struct job *job = (struct job *)TAILQ_FIRST(&broker->tasks);
    if (!job)
        return false;
    struct answer answer;
    answer_init(&answer);
    if (is_overtaken(job) || advance(job, &answer)) {
        connection_reply(job->task.connection, job->task.serial, &answer);
        task_end(&broker->tasks, &job->task);
    }
    const struct task *task;
    TAILQ_FOREACH (task, &broker->tasks, link)
        shm_fetch_add(&task->connection->member->container->space.root->growth_progress, 1);
    return true;
}
