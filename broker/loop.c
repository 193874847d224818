#include "loop.h"
#include "log.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define EVENTS_PER_ROUND 64
#define SLICE SHM_MS

bool loop_open(struct loop *loop)
{
    loop->fd = epoll_create1(EPOLL_CLOEXEC);
    return loop->fd >= 0 || give_up("cannot create an epoll instance: %s", strerror(errno));
}

void loop_begin_slice(struct loop *loop)
{
    loop->slice_ends = shm_now() + SLICE;
}

bool loop_slice_is_over(const struct loop *loop)
{
    return shm_now() >= loop->slice_ends;
}

bool watch_start(struct loop *loop, struct watch *watch, int fd, void (*ready)(struct watch *))
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};
    *watch = (struct watch){.loop = loop, .fd = -1, .ready = ready};
    if (fd < 0)
        return false;
    if (epoll_ctl(loop->fd, EPOLL_CTL_ADD, fd, &event) < 0) {
        int cause = errno;
        close(fd);
        errno = cause;
        return false;
    }
    watch->fd = fd;
    return true;
}

void watch_only_hangup(struct watch *watch)
{
    struct epoll_event event = {.events = 0, .data.ptr = watch};
    epoll_ctl(watch->loop->fd, EPOLL_CTL_MOD, watch->fd, &event);
}

void watch_close(struct watch *watch)
{
    if (watch->fd < 0)
        return;
    /* Closing would not be enough for a pidfd of which the client has kept a copy. */
    epoll_ctl(watch->loop->fd, EPOLL_CTL_DEL, watch->fd, NULL);
    close(watch->fd);
    watch->fd = -1;
}

static int milliseconds_until(int64_t deadline)
{
    if (deadline == SHM_NEVER)
        return -1;
    int64_t left = (deadline - shm_now() + SHM_MS - 1) / SHM_MS;
    return left < 0 ? 0 : (int)shm_earlier(left, INT_MAX);
}

void loop_serve(struct loop *loop, int64_t deadline)
{
    /* One event to a call, because a handler may free the watch of the next. */
    struct epoll_event event;
    for (int served = 0; served < EVENTS_PER_ROUND && !loop->stopping; served++) {
        if (epoll_wait(loop->fd, &event, 1, served > 0 ? 0 : milliseconds_until(deadline)) != 1)
            break;
        struct watch *watch = event.data.ptr;
        loop_begin_slice(loop);
        watch->ready(watch);
    }
}
