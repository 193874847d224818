/* A cache has a text that describes its contents. A client binds to the cache to say that it relies
 * on that text.
 *
 * A client that agrees with the text joins `bound` without the lock, because every new worker does
 * so before its first read. One that replaces the text sets `replacing`, and then looks at `bound`.
 * So either it sees the newcomer and gives up, or the newcomer sees the flag and takes the lock. */
#include "body.h"

#include <string.h>

struct shm_contents shm_cache_contents(const struct shm_handle *cache)
{
    struct shm_contents contents;
    for (size_t i = 0; i < SHM_CONTENTS_WORDS; i++)
        memcpy(contents.text + i * sizeof(shm_word),
               &(uint64_t){shm_load(&shm_cache_body(cache)->contents[i])}, sizeof(shm_word));
    contents.text[TSTAGE_MAX_NAME] = '\0';
    return shm_name_problem(contents.text, TSTAGE_MAX_NAME) ? (struct shm_contents){""} : contents;
}

static bool holds(const struct shm_handle *cache, const struct shm_contents *contents)
{
    return strcmp(shm_cache_contents(cache).text, contents->text) == 0;
}

static bool join_unlocked(const struct shm_handle *cache, uint32_t slot,
                          const struct shm_contents *contents)
{
    struct shm_cache *body = shm_cache_body(cache);
    if (!holds(cache, contents) || shm_is_destroyed(cache))
        return false;
    if (shm_set_has(&body->bound, slot))
        return true;
    /* [bound] pairs with replace(). */
    shm_set_add(&body->bound, slot);
    if (!shm_load_in_order(&body->replacing) && holds(cache, contents))
        return true;
    shm_set_remove(&body->bound, slot);
    return false;
}

static uint32_t another_bound_client(const struct shm_handle *cache, uint32_t client)
{
    for (uint32_t word = 0; word < SHM_SLOTS / 64; word++) {
        SHM_EACH_COMPONENT (bit, shm_load_in_order(&shm_cache_body(cache)->bound.words[word])) {
            uint32_t id = (uint32_t)shm_load(&cache->root->slots[word * UINT64_C(64) + bit].id);
            if (id && id != client)
                return id;
        }
    }
    return 0;
}

/* A death leaves the flag set, which only sends the next client through the lock. */
static enum shm_status replace(struct shm_op *op, const struct shm_handle *cache,
                               const struct shm_contents *contents, uint32_t *rival)
{
    struct shm_cache *body = shm_cache_body(cache);
    /* [bound] pairs with join_unlocked(). */
    atomic_store(&body->replacing.bits, 1);
    *rival = another_bound_client(cache, op->space->client);
    if (*rival)
        return SHM_OK;
    for (size_t i = 0; i < SHM_CONTENTS_WORDS; i++) {
        uint64_t word;
        memcpy(&word, contents->text + i * sizeof(word), sizeof(word));
        shm_object_set(op, cache, &body->contents[i], word);
    }
    return shm_txn_end(op, shm_cache_start_afresh(op, cache));
}

enum shm_status shm_cache_bind(struct shm_op *op, const struct shm_handle *cache,
                               const struct shm_contents *contents, uint32_t *rival,
                               struct shm_contents *rival_contents)
{
    struct shm_cache *body = shm_cache_body(cache);
    uint32_t slot = shm_client_slot(op->space->client);
    *rival = 0;
    if (join_unlocked(cache, slot, contents))
        return SHM_OK;
    enum shm_status status = shm_update_begin(op, cache, &body->object.in);
    if (status != SHM_OK)
        return status;
    *rival_contents = shm_cache_contents(cache);
    if (!holds(cache, contents))
        status = replace(op, cache, contents, rival);
    shm_store_release(&body->replacing, 0);
    if (status == SHM_OK && !*rival)
        shm_set_add(&body->bound, slot);
    return shm_cache_end_update(op, cache, status);
}
