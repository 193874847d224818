#include "loaders.h"

#include <shm/op.h>

#include <string.h>

#define PREFIX "tstage.figures."
#define KNOWN_FORMAT 1

/* The variable's elements, as tstage/torch/_figures.py writes and explains them. */
enum cell {
    FORMAT,
    TRAINER_PID,
    WORKERS,
    EPOCH,
    BATCHES,
    WAITED_NS,
    RESTARTS,
    WAITING_SINCE,
    AWAITED_WORKER,
    AWAITED_PID,
    EARLIER_TIME,
    EARLIER_BATCHES,
    EARLIER_WAITED_NS,
    CELLS_READ,
};

/* Any client can write anything there, so each cell is read once, and none is taken as negative. */
static bool read_cells(struct container *container, const struct shm_handle *variable,
                       int64_t cells[CELLS_READ])
{
    struct shm_op op;
    struct shm_span span;
    container_op(container, &op);
    if (!shm_block_resolve(&op, shm_load(&variable->shared->value), SHM_UNIT, &span) ||
        span.bytes < SHM_PAYLOAD_OFFSET + CELLS_READ * sizeof(shm_word))
        return false;
    const shm_word *words = shm_block_payload((struct shm_block *)span.at);
    for (int i = 0; i < CELLS_READ; i++)
        cells[i] = shm_report_count(shm_load(&words[i]));
    return cells[FORMAT] == KNOWN_FORMAT;
}

static double growth(double value, double earlier)
{
    return value > earlier ? value - earlier : 0;
}

static double seconds(int64_t nanoseconds)
{
    return (double)nanoseconds / (double)SHM_SECOND;
}

json_t *loader_describe(struct container *container, const struct shm_handle *object, int64_t now)
{
    const char *name = object->definition.name;
    int64_t cells[CELLS_READ];
    if (!object->kind->has_value || strncmp(name, PREFIX, strlen(PREFIX)) != 0 ||
        !read_cells(container, object, cells))
        return NULL;

    double waiting_s = cells[WAITING_SINCE] ? growth(seconds(now - cells[WAITING_SINCE]), 0) : 0;
    double wait_s = seconds(cells[WAITED_NS]) + waiting_s;
    double window_s = seconds(now - cells[EARLIER_TIME]);
    double batches = growth((double)cells[BATCHES], (double)cells[EARLIER_BATCHES]);
    double waited_s = growth(wait_s, seconds(cells[EARLIER_WAITED_NS]));
    double share = window_s > 0 ? waited_s / window_s : 0;
    json_t *awaited = cells[AWAITED_PID]
                          ? json_pack("{sI sI}", "worker", (json_int_t)cells[AWAITED_WORKER], "pid",
                                      (json_int_t)cells[AWAITED_PID])
                          : json_null();
    return json_pack("{ss ss sI sI sI sI sI sf sf sf sf so}", "container",
                     container->entry.terms.name, "name", name + strlen(PREFIX), "pid",
                     (json_int_t)cells[TRAINER_PID], "workers", (json_int_t)cells[WORKERS], "epoch",
                     (json_int_t)cells[EPOCH], "batches", (json_int_t)cells[BATCHES], "restarts",
                     (json_int_t)cells[RESTARTS], "batches_per_s",
                     window_s > 0 ? batches / window_s : 0, "wait_share", share < 1 ? share : 1,
                     "wait_s", wait_s, "waiting_s", waiting_s, "waiting_for", awaited);
}
