#include "topology.h"

#include <device/gpu.h>

#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool device_refuse(struct device_problem *problem, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem->text, sizeof(problem->text), format, arguments);
    va_end(arguments);
    return false;
}

static bool parse_node(const char *digits, struct device *out, struct device_problem *problem)
{
    char *end;
    long node = strtol(digits, &end, 10);
    if (end == digits || *end || node < 0)
        return device_refuse(problem, "\"numa:\" takes a node's number, as in \"numa:0\"");
    if (node >= DEVICE_MAX_NODES || !topology_has_node((int)node))
        return device_refuse(problem, "this host has no such node; those with memory are %s",
                             topology_node_list());
    if (!topology_node_has_memory((int)node))
        return device_refuse(problem, "node %ld has no memory; the nodes that have some are %s",
                             node, topology_node_list());
    *out = device_of_node((int)node);
    return true;
}

bool device_parse(const char *text, struct device *out, struct device_problem *problem)
{
    char name[80] = "";
    size_t length = 0;
    for (; *text && length < sizeof(name) - 1; text++)
        if (!isspace((unsigned char)*text))
            name[length++] = (char)tolower((unsigned char)*text);

    if (strcmp(name, "host") == 0) {
        *out = device_of_node(DEVICE_NO_NODE);
        return true;
    }
    if (strncmp(name, "numa:", 5) == 0)
        return parse_node(name + 5, out, problem);
    if (strncmp(name, "gpu:", 4) == 0)
        return gpu_parse(name + 4, DEVICE_GPU, out, problem);
    if (strncmp(name, "near:gpu:", 9) == 0)
        return gpu_parse(name + 9, DEVICE_NEAR_GPU, out, problem);
    return device_refuse(problem, "a device is \"host\", \"numa:N\", \"gpu:N\" or \"near:gpu:N\"");
}

static char node_names[DEVICE_MAX_NODES][sizeof("numa:1023")];

static void name_nodes(void)
{
    for (int node = 0; node < DEVICE_MAX_NODES; node++)
        snprintf(node_names[node], sizeof(node_names[node]), "numa:%d", node);
}

const char *device_name(struct device device)
{
    static pthread_once_t named = PTHREAD_ONCE_INIT;
    if (device.kind == DEVICE_HOST)
        return "host";
    if (device.gpu)
        return device.kind == DEVICE_GPU ? device.gpu->name : device.gpu->near_name;
    pthread_once(&named, name_nodes);
    return node_names[device.node];
}

/* A node that has only memory is equally far from every thread, so it makes no demand on them. */
static bool has_own_cpus(struct device device)
{
    return device.kind != DEVICE_HOST && topology_node_has_cpus(device.node);
}

static bool confines_threads(struct device object)
{
    return object.kind != DEVICE_GPU && has_own_cpus(object);
}

static bool read_affinity(struct cpus *cpus, struct device_problem *problem)
{
    return sched_getaffinity(0, sizeof(*cpus), cpus->sets) == 0 ||
           device_refuse(problem, "the thread's CPUs cannot be read: %s", strerror(errno));
}

bool device_bind(struct device device, struct device_problem *problem)
{
    struct cpus allowed, wanted;
    if (!has_own_cpus(device))
        return true;
    if (!read_affinity(&allowed, problem))
        return false;
    topology_cpus_of_node(device.node, &wanted);
    CPU_AND_S(sizeof(wanted), wanted.sets, wanted.sets, allowed.sets);
    if (CPU_COUNT_S(sizeof(wanted), wanted.sets) == 0)
        return device_refuse(problem,
                             "none of the CPUs that this thread may use is on node %d; widen its "
                             "taskset, numactl or cpuset, or choose a node that it may run on",
                             device.node);
    return sched_setaffinity(0, sizeof(wanted), wanted.sets) == 0 ||
           device_refuse(problem, "the thread cannot be bound: %s", strerror(errno));
}

static bool accepts_cpu(struct device object, int cpu, const char *runs,
                        struct device_problem *problem)
{
    int node = topology_node_of_cpu(cpu);
    return node == object.node ||
           device_refuse(problem, "this thread %s on CPU %d of numa:%d; connect with device=\"%s\"",
                         runs, cpu, node, device_name(object));
}

bool device_accepts_client(struct device object, struct device client,
                           struct device_problem *problem)
{
    return !object.gpu || !client.gpu || gpu_uuids_equal(&object.gpu->uuid, &client.gpu->uuid) ||
           device_refuse(problem, "this client is on %s; connect with device=\"%s\"",
                         device_name(client), device_name(object));
}

bool device_accepts_thread(struct device object, struct device_problem *problem)
{
    return !confines_threads(object) || accepts_cpu(object, sched_getcpu(), "runs", problem);
}

bool device_accepts_affinity(struct device object, struct device_problem *problem)
{
    struct cpus allowed;
    if (!confines_threads(object))
        return true;
    if (!read_affinity(&allowed, problem))
        return false;
    for (size_t cpu = 0; cpu < TOPOLOGY_MAX_CPUS; cpu++)
        if (CPU_ISSET_S(cpu, sizeof(allowed), allowed.sets) &&
            !accepts_cpu(object, (int)cpu, "may run", problem))
            return false;
    return true;
}

static uint32_t count_cpu_nodes_below(int limit)
{
    uint32_t count = 0;
    for (int node = 0; node < limit; node++)
        count += topology_node_has_cpus(node);
    return count;
}

uint32_t device_count_cpu_nodes(void)
{
    return count_cpu_nodes_below(DEVICE_MAX_NODES);
}

uint32_t device_current_cpu_node(void)
{
    return count_cpu_nodes_below(topology_node_of_cpu(sched_getcpu()));
}
