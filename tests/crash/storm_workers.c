#include "storm.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Short, so that workers notice the end. A lost wake-up is looked for by the crash-point driver. */
#define WAIT_NS INT64_C(20000000)

static const struct tstage_spec components[] = {{TSTAGE_UINT64, 1, {-1}}, {TSTAGE_UINT64, 1, {-1}}};

void storm_fail(const char *what)
{
    fprintf(stderr, "storm: %s\n", what);
    _exit(EXIT_FAILURE);
}

static bool came(int status)
{
    if (status != TSTAGE_TIMEOUT)
        must(status);
    return status == TSTAGE_OK;
}

static uint64_t below(struct worker *worker, uint64_t limit)
{
    return (uint64_t)nrand48(worker->random) % limit;
}

tstage_object *open_channel(tstage_client *client, enum channel channel)
{
    struct tstage_object_opts opts =
        TSTAGE_OBJECT_OPTS(.components = components, .component_count = 2,
                           .capacity = channel == QUEUE ? 600 : 40);
    tstage_object *table;
    if (channel == QUEUE)
        must(tstage_queue_open(client, "queue", &opts, &table));
    else if (channel == MAP)
        must(tstage_map_open(client, "map", &opts, &table));
    else
        must(tstage_feed_open(client, "feed", &opts, &table));
    return table;
}

static tstage_tensor *stamped(struct worker *worker, uint64_t id)
{
    int64_t words =
        1 + (int64_t)below(worker, UINT64_C(1) << below(worker, below(worker, 50) ? 8 : 18));
    tstage_tensor *tensor;
    must(tstage_tensor_alloc(worker->client, &(struct tstage_spec){TSTAGE_UINT64, 1, {words}}, NULL,
                             &tensor));
    uint64_t *data = tstage_tensor_data(tensor);
    for (int64_t i = 0; i < words; i += 1 + i / 8)
        data[i] = id;
    return tensor;
}

/* Checks that both tensors are whole and belong together. */
static uint64_t read_stamp(tstage_tensor *tuple[2])
{
    uint64_t id = *(uint64_t *)tstage_tensor_data(tuple[0]);
    for (int part = 0; part < 2; part++) {
        const uint64_t *data = tstage_tensor_data(tuple[part]);
        for (int64_t i = 0; i < tstage_tensor_spec(tuple[part])->shape[0]; i += 1 + i / 8)
            if (data[i] != id || id >= atomic_load(&ledger->next_id))
                storm_fail("a tuple is torn");
    }
    return id;
}

static void release(tstage_tensor *tuple[2])
{
    tstage_tensor_release(tuple[0]);
    tstage_tensor_release(tuple[1]);
}

static bool put(struct worker *worker, tstage_object *table, uint64_t id, tstage_tensor *tuple[2])
{
    static const int32_t indices[] = {0, 1};
    if (worker->channel == QUEUE)
        return came(tstage_queue_put(table, tuple, 2, WAIT_NS));
    if (worker->channel == FEED)
        return came(tstage_feed_put(table, tuple, 2, WAIT_NS));
    /* Partial puts pass the capacity, so they are kept rare. */
    if (below(worker, 16) != 0)
        return came(tstage_map_put(table, (int64_t)id, NULL, tuple, 2, WAIT_NS));
    return came(tstage_map_put(table, (int64_t)id, &indices[1], &tuple[1], 1, WAIT_NS)) &&
           came(tstage_map_put(table, (int64_t)id, &indices[0], &tuple[0], 1, WAIT_NS));
}

