/* Allocation: recycle an idle block of our lane, or else cut a new one from a region's heap. */
#pragma once

#include <shm/op.h>

/* A block that has `bytes` after SHM_PAYLOAD_OFFSET. */
struct shm_want shm_want_payload(uint64_t bytes, uint32_t place);
struct shm_want shm_want_lasting(uint64_t bytes, uint32_t place);
struct shm_want shm_want_cached(uint64_t bytes, uint32_t place);

/* Makes a block ours. The caller holds a lane, with no step in its journal yet, and shm_txn_end()
 * lets go of the block unless the transaction gave it away. NULL sets op->fault. */
struct shm_block *shm_block_take(struct shm_op *op, struct shm_want want, enum shm_block_kind kind);

/* Makes a block ours, outside any update, until shm_block_release(). */
enum shm_status shm_block_alloc(struct shm_op *op, struct shm_want want, struct shm_block **out);

/* The same for a tensor in plain host memory, if the next block of our lane is idle and fits. NULL
 * means that nothing has changed. It is to shm_block_alloc() what queue_one.h is to tables.h. */
struct shm_block *shm_block_reuse(struct shm_space *space, uint64_t nbytes);

static inline void shm_block_release(struct shm_block *block)
{
    /* [idle] release: our use of the block ends before shm_block_is_idle() lets it be reused. */
    shm_store_release(&block->owner, 0);
    SHM_CRASH_POINT("block.released");
}
