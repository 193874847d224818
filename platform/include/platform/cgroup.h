/* What this process's cgroups allow it, in version 1 or 2. The limits of a cgroup's ancestors bind
 * it too, so each answer is the least over them all. Each call reads the files again. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#define CGROUP_UNLIMITED UINT64_MAX

struct cgroup_limit {
    uint64_t bytes;
    char file[PATH_MAX]; /* the one that sets the limit, if there is any */
};

struct cgroup_limit cgroup_memory_limit(void);
/* Whether hugetlb pages are charged to memory cgroups too, as they are from systemd 259. */
bool cgroup_memory_counts_hugetlb(void);
/* For pages of 1 MiB or more. */
struct cgroup_limit cgroup_hugetlb_limit(uint64_t page_size);

/* The bytes that can still be charged, with the page cache counted as free. `less_margin` says how
 * much of what one cgroup has available may be used, given its limit. */
uint64_t cgroup_memory_headroom(uint64_t (*less_margin)(uint64_t available, uint64_t limit));
