#include "status.h"
#include "gpu.h"
#include "host.h"
#include "loaders.h"
#include "member.h"
#include "usage.h"

#include <shm/waits.h>

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct report {
    int64_t now;
    uint64_t bytes_in_use;
    uint64_t bytes_mapped;
    json_t *containers, *regions, *objects, *clients, *loaders;

    /* Of the container being described. */
    struct container *container;
    const struct usage *usage;
    uint32_t client_in_slot[SHM_SLOTS];
    struct shm_slot_set short_of_memory;
    json_t *waiters_of[SHM_OBJECTS];
};

/* Jansson leaves out what it has no memory for, and a report must be whole or fail. */
static bool lacked_memory;

static void *allocate_or_note(size_t bytes)
{
    void *memory = malloc(bytes);
    lacked_memory |= !memory;
    return memory;
}

static json_t *count(uint64_t value)
{
    return json_integer(shm_report_count(value));
}

static json_t *seconds(int64_t nanoseconds)
{
    return json_real(nanoseconds > 0 ? (double)nanoseconds / (double)SHM_SECOND : 0);
}

static json_t *id_or_null(uint64_t id, uint64_t none)
{
    return id == none ? json_null() : count(id);
}

static json_t *clients_in(const struct report *report, const struct shm_slot_set *set)
{
    json_t *clients = json_array();
    for (uint32_t word = 0; word < SHM_SLOTS / 64; word++) {
        SHM_EACH_COMPONENT (bit, shm_load(&set->words[word])) {
            uint32_t client = report->client_in_slot[word * UINT64_C(64) + bit];
            if (client)
                json_array_append_new(clients, count(client));
        }
    }
    return clients;
}

static void gather_waiters(struct report *report)
{
    static const char *const reasons[SHM_WAIT_REASONS] = {
        NULL, "room", "tuple", "key", "readers", "mutex", "lock", "memory", "producer"};
    struct shm_waiter waiter;
    for (uint32_t cursor = 0; shm_waits_next(report->container->space.root, &cursor, &waiter);) {
        if (waiter.reason == SHM_WAIT_MEMORY) {
            shm_set_add(&report->short_of_memory, shm_client_slot(waiter.client));
            continue;
        }
        const struct object *object = catalog_by_id(&report->container->catalog, waiter.object);
        if (!object || object->state != OBJECT_NAMED)
            continue;
        json_t **list = &report->waiters_of[waiter.object % SHM_OBJECTS];
        *list = *list ? *list : json_array();
        json_array_append_new(
            *list,
            json_pack("{so ss so so*}", "client", count(waiter.client), "for",
                      reasons[waiter.reason], "seconds", seconds(report->now - waiter.since), "key",
                      waiter.reason == SHM_WAIT_KEY ? json_integer((json_int_t)waiter.key) : NULL));
    }
}

static json_t *describe_components(const struct report *report, const struct shm_handle *object)
{
    json_t *dtypes = json_array();
    json_t *shapes = json_array();
    for (uint32_t i = 0; i < object->definition.component_count; i++) {
        const struct tstage_spec *spec = &object->definition.components[i];
        json_t *shape = spec->rank < 0 ? json_null() : json_array();
        for (int32_t axis = 0; axis < spec->rank; axis++)
            json_array_append_new(shape, json_integer(spec->shape[axis]));
        json_array_append_new(dtypes, json_string(shm_dtype_name(spec->dtype)));
        json_array_append_new(shapes, shape);
    }
    return json_pack("{so so so}", "dtypes", dtypes, "shapes", shapes, "bytes",
                     count(report->usage->by_object[object->id % SHM_OBJECTS]));
}

static json_t *describe_flow(const struct shm_handle *object)
{
    const struct shm_object *shared = object->shared;
    json_t *locked_by = json_array();
    const uint32_t holders[] = {shm_lock_holder(&shared->in.lock),
                                shm_lock_holder(&shared->out.lock)};
    for (int i = 0; i < 2; i++)
        if (holders[i])
            json_array_append_new(locked_by, count(holders[i]));
    return json_pack(
        "{so so so sb so so so so so}", "size", count(shm_tuples_held(shared)), "capacity",
        count(object->definition.capacity), "memory_limit", count(object->definition.memory_limit),
        "finished", shm_load(&shared->finished) != 0, "puts", count(shm_load(&shared->in.tuples)),
        "gets", count(shm_load(&shared->out.tuples)), "producer_wait_s",
        seconds((int64_t)shm_load(&shared->writable.slept_ns)), "consumer_wait_s",
        seconds((int64_t)shm_load(&shared->readable.slept_ns)), "locked_by", locked_by);
}

