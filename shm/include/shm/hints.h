/* What the compiler and the CPU are told about a hand-off. None of it changes a result. */
#pragma once

/* A HOT_PATH function inlines everything that it calls, except what is marked SLOW_PATH. Inlining
 * across files misses the large functions of headers, so those are marked HOT_INLINE. */
#define HOT_PATH __attribute__((flatten))
#define HOT_INLINE __attribute__((always_inline)) inline
#define SLOW_PATH __attribute__((noinline))

/* Which way a warm hand-off goes. That way gets the registers and the straight line. */
#define USUALLY(condition) __builtin_expect_with_probability(!!(condition), 1, 0.999)
#define RARELY(condition) __builtin_expect_with_probability(!!(condition), 0, 0.999)

/* Makes the compiler keep a pointer as it is, and not compute it again from its parts. */
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

static inline void shm_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Cache misses are most of a hand-off's cost, so it prefetches the lines that it is sure to need,
 * and their misses overlap. These never fault, whatever the address. */
static inline void shm_will_read(const volatile void *address)
{
    __builtin_prefetch((const void *)address, 0);
}

static inline void shm_will_write(const volatile void *address)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch((const void *)address, 1);
#endif
}
