/* Who holds how much. Hand-offs keep no totals, so this is found by walking the heaps. */
#pragma once

#include "container.h"

/* usage.c */
struct usage {
    uint64_t total;
    uint64_t by_slot[SHM_SLOTS];
    uint64_t by_object[SHM_OBJECTS];
};

/* Valid until the next call. */
const struct usage *usage_measure(struct container *container);
struct shm_text usage_top_holders(struct container *container, const struct usage *usage);
