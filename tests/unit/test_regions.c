/* What a program's region hooks are told. */
#include "with_broker.h"

#include <sys/mman.h>
#include <unistd.h>

#define MOST_REGIONS 64
#define MIB ((int64_t)1 << 20)

struct registry {
    struct tstage_region regions[MOST_REGIONS];
    int count, removed;
};

static bool is_mapped(const struct tstage_region *region)
{
    return msync(region->address, region->length, MS_ASYNC) == 0;
}

static void add(const struct tstage_region *region, void *context)
{
    struct registry *registry = context;
    REQUIRE(registry->count < MOST_REGIONS && is_mapped(region));
    CU_ASSERT(region->page_size >= (uint64_t)sysconf(_SC_PAGESIZE));
    CU_ASSERT(((uintptr_t)region->address | region->length) % region->page_size == 0);
    registry->regions[registry->count++] = *region;
}

static void drop(const struct tstage_region *region, void *context)
{
    struct registry *registry = context;
    int i = 0;
    while (i < registry->count && registry->regions[i].address != region->address)
        i++;
    REQUIRE(i < registry->count && is_mapped(region));
    CU_ASSERT(registry->regions[i].length == region->length);
    registry->regions[i] = registry->regions[--registry->count];
    registry->removed++;
}

static tstage_client *connect_with(struct registry *registry)
{
    struct tstage_region_hooks hooks = {add, drop, registry};
    tstage_client *watched;
    MUST(tstage_connect(
        &TSTAGE_CONNECT_OPTS(.socket = tstage_broker_socket(broker), .region_hooks = &hooks),
        &watched));
    return watched;
}

static const struct tstage_region *region_of(const struct registry *registry,
                                             const tstage_tensor *tensor)
{
    uintptr_t data = (uintptr_t)tstage_tensor_data(tensor);
    for (int i = 0; i < registry->count; i++) {
        const struct tstage_region *region = &registry->regions[i];
        uintptr_t start = (uintptr_t)region->address;
        if (data >= start && data + tstage_tensor_nbytes(tensor) <= start + region->length)
            return region;
    }
    return NULL;
}

static tstage_tensor *allocate(tstage_client *owner, int64_t bytes, const char *device)
{
    tstage_tensor *tensor;
    MUST(tstage_tensor_alloc(owner, &(struct tstage_spec){TSTAGE_UINT8, 1, {bytes}},
                             &TSTAGE_TENSOR_OPTS(.device = device), &tensor));
    return tensor;
}

static void every_tensor_lies_in_a_region_that_was_announced(void)
{
    connect_to_new_broker();
    struct registry registry = {0};
    tstage_client *watched = connect_with(&registry);
    CU_ASSERT(registry.count == 1);

    const struct tstage_spec any = {TSTAGE_UINT8, -1, {0}};
    tstage_object *theirs, *ours;
    tstage_tensor *sent = allocate(client, 100 * MIB, NULL), *got;
    MUST(tstage_queue_open(client, "q",
                           &TSTAGE_OBJECT_OPTS(.components = &any, .component_count = 1), &theirs));
    MUST(tstage_queue_put(theirs, &sent, 1, 0));
    MUST(tstage_queue_open(watched, "q", NULL, &ours));
    MUST(tstage_queue_get(ours, &got, 1, 0));
    REQUIRE(region_of(&registry, got));
    CU_ASSERT(region_of(&registry, got)->node == -1);

    tstage_tensor *placed = allocate(watched, MIB, "numa:0");
    REQUIRE(region_of(&registry, placed));
    CU_ASSERT(region_of(&registry, placed)->node == 0);

    tstage_object_close(ours);
    tstage_close(watched);
    tstage_tensor_release(placed);
    CU_ASSERT(region_of(&registry, got) != NULL);
    tstage_tensor_release(got);
    CU_ASSERT(registry.count == 0);
    tstage_tensor_release(sent);
    tstage_object_close(theirs);
    check_and_disconnect();
}

static void a_retired_region_is_withdrawn_when_the_next_is_mapped(void)
{
    connect_to_broker_of("256M");
    struct registry registry = {0};
    tstage_client *watched = connect_with(&registry);
    tstage_tensor_release(allocate(watched, 120 * MIB, NULL));
    tstage_tensor *larger = allocate(watched, 200 * MIB, NULL);
    CU_ASSERT(registry.removed >= 1 && region_of(&registry, larger));
    tstage_tensor_release(larger);
    tstage_close(watched);
    CU_ASSERT(registry.count == 0);
    check_and_disconnect();
}

const struct test_case test_cases[] = {
    CASE(every_tensor_lies_in_a_region_that_was_announced),
    CASE(a_retired_region_is_withdrawn_when_the_next_is_mapped),
    {0},
};
