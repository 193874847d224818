/* A cache's part of the check. Parts 0 to 255 are the shards, where the position is a slot. The
 * later parts are the chains, where it is a reference. A reference stays valid only while nothing
 * is updated. The chains are needed only for sums, so a disturbed check leaves them out. */
#include "body.h"

enum {
    SLABS = SHM_SHARDS,
    GARBAGE,
    OLDER_GARBAGE,
    PARTS
};

static bool check_entry(struct shm_tally *tally, shm_ref ref)
{
    const struct shm_handle *cache = tally->object;
    struct shm_entry_view entry;
    struct shm_found found;
    struct shm_key key;
    if (!shm_expect(tally,
                    shm_entry_at(tally->op, ref, &entry, &key) == SHM_OK &&
                        key.size <= TSTAGE_MAX_KEY,
                    "an entry is malformed", ref))
        return false;
    key = shm_key_of(key.bytes, key.size);
    if (!shm_expect(tally,
                    shm_index_find(tally->op, cache, &key, &found, &entry) == SHM_OK &&
                        found.ref == ref,
                    "an entry is malformed, or not where its key leads", ref) ||
        !shm_expect_owned(tally, entry.slab, ref))
        return false;
    const struct shm_slab *slab = shm_block_body(entry.slab);
    uint64_t offset = (uint64_t)(entry.start - (char *)shm_block_payload(entry.slab));
    bool sound =
        shm_load(&slab->evicted_up_to) <= offset && offset + entry.bytes <= shm_load(&slab->used);
    for (uint32_t i = 0; i < cache->definition.component_count; i++)
        sound &= shm_specs_agree(&entry.parts[i].spec, &cache->definition.components[i]);
    tally->steps -= 1 + key.size / SHM_UNIT;
    tally->sums.tuples++;
    tally->sums.bytes += entry.bytes + SHM_INDEX_BYTES;
    return shm_expect(tally, sound, "an entry does not fit its slab or the definition", ref);
}

/* `seen` counts the shard's filled slots in its `blocks`. */
static bool check_shard(struct shm_tally *tally, shm_ref ref, struct shm_sums *seen)
{
    struct shm_cache_block shard = {0};
    if (!shm_expect(tally, shm_shard_at(tally->op, ref, &shard) == SHM_OK, "a shard is malformed",
                    ref) ||
        !shm_expect_owned(tally, shard.block, ref))
        return false;
    const struct shm_index_slot *slots = shm_block_payload(shard.block);
    seen->blocks = tally->position ? seen->blocks : 0;
    for (; tally->position < shard.bytes / sizeof(*slots); tally->position++) {
        shm_ref entry = shm_load(&slots[tally->position].entry);
        if (tally->steps <= 0 || (entry > SHM_TOMBSTONE && !check_entry(tally, entry)))
            return false;
        seen->blocks += entry != 0;
    }
    tally->sums.blocks++;
    const struct shm_shard *body = shm_block_body(shard.block);
    return shm_expect(tally, tally->disturbed || seen->blocks == shm_load(&body->filled),
                      "a shard miscounts its slots", ref);
}

/* `seen` counts the slabs' entries in its `tuples`. */
static bool check_chained(struct shm_tally *tally, struct shm_block *block, struct shm_sums *seen)
{
    const struct shm_cache *body = shm_cache_body(tally->object);
    shm_ref ref = shm_block_ref(block);
    if (tally->part == SLABS) {
        const struct shm_block *older = shm_block_at(tally->op, shm_load(&block->link));
        uint64_t entries = shm_load(&((struct shm_slab *)shm_block_body(block))->entries);
        seen->tuples += entries;
        return shm_expect(tally,
                          entries > 0 && shm_block_kind(block) == SHM_BLOCK_SLAB &&
                              shm_load(older ? &older->newer_slab : &body->oldest_slab) == ref,
                          "its chain of slabs is broken", ref);
    }
    const shm_word *shards = shm_block_kind(block) == SHM_BLOCK_DIRECTORY
                                 ? shm_directory_at(tally->op, ref, &block)
                                 : NULL;
    for (uint32_t i = 0; shards && i < SHM_SHARDS; i++)
        tally->sums.blocks += shm_load(&shards[i]) != 0;
    return true;
}

static bool check_chain(struct shm_tally *tally, const shm_word *first, struct shm_sums *seen)
{
    for (tally->position = tally->position ? tally->position : shm_load(first); tally->position;) {
        struct shm_block *block = shm_block_at(tally->op, tally->position);
        if (tally->steps <= 0 || !shm_expect_owned(tally, block, tally->position) ||
            !check_chained(tally, block, seen))
            return false;
        tally->sums.blocks++;
        tally->position = shm_load(&block->link);
    }
    return true;
}

static bool has_part(const struct shm_handle *cache, uint32_t slot)
{
    return shm_load_acquire(shm_cache_pins(cache, slot)) ||
           shm_set_has(&shm_cache_body(cache)->bound, slot);
}

/* Each is read again, in case its client let go and left between the two loads. */
static bool check_clients(struct shm_tally *tally)
{
    const struct shm_handle *cache = tally->object;
    bool sound = true;
    for (uint32_t slot = 0; slot < SHM_SLOTS; slot++)
        sound &= !has_part(cache, slot) || shm_load_acquire(&cache->root->slots[slot].id) ||
                 !has_part(cache, slot);
    for (uint32_t i = 0; i < SHM_CLAIMS; i++) {
        const shm_word *word = &shm_cache_body(cache)->claims[i];
        uint64_t claim = shm_load_acquire(word);
        sound &= !claim || shm_client_is_known(cache->root, claim & SHM_CLIENT_MASK) ||
                 shm_load(word) != claim;
    }
    tally->steps -= SHM_SLOTS / 16;
    return shm_expect(tally, sound, "it is pinned, claimed or bound by a client that is gone",
                      cache->ref);
}

bool shm_cache_check(struct shm_tally *tally)
{
    const struct shm_cache *body = shm_cache_body(tally->object);
    struct shm_sums *seen = tally->scratch;
    shm_ref ref = shm_load(&body->directory);
    struct shm_block *directory = NULL;
    const shm_word *shards = ref ? shm_directory_at(tally->op, ref, &directory) : NULL;
    if (ref && !shm_expect_owned(tally, directory, ref))
        return false;
    for (; tally->part < SHM_SHARDS; tally->part++, tally->position = 0) {
        seen->tuples = 0;
        if (shards && shm_load(&shards[tally->part]) &&
            !check_shard(tally, shm_load(&shards[tally->part]), seen))
            return false;
    }

    const shm_word *chains[] = {&body->newest_slab, &body->garbage, &body->older_garbage};
    for (; tally->part < PARTS && !tally->disturbed; tally->part++)
        if (!check_chain(tally, chains[tally->part - SLABS], seen))
            return false;
    tally->sums.blocks += ref != 0;
    return check_clients(tally) &&
           shm_expect(tally, tally->disturbed || seen->tuples == tally->sums.tuples,
                      "its slabs miscount their entries", tally->object->ref);
}
