/* The state that all of one broker's containers and connections share. */
#pragma once

#include "loop.h"
#include "store.h"
#include "task.h"

struct broker {
    struct options options;
    struct loop loop;
    struct store store;
    int64_t started_at;
    uint64_t bytes_mapped;
    TAILQ_HEAD(, container) containers;
    size_t container_count;
    TAILQ_HEAD(, connection) unattached; /* oldest first; the others belong to their members */
    struct tasks tasks;
};

#define BROKER_INIT(broker)                                                                        \
    {                                                                                              \
        .containers = TAILQ_HEAD_INITIALIZER((broker).containers),                                 \
        .unattached = TAILQ_HEAD_INITIALIZER((broker).unattached),                                 \
        .tasks = TAILQ_HEAD_INITIALIZER((broker).tasks)                                            \
    }

#define EACH_CONTAINER(container, broker) TAILQ_FOREACH (container, &(broker)->containers, link)
