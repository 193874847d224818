#include <shm/alloc.h>
#include <shm/holders.h>
#include <shm/txn.h>

bool shm_cells_next(struct shm_op *op, struct shm_cells *run)
{
    op->fault = SHM_OK;
    shm_ref ref = shm_load_acquire(&run->block->more_cells);
    if (!ref)
        return false;
    if (run->extensions == SHM_MAX_EXTENSIONS) {
        shm_damaged(op);
        return false;
    }
    struct shm_block *extension = shm_block_spanning(op, ref, SHM_EXTENSION_BYTES);
    if (!extension)
        return false;
    /* An extension names the block before it, so that corrupt links cannot make many blocks share
     * one chain. */
    if (shm_load(&extension->link) != shm_block_ref(run->block) ||
        shm_block_kind(extension) != SHM_BLOCK_CELLS) {
        shm_damaged(op);
        return false;
    }
    *run = (struct shm_cells){extension, shm_block_body(extension), SHM_EXTENSION_CELLS,
                              run->extensions + 1};
    return true;
}

static uint16_t cell_value(const shm_cell *cell)
{
    /* [idle] acquire: pairs with shm_cell_release(). */
    return atomic_load_explicit(cell, memory_order_acquire);
}

SLOW_PATH bool shm_any_cell_set(struct shm_op *op, struct shm_block *block, uint16_t ignored)
{
    struct shm_cells run = shm_cells_first(block);
    do {
        for (uint32_t i = 0; i < run.count; i++) {
            uint16_t cell = cell_value(&run.cells[i]);
            if (cell && !(cell & ignored))
                return true;
        }
        if (!shm_load(&run.block->more_cells))
            return false;
    } while (shm_cells_next(op, &run));
    return op->fault != SHM_OK;
}

static enum shm_status extend(struct shm_op *op, struct shm_block *last)
{
    struct shm_want want = shm_want_payload(SHM_EXTENSION_BYTES - SHM_PAYLOAD_OFFSET, op->place);
    want.unextended = true;
    struct shm_block *extension = shm_block_take(op, want, SHM_BLOCK_CELLS);
    if (!extension)
        return shm_fault(op);
    shm_cell *cells = shm_block_body(extension);
    for (uint32_t i = 0; i < SHM_EXTENSION_CELLS; i++)
        atomic_store_explicit(&cells[i], 0, memory_order_relaxed);
    shm_store(&extension->link, shm_block_ref(last));
    shm_txn_set(op, &extension->self, &extension->owner, SHM_OWNER_BLOCK);
    shm_txn_set(op, &last->self, &last->more_cells, shm_block_ref(extension));
    return shm_txn_end(op, SHM_OK);
}

SLOW_PATH enum shm_status shm_holders_reserve(struct shm_op *op, struct shm_block *block,
                                              uint32_t count)
{
    struct shm_cells run = shm_cells_first(block);
    for (;;) {
        for (uint32_t i = 0; i < run.count && count > 0; i++)
            count -= cell_value(&run.cells[i]) == 0;
        if (count == 0)
            return SHM_OK;
        if (!shm_load(&run.block->more_cells)) {
            if (run.extensions == SHM_MAX_EXTENSIONS)
                return shm_crowded(op, SHM_MAX_HOLDERS, "holders of one tensor");
            enum shm_status status = extend(op, run.block);
            if (status != SHM_OK)
                return status;
        }
        if (!shm_cells_next(op, &run))
            return shm_fault(op);
    }
}

shm_cell *shm_holders_add(struct shm_op *op, struct shm_block *block, uint16_t flags)
{
    struct shm_cells run = shm_cells_first(block);
    do {
        for (uint32_t i = 0; i < run.count; i++) {
            if (cell_value(&run.cells[i]) == 0) {
                shm_cell_set(op->space->client, block, &run.cells[i], flags);
                return &run.cells[i];
            }
        }
    } while (shm_cells_next(op, &run));
    shm_damaged(op);
    return NULL;
}

SLOW_PATH enum shm_status shm_holders_add_view(struct shm_op *op, struct shm_block *block,
                                               shm_cell **out)
{
    enum shm_status status = shm_lane_enter(op);
    if (status != SHM_OK)
        return status;
    status = shm_holders_reserve(op, block, 1);
    shm_lane_leave(op);
    if (status != SHM_OK)
        return status;
    *out = shm_holders_add(op, block, SHM_CELL_VIEW);
    return *out ? SHM_OK : shm_fault(op);
}
