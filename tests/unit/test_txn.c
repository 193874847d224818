#include "harness.h"

#include <shm/recovery.h>

static struct shm_op *op;
static struct shm_root *root;
static shm_word *undone, *deferred;
static _Atomic uint32_t *trigger;

/* An update that has got as far as its trigger. */
static void begin_update(void)
{
    op = container_new(UINT64_C(2) << 20);
    root = op->space->root;
    undone = &root->tuples_lost;
    deferred = &root->clients_died;
    trigger = &root->released.word;
    REQUIRE(shm_lane_enter(op) == SHM_OK);
    shm_txn_set(op, &root->region.self, undone, 1);
    shm_txn_set(op, &root->region.self, undone, 2);
    shm_txn_defer(op, &root->region.self, deferred, 3);
    shm_txn_trigger(op, &root->region.self, trigger);
}

static void a_death_before_the_trigger_is_undone(void)
{
    begin_update();
    CU_ASSERT(shm_recover_updates(op, TEST_CLIENT) == SHM_OK);
    CU_ASSERT(shm_load(undone) == 0 && shm_load(deferred) == 0 &&
              !shm_lock_holder(&op->lane->lock));
}

static void a_death_after_the_trigger_is_completed(void)
{
    begin_update();
    atomic_fetch_add(trigger, 2);
    CU_ASSERT(shm_recover_updates(op, TEST_CLIENT) == SHM_OK);
    CU_ASSERT(shm_load(undone) == 2 && shm_load(deferred) == 3);
}

static void the_living_keep_their_locks_and_journals(void)
{
    begin_update();
    CU_ASSERT(shm_recover_updates(op, TEST_CLIENT + SHM_SLOTS) == SHM_OK);
    CU_ASSERT(shm_load(undone) == 2 && shm_lock_holder(&op->lane->lock) == TEST_CLIENT);
}

static void a_journal_that_points_outside_the_regions_is_damage(void)
{
    begin_update();
    shm_store(&op->lane->steps[0].location, shm_ref_make(SHM_ROOT_REGION, UINT64_C(2) << 20));
    CU_ASSERT(shm_recover_updates(op, TEST_CLIENT) == SHM_DAMAGED);
    shm_store(&op->lane->step_count, SHM_JOURNAL_STEPS + 1);
    CU_ASSERT(shm_recover_updates(op, TEST_CLIENT) == SHM_DAMAGED);
}

const struct test_case test_cases[] = {
    CASE(a_death_before_the_trigger_is_undone),
    CASE(a_death_after_the_trigger_is_completed),
    CASE(the_living_keep_their_locks_and_journals),
    CASE(a_journal_that_points_outside_the_regions_is_damage),
    {0},
};
