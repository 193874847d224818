/* The invariant checker: the contracts in these headers, as code.
 *
 * It reads a container in slices of a few milliseconds, each during a pause (pause.h). While
 * nobody waits, the pause goes on from slice to slice, and the check sees one state of the whole.
 * Otherwise it lets the others run between slices. It then still checks each block and tuple
 * against its neighbours, but compares no totals. */
#pragma once

#include <shm/object.h>

struct shm_check;

/* NULL if there is no memory. */
struct shm_check *shm_check_new(void);
/* One attempt (op.h). SHM_DAMAGED describes the first broken invariant in `finding`. */
enum shm_status shm_check_some(struct shm_op *op, struct shm_check *check,
                               struct shm_text *finding);
void shm_check_free(struct shm_op *op, struct shm_check *check);
