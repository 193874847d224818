/* What only C callers can do, or get wrong, against a real broker. */
#include "with_broker.h"

#include <string.h>
#include <unistd.h>

static const struct tstage_spec any_bytes = {TSTAGE_UINT8, -1, {0}};

static tstage_object *open_queue(uint32_t components)
{
    struct tstage_spec specs[] = {any_bytes, any_bytes};
    tstage_object *queue;
    REQUIRE(
        tstage_queue_open(client, "q",
                          &TSTAGE_OBJECT_OPTS(.components = specs, .component_count = components),
                          &queue) == TSTAGE_OK);
    return queue;
}

static tstage_tensor *filled(int64_t bytes, int value)
{
    tstage_tensor *tensor;
    REQUIRE(tstage_tensor_alloc(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {bytes}}, NULL,
                                &tensor) == TSTAGE_OK);
    memset(tstage_tensor_data(tensor), value, (size_t)bytes);
    return tensor;
}

static void options_of_older_and_newer_releases_work(void)
{
    connect_to_new_broker();
    struct {
        struct tstage_connect_opts known;
        uint64_t unknown;
    } opts = {TSTAGE_CONNECT_OPTS(.socket = tstage_broker_socket(broker), .device = "nonsense"), 0};
    tstage_client *other = NULL;
    opts.known.size = offsetof(struct tstage_connect_opts, container);
    CU_ASSERT(tstage_connect(&opts.known, &other) == TSTAGE_OK);
    tstage_close(other);

    opts.known.size = sizeof(opts);
    opts.known.device = NULL;
    CU_ASSERT(tstage_connect(&opts.known, &other) == TSTAGE_OK);
    tstage_close(other);
    opts.unknown = 1;
    CU_ASSERT(tstage_connect(&opts.known, &other) == TSTAGE_INVALID_ARGUMENT);
    opts.known.size = 0;
    CU_ASSERT(tstage_connect(&opts.known, &other) == TSTAGE_INVALID_ARGUMENT);
    disconnect();
}

static void a_tensor_outlives_its_queue_its_client_and_the_broker(void)
{
    connect_to_new_broker();
    tstage_object *queue = open_queue(1);
    tstage_tensor *sent = filled(1 << 20, 7), *got;
    const void *address = tstage_tensor_data(sent);
    REQUIRE(tstage_queue_put(queue, &sent, 1, 0) == TSTAGE_OK);
    CU_ASSERT(tstage_tensor_spent(sent) && !tstage_tensor_data(sent));
    CU_ASSERT(tstage_queue_put(queue, &sent, 1, 0) == TSTAGE_FAILED_PRECONDITION);
    REQUIRE(tstage_queue_get(queue, &got, 1, 0) == TSTAGE_OK);
    CU_ASSERT(tstage_object_destroy(queue) == TSTAGE_OK);
    disconnect();

    CU_ASSERT(tstage_queue_get(queue, &got, 1, 0) == TSTAGE_FAILED_PRECONDITION);
    CU_ASSERT(tstage_tensor_data(got) == address &&
              ((char *)tstage_tensor_data(got))[(1 << 20) - 1] == 7);
    tstage_tensor_release(got);
    tstage_object_close(queue);
    tstage_tensor_release(sent);
}

static void one_tensor_twice_in_a_put_arrives_as_two_buffers(void)
{
    connect_to_new_broker();
    tstage_object *queue = open_queue(2);
    tstage_tensor *sent = filled(100, 9), *got[2];
    REQUIRE(tstage_queue_put(queue, (tstage_tensor *[]){sent, sent}, 2, 0) == TSTAGE_OK);
    REQUIRE(tstage_queue_get(queue, got, 2, 0) == TSTAGE_OK);
    CU_ASSERT(tstage_tensor_data(got[0]) != tstage_tensor_data(got[1]));
    CU_ASSERT(memcmp(tstage_tensor_data(got[0]), tstage_tensor_data(got[1]), 100) == 0);
    CU_ASSERT(tstage_check(client, 0) == TSTAGE_OK);
    tstage_tensor_release(got[0]);
    tstage_tensor_release(got[1]);
    tstage_tensor_release(sent);
    tstage_object_close(queue);
    disconnect();
}

static tstage_client *second_client(const char *container)
{
    tstage_client *other;
    REQUIRE(tstage_connect(&TSTAGE_CONNECT_OPTS(.socket = tstage_broker_socket(broker),
                                                .container = container),
                           &other) == TSTAGE_OK);
    return other;
}

