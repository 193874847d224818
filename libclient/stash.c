#include "stash.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic bool claimed[STASHES];
static pthread_key_t claim_key;
static bool may_claim;

static size_t own_number(void)
{
    return shm_thread_hints.stash_offset / sizeof(struct stash);
}

static void give_up_claim(void *claim)
{
    shm_thread_hints.stash_offset = 0;
    atomic_store((_Atomic bool *)claim, false);
}

/* Without the barrier no stash could be closed safely, so no thread gets one. */
static void prepare_claims(void)
{
    long commands = syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0);
    may_claim = commands > 0 && commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED &&
                pthread_key_create(&claim_key, give_up_claim) == 0;
}

void stash_claim(void)
{
    static pthread_once_t prepared = PTHREAD_ONCE_INIT;
    pthread_once(&prepared, prepare_claims);
    for (size_t number = 1; may_claim && !own_number() && number < STASHES; number++) {
        if (atomic_load(&claimed[number]) || atomic_exchange(&claimed[number], true))
            continue;
        /* If this fails, the stash is only lost to later threads. */
        pthread_setspecific(claim_key, (void *)&claimed[number]);
        shm_thread_hints.stash_offset = (uint32_t)(number * sizeof(struct stash));
    }
}

void stashes_forget_threads(void)
{
    for (size_t number = 1; number < STASHES; number++)
        atomic_store(&claimed[number], number == own_number());
}

int64_t stash_level(struct stash stashes[STASHES], tstage_tensor **list)
{
    struct stash *stash = stash_of_thread(stashes);
    if (!stash_try(stash))
        return 0;
    int64_t before = stash->spare_count;
    for (tstage_tensor *spare; stash->spare_count < STASH_SIZE / 2 && (spare = *list);) {
        *list = spare->next_spare;
        stash_keep_spare(stash, spare);
    }
    while (stash->spare_count > STASH_SIZE / 2) {
        tstage_tensor *spare = stash_take_spare(stash);
        spare->next_spare = *list;
        *list = spare;
    }
    int64_t gained = stash->spare_count - before;
    stash_leave(stash);
    return gained;
}

void stashes_open(struct stash stashes[STASHES])
{
    for (size_t number = 1; number < STASHES; number++)
        atomic_store_explicit(&stashes[number].is_open, true, memory_order_release);
}

/* A thread that claims a stash after this test finds it closed, so it needs no barrier. */
static bool others_have_stashes(void)
{
    for (size_t number = 1; number < STASHES; number++)
        if (number != own_number() && atomic_load(&claimed[number]))
            return true;
    return false;
}

/* The first registration in a process takes some milliseconds. If a seccomp filter has forbidden
 * the call since prepare_claims(), we wait instead, for far longer than any CPU buffers a store. */
static void make_every_thread_pass_a_barrier(void)
{
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0) == 0 &&
        syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0) == 0)
        return;
    for (int64_t until = shm_now() + 10 * SHM_MS; shm_now() < until;)
        sched_yield();
}

int64_t stashes_close(struct stash stashes[STASHES])
{
    for (size_t number = 1; number < STASHES; number++)
        atomic_store(&stashes[number].is_open, false);
    if (others_have_stashes())
        make_every_thread_pass_a_barrier();
    int64_t freed = 0;
    for (struct stash *stash = stashes + 1; stash < stashes + STASHES; stash++) {
        /* [stash] acquire: pairs with stash_leave(). */
        while (atomic_load_explicit(&stash->is_held, memory_order_acquire))
            sched_yield();
        freed += stash->spare_count;
        spares_free(stash->spares, stash->spare_leases);
    }
    return freed;
}

void spares_free(tstage_tensor *tensors, tstage_lease *leases)
{
    for (tstage_tensor *spare; (spare = tensors); free(spare))
        tensors = spare->next_spare;
    for (tstage_lease *spare; (spare = leases); free(spare))
        leases = spare->next_spare;
}
