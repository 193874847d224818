/* What the machine offers: kernel, hugepage pools, NUMA nodes and GPUs. */
#include "doctor.h"
#include "text.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define SHMEM_SETTING "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
#define NVIDIA_VENDOR 0x10de
#define DISPLAY_CLASS 0x03
#define SMALLEST_USABLE_KB 2048
#define SUGGESTED_POOL_KB (1024 * 1024)

/* The first number in the last part of a path: 1 for ".../node1". */
static long last_number(const char *path)
{
    const char *name = strrchr(path, '/');
    return strtol(name + strcspn(name, "0123456789"), NULL, 10);
}

void examine_kernel(void)
{
    struct line release = read_field("", "/proc/sys/kernel/osrelease");
    struct utsname system;
    if (!*release.text && uname(&system) == 0)
        snprintf(release.text, sizeof(release.text), "%s", system.release);
    char *dot;
    long version = strtol(release.text, &dot, 10) * 1000;
    if (*dot)
        version += strtol(dot + 1, NULL, 10);

    /* A sandbox reports some old release whatever it can do, so this is no PROBLEM. */
    if (version < 4018)
        finding(ADVICE, "kernel",
                "Linux %s is a sandbox, or older than 4.18, which tstage is made for",
                release.text);
    else if (version < 6001)
        finding(ADVICE, "kernel", "Linux %s has huge pages only if reserved; 6.1 needs no pool",
                release.text);
    else
        finding(FINE, "kernel", "Linux %s", release.text);
    if (version < 6001) {
        remedy(NEWER_KERNEL);
        return;
    }

    struct line setting = read_field("", SHMEM_SETTING);
    if (!*setting.text) {
        finding(ADVICE, "kernel", "no transparent huge pages: only a reserved pool gives any");
        remedy("sudo sysctl vm.nr_hugepages=512");
    } else if (strstr(setting.text, "[deny]")) {
        finding(ADVICE, "kernel", "transparent huge pages are denied to shared memory");
        remedy("echo advise | sudo tee " SHMEM_SETTING);
    } else {
        finding(FINE, "kernel", "shared memory can get transparent huge pages, with no set-up");
    }
}

static double node_memory(const char *node)
{
    char *prefix = text_format("Node %ld MemTotal:", last_number(node));
    double bytes = 1024 * strtod(read_field(prefix, "%s/meminfo", node).text, NULL);
    free(prefix);
    return bytes;
}

/* `parent` holds one folder for each page size. */
static void examine_pools(const char *parent, const char *where)
{
    glob_t pools = find_paths("%s/hugepages/hugepages-*kB", parent);
    bool any_free = false;
    long long reserved = 0;
    for (size_t i = 0; i < pools.gl_pathc; i++) {
        const char *pool = pools.gl_pathv[i];
        long long total = read_number("%s/nr_hugepages", pool);
        long long unused = read_number("%s/free_hugepages", pool);
        reserved += total;
        if (unused <= 0 || last_number(pool) < SMALLEST_USABLE_KB)
            continue;
        any_free = true;
        double page = 1024.0 * (double)last_number(pool);
        finding(FINE, "hugepages", "%s: %lld of %lld pages of %s are free (%s)", where, unused,
                total, size_word(page).text, size_word(page * (double)unused).text);
    }
    if (!any_free && pools.gl_pathc > 0) {
        const char *pool = pools.gl_pathv[0];
        for (size_t i = 0; i < pools.gl_pathc; i++)
            if (last_number(pools.gl_pathv[i]) == SMALLEST_USABLE_KB)
                pool = pools.gl_pathv[i];
        finding(ADVICE, "hugepages", "%s: %s; this adds 1G:", where,
                reserved > 0 ? "every reserved page is in use" : "none are reserved");
        remedy("echo %lld | sudo tee %s/nr_hugepages",
               read_number("%s/nr_hugepages", pool) + SUGGESTED_POOL_KB / last_number(pool), pool);
    }
    if (pools.gl_pathc == 0)
        finding(FINE, "hugepages", "%s: the kernel has no pools to reserve from", where);
    globfree(&pools);
}

