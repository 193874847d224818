/* Putting pages on a NUMA node, and asking the kernel where they are. */
#pragma once

#include <device/device.h>

#include <sched.h>

#define DEVICE_NODE_UNSEEN (-2)

/* Whether the node has memory that this process's cpuset lets it use. */
bool device_node_is_usable(int node, struct device_problem *problem);
/* What the node has free or can reclaim at once, outside its hugetlb pools. DEVICE_NO_NODE stands
 * for the nodes to which a cpuset or a policy confines this process; UINT64_MAX if none does. */
uint64_t device_node_available_bytes(int node);

/* Makes later faults in the range take pages from the node. False sets errno. */
bool device_bind_pages(void *start, uint64_t bytes, int node);

/* Where binding is denied, a page still comes from the node of the CPU that first touches it. */
struct device_visit {
    cpu_set_t home[8];
    bool away;
};
void device_visit_begin(struct device_visit *visit, int node);
void device_visit_end(struct device_visit *visit);

/* Looks at every page of a populated range, and folds the answer into `so_far`, which starts as
 * DEVICE_NODE_UNSEEN. DEVICE_NO_NODE: the pages are on several nodes. DEVICE_NODE_UNSEEN: the
 * system call is denied, as it is by container runtimes. */
int device_observe_node(void *start, uint64_t bytes, uint64_t page_size, int so_far);
/* The same for a whole mapping, from /proc, where the kernel walks every earlier mapping too.
 * DEVICE_NO_NODE: several nodes, or the kernel will not say. */
int device_node_of_mapping(const void *mapping);
