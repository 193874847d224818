/* The calls on a queue. */
#include "get.h"
#include "lease.h"
#include "open.h"
#include "pace.h"
#include "put.h"

#include <inttypes.h>

int tstage_queue_open(tstage_client *client, const char *name,
                      const struct tstage_object_opts *opts, tstage_object **out)
{
    return object_open(client, TSTAGE_QUEUE, name, opts, 0, out);
}

static enum shm_status attempt_put(struct call *call, const struct shm_tuple *tuple)
{
    pace_put(call, call->object);
    return shm_queue_put(&call->op, &call->object->handle, tuple);
}

HOT_PATH int tstage_queue_put(tstage_object *queue, tstage_tensor *const *values, size_t count,
                              int64_t timeout_ns)
{
    return table_put(queue, &shm_queue_kind, attempt_put, &(int64_t){0}, NULL, values, count,
                     timeout_ns);
}

static enum shm_status attempt_get(struct call *call, struct shm_read *read)
{
    pace_get(call, call->object);
    return shm_queue_get(&call->op, &call->object->handle, read);
}

HOT_PATH int tstage_queue_get(tstage_object *queue, tstage_tensor **out, size_t count,
                              int64_t timeout_ns)
{
    int64_t position = 0;
    return table_get(queue, &shm_queue_kind, attempt_get, &position, NULL, out, count, timeout_ns);
}

static enum shm_status attempt_lease(struct call *call, struct shm_read *read)
{
    pace_get(call, call->object);
    return shm_queue_lease(&call->op, &call->object->handle, read, call->lease);
}

HOT_PATH int tstage_queue_lease(tstage_object *queue, tstage_tensor **out, size_t count,
                                int64_t timeout_ns, tstage_lease **lease)
{
    int status = object_enter(queue, &shm_queue_kind);
    if (status != TSTAGE_OK)
        return status;
    tstage_lease *ours = lease_obtain(queue);
    if (!ours) {
        object_leave(queue);
        return fail(TSTAGE_RESOURCE_EXHAUSTED, "this process is out of memory");
    }
    struct call call;
    call_init(&call, queue->client, queue, timeout_ns);
    call.lease = &ours->shared;
    status = table_read(&call, NULL, NULL, attempt_lease, out, count);
    if (status == TSTAGE_OK)
        *lease = ours;
    else
        lease_give_up(ours);
    return status;
}

static enum shm_status attempt_peek(struct call *call, struct shm_read *read)
{
    return shm_queue_peek(&call->op, &call->object->handle, (uint64_t)call->key, read);
}

int tstage_queue_peek(tstage_object *queue, int64_t position, tstage_tensor **out, size_t count,
                      int64_t timeout_ns)
{
    if (!queue)
        return fail(TSTAGE_INVALID_ARGUMENT, "the object is NULL");
    if (position < 0)
        return fail(TSTAGE_INVALID_ARGUMENT,
                    OBJECT_FORMAT " has no position %" PRId64 "; the oldest tuple is at 0",
                    OBJECT_NAMED(queue), position);
    return table_get(queue, &shm_queue_kind, attempt_peek, &position, NULL, out, count, timeout_ns);
}
