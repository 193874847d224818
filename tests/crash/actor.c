/* Runs the commands in its arguments against $TSTAGE_SOCKET, says "done" after each, and is then
 * killed holding all that it got. A command is a word and two numbers, as in "map-put 7 3". The
 * tables have two int64 components; a put fills both with its first number, and the second number
 * is a set of components. */
#include "../support/must.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WAIT_NS INT64_C(30000000000)
#define BRIEF_WAIT_NS 1000000

static const struct tstage_spec components[] = {{TSTAGE_INT64, -1, {0}}, {TSTAGE_INT64, -1, {0}}};
static tstage_client *client;
static tstage_client *supplier; /* of the tensors that are put */
static tstage_object *map, *queue, *feed, *mutex;
static tstage_iterator *iterator;
static tstage_lock *lock;

static struct {
    int64_t number;
    int32_t indices[2];
    size_t count;
    tstage_tensor *tensors[2];
} step;

/* The first keeps a view, so that the put has a holder to record. */
static tstage_tensor **values(void)
{
    for (size_t i = 0; i < step.count; i++) {
        must(tstage_tensor_alloc(supplier, &(struct tstage_spec){TSTAGE_INT64, 1, {4}}, NULL,
                                 &step.tensors[i]));
        for (int j = 0; j < 4; j++)
            ((int64_t *)tstage_tensor_data(step.tensors[i]))[j] = step.number;
    }
    tstage_tensor_retain(step.tensors[0]);
    return step.tensors;
}

static int timed_out(int status)
{
    return status == TSTAGE_TIMEOUT ? TSTAGE_OK : TSTAGE_FAILED_PRECONDITION;
}

static int table_command(const char *word)
{
    int64_t key;
    if (strcmp(word, "map-put") == 0)
        return tstage_map_put(map, step.number, step.indices, values(), step.count, WAIT_NS);
    if (strcmp(word, "map-get") == 0)
        return tstage_map_get(map, step.number, step.indices, step.tensors, step.count, WAIT_NS);
    if (strcmp(word, "map-peek") == 0)
        return tstage_map_peek(map, step.number, step.indices, step.tensors, step.count, WAIT_NS);
    if (strcmp(word, "map-pop") == 0)
        return tstage_map_pop(map, &key, step.indices, step.tensors, step.count, WAIT_NS);
    if (strcmp(word, "map-miss") == 0)
        return timed_out(tstage_map_get(map, step.number, step.indices, step.tensors, step.count,
                                        BRIEF_WAIT_NS));
    if (strcmp(word, "map-discard") == 0)
        return tstage_map_discard(map, step.number, WAIT_NS, NULL);
    if (strcmp(word, "map-clear") == 0)
        return tstage_object_clear(map, WAIT_NS);
    if (strcmp(word, "queue-put") == 0)
        return tstage_queue_put(queue, values(), 2, WAIT_NS);
    if (strcmp(word, "queue-get") == 0)
        return tstage_queue_get(queue, step.tensors, 2, WAIT_NS);
    if (strcmp(word, "queue-clear") == 0)
        return tstage_object_clear(queue, WAIT_NS);
    if (strcmp(word, "queue-finish") == 0)
        return tstage_object_finish(queue, WAIT_NS);
    if (strcmp(word, "feed-put") == 0)
        return tstage_feed_put(feed, values(), 2, WAIT_NS);
    if (strcmp(word, "feed-join") == 0)
        return tstage_iterator_make(iterator, feed, 0, 1, WAIT_NS);
    return strcmp(word, "feed-get") == 0
               ? tstage_iterator_get_next(iterator, step.tensors, 2, WAIT_NS)
               : TSTAGE_INVALID_ARGUMENT;
}

/* Leaves idle blocks side by side, recycles one, and then asks for more than the heap has in one
 * piece. */
static int churn(void)
{
    tstage_tensor *tensors[4];
    for (int i = 0; i < 4; i++)
        must(tstage_tensor_alloc(client,
                                 &(struct tstage_spec){TSTAGE_UINT8, 1, {(i % 3 + 1) << 19}}, NULL,
                                 &tensors[i]));
    for (int i = 0; i < 4; i++)
        tstage_tensor_release(tensors[i]);
    must(tstage_tensor_alloc(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {1 << 19}}, NULL,
                             tensors));
    tstage_tensor_release(tensors[0]);
    return tstage_tensor_alloc(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {step.number << 20}},
                               NULL, tensors);
}

static int command(const char *word)
{
    static uint8_t token[TSTAGE_LOCK_TOKEN_SIZE];
    struct tstage_object_opts scalar =
        TSTAGE_OBJECT_OPTS(.components = &(struct tstage_spec){.dtype = TSTAGE_INT64},
                           .component_count = 1);
    tstage_lock *never;
    if (strcmp(word, "lock") == 0)
        return tstage_mutex_lock(mutex, WAIT_NS, &lock);
    if (strcmp(word, "lock-miss") == 0)
        return timed_out(tstage_mutex_lock(mutex, 0, &never));
    if (strcmp(word, "consume") == 0)
        return tstage_lock_consume(&lock);
    if (strcmp(word, "transfer") == 0)
        return tstage_lock_transfer(&lock, step.number * 1000000, token);
    if (strcmp(word, "variable") == 0)
        return tstage_variable_open(client, "variable", &scalar, step.tensors);
    if (strcmp(word, "temporary") == 0)
        return tstage_temporary_variable_create(client, "temporary", &scalar, step.tensors);
    if (strcmp(word, "check") == 0)
        return tstage_check(client, WAIT_NS);
    if (strcmp(word, "second-client") == 0)
        return tstage_connect(NULL, &supplier);
    if (strcmp(word, "close-queue") == 0) {
        tstage_object_close(queue);
        return TSTAGE_OK;
    }
    return strcmp(word, "churn") == 0 ? churn() : table_command(word);
}

int main(int argc, char **argv)
{
    must(tstage_connect(&TSTAGE_CONNECT_OPTS(.spin_ns = -1), &client));
    supplier = client;
    must(tstage_map_open(client, "map", NULL, &map));
    must(tstage_queue_open(client, "queue", NULL, &queue));
    must(tstage_feed_open(client, "feed", NULL, &feed));
    must(tstage_mutex_open(client, "mutex", NULL, &mutex));
    must(tstage_iterator_create(client, components, 2, &iterator));
    for (int i = 1; i < argc; i++) {
        char *rest = argv[i];
        const char *word = strsep(&rest, " ");
        step.number = rest ? strtoll(rest, &rest, 10) : 0;
        long set = rest && *rest ? strtol(rest, NULL, 10) : 3;
        step.count = 0;
        for (int32_t index = 0; index < 2; index++)
            if (set >> index & 1)
                step.indices[step.count++] = index;
        must(command(word));
        dprintf(STDOUT_FILENO, "done\n");
    }
    return raise(SIGKILL);
}
