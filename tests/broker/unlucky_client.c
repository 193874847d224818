/* unlucky_client SOCKET TSTAGED FUNCTION...
 *
 * Does the same work again and again, with each function's first call failing, then its second, and
 * so on. Prints each that it failed. Exits with 1 at a wrong error, or once anything has leaked. */
#include "faults.h"

#include <tstage.h>

#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#define ELEMENTS (1 << 18) /* enough to need a region */

struct handles {
    tstage_broker *broker;
    tstage_client *client;
    tstage_object *map, *feed, *mutex;
    tstage_iterator *iterator;
    tstage_tensor *made, *got, *read, *variable;
    tstage_lock *lock;
    char *status;
};

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int status = (call);                                                                       \
        if (status != TSTAGE_OK)                                                                   \
            return status;                                                                         \
    } while (0)

static int work(struct handles *held, const char *socket, const char *program)
{
    static const struct tstage_spec spec = {TSTAGE_INT64, 1, {ELEMENTS}};
    struct tstage_object_opts declared =
        TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1);
    struct tstage_object_opts passing = declared;
    passing.flags = TSTAGE_EPHEMERAL;
    TRY(tstage_connect(&TSTAGE_CONNECT_OPTS(.socket = socket, .container = "job"), &held->client));
    TRY(tstage_map_open(held->client, "map", &passing, &held->map));
    TRY(tstage_feed_open(held->client, "feed", &passing, &held->feed));
    TRY(tstage_mutex_open(held->client, "mutex", &TSTAGE_OBJECT_OPTS(.flags = TSTAGE_EPHEMERAL),
                          &held->mutex));
    TRY(tstage_temporary_variable_create(held->client, "variable", &declared, &held->variable));
    TRY(tstage_iterator_create(held->client, &spec, 1, &held->iterator));
    TRY(tstage_iterator_make(held->iterator, held->feed, 0, 1, 0));
    TRY(tstage_mutex_lock(held->mutex, 0, &held->lock));
    TRY(tstage_tensor_alloc(held->client, &spec, NULL, &held->made));
    TRY(tstage_map_put(held->map, 1, NULL, &held->made, 1, 0));
    TRY(tstage_map_peek(held->map, 1, NULL, &held->got, 1, 0));
    TRY(tstage_feed_put(held->feed, &held->got, 1, 0));
    TRY(tstage_iterator_get_next(held->iterator, &held->read, 1, 0));
    TRY(tstage_client_status(held->client, &held->status));
    TRY(tstage_check(held->client, TSTAGE_FOREVER));
    return tstage_broker_start(&TSTAGE_BROKER_OPTS(.program = program), &held->broker);
}

static void give_up_all(struct handles *held)
{
    tstage_broker_stop(held->broker);
    free(held->status);
    tstage_lock_release(held->lock);
    tstage_tensor_release(held->made);
    tstage_tensor_release(held->got);
    tstage_tensor_release(held->read);
    tstage_tensor_release(held->variable);
    tstage_iterator_release(held->iterator);
    tstage_object_close(held->map);
    tstage_object_close(held->feed);
    tstage_object_close(held->mutex);
    tstage_close(held->client);
}

struct holdings {
    int64_t allocations, fds, mappings, children;
};

static struct holdings count_holdings(void)
{
    struct holdings has = {.allocations = faults->live_allocations};
    DIR *fds = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!fds || !maps)
        abort();
    while (readdir(fds))
        has.fds++;
    /* A region, or address space that was reserved for one. */
    for (char line[512]; fgets(line, sizeof(line), maps);)
        has.mappings += strstr(line, " rw-s ") || strstr(line, " ---p ");
    closedir(fds);
    fclose(maps);
    has.children = waitpid(-1, NULL, WNOHANG) >= 0;
    return has;
}

static void must(bool condition, const char *complaint)
{
    if (condition)
        return;
    fprintf(stderr, "%s: %s\n", faults->function, complaint);
    exit(EXIT_FAILURE);
}

/* False if the work makes fewer calls than that. */
static bool fail_call(int64_t call, const char *socket, const char *program)
{
    struct handles held = {0};
    faults->countdown = call;
    int status = work(&held, socket, program);
    give_up_all(&held);
    bool failed = faults->countdown == 0;
    faults->countdown = 0;
    must(status == TSTAGE_OK ||
             (failed && (status == TSTAGE_RESOURCE_EXHAUSTED || status == TSTAGE_UNAVAILABLE)),
         tstage_last_error());
    if (failed)
        printf("%s: %s\n", faults->function, status ? tstage_last_error() : "survived");
    return failed;
}

/* Removes the container too, so that each round has to grow one. */
static bool left_nothing_behind(const char *socket)
{
    struct tstage_connect_opts broker = TSTAGE_CONNECT_OPTS(.socket = socket);
    bool clean = false;
    for (int tries = 0; !clean && tries < 2000; tries++) {
        char *json = NULL;
        clean =
            tstage_broker_status(&broker, &json) == TSTAGE_OK &&
            strstr(json, "\"bytes_in_use\":0,\"bytes_mapped\"") == strstr(json, "\"bytes_in_use") &&
            strstr(json, "\"objects\":[],\"clients\":[]");
        free(json);
        if (!clean)
            poll(NULL, 0, 5);
    }
    tstage_container_remove(&broker, "job");
    return clean;
}

int main(int argc, char **argv)
{
    must(argc > 3, "too few arguments");
    setvbuf(stdout, NULL, _IONBF, 0);
    fail_call(INT64_MAX, argv[1], argv[2]);
    struct holdings before = count_holdings();
    for (int i = 3; i < argc; i++) {
        snprintf(faults->function, sizeof(faults->function), "%s", argv[i]);
        bool failed = true;
        for (int64_t call = 1; failed; call++) {
            failed = fail_call(call, argv[1], argv[2]);
            must(left_nothing_behind(argv[1]), "the container still holds something");
            struct holdings after = count_holdings();
            must(after.allocations == before.allocations, "memory has leaked");
            must(after.fds == before.fds, "a descriptor has leaked");
            must(after.mappings == before.mappings, "a mapping has leaked");
            must(after.children == before.children, "a child process is left");
        }
    }
    return EXIT_SUCCESS;
}
