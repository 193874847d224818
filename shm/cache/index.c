/* The index. A key's hash picks a shard, and linear probing a slot in that. A shard that is three
 * quarters full is copied to a new one, which then takes its place by one store. Shards keep that
 * copy short: it is 40,000 slots in a cache of ten million. */
#include "body.h"

#include <shm/alloc.h>

#include <string.h>

#define DIRECTORY_BYTES (SHM_SHARDS * sizeof(shm_word))
#define FEWEST_SLOTS 16

static uint64_t shard_number(uint64_t hash)
{
    return (hash >> 56) % SHM_SHARDS;
}

static uint64_t slot_count(const struct shm_cache_block *shard)
{
    return shard->bytes / sizeof(struct shm_index_slot);
}

static struct shm_index_slot *slot_at(const struct shm_cache_block *shard, uint64_t position)
{
    return (struct shm_index_slot *)shm_block_payload(shard->block) +
           (position & (slot_count(shard) - 1));
}

static shm_word *filled_of(const struct shm_cache_block *shard)
{
    return &((struct shm_shard *)shm_block_body(shard->block))->filled;
}

shm_word *shm_directory_at(struct shm_op *op, shm_ref ref, struct shm_block **block)
{
    struct shm_cache_block directory;
    enum shm_status status = shm_cache_block_at(op, ref, SHM_BLOCK_DIRECTORY, &directory);
    op->fault = status == SHM_OK && directory.bytes != DIRECTORY_BYTES ? SHM_DAMAGED : status;
    if (op->fault != SHM_OK)
        return NULL;
    *block = directory.block;
    return shm_block_payload(directory.block);
}

enum shm_status shm_shard_at(struct shm_op *op, shm_ref ref, struct shm_cache_block *shard)
{
    enum shm_status status = shm_cache_block_at(op, ref, SHM_BLOCK_SHARD, shard);
    if (status != SHM_OK)
        return status;
    return slot_count(shard) >= FEWEST_SLOTS && !(shard->bytes & (shard->bytes - 1))
               ? SHM_OK
               : shm_damaged(op);
}

static enum shm_status search(struct shm_op *op, const struct shm_handle *cache,
                              const struct shm_key *key, struct shm_found *found,
                              struct shm_entry_view *entry)
{
    for (uint64_t probes = 0; probes < slot_count(&found->shard); probes++) {
        found->slot = slot_at(&found->shard, key->hash + probes);
        /* [published] acquire: pairs with shm_txn_publish(), and shows the hash and the entry. */
        shm_ref ref = shm_load_acquire(&found->slot->entry);
        if (!ref)
            return SHM_OK;
        if (ref == SHM_TOMBSTONE || shm_load(&found->slot->hash) != key->hash)
            continue;
        struct shm_key stored;
        enum shm_status status = shm_entry_at(op, ref, entry, &stored);
        if (status != SHM_OK)
            return status;
        if (stored.size == key->size &&
            (key->size == 0 || memcmp(stored.bytes, key->bytes, key->size) == 0)) {
            found->ref = ref;
            return shm_entry_read(op, cache, ref, key->size, entry);
        }
    }
    return shm_damaged(op);
}

enum shm_status shm_index_find(struct shm_op *op, const struct shm_handle *cache,
                               const struct shm_key *key, struct shm_found *found,
                               struct shm_entry_view *entry)
{
    *found = (struct shm_found){0};
    struct shm_block *directory;
    /* [published] acquire, here and for the shard. */
    shm_ref ref = shm_load_acquire(&shm_cache_body(cache)->directory);
    const shm_word *shards = ref ? shm_directory_at(op, ref, &directory) : NULL;
    if (!shards)
        return ref ? shm_fault(op) : SHM_OK;
    ref = shm_load_acquire(&shards[shard_number(key->hash)]);
    if (!ref)
        return SHM_OK;
    enum shm_status status = shm_shard_at(op, ref, &found->shard);
    return status == SHM_OK ? search(op, cache, key, found, entry) : status;
}

