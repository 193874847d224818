/* The actor's commands for a cache. The entry for a number is filled with that number. */
#include "actor.h"

#include <inttypes.h>
#include <sys/wait.h>

#define KEYS 16
#define LARGE_WORDS (SHM_PACKED_ENTRY_BYTES / 8)
#define HUGE_WORDS (96 << 10)

static tstage_object *cache;

/* The top byte of a hash picks the shard. These keys all have one, so a few make it grow. */
static const uint64_t *key_of(int64_t number)
{
    static uint64_t keys[KEYS];
    uint64_t *key = &keys[number % KEYS];
    for (*key = (uint64_t)number << 32; shm_key_of(key, sizeof(*key)).hash >> 56;)
        ++*key;
    return key;
}

#define KEY(number) key_of(number), sizeof(uint64_t)

static int put(int64_t words)
{
    tstage_tensor *value;
    enum tstage_cache_outcome outcome;
    must(tstage_tensor_wrap(client, &(struct tstage_spec){TSTAGE_INT64, 1, {words}}, &step.number,
                            (int64_t[]){0}, &value));
    must(tstage_cache_put(cache, KEY(step.number), (tstage_tensor *[]){value, value}, 2, WAIT_NS,
                          &outcome));
    tstage_tensor_release(value);
    return outcome == TSTAGE_CACHE_FULL ? TSTAGE_RESOURCE_EXHAUSTED : TSTAGE_OK;
}

static int show(void)
{
    for (int64_t number = 0; number < KEYS; number++) {
        bool found;
        must(tstage_cache_get(cache, KEY(number), step.tensors, 2, &found));
        if (!found)
            continue;
        if (stamp() != number)
            return TSTAGE_DATA_LOSS;
        dprintf(STDOUT_FILENO, "shown %" PRId64 "\n", number);
        release_tensors();
    }
    return TSTAGE_OK;
}

static int show_in_child(void)
{
    int status = -1;
    pid_t child = fork();
    if (child == 0) {
        must(show());
        _exit(EXIT_SUCCESS);
    }
    waitpid(child, &status, 0);
    return status == 0 ? TSTAGE_OK : TSTAGE_FAILED_PRECONDITION;
}

int cache_command(void)
{
    bool found = false;
    if (!cache)
        must(tstage_cache_open(client, "cache",
                               &TSTAGE_OBJECT_OPTS(.components = components, .component_count = 2),
                               &cache));
    if (is("cache-put") || is("cache-put-large") || is("cache-put-huge"))
        return put(is("cache-put") ? 4 : is("cache-put-large") ? LARGE_WORDS : HUGE_WORDS);
    if (is("cache-get")) {
        must(tstage_cache_get(cache, KEY(step.number), step.tensors, 2, &found));
        return found ? TSTAGE_OK : TSTAGE_NOT_FOUND;
    }
    if (is("cache-claim"))
        return tstage_cache_get_or_claim(cache, KEY(step.number), step.tensors, 2, TSTAGE_FOREVER,
                                         &found);
    if (is("cache-discard"))
        return tstage_cache_discard(cache, KEY(step.number), WAIT_NS, NULL);
    if (is("cache-clear"))
        return tstage_object_clear(cache, WAIT_NS);
    if (is("cache-bind"))
        return tstage_cache_bind(cache, (char[]){(char)('0' + step.number), '\0'}, WAIT_NS);
    if (is("cache-destroy"))
        return tstage_object_destroy(cache);
    if (is("cache-show-in-child"))
        return show_in_child();
    return is("cache-show") ? show() : TSTAGE_INVALID_ARGUMENT;
}
