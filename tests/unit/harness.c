#include "harness.h"

#include <shm/alloc.h>
#include <shm/check.h>
#include <shm/heap.h>
#include <shm/sweep.h>

#include <dirent.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CASE_SECONDS 120

uint64_t random_below(uint64_t limit)
{
    static unsigned short state[3] = {1, 2, 3};
    return ((uint64_t)(uint32_t)jrand48(state) << 32 | (uint32_t)jrand48(state)) % limit;
}

static void add_region(struct shm_space *space, uint32_t number, uint64_t bytes, uint32_t pools)
{
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(base != MAP_FAILED);
    shm_space_add(space, number, base, bytes);
    shm_region_format(space, number, 1, SHM_PLACE_HOST);
    shm_region_publish(space, number, SHM_PLACE_HOST, pools);
}

struct shm_op *container_new(uint64_t region_bytes)
{
    static struct shm_space space = {.client = TEST_CLIENT};
    static struct shm_op op;
    add_region(&space, SHM_ROOT_REGION, UINT64_C(2) << 20, SHM_POOL_LASTING);
    add_region(&space, TEST_REGION, region_bytes, SHM_POOL_ANY);
    shm_store(&space.root->slots[shm_client_slot(TEST_CLIENT)].id, TEST_CLIENT);
    shm_op_init(&op, &space, SHM_PLACE_HOST);
    return &op;
}

void container_list(struct shm_op *op, const struct shm_definition *definition,
                    struct shm_handle *object)
{
    static uint64_t id = SHM_OBJECTS;
    struct shm_block *block;
    REQUIRE(shm_object_build(op, definition, NULL, &block) == SHM_OK);
    shm_store(&((struct shm_object *)shm_block_body(block))->id, ++id);
    shm_store(&op->space->root->objects[id % SHM_OBJECTS], shm_block_ref(block));
    shm_store(&block->owner, SHM_OWNER_OBJECT | id);
    REQUIRE(shm_handle_load(op, shm_block_ref(block), object) == SHM_OK);
}

struct shm_text container_check(struct shm_op *op)
{
    struct shm_text finding;
    struct shm_check *check = shm_check_new();
    enum shm_status status;
    REQUIRE(check);
    while ((status = shm_check_some(op, check, &finding)) == SHM_UNFINISHED)
        ;
    shm_check_free(op, check);
    REQUIRE(status == (finding.text[0] ? SHM_DAMAGED : SHM_OK));
    return finding;
}

void container_sweep(struct shm_op *op)
{
    struct shm_sweep sweep = {.reach = SHM_SWEEP_ALL, .thorough = true};
    enum shm_status status;
    while ((status = shm_sweep(op, &sweep)) == SHM_UNFINISHED)
        ;
    REQUIRE(status == SHM_OK);
}

struct shm_tuple scalar_tuple(struct shm_op *op, int64_t value)
{
    struct shm_tuple tuple = {0};
    struct shm_block *part;
    struct tstage_spec scalar = {.dtype = TSTAGE_INT64};
    REQUIRE(shm_tensor_alloc(op, &scalar, sizeof(value), SHM_PLACE_HOST, &part) == SHM_OK);
    *(int64_t *)shm_block_payload(part) = value;
    shm_tuple_add(&tuple, 0, part);
    return tuple;
}

int64_t release_scalar(const struct shm_read *read)
{
    int64_t value = *(int64_t *)shm_block_payload(read->tuple.parts[0]);
    shm_block_release(read->tuple.parts[0]);
    return value;
}

static int open_fds(void)
{
    int count = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (listing && readdir(listing))
        count++;
    if (listing)
        closedir(listing);
    return count;
}

static int run_here(const struct test_case *test)
{
    alarm(CASE_SECONDS);
    int fds = open_fds();
    if (CU_initialize_registry() != CUE_SUCCESS ||
        !CU_add_test(CU_add_suite("unit", NULL, NULL), test->name, test->run) ||
        CU_run_all_tests() != CUE_SUCCESS)
        return EXIT_FAILURE;
    for (const CU_FailureRecord *failure = CU_get_failure_list(); failure; failure = failure->pNext)
        printf("# %s:%u: %s\n", failure->strFileName, failure->uiLineNumber, failure->strCondition);
    bool passed = CU_get_number_of_failures() == 0 && CU_get_number_of_asserts() > 0;
    CU_cleanup_registry();
    if (open_fds() != fds)
        printf("# %s left a descriptor open\n", test->name);
    return passed && open_fds() == fds ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(void)
{
    int count = 0;
    int failed = 0;
    for (const struct test_case *test = test_cases; test->name; test++) {
        fflush(stdout);
        pid_t child = fork();
        if (child == 0)
            exit(run_here(test));
        int status = -1;
        waitpid(child, &status, 0);
        bool ok = (status == 0) != test->must_fail;
        printf("%s %d - %s\n", ok ? "ok" : "not ok", ++count, test->name);
        failed += !ok;
    }
    printf("1..%d\n", count);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
