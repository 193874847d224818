/* Who refers to a block besides its owner: one cell for each peek, feed read or surviving view.
 * When the cells in a block's header run out, more come from a chain of blocks called extensions.
 * The chain stays with the block until that returns to the heap. */
#pragma once

#include <shm/op.h>

#define SHM_EXTENSION_BYTES 2048
#define SHM_EXTENSION_CELLS ((SHM_EXTENSION_BYTES - SHM_BODY_OFFSET) / sizeof(shm_cell))
#define SHM_MAX_EXTENSIONS 32
#define SHM_MAX_HOLDERS (SHM_INLINE_CELLS + SHM_MAX_EXTENSIONS * SHM_EXTENSION_CELLS)

/* Steps through a block's cells, one run at a time. */
struct shm_cells {
    struct shm_block *block; /* in which the run lies */
    shm_cell *cells;
    uint32_t count;
    uint32_t extensions;
};

static inline struct shm_cells shm_cells_first(struct shm_block *block)
{
    return (struct shm_cells){.block = block, .cells = block->cells, .count = SHM_INLINE_CELLS};
}

/* False at the end, with op->fault SHM_OK, or where the chain cannot be followed. */
bool shm_cells_next(struct shm_op *op, struct shm_cells *run);

/* Whether a cell is set without one of the `ignored` flags, or the chain cannot be followed. */
bool shm_any_cell_set(struct shm_op *op, struct shm_block *block, uint16_t ignored);

/* The same, among the block's own cells alone. */
static inline bool shm_inline_cell_set(const struct shm_block *block, uint16_t ignored)
{
    unsigned found = 0;
#pragma GCC unroll 16
    for (int i = 0; i < SHM_INLINE_CELLS; i++) {
        /* [idle] acquire: pairs with shm_cell_release(). */
        uint16_t cell = atomic_load_explicit(&block->cells[i], memory_order_acquire);
        found |= cell & ignored ? 0 : cell;
    }
    return found;
}

/* Relaxed: the release of the owner, or of its lock, publishes the flag with the cells. */
static inline bool shm_block_was_held(const struct shm_block *block)
{
    return RARELY(atomic_load_explicit(&block->held, memory_order_relaxed));
}

static inline bool shm_block_is_idle(struct shm_op *op, struct shm_block *block)
{
    /* [idle] acquire: pairs with shm_block_release(). The owner is read first, because cells are
     * set only while there is one. */
    return shm_load_acquire(&block->owner) == 0 &&
           !(shm_block_was_held(block) && shm_any_cell_set(op, block, 0));
}

static inline bool shm_block_has_readers(struct shm_op *op, struct shm_block *block)
{
    return shm_block_was_held(block) && shm_any_cell_set(op, block, SHM_CELL_VIEW);
}

/* Ensures `count` free cells. The caller may write the block, and holds a lane with no step in its
 * journal yet. */
enum shm_status shm_holders_reserve(struct shm_op *op, struct shm_block *block, uint32_t count);

/* Sets a reserved cell to our slot plus `flags`. The journal does not undo this, so call it only
 * when the update can no longer fail. NULL only if the block is damaged. */
shm_cell *shm_holders_add(struct shm_op *op, struct shm_block *block, uint16_t flags);

/* Reserves and sets a cell for a view of a block that we own, outside any update. */
enum shm_status shm_holders_add_view(struct shm_op *op, struct shm_block *block, shm_cell **out);

/* The cell is a free one of the block's. */
static inline void shm_cell_set(uint32_t client, struct shm_block *block, shm_cell *cell,
                                uint16_t flags)
{
    /* Relaxed: the release of the owner, or of its lock, publishes these. */
    atomic_store_explicit(&block->held, 1, memory_order_relaxed);
    atomic_store_explicit(cell, (uint16_t)(shm_client_slot(client) | flags), memory_order_relaxed);
    SHM_CRASH_POINT("holder.added");
}

static inline void shm_cell_release(shm_cell *cell)
{
    /* [idle] release: as in shm_block_release(). */
    atomic_store_explicit(cell, 0, memory_order_release);
}