static void a_put_moves_another_clients_tensor_within_a_container_and_else_copies(void)
{
    connect_to_new_broker();
    tstage_object *queue = open_queue(1);
    for (int same = 0; same < 2; same++) {
        tstage_client *other = second_client(same ? NULL : "elsewhere");
        tstage_tensor *sent, *got;
        REQUIRE(tstage_tensor_alloc(other, &(struct tstage_spec){TSTAGE_UINT8, 1, {8 << 20}}, NULL,
                                    &sent) == TSTAGE_OK);
        char *view = tstage_tensor_data(tstage_tensor_retain(sent));
        view[0] = 1;
        REQUIRE(tstage_queue_put(queue, &sent, 1, 0) == TSTAGE_OK);
        CU_ASSERT(tstage_tensor_spent(sent) == same);
        view[0] = 2;
        tstage_tensor_release(sent);
        tstage_tensor_release(sent);
        tstage_close(other);
        REQUIRE(tstage_queue_get(queue, &got, 1, 0) == TSTAGE_OK);
        CU_ASSERT(*(char *)tstage_tensor_data(got) == 1 + same);
        CU_ASSERT(tstage_check(client, TSTAGE_FOREVER) == TSTAGE_OK);
        tstage_tensor_release(got);
    }
    tstage_object_close(queue);
    disconnect();
}

static void a_failed_put_leaves_a_tensor_with_its_own_client(void)
{
    connect_to_new_broker();
    tstage_client *other = second_client(NULL);
    tstage_object *queue = open_queue(1), *same;
    tstage_tensor *kept = filled(100, 5);
    REQUIRE(tstage_queue_open(other, "q", NULL, &same) == TSTAGE_OK);
    REQUIRE(tstage_object_finish(queue, 0) == TSTAGE_OK);
    CU_ASSERT(tstage_queue_put(same, &kept, 1, 0) == TSTAGE_FAILED_PRECONDITION);
    tstage_object_close(same);
    tstage_close(other);

    CU_ASSERT(tstage_check(client, TSTAGE_FOREVER) == TSTAGE_OK);
    tstage_tensor *next = filled(100, 6);
    CU_ASSERT(*(char *)tstage_tensor_data(kept) == 5);
    tstage_tensor_release(next);
    tstage_tensor_release(kept);
    tstage_object_close(queue);
    disconnect();
}

