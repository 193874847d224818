/* The storm's cache. An entry's first word is its id, from which follow its key and every other
 * word. So an entry that is mixed with another, even of the same key, shows. */
#include "storm.h"

#include <string.h>

#define KEYS 8192 /* enough to make every shard grow */
#define MOST_WORDS 2048
#define PATIENCE_NS 2000000

struct key {
    uint64_t number;
    char padding[40];
};

#define KEY(n) &(struct key){.number = (n)}, sizeof(uint64_t) + (n) % 41

static uint64_t word_of(uint64_t id, int part, int64_t index)
{
    return id + (uint64_t)(2 * index + part) * UINT64_C(0x9e3779b97f4a7c15);
}

/* One entry in 64 may be too large to be packed. */
static int64_t words_in(uint64_t id, int part)
{
    return 1 + (int64_t)((word_of(id, part, 1) >> 32) % (id / KEYS % 64 ? 32 : MOST_WORDS));
}

static uint64_t read_entry(tstage_tensor *entry[2], uint64_t key)
{
    uint64_t id = *(const uint64_t *)tstage_tensor_data(entry[0]);
    for (int part = 0; part < 2; part++) {
        const uint64_t *data = tstage_tensor_data(entry[part]);
        bool whole = tstage_tensor_spec(entry[part])->shape[0] == words_in(id, part);
        for (int64_t i = 0; whole && i < words_in(id, part); i++)
            whole = data[i] == word_of(id, part, i);
        if (!whole || id % KEYS != key)
            storm_fail("an entry is torn, or came under another's key");
    }
    return id;
}

static void put_entry(const struct worker *worker, uint64_t key)
{
    uint64_t words[2][MOST_WORDS], id = atomic_fetch_add(&ledger->next_id[CACHE], 1) * KEYS + key;
    tstage_tensor *entry[2];
    for (int part = 0; part < 2; part++) {
        struct tstage_spec spec = {TSTAGE_UINT64, 1, {words_in(id, part)}};
        for (int64_t i = 0; i < spec.shape[0]; i++)
            words[part][i] = word_of(id, part, i);
        must(tstage_tensor_wrap(worker->client, &spec, words[part], NULL, &entry[part]));
    }
    came(tstage_cache_put(worker->object, KEY(key), entry, 2, WAIT_NS, NULL));
    release(entry);
}

/* Nothing makes these workers sleep, and they would take the CPUs from all the others. */
static void rest_now_and_then(struct worker *worker)
{
    if (below(worker, 128) == 0)
        usleep(100);
}

bool fill_cache(struct worker *worker)
{
    tstage_tensor *entry[2];
    uint64_t key = below(worker, KEYS);
    bool found;
    rest_now_and_then(worker);
    if (below(worker, UINT64_C(4) * KEYS) == 0)
        return came(tstage_object_clear(worker->object, WAIT_NS));
    must(tstage_cache_get_or_claim(worker->object, KEY(key), entry, 2, PATIENCE_NS, &found));
    if (!found) {
        put_entry(worker, key);
        return true;
    }
    uint64_t id = read_entry(entry, key);
    if (below(worker, 2) == 0)
        came(tstage_cache_discard(worker->object, KEY(key), WAIT_NS, NULL));
    if (read_entry(entry, key) != id)
        storm_fail("an entry was reused under its reader");
    release(entry);
    return false;
}

/* It keeps some entries for many turns, in which they may be dropped. */
bool read_cache(struct worker *worker)
{
    tstage_tensor *entry[2];
    uint64_t key = below(worker, KEYS);
    bool found;
    rest_now_and_then(worker);
    must(tstage_cache_get(worker->object, KEY(key), entry, 2, &found));
    if (!found)
        return false;
    uint64_t id = read_entry(entry, key);
    if (below(worker, 256) != 0) {
        release(entry);
        return true;
    }
    if (worker->held[0] && read_entry(worker->held, worker->held_id % KEYS) != worker->held_id)
        storm_fail("an entry was reused under its reader");
    release(worker->held);
    memcpy(worker->held, entry, sizeof(entry));
    worker->held_id = id;
    return true;
}
