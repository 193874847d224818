/* A container's private state, who may open it, and whether its shared memory can be trusted. */
#pragma once

#include "broker.h"
#include "catalog.h"
#include "peer.h"

#include <device/device.h>

struct container {
    struct broker *broker;
    struct store_entry entry;
    bool damaged;
    const char *refusal; /* why its files were not adopted; then nothing below is set */

    struct shm_space space;
    TAILQ_HEAD(region_list, region) regions;
    uint64_t bytes_mapped;
    uint32_t last_number[SHM_REGIONS];
    struct gpu_uuid gpus[SHM_MAX_GPUS];
    uint32_t gpu_count;

    TAILQ_HEAD(, member) members;
    struct shm_slot_set taken_slots;
    struct shm_slot_set dead_slots; /* recovered, with blocks still to be collected */
    uint32_t inherited_members;

    struct catalog catalog;

    int64_t collect_at; /* SHM_NEVER if there is nothing to collect */
    int64_t collect_not_before;
    int64_t collect_retry;
    int64_t trim_at;
    uint32_t unused_trims;
    TAILQ_ENTRY(container) link;
};

struct container *container_new(struct broker *broker, const struct container_terms *terms,
                                uint64_t instance);
struct container *container_find(struct broker *broker, const char *name);
struct container *container_by_instance(struct broker *broker, uint64_t instance);
bool container_admits(const struct container *container, const struct peer *peer);
/* Whether nothing would be lost with it: it has no client or name, and was not made on purpose. */
bool container_is_disposable(const struct container *container);
void container_op(struct container *container, struct shm_op *op);
/* Notes what the broker's own attempt came to. True for SHM_OK. */
bool container_succeeded(struct container *container, enum shm_status status);
bool container_is_damaged(struct container *container);
int container_refuse_damaged(const struct container *container, struct answer *answer);
void container_request_collection(struct container *container);
