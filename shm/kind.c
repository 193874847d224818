#include <shm/kind.h>

#include <inttypes.h>
#include <string.h>

static const struct shm_kind *const kinds[] = {
    [TSTAGE_MAP] = &shm_map_kind,           [TSTAGE_QUEUE] = &shm_queue_kind,
    [TSTAGE_FEED] = &shm_feed_kind,         [TSTAGE_MUTEX] = &shm_mutex_kind,
    [TSTAGE_VARIABLE] = &shm_variable_kind, [TSTAGE_CACHE] = &shm_cache_kind,
    [TSTAGE_SNAPSHOT] = &shm_snapshot_kind,
};

const struct shm_kind *shm_kind_of(uint64_t number)
{
    return number < sizeof(kinds) / sizeof(*kinds) ? kinds[number] : NULL;
}

const char *shm_definition_problem(const struct shm_definition *definition)
{
    const struct shm_kind *kind = shm_kind_of(definition->kind);
    if (!kind)
        return "its kind is unknown";
    if (!memchr(definition->name, 0, sizeof(definition->name)) ||
        !memchr(definition->device, 0, sizeof(definition->device)) ||
        shm_name_problem(definition->name, TSTAGE_MAX_NAME) ||
        shm_name_problem(definition->device, SHM_DEVICE_TEXT))
        return "its name or device is malformed";
    if (definition->flags & ~(SHM_COMMON_FLAGS | kind->flags))
        return "it has a flag that this kind does not take";
    return kind->definition_problem(definition);
}

const char *shm_table_problem(const struct shm_definition *definition)
{
    if (definition->capacity > INT64_MAX || definition->memory_limit > INT64_MAX)
        return "a limit is negative or past 63 bits";
    if (definition->component_count < 1 || definition->component_count > TSTAGE_MAX_COMPONENTS)
        return "a tuple has from 1 to 64 components";
    const char *problem = NULL;
    for (uint32_t i = 0; i < definition->component_count && !problem; i++)
        problem = shm_declaration_problem(&definition->components[i]);
    return problem;
}

const char *shm_no_limits_problem(const struct shm_definition *definition)
{
    return definition->capacity || definition->memory_limit
               ? "this kind takes no capacity or memory_limit"
               : NULL;
}

void shm_table_describe(const struct shm_definition *definition, struct shm_text *text)
{
    shm_text_add(text, ", capacity=%" PRIu64 ", memory_limit=%" PRIu64, definition->capacity,
                 definition->memory_limit);
}
