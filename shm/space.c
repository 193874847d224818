#include <shm/op.h>

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_LANE_GROUPS 8

void *shm_region_mmap(int fd, uint64_t bytes)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        return NULL;
    /* Touching a mapping past the end of its file would be SIGBUS. */
    if ((uint64_t)file.st_size < bytes) {
        errno = ENODATA;
        return NULL;
    }

    /* A transparent huge page is mapped whole only at an aligned address, and the kernel does not
     * choose one by itself while shmem_enabled is "never". Such a page is as large as the range
     * that one page table covers. A hugetlb file reports its page size as its block size. */
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), collapsed = page / sizeof(uint64_t) * page;
    uint64_t alignment = shm_max((uint64_t)file.st_blksize, bytes >= collapsed ? collapsed : page);
    char *reserved = mmap(NULL, bytes + alignment, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved == MAP_FAILED)
        return NULL;
    uint64_t lead = shm_round_up((uintptr_t)reserved, alignment) - (uintptr_t)reserved;
    char *base = reserved + lead;
    if (mmap(base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        int cause = errno;
        munmap(reserved, bytes + alignment);
        errno = cause;
        return NULL;
    }
    if (lead > 0)
        munmap(reserved, lead);
    munmap(base + bytes, alignment - lead);

    /* Writing gigabytes into a core file would keep a crashed client's locks held meanwhile. */
    madvise(base, bytes, MADV_DONTDUMP);
    return base;
}

/* Version 1 has other data in the place of the count, and always has SHM_LEAST_LANES. An impossible
 * count gives that number too. If it is wrong, the heap is then found damaged. */
static uint32_t count_lanes(const struct shm_root *root, uint64_t bytes)
{
    uint64_t count = shm_load(&root->lane_count);
    bool plausible = shm_load(&root->region.version) != 1 && count >= SHM_LEAST_LANES &&
                     count <= SHM_MOST_LANES && (count & (count - 1)) == 0 &&
                     shm_root_bytes((uint32_t)count) + 2 * (uint64_t)SHM_UNIT <= bytes;
    return plausible ? (uint32_t)count : SHM_LEAST_LANES;
}

void shm_space_prefer_node(struct shm_space *space, uint32_t node)
{
    uint64_t wanted = shm_min(shm_load(&space->root->lane_groups), MOST_LANE_GROUPS);
    uint32_t groups = 1;
    while (groups < wanted)
        groups *= 2;
    uint32_t each = space->lane_count / groups;
    space->own_lanes = space->root->lanes + (size_t)(node % groups) * each;
    space->own_lane_mask = each - 1;
}

void shm_space_add(struct shm_space *space, uint32_t number, void *base, uint64_t bytes)
{
    struct shm_mapping *mapping = &space->mappings[number % SHM_REGIONS];
    mapping->base = base;
    mapping->bytes = bytes;
    if (number == SHM_ROOT_REGION) {
        space->root = base;
        space->lane_count = count_lanes(base, bytes);
        space->own_lanes = space->root->lanes;
        space->own_lane_mask = space->lane_count - 1;
    }
    /* [mapped] release: publishes the bounds to shm_space_find(). */
    atomic_store_explicit(&mapping->number, number, memory_order_release);
}

bool shm_space_remove(struct shm_space *space, uint32_t index)
{
    return atomic_exchange(&space->mappings[index].number, 0) != 0;
}

uint64_t shm_space_units(const struct shm_space *space)
{
    uint64_t units = 0;
    for (uint32_t index = 0; index < shm_region_limit(space->root); index++) {
        const struct shm_mapping *mapping =
            shm_space_find(space, shm_live_region(space->root, index));
        units += mapping ? mapping->bytes / SHM_UNIT : 0;
    }
    return units;
}

SLOW_PATH void shm_op_bad_reference(struct shm_op *op, shm_ref ref)
{
    /* Another thread may have mapped the region since the look-up failed, so finding it mapped now
     * proves nothing. The caller can tell, and treats a repeat as damage. */
    op->missing = shm_ref_region(ref);
    op->fault = op->missing != 0 ? SHM_UNMAPPED : SHM_DAMAGED;
}

SLOW_PATH void shm_op_set_damaged(struct shm_op *op)
{
    op->fault = SHM_DAMAGED;
}
