/* Caches, through the public library. */
#include "with_broker.h"

#include <shm/cache.h>

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (INT64_C(1) << 20)

static const struct tstage_spec components[] = {{TSTAGE_UINT8, 1, {-1}}, {.dtype = TSTAGE_INT64}};
static uint8_t source[4 * MIB];

static tstage_object *open_cache(tstage_client *by, uint64_t memory_limit)
{
    tstage_object *cache;
    MUST(tstage_cache_open(by, "c",
                           &TSTAGE_OBJECT_OPTS(.components = components, .component_count = 2,
                                               .memory_limit = memory_limit),
                           &cache));
    return cache;
}

/* An entry is `bytes` copies of the key's low byte, and the key. */
static enum tstage_cache_outcome put(tstage_object *cache, int64_t key, int64_t bytes)
{
    tstage_tensor *values[2];
    enum tstage_cache_outcome outcome;
    memset(source, (uint8_t)key, (size_t)bytes);
    MUST(tstage_tensor_wrap(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {bytes}}, source, NULL,
                            &values[0]));
    MUST(tstage_tensor_wrap(client, &scalar_spec, &key, NULL, &values[1]));
    MUST(tstage_cache_put(cache, &key, sizeof(key), values, 2, TSTAGE_FOREVER, &outcome));
    tstage_tensor_release(values[0]);
    tstage_tensor_release(values[1]);
    return outcome;
}

static bool is_whole(const tstage_tensor *tensor, int64_t key)
{
    const uint8_t *data = tstage_tensor_data(tensor);
    uint64_t bytes = tstage_tensor_nbytes(tensor);
    return (uintptr_t)data % 16 == 0 &&
           (bytes == 0 || (data[0] == (uint8_t)key && memcmp(data, data + 1, bytes - 1) == 0));
}

/* NULL for a miss. */
static tstage_tensor *get(tstage_object *cache, int64_t key)
{
    tstage_tensor *out[2];
    bool found;
    MUST(tstage_cache_get(cache, &key, sizeof(key), out, 2, &found));
    if (!found)
        return NULL;
    REQUIRE(tstage_tensor_readonly(out[0]) && is_whole(out[0], key) && value_of(out[1]) == key);
    return out[0];
}

/* -1 for a miss. */
static int64_t size_of(tstage_object *cache, int64_t key)
{
    tstage_tensor *tensor = get(cache, key);
    int64_t bytes = tensor ? (int64_t)tstage_tensor_nbytes(tensor) : -1;
    tstage_tensor_release(tensor);
    return bytes;
}

static struct tstage_cache_info info_of(tstage_object *cache)
{
    struct tstage_cache_info info = {.size = sizeof(info)};
    MUST(tstage_cache_info(cache, &info));
    return info;
}

static int64_t fill(tstage_object *cache, int64_t bytes)
{
    int64_t key = 0;
    while (put(cache, key, bytes) == TSTAGE_CACHE_STORED)
        key++;
    return key;
}

static int allocate(tstage_client *by, int64_t bytes)
{
    tstage_tensor *tensor = NULL;
    int status =
        tstage_tensor_alloc(by, &(struct tstage_spec){TSTAGE_UINT8, 1, {bytes}}, NULL, &tensor);
    tstage_tensor_release(tensor);
    return status;
}

