/* Which NUMA node a PCI device is on. */
#include "topology.h"

#include <stdio.h>
#include <stdlib.h>

int topology_node_of_pci(const char *address)
{
    /* CUDA, NVML and sysfs differ in case and in the width of the domain. */
    static const char after[] = {':', ':', '.', '\0'};
    unsigned long parts[sizeof(after)];
    for (size_t i = 0; i < sizeof(after); i++) {
        char *end;
        parts[i] = strtoul(address, &end, 16);
        if (end == address || *end != after[i])
            return DEVICE_NO_NODE;
        address = end + 1;
    }

    char text[128];
    snprintf(text, sizeof(text), "/sys/bus/pci/devices/%04lx:%02lx:%02lx.%lx/numa_node", parts[0],
             parts[1], parts[2], parts[3]);
    FILE *file = fopen(text, "re");
    if (!file)
        return DEVICE_NO_NODE;
    int node = fgets(text, sizeof(text), file) ? (int)strtol(text, NULL, 10) : DEVICE_NO_NODE;
    fclose(file);
    return topology_has_node(node) ? node : DEVICE_NO_NODE;
}

/* Firmware often leaves the node out. It is never taken to be 0 unless there is no other. */
int topology_node_of_gpu(const char *pci_address, int drivers_word)
{
    int node = topology_node_of_pci(pci_address);
    if (node != DEVICE_NO_NODE)
        return node;
    if (topology_has_node(drivers_word))
        return drivers_word;
    char *others;
    node = (int)strtol(topology_node_list(), &others, 10);
    return *others ? DEVICE_NO_NODE : node;
}
