/* A pause of all updates in a container, so that a check can read it at rest.
 *
 * The pause is a lease, not a lock. The root has the time at which it runs out, and an update that
 * finds that time past ends the pause itself. So a checker that is stopped or killed costs the
 * others one wait of SHM_PAUSE_LEASE at most. The checker learns of it when it next renews or ends
 * the pause, and must then discard what it has read since the last renewal.
 *
 * Such a checker still follows references for a moment. Its entry among the waits keeps the broker
 * from retiring a region under it. */
#pragma once

#include <shm/op.h>

#ifndef SHM_PAUSE_LEASE
#define SHM_PAUSE_LEASE (20 * SHM_MS)
#endif

/* Private to the checker. It starts zeroed. */
struct shm_pause {
    struct shm_wait *wait; /* set while we may have the pause */
    uint64_t ends;
    /* The lock that kept the last attempt from beginning, and its holder. */
    struct shm_lock *obstacle;
    uint32_t obstacle_holder;
};

/* After SHM_OK no update is under way. It sleeps for up to half the lease to wait for that. */
enum shm_status shm_pause_begin(struct shm_op *op, struct shm_pause *pause);
/* Each returns whether the pause has held until now. Ending is safe to repeat. */
bool shm_pause_renew(struct shm_op *op, struct shm_pause *pause);
bool shm_pause_end(struct shm_op *op, struct shm_pause *pause);

/* For the holder of a lane, who has seen the root's `pause_ends` set: SHM_OK or SHM_PAUSED. */
enum shm_status shm_pause_obey(struct shm_op *op);

/* For the broker, which does not sleep: makes the checker let the others run after its present
 * slice. */
void shm_pause_ask_for_turn(struct shm_root *root);

/* A client that is checking the container, or 0. */
uint32_t shm_find_checker(struct shm_root *root);
/* The same, or else one that stays in the middle of an update, as a stopped process does. */
uint32_t shm_find_obstructor(const struct shm_space *space);
