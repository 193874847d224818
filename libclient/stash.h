/* A stash is one thread's free list of handles in one client. It lets a warm call avoid the
 * client's guard, which all threads would contend for. Each spare tensor handle in it counts as a
 * user of the client.
 *
 * Stashes are open only while the client is attached and not shut down. Closing them waits for
 * their holders, so whoever holds one may use the client and its objects, but must not block.
 *
 * Only its own thread holds a stash, and it takes and leaves it with plain stores. That is safe
 * because the closing thread makes every other thread pass a memory barrier. A thread without an
 * open stash uses the guard. */
#pragma once

#include "tensor.h"

#include <shm/tables.h>

#define STASHES 128   /* the first is never open, and is for threads that have no other */
#define STASH_SIZE 64 /* handles of each sort */

struct tstage_lease {
    tstage_object *queue; /* entered */
    uint32_t generation;
    tstage_lease *next_spare;
    struct shm_lease shared;
};

struct stash {
    _Atomic bool is_open;
    _Atomic bool is_held;
    int32_t spare_count, spare_lease_count;
    tstage_tensor *spares;
    tstage_lease *spare_leases;
    char padding[2 * SHM_LINE - 4 * sizeof(int64_t)]; /* a line to itself, at any alignment */
};

/* Gives the thread its own stash in every client until it exits, if it has none and one is free. */
void stash_claim(void);

static HOT_INLINE struct stash *stash_of_thread(struct stash stashes[STASHES])
{
    return (struct stash *)((char *)stashes + shm_thread_hints.stash_offset);
}

static inline void stash_leave(struct stash *stash)
{
    /* [stash] release: shows the closing thread what we have changed. */
    atomic_store_explicit(&stash->is_held, false, memory_order_release);
}

/* For the stash's own thread. */
static inline bool stash_try(struct stash *stash)
{
    atomic_store_explicit(&stash->is_held, true, memory_order_relaxed);
    /* [stash] With stashes_close()'s barrier, either it sees us here or we see the stash closed. */
    atomic_signal_fence(memory_order_seq_cst);
    if (USUALLY(atomic_load_explicit(&stash->is_open, memory_order_acquire)))
        return true;
    stash_leave(stash);
    return false;
}

/* The stash is ours, and has a spare or room for one. */
static inline tstage_tensor *stash_take_spare(struct stash *stash)
{
    tstage_tensor *tensor = stash->spares;
    stash->spares = tensor->next_spare;
    stash->spare_count--;
    return tensor;
}

static inline void stash_keep_spare(struct stash *stash, tstage_tensor *tensor)
{
    tensor->next_spare = stash->spares;
    stash->spares = tensor;
    stash->spare_count++;
}

static inline tstage_lease *stash_take_lease(struct stash *stash)
{
    tstage_lease *lease = stash->spare_leases;
    stash->spare_leases = lease->next_spare;
    stash->spare_lease_count--;
    return lease;
}

/* The functions below are called with the client's guard held. */

/* Moves handles between the thread's stash and the client's list until the stash is half full, as
 * far as that can be done. Returns how many the stash has gained. */
int64_t stash_level(struct stash stashes[STASHES], tstage_tensor **list);
void stashes_open(struct stash stashes[STASHES]);
/* Waits for the holders and frees the spare handles. Returns how many were tensor handles. */
int64_t stashes_close(struct stash stashes[STASHES]);
void spares_free(tstage_tensor *tensors, tstage_lease *leases);

/* In a forked child: frees the other threads' stashes for new ones. */
void stashes_forget_threads(void);
