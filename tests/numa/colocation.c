/* Each refusal fires, and each rightful use passes. */
#include "guest.h"

#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* A refusal names both sides and the remedy. */
#define THREAD_REFUSED(call)                                                                       \
    REFUSED(call, TSTAGE_COLOCATION_ERROR, "is on numa:1", "of numa:0", "device=\"numa:1\"")
#define TENSOR_REFUSED(call, where)                                                                \
    REFUSED(call, TSTAGE_COLOCATION_ERROR, "is on numa:1", where, "to(\"numa:1\")")

struct objects {
    tstage_client *client;
    tstage_object *queue, *map, *feed, *mutex;
    tstage_iterator *iterator; /* on the feed */
};

/* Leaves the caller on node 1, with one object of each kind there. */
static struct objects objects_on_node_1(uint32_t flags)
{
    OK(start_broker("auto"));
    struct objects made = {.client = connect_on("numa:1")};
    struct tstage_object_opts opts = definition(NULL, flags);
    OK(tstage_map_open(made.client, "map", &opts, &made.map));
    OK(tstage_feed_open(made.client, "feed", &opts, &made.feed));
    OK(tstage_mutex_open(made.client, "mutex", &TSTAGE_OBJECT_OPTS(.flags = flags), &made.mutex));
    made.queue = open_queue(made.client, NULL, flags);
    OK(tstage_iterator_create(made.client, opts.components, 1, &made.iterator));
    OK(tstage_iterator_make(made.iterator, made.feed, 0, 1, 0));
    return made;
}

static int64_t violations_of_queue(tstage_client *client)
{
    json_t *queue = newest(client, "objects");
    EXPECT(text_is(queue, "name", "work"));
    return number_in(queue, "colocation_violations");
}

CASE(connect_binds_the_caller_to_its_node)
{
    OK(start_broker("auto"));
    EXPECT(text_is(newest(connect_on(NULL), "clients"), "cpus", "0-3"));
    run_on(ALL_CPUS & ~CPUS_OF_NODE_1);
    EXPECT(text_is(newest(connect_on(NULL), "clients"), "cpus", "0-1,3"));
    tstage_client *client = connect_on("numa:0");
    EXPECT(allowed_cpus() == CPUS_OF_NODE_0);
    EXPECT(text_is(newest(client, "clients"), "device", "numa:0"));
    EXPECT(node_of_pages(alloc(client, 64, NULL)) == 0);
}

CASE(connect_stays_within_an_inherited_cpu_mask)
{
    OK(start_broker("auto"));
    run_on(CPU_1 | CPUS_OF_NODE_2);
    tstage_client *client = NULL;
    REFUSED(tstage_connect(&TSTAGE_CONNECT_OPTS(.device = "numa:1"), &client),
            TSTAGE_COLOCATION_ERROR, "node 1", "taskset");
    EXPECT(allowed_cpus() == (CPU_1 | CPUS_OF_NODE_2));
    client = connect_on("numa:0");
    EXPECT(allowed_cpus() == CPU_1);
    EXPECT(text_is(newest(client, "clients"), "cpus", "1"));
}

CASE(client_from_another_node_cannot_open_any_kind_of_object)
{
    struct objects objects = objects_on_node_1(0);
    struct tstage_object_opts opts = definition("numa:1", 0);
    tstage_object *object = NULL;
    tstage_tensor *tensor = NULL;
    OK(tstage_variable_open(objects.client, "variable", &opts, &tensor));

    run_on(ALL_CPUS);
    tstage_client *stranger = connect_on("numa:0");
    THREAD_REFUSED(tstage_queue_open(stranger, "work", NULL, &object));
    THREAD_REFUSED(tstage_map_open(stranger, "map", NULL, &object));
    THREAD_REFUSED(tstage_feed_open(stranger, "feed", NULL, &object));
    THREAD_REFUSED(tstage_mutex_open(stranger, "mutex", NULL, &object));
    THREAD_REFUSED(tstage_variable_open(stranger, "variable", NULL, &tensor));
    THREAD_REFUSED(tstage_queue_open(stranger, "new", &opts, &object));
    EXPECT(json_array_size(status_list(stranger, "objects")) == 5);
}

CASE(unbound_client_is_refused_wherever_it_happens_to_run)
{
    objects_on_node_1(0);
    tstage_client *unbound = connect_on(NULL);
    tstage_object *queue = NULL;
    run_on(CPU_0 | CPUS_OF_NODE_1);
    THREAD_REFUSED(tstage_queue_open(unbound, "work", NULL, &queue));
    run_on(CPUS_OF_NODE_1);
    OK(tstage_queue_open(unbound, "work", NULL, &queue));
}

