/* When what a cache has dropped may be freed. This is sleepable RCU, with the counts in shared
 * memory.
 *
 * Time passes in epochs. Each client has a word that counts its pins: those made in an even epoch
 * in the lower half, and the others in the upper. Garbage waits for its epoch to end, and then for
 * that half of every word to be 0. The next epoch does not end until that garbage is gone, so two
 * halves are enough. The broker clears the word of a client that has died. */
#include "body.h"

#define PINS_IN_A_LINE (SHM_LINE / sizeof(shm_word))
#define PIN_LINES (SHM_SLOTS / PINS_IN_A_LINE)

/* Neighbouring slots are on different cache lines. */
shm_word *shm_cache_pins(const struct shm_handle *cache, uint32_t slot)
{
    return &shm_cache_body(cache)->pins[slot % PIN_LINES * PINS_IN_A_LINE + slot / PIN_LINES];
}

static uint64_t unit_of(uint64_t epoch)
{
    return UINT64_C(1) << epoch % 2 * 32;
}

enum shm_status shm_cache_pin(struct shm_op *op, const struct shm_handle *cache,
                              struct shm_pin *pin)
{
    const shm_word *epoch = &shm_cache_body(cache)->epoch;
    if (RARELY(shm_load(&cache->root->damaged)))
        return shm_damaged(op);
    pin->count = shm_cache_pins(cache, shm_client_slot(op->space->client));
    for (;;) {
        pin->unit = unit_of(shm_load(epoch));
        /* [pin] Either whoever frees sees this count, or we see the epoch's end or the destroy. */
        shm_fetch_add(pin->count, pin->unit);
        SHM_CRASH_POINT("cache.pinned");
        bool destroyed = shm_load_in_order(&cache->shared->destroyed) != 0;
        if (USUALLY(unit_of(shm_load_in_order(epoch)) == pin->unit && !destroyed))
            return SHM_OK;
        shm_pin_release(*pin);
        if (destroyed)
            return SHM_DESTROYED;
    }
}

/* The slot of a client that has any of these bits in its count, or SHM_SLOTS. */
static uint32_t find_pin(const struct shm_handle *cache, uint64_t bits)
{
    for (uint32_t i = 0; i < SHM_SLOTS; i++)
        if (shm_load_in_order(&shm_cache_body(cache)->pins[i]) & bits)
            return i % PINS_IN_A_LINE * PIN_LINES + i / PINS_IN_A_LINE;
    return SHM_SLOTS;
}

bool shm_cache_is_pinned(struct shm_op *op, const struct shm_handle *cache)
{
    (void)op;
    return find_pin(cache, UINT64_MAX) < SHM_SLOTS;
}

static uint32_t last_epochs_reader(const struct shm_handle *cache)
{
    /* [pin] A read-modify-write, which orders the epoch's end before the loads of the counts. */
    uint64_t epoch = shm_fetch_add(&shm_cache_body(cache)->epoch, 0);
    return find_pin(cache, unit_of(epoch - 1) * UINT32_MAX);
}

void shm_garbage_add(struct shm_op *op, const struct shm_handle *cache, shm_ref first,
                     struct shm_block *last)
{
    shm_word *garbage = &shm_cache_body(cache)->garbage;
    shm_txn_set(op, &last->self, &last->link, shm_load(garbage));
    shm_object_set(op, cache, garbage, first);
}

/* A reader may pin the new epoch at once, so its beginning cannot be undone. */
static void end_epoch(struct shm_op *op, const struct shm_handle *cache)
{
    struct shm_cache *body = shm_cache_body(cache);
    shm_object_set(op, cache, &body->older_garbage, shm_load(&body->garbage));
    shm_object_set(op, cache, &body->garbage, 0);
    shm_txn_publish(op, &cache->block->self, &body->epoch, shm_load(&body->epoch) + 1);
    shm_txn_end(op, SHM_OK);
}

/* Frees the block that `from` refers to, and makes `from` refer to what that block links to. */
static enum shm_status free_block(struct shm_op *op, const struct shm_handle *cache,
                                  const shm_word *anchor, shm_word *from, bool linked)
{
    struct shm_block *block = shm_block_at(op, shm_load(from));
    if (!block)
        return shm_fault(op);
    if (shm_load(&block->owner) != shm_contents_owner(cache))
        return shm_damaged(op);
    shm_txn_set(op, anchor, from, linked ? shm_load(&block->link) : 0);
    shm_txn_dispose(op, block);
    return shm_txn_end(op, SHM_OK);
}

/* A directory among the garbage still owns its shards, which go first. */
static enum shm_status free_first(struct shm_op *op, const struct shm_handle *cache,
                                  int64_t *budget)
{
    shm_word *list = &shm_cache_body(cache)->older_garbage;
    struct shm_block *block = shm_block_at(op, shm_load(list));
    if (block && shm_block_kind(block) == SHM_BLOCK_DIRECTORY) {
        shm_word *shards = shm_directory_at(op, shm_load(list), &block);
        enum shm_status status = op->fault;
        for (uint32_t i = 0; i < SHM_SHARDS && status == SHM_OK; i++)
            if (shm_load(&shards[i]))
                status = free_block(op, cache, &block->self, &shards[i], false);
        if (status != SHM_OK)
            return status;
        *budget -= SHM_SHARDS;
    }
    --*budget;
    return free_block(op, cache, &cache->block->self, list, true);
}

enum shm_status shm_garbage_free(struct shm_op *op, const struct shm_handle *cache, int64_t *budget)
{
    const struct shm_cache *body = shm_cache_body(cache);
    while (shm_load(&body->older_garbage) || shm_load(&body->garbage)) {
        if (!shm_load(&body->older_garbage))
            end_epoch(op, cache);
        uint32_t reader = last_epochs_reader(cache);
        if (reader < SHM_SLOTS)
            return shm_refuse(op, SHM_WAIT, reader);
        while (shm_load(&body->older_garbage)) {
            enum shm_status status =
                *budget > 0 ? free_first(op, cache, budget) : shm_unfinished(op, 0);
            if (status != SHM_OK)
                return status;
        }
    }
    return SHM_OK;
}

/* Garbage that readers keep is left for a later call. */
enum shm_status shm_cache_tidy(struct shm_op *op, const struct shm_handle *cache, int64_t *budget)
{
    const struct shm_cache *body = shm_cache_body(cache);
    if (!shm_load(&body->older_garbage) && !shm_load(&body->garbage))
        return SHM_OK;
    enum shm_status status = shm_update_begin(op, cache, &cache->shared->in);
    if (status == SHM_OK)
        status = shm_update_end(op, &cache->shared->in, shm_garbage_free(op, cache, budget));
    return status == SHM_WAIT ? SHM_OK : status;
}
