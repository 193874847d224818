/* The scalar types of shared memory: references, words and client ids. */
#pragma once

#include <shm/hints.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define SHM_LINE 64

/* A region number above a 40-bit offset. No region has number 0, so 0 refers to nothing. */
typedef uint64_t shm_ref;
#define SHM_OFFSET_BITS 40
#define SHM_MAX_REGION_NUMBER ((UINT32_C(1) << (64 - SHM_OFFSET_BITS)) - 1)

static inline shm_ref shm_ref_make(uint32_t number, uint64_t offset)
{
    return (uint64_t)number << SHM_OFFSET_BITS | offset;
}

static inline uint32_t shm_ref_region(shm_ref ref)
{
    return (uint32_t)(ref >> SHM_OFFSET_BITS);
}

static inline uint64_t shm_ref_offset(shm_ref ref)
{
    return ref & ((UINT64_C(1) << SHM_OFFSET_BITS) - 1);
}

/* The unit that a transaction can undo. It is a struct so that every access is a visible call that
 * reads once: a value that has passed a bounds check cannot be loaded again behind the check. */
typedef struct {
    _Atomic uint64_t bits;
} shm_word;

/* Relaxed: for words that a lock orders, that never change, or that are only hints. */
static inline uint64_t shm_load(const shm_word *word)
{
    return atomic_load_explicit(&word->bits, memory_order_relaxed);
}

static inline void shm_store(shm_word *word, uint64_t value)
{
    atomic_store_explicit(&word->bits, value, memory_order_relaxed);
}

static inline uint64_t shm_load_acquire(const shm_word *word)
{
    return atomic_load_explicit(&word->bits, memory_order_acquire);
}

static inline void shm_store_release(shm_word *word, uint64_t value)
{
    atomic_store_explicit(&word->bits, value, memory_order_release);
}

/* Sequentially consistent: of two sides that each write a word and then read the other's, at least
 * one sees the other. */
static inline uint64_t shm_load_in_order(const shm_word *word)
{
    return atomic_load(&word->bits);
}

/* Leaves the cache line shared between processes when the word has this value already. */
static inline void shm_store_if_new(shm_word *word, uint64_t value)
{
    if (RARELY(shm_load(word) != value))
        shm_store(word, value);
}

/* Sequentially consistent, as are all read-modify-write operations on words. */
static inline bool shm_swap_if(shm_word *word, uint64_t expected, uint64_t value)
{
    return atomic_compare_exchange_strong(&word->bits, &expected, value);
}

static inline uint64_t shm_fetch_add(shm_word *word, uint64_t amount)
{
    return atomic_fetch_add(&word->bits, amount);
}

static inline uint64_t shm_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t shm_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t shm_round_up(uint64_t value, uint64_t step)
{
    return (value + step - 1) / step * step;
}

/* A client's id is a non-zero generation above its slot. Slot 0 is the broker's. */
#define SHM_SLOT_BITS 12
#define SHM_SLOTS (1U << SHM_SLOT_BITS)
#define SHM_CLIENT_MASK ((1U << 28) - 1)
#define SHM_BROKER SHM_SLOTS

static inline uint32_t shm_client_slot(uint64_t client)
{
    return (uint32_t)(client % SHM_SLOTS);
}

/* A set of slots that its members change without a lock. */
struct shm_slot_set {
    shm_word words[SHM_SLOTS / 64];
};

static inline bool shm_set_has(const struct shm_slot_set *set, uint32_t slot)
{
    return shm_load_acquire(&set->words[slot / 64]) >> (slot % 64) & 1;
}

static inline void shm_set_add(struct shm_slot_set *set, uint32_t slot)
{
    atomic_fetch_or(&set->words[slot / 64].bits, UINT64_C(1) << (slot % 64));
}

static inline void shm_set_remove(struct shm_slot_set *set, uint32_t slot)
{
    atomic_fetch_and(&set->words[slot / 64].bits, ~(UINT64_C(1) << (slot % 64)));
}

static inline bool shm_set_is_empty(const struct shm_slot_set *set)
{
    for (uint32_t i = 0; i < SHM_SLOTS / 64; i++)
        if (shm_load_acquire(&set->words[i]))
            return false;
    return true;
}

/* Marks the gap between two steps of a shared update. Test builds can be killed there. */
#ifdef TSTAGE_CRASH_POINTS
void shm_crash_point(const char *name);
#define SHM_CRASH_POINT(name) shm_crash_point(name)
#else
#define SHM_CRASH_POINT(name) ((void)0)
#endif
