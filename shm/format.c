#include <shm/format.h>

#include <string.h>

void shm_format_stamp(struct shm_root *root)
{
    shm_store(&root->format.compatible_features, SHM_COMPATIBLE_FEATURES);
    shm_store(&root->format.incompatible_features, SHM_INCOMPATIBLE_FEATURES);
    shm_store(&root->format.ring_line_bytes, shm_ring_line_bytes());
}

static struct shm_region_header *header_at(const struct shm_space *space, uint32_t index)
{
    const struct shm_mapping *mapping = &space->mappings[index];
    return atomic_load(&mapping->number) ? (struct shm_region_header *)mapping->base : NULL;
}

const char *shm_format_problem(const struct shm_space *space)
{
    const struct shm_root *root = space->root;
    uint64_t version = shm_load(&root->region.version);
    for (uint32_t index = 0; index < SHM_REGIONS; index++)
        if (header_at(space, index) && shm_load(&header_at(space, index)->version) > version)
            return "its files disagree about their format version";
    /* Version 1 did not record its format. */
    if (version == 1)
        return NULL;
    if (shm_load(&root->format.incompatible_features) & ~(uint64_t)SHM_INCOMPATIBLE_FEATURES)
        return "its files use a feature that this release does not know; run the release that "
               "wrote them";
    if (shm_load(&root->format.ring_line_bytes) != shm_ring_line_bytes())
        return "its files were written by a build for another size of cache line; run that build";
    return NULL;
}

/* Version 2 has smaller wait entries, and uses the freed bytes for the format, the bells, the lane
 * counts and the spare room. All the waiters are dead, so their entries are dropped. Its other new
 * fields were padding. */
static void migrate_from_1(struct shm_root *root)
{
    shm_store(&root->wait_limit, 0);
    SHM_CRASH_POINT("migration.begun");
    memset(root->waits, 0, sizeof(root->waits));
    SHM_CRASH_POINT("migration.waits-dropped");
    memset(root->bells, 0, sizeof(root->bells));
    shm_store(&root->lane_count, 0);
    shm_store(&root->lane_groups, 0);
    memset(root->spare, 0, sizeof(root->spare));
    shm_format_stamp(root);
}

/* A step has to be safe to repeat from any point. The store of the root's version commits it. */
static void (*const steps[SHM_LAYOUT_VERSION])(struct shm_root *root) = {
    [1] = migrate_from_1,
};

void shm_migrate(struct shm_space *space)
{
    shm_word *root_version = &space->root->region.version;
    for (uint64_t version = shm_max(shm_load(root_version), SHM_OLDEST_VERSION);
         version < SHM_LAYOUT_VERSION; version++) {
        steps[version](space->root);
        SHM_CRASH_POINT("migration.prepared");
        shm_store_release(root_version, version + 1);
        SHM_CRASH_POINT("migration.committed");
    }
    for (uint32_t index = 0; index < SHM_REGIONS; index++) {
        struct shm_region_header *header = header_at(space, index);
        if (header && shm_load(&header->version) != SHM_LAYOUT_VERSION) {
            shm_store(&header->version, SHM_LAYOUT_VERSION);
            SHM_CRASH_POINT("migration.region-marked");
        }
    }
}
