/* How a kind checks an object: it tallies all that the object's structure reaches, and the checker
 * compares the sums with the object's counters and with the blocks that it owns. */
#pragma once

#include "ring.h"

#include <shm/kind.h>

struct shm_tally {
    struct shm_op *op;
    struct shm_text *finding;
    bool lacked_memory;
    const struct shm_handle *object;
    uint64_t blocks_owned;
    uint64_t blocks, tuples, bytes;
};

/* Each returns false for a broken invariant, and the first such is kept as the finding. */
bool shm_expect(struct shm_tally *tally, bool holds, const char *what, shm_ref where);
bool shm_tally_block(struct shm_tally *tally, const struct shm_block *block, shm_ref ref);
bool shm_tally_tuple(struct shm_tally *tally, shm_ref head, struct shm_tuple *tuple);
bool shm_tally_ring(struct shm_tally *tally, shm_ref ref, struct shm_ring *ring);