CASE(moved_client_is_refused_every_use_until_it_returns)
{
    struct objects objects = objects_on_node_1(0);
    tstage_tensor *value = alloc(objects.client, 64, NULL), *out = NULL;
    tstage_lock *lock = NULL;
    int64_t key;
    OK(put_one(objects.client, objects.queue));

    run_on(CPUS_OF_NODE_0);
    THREAD_REFUSED(tstage_queue_put(objects.queue, &value, 1, 0));
    THREAD_REFUSED(tstage_queue_get(objects.queue, &out, 1, 0));
    THREAD_REFUSED(tstage_queue_peek(objects.queue, 0, &out, 1, 0));
    THREAD_REFUSED(tstage_map_put(objects.map, 1, NULL, &value, 1, 0));
    THREAD_REFUSED(tstage_map_get(objects.map, 1, NULL, &out, 1, 0));
    THREAD_REFUSED(tstage_map_peek(objects.map, 1, NULL, &out, 1, 0));
    THREAD_REFUSED(tstage_map_pop(objects.map, &key, NULL, &out, 1, 0));
    THREAD_REFUSED(tstage_feed_put(objects.feed, &value, 1, 0));
    THREAD_REFUSED(tstage_iterator_get_next(objects.iterator, &out, 1, 0));
    THREAD_REFUSED(tstage_iterator_make(objects.iterator, objects.queue, 0, 1, 0));
    THREAD_REFUSED(tstage_mutex_lock(objects.mutex, 0, &lock));
    EXPECT(violations_of_queue(objects.client) == 4);

    run_on(CPUS_OF_NODE_1);
    OK(tstage_queue_get(objects.queue, &out, 1, 0));
    OK(tstage_map_put(objects.map, 1, NULL, &value, 1, 0));
    OK(tstage_map_pop(objects.map, &key, NULL, &value, 1, 0));
    OK(tstage_feed_put(objects.feed, &value, 1, 0));
    OK(tstage_iterator_get_next(objects.iterator, &out, 1, 0));
    OK(tstage_mutex_lock(objects.mutex, 0, &lock));
    EXPECT(node_of_pages(out) == 1 && violations_of_queue(objects.client) == 4);
}

static int hand_off(const struct objects *objects)
{
    tstage_tensor *tensor = NULL;
    int status = put_one(objects->client, objects->queue);
    if (status == TSTAGE_OK)
        status = tstage_queue_get(objects->queue, &tensor, 1, 0);
    tstage_tensor_release(tensor);
    return status;
}