static bool produce(struct worker *worker, tstage_object *table)
{
    uint64_t id = atomic_fetch_add(&ledger->next_id, 1);
    if (id >= MAX_TUPLES)
        storm_fail("the ledger is full");
    tstage_tensor *tuple[] = {stamped(worker, id), stamped(worker, id)};
    tstage_tensor *view = below(worker, 4) ? NULL : tstage_tensor_retain(tuple[0]);
    const uint64_t *viewed = tstage_tensor_data(tuple[0]);
    bool acknowledged = put(worker, table, id, tuple);
    if (acknowledged && worker->channel != FEED)
        atomic_fetch_or(&ledger->fate[id], ACKNOWLEDGED);
    release(tuple);
    if (view && *viewed != id)
        storm_fail("a buffer was reused under a view");
    tstage_tensor_release(view);
    return acknowledged;
}

bool consume(tstage_object *table, enum channel channel, int64_t timeout_ns)
{
    tstage_tensor *tuple[2];
    int64_t key = -1;
    if (!came(channel == QUEUE ? tstage_queue_get(table, tuple, 2, timeout_ns)
                               : tstage_map_pop(table, &key, NULL, tuple, 2, timeout_ns)))
        return false;
    uint64_t id = read_stamp(tuple);
    if (channel == MAP && (uint64_t)key != id)
        storm_fail("a tuple came under another's key");
    if (atomic_fetch_or(&ledger->fate[id], DELIVERED) & DELIVERED)
        storm_fail("a tuple was delivered twice");
    release(tuple);
    return true;
}

static bool peek_or_consume(struct worker *worker, tstage_object *table)
{
    tstage_tensor *tuple[2];
    if (worker->channel == QUEUE && below(worker, 8) == 0 &&
        came(tstage_queue_peek(table, 0, tuple, 2, 0))) {
        read_stamp(tuple);
        release(tuple);
    }
    return consume(table, worker->channel, WAIT_NS);
}

/* The feed has one producer at a time, so its ids rise. */
static bool read_feed(tstage_iterator *iterator, uint64_t *next)
{
    tstage_tensor *tuple[2];
    int status = tstage_iterator_get_next(iterator, tuple, 2, WAIT_NS);
    if (status == TSTAGE_UNAVAILABLE || !came(status))
        return false;
    uint64_t id = read_stamp(tuple);
    if (id < *next)
        storm_fail("a feed repeated a tuple, or changed their order");
    *next = id + 1;
    release(tuple);
    return true;
}

static bool count_under(tstage_object *mutex)
{
    tstage_lock *lock;
    if (!came(tstage_mutex_lock(mutex, WAIT_NS, &lock)))
        return false;
    if (tstage_lock_owner_died(lock))
        ledger->recounted = ledger->counted;
    else if (ledger->inside || ledger->counted != ledger->recounted)
        storm_fail("two held the mutex at once, or a death went unreported");
    ledger->inside = true;
    ledger->counted++;
    ledger->recounted++;
    ledger->inside = false;
    must(tstage_lock_consume(&lock));
    return true;
}

void *work(void *argument)
{
    struct worker worker = *(struct worker *)argument;
    tstage_client *own = NULL;
    tstage_object *object;
    tstage_iterator *iterator = NULL;
    if (!worker.client) {
        must(tstage_connect(NULL, &own));
        worker.client = own;
    }
    if (worker.role == LOCKER)
        must(tstage_mutex_open(worker.client, "mutex", NULL, &object));
    else
        object = open_channel(worker.client, worker.channel);
    if (worker.role == READER) {
        must(tstage_iterator_create(worker.client, components, 2, &iterator));
        must(tstage_iterator_make(iterator, object, 0, 1, TSTAGE_FOREVER));
    }

    for (uint64_t next = 0; !atomic_load(&ledger->ending);) {
        bool done = worker.role == PRODUCER   ? produce(&worker, object)
                    : worker.role == CONSUMER ? peek_or_consume(&worker, object)
                    : worker.role == READER   ? read_feed(iterator, &next)
                                              : count_under(object);
        atomic_fetch_add_explicit(&ledger->progress[worker.role][worker.channel], done,
                                  memory_order_relaxed);
    }
    tstage_iterator_release(iterator);
    tstage_object_close(object);
    tstage_close(own);
    return NULL;
}
