/* Whether this process is known to have one thread, which glibc says from 2.32 on. */
#pragma once

#include <stdbool.h>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>

static inline bool is_single_threaded(void)
{
    return __libc_single_threaded;
}
#else
/* Weak, so that a wheel that is built for an older glibc still gains from a newer one. */
extern char __libc_single_threaded __attribute__((weak));

static inline bool is_single_threaded(void)
{
    return &__libc_single_threaded && __libc_single_threaded;
}
#endif
