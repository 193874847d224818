/* Wait sets and their descriptor, through the public library. */
#include "with_broker.h"

#include <poll.h>
#include <pthread.h>

#define NOTHING UINT64_MAX

static tstage_wait_set *set;

static tstage_object *open_queue(tstage_client *by, const char *name, uint64_t capacity)
{
    tstage_object *queue;
    MUST(tstage_queue_open(by, name, OF_SCALARS(.capacity = capacity), &queue));
    return queue;
}

static uint64_t ready_within(int64_t timeout_ns)
{
    uint64_t tag;
    size_t count;
    MUST(tstage_wait_set_wait(set, &tag, 1, &count, timeout_ns));
    return count ? tag : NOTHING;
}

/* As an event loop waits. */
static uint64_t ready_by_descriptor(void)
{
    struct pollfd descriptor = {.events = POLLIN};
    MUST(tstage_wait_set_fd(set, &descriptor.fd));
    uint64_t tag = NOTHING;
    while (tag == NOTHING && poll(&descriptor, 1, -1) == 1)
        tag = ready_within(0);
    return tag;
}

static void every_source_signals_the_descriptor_and_nothing_is_taken(void)
{
    connect_to_new_broker();
    MUST(tstage_wait_set_create(&set));
    MUST(tstage_wait_set_fd(set, &(int){0}));
    tstage_object *queue = open_queue(client, "q", 1), *map, *feed, *snapshot;
    tstage_iterator *iterator;
    tstage_tensor *tensor;
    tstage_lease *lease;
    MUST(tstage_map_open(client, "m", OF_SCALARS(), &map));
    MUST(tstage_feed_open(client, "f", OF_SCALARS(), &feed));
    MUST(tstage_snapshot_open(client, "s", OF_SCALARS(), &snapshot));
    MUST(tstage_iterator_create(client, &scalar_spec, 1, &iterator));
    MUST(tstage_iterator_make(iterator, feed, 0, 1, 0));
    MUST(tstage_wait_set_add(set, 1, &TSTAGE_WATCH_OPTS(.object = queue)));
    MUST(tstage_wait_set_add(
        set, 2, &TSTAGE_WATCH_OPTS(.object = map, .interest = TSTAGE_WATCH_KEY, .key = 5)));
    MUST(tstage_wait_set_add(set, 3, &TSTAGE_WATCH_OPTS(.iterator = iterator)));
    MUST(tstage_wait_set_add(set, 4, &TSTAGE_WATCH_OPTS(.object = snapshot)));
    CU_ASSERT(tstage_wait_set_add(set, 4, &TSTAGE_WATCH_OPTS(.object = map)) ==
              TSTAGE_ALREADY_EXISTS);
    CU_ASSERT(tstage_wait_set_add(set, 5, &TSTAGE_WATCH_OPTS(.object = feed)) ==
              TSTAGE_INVALID_ARGUMENT);
    CU_ASSERT(ready_within(1000) == NOTHING);

    MUST(put_scalar(queue, 7));
    CU_ASSERT(ready_by_descriptor() == 1 && ready_by_descriptor() == 1);
    MUST(tstage_queue_lease(queue, &tensor, 1, 0, &lease));
    CU_ASSERT(value_of(tensor) == 7 && ready_within(0) == NOTHING);
    tstage_lease_release(lease);
    CU_ASSERT(ready_by_descriptor() == 1);
    MUST(tstage_wait_set_remove(set, 1));
    MUST(tstage_wait_set_add(set, 5,
                             &TSTAGE_WATCH_OPTS(.object = queue, .interest = TSTAGE_WATCH_ROOM)));
    CU_ASSERT(ready_within(0) == NOTHING);
    MUST(tstage_object_clear(queue, 0));
    CU_ASSERT(ready_by_descriptor() == 5 && ready_within(0) == NOTHING);

    const int64_t eight = 8;
    MUST(tstage_tensor_wrap(client, &scalar_spec, &eight, NULL, &tensor));
    MUST(tstage_map_put(map, 4, NULL, &tensor, 1, 0));
    CU_ASSERT(ready_within(0) == NOTHING);
    MUST(tstage_map_put(map, 5, NULL, &tensor, 1, 0));
    CU_ASSERT(ready_by_descriptor() == 2);
    MUST(tstage_feed_put(feed, &tensor, 1, 0));
    MUST(tstage_snapshot_publish(snapshot, NULL, &tensor, 1, 0));
    tstage_tensor_release(tensor);
    uint64_t seen = 0;
    for (int i = 0; i < 3; i++)
        seen |= UINT64_C(1) << ready_by_descriptor() % 64;
    CU_ASSERT(seen == (1 << 2 | 1 << 3 | 1 << 4));

    MUST(tstage_map_discard(map, 5, 0, NULL));
    MUST(tstage_iterator_get_next(iterator, &tensor, 1, 0));
    tstage_tensor_release(tensor);
    MUST(tstage_snapshot_latest(snapshot, 0, NULL, &tensor, 1, 0));
    CU_ASSERT(value_of(tensor) == 8 && ready_within(0) == NOTHING);

    tstage_iterator_release(iterator);
    CU_ASSERT(ready_by_descriptor() == 3);
    MUST(tstage_wait_set_remove(set, 3));
    CU_ASSERT(ready_within(0) == NOTHING);
    MUST(tstage_object_destroy(map));
    CU_ASSERT(ready_by_descriptor() == 2);
    MUST(tstage_wait_set_remove(set, 2));
    CU_ASSERT(ready_within(0) == NOTHING);
    tstage_object_close(snapshot);
    CU_ASSERT(ready_by_descriptor() == 4);
    tstage_wait_set_release(set);
    tstage_object_close(queue);
    tstage_object_close(map);
    tstage_object_close(feed);
    check_and_disconnect();
}

