/* Returns idle blocks from the lanes' lists to the heaps, where they merge and can serve
 * any size. */
#pragma once

#include <shm/op.h>

/* A warm list is a short one that has been used since the last trim. */
enum shm_sweep_reach {
    SHM_SWEEP_ALL,
    SHM_SWEEP_SPARING, /* leaves other lanes' warm lists */
    SHM_SWEEP_TRIM,    /* leaves every warm list, and makes it cold */
    SHM_SWEEP_LONG,    /* takes only the lists that are longer than a stretch */
};

/* All but the first two fields start at zero. */
struct shm_sweep {
    enum shm_sweep_reach reach;
    /* A sweep that is not thorough leaves a list after a stretch with few idle blocks, so its cost
     * is in proportion to what it frees. The next sweep of that list goes on from there. */
    bool thorough;

    uint64_t visited;
    uint64_t freed;
    struct shm_lock *obstacle; /* a held lock behind which blocks were skipped, or NULL */

    uint32_t list;      /* among those of all lanes */
    uint64_t unvisited; /* in that list; 0 before it has been begun */
    bool let_go_of_extensions, is_second_round;
};

/* Does about one stretch, and returns SHM_UNFINISHED until the end. After a status that asks for
 * another try, it goes on where it was. */
enum shm_status shm_sweep(struct shm_op *op, struct shm_sweep *sweep);

/* Whether a thorough sweep might empty a region that an ordinary sweep did not. It looks at each
 * region only as far as the first block that is in use, and takes no lock, so the answer is a
 * hint. */
bool shm_thorough_sweep_may_pay(struct shm_op *op);
