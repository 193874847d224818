/* How a kind checks an object: it tallies all that the object's structure reaches, and the checker
 * compares the sums with the object's counters and with the blocks that it owns.
 *
 * A large object takes several slices. Updates may be made between two of them, so a kind keeps its
 * place as a number that stays meaningful, such as a key. A reference is valid only until
 * `disturbed` is set. */
#pragma once

#include "ring.h"

#include <shm/kind.h>

struct shm_sums {
    uint64_t blocks, tuples, bytes;
};

struct shm_tally {
    struct shm_op *op;
    struct shm_text finding;
    int64_t steps;  /* left in this slice */
    bool disturbed; /* updates may have been made since the check began, so sums prove nothing */
    uint64_t most_blocks; /* see shm_space_units() */

    /* These start at zero for each object. */
    const struct shm_handle *object;
    uint64_t part, position; /* the kind's place */
    struct shm_sums sums;

    struct shm_sums *scratch; /* SHM_TALLY_SCRATCH of them, which the kind has to zero itself */
};
#define SHM_TALLY_SCRATCH SHM_FEED_READERS

/* Each returns false for a broken invariant, and the first such is kept as the finding. */
bool shm_expect(struct shm_tally *tally, bool holds, const char *what, shm_ref where);
bool shm_expect_owned(struct shm_tally *tally, const struct shm_block *block, shm_ref ref);
bool shm_expect_ring(struct shm_tally *tally, shm_ref ref, struct shm_ring *ring);
bool shm_tally_tuple(struct shm_tally *tally, shm_ref head, struct shm_sums *sums);