/* Takes a zeroed block, and gives it to the cache. NULL sets op->fault. */
static struct shm_block *take_zeroed(struct shm_op *op, const struct shm_handle *cache,
                                     uint64_t bytes, enum shm_block_kind kind)
{
    struct shm_block *block = shm_block_take(op, shm_want_cached(bytes, op->place), kind);
    if (block) {
        memset(shm_block_payload(block), 0, bytes);
        shm_store(&block->nbytes, bytes);
        shm_txn_set(op, &block->self, &block->owner, shm_contents_owner(cache));
    }
    return block;
}

static enum shm_status add_directory(struct shm_op *op, const struct shm_handle *cache)
{
    const struct shm_block *block = take_zeroed(op, cache, DIRECTORY_BYTES, SHM_BLOCK_DIRECTORY);
    if (!block)
        return shm_fault(op);
    shm_txn_publish(op, &cache->block->self, &shm_cache_body(cache)->directory,
                    shm_block_ref(block));
    return shm_txn_end(op, SHM_OK);
}

static struct shm_index_slot *empty_slot(const struct shm_cache_block *shard, uint64_t hash)
{
    for (uint64_t end = hash + slot_count(shard) - 1; hash != end; hash++)
        if (!shm_load(&slot_at(shard, hash)->entry))
            break;
    return slot_at(shard, hash);
}

/* The new shard is at most half full. It has no tombstones, so it need not be larger than the
 * old. */
static enum shm_status replace_shard(struct shm_op *op, const struct shm_handle *cache,
                                     uint64_t hash, struct shm_cache_block *shard)
{
    struct shm_block *directory;
    shm_word *shards =
        shm_directory_at(op, shm_load(&shm_cache_body(cache)->directory), &directory);
    if (!shards)
        return shm_fault(op);
    struct shm_cache_block old = *shard;
    uint64_t entries = 0, slots = FEWEST_SLOTS;
    for (uint64_t i = 0; i < slot_count(&old); i++)
        entries += shm_load(&slot_at(&old, i)->entry) > SHM_TOMBSTONE;
    while (slots < 2 * entries)
        slots *= 2;

    shard->bytes = slots * sizeof(struct shm_index_slot);
    shard->block = take_zeroed(op, cache, shard->bytes, SHM_BLOCK_SHARD);
    if (!shard->block)
        return shm_fault(op);
    shm_store(filled_of(shard), entries);
    for (uint64_t i = 0; i < slot_count(&old); i++) {
        const struct shm_index_slot *from = slot_at(&old, i);
        if (shm_load(&from->entry) <= SHM_TOMBSTONE)
            continue;
        struct shm_index_slot *to = empty_slot(shard, shm_load(&from->hash));
        shm_store(&to->hash, shm_load(&from->hash));
        shm_store(&to->entry, shm_load(&from->entry));
    }
    if (old.block)
        shm_garbage_add(op, cache, shm_block_ref(old.block), old.block);
    SHM_CRASH_POINT("cache.shard-copied");
    shm_txn_publish(op, &directory->self, &shards[shard_number(hash)], shm_block_ref(shard->block));
    return shm_txn_end(op, SHM_OK);
}

enum shm_status shm_index_reserve(struct shm_op *op, const struct shm_handle *cache,
                                  const struct shm_key *key, struct shm_found *found)
{
    if (found->slot && 4 * shm_load(filled_of(&found->shard)) < 3 * slot_count(&found->shard))
        return SHM_OK;
    enum shm_status status =
        shm_load(&shm_cache_body(cache)->directory) ? SHM_OK : add_directory(op, cache);
    if (status == SHM_OK)
        status = replace_shard(op, cache, key->hash, &found->shard);
    if (status == SHM_OK)
        found->slot = empty_slot(&found->shard, key->hash);
    return status;
}

void shm_index_add(struct shm_op *op, const struct shm_found *found, uint64_t hash, shm_ref entry)
{
    const shm_word *anchor = &found->shard.block->self;
    shm_store(&found->slot->hash, hash);
    shm_txn_add(op, anchor, filled_of(&found->shard), 1);
    shm_txn_publish(op, anchor, &found->slot->entry, entry);
}
