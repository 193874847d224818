/* The container's list of sleeping calls. It tells a put which keys are awaited, gives a mutex its
 * order of arrival, and shows operators who waits for what. */
#pragma once

#include <shm/space.h>

/* A consistent copy of one wait. */
struct shm_waiter {
    struct shm_wait *wait;
    uint32_t client;
    enum shm_wait_reason reason;
    uint64_t object;
    uint64_t key;
    int64_t since;
};

/* NULL if SHM_WAITS calls are asleep already. */
struct shm_wait *shm_wait_begin(struct shm_space *space, enum shm_wait_reason reason,
                                uint64_t object, uint64_t key, int64_t now);
void shm_wait_end(struct shm_wait *wait);

/* Finds the next wait at or after *cursor, which starts at 0. */
bool shm_waits_next(struct shm_root *root, uint32_t *cursor, struct shm_waiter *waiter);
bool shm_key_is_awaited(struct shm_root *root, uint64_t object, int64_t key);
void shm_waits_forget(struct shm_root *root, uint32_t client);
