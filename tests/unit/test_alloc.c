#include "harness.h"

#include <shm/alloc.h>
#include <shm/heap.h>
#include <shm/holders.h>

#include <string.h>
#include <sys/mman.h>

#define REGION_BYTES (UINT64_C(32) << 20)

static struct shm_block *allocate(struct shm_op *op, uint64_t bytes)
{
    struct shm_block *block = NULL;
    enum shm_status status = shm_block_alloc(op, shm_want_payload(bytes, SHM_PLACE_HOST), &block);
    REQUIRE(status == SHM_OK || status == SHM_NO_MEMORY);
    return status == SHM_OK ? block : NULL;
}

static void random_sizes_never_overlap_and_merge_back_into_one_block(void)
{
    enum {
        HELD = 300
    };
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_block *held[HELD] = {0};
    uint64_t bytes[HELD];
    for (int step = 0; step < 20000; step++) {
        uint64_t i = random_below(HELD);
        if (held[i]) {
            const unsigned char *data = shm_block_payload(held[i]);
            REQUIRE(bytes[i] == 0 ||
                    (data[0] == (unsigned char)i && memcmp(data, data + 1, bytes[i] - 1) == 0));
            shm_block_release(held[i]);
        }
        bytes[i] = random_below(UINT64_C(1) << random_below(19));
        held[i] = allocate(op, bytes[i]);
        if (held[i]) {
            REQUIRE((uintptr_t)shm_block_payload(held[i]) % 256 == 0);
            memset(shm_block_payload(held[i]), (int)i, bytes[i]);
        }
        if (!held[i] || step % 1000 == 0) {
            container_sweep(op);
            CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
        }
    }
    for (int i = 0; i < HELD; i++)
        if (held[i])
            shm_block_release(held[i]);
    container_sweep(op);
    CU_ASSERT(shm_region_is_empty(op->space, TEST_REGION));
}

static void a_steady_stream_stops_taking_new_blocks(void)
{
    enum {
        DEPTH = 1000
    };
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_block *held[DEPTH] = {0};
    for (int step = 0; step < 200 * DEPTH; step++) {
        uint64_t i = random_below(DEPTH);
        if (held[i])
            shm_block_release(held[i]);
        held[i] = allocate(op, 100);
    }
    CU_ASSERT(shm_load(&op->space->root->regions[TEST_REGION].allocations) < DEPTH * 3 / 2);
}

static void a_block_is_reused_only_after_its_last_holder(void)
{
    enum {
        HOLDERS = 2500
    };
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_block *block = allocate(op, 64);
    static shm_cell *cells[HOLDERS];
    for (int i = 0; i < HOLDERS; i++)
        REQUIRE(shm_holders_add_view(op, block, &cells[i]) == SHM_OK);
    shm_block_release(block);
    for (int i = 0; i < HOLDERS; i++) {
        REQUIRE(!shm_block_is_idle(op, block));
        shm_cell_release(cells[i]);
    }
    CU_ASSERT_STRING_EQUAL(container_check(op).text, "");
    REQUIRE(allocate(op, 64) == block);

    shm_block_release(block);
    container_sweep(op);
    CU_ASSERT(shm_region_is_empty(op->space, TEST_REGION));
}

static void holders_past_the_limit_are_refused(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_block *block = allocate(op, 64);
    REQUIRE(shm_lane_enter(op) == SHM_OK);
    CU_ASSERT(shm_holders_reserve(op, block, SHM_MAX_HOLDERS) == SHM_OK);
    CU_ASSERT(shm_holders_reserve(op, block, SHM_MAX_HOLDERS + 1) == SHM_CROWDED);
}

static void an_empty_list_leads_no_allocation_into_a_retired_region(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    const struct shm_mapping *region = shm_space_find(op->space, TEST_REGION);
    shm_block_release(allocate(op, 1 << 20));
    container_sweep(op);
    REQUIRE(shm_region_retire(op->space, TEST_REGION));
    REQUIRE(mprotect(region->base, region->bytes, PROT_NONE) == 0);
    CU_ASSERT_PTR_NULL(allocate(op, 1 << 20));
    CU_ASSERT_PTR_NULL(shm_block_reuse(op->space, 1 << 20));
}

