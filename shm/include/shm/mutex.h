/* The users' mutex. Its whole state is one word, so it needs no journal: a client that dies either
 * holds the mutex or does not. If it does, the broker frees the mutex and sets SHM_MUTEX_DIED.
 * Moves: free -> held -> free; held -> in transfer -> held, by adoption or after expiry. */
#pragma once

#include <shm/object.h>

/* Flags in the state, above the holder's id. The top half of the state counts acquisitions. */
#define SHM_MUTEX_IN_TRANSFER (UINT64_C(1) << 29)
#define SHM_MUTEX_DIED (UINT64_C(1) << 30)
#define SHM_MUTEX_CONTENDED (UINT64_C(1) << 31) /* newcomers must queue; an unlock must notify */
#define SHM_MUTEX_TURN (UINT64_C(1) << 32)

static inline shm_word *shm_mutex_state(const struct shm_handle *mutex)
{
    return &mutex->shared->in.mutex.state;
}

/* Succeeds only when the mutex is free, nobody waits and nobody has died. */
static inline bool shm_mutex_try(const struct shm_handle *mutex, uint32_t client)
{
    uint64_t state = shm_load(shm_mutex_state(mutex));
    return state % SHM_MUTEX_TURN == 0 &&
           shm_swap_if(shm_mutex_state(mutex), state, state + SHM_MUTEX_TURN + client);
}

static inline void shm_mutex_release(const struct shm_handle *mutex, uint32_t client)
{
    uint64_t was = atomic_fetch_sub(&shm_mutex_state(mutex)->bits, client);
    SHM_CRASH_POINT("mutex.released");
    if (was & SHM_MUTEX_CONTENDED)
        shm_event_notify(&mutex->shared->readable.event);
}

/* A place in the queue for a mutex. It starts zeroed. */
struct shm_claim {
    struct shm_wait *wait;
    uint64_t ticket;
    /* An earlier waiter that has not yet taken the free mutex, and how long we wait for it. */
    uint64_t watched_state;
    uint64_t watched_ticket;
    int64_t patience_ends;
    bool owner_died;
};

/* One attempt (op.h). Unless it ends in SHM_OK, the claim has to be withdrawn. */
enum shm_status shm_mutex_acquire(struct shm_op *op, const struct shm_handle *mutex,
                                  struct shm_claim *claim);
void shm_mutex_withdraw(const struct shm_handle *mutex, struct shm_claim *claim);

/* Gives up our hold without unlocking. Returns the turn (the count of acquisitions), with which
 * another client can adopt the mutex until `expiry`. */
uint32_t shm_mutex_transfer(const struct shm_handle *mutex, uint32_t client, int64_t expiry);
bool shm_mutex_adopt(const struct shm_handle *mutex, uint32_t client, uint32_t turn);
