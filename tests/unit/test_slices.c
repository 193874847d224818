/* Walks, sweeps and checks that go on from one slice to the next while the container changes. */
#include "harness.h"

#include <shm/alloc.h>
#include <shm/check.h>
#include <shm/heap.h>
#include <shm/pause.h>
#include <shm/sweep.h>

#include <stdlib.h>

#define MANY 40000

static struct shm_block *allocate(struct shm_op *op, uint64_t bytes)
{
    struct shm_block *block;
    REQUIRE(shm_block_alloc(op, shm_want_payload(bytes, SHM_PLACE_HOST), &block) == SHM_OK);
    shm_store(&block->component, 0);
    return block;
}

static void count_visit(struct shm_op *op, struct shm_block *block, void *context)
{
    (void)op, (void)context;
    shm_fetch_add(&block->component, 1);
}

static void a_walk_visits_each_lasting_block_once_however_the_rest_merge(void)
{
    enum {
        BLOCKS = 3000
    };
    static struct shm_block *blocks[BLOCKS];
    struct shm_op *op = container_new(UINT64_C(32) << 20);
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = allocate(op, random_below(2000));

    struct shm_walk walk = {.number = TEST_REGION, .visit = count_visit};
    enum shm_status status;
    int swallowed = 0;
    while ((status = shm_heap_walk(op, &walk, 1 + random_below(400))) == SHM_UNFINISHED) {
        /* Every tenth block lasts. Those around the walk's place go, and new ones are cut there. */
        for (int i = 0; i < BLOCKS; i++) {
            if (i % 10 && blocks[i] &&
                llabs((int64_t)(shm_block_ref(blocks[i]) - walk.next)) < 8000) {
                shm_block_release(blocks[i]);
                blocks[i] = NULL;
            }
        }
        container_sweep(op);
        swallowed += !shm_block_at(op, walk.next);
        allocate(op, random_below(4000));
    }
    CU_ASSERT(status == SHM_OK && swallowed > 3);
    for (int i = 0; i < BLOCKS; i++)
        REQUIRE(!blocks[i] || shm_load(&blocks[i]->component) == 1);
}

static void a_survey_passes_a_held_lock_and_keeps_new_cuts_out(void)
{
    struct shm_op *op = container_new(UINT64_C(4) << 20);
    struct shm_region_entry *entry = &op->space->root->regions[TEST_REGION];
    struct shm_block *block = allocate(op, 64);
    REQUIRE(shm_lock_try(&entry->lock, TEST_CLIENT + 1));
    CU_ASSERT(shm_heap_survey(
                  op, &(struct shm_walk){.number = TEST_REGION, .visit = count_visit}) == SHM_OK);
    CU_ASSERT(shm_load(&block->component) == 1);
    shm_unlock(&entry->lock);

    REQUIRE(shm_lock_try(&entry->survey_lock, SHM_BROKER));
    CU_ASSERT(shm_block_alloc(op, shm_want_payload(64, SHM_PLACE_HOST), &block) == SHM_NO_MEMORY);
    CU_ASSERT(op->busy == &entry->survey_lock && !shm_lock_holder(&entry->lock));
}

static struct shm_sweep sweep_in_stretches(struct shm_op *op, bool thorough)
{
    struct shm_sweep sweep = {.reach = SHM_SWEEP_ALL, .thorough = thorough};
    enum shm_status status;
    do {
        uint64_t before = sweep.visited;
        status = shm_sweep(op, &sweep);
        REQUIRE(sweep.visited - before <= 2 * SHM_STRETCH && !shm_lock_holder(&op->lane->lock));
    } while (status == SHM_UNFINISHED);
    REQUIRE(status == SHM_OK);
    return sweep;
}

static void a_sweep_costs_what_it_frees_unless_it_is_thorough(void)
{
    static struct shm_block *blocks[MANY];
    struct shm_op *op = container_new(UINT64_C(32) << 20);
    for (int i = 0; i < MANY; i++)
        blocks[i] = allocate(op, 8);
    CU_ASSERT(sweep_in_stretches(op, false).visited == SHM_STRETCH);
    shm_block_release(blocks[7]);
    struct shm_sweep sweep = sweep_in_stretches(op, true);
    CU_ASSERT(sweep.visited == MANY && sweep.freed == 1);
    for (int i = 0; i < MANY; i++)
        if (i != 7)
            shm_block_release(blocks[i]);
    CU_ASSERT(sweep_in_stretches(op, false).freed == MANY - 1);
    CU_ASSERT(shm_region_is_empty(op->space, TEST_REGION));
}

static void a_thorough_sweep_is_advised_only_if_it_may_empty_a_region(void)
{
    static struct shm_block *blocks[MANY];
    struct shm_op *op = container_new(UINT64_C(32) << 20);
    for (int i = 0; i < MANY; i++)
        blocks[i] = allocate(op, 8);
    for (int i = 0; i < MANY; i++)
        if (i != 100)
            shm_block_release(blocks[i]);
    CU_ASSERT_FALSE(shm_thorough_sweep_may_pay(op));
    shm_block_release(blocks[100]);
    CU_ASSERT(shm_thorough_sweep_may_pay(op));
    container_sweep(op);
    shm_block_release(allocate(op, 8));
    CU_ASSERT_FALSE(shm_thorough_sweep_may_pay(op));
}

static struct shm_handle table;
static struct shm_reader *readers[3];

