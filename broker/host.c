#include "host.h"
#include "options.h"

#include <device/pages.h>
#include <platform/cgroup.h>
#include <platform/files.h>

#include <inttypes.h>
#include <sched.h>

#define UNLIMITED UINT64_MAX
#define LARGEST_MARGIN (256 * MIB)

/* Leaves others a sixteenth of the whole, so that they are not killed for our last page. */
static uint64_t less_margin(uint64_t available, uint64_t whole)
{
    return available - shm_min(available, shm_min(whole / 16, LARGEST_MARGIN));
}

static uint64_t meminfo_bytes(const char *key)
{
    return file_number("/proc", "meminfo", key, UNLIMITED / 1024) * 1024;
}

uint64_t host_memory_bytes(void)
{
    return shm_min(meminfo_bytes("MemTotal:"), cgroup_memory_limit().bytes);
}

uint64_t host_headroom(int node, const char **limited_by)
{
    uint64_t total = meminfo_bytes("MemTotal:");
    uint64_t on_host = less_margin(meminfo_bytes("MemAvailable:"), total);
    uint64_t on_node = device_node_available_bytes(node);
    on_node = less_margin(on_node, total);
    uint64_t in_cgroup = cgroup_memory_headroom(less_margin);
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
    uint64_t free_pages = file_number(folder.text, "free_hugepages", "", 0);
    return free_pages - shm_min(free_pages, file_number(folder.text, "resv_hugepages", "", 0));
}

static uint64_t allowed_surplus(uint64_t page_size)
{
    return file_number(pool_folder(page_size, DEVICE_NO_NODE).text, "nr_overcommit_hugepages", "",
                       0);
}

bool host_node_lacks_huge_pages(uint64_t page_size, int node, uint64_t bytes)
{
    return node != DEVICE_NO_NODE && !allowed_surplus(page_size) &&
           file_number(pool_folder(page_size, node).text, "free_hugepages", "", UNLIMITED) <
               bytes / page_size;
}

uint64_t host_usable_hugetlb_bytes(uint64_t page_size)
{
    uint64_t pages = host_free_huge_pages(page_size, DEVICE_NO_NODE) +
                     shm_min(allowed_surplus(page_size), host_memory_bytes() / 4 / page_size);
    return shm_min(pages, cgroup_hugetlb_limit(page_size).bytes / page_size) * page_size;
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
                     file_number(folder.text, "nr_hugepages", "", 0) + more_pages, folder.text);
    return command;
}

struct shm_text host_explain_no_hugetlb(uint64_t page_size)
{
    struct shm_text text = {""};
    shm_text_add(&text, "no hugetlb page of %s ", shm_bytes_text(page_size).text);
    if (cgroup_hugetlb_limit(page_size).bytes < page_size)
        shm_text_add(&text, "is allowed to the broker. Raise the hugetlb limit of its cgroup (in "
                            "Kubernetes, request hugepages)");
    else
        shm_text_add(&text, "is free. Reserve some with `%s`",
                     host_reserve_command(page_size, DEVICE_NO_NODE, 1024 * MIB / page_size).text);
    return text;
}