static void a_stopped_holder_of_a_lane_does_not_block_allocation(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    REQUIRE(
        shm_lock_try(&op->space->root->lanes[shm_client_slot(TEST_CLIENT)].lock, TEST_CLIENT + 1));
    CU_ASSERT_PTR_NOT_NULL(allocate(op, 64));
}

static void a_thread_that_keeps_colliding_moves_to_another_lane(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_lane *shared = shm_usual_lane(op);
    for (int i = 0; i < 100 && shm_usual_lane(op) == shared; i++) {
        /* The other thread is done by the second try, as it usually is. */
        REQUIRE(shm_lock_try(&shared->lock, TEST_CLIENT));
        CU_ASSERT_FALSE(shm_lane_enter_at_once(op));
        shm_unlock(&shared->lock);
        REQUIRE(shm_lane_find(op) == SHM_OK);
        shm_lane_leave(op);
        CU_ASSERT(i > 0 || shm_usual_lane(op) == shared);
    }
    CU_ASSERT(shm_usual_lane(op) != shared);
}

static void a_client_uses_another_nodes_lane_only_when_its_own_are_all_taken(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    const struct shm_lane *lanes = op->space->root->lanes;
    shm_store(&op->space->root->lane_groups, 3);
    shm_space_prefer_node(op->space, 2);
    for (int taken = 0; taken < SHM_LEAST_LANES; taken++) {
        REQUIRE(shm_lane_enter(op) == SHM_OK);
        CU_ASSERT(((op->lane - lanes) / 16 == 2) == (taken < 16));
    }
    CU_ASSERT(shm_lane_enter(op) == SHM_BUSY);
}

static void a_cut_that_is_undone_hands_out_no_block(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    for (int i = 0; i < 20; i++)
        allocate(op, 64);
    struct shm_class *list = &shm_usual_lane(op)->classes[1];
    struct shm_block *last_visited = shm_block_at(op, shm_load(&list->next));
    for (int visited = 1; visited < 8; visited++)
        last_visited = shm_block_at(op, shm_load(&last_visited->next));
    shm_store(&last_visited->next, shm_ref_make(TEST_REGION + 1, 0));
    shm_store(&list->search_budget, 0);

    struct shm_block *block = NULL;
    CU_ASSERT(shm_block_alloc(op, shm_want_payload(64, SHM_PLACE_HOST), &block) == SHM_UNMAPPED);
    CU_ASSERT(shm_load(&op->space->root->regions[TEST_REGION].allocations) == 21);
    CU_ASSERT_PTR_NULL(block);
}

static void only_an_empty_region_is_retired(void)
{
    struct shm_op *op = container_new(REGION_BYTES);
    struct shm_block *block = allocate(op, 1 << 20);
    CU_ASSERT_FALSE(shm_region_retire(op->space, TEST_REGION));
    shm_block_release(block);
    container_sweep(op);
    CU_ASSERT(shm_region_retire(op->space, TEST_REGION));
    CU_ASSERT_PTR_NULL(allocate(op, 1 << 20));
}

const struct test_case test_cases[] = {
    CASE(random_sizes_never_overlap_and_merge_back_into_one_block),
    CASE(a_steady_stream_stops_taking_new_blocks),
    CASE(a_block_is_reused_only_after_its_last_holder),
    CASE(holders_past_the_limit_are_refused),
    CASE(an_empty_list_leads_no_allocation_into_a_retired_region),
    CASE(a_stopped_holder_of_a_lane_does_not_block_allocation),
    CASE(a_thread_that_keeps_colliding_moves_to_another_lane),
    CASE(a_client_uses_another_nodes_lane_only_when_its_own_are_all_taken),
    CASE(a_cut_that_is_undone_hands_out_no_block),
    CASE(only_an_empty_region_is_retired),
    {0},
};