enum {
    ROUNDS = 3000
};

/* Answers each tuple of the first queue in the second or the third. */
static void *echo(void *argument)
{
    tstage_object **queues = argument;
    tstage_tensor *tensor;
    for (int round = 0; round < ROUNDS; round++) {
        if (tstage_queue_get(queues[0], &tensor, 1, TSTAGE_FOREVER) != TSTAGE_OK ||
            tstage_queue_put(queues[1 + round % 2], &tensor, 1, TSTAGE_FOREVER) != TSTAGE_OK)
            abort();
        tstage_tensor_release(tensor);
    }
    return NULL;
}

static void play_ping_pong(bool two_containers, bool by_descriptor)
{
    connect_to_new_broker();
    MUST(tstage_wait_set_create(&set));
    tstage_client *other = another_client("another");
    tstage_object *queues[] = {open_queue(client, "ping", 0), open_queue(client, "even", 0),
                               open_queue(two_containers ? other : client, "odd", 0)};
    for (uint64_t i = 1; i < 3; i++)
        MUST(tstage_wait_set_add(set, i, &TSTAGE_WATCH_OPTS(.object = queues[i])));
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, echo, queues) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        tstage_tensor *tensor;
        MUST(put_scalar(queues[0], round));
        uint64_t tag = by_descriptor ? ready_by_descriptor() : ready_within(TSTAGE_FOREVER);
        REQUIRE(tag == 1 + (uint64_t)round % 2);
        MUST(tstage_queue_get(queues[tag], &tensor, 1, 0));
        REQUIRE(value_of(tensor) == round);
    }
    pthread_join(thread, NULL);
    tstage_shutdown(two_containers ? other : client);
    CU_ASSERT(ready_within(TSTAGE_FOREVER) != NOTHING);
    tstage_wait_set_release(set);
    for (int i = 0; i < 3; i++)
        tstage_object_close(queues[i]);
    tstage_close(other);
    disconnect();
}

static void no_wake_is_lost(void)
{
    for (int way = 0; way < 4; way++)
        play_ping_pong(way & 1, way & 2);
}

const struct test_case test_cases[] = {
    CASE(every_source_signals_the_descriptor_and_nothing_is_taken),
    CASE(no_wake_is_lost),
    {0},
};
