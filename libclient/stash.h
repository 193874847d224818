/* A thread's share of a client: some spare handles, and a part of the count of its users. It
 * spares a warm call the client's guard, which all threads would contend for.
 *
 * Nobody waits for a stash. A thread that finds its own taken, or closed, uses the guard instead.
 * So a user may be added in one place and removed in another, and only the sum means anything.
 *
 * Stashes are open only while the client is attached and not shut down. Closing them waits for
 * their holders, so whoever holds one may use the client and its objects, but must not block. */
#pragma once

#include "tensor.h"

#include <shm/tables.h>

#define STASHES 64

struct tstage_lease {
    tstage_object *queue; /* entered */
    uint32_t generation;
    tstage_lease *next_spare;
    struct stash *stash; /* to which it goes back */
    struct shm_lease shared;
};

struct stash {
    _Atomic bool is_open; /* and not taken */
    int64_t users;
    tstage_tensor *spares;
    tstage_lease *spare_leases;
    char padding[2 * SHM_LINE - 4 * sizeof(int64_t)]; /* a line to itself, at any alignment */
};

/* Gives the thread the next number from 1 to STASHES, in turn. */
uint32_t stash_choose(void);

static HOT_INLINE struct stash *stash_of_thread(struct stash stashes[STASHES])
{
    uint32_t number = shm_thread_hints.stash;
    return &stashes[(USUALLY(number) ? number : stash_choose()) - (size_t)1];
}

static inline bool stash_try(struct stash *stash)
{
    /* [stash] acquire: pairs with stash_leave(). */
    return USUALLY(atomic_exchange_explicit(&stash->is_open, false, memory_order_acquire));
}

/* The stash is ours and has a spare. */
static inline tstage_tensor *stash_take_spare(struct stash *stash)
{
    tstage_tensor *tensor = stash->spares;
    stash->spares = tensor->next_spare;
    stash->users++;
    return tensor;
}

static inline void stash_leave(struct stash *stash)
{
    atomic_store_explicit(&stash->is_open, true, memory_order_release);
}

/* Opens stashes that are new or closed. After a fork it forgets what they held. */
void stashes_open(struct stash stashes[STASHES]);
/* Closes open stashes, frees their handles, and returns the sum of their users. */
int64_t stashes_close(struct stash stashes[STASHES]);
void spares_free(tstage_tensor **spares);
