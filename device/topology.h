/* The host's NUMA nodes, read once. A kernel without NUMA counts as having node 0 alone. */
#pragma once

#include <device/device.h>

#include <sched.h>

#define TOPOLOGY_MAX_CPUS 8192

struct cpus {
    cpu_set_t sets[TOPOLOGY_MAX_CPUS / CPU_SETSIZE];
};

bool topology_has_node(int node);
bool topology_node_has_memory(int node);
bool topology_node_has_cpus(int node);
int topology_node_of_cpu(int cpu);
void topology_cpus_of_node(int node, struct cpus *cpus);
/* Where this process's cpuset lets it have memory. That can change, so each call asks again. */
void topology_allowed_nodes(bool allowed[DEVICE_MAX_NODES]);
/* The only node with memory, or DEVICE_NO_NODE if there are several. */
int topology_sole_node(void);
/* The nodes with memory, as "0, 2". */
const char *topology_node_list(void);

/* gpu_node.c. Both return DEVICE_NO_NODE if it is unknown. */
int topology_node_of_pci(const char *address);
int topology_node_of_gpu(const char *pci_address, int drivers_word);
