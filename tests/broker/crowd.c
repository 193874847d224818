/* Many clients, cheaply.
 *
 *   crowd stay SOCKET N   N processes put their numbers into the queue "roll", and stay
 *   crowd pass SOCKET N   N connections, one after another, each make one hand-off through it
 *   crowd work            a producer and a consumer on $TSTAGE_SOCKET, until they are killed */
#include "../support/must.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE_NS INT64_C(20000000000)

static tstage_client *join(const char *socket)
{
    tstage_client *client;
    must(tstage_connect(
        &TSTAGE_CONNECT_OPTS(.socket = socket, .container = "job", .timeout_ns = PATIENCE_NS),
        &client));
    return client;
}

static tstage_tensor *numbers(tstage_client *client, int64_t number, int64_t count)
{
    struct tstage_spec spec = {TSTAGE_INT64, count > 1, {count}};
    tstage_tensor *tensor;
    must(tstage_tensor_alloc(client, &spec, NULL, &tensor));
    *(int64_t *)tstage_tensor_data(tensor) = number;
    return tensor;
}

static void put(tstage_object *queue, tstage_tensor *tensor)
{
    must(tstage_queue_put(queue, &tensor, 1, TSTAGE_FOREVER));
    tstage_tensor_release(tensor);
}

static void take(tstage_object *queue)
{
    tstage_tensor *tensor;
    must(tstage_queue_get(queue, &tensor, 1, TSTAGE_FOREVER));
    tstage_tensor_release(tensor);
}

static void stay(const char *socket, long count)
{
    long number = 0;
    while (number < count && fork() > 0)
        number++;
    if (number < count) {
        tstage_client *client = join(socket);
        tstage_object *queue;
        must(tstage_queue_open(client, "roll", NULL, &queue));
        numbers(client, 0, 1); /* for the broker to take back */
        put(queue, numbers(client, number, 1));
    }
    pause();
}

static void pass(const char *socket, long count)
{
    for (long number = 0; number < count; number++) {
        tstage_client *client = join(socket);
        tstage_object *queue;
        must(tstage_queue_open(client, "roll", NULL, &queue));
        put(queue, numbers(client, number, 1));
        take(queue);
        tstage_object_close(queue);
        tstage_close(client);
    }
}

static void work(const char *socket)
{
    bool producing = fork() == 0;
    tstage_client *client = join(socket);
    struct tstage_spec any = {TSTAGE_INT64, -1, {0}};
    tstage_object *queue;
    must(tstage_queue_open(client, "work",
                           &TSTAGE_OBJECT_OPTS(.components = &any, .component_count = 1,
                                               .capacity = 4, .flags = TSTAGE_EPHEMERAL),
                           &queue));
    for (int64_t number = 0;; number++) {
        if (producing)
            put(queue, numbers(client, number, INT64_C(1) << number % 18));
        else
            take(queue);
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "work") == 0 && getenv("TSTAGE_SOCKET"))
        work(getenv("TSTAGE_SOCKET"));
    else if (argc == 4 && strcmp(argv[1], "stay") == 0)
        stay(argv[2], strtol(argv[3], NULL, 10));
    else if (argc == 4 && strcmp(argv[1], "pass") == 0)
        pass(argv[2], strtol(argv[3], NULL, 10));
    else
        return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