static struct shm_block *put(struct shm_op *op, int64_t number)
{
    struct shm_tuple tuple = scalar_tuple(op, number);
    uint32_t kind = table.definition.kind;
    REQUIRE((kind == TSTAGE_MAP ? shm_map_put(op, &table, number * 7919 % 1000003 - 500000, &tuple)
             : kind == TSTAGE_QUEUE ? shm_queue_put(op, &table, &tuple)
                                    : shm_feed_put(op, &table, &tuple)) == SHM_OK);
    return tuple.parts[0];
}

static void take(struct shm_op *op, struct shm_reader *reader)
{
    struct shm_read read = {.wanted = 1};
    REQUIRE(table.kind->next(op, &table, reader, &(int64_t){0}, &read) == SHM_OK);
    if (read.cells[0])
        atomic_store(read.cells[0], 0);
    else
        release_scalar(&read);
}

/* As a client does that finds the lease run out, and then makes some hand-offs. */
static void break_in(struct shm_op *op)
{
    static int64_t number = MANY;
    shm_store(&op->space->root->pause_ends, 0);
    for (int i = 0; i < 20; i++) {
        take(op, readers[0]);
        put(op, number++);
    }
    container_sweep(op);
}

static struct shm_text check_while_in_use(struct shm_op *op)
{
    struct shm_text finding;
    struct shm_check *check = shm_check_new();
    REQUIRE(check);
    int slices = 0;
    while (shm_check_some(op, check, &finding) == SHM_UNFINISHED)
        if (++slices % 3 == 0 && slices < 100)
            break_in(op);
    shm_check_free(op, check);
    CU_ASSERT(slices > 5 && !shm_find_checker(op->space->root));
    return finding;
}

static void check_a_large(enum tstage_kind kind)
{
    struct shm_op *op = container_new(UINT64_C(64) << 20);
    container_list(op,
                   &(struct shm_definition){.kind = kind,
                                            .name = "t",
                                            .device = "host",
                                            .component_count = 1,
                                            .capacity = kind == TSTAGE_FEED ? 65535 : 0,
                                            .components = {{TSTAGE_INT64, 0, {0}}}},
                   &table);
    for (uint32_t i = 0; i < 3 && table.kind->join; i++)
        REQUIRE(table.kind->join(op, &table, i / 2, 1 + i / 2, &readers[i]) == SHM_OK);
    struct shm_block *late = NULL;
    for (int64_t number = 0; number < MANY; number++) {
        struct shm_block *block = put(op, number);
        late = !late || kind != TSTAGE_MAP || shm_load(&block->key) > shm_load(&late->key) ? block
                                                                                           : late;
    }
    take(op, readers[1]);
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    CU_ASSERT_STRING_EQUAL(check_while_in_use(op).text, "");

    /* Totals are compared across slices, and a broken tuple is found in use as well as at rest. */
    shm_fetch_add(&table.shared->in.bytes, 8);
    CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
    shm_fetch_add(&table.shared->in.bytes, (uint64_t)-8);
    shm_fetch_add(&late->nbytes, 1);
    CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
    CU_ASSERT_STRING_NOT_EQUAL(check_while_in_use(op).text, "");
    shm_fetch_add(&late->nbytes, (uint64_t)-1);
    if (kind == TSTAGE_FEED) {
        shm_fetch_add(&late->readers_left, 1);
        CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
    }
}

static void a_large_map_is_checked_in_slices(void)
{
    check_a_large(TSTAGE_MAP);
}

static void a_large_queue_is_checked_in_slices(void)
{
    check_a_large(TSTAGE_QUEUE);
}

static void a_large_feed_is_checked_in_slices(void)
{
    check_a_large(TSTAGE_FEED);
}

static void a_pause_keeps_updates_out_only_until_it_runs_out(void)
{
    struct shm_op *op = container_new(UINT64_C(4) << 20);
    struct shm_root *root = op->space->root;
    struct shm_pause pause = {0};
    REQUIRE(shm_pause_begin(op, &pause) == SHM_OK);
    CU_ASSERT_FALSE(shm_region_retire(op->space, TEST_REGION));
    enum shm_status status;
    while ((status = shm_lane_enter(op)) == SHM_PAUSED)
        REQUIRE(!shm_lock_holder(&op->lane->lock) && op->retry_at == (int64_t)pause.ends);
    CU_ASSERT(status == SHM_OK && shm_now() >= (int64_t)pause.ends);
    shm_lane_leave(op);
    CU_ASSERT_FALSE(shm_pause_renew(op, &pause));
    CU_ASSERT_FALSE(shm_pause_end(op, &pause));

    shm_store(&root->pause_ends, INT64_MAX);
    CU_ASSERT(shm_lane_enter(op) == SHM_OK);
    CU_ASSERT(shm_pause_begin(op, &pause) == SHM_BUSY && !shm_load(&root->pause_ends));
    CU_ASSERT(shm_region_retire(op->space, TEST_REGION));
}

const struct test_case test_cases[] = {
    CASE(a_walk_visits_each_lasting_block_once_however_the_rest_merge),
    CASE(a_survey_passes_a_held_lock_and_keeps_new_cuts_out),
    CASE(a_sweep_costs_what_it_frees_unless_it_is_thorough),
    CASE(a_thorough_sweep_is_advised_only_if_it_may_empty_a_region),
    CASE(a_large_map_is_checked_in_slices),
    CASE(a_large_queue_is_checked_in_slices),
    CASE(a_large_feed_is_checked_in_slices),
    CASE(a_pause_keeps_updates_out_only_until_it_runs_out),
    {0},
};