static void a_variable_of_another_container_is_no_ref_to_its_namesake(void)
{
    connect_to_new_broker();
    tstage_client *other = second_client("elsewhere");
    struct tstage_object_opts scalar =
        TSTAGE_OBJECT_OPTS(.components = &(struct tstage_spec){.dtype = TSTAGE_INT64},
                           .component_count = 1);
    tstage_tensor *ours, *theirs, *last = NULL;
    REQUIRE(tstage_temporary_variable_create(client, "v", &scalar, &ours) == TSTAGE_OK);
    REQUIRE(tstage_temporary_variable_create(other, "v", &scalar, &theirs) == TSTAGE_OK);
    CU_ASSERT(tstage_temporary_variable_destroy(client, "v", theirs, &last) ==
              TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(tstage_temporary_variable_destroy(client, "v", ours, &last) == TSTAGE_OK);
    tstage_tensor_release(last);
    tstage_tensor_release(theirs);
    tstage_tensor_release(ours);
    tstage_close(other);
    disconnect();
}

static void a_write_to_a_closed_standard_stream_does_not_reach_the_broker(void)
{
    connect_to_new_broker();
    int input = dup(STDIN_FILENO);
    close(STDIN_FILENO);
    tstage_client *other = second_client(NULL);
    CU_ASSERT(write(STDIN_FILENO, "text", 4) < 0);
    tstage_close(other);
    dup2(input, STDIN_FILENO);
    close(input);
    disconnect();
}

static void strided_and_streamed_writes_match_a_plain_loop(void)
{
    enum {
        ROWS = 5,
        STRIDE = 4000
    };
    static unsigned char source[ROWS * STRIDE];
    for (size_t i = 0; i < sizeof(source); i++)
        source[i] = (unsigned char)(1 + random_below(255));
    connect_to_new_broker();
    for (int round = 0; round < 60; round++) {
        int64_t step = 1 + (int64_t)random_below(2);
        int64_t columns = 1 + (int64_t)random_below((uint64_t)(STRIDE / step));
        uint64_t offset = 1 + random_below(200);
        tstage_tensor *target = filled(round % 2 ? 4 << 20 : 1 << 15, 0), *rows;
        const unsigned char *last_row = source + (size_t)(ROWS - 1) * STRIDE;
        REQUIRE(tstage_tensor_wrap(client, &(struct tstage_spec){TSTAGE_UINT8, 2, {ROWS, columns}},
                                   last_row, (int64_t[]){-STRIDE, step}, &rows) == TSTAGE_OK);
        CU_ASSERT(tstage_tensor_write(target, tstage_tensor_nbytes(target), rows) ==
                  TSTAGE_INVALID_ARGUMENT);
        REQUIRE(tstage_tensor_write(target, offset, rows) == TSTAGE_OK);

        const unsigned char *written = (unsigned char *)tstage_tensor_data(target) + offset;
        int wrong = written[-1] + written[ROWS * columns];
        for (int64_t i = 0; i < ROWS * columns; i++)
            wrong += written[i] != last_row[i % columns * step - i / columns * STRIDE];
        CU_ASSERT(wrong == 0);
        tstage_tensor_release(rows);
        tstage_tensor_release(target);
    }
    disconnect();
}

static void calls_on_the_wrong_kind_or_on_null_are_refused(void)
{
    connect_to_new_broker();
    tstage_object *queue = open_queue(1);
    tstage_tensor *tensor = NULL;
    tstage_lock *lock = NULL;
    CU_ASSERT(tstage_map_get(queue, 0, NULL, &tensor, 1, 0) == TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT_PTR_NOT_NULL(strstr(tstage_last_error(), "queue 'q'"));
    CU_ASSERT(tstage_mutex_lock(queue, 0, &lock) == TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(tstage_queue_put(queue, &tensor, 1, 0) == TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(tstage_queue_get(NULL, &tensor, 1, 0) == TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(tstage_tensor_alloc(NULL, &(struct tstage_spec){.dtype = TSTAGE_BOOL}, NULL,
                                  &tensor) == TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(tstage_lock_consume(&lock) == TSTAGE_FAILED_PRECONDITION);
    tstage_object_close(queue);
    disconnect();
}

static void a_lock_outlives_its_handle_and_its_client(void)
{
    connect_to_new_broker();
    tstage_client *other = second_client(NULL);
    tstage_object *mutex, *same;
    tstage_lock *lock, *shared, *next;
    REQUIRE(tstage_mutex_open(other, "m", NULL, &mutex) == TSTAGE_OK &&
            tstage_mutex_open(client, "m", NULL, &same) == TSTAGE_OK);
    REQUIRE(tstage_mutex_lock(mutex, 0, &lock) == TSTAGE_OK &&
            tstage_lock_share(lock, &shared) == TSTAGE_OK);
    tstage_object_close(mutex);
    tstage_close(other);
    CU_ASSERT(tstage_lock_consume(&lock) == TSTAGE_FAILED_PRECONDITION);
    CU_ASSERT(tstage_mutex_lock(same, 0, &next) == TSTAGE_TIMEOUT);
    tstage_lock_release(shared);
    CU_ASSERT(tstage_lock_consume(&lock) == TSTAGE_OK && !lock);
    REQUIRE(tstage_mutex_lock(same, 0, &next) == TSTAGE_OK);
    CU_ASSERT_FALSE(tstage_lock_owner_died(next));
    tstage_lock_release(next);
    tstage_object_close(same);
    disconnect();
}

const struct test_case test_cases[] = {
    CASE(options_of_older_and_newer_releases_work),
    CASE(a_tensor_outlives_its_queue_its_client_and_the_broker),
    CASE(one_tensor_twice_in_a_put_arrives_as_two_buffers),
    CASE(a_put_moves_another_clients_tensor_within_a_container_and_else_copies),
    CASE(a_failed_put_leaves_a_tensor_with_its_own_client),
    CASE(a_variable_of_another_container_is_no_ref_to_its_namesake),
    CASE(a_write_to_a_closed_standard_stream_does_not_reach_the_broker),
    CASE(strided_and_streamed_writes_match_a_plain_loop),
    CASE(calls_on_the_wrong_kind_or_on_null_are_refused),
    CASE(a_lock_outlives_its_handle_and_its_client),
    {0},
};
