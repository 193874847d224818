#include "faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct faults own;
struct faults *faults = &own;

__attribute__((constructor)) static void find_controls(void)
{
    const char *path = getenv("TSTAGE_TEST_FAULTS");
    if (!path)
        return;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    void *shared = mmap(NULL, sizeof(own), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED)
        abort();
    close(fd);
    faults = shared;
}

static bool fails(const char *name, int cause)
{
    if (faults->countdown <= 0 || strcmp(faults->function, name) != 0 || --faults->countdown > 0)
        return false;
    errno = cause;
    return true;
}

void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *old, size_t bytes);
void __libc_free(void *memory);

static void *counted(void *memory)
{
    faults->live_allocations += memory != NULL;
    return memory;
}

void *malloc(size_t size)
{
    return fails("malloc", ENOMEM) ? NULL : counted(__libc_malloc(size));
}

void *calloc(size_t nmemb, size_t size)
{
    return fails("calloc", ENOMEM) ? NULL : counted(__libc_calloc(nmemb, size));
}

void *realloc(void *ptr, size_t size)
{
    if (!ptr)
        return malloc(size);
    return fails("realloc", ENOMEM) ? NULL : __libc_realloc(ptr, size);
}

void free(void *ptr)
{
    faults->live_allocations -= ptr != NULL;
    __libc_free(ptr);
}

/* Every one of these takes its arguments in integer registers, so one signature serves. */
#define WRAP_IF(name, condition, result, cause)                                                    \
    long wrap_##name(long a, long b, long c, long d, long e, long f, long g) __asm__(#name);       \
    long wrap_##name(long a, long b, long c, long d, long e, long f, long g)                       \
    {                                                                                              \
        static long (*real)(long, long, long, long, long, long, long);                             \
        if (!real)                                                                                 \
            *(void **)&real = dlsym(RTLD_NEXT, #name);                                             \
        return (condition) && fails(#name, cause) ? (result) : real(a, b, c, d, e, f, g);          \
    }
#define WRAP(name, cause) WRAP_IF(name, true, -1, cause)

WRAP(accept4, ENOBUFS)
WRAP(bind, ENOMEM)
WRAP(connect, ENOMEM)
WRAP(epoll_create1, EMFILE)
WRAP(fallocate64, ENOMEM)
WRAP(flock, ENOLCK)
WRAP(fstat64, ENOMEM)
WRAP(fstatat64, ENOMEM)
WRAP(fstatfs64, ENOMEM)
WRAP(ftruncate64, ENOSPC)
WRAP(getrandom, ENOSYS)
WRAP(getsockopt, ENOMEM)
WRAP(inotify_add_watch, ENOSPC)
WRAP(inotify_init1, EMFILE)
WRAP(listen, ENOMEM)
WRAP(madvise, ENOMEM)
WRAP(memfd_create, EMFILE)
WRAP(mmap64, ENOMEM)
WRAP(open64, EMFILE)
WRAP(openat64, EMFILE)
WRAP(pipe2, EMFILE)
WRAP(poll, ENOMEM)
WRAP(pread64, ENOMEM)
WRAP(recvmsg, ENOMEM)
WRAP(renameat, ENOMEM)
WRAP(send, ENOBUFS)
WRAP(sendmsg, ENOBUFS)
WRAP(signalfd, EMFILE)
WRAP(socket, EMFILE)
WRAP(write, ENOSPC)
WRAP_IF(epoll_ctl, (int)b == EPOLL_CTL_ADD, -1, ENOSPC)
WRAP_IF(fcntl64, (int)b != F_GETFD && (int)b != F_GETFL, -1, EMFILE)
WRAP_IF(fopen64, true, 0, EMFILE)
WRAP_IF(posix_spawnp, true, EAGAIN, EAGAIN)
WRAP_IF(syscall, a == SYS_pidfd_open, -1, EMFILE)
