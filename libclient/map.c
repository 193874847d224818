/* The calls on a map. */
#include "driver.h"
#include "get.h"
#include "open.h"
#include "put.h"

#include <shm/tables.h>

int tstage_map_open(tstage_client *client, const char *name, const struct tstage_object_opts *opts,
                    tstage_object **out)
{
    return object_open(client, TSTAGE_MAP, name, opts, 0, out);
}

static enum shm_status attempt_put(struct call *call, const struct shm_tuple *tuple)
{
    return shm_map_put(&call->op, &call->object->handle, call->key, tuple);
}

HOT_PATH int tstage_map_put(tstage_object *map, int64_t key, const int32_t *indices,
                            tstage_tensor *const *values, size_t count, int64_t timeout_ns)
{
    return table_put(map, &shm_map_kind, attempt_put, key, indices, values, count, timeout_ns);
}

static enum shm_status attempt_get(struct call *call, struct shm_read *read)
{
    return shm_map_get(&call->op, &call->object->handle, call->key, read);
}

HOT_PATH int tstage_map_get(tstage_object *map, int64_t key, const int32_t *indices,
                            tstage_tensor **out, size_t count, int64_t timeout_ns)
{
    return table_get(map, &shm_map_kind, attempt_get, &key, indices, out, count, timeout_ns);
}

static enum shm_status attempt_peek(struct call *call, struct shm_read *read)
{
    return shm_map_peek(&call->op, &call->object->handle, call->key, read);
}

int tstage_map_peek(tstage_object *map, int64_t key, const int32_t *indices, tstage_tensor **out,
                    size_t count, int64_t timeout_ns)
{
    return table_get(map, &shm_map_kind, attempt_peek, &key, indices, out, count, timeout_ns);
}

static enum shm_status attempt_pop(struct call *call, struct shm_read *read)
{
    return shm_map_pop(&call->op, &call->object->handle, &call->key, read);
}

HOT_PATH int tstage_map_pop(tstage_object *map, int64_t *key, const int32_t *indices,
                            tstage_tensor **out, size_t count, int64_t timeout_ns)
{
    int64_t taken = 0;
    int status =
        table_get(map, &shm_map_kind, attempt_pop, &taken, indices, out, count, timeout_ns);
    if (status == TSTAGE_OK && key)
        *key = taken;
    return status;
}

int tstage_map_incomplete_size(tstage_object *map, int64_t timeout_ns, uint64_t *size)
{
    struct call call;
    int status = object_enter(map, &shm_map_kind);
    return status != TSTAGE_OK
               ? status
               : OBJECT_CALL(&call, map, timeout_ns,
                             shm_object_size(&call.op, &map->handle, &(uint64_t){0}, size));
}
