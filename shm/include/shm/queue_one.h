/* Fast paths for a queue whose tuples are one tensor in host memory. They serve only when nothing
 * is in the way: no full or empty ring, no returned lease, no pause and no contention.
 *
 * They take the same locks and make the same transactions as those of tables.h, so recovery and the
 * check cannot tell them apart. They only leave out the loops and the failures. False means that
 * nothing has changed, and that the general attempt has to find out why. */
#pragma once

#include <shm/tables.h>

/* A private record of a ring that this process has resolved and checked. The lock of the ring's
 * side guards it. */
struct shm_known_ring {
    shm_ref ref;
    struct shm_block *block;
    uint32_t mask;
};

struct shm_known_rings {
    struct shm_known_ring in;
    char apart[SHM_LINE]; /* a producer and a consumer may be two threads */
    struct shm_known_ring out;
    struct shm_block *leases;    /* the first block of them, or NULL */
    struct shm_lines next_lines; /* for the next get */
};
#define SHM_NO_KNOWN_RINGS ((struct shm_known_rings){.in.ref = 1, .out.ref = 1})

/* A tensor that has been taken. Its description is written to *spec. */
struct shm_taken {
    struct tstage_spec *spec;
    struct shm_block *block;
    uint64_t nbytes;
    bool has_readers;
    shm_cell *cell; /* only from a lease */
};

/* Without `may_poll`, it judges the room by the producers' cached copy of the consumers'
 * counters. */
bool shm_queue_put_one(struct shm_space *space, const struct shm_handle *queue,
                       struct shm_known_rings *known, struct shm_block *tensor, bool may_poll);
bool shm_queue_get_one(struct shm_space *space, const struct shm_handle *queue,
                       struct shm_known_rings *known, struct shm_taken *taken);
bool shm_queue_lease_one(struct shm_space *space, const struct shm_handle *queue,
                         struct shm_known_rings *known, struct shm_taken *taken,
                         struct shm_lease *lease);
bool shm_lease_ack_one(struct shm_space *space, const struct shm_handle *queue,
                       const struct shm_lease *lease);
