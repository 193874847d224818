#include "host.h"
#include "options.h"

#include <device/pages.h>

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNLIMITED UINT64_MAX
#define LARGEST_MARGIN (256 * MIB)

/* The number after `key` at the start of a line, or `otherwise` if there is none, as for "max". */
static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t otherwise)
{
    char line[PATH_MAX + 64];
    snprintf(line, sizeof(line), "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return otherwise;
    uint64_t number = otherwise;
    while (fgets(line, sizeof(line), file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        uint64_t found = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            number = found;
        break;
    }
    fclose(file);
    return number;
}

/* Finds the broker's cgroup for a controller. In version 1 that has a mount of its own. */
static bool find_cgroup(const char *controller, char *folder, size_t size, size_t *mount_length,
                        bool *version_1)
{
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return false;
    char line[PATH_MAX];
    folder[0] = '\0';
    *version_1 = false;
    while (!*version_1 && fgets(line, sizeof(line), file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (!rest || (controllers[0] && strcmp(controllers, controller) != 0))
            continue;
        *version_1 = controllers[0];
        rest[strcspn(rest, "\n")] = '\0';
        const char *mount = *version_1                                    ? controller
                            : access("/sys/fs/cgroup/unified", F_OK) == 0 ? "unified"
                                                                          : ".";
        *mount_length = (size_t)snprintf(folder, size, "/sys/fs/cgroup/%s", mount);
        snprintf(folder + *mount_length, size - *mount_length, "%s", rest);
    }
    fclose(file);
    return folder[0];
}

/* The least of `measure` over the broker's cgroup and its ancestors. In a container the deeper
 * folders may not exist, and the top one is then the container's own. */
static uint64_t least_over_cgroups(const char *controller,
                                   uint64_t (*measure)(const char *folder, bool version_1))
{
    char folder[PATH_MAX + 64];
    size_t mount_length = 0;
    bool version_1;
    uint64_t least = UNLIMITED;
    if (!find_cgroup(controller, folder, sizeof(folder), &mount_length, &version_1))
        return least;
    for (;;) {
        least = shm_min(least, measure(folder, version_1));
        char *slash = strrchr(folder + mount_length, '/');
        if (!slash)
            return least;
        *slash = '\0';
    }
}

static uint64_t cgroup_limit(const char *folder, bool version_1)
{
    if (version_1)
        return read_number(folder, "memory.limit_in_bytes", "", UNLIMITED);
    /* Past memory.high nothing is killed, but the broker would be throttled to a standstill. */
    return shm_min(read_number(folder, "memory.max", "", UNLIMITED),
                   read_number(folder, "memory.high", "", UNLIMITED));
}

/* Leaves others a sixteenth of the whole, so that they are not killed for our last page. */
static uint64_t less_margin(uint64_t available, uint64_t whole)
{
    return available - shm_min(available, shm_min(whole / 16, LARGEST_MARGIN));
}

static uint64_t cgroup_headroom(const char *folder, bool version_1)
{
    uint64_t limit = cgroup_limit(folder, version_1);
    if (limit > INT64_MAX / 2)
        return UNLIMITED;
    uint64_t used =
        read_number(folder, version_1 ? "memory.usage_in_bytes" : "memory.current", "", 0);
    uint64_t cached =
        read_number(folder, "memory.stat", version_1 ? "total_inactive_file " : "inactive_file ",
                    0) +
        read_number(folder, "memory.stat", version_1 ? "total_active_file " : "active_file ", 0);
    used -= shm_min(used, cached);
    return less_margin(limit - shm_min(limit, used), limit);
}

static uint64_t meminfo_bytes(const char *key)
{
    return read_number("/proc", "meminfo", key, UNLIMITED / 1024) * 1024;
}

uint64_t host_memory_bytes(void)
{
    return shm_min(meminfo_bytes("MemTotal:"), least_over_cgroups("memory", cgroup_limit));
}

uint64_t host_headroom(int node, const char **limited_by)
{
    uint64_t total = meminfo_bytes("MemTotal:");
    uint64_t on_host = less_margin(meminfo_bytes("MemAvailable:"), total);
    uint64_t on_node = device_node_available_bytes(node);
    on_node = less_margin(on_node, total);
    uint64_t in_cgroup = least_over_cgroups("memory", cgroup_headroom);
    uint64_t least = shm_min(on_host, shm_min(on_node, in_cgroup));
    *limited_by = least == in_cgroup       ? "the broker's memory cgroup"
                  : least == on_host       ? "the host"
                  : node != DEVICE_NO_NODE ? "that NUMA node"
                                           : "the set of NUMA nodes that the broker may use";
    return least;
}

struct shm_text host_cpus_of(pid_t pid)
{
    struct shm_text list = {""};
    cpu_set_t mask[8];
    if (pid <= 0 || sched_getaffinity(pid, sizeof(mask), mask) < 0)
        return list;
    for (int cpu = 0, left = CPU_COUNT_S(sizeof(mask), mask); left > 0; cpu++) {
        int first = cpu;
        while (CPU_ISSET_S(cpu, sizeof(mask), mask))
            cpu++;
        if (cpu > first)
            shm_text_add(&list, "%s%d", list.text[0] ? "," : "", first);
        if (cpu > first + 1)
            shm_text_add(&list, "-%d", cpu - 1);
        left -= cpu - first;
    }
    return list;
}

static struct shm_text pool_folder(uint64_t page_size, int node)
{
    struct shm_text folder = {""};
    if (node == DEVICE_NO_NODE)
        shm_text_add(&folder, "/sys/kernel/mm");
    else
        shm_text_add(&folder, "/sys/devices/system/node/node%d", node);
    shm_text_add(&folder, "/hugepages/hugepages-%" PRIu64 "kB", page_size / 1024);
    return folder;
}

uint64_t host_free_huge_pages(uint64_t page_size, int node)
{
    struct shm_text folder = pool_folder(page_size, node);
    uint64_t free_pages = read_number(folder.text, "free_hugepages", "", 0);
    return free_pages - shm_min(free_pages, read_number(folder.text, "resv_hugepages", "", 0));
}

static uint64_t allowed_surplus(uint64_t page_size)
{
    return read_number(pool_folder(page_size, DEVICE_NO_NODE).text, "nr_overcommit_hugepages", "",
                       0);
}

bool host_node_lacks_huge_pages(uint64_t page_size, int node, uint64_t bytes)
{
    return node != DEVICE_NO_NODE && !allowed_surplus(page_size) &&
           read_number(pool_folder(page_size, node).text, "free_hugepages", "", UNLIMITED) <
               bytes / page_size;
}

static uint64_t limit_of_2m_pages(const char *folder, bool version_1)
{
    return read_number(folder, version_1 ? "hugetlb.2MB.limit_in_bytes" : "hugetlb.2MB.max", "",
                       UNLIMITED);
}

static uint64_t limit_of_1g_pages(const char *folder, bool version_1)
{
    return read_number(folder, version_1 ? "hugetlb.1GB.limit_in_bytes" : "hugetlb.1GB.max", "",
                       UNLIMITED);
}

uint64_t host_usable_hugetlb_bytes(uint64_t page_size)
{
    uint64_t pages = host_free_huge_pages(page_size, DEVICE_NO_NODE) +
                     shm_min(allowed_surplus(page_size), host_memory_bytes() / 4 / page_size);
    return shm_min(pages, least_over_cgroups("hugetlb", page_size == 2 * MIB ? limit_of_2m_pages
                                                                             : limit_of_1g_pages) /
                              page_size) *
           page_size;
}

struct shm_text host_reserve_command(uint64_t page_size, int node, uint64_t more_pages)
{
    struct shm_text folder = pool_folder(page_size, node);
    struct shm_text command = {""};
    /* Where a surplus is allowed, hugeadm would take from it what it adds to the pool. */
    if (node == DEVICE_NO_NODE && !allowed_surplus(page_size))
        shm_text_add(&command, "sudo hugeadm --pool-pages-min %s:+%" PRIu64,
                     page_size == 2 * MIB ? "2M" : "1G", more_pages);
    else
        shm_text_add(&command, "echo %" PRIu64 " | sudo tee %s/nr_hugepages",
                     read_number(folder.text, "nr_hugepages", "", 0) + more_pages, folder.text);
    return command;
}

struct shm_text host_explain_no_hugetlb(uint64_t page_size)
{
    struct shm_text text = {""};
    shm_text_add(&text, "no hugetlb page of %s ", shm_bytes_text(page_size).text);
    if (least_over_cgroups("hugetlb", page_size == 2 * MIB ? limit_of_2m_pages
                                                           : limit_of_1g_pages) < page_size)
        shm_text_add(&text, "is allowed to the broker. Raise the hugetlb limit of its cgroup (in "
                            "Kubernetes, request hugepages)");
    else
        shm_text_add(&text, "is free. Reserve some with `%s`",
                     host_reserve_command(page_size, DEVICE_NO_NODE, 1024 * MIB / page_size).text);
    return text;
}
