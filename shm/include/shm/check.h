/* The invariant checker: the contracts in these headers, as code. */
#pragma once

#include <shm/object.h>

/* Takes every lane and region lock that we do not hold yet, which stops all updates. After
 * SHM_BUSY, wait and call it again. `held` starts at 0, and shm_thaw() gives back as many. */
enum shm_status shm_freeze(struct shm_op *op, uint32_t *held);
void shm_thaw(struct shm_op *op, uint32_t held);

/* Checks a frozen container. SHM_DAMAGED describes the first broken invariant in `finding`. */
enum shm_status shm_check(struct shm_op *op, struct shm_text *finding);
