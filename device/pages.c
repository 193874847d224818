#include "topology.h"

#include <device/pages.h>

#include <errno.h>
#include <inttypes.h>
#include <numa.h>
#include <numaif.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PAGES_PER_QUERY 1024
#define MASK_WORD_BITS (8 * (int)sizeof(unsigned long))

_Static_assert(sizeof(((struct device_visit *)NULL)->home) == sizeof(struct cpus),
               "one set of CPUs");

bool device_node_is_usable(int node, struct device_problem *problem)
{
    if (!topology_node_has_memory(node))
        return device_refuse(problem, "node %d has no memory; the nodes that have some are %s",
                             node, topology_node_list());
    /* libnuma takes this set from /proc, so it is right even where the policy calls are denied. */
    if (numa_all_nodes_ptr && numa_bitmask_weight(numa_all_nodes_ptr) > 0 &&
        !numa_bitmask_isbitset(numa_all_nodes_ptr, (unsigned)node))
        return device_refuse(problem,
                             "the broker's cpuset does not allow memory on node %d; add the node "
                             "to its cpuset.mems and start it again",
                             node);
    return true;
}

uint64_t device_node_available_bytes(int node)
{
    char line[128];
    snprintf(line, sizeof(line), "/sys/devices/system/node/node%d/meminfo", node);
    FILE *file = fopen(line, "re");
    if (!file)
        return UINT64_MAX;
    uint64_t kib = 0;
    while (fgets(line, sizeof(line), file))
        if (strstr(line, " MemFree:") || strstr(line, "ctive(file):"))
            kib += strtoull(strchr(line, ':') + 1, NULL, 10);
    fclose(file);
    return kib * 1024;
}

bool device_bind_pages(void *start, uint64_t bytes, int node)
{
    unsigned long mask[DEVICE_MAX_NODES / MASK_WORD_BITS + 1] = {0};
    mask[node / MASK_WORD_BITS] = 1UL << node % MASK_WORD_BITS;
    return mbind(start, bytes, MPOL_BIND, mask, DEVICE_MAX_NODES + 1, 0) == 0 || errno == ENOSYS;
}

void device_visit_begin(struct device_visit *visit, int node)
{
    struct cpus cpus;
    topology_cpus_of_node(node, &cpus);
    visit->away = sched_getaffinity(0, sizeof(visit->home), visit->home) == 0 &&
                  sched_setaffinity(0, sizeof(cpus), cpus.sets) == 0;
}

void device_visit_end(struct device_visit *visit)
{
    if (visit->away)
        sched_setaffinity(0, sizeof(visit->home), visit->home);
}

static int fold(int so_far, int node)
{
    return node >= 0 && (so_far == DEVICE_NODE_UNSEEN || so_far == node) ? node : DEVICE_NO_NODE;
}

/* Container runtimes deny move_pages. This file counts a mapping's pages by node all the same,
 * but it walks every mapping before ours. */
static int node_in_numa_maps(const void *mapping)
{
    FILE *file = fopen("/proc/self/numa_maps", "re");
    if (!file)
        return topology_has_node(1) ? DEVICE_NO_NODE : 0;
    char *line = NULL;
    size_t capacity = 0;
    int node = DEVICE_NODE_UNSEEN;
    while (node == DEVICE_NODE_UNSEEN && getline(&line, &capacity, file) > 0) {
        if (strtoull(line, NULL, 16) != (uintptr_t)mapping)
            continue;
        for (char *field = strstr(line, " N"); field; field = strstr(field, " N"))
            node = fold(node, (int)strtol(field + 2, &field, 10));
    }
    free(line);
    fclose(file);
    return node;
}

int device_observe_node(const void *mapping, void *start, uint64_t bytes, uint64_t page_size,
                        int so_far)
{
    for (uint64_t done = 0; done < bytes && so_far != DEVICE_NO_NODE;) {
        void *pages[PAGES_PER_QUERY];
        int nodes[PAGES_PER_QUERY];
        unsigned long count = 0;
        for (; count < PAGES_PER_QUERY && done < bytes; done += page_size)
            pages[count++] = (char *)start + done;
        if (move_pages(0, count, pages, NULL, nodes, 0) < 0)
            return fold(so_far, node_in_numa_maps(mapping));
        for (unsigned long i = 0; i < count; i++)
            so_far = fold(so_far, nodes[i]);
    }
    return so_far;
}
