/* The listening socket: a file, or a private broker's abstract socket.
 *
 * A lock file beside a socket file, which the kernel unlocks when its broker dies, tells a live
 * socket from a stale one without a race between two starters. */
#pragma once

#include "broker.h"

#include <platform/socket_address.h>

#include <sys/stat.h>

struct listener {
    struct broker *broker;
    struct watch socket;
    char path[SOCKET_PATH_SIZE];
    char lock_path[SOCKET_PATH_SIZE + sizeof(".lock")];
    struct stat lock_file, socket_file; /* with no links until they are ours */
    int spare_fd;
};

#define LISTENER_INIT(its_broker)                                                                  \
    {                                                                                              \
        .broker = (its_broker), .socket.fd = -1                                                    \
    }

bool listener_open(struct listener *listener);
void listener_close(struct listener *listener);
