#include "removal.h"
#include "objects.h"

#include <stdlib.h>

static void erase_files(const struct container *container)
{
    const struct store *store = &container->broker->store;
    store_begin_removal(store, &container->entry);
    /* Listing the folder takes time in proportion to all containers, so it is kept for files that
     * the broker may not know of: refused ones, and one that is being filled for a member. */
    if (container->refusal || !TAILQ_EMPTY(&container->members)) {
        store_finish_removal(store, container->entry.instance);
        return;
    }
    const struct region *region;
    TAILQ_FOREACH (region, &container->regions, link)
        store_erase_region(store, &container->entry, region->number);
    /* A creation may have been interrupted. */
    store_erase_region(store, &container->entry, SHM_ROOT_REGION);
    store_end_removal(store, &container->entry);
}

void container_remove(struct container *container)
{
    container->entry.removed = true;
    erase_files(container);
    EACH_SAFELY (struct object, object, &container->catalog.objects)
        object_destroy(container, object);
    if (TAILQ_EMPTY(&container->members))
        container_free(container, true);
}

void container_free(struct container *container, bool erase)
{
    if (erase && !container->entry.removed)
        erase_files(container);
    EACH_SAFELY (struct member, member, &container->members)
        member_free(member);
    catalog_free(&container->catalog);
    EACH_SAFELY (struct region, region, &container->regions)
        region_free(container, region, erase);
    TAILQ_REMOVE(&container->broker->containers, container, link);
    container->broker->container_count--;
    free(container->survey.collector.lost_tuples);
    free(container);
}
