#include <platform/linux.h>
#include <platform/pages.h>

#include <errno.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <stdio.h>
#include <unistd.h>

uint64_t pages_base_size(void)
{
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

uint64_t pages_transparent_size(void)
{
    return pages_base_size() / sizeof(uint64_t) * pages_base_size();
}

bool pages_have_pool(uint64_t page_size)
{
    char path[80];
    snprintf(path, sizeof(path), "/sys/kernel/mm/hugepages/hugepages-%" PRIu64 "kB",
             page_size / 1024);
    return page_size % 1024 == 0 && access(path, F_OK) == 0;
}

/* Has the kernel add 0 to a word of each page. That is atomic, so clients may be using the page,
 * and a fault in the kernel is an EFAULT. The futex is private, so it wakes no client. */
static int touch_each_page(char *start, uint64_t bytes, uint64_t page_size)
{
    uint32_t add_nothing = FUTEX_OP((uint32_t)FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0);
    for (char *page = start; page < start + bytes; page += page_size)
        if (syscall(SYS_futex, page, FUTEX_WAKE_OP_PRIVATE, 0, 0L, page, add_nothing) < 0)
            return errno;
    return 0;
}

int pages_populate(char *start, uint64_t bytes, uint64_t page_size)
{
    while (madvise(start, bytes, MADV_POPULATE_WRITE) < 0) {
        if (errno == EINVAL || errno == ENOSYS || errno == EPERM)
            return touch_each_page(start, bytes, page_size);
        if (errno != EINTR)
            return errno;
    }
    return 0;
}
