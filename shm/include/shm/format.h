/* How the format of regions grows. There are three ways, from the cheapest up:
 *
 * - A compatible feature is one that a release which does not know it may ignore. It keeps its
 *   state in the root's spare room, where 0 has to mean "not in use".
 * - An incompatible feature is one that every process has to know, such as a new kind. A broker
 *   does not adopt a container that has an unknown one, and admits no client that lacks one.
 * - A new SHM_LAYOUT_VERSION moves or redefines existing fields, and needs a step in format.c. */
#pragma once

#include <shm/space.h>

#define SHM_OLDEST_VERSION 1

/* The features that this release knows. */
#define SHM_COMPATIBLE_FEATURES UINT32_C(0)
#define SHM_INCOMPATIBLE_FEATURES UINT32_C(0)

/* DPDK pads a ring to the cache line that it was built for, so two builds can disagree. */
uint32_t shm_ring_line_bytes(void);

/* Records this release's format in a new root. */
void shm_format_stamp(struct shm_root *root);

static inline bool shm_format_is_outdated(const struct shm_root *root)
{
    return shm_load(&root->region.version) < SHM_LAYOUT_VERSION;
}

/* NULL if this release can adopt the regions, migrating them if need be. Only reads. */
const char *shm_format_problem(const struct shm_space *space);

/* Brings every mapped region up to this release's version. An outdated root must have no living
 * client. Journals of the dead stay valid, so recovery follows as usual. It may be killed at any
 * point and run again. */
void shm_migrate(struct shm_space *space);
