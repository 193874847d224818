/* Leases, through the public library. */
#include "with_broker.h"

#include <string.h>

static tstage_object *open_queue(uint64_t capacity)
{
    tstage_object *queue;
    connect_to_new_broker();
    MUST(tstage_queue_open(client, "q", OF_SCALARS(.capacity = capacity), &queue));
    return queue;
}

/* Every tuple that was ever put is a job, and its value is its number. */
enum {
    JOBS = 20000,
    CAPACITY = 300
};
static struct {
    bool is_gone;
    uint32_t attempts;
    tstage_lease *lease;
} jobs[JOBS];

/* The job at a position among those that can be taken, or -1. */
static int64_t expected_at(int64_t oldest, int64_t put, uint64_t position)
{
    for (int64_t job = oldest; job < put; job++)
        if (!jobs[job].is_gone && !jobs[job].lease && position-- == 0)
            return job;
    return -1;
}

static void leases_agree_with_a_model(void)
{
    tstage_object *queue = open_queue(CAPACITY);
    int64_t oldest = 0, put = 0;
    uint64_t held = 0, size;
    for (int step = 1; put < JOBS; step++) {
        while (oldest < put && jobs[oldest].is_gone)
            oldest++;
        uint64_t action = random_below(100), position = action < 40 ? random_below(20) : 0;
        int64_t job = expected_at(oldest, put, position);
        int64_t any = oldest + (int64_t)random_below((uint64_t)(put - oldest) + 1);
        int expected = job < 0 ? TSTAGE_TIMEOUT : TSTAGE_OK;
        tstage_tensor *tensor = NULL;
        if (action < 25) {
            REQUIRE(put_scalar(queue, put) == (held < CAPACITY ? TSTAGE_OK : TSTAGE_TIMEOUT));
            put += held < CAPACITY;
            held += held < CAPACITY;
        } else if (action < 40) {
            REQUIRE(tstage_queue_peek(queue, (int64_t)position, &tensor, 1, 0) == expected);
        } else if (action < 45) {
            REQUIRE(tstage_queue_get(queue, &tensor, 1, 0) == expected);
            held -= job >= 0 && (jobs[job].is_gone = true);
        } else if (action < 65) {
            tstage_lease *lease = NULL;
            REQUIRE(tstage_queue_lease(queue, &tensor, 1, 0, &lease) == expected);
            if (job >= 0) {
                jobs[job].lease = lease;
                REQUIRE(tstage_lease_attempt(lease) == ++jobs[job].attempts &&
                        tstage_tensor_readonly(tensor));
            }
        } else if (action < 85) {
            if (jobs[any].lease) {
                MUST(tstage_lease_ack(&jobs[any].lease, 0));
                jobs[any].is_gone = true;
                held--;
            }
        } else {
            for (int64_t i = any; i < put && i < any + (action == 99 ? 60 : 1); i++) {
                tstage_lease_release(jobs[i].lease);
                jobs[i].lease = NULL;
            }
        }
        REQUIRE(!tensor || value_of(tensor) == job);
        MUST(tstage_object_size(queue, 0, &size));
        REQUIRE(size == held);
        if (step % 10000 == 0)
            MUST(tstage_check(client, TSTAGE_FOREVER));
    }
    for (int64_t job = oldest; job < put; job++)
        tstage_lease_release(jobs[job].lease);
    tstage_object_close(queue);
    check_and_disconnect();
}

static void a_finished_queue_ends_only_when_no_lease_is_out(void)
{
    tstage_object *queue = open_queue(0);
    tstage_tensor *tensor, *none;
    tstage_lease *lease;
    MUST(put_scalar(queue, 7));
    MUST(put_scalar(queue, 8));
    MUST(tstage_object_finish(queue, 0));
    MUST(tstage_queue_lease(queue, &tensor, 1, 0, &lease));
    MUST(tstage_object_clear(queue, 0));
    CU_ASSERT(tstage_queue_get(queue, &none, 1, 0) == TSTAGE_TIMEOUT);
    MUST(tstage_lease_ack(&lease, 0));
    CU_ASSERT(tstage_lease_ack(&lease, 0) == TSTAGE_FAILED_PRECONDITION);
    CU_ASSERT(tstage_queue_get(queue, &none, 1, 0) == TSTAGE_END_OF_SEQUENCE);
    tstage_tensor_release(scalar_of(client, 0));
    CU_ASSERT(value_of(tensor) == 7);
    tstage_object_close(queue);
    check_and_disconnect();
}

static void leases_drain_a_queue_that_has_taken_all_the_memory(void)
{
    tstage_object *queue;
    tstage_tensor *tensor;
    tstage_lease *lease;
    connect_to_broker_of("4M");
    MUST(tstage_queue_open(client, "q", OF_SCALARS(), &queue));
    int64_t put = 0, drained = 0;
    for (int status = TSTAGE_OK; status == TSTAGE_OK; put += status == TSTAGE_OK) {
        MUST(tstage_tensor_wrap(client, &scalar_spec, &put, NULL, &tensor));
        status = tstage_queue_put(queue, &tensor, 1, 0);
        tstage_tensor_release(tensor);
    }
    while (tstage_queue_lease(queue, &tensor, 1, 0, &lease) == TSTAGE_OK) {
        REQUIRE(value_of(tensor) == drained++);
        MUST(tstage_lease_ack(&lease, 0));
    }
    CU_ASSERT(put > 1000 && drained == put);
    tstage_object_close(queue);
    check_and_disconnect();
}

static void leases_are_limited_and_outlive_their_queue(void)
{
    enum {
        LIMIT = 16384
    };
    tstage_object *queue = open_queue(0);
    tstage_tensor *tensor;
    for (int job = 0; job < LIMIT; job++) {
        MUST(put_scalar(queue, job));
        MUST(tstage_queue_lease(queue, &tensor, 1, 0, &jobs[job].lease));
        REQUIRE(value_of(tensor) == job);
    }
    MUST(put_scalar(queue, LIMIT));
    CU_ASSERT(tstage_queue_lease(queue, &tensor, 1, 0, &jobs[LIMIT].lease) ==
              TSTAGE_RESOURCE_EXHAUSTED);
    CU_ASSERT(strstr(tstage_last_error(), "at most 16384 leases") != NULL);
    MUST(tstage_check(client, TSTAGE_FOREVER));

    MUST(tstage_object_destroy(queue));
    tstage_object_close(queue);
    char *status;
    MUST(tstage_client_status(client, &status));
    free(status);
    for (int job = 0; job < LIMIT; job += 2) {
        MUST(tstage_lease_ack(&jobs[job].lease, 0));
        tstage_lease_release(jobs[job + 1].lease);
    }
    check_and_disconnect();
}

const struct test_case test_cases[] = {
    CASE(leases_agree_with_a_model),
    CASE(a_finished_queue_ends_only_when_no_lease_is_out),
    CASE(leases_drain_a_queue_that_has_taken_all_the_memory),
    CASE(leases_are_limited_and_outlive_their_queue),
    {0},
};
