#include "topology.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* This reads sysfs itself. Clients need no more than these lists, and libnuma would bring into each
 * of them a constructor, and error handlers that print. */
static struct {
    bool online[DEVICE_MAX_NODES];
    bool has_memory[DEVICE_MAX_NODES];
    bool has_cpus[DEVICE_MAX_NODES];
    int16_t node_of_cpu[TOPOLOGY_MAX_CPUS];
    char node_list[128];
    int sole_node;
} host;
static pthread_once_t host_read = PTHREAD_ONCE_INIT;

/* Reads a list such as "0-3,8" from the first line that starts with `key`. */
static bool read_list(const char *path, const char *key, bool *members, long limit)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getline(&line, &capacity, file) > 0)
        found = strncmp(line, key, strlen(key)) == 0;
    char *next = found ? line + strlen(key) : "";
    while (*next >= '0' && *next <= '9') {
        long first = strtol(next, &next, 10);
        long last = *next == '-' ? strtol(next + 1, &next, 10) : first;
        for (long i = first; i <= last && i < limit; i++)
            members[i] = true;
        next += *next == ',';
    }
    free(line);
    fclose(file);
    return found;
}

static void read_host(void)
{
    if (!read_list("/sys/devices/system/node/online", "", host.online, DEVICE_MAX_NODES) ||
        !read_list("/sys/devices/system/node/has_memory", "", host.has_memory, DEVICE_MAX_NODES))
        host.online[0] = host.has_memory[0] = host.has_cpus[0] = true;

    for (int node = 0; node < DEVICE_MAX_NODES; node++) {
        if (!host.online[node])
            continue;
        char path[64];
        bool cpus[TOPOLOGY_MAX_CPUS] = {false};
        snprintf(path, sizeof(path), "/sys/devices/system/node/node%d/cpulist", node);
        read_list(path, "", cpus, TOPOLOGY_MAX_CPUS);
        for (int cpu = 0; cpu < TOPOLOGY_MAX_CPUS; cpu++) {
            if (cpus[cpu]) {
                host.node_of_cpu[cpu] = (int16_t)node;
                host.has_cpus[node] = true;
            }
        }
        size_t used = strlen(host.node_list);
        if (!host.has_memory[node])
            continue;
        host.sole_node = used ? DEVICE_NO_NODE : node;
        snprintf(host.node_list + used, sizeof(host.node_list) - used, "%s%d", used ? ", " : "",
                 node);
    }
}

static bool lists_node(const bool *list, int node)
{
    pthread_once(&host_read, read_host);
    return node >= 0 && node < DEVICE_MAX_NODES && list[node];
}

bool topology_has_node(int node)
{
    return lists_node(host.online, node);
}

bool topology_node_has_memory(int node)
{
    return lists_node(host.has_memory, node);
}

bool topology_node_has_cpus(int node)
{
    return lists_node(host.has_cpus, node);
}

int topology_node_of_cpu(int cpu)
{
    pthread_once(&host_read, read_host);
    return cpu >= 0 && cpu < TOPOLOGY_MAX_CPUS ? host.node_of_cpu[cpu] : DEVICE_NO_NODE;
}

void topology_cpus_of_node(int node, struct cpus *cpus)
{
    CPU_ZERO_S(sizeof(*cpus), cpus->sets);
    for (size_t cpu = 0; cpu < TOPOLOGY_MAX_CPUS; cpu++)
        if (topology_node_of_cpu((int)cpu) == node)
            CPU_SET_S(cpu, sizeof(*cpus), cpus->sets);
}

void topology_allowed_nodes(bool allowed[DEVICE_MAX_NODES])
{
    memset(allowed, 0, DEVICE_MAX_NODES);
    if (!read_list("/proc/self/status", "Mems_allowed_list:\t", allowed, DEVICE_MAX_NODES))
        for (int node = 0; node < DEVICE_MAX_NODES; node++)
            allowed[node] = topology_node_has_memory(node);
}

int topology_sole_node(void)
{
    pthread_once(&host_read, read_host);
    return host.sole_node;
}

const char *topology_node_list(void)
{
    pthread_once(&host_read, read_host);
    return host.node_list;
}
