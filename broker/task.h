/* A request that is answered later. It ends with its connection. */
#pragma once

#include "answer.h"
#include "list.h"

struct task {
    struct connection *connection;
    uint32_t serial;
    void (*end)(struct task *task); /* frees it */
    TAILQ_ENTRY(task) link;
};
TAILQ_HEAD(tasks, task);

void task_end(struct tasks *tasks, struct task *task);
void tasks_cancel(struct tasks *tasks, const struct connection *connection);