struct kind_report {
    struct shm_report operations;
    const struct report *report;
    json_t *entry;
};

static void add_keys(struct shm_report *to, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_object_update_new(((struct kind_report *)to)->entry,
                           json_vpack_ex(NULL, 0, format, arguments));
    va_end(arguments);
}

static void append_item(struct shm_report *to, const char *list, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_array_append_new(json_object_get(((struct kind_report *)to)->entry, list),
                          json_vpack_ex(NULL, 0, format, arguments));
    va_end(arguments);
}

static void add_clients(struct shm_report *to, const char *key, const struct shm_slot_set *set)
{
    const struct kind_report *kind = (struct kind_report *)to;
    json_object_set_new(kind->entry, key, clients_in(kind->report, set));
}

static json_t *describe_object(struct report *report, const struct shm_handle *object)
{
    const struct shm_definition *definition = &object->definition;
    json_t *waiters = report->waiters_of[object->id % SHM_OBJECTS];
    report->waiters_of[object->id % SHM_OBJECTS] = NULL;
    json_t *entry = json_pack(
        "{ss ss ss so ss sb so so}", "container", report->container->entry.terms.name, "name",
        definition->name, "kind", object->kind->name, "id", count(object->id), "device",
        definition->device, "ephemeral", (definition->flags & TSTAGE_EPHEMERAL) != 0, "open_by",
        clients_in(report, &object->shared->open_by), "waiters", waiters ? waiters : json_array());
    if (strcmp(definition->device, "host") != 0)
        json_object_update_new(
            entry,
            json_pack("{ss so}", "colocation",
                      definition->flags & TSTAGE_COLOCATION_WARN ? "warn" : "strict",
                      "colocation_violations", count(shm_load(&object->shared->foreign_uses))));
    if (object->kind->has_components)
        json_object_update_new(entry, describe_components(report, object));
    if (object->kind->holds_tuples)
        json_object_update_new(entry, describe_flow(object));
    struct shm_op op;
    container_op(report->container, &op);
    struct kind_report kind = {{add_keys, append_item, add_clients}, report, entry};
    if (object->kind->report)
        object->kind->report(&op, object, &kind.operations);
    return entry;
}

static json_t *describe_region(const struct container *container, const struct region *region)
{
    static const char *const kinds[] = {"hugetlb", "transparent", "normal"};
    return json_pack("{ss so so ss so si ss so*}", "container", container->entry.terms.name,
                     "number", count(region->number), "bytes", count(region->bytes), "pages",
                     kinds[region->kind], "page_size", count(region->page_size), "node",
                     region->node, "device", gpu_place_name(container, region->place), "gpu_bytes",
                     region->on_gpu ? count(region->bytes * SHM_GPU_SCALE) : NULL);
}

static json_t *describe_member(const struct report *report, const struct member *member)
{
    uint32_t slot = shm_client_slot(member->id);
    const char *device = member->gpu_device[0]
                             ? member->gpu_device
                             : device_name(device_of_node(shm_place_node(member->place)));
    return json_pack("{ss so si so ss ss ss so so sb sb so}", "container",
                     report->container->entry.terms.name, "id", count(member->id), "pid",
                     member->pid, "uid", count(member->uid), "command", member->command, "device",
                     device, "cpus", host_cpus_of(member->pid).text, "connected_s",
                     seconds(report->now - member->attached_at), "bytes_held",
                     count(report->usage->by_slot[slot]), "waiting_for_memory",
                     shm_set_has(&report->short_of_memory, slot), "uses_gpu", member->uses_gpu,
                     "pin_failures", count(member->pin_failures));
}

