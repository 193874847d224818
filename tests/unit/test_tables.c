#include "harness.h"

#include "../../shm/ring.h"

#include <shm/alloc.h>
#include <shm/heap.h>

#include <string.h>

#define MILLION 1000000

static struct shm_handle table;

static struct shm_op *container_with(enum tstage_kind kind, uint64_t region_mib)
{
    struct shm_op *op = container_new(region_mib << 20);
    struct shm_definition definition = {.kind = kind,
                                        .name = "t",
                                        .device = "host",
                                        .component_count = 1,
                                        .components = {{TSTAGE_INT64, -1, {0}}}};
    container_list(op, &definition, &table);
    return op;
}

static enum shm_status put_key(struct shm_op *op, int64_t key)
{
    struct shm_tuple tuple = scalar_tuple(op, ~key);
    enum shm_status status = shm_map_put(op, &table, key, &tuple);
    if (status != SHM_OK)
        shm_block_release(tuple.parts[0]);
    return status;
}

static int compare_keys(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

/* Keys that share prefixes of every length, on both sides of zero, and the two extremes. */
static size_t choose_keys(int64_t *keys, size_t count)
{
    for (size_t i = 0; i < count; i++)
        keys[i] = (int64_t)random_below(UINT64_MAX) >> random_below(64);
    keys[0] = INT64_MIN;
    keys[1] = INT64_MAX;
    qsort(keys, count, sizeof(*keys), compare_keys);
    size_t distinct = 1;
    for (size_t i = 1; i < count; i++)
        if (keys[i] != keys[distinct - 1])
            keys[distinct++] = keys[i];
    return distinct;
}

static void a_map_agrees_with_a_sorted_list(void)
{
    enum {
        KEYS = 600
    };
    struct shm_op *op = container_with(TSTAGE_MAP, 8);
    int64_t keys[KEYS];
    bool present[KEYS + 1] = {false};
    size_t count = choose_keys(keys, KEYS);
    present[count] = true;
    for (int step = 0; step < 60000; step++) {
        size_t i = random_below(count);
        struct shm_read read = {.wanted = 1};
        uint64_t action = random_below(8);
        if (action < 4) {
            REQUIRE(put_key(op, keys[i]) == (present[i] ? SHM_DUPLICATE : SHM_OK));
        } else if (action < 7) {
            REQUIRE(shm_map_get(op, &table, keys[i], &read) == (present[i] ? SHM_OK : SHM_WAIT));
            REQUIRE(!present[i] || release_scalar(&read) == ~keys[i]);
        } else {
            int64_t key = 0;
            i = (size_t)((bool *)memchr(present, true, count + 1) - present);
            REQUIRE(shm_map_pop(op, &table, &key, &read) == (i < count ? SHM_OK : SHM_WAIT));
            REQUIRE(i == count || (key == keys[i] && release_scalar(&read) == ~key));
        }
        present[i] = action < 4 || i == count;
        if (step % 2000 == 0)
            CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    }
}

static void a_million_keys_come_out_in_order_and_leave_no_memory_behind(void)
{
    struct shm_op *op = container_with(TSTAGE_MAP, 320);
    int wrong = 0;
    for (int64_t i = 0; i < MILLION; i++)
        wrong += put_key(op, i * 7919 % MILLION) != SHM_OK;
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    for (int64_t i = 0; i < MILLION; i++) {
        struct shm_read read = {.wanted = 1};
        int64_t key = 0;
        wrong += shm_map_pop(op, &table, &key, &read) != SHM_OK || key != i ||
                 release_scalar(&read) != ~i;
    }
    CU_ASSERT(wrong == 0);
    container_sweep(op);
    CU_ASSERT(shm_region_is_empty(op->space, TEST_REGION));
}

static void a_queue_keeps_its_order_across_a_chain_of_rings(void)
{
    struct shm_op *op = container_with(TSTAGE_QUEUE, 32);
    int64_t put = 0, got = 0;
    for (int burst = 0; burst < 40; burst++) {
        for (uint64_t left = random_below(UINT64_C(1) << random_below(15)); left > 0; left--) {
            struct shm_tuple tuple = scalar_tuple(op, put++);
            REQUIRE(shm_queue_put(op, &table, &tuple) == SHM_OK);
        }
        struct shm_read read = {.wanted = 1};
        REQUIRE(shm_queue_peek(op, &table, (uint64_t)(put - got), &read) == SHM_WAIT);
        if (put > got) {
            REQUIRE(shm_queue_peek(op, &table, (uint64_t)(put - got - 1), &read) == SHM_OK);
            CU_ASSERT(*(int64_t *)shm_block_payload(read.tuple.parts[0]) == put - 1);
            atomic_store(read.cells[0], 0);
        }
        for (uint64_t left = random_below((uint64_t)(put - got) + 1); left > 0; left--)
            REQUIRE(shm_queue_get(op, &table, &read) == SHM_OK && release_scalar(&read) == got++);
        CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    }
    CU_ASSERT(atomic_load(&table.shared->rings_published) > 3);
}

static void a_ring_that_wraps_is_reused_and_a_clear_leaves_no_credit(void)
{
    struct shm_op *op = container_with(TSTAGE_QUEUE, 2);
    struct shm_read read = {.wanted = 1};
    int64_t put = 0;
    for (int round = 0; round < 100; round++) {
        int64_t first = put;
        for (uint64_t left = 2 + random_below(254); left > 0; left--) {
            struct shm_tuple tuple = scalar_tuple(op, put++);
            REQUIRE(shm_queue_put(op, &table, &tuple) == SHM_OK);
        }
        REQUIRE(shm_queue_get(op, &table, &read) == SHM_OK && release_scalar(&read) == first);
        REQUIRE(shm_queue_kind.clear(op, &table) == SHM_OK);
        REQUIRE(shm_queue_get(op, &table, &read) == SHM_WAIT);
    }
    CU_ASSERT(atomic_load(&table.shared->rings_published) == 1);
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    shm_store(&table.shared->out.queue.credit, 1);
    CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
    shm_store(&table.shared->out.queue.credit, 0);
    shm_store(&table.shared->in.queue.credit, 256);
    CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
}

#ifndef WITHOUT_DPDK_LIBRARIES
static void our_rings_are_what_rte_ring_init_makes(void)
{
    static struct rte_ring ours, theirs;
    shm_ring_init(&ours, 256);
    REQUIRE(rte_ring_init(&theirs, "", 256, RING_F_SP_ENQ | RING_F_SC_DEQ) == 0);
    CU_ASSERT(memcmp((const char *)&ours, (const char *)&theirs, sizeof(ours)) == 0);
}
#endif

static void a_put_without_memory_for_its_node_changes_nothing(void)
{
    struct shm_op *op = container_with(TSTAGE_MAP, 2);
    REQUIRE(put_key(op, 1) == SHM_OK);
    struct shm_tuple tuple = scalar_tuple(op, 2);
    struct shm_block *filler;
    while (shm_block_alloc(op, shm_want_payload(0, SHM_PLACE_HOST), &filler) == SHM_OK)
        ;
    CU_ASSERT(shm_map_put(op, &table, 2, &tuple) == SHM_NO_MEMORY);
    CU_ASSERT(shm_load(&tuple.parts[0]->owner) == TEST_CLIENT &&
              shm_tuples_held(table.shared) == 1);
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
}

static void a_negative_or_overflowing_size_is_damage_even_in_an_empty_tensor(void)
{
    struct shm_op *op = container_with(TSTAGE_MAP, 2);
    struct shm_block *block;
    REQUIRE(shm_tensor_alloc(op, &(struct tstage_spec){TSTAGE_INT64, 2, {0, 5}}, 0, SHM_PLACE_HOST,
                             &block) == SHM_OK);
    CU_ASSERT(shm_tensor_at(op, shm_block_ref(block)) == block);
    shm_store(&block->shape[1], UINT64_C(1) << 62);
    CU_ASSERT(!shm_tensor_at(op, shm_block_ref(block)) && op->fault == SHM_DAMAGED);
    shm_store(&block->shape[1], (uint64_t)-5);
    CU_ASSERT(!shm_tensor_at(op, shm_block_ref(block)) && op->fault == SHM_DAMAGED);
}

static void the_checker_notices_each_broken_word(void)
{
    struct shm_op *op = container_with(TSTAGE_MAP, 2);
    struct shm_tuple tuple = scalar_tuple(op, 0);
    REQUIRE(put_key(op, 1) == SHM_OK && shm_map_put(op, &table, 2, &tuple) == SHM_OK);
    struct shm_block *block = tuple.parts[0];
    struct shm_root *root = op->space->root;
    shm_word *words[] = {
        &block->self,
        &block->next,
        &block->units,
        &block->units_before,
        &block->nbytes,
        &block->owner,
        &block->key,
        &block->link,
        &block->more_cells,
        &block->component,
        &table.shared->in.tuples,
        &table.shared->out.bytes,
        &table.shared->in.map.ready,
        &table.shared->in.map.incomplete_count,
        &root->lanes[1].step_count,
        &root->lanes[1].classes[1].count,
        &root->regions[TEST_REGION].filled_bins[0],
    };
    for (size_t i = 0; i < sizeof(words) / sizeof(words[0]); i++) {
        shm_fetch_add(words[i], 1);
        CU_ASSERT_STRING_NOT_EQUAL(container_check(op).text, "");
        shm_fetch_add(words[i], (uint64_t)-1);
    }
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
}

const struct test_case test_cases[] = {
    CASE(a_map_agrees_with_a_sorted_list),
    CASE(a_million_keys_come_out_in_order_and_leave_no_memory_behind),
    CASE(a_queue_keeps_its_order_across_a_chain_of_rings),
    CASE(a_ring_that_wraps_is_reused_and_a_clear_leaves_no_credit),
#ifndef WITHOUT_DPDK_LIBRARIES
    CASE(our_rings_are_what_rte_ring_init_makes),
#endif
    CASE(a_put_without_memory_for_its_node_changes_nothing),
    CASE(a_negative_or_overflowing_size_is_damage_even_in_an_empty_tensor),
    CASE(the_checker_notices_each_broken_word),
    {0},
};
