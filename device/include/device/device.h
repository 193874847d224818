/* Devices as users name them, and the one rule that decides what may be used from where. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define DEVICE_MAX_NODES 1024
#define DEVICE_NO_NODE (-1)

enum device_kind {
    DEVICE_HOST,
    DEVICE_NUMA,
    DEVICE_NEAR_GPU, /* host memory on a GPU's node */
    DEVICE_GPU,
};

struct gpu_uuid {
    uint8_t bytes[16];
};

static inline bool gpu_uuids_equal(const struct gpu_uuid *a, const struct gpu_uuid *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* Lives as long as the process. One GPU may have several. */
struct gpu_label {
    struct gpu_uuid uuid;
    int node;
    char name[56];
    char near_name[56];
    const struct gpu_label *next;
};

struct device {
    enum device_kind kind;
    int node;                    /* DEVICE_NO_NODE for the host; for a GPU, also if unknown */
    const struct gpu_label *gpu; /* NULL unless the name has one */
};

struct device_problem {
    char text[320];
};

__attribute__((format(printf, 2, 3))) bool device_refuse(struct device_problem *problem,
                                                         const char *format, ...);

/* Reads a device and checks that this host has it. */
bool device_parse(const char *text, struct device *out, struct device_problem *problem);
/* The canonical name, which lives as long as the process. */
const char *device_name(struct device device);

static inline struct device device_of_node(int node)
{
    return (struct device){node == DEVICE_NO_NODE ? DEVICE_HOST : DEVICE_NUMA, node, NULL};
}

/* Confines the calling thread, and what it starts later, to the device's CPUs among those that it
 * may use now. */
bool device_bind(struct device device, struct device_problem *problem);

/* How many NUMA nodes have CPUs. */
uint32_t device_count_cpu_nodes(void);
/* Which of those, counted from 0, the thread is running on. */
uint32_t device_current_cpu_node(void);

/* The colocation rule. An object on the host accepts everything. A placed one accepts a tensor on
 * its own node, and a thread that runs there. One in a GPU's memory accepts a tensor in the same,
 * and a thread anywhere. One that names a GPU accepts no client that has named another. */
static inline bool device_accepts_memory(struct device object, struct device tensor)
{
    if (object.kind == DEVICE_HOST)
        return true;
    if (object.kind == DEVICE_GPU || tensor.kind == DEVICE_GPU)
        return object.kind == tensor.kind && gpu_uuids_equal(&object.gpu->uuid, &tensor.gpu->uuid);
    return object.node == tensor.node;
}

bool device_accepts_client(struct device object, struct device client,
                           struct device_problem *problem);

/* Where the thread is at this moment; makes no system call. */
bool device_accepts_thread(struct device object, struct device_problem *problem);
/* Wherever the thread's affinity lets it go, so that a refusal does not depend on luck. */
bool device_accepts_affinity(struct device object, struct device_problem *problem);