static void describe_container(struct report *report, struct container *container)
{
    report->container = container;
    report->usage = usage_measure(container);
    report->bytes_in_use += report->usage->total;
    report->bytes_mapped += container->bytes_mapped;
    bool damaged = container_is_damaged(container);
    const struct container_terms *terms = &container->entry.terms;
    const struct shm_root *root = container->space.root;
    json_array_append_new(
        report->containers,
        json_pack("{ss so so so ss so so so so sb}", "name", terms->name, "owner",
                  count(terms->owner), "group", id_or_null(terms->group, SHM_NO_ID), "quota",
                  id_or_null(terms->quota, 0), "device",
                  device_name(device_of_node(shm_place_node(terms->place))), "bytes_in_use",
                  count(report->usage->total), "bytes_mapped", count(container->bytes_mapped),
                  "clients_died", count(damaged ? 0 : shm_load(&root->clients_died)), "tuples_lost",
                  count(damaged ? 0 : shm_load(&root->tuples_lost)), "damaged", damaged));

    const struct member *member;
    const struct region *region;
    const struct object *object;
    memset(report->client_in_slot, 0, sizeof(report->client_in_slot));
    memset(&report->short_of_memory, 0, sizeof(report->short_of_memory));
    if (!damaged)
        gather_waiters(report);
    TAILQ_FOREACH (member, &container->members, link) {
        report->client_in_slot[shm_client_slot(member->id)] = member->id;
        json_array_append_new(report->clients, describe_member(report, member));
    }
    TAILQ_FOREACH (region, &container->regions, link)
        json_array_append_new(report->regions, describe_region(container, region));
    TAILQ_FOREACH (object, &container->catalog.objects, link) {
        if (object->state != OBJECT_NAMED || damaged)
            continue;
        json_array_append_new(report->objects, describe_object(report, &object->handle));
        json_t *loader = loader_describe(container, &object->handle, report->now);
        if (loader)
            json_array_append_new(report->loaders, loader);
    }
}

static json_t *describe_broker(const struct broker *broker, int64_t now)
{
    static const char *const policies[] = {"auto", "huge", "normal"};
    const struct options *options = &broker->options;
    /* A path need not be UTF-8, as JSON must. */
    json_t *socket = json_string(options->socket);
    return json_pack("{ss si so so so ss so}", "version", TSTAGE_VERSION, "pid", getpid(), "socket",
                     socket ? socket : json_string(shm_quote(options->socket).text), "uptime_s",
                     seconds(now - broker->started_at), "max_memory", count(options->max_memory),
                     "pages", policies[options->pages], "bytes_mapped",
                     count(broker->bytes_mapped));
}

int status_report(struct broker *broker, const struct peer *peer, struct container *only,
                  struct answer *answer)
{
    static struct report report;
    lacked_memory = false;
    json_set_alloc_funcs(allocate_or_note, free);
    report.now = shm_now();
    report.bytes_in_use = report.bytes_mapped = 0;
    report.containers = json_array();
    report.regions = json_array();
    report.objects = json_array();
    report.clients = json_array();
    report.loaders = json_array();
    struct container *container;
    EACH_CONTAINER (container, broker)
        if (only ? container == only
                 : !container->entry.removed && container_admits(container, peer))
            describe_container(&report, container);

    json_t *document = json_pack(
        "{so so so so so so so so}", "broker", describe_broker(broker, report.now), "bytes_in_use",
        count(report.bytes_in_use), "bytes_mapped", count(report.bytes_mapped), "containers",
        report.containers, "regions", report.regions, "objects", report.objects, "clients",
        report.clients, "loaders", report.loaders);
    char *text = json_dumps(document, JSON_COMPACT | JSON_REAL_PRECISION(12));
    json_decref(document);

    /* A file, because the text has no bound and a packet has. */
    size_t length = text ? strlen(text) : 0;
    answer->fds[0] = text && !lacked_memory ? memfd_create("tstage-status", MFD_CLOEXEC) : -1;
    if (answer->fds[0] < 0 || write(answer->fds[0], text, length) != (ssize_t)length)
        refuse(answer, TSTAGE_RESOURCE_EXHAUSTED, "the broker cannot write its status: %s",
               strerror(lacked_memory ? ENOMEM : errno));
    answer->reply.bytes = length;
    free(text);
    return answer->reply.status;
}