void examine_hugepages(void)
{
    glob_t nodes = find_paths(NODE_FOLDER "/node[0-9]*");
    for (size_t i = 0; i < nodes.gl_pathc; i++) {
        char *where = text_format("node %ld", last_number(nodes.gl_pathv[i]));
        if (node_memory(nodes.gl_pathv[i]) > 0)
            examine_pools(nodes.gl_pathv[i], where);
        free(where);
    }
    if (nodes.gl_pathc == 0)
        examine_pools("/sys/kernel/mm", "this host");
    globfree(&nodes);
}

void examine_topology(void)
{
    glob_t nodes = find_paths(NODE_FOLDER "/node[0-9]*");
    for (size_t i = 0; i < nodes.gl_pathc; i++) {
        const char *node = nodes.gl_pathv[i];
        struct line cpus = read_field("", "%s/cpulist", node);
        double bytes = node_memory(node);
        finding(FINE, "topology", "node %ld: %s%s, %s of memory", last_number(node),
                *cpus.text ? "CPUs " : "no CPUs", cpus.text, size_word(bytes).text);
    }
    globfree(&nodes);

    struct line allowed = read_field("Mems_allowed_list:", "/proc/self/status");
    struct line present = read_field("", NODE_FOLDER "/has_memory");
    struct line usable = read_field("Cpus_allowed_list:", "/proc/self/status");
    bool confined = *allowed.text && *present.text && strcmp(allowed.text, present.text) != 0;
    finding(confined ? ADVICE : FINE, "topology", "this process may use CPUs %s and nodes %s%s%s",
            *usable.text ? usable.text : "(not listed)", *allowed.text ? allowed.text : "0",
            confined ? " of " : "", confined ? present.text : "");
    if (confined)
        remedy("docker run --cpuset-mems %s ...  # to place objects on the others", present.text);
}

static void examine_gpu(const char *device)
{
    const char *address = strrchr(device, '/') + 1;
    char *information = text_format("/proc/driver/nvidia/gpus/%s/information", address);
    struct line model = read_field("Model:", "%s", information);
    struct line uuid = read_field("GPU UUID:", "%s", information);
    free(information);
    if (*model.text) {
        finding(FINE, "gpu", "%s is %s, %s", address, model.text, uuid.text);
    } else {
        finding(ADVICE, "gpu", "%s has no NVIDIA driver, or is not given to this container",
                address);
        remedy("sudo modprobe nvidia  # in a container: docker run --gpus all");
    }

    long long node = read_number("%s/numa_node", device);
    if (node >= 0) {
        finding(FINE, "gpu", "%s is on node %lld", address, node);
    } else if (strpbrk(read_field("", NODE_FOLDER "/online").text, ",-")) {
        finding(ADVICE, "gpu", "the firmware does not say which node %s is on", address);
        remedy("echo NODE | sudo tee %s/numa_node  # see the board's manual", device);
    }
}

void examine_gpus(void)
{
    glob_t devices = find_paths("/sys/bus/pci/devices/*");
    bool found = false;
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *device = devices.gl_pathv[i];
        if (read_number("%s/vendor", device) == NVIDIA_VENDOR &&
            read_number("%s/class", device) / 0x10000 == DISPLAY_CLASS) {
            examine_gpu(device);
            found = true;
        }
    }
    globfree(&devices);
    if (!found) {
        finding(FINE, "gpu", "no NVIDIA GPU; host memory needs none");
        return;
    }

    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (driver) {
        finding(FINE, "gpu", "the CUDA driver loads");
        dlclose(driver);
    } else {
        finding(ADVICE, "gpu", "the CUDA driver does not load: %s", dlerror());
        remedy("sudo apt install libcuda1  # in a container: docker run --gpus all");
    }
}
