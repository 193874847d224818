#include "stash.h"

#include <sched.h>
#include <stdlib.h>

SLOW_PATH uint32_t stash_choose(void)
{
    static _Atomic uint32_t threads;
    shm_thread_hints.stash = atomic_fetch_add(&threads, 1) % STASHES + 1;
    return shm_thread_hints.stash;
}

void stashes_open(struct stash stashes[STASHES])
{
    for (struct stash *stash = stashes; stash < stashes + STASHES; stash++) {
        stash->users = 0;
        stash->spares = NULL;
        stash->spare_leases = NULL;
        stash_leave(stash);
    }
}

int64_t stashes_close(struct stash stashes[STASHES])
{
    int64_t users = 0;
    for (struct stash *stash = stashes; stash < stashes + STASHES; stash++) {
        while (!stash_try(stash))
            sched_yield();
        users += stash->users;
        spares_free(&stash->spares);
        for (tstage_lease *spare; (spare = stash->spare_leases);) {
            stash->spare_leases = spare->next_spare;
            free(spare);
        }
    }
    return users;
}

void spares_free(tstage_tensor **spares)
{
    for (tstage_tensor *spare; (spare = *spares);) {
        *spares = spare->next_spare;
        free(spare);
    }
}
