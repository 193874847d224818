/* A block whose payload is an rte_ring of references, in single-producer, single-consumer mode.
 * The callers' locks make each side single. */
#pragma once

#include <shm/object.h>

#include <rte_ring.h>

/* Processes built with different DPDK releases share these rings. */
_Static_assert(offsetof(struct rte_ring, prod) == (size_t)2 * RTE_CACHE_LINE_SIZE &&
                   offsetof(struct rte_ring, cons) == (size_t)4 * RTE_CACHE_LINE_SIZE &&
                   sizeof(struct rte_ring) == (size_t)6 * RTE_CACHE_LINE_SIZE,
               "this DPDK lays out rte_ring in a way that tstage has not been checked against");

/* A private reference to a ring. DPDK's inline calls trust the size in shared memory, so the broker
 * reads with shm_ring_peek(), which uses `slots`. */
struct shm_ring {
    struct shm_block *block;
    struct rte_ring *rte;
    uint32_t slots; /* a power of two; one slot always stays empty */
};

/* Does what rte_ring_init() does for these flags. That function would link the EAL, constructors
 * and all, into every client. */
void shm_ring_init(struct rte_ring *ring, uint32_t slots);

/* Takes a block as shm_block_take() does, and gives it to the object. */
enum shm_status shm_ring_create(struct shm_op *op, const struct shm_handle *object, uint32_t slots,
                                struct shm_ring *out);

static inline uint64_t shm_ring_bytes(uint64_t slots)
{
    return sizeof(struct rte_ring) + slots * sizeof(shm_ref);
}

static HOT_INLINE enum shm_status shm_ring_at(struct shm_op *op, shm_ref ref, struct shm_ring *out)
{
    struct shm_span span;
    if (!shm_block_resolve(op, ref, SHM_UNIT, &span))
        return shm_fault(op);
    struct shm_block *block = (struct shm_block *)span.at;
    uint32_t slots = (uint32_t)shm_load(&block->nbytes);
    struct rte_ring *rte = shm_block_payload(block);
    if (SHM_PAYLOAD_OFFSET + shm_ring_bytes(slots) > span.bytes ||
        shm_block_kind(block) != SHM_BLOCK_RING || slots == 0 || rte->size != slots ||
        rte->mask != slots - 1 || rte->capacity != slots - 1)
        return shm_damaged(op);
    *out = (struct shm_ring){block, rte, slots};
    return SHM_OK;
}

static inline uint32_t shm_ring_tail(const struct rte_ring_headtail *side)
{
    /* Acquire: pairs with the release in DPDK's finish calls. */
    return __atomic_load_n(&side->tail, __ATOMIC_ACQUIRE);
}

static inline uint32_t shm_ring_count(const struct shm_ring *ring)
{
    uint32_t count = shm_ring_tail(&ring->rte->prod) - shm_ring_tail(&ring->rte->cons);
    return (uint32_t)shm_min(count, ring->slots - 1);
}

static inline const volatile shm_ref *shm_ring_slot(const struct shm_ring *ring, uint32_t index)
{
    return (const shm_ref *)(ring->rte + 1) + (index & (ring->slots - 1));
}

/* The reference `position` places after the oldest; the consumer's side is locked. */
static inline shm_ref shm_ring_peek(const struct shm_ring *ring, uint32_t position)
{
    return *shm_ring_slot(ring, shm_ring_tail(&ring->rte->cons) + position);
}