CASE(move_is_caught_with_no_system_call)
{
    struct objects objects = objects_on_node_1(0);
    atomic_int *hand_offs =
        mmap(NULL, sizeof(*hand_offs), PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    if (child == 0) {
        /* The first refusal may allocate the room for its text. */
        OK(hand_off(&objects));
        run_on(CPUS_OF_NODE_0);
        THREAD_REFUSED(hand_off(&objects));
        run_on(CPUS_OF_NODE_1);
        filter_system_calls((int[]){SYS_exit_group}, 1, SECCOMP_RET_ALLOW,
                            SECCOMP_RET_KILL_PROCESS);
        int status;
        while ((status = hand_off(&objects)) == TSTAGE_OK)
            ++*hand_offs;
        _exit(status != TSTAGE_COLOCATION_ERROR);
    }
    int status = -1;
    run_on(CPU_1);
    while (*hand_offs < 1000)
        EXPECT(waitpid(child, &status, WNOHANG) == 0);
    EXPECT(sched_setaffinity(child, sizeof(long), (cpu_set_t *)&(long){CPU_0}) == 0);
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

CASE(tensor_from_another_device_is_refused_and_an_explicit_copy_passes)
{
    struct objects objects = objects_on_node_1(0);
    tstage_tensor *remote = alloc(objects.client, 64, "numa:0");
    tstage_tensor *unplaced = alloc(objects.client, 64, "host"), *copy = NULL;
    memset(tstage_tensor_data(remote), 7, 64);
    TENSOR_REFUSED(tstage_queue_put(objects.queue, &remote, 1, 0), "tensor is on numa:0");
    TENSOR_REFUSED(tstage_map_put(objects.map, 1, NULL, &remote, 1, 0), "tensor is on numa:0");
    TENSOR_REFUSED(tstage_feed_put(objects.feed, &remote, 1, 0), "tensor is on numa:0");
    TENSOR_REFUSED(tstage_queue_put(objects.queue, &unplaced, 1, 0), "tensor is on host");

    OK(tstage_tensor_copy(objects.client, remote, &TSTAGE_TENSOR_OPTS(.device = "numa:1"), &copy));
    OK(tstage_queue_put(objects.queue, &copy, 1, 0));
    OK(tstage_queue_get(objects.queue, &copy, 1, 0));
    EXPECT(node_of_pages(remote) == 0 && node_of_pages(copy) == 1);
    EXPECT(memcmp(tstage_tensor_data(copy), tstage_tensor_data(remote), 64) == 0);
}

CASE(object_on_the_host_takes_any_thread_and_tensor)
{
    OK(start_broker("auto"));
    tstage_client *client = connect_on("numa:1");
    tstage_object *queue = open_queue(client, "host", 0);
    OK(put_one(client, queue));
    run_on(CPUS_OF_NODE_0);
    tstage_tensor *tensor = NULL;
    OK(tstage_queue_get(queue, &tensor, 1, 0));
    EXPECT(strcmp(tstage_tensor_device(tensor), "numa:1") == 0 && node_of_pages(tensor) == 1);
}

static void *consume_on_node_0(void *lock)
{
    run_on(CPUS_OF_NODE_0);
    THREAD_REFUSED(tstage_lock_consume(lock));
    return NULL;
}

CASE(lock_consumed_on_another_node_stays_held)
{
    struct objects objects = objects_on_node_1(0);
    tstage_lock *lock = NULL, *second = NULL;
    pthread_t thread;
    OK(tstage_mutex_lock(objects.mutex, 0, &lock));
    EXPECT(pthread_create(&thread, NULL, consume_on_node_0, &lock) == 0);
    pthread_join(thread, NULL);
    EXPECT(lock && tstage_mutex_lock(objects.mutex, 0, &second) == TSTAGE_TIMEOUT);
    OK(tstage_lock_consume(&lock));
    OK(tstage_mutex_lock(objects.mutex, 0, &second));
}

CASE(lock_token_is_adopted_only_on_the_mutexs_node)
{
    struct objects objects = objects_on_node_1(0);
    tstage_lock *lock = NULL;
    uint8_t token[TSTAGE_LOCK_TOKEN_SIZE];
    OK(tstage_mutex_lock(objects.mutex, 0, &lock));
    OK(tstage_lock_transfer(&lock, INT64_C(60000000000), token));
    run_on(ALL_CPUS);
    THREAD_REFUSED(tstage_lock_adopt(connect_on("numa:0"), token, sizeof(token), &lock));
    run_on(ALL_CPUS);
    OK(tstage_lock_adopt(connect_on("numa:1"), token, sizeof(token), &lock));
    OK(tstage_lock_consume(&lock));
}

CASE(warn_mode_allows_each_breach_and_counts_it)
{
    struct objects objects = objects_on_node_1(TSTAGE_COLOCATION_WARN);
    tstage_tensor *tensor = alloc(objects.client, 64, "numa:0");
    tstage_lock *lock = NULL;
    OK(hand_off(&objects));
    OK(tstage_mutex_lock(objects.mutex, 0, &lock));
    EXPECT(violations_of_queue(objects.client) == 0);
    OK(tstage_queue_put(objects.queue, &tensor, 1, 0));
    EXPECT(violations_of_queue(objects.client) == 1);

    run_on(ALL_CPUS);
    tstage_client *stranger = connect_on("numa:0");
    tstage_object *queue = NULL;
    OK(tstage_queue_open(stranger, "work", NULL, &queue));
    OK(tstage_queue_get(queue, &tensor, 1, 0));
    EXPECT(violations_of_queue(stranger) == 2 && node_of_pages(tensor) == 0);
    OK(tstage_lock_consume(&lock));
    json_t *mutex = json_array_get(status_list(stranger, "objects"), 2);
    EXPECT(text_is(mutex, "name", "mutex") && number_in(mutex, "colocation_violations") == 1);
}

CASE(warn_mode_counts_a_variable_opened_from_another_node)
{
    OK(start_broker("auto"));
    struct tstage_object_opts opts = definition("numa:1", TSTAGE_COLOCATION_WARN);
    tstage_tensor *tensor = NULL;
    OK(tstage_variable_open(connect_on("numa:1"), "weights", &opts, &tensor));
    run_on(ALL_CPUS);
    tstage_client *stranger = connect_on("numa:0");
    OK(tstage_variable_open(stranger, "weights", NULL, &tensor));
    EXPECT(number_in(newest(stranger, "objects"), "colocation_violations") == 1);
}