static void a_cache_agrees_with_a_model_while_tensors_are_held(void)
{
    enum {
        KEYS = 12000,
        HELD = 4
    };
    static int64_t sizes[KEYS];
    memset(sizes, -1, sizeof(sizes));
    tstage_tensor *held[HELD] = {0};
    int64_t held_keys[HELD] = {0};
    uint64_t entries = 0, hits = 0, misses = 0;
    connect_to_new_broker();
    tstage_object *cache = open_cache(client, 0);
    for (int step = 1; step <= 150000; step++) {
        int64_t key = (int64_t)random_below(KEYS);
        uint64_t action = random_below(100);
        bool was_there = sizes[key] >= 0, found;
        if (step % 60000 == 0) {
            MUST(tstage_object_clear(cache, 0));
            memset(sizes, -1, sizeof(sizes));
            entries = hits = misses = 0;
        } else if (action < 45) {
            int64_t bytes = (int64_t)random_below(action < 2 ? 20000 : 300);
            REQUIRE(put(cache, key, bytes) ==
                    (was_there ? TSTAGE_CACHE_PRESENT : TSTAGE_CACHE_STORED));
            sizes[key] = was_there ? sizes[key] : bytes;
            entries += !was_there;
        } else if (action < 65) {
            MUST(tstage_cache_discard(cache, &key, sizeof(key), 0, &found));
            REQUIRE(found == was_there);
            sizes[key] = -1;
            entries -= was_there;
        } else {
            REQUIRE(size_of(cache, key) == sizes[key]);
            *(was_there ? &hits : &misses) += 1;
        }
        if (step % 1000 == 0) {
            uint64_t i = random_below(HELD);
            REQUIRE(!held[i] || is_whole(held[i], held_keys[i]));
            tstage_tensor_release(held[i]);
            held[i] = get(cache, held_keys[i] = key);
            *(held[i] ? &hits : &misses) += 1;
        }
        if (step % 15000 == 0)
            MUST(tstage_check(client, TSTAGE_FOREVER));
    }
    struct tstage_cache_info info = info_of(cache);
    CU_ASSERT(info.entries == entries && info.hits == hits && info.misses == misses && !info.full);
    for (int i = 0; i < HELD; i++)
        tstage_tensor_release(held[i]);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void keys_of_any_length_up_to_the_limit_are_distinct(void)
{
    static const char zeros[TSTAGE_MAX_KEY + 1];
    connect_to_new_broker();
    tstage_object *cache;
    MUST(tstage_cache_open(client, "c", OF_SCALARS(), &cache));
    const size_t sizes[] = {0, 1, 7, 8, 9, 8000, 9000, TSTAGE_MAX_KEY};
    tstage_tensor *tensor;
    bool found;
    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        tensor = scalar_of(client, (int64_t)sizes[i]);
        MUST(tstage_cache_put(cache, zeros, sizes[i], &tensor, 1, 0, NULL));
        CU_ASSERT(!tstage_tensor_spent(tensor));
        tstage_tensor_release(tensor);
    }
    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        MUST(tstage_cache_get(cache, zeros, sizes[i], &tensor, 1, &found));
        CU_ASSERT(found && value_of(tensor) == (int64_t)sizes[i]);
    }
    CU_ASSERT(tstage_cache_contains(cache, zeros, sizeof(zeros), &found) ==
              TSTAGE_INVALID_ARGUMENT);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void a_small_entry_takes_little_more_than_its_payload(void)
{
    connect_to_broker_of("64M");
    tstage_object *cache = open_cache(client, 0);
    int64_t entries = fill(cache, 784 - 8);
    /* A cache gets three quarters of what the root leaves, in steps of 2 MiB. */
    CU_ASSERT(entries * 1000 >= 46 * MIB && entries * 784 <= 46 * MIB);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void a_full_cache_keeps_what_it_has_until_something_is_discarded(void)
{
    connect_to_new_broker();
    tstage_object *cache = open_cache(client, MIB);
    CU_ASSERT(fill(cache, 100000) == 10);
    CU_ASSERT(info_of(cache).full && info_of(cache).nbytes <= MIB && size_of(cache, 0) == 100000);
    CU_ASSERT(put(cache, 3, 1) == TSTAGE_CACHE_PRESENT);
    MUST(tstage_cache_discard(cache, &(int64_t){3}, sizeof(int64_t), 0, NULL));
    CU_ASSERT(!info_of(cache).full && put(cache, 10, 100000) == TSTAGE_CACHE_STORED);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void expect_eviction(int64_t entry_bytes, const char *container)
{
    connect_to_broker_of("64M");
    tstage_object *cache = open_cache(client, 0);
    tstage_client *other = another_client(container);
    int64_t entries = fill(cache, entry_bytes);
    MUST(allocate(other, 10 * MIB));
    CU_ASSERT(allocate(other, 63 * MIB) == TSTAGE_RESOURCE_EXHAUSTED);
    CU_ASSERT(info_of(cache).entries == (uint64_t)entries);

    MUST(allocate(other, 24 * MIB));
    int64_t kept = (int64_t)info_of(cache).entries;
    CU_ASSERT(kept < entries && kept > 0 && size_of(cache, 0) == entry_bytes);
    MUST(allocate(other, 56 * MIB));
    tstage_close(other);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void a_cache_gives_way_to_allocations_that_can_succeed(void)
{
    expect_eviction(1000, NULL);
    expect_eviction(500000, NULL);
    expect_eviction(1000, "another");
    expect_eviction(500000, "another");
}

static void a_held_tensor_outlives_a_clear_an_eviction_and_a_destroy(void)
{
    connect_to_broker_of("32M");
    tstage_object *cache = open_cache(client, 0);
    int64_t last = fill(cache, 100000) - 1;
    tstage_tensor *held = get(cache, last);
    CU_ASSERT(allocate(client, 24 * MIB) == TSTAGE_RESOURCE_EXHAUSTED);
    CU_ASSERT(strstr(tstage_last_error(), "--max-memory") &&
              strstr(tstage_last_error(), "holds a tensor from cache 'c'"));
    MUST(tstage_object_clear(cache, 0));
    fill(cache, 100000);
    MUST(tstage_object_destroy(cache));
    tstage_object_close(cache);
    CU_ASSERT(allocate(client, 24 * MIB) == TSTAGE_RESOURCE_EXHAUSTED);
    CU_ASSERT(is_whole(held, last));
    tstage_tensor_release(held);
    MUST(allocate(client, 24 * MIB));
    check_and_disconnect();
}

static bool claim(tstage_object *cache, int64_t key, int64_t patience_ns)
{
    tstage_tensor *out[2] = {0};
    bool found;
    MUST(tstage_cache_get_or_claim(cache, &key, sizeof(key), out, 2, patience_ns, &found));
    tstage_tensor_release(out[0]);
    tstage_tensor_release(out[1]);
    return !found;
}

static void await_waiter(void)
{
    for (bool waits = false; !waits;) {
        char *status;
        MUST(tstage_client_status(client, &status));
        waits = strstr(status, "\"producer\"");
        free(status);
    }
}

static void a_second_maker_waits_for_the_first_unless_that_gives_up(void)
{
    connect_to_new_broker();
    tstage_object *cache = open_cache(client, 0);
    for (int64_t key = 0; key < 2; key++) {
        REQUIRE(claim(cache, key, TSTAGE_FOREVER) && claim(cache, key, TSTAGE_FOREVER));
        pid_t child = fork();
        if (child == 0)
            _exit(claim(cache, key, TSTAGE_FOREVER));
        await_waiter();
        if (key == 0)
            put(cache, key, 10);
        else
            MUST(tstage_cache_unclaim(cache, &key, sizeof(key)));
        int status;
        REQUIRE(waitpid(child, &status, 0) == child);
        CU_ASSERT(WIFEXITED(status) && WEXITSTATUS(status) == key);
    }
    /* The last child has died with its claim, and the next client only loses patience. */
    CU_ASSERT(claim(cache, 1, TSTAGE_FOREVER));
    tstage_client *other = another_client(NULL);
    tstage_object *theirs = open_cache(other, 0);
    CU_ASSERT(claim(theirs, 1, 1000000));
    tstage_object_close(theirs);
    tstage_close(other);
    tstage_object_close(cache);
    check_and_disconnect();
}

static void other_contents_replace_a_cache_only_if_nobody_is_bound_to_it(void)
{
    connect_to_new_broker();
    tstage_client *other = another_client(NULL);
    tstage_object *first = open_cache(client, 0), *twin = open_cache(client, 0);
    tstage_object *theirs = open_cache(other, 0);
    MUST(tstage_cache_bind(first, "old", 0));
    put(first, 1, 10);
    CU_ASSERT(tstage_cache_bind(twin, "new", 0) == TSTAGE_ALREADY_EXISTS);
    CU_ASSERT(tstage_cache_bind(theirs, "new", 0) == TSTAGE_ALREADY_EXISTS);
    CU_ASSERT(strstr(tstage_last_error(), "as: old") && strstr(tstage_last_error(), "as: new"));
    MUST(tstage_cache_bind(twin, "old", 0));
    CU_ASSERT(size_of(twin, 1) == 10);
    tstage_object_close(first);
    tstage_object_close(twin);
    MUST(tstage_cache_bind(theirs, "new", 0));
    CU_ASSERT(size_of(theirs, 1) == -1);
    CU_ASSERT(tstage_cache_bind(theirs, "two\nlines", 0) == TSTAGE_INVALID_ARGUMENT);
    tstage_object_close(theirs);
    tstage_close(other);
    check_and_disconnect();
}

static void the_check_finds_a_claim_whose_client_is_gone(void)
{
    struct shm_op *op = container_new(2 * MIB);
    struct shm_handle cache;
    container_list(op,
                   &(struct shm_definition){.kind = TSTAGE_CACHE,
                                            .name = "c",
                                            .device = "host",
                                            .component_count = 1,
                                            .components = {scalar_spec}},
                   &cache);
    struct shm_key key = shm_key_of("key", 3);
    struct shm_entry_view entry;
    struct shm_pin pin;
    for (uint32_t claimant = TEST_CLIENT; claimant <= TEST_CLIENT + 1; claimant++) {
        op->space->client = claimant;
        REQUIRE(shm_cache_get_or_claim(op, &cache, &key, true, &entry, &pin) == SHM_OK);
        op->space->client = TEST_CLIENT;
        bool is_found = strstr(container_check(op).text, "a client that is gone");
        CU_ASSERT(is_found == (claimant != TEST_CLIENT));
    }
}

const struct test_case test_cases[] = {
    CASE(a_cache_agrees_with_a_model_while_tensors_are_held),
    CASE(keys_of_any_length_up_to_the_limit_are_distinct),
    CASE(a_small_entry_takes_little_more_than_its_payload),
    CASE(a_full_cache_keeps_what_it_has_until_something_is_discarded),
    CASE(a_cache_gives_way_to_allocations_that_can_succeed),
    CASE(a_held_tensor_outlives_a_clear_an_eviction_and_a_destroy),
    CASE(a_second_maker_waits_for_the_first_unless_that_gives_up),
    CASE(other_contents_replace_a_cache_only_if_nobody_is_bound_to_it),
    CASE(the_check_finds_a_claim_whose_client_is_gone),
    {0},
};
