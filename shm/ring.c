#include "ring.h"

#include <shm/alloc.h>
#include <shm/format.h>

#include <string.h>

uint32_t shm_ring_line_bytes(void)
{
    return RTE_CACHE_LINE_SIZE;
}

void shm_ring_init(struct rte_ring *ring, uint32_t slots)
{
    memset(ring, 0, sizeof(*ring));
    ring->flags = RING_F_SP_ENQ | RING_F_SC_DEQ;
    ring->size = slots;
    ring->mask = slots - 1;
    ring->capacity = slots - 1;
    ring->prod.sync_type = RTE_RING_SYNC_ST;
    ring->cons.sync_type = RTE_RING_SYNC_ST;
}

enum shm_status shm_ring_create(struct shm_op *op, const struct shm_handle *object, uint32_t slots,
                                struct shm_ring *out)
{
    struct shm_want want = shm_want_lasting(shm_ring_bytes(slots), op->place);
    struct shm_block *block = shm_block_take(op, want, SHM_BLOCK_RING);
    if (!block)
        return shm_fault(op);
    shm_ring_init(shm_block_payload(block), slots);
    shm_store(&block->nbytes, slots);
    shm_store(&block->link, 0);
    shm_txn_set(op, &block->self, &block->owner, shm_contents_owner(object));
    *out = (struct shm_ring){block, shm_block_payload(block), slots};
    return SHM_OK;
}
